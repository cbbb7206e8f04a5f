"""Oversized inputs and a closed stdout end without a traceback."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from fixtures import make_line_dataset, make_small_config

import ebpo
from ebpo.report.runs import read_runs

NESTED_ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(9)
)
REPEATED_STRING = f"a: &a {'x' * 100_000}\nb: [{', '.join(['*a'] * 5000)}]\n"


@pytest.mark.parametrize("text", [NESTED_ALIASES, REPEATED_STRING], ids=["nested", "string"])
def test_report_rejects_a_config_that_aliases_expand(text, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"ebpo_format": 1, "dataset": "0"}))
    (tmp_path / "config.yaml").write_text(text)
    [run] = read_runs(tmp_path)[0].itertuples()
    assert run.status == "unreadable"
    assert "more than 10,000 nodes" in run.cause


def test_oversized_network_is_rejected_before_any_file_is_written(tmp_path):
    config = make_small_config(run_dir=tmp_path / "run", algorithm__hidden=[2562560, 2562560])
    with pytest.raises(ebpo.UserError, match=r"algorithm\.hidden=\[2562560, 2562560\] is too"):
        ebpo.train(config, data=make_line_dataset())
    assert not (tmp_path / "run").exists()


def test_failed_allocation_is_a_user_error(tmp_path):
    config = make_small_config("bc", run_dir=tmp_path / "run", algorithm__batch_size=10**14)
    with pytest.raises(ebpo.UserError, match="ran out of memory"):
        ebpo.train(config, data=make_line_dataset())


def test_closed_pipe_exits_silently(tmp_path):
    np.savez(tmp_path / "a.npz", **make_line_dataset())
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "ebpo", "inspect", tmp_path / "a.npz"]
    process = subprocess.run(command, stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (141, b"")
