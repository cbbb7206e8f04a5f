"""A sweep on GPUs trains populations. These tests run its jobs in this process, on the CPU."""

from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from fixtures import make_line_dataset, make_small_config

import ebpo
from ebpo.learner.population import Stack
from ebpo.sweeps.backends import LocalBackend
from ebpo.sweeps.grid import plan_sweep
from ebpo.sweeps.populations import group_points
from ebpo.sweeps.sweep import Sweep


@pytest.fixture
def plan(tmp_path):
    np.savez(tmp_path / "log.npz", **make_line_dataset(10))
    config = make_small_config("sac", run_dir=str(tmp_path), data__source=str(tmp_path / "log.npz"))
    return lambda *axes: plan_sweep(config | {"train.updates": 4}, list(axes), None)


def test_only_seeds_and_real_valued_settings_share_a_population(plan):
    _, points = plan("algorithm.critics=2,3", "algorithm.actor_lr=0.1,0.2", "seed=0,1,2")
    groups = group_points(points, 4)
    assert [len(group) for group in groups] == [4, 2, 4, 2]
    assert [{p.config.algorithm.critics for p in group} for group in groups] == [{2}, {2}, {3}, {3}]


@pytest.mark.parametrize(("gpu_count", "expected"), [(0, 1), (1, 16), (4, 5)])
def test_populations_are_divided_among_the_gpus(gpu_count, expected, plan, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    _, points = plan("train.accelerator=auto", f"seed={','.join(map(str, range(20)))}")
    assert LocalBackend(points, None).population_size == expected


def test_diverging_member_fails_only_its_own_run(plan, monkeypatch):
    def run_job(executor, job):
        job.parent_lock, job.environment = None, {}
        with suppress(SystemExit):
            job()
        return Mock(done=lambda: True)

    sizes, train = [], Stack.train
    monkeypatch.setattr("submitit.LocalExecutor.submit", run_job)
    monkeypatch.setattr(Stack, "train", lambda s, x: sizes.append(len(x)) or train(s, x))
    directory, points = plan("algorithm.critic_lr=0.001,1e30,0.002")
    backend = LocalBackend(points, 1)
    backend.population_size = 3
    Sweep(directory, points, backend, []).run()
    assert sizes == [3]
    assert [point.status for point in points] == ["finished", "failed", "finished"]
    assert "diverged" in points[1].reason
    assert ebpo.load_run(points[2].path).config.algorithm.critic_lr == 0.002
