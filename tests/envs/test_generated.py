import json
import os
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import h5py
import numpy as np
import pytest

import ebpo
from ebpo.cli import main
from ebpo.envs import generated
from ebpo.envs.collect import CollectionPhase, collect_dataset
from ebpo.envs.generated import load_generated
from ebpo.envs.tasks import find_task
from ebpo.errors import UserError
from ebpo.sources import load_dataset

SMALL_DATASET = "hopper-random,rows=300"


def run_collect(arguments):
    return main(["collect", *arguments.split()])


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EBPO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "datasets"


@pytest.fixture
def collect_calls(monkeypatch):
    calls = []

    def record_call(*args):
        calls.append(args)
        return collect_dataset(*args)

    monkeypatch.setattr(generated, "collect_dataset", record_call)
    return calls


def test_transitions_match_the_simulator():
    data = load_generated("HalfCheetah_Random,rows=1100,seed=3")
    assert data.task == "halfcheetah"
    assert np.flatnonzero(data.timeouts).tolist() == [999, 1099]
    assert data.actions.std() == pytest.approx(3**-0.5, abs=0.02)
    env = gymnasium.make("HalfCheetah-v5").unwrapped
    for index in (0, 999, 1000):
        env.set_state(np.r_[0, data.observations[index, :8]], data.observations[index, 8:])
        observation, reward, *_ = env.step(data.actions[index])
        np.testing.assert_allclose(data.next_observations[index], observation, atol=1e-3)
        assert data.rewards[index] == pytest.approx(reward, abs=1e-3)


def test_terminal_transition_keeps_its_next_observation():
    data = load_generated(SMALL_DATASET)
    assert data.terminals.sum() > 5
    assert (data.terminals == find_task("hopper").terminated(data.next_observations)).all()
    is_contiguous = (data.next_observations[:-1] == data.observations[1:]).all(1)
    assert (is_contiguous == ~data.ends[:-1]).all()


def test_dataset_is_independent_of_the_process_count(monkeypatch):
    monkeypatch.setattr("ebpo.envs.collect.CHUNK_SIZE", 100)
    task, phases = find_task("hopper"), [CollectionPhase(None, 450)]
    serial, parallel = (collect_dataset(task, phases, 0, job_count) for job_count in (1, 2))
    assert serial.compute_fingerprint() == parallel.compute_fingerprint()
    assert len(np.unique(serial.observations, axis=0)) == 450


def test_epsilon_is_the_fraction_of_uniform_actions():
    phase = CollectionPhase(lambda observation, rng: np.array([1.5]), 2000, epsilon=0.3)
    actions = collect_dataset(find_task("Pendulum-v1"), [phase], 0).actions
    assert (actions != 1.5).mean() == pytest.approx(0.3, abs=0.04)
    assert actions.min() < -1.9


def test_dataset_is_simulated_once_per_seed(cache_directory, collect_calls):
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(load_generated, [SMALL_DATASET] * 3))
    assert (
        len(collect_calls)
        == len({(data.compute_fingerprint(), data.task) for data in datasets})
        == 1
    )
    assert (
        load_generated(f"{SMALL_DATASET},seed=1").compute_fingerprint()
        != datasets[0].compute_fingerprint()
    )


@pytest.mark.parametrize("corruption", ["empty", "truncated", "value", "format"])
def test_corrupt_cache_file_is_regenerated(corruption, cache_directory, collect_calls):
    expected = load_generated(SMALL_DATASET).compute_fingerprint()
    (path,) = cache_directory.glob("*.hdf5")
    if corruption in ("empty", "truncated"):
        os.truncate(path, 0 if corruption == "empty" else path.stat().st_size // 2)
    else:
        with h5py.File(path, "r+") as file:
            if corruption == "value":
                file["rewards"][7] += 1
            else:
                file.attrs["format"] += 1
    assert {load_generated(SMALL_DATASET).compute_fingerprint() for _ in range(2)} == {expected}
    assert len(collect_calls) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hopper-medium-v2", "did you mean 'hopper-medium'"),
        ("ib-mediocre-0.45", "did you mean 'ib-mediocre-0.4'"),
        ("hopper-random,row=5", "did you mean 'rows'"),
        ("hopper-random,rows=1", "rows must be greater than or equal to 2"),
        ("hopper-random,rows=1e13", "too large"),
        ("ib-bad-0.0,rows=1e13", "too large"),
        ("hopper-random,seed=x", "seed must be a valid integer"),
        ("hopper-random,500", "key=value"),
    ],
)
def test_invalid_name_or_option_is_rejected(name, message):
    with pytest.raises(UserError, match=message):
        load_generated(name)


def test_collect_writes_the_generated_dataset(tmp_path, capsys):
    output_path = tmp_path / "hopper.hdf5"
    assert main(["collect", "hopper-random", "--rows", "300", "--out", str(output_path)]) == 0
    data, summary = load_dataset(output_path), json.loads(capsys.readouterr().out)
    assert data.compute_fingerprint() == load_generated(SMALL_DATASET).compute_fingerprint()
    assert summary["score"] == pytest.approx(1.2, abs=0.3)


def test_collect_accepts_a_gymnasium_task(tmp_path):
    output_path = tmp_path / "pendulum.h5"
    assert main(f"collect Pendulum-v1 --policy random --rows 500 --out {output_path}".split()) == 0
    assert np.flatnonzero(load_dataset(output_path).timeouts).tolist() == [199, 399, 499]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hopper-random --out existing.hdf5", "already exists"),
        ("hopper-random --out new.csv", ".hdf5"),
        ("hopper-random --out missing/new.hdf5", "does not exist"),
        ("hopper-random --epsilon 0.5", "needs --policy"),
        ("Pendulum-v1 --out new.hdf5", "--policy"),
        ("Pendulum-v1 --policy random", "needs --out"),
        ("Pendulum-v1 --policy random --epsilon 2 --out new.hdf5", "from 0 to 1"),
        ("CartPole-v1 --policy random --out new.hdf5", "continuous"),
    ],
)
def test_collect_rejects_invalid_arguments_without_writing(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "existing.hdf5").write_text("existing")
    assert run_collect(arguments) == 1
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "existing.hdf5": "existing"
    }


def test_collect_uses_a_trained_policy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_collect("Pendulum-v1 --policy random --rows 400 --out random.hdf5") == 0
    settings = "data.source=random.hdf5 algorithm.name=sac train.updates=2 wandb.mode=disabled"
    run = ebpo.train(None, [*settings.split(), "algorithm.hidden=[8]", "run_dir=run"])
    assert run_collect("Pendulum-v1 --policy run --rows 50 --out policy.hdf5") == 0
    data = load_dataset("policy.hdf5")
    np.testing.assert_allclose(data.actions, run.policy(data.observations), atol=1e-5)
    assert run_collect("hopper --policy run --out other.hdf5") == 1
    assert "the run's have shape (3,)" in capsys.readouterr().err
