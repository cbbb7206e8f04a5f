"""A planned point has the config that its job builds from the file and the overrides."""

import pytest

from ebpo.algorithms.registry import get_config_class
from ebpo.config.build import ConfigBuilder, to_yaml
from ebpo.errors import UserError
from ebpo.sweeps.grid import plan_sweep


def test_points_equal_configs_built_separately(tmp_path):
    axes = [
        "seed=0,1",
        "algorithm.name=ebpo,iql,mopo",
        "algorithm.hidden=[8],[4,4]",
        "data.rate_limits.valve=null,2",
        "train.updates=5,null",
    ]
    overrides = ["data.source=log.csv", "data.rate_limits.pump=1", f"run_dir={tmp_path}"]
    _, points = plan_sweep("published", axes, overrides)
    assert len(points) == 48
    for point in points:
        expected = ConfigBuilder(point.settings, point.overrides).build_full(get_config_class)
        assert to_yaml(point.config) == to_yaml(expected)


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("seed=0,-1", "seed must be"),
        ("algorithm.discount=0.9,2", "algorithm.discount must be"),
        ("algorithm.name=sac,sax", "sax"),
        ("task=hopper,hoper", "hoper"),
        ("data.source=log.csv,null", "data.source is not set"),
    ],
)
def test_invalid_value_of_later_point_is_rejected(axis, message):
    with pytest.raises(UserError, match=message):
        plan_sweep("quickstart", [axis], [])
