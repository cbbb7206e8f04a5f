"""A run keeps its dataset if the source is now read differently."""

import numpy as np
import pytest
from fixtures import make_line_dataset, make_small_config

import ebpo
from ebpo.runs.dataset import find_dataset


@pytest.mark.parametrize("change", ["episode_terminals", "unknown_ids", "terminals"])
def test_stored_run_finds_its_dataset_and_resumes(change, tmp_path):
    arrays = make_line_dataset(episodes=5)
    del arrays["next_observations"]
    if change == "terminals":  # a timeout used to take precedence
        extras = {"terminals": np.arange(100) == 19}
    else:  # these used to be ignored
        ends = arrays.pop("timeouts")
        extras = {change: ends if change == "episode_terminals" else np.arange(100) // 20}
    path = tmp_path / "data.npz"
    config = make_small_config("bc", run_dir=tmp_path / "run", data__source=path)
    np.savez(path, **arrays)
    run = ebpo.train(config, ["train.updates=50"])
    expected = ebpo.load_dataset(path).compute_fingerprint()

    np.savez(path, **arrays | extras)
    assert find_dataset(run).compute_fingerprint() == expected
    assert ebpo.train(config, ["train.updates=100"]).metrics["update"].max() == 100
    np.savez(path, **arrays | {"rewards": arrays["rewards"] + 1})
    with pytest.raises(ebpo.UserError, match="another dataset"):
        ebpo.train(config)
