"""Task resolution: mislabeled terminal flags, Minari's metadata and D4RL's Ant observations."""

import json
import shutil
import warnings
from dataclasses import replace

import gymnasium
import h5py
import numpy as np
import pytest
from fixtures import make_small_config

import ebpo
from ebpo.cli import main
from ebpo.envs import resolve, tasks
from ebpo.envs.resolve import load_task, resolve_task
from ebpo.training import train as training


def make_arrays(lengths=(30,) * 4, terminal_episodes=(1,), sizes=(17, 6)):
    """Return random episodes whose last rewards and observations are in the middle of the range."""
    rng, row_count = np.random.default_rng(0), sum(lengths)
    end_indices = np.cumsum(lengths) - 1
    observations = rng.normal(size=(row_count, sizes[0]))
    next_observations, rewards = np.roll(observations, -1, 0), rng.normal(5, 1, row_count)
    observations[end_indices] = next_observations[end_indices - 1] = 0.1
    next_observations[end_indices], rewards[end_indices] = 0, 5
    terminals = np.isin(np.arange(row_count), end_indices[list(terminal_episodes)])
    return {
        "observations": observations,
        "actions": rng.uniform(-1, 1, (row_count, sizes[1])),
        "rewards": rewards,
        "next_observations": next_observations,
        "terminals": terminals,
        "timeouts": np.isin(np.arange(row_count), end_indices) & ~terminals,
    }


def train_small_run(run_dir, data, algorithm="bc", **settings):
    config = make_small_config(algorithm, run_dir=run_dir, train__episodes=1, train__evaluations=1)
    return ebpo.train(config | {"train.updates": 50} | settings, data=data)


@pytest.fixture(autouse=True)
def short_evaluations(monkeypatch):
    for name in ("halfcheetah", "ant"):
        monkeypatch.setitem(tasks._TASKS, name, replace(tasks.find_task(name), max_steps=5))


@pytest.mark.parametrize(
    ("name", "sizes", "expected_count"),
    [
        ("halfcheetah", (17, 6), 0),
        ("HalfCheetah-v5", (17, 6), 0),
        ('{"id": "HalfCheetah-v4", "kwargs": {"ctrl_cost_weight": 0}}', (17, 6), 0),
        ("halfcheetah-jump", (18, 6), 0),
        ("safety-halfcheetah", (18, 6), 0),
        ("dmsd", (6, 2), 0),
        ("ib", (180, 3), 0),
        ("Pendulum-v1", (3, 1), 0),
        ('{"id": "Pendulum-v1", "additional_wrappers": [{}]}', (3, 1), 1),
        ("walker2d", (17, 6), 1),
        ("InvertedPendulum-v5", (4, 1), 1),
    ],
)
def test_terminal_flags_become_timeouts_if_the_task_never_terminates(name, sizes, expected_count):
    dataset = ebpo.load_dataset(make_arrays((30, 7, 30), sizes=sizes))
    resolved = resolve_task(name, dataset)
    assert resolved.dataset.terminals.sum() == expected_count
    assert np.flatnonzero(resolved.dataset.ends).tolist() == [29, 36, 66]
    assert len(resolved.notices) == 1 - expected_count
    assert dataset.terminals.sum() == 1


@pytest.mark.parametrize("name", ["halfcheetah", None])
@pytest.mark.parametrize("omitted_key", [None, "next_observations"])
def test_corrected_dataset_equals_the_correctly_flagged_one(name, omitted_key):
    mislabeled, expected = (
        ebpo.load_dataset({key: value for key, value in arrays.items() if key != omitted_key})
        for arrays in (make_arrays(), make_arrays(terminal_episodes=()))
    )
    assert (
        resolve_task(name, mislabeled).dataset.compute_fingerprint()
        == expected.compute_fingerprint()
    )


@pytest.mark.parametrize(
    ("lengths", "terminal_episodes"),
    [
        ((30, 29, 30, 30), [1]),  # one step before the time limit
        ((30, 30, 30, 12), [3]),  # a failure ends the dataset
        ((30, 12, *[30] * 200), [0, 1]),  # another episode terminates early
        ((30, 30, 30, 30), [0, 1]),  # not rare
        ((22, 30, 25, 30, 28), [1]),  # no common time limit
        ((3,) * 40, [1]),  # at the time limit by chance
        ((30,), [0]),
    ],
)
def test_real_terminations_are_kept_without_a_task(lengths, terminal_episodes):
    resolved = resolve_task(None, ebpo.load_dataset(make_arrays(lengths, terminal_episodes)))
    assert (resolved.dataset.terminals.sum(), resolved.notices) == (len(terminal_episodes), [])


@pytest.mark.parametrize(
    ("changes", "name", "ending"),
    [
        ({"rewards": -100}, None, "auto"),
        ({"next_observations": 9}, None, "auto"),
        ({}, None, "failure"),
        ({}, "walker2d", "auto"),
    ],
)
def test_termination_at_the_time_limit_is_kept_given_evidence(changes, name, ending):
    arrays = make_arrays()
    for key, value in changes.items():
        arrays[key][59] = value
    assert resolve_task(name, ebpo.load_dataset(arrays), ending).dataset.terminals[59]


def test_mislabeled_flag_changes_neither_the_scaling_nor_the_stored_fingerprint(tmp_path):
    mislabeled = ebpo.load_dataset(make_arrays())
    run = train_small_run(tmp_path, mislabeled, task="halfcheetah")
    assert run.spec.reward_shift == pytest.approx(mislabeled.rewards.mean())
    assert not run.spec.ends_in_failure
    assert run.spec.reward_scale == pytest.approx(mislabeled.rewards.std())
    assert (
        json.loads((run.path / "run.json").read_text())["dataset"]
        == mislabeled.compute_fingerprint()
    )


def test_run_started_with_a_mislabeled_flag_resumes_with_its_stored_scaling(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(resolve, "has_only_mislabeled_timeouts", lambda dataset: False)
        stored = train_small_run(tmp_path, make_arrays())
    monkeypatch.setattr("ebpo.training.launch.launch_jobs", lambda jobs: jobs)
    job = train_small_run(tmp_path, make_arrays())
    assert stored.spec.can_terminate
    assert job.datamodule.spec.to_dict() == stored.spec.to_dict()


def test_inspect_reports_a_mislabeled_flag(tmp_path, capsys):
    np.savez(tmp_path / "data.npz", **make_arrays())
    assert main(["inspect", str(tmp_path / "data.npz"), "task=halfcheetah", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["terminal_episodes"] == 0
    assert "halfcheetah never terminates" in result["warnings"][-1]


@pytest.fixture
def minari():
    return pytest.importorskip("minari")


@pytest.fixture
def create_minari_dataset(minari, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))

    def create_dataset(env, **options):
        env, rng = gymnasium.make(env), np.random.default_rng(0)
        episode = minari.data_collector.EpisodeBuffer(
            observations=rng.normal(size=(31, *env.observation_space.shape)),
            actions=rng.uniform(-1, 1, (30, *env.action_space.shape)),
            rewards=rng.normal(size=30),
            terminations=np.zeros(30, bool),
            truncations=np.arange(30) == 29,
        )
        with warnings.catch_warnings(action="ignore"):  # about unset optional metadata
            return minari.create_dataset_from_buffers("test-v0", [episode], env, **options)

    return create_dataset


def test_stored_run_uses_minari_evaluation_environment_and_scale(
    minari, create_minari_dataset, tmp_path, capsys
):
    eval_env = gymnasium.make("Pendulum-v1", g=1.6, max_episode_steps=7)
    dataset = create_minari_dataset(
        "Pendulum-v1", eval_env=eval_env, ref_min_score=-90.0, ref_max_score=-2.0
    )
    run = train_small_run(tmp_path / "run", "minari:test-v0")
    with load_task(run.config.task, 3, 1, True).make() as env:
        assert (env.unwrapped.g, env.spec.max_episode_steps) == (1.6, 7)
    expected = 100 * minari.get_normalized_score(dataset, run.result["return"])
    assert run.result["score"] == pytest.approx(expected)
    shutil.rmtree(tmp_path / "minari")
    assert main(["evaluate", str(run.path)]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(expected)


def test_minari_reference_scores_override_d4rl_scores(minari, create_minari_dataset):
    dataset = create_minari_dataset(
        "Hopper-v5", eval_env="Hopper-v5", ref_min_score=0, ref_max_score=4000.0
    )
    task = resolve_task("auto", ebpo.load_dataset("minari:test-v0")).task
    assert task.terminated is not None
    expected = 100 * minari.get_normalized_score(dataset, 1234.0)
    assert task.score(1234.0) == tasks.find_task(task.name).score(1234.0) == pytest.approx(expected)


@pytest.mark.parametrize("scores", [(1, 1.0), (0, float("nan")), (0, "1"), (0, None)])
def test_invalid_reference_scores_are_rejected(scores):
    spec = {"id": "Pendulum-v1", "ref_min_score": scores[0], "ref_max_score": scores[1]}
    with pytest.raises(ebpo.UserError, match="two different finite numbers"):
        tasks.find_task(json.dumps(spec))


def test_missing_recorded_environment_blocks_neither_training_nor_resuming(
    create_minari_dataset, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(training.log, "handlers", [caplog.handler])
    create_minari_dataset("Pendulum-v1")
    with monkeypatch.context() as patch:
        patch.delitem(gymnasium.registry, "Pendulum-v1")
        run = train_small_run(tmp_path / "run", "minari:test-v0")
        with pytest.raises(ebpo.UserError, match="Pendulum-v1"):
            train_small_run(tmp_path / "explicit", "minari:test-v0", task="Pendulum-v1")
    assert run.config.task is None
    assert "without the recorded task" in caplog.text
    assert train_small_run(tmp_path / "run", "minari:test-v0").result == run.result


def test_unusable_task_is_an_error_only_if_required():
    dataset = ebpo.load_dataset(make_arrays(terminal_episodes=()))
    assert resolve_task("hopper", dataset, required=False).task is None
    with pytest.raises(ebpo.UserError, match=r"\(11,\)"):
        resolve_task("hopper", dataset)


def pad_arrays(arrays, value=0):
    return arrays | {
        key: np.pad(arrays[key], ((0, 0), (0, 84)), constant_values=value)
        for key in ("observations", "next_observations")
    }


@pytest.mark.parametrize(("size", "algorithm"), [(27, "bc"), (111, "mopo")])
def test_ant_trains_and_evaluates(size, algorithm, reference_data, tmp_path):
    with h5py.File(reference_data / "cs285" / "ant_expert_2ep.hdf5") as file:
        arrays = {key: value[:200] for key, value in file.items()}
    run = train_small_run(
        tmp_path, pad_arrays(arrays) if size == 111 else arrays, algorithm, task="ant"
    )
    assert run.spec.observation_size == size
    assert run.evaluate()["score"] == pytest.approx(100 * (run.result["return"] + 325.6) / 4205.3)


def test_padded_ant_frames_are_the_simulators_observation_and_zeros():
    with load_task("ant", 222, 2, True).make() as env:
        observation, _ = env.reset(seed=0)
        state = env.unwrapped.data
        assert observation.tolist() == [*state.qpos[2:], *state.qvel, *[0] * 84] * 2


def test_ant_data_with_contact_forces_is_rejected():
    dataset = ebpo.load_dataset(pad_arrays(make_arrays(sizes=(27, 8)), 0.5))
    with pytest.raises(ebpo.UserError, match="nonzero values from column 27"):
        resolve_task("ant", dataset)
