"""Local sweeps. A training process takes seconds to start, so these tests start few of them."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
from filelock import FileLock

import ebpo
from ebpo.algorithms import registry
from ebpo.cli import main
from ebpo.runs.checkpoints import StageCheckpoints
from ebpo.runs.sweep_record import read_sweep_record
from ebpo.sweeps.backends import LocalBackend
from ebpo.sweeps.grid import format_run_name, plan_sweep, split_values

CONFIG = """
data: {source: data.npz}
algorithm: {name: sac, hidden: [8], batch_size: 16}
train: {updates: 10, accelerator: cpu, precision: float32, progress: false}
wandb: {mode: disabled}
"""
# While the file `throttle` exists this algorithm sleeps, so that a test can interrupt its training.
PLUGIN = """
import os, pathlib, time
from ebpo.algorithms.registry import register
from ebpo.algorithms.sac import SAC

@register("slow")
class SlowSAC(SAC):
    block_size = 2

    def training_step(self, block_index):
        if self.completed_updates >= 4 and os.path.exists("throttle"):
            pathlib.Path("throttled").touch()
            time.sleep(2)
        return super().training_step(block_index)
"""
SLOW_OVERRIDES = ["algorithm.name=slow", "train.updates=120"]
SWEEP = ["sweep", "--config", "small.yaml"]
SWEEP_DIRECTORY = Path("runs/small-sweep")
SPECIAL_PATH = '../It\'s "a" $(touch hacked) `touch hacked`; 5%j\n.npz'


@contextmanager
def enter_project(directory):
    """Change to a new directory that contains a dataset, a config and a plugin."""
    generator = np.random.default_rng(0)
    with pytest.MonkeyPatch.context() as patch:
        (directory / "project").mkdir()
        patch.chdir(directory / "project")
        np.savez(
            "data.npz",
            observations=generator.normal(size=(400, 3)),
            actions=generator.uniform(-1, 1, size=(400, 2)),
            rewards=generator.normal(size=400),
            terminals=np.zeros(400, bool),
            timeouts=np.arange(400) % 50 == 49,
        )
        Path(SPECIAL_PATH).write_bytes(Path("data.npz").read_bytes())
        Path("small.yaml").write_text(CONFIG)
        Path("plugin.py").write_text(PLUGIN)
        yield
    registry._registered.pop("slow", None)


def quote_value(value):
    return '"' + value.replace('"', '""') + '"'


def wait_until(condition, process):
    for _ in range(1500):
        if condition():
            return
        assert process.poll() is None, "the sweep exited early"
        time.sleep(0.2)
    pytest.fail("timed out")


def read_latest_checkpoint(run):
    return StageCheckpoints(Path(run), "agent").read_latest()


def train_reference_run(*overrides):
    runpy.run_path("plugin.py")
    return ebpo.train("small.yaml", [*overrides, "train.threads=1", "run_dir=reference"]).path


def assert_same_weights(run, reference_run):
    torch.testing.assert_close(
        read_latest_checkpoint(run)["state_dict"],
        read_latest_checkpoint(reference_run)["state_dict"],
        rtol=0,
        atol=0,
    )


def read_statuses():
    return [point["status"] for point in read_sweep_record(SWEEP_DIRECTORY)["points"]]


@pytest.fixture(autouse=True)
def project(tmp_path):
    with enter_project(tmp_path):
        yield


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0, 1,2", ["0", "1", "2"]),
        ("[64,64],[32],[]", ["[64,64]", "[32]", "[]"]),
        ("['a],b',c],[d]", ["['a],b',c]", "[d]"]),
        ("'generated:x,rows=2',b", ["generated:x,rows=2", "b"]),
        ("it's,log[1].csv,a b", ["it's", "log[1].csv", "a b"]),
        (quote_value(SPECIAL_PATH), [SPECIAL_PATH]),
    ],
)
def test_values_split_only_at_top_level_commas(text, values):
    assert split_values("key", text) == values


def test_run_names_are_unique_and_portable():
    values = ["a", "A", "a.", "a/b", "a b", "a-b", "..", "/", "é", "e\u0301", "", SPECIAL_PATH]
    values += ["x" * 999 + suffix for suffix in "ab"] + ["a,seed=0"]
    names = [format_run_name({"data.source": value}) for value in values]
    names.append(format_run_name({"seed": "0", "data.source": "a"}))
    assert names[-1] == "data.source=a,seed=0"
    assert len({name.lower().rstrip(".") for name in names}) == len(names)
    for name in names:
        assert len(name) < 120
        assert set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789_.+-=,~")


def test_command_line_overrides_config_grid():
    def get_names(config, *axes, overrides=()):
        return [point.path.name for point in plan_sweep(config, list(axes), overrides)[1]]

    grid = "run_dir: output\ngrid:\n  seed: [0, 1]\n  algorithm: {hidden: [[4, 4], [8]]}\n"
    Path("grid.yaml").write_text(CONFIG + grid)
    directory, points = plan_sweep("grid.yaml", [], [])
    assert directory == Path("output")
    assert [(point.config.seed, point.config.algorithm.hidden) for point in points] == [
        (seed, hidden) for seed in (0, 1) for hidden in ([4, 4], [8])
    ]
    assert get_names("grid.yaml") == get_names(
        "small.yaml", "seed=0,1", "algorithm.hidden=[4,4],[8]"
    )
    assert get_names("grid.yaml", "seed=1") == get_names("grid.yaml")[2:]
    assert get_names("grid.yaml", overrides=["seed=0"]) == get_names("grid.yaml")[:2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "there is no grid"),
        ("--grid sed=0,1", "did you mean 'seed'"),
        ("--grid seed=0,x", "seed must be a valid integer"),
        ("--grid seed=0,,1", "empty value"),
        ("--grid seed=0,1,0", "seed='0' twice"),
        ("--grid seed", "key=value"),
        ("--grid seed=0 --grid seed=1", "seed twice"),
        ("--grid seed=0,1 seed=2", "keep one"),
        ("--grid algorithm.hidden=[8],[4", "unmatched"),
        ("--grid algorithm.name=sac,sacc", "did you mean 'sac'"),
        ("--grid algorithm.name=ebpo,sac algorithm.horizon=2", "algorithm.horizon"),
        ("--grid task=null,no-such-task", "no-such-task"),
        ("--grid run_dir=a,b", "run_dir cannot"),
        ("--grid seed=0 run_dir=runs/%j", "'%j'"),
        ("--grid seed=0 --gpus 1", "--gpus requires --slurm"),
        ("--grid seed=0 --slurm --minutes 1", "--minutes must be"),
    ],
)
def test_invalid_argument_is_reported_before_any_job_starts(arguments, message, capsys):
    assert main([*SWEEP, *arguments.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


def test_locked_or_incompatible_directory_is_rejected(capsys):
    def get_error():
        assert main([*SWEEP, "--grid", "seed=0"]) == 1
        return capsys.readouterr().err

    SWEEP_DIRECTORY.mkdir(parents=True)
    with FileLock(SWEEP_DIRECTORY / ".lock"):
        assert "another command" in get_error()
    for text, message in [("[]", "not a sweep"), ('{"ebpo_format": 99}', "newer ebpo")]:
        (SWEEP_DIRECTORY / "sweep.json").write_text(text)
        assert message in get_error()
        assert (SWEEP_DIRECTORY / "sweep.json").read_text() == text


def test_cores_and_gpus_are_divided_among_workers(monkeypatch):
    submit = Mock()
    monkeypatch.setattr("submitit.LocalExecutor.submit", submit)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    _, points = plan_sweep(
        "small.yaml", ["seed=0,1,2"], {"train.devices": 2, "train.accelerator": "gpu"}
    )
    backend = LocalBackend(points, None)
    with backend.open():
        for point in points:
            if backend.has_free_slot():
                backend.submit([point], [])
    jobs = [call.args[0] for call in submit.call_args_list]
    assert [job.environment["CUDA_VISIBLE_DEVICES"] for job in jobs] == ["4,5", "6,7"]
    assert [job.runs[0].overrides["train.threads"] for job in jobs] == [3, 3]


def test_failed_run_is_reported_and_rerun_skips_finished_runs(capsys):
    command = [
        *SWEEP,
        "--workers",
        "1",
        "--grid",
        f"data.source=missing.npz,{quote_value(SPECIAL_PATH)}",
    ]
    assert main(command) == 1
    failed, finished = read_sweep_record(SWEEP_DIRECTORY)["points"]
    assert read_statuses() == ["failed", "finished"]
    assert failed["cause"] == "the dataset missing.npz does not exist"
    assert f"{failed['run_dir']} failed: {failed['cause']}" in capsys.readouterr().err
    run = SWEEP_DIRECTORY / finished["run_dir"]
    assert (
        ebpo.load_run(run).config.data.source == finished["values"]["data.source"] == SPECIAL_PATH
    )
    assert not list(Path("..").rglob("hacked"))

    assert main(command) == 1
    assert len(list((SWEEP_DIRECTORY / failed["run_dir"]).glob("jobs/*.out"))) == 2
    assert len(list(run.glob("jobs/*.out"))) == 1

    record = read_sweep_record(SWEEP_DIRECTORY)
    assert main([*command, "algorithm.discount=0.5"]) == 1
    assert "algorithm.discount=0.99 (not 0.5)" in capsys.readouterr().err
    assert read_sweep_record(SWEEP_DIRECTORY) == record

    assert (
        main([*SWEEP, "--grid", f"data.source={quote_value(SPECIAL_PATH)}", "train.updates=20"])
        == 0
    )
    assert json.loads(capsys.readouterr().out) == {"run_dir": str(SWEEP_DIRECTORY), "finished": 1}
    assert ebpo.load_run(run).result["updates"] == 20


@pytest.mark.parametrize(
    "signal_number",
    [
        signal.SIGINT,
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_stopped_sweep_saves_runs_and_leaves_no_process(signal_number):
    Path("throttle").touch()
    command = [
        *SWEEP,
        "--plugin",
        "plugin.py",
        "--workers",
        "1",
        "--grid",
        "seed=0,1",
        *SLOW_OVERRIDES,
    ]
    sweep = subprocess.Popen([sys.executable, "-m", "ebpo", *command], start_new_session=True)
    try:
        wait_until(Path("throttled").exists, sweep)
        children = psutil.Process(sweep.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(sweep.pid, signal_number)
        status = sweep.wait(120)
    finally:
        sweep.kill()
    if signal_number == signal.SIGKILL:
        psutil.wait_procs(children, timeout=20)
    else:
        assert status == 128 + signal_number
        assert read_statuses() == ["stopped", "waiting"]
    assert children
    assert not [child for child in children if child.is_running() and child.status() != "zombie"]
    assert 4 < read_latest_checkpoint(SWEEP_DIRECTORY / "seed=0")["updates"] < 120
