"""Training on third-party datasets gives policies in the datasets' units."""

import numpy as np
import pytest
from fixtures import make_small_config

import ebpo


@pytest.mark.parametrize("task", ["ant", "halfcheetah", "hopper", "walker2d"])
def test_policy_trained_on_unclipped_actions_respects_task_bounds(task, reference_data, tmp_path):
    data = ebpo.load_dataset(reference_data / "cs285" / f"{task}_expert_2ep.hdf5")
    config = make_small_config(run_dir=tmp_path, task=task, train__updates=50, train__episodes=1)
    run = ebpo.train(config, data=data)
    assert np.abs(data.actions).max() > 1 >= np.abs(run.policy(data.observations)).max()
    assert np.isfinite(run.result["score"])


@pytest.mark.parametrize("name", ["energy_balance_1s", "hybrid_3s", "second_order_3s"])
def test_policy_trained_on_tclab_data_uses_original_units(name, reference_data, tmp_path):
    path = reference_data / "tclab" / f"{name}.csv"
    time, *names = path.read_text().splitlines()[0].split(",")
    columns = {"time": time, "actions": names[:2], "observations": names[2:4]}
    data = {"source": path, "history": 2, "columns": columns | {"reward": f"-abs({names[2]} - 40)"}}
    run = ebpo.train(make_small_config(run_dir=tmp_path, train__updates=50), {"data": data})
    actions = run.policy([30, 25, 50, 50, 29.9, 25, 50, 50])
    assert ((actions > 1) & (actions < 100)).all()
