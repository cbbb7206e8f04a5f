"""Dict observations from Minari datasets to training, evaluation and the policy."""

import json
import sys
import warnings
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from fixtures import make_small_config

import ebpo
from ebpo.envs.robotics import make_robotics_env
from ebpo.envs.tasks import find_task

DATASETS = {  # D4RL ID: Minari ID, environment, arguments, storage
    "maze2d-umaze-dense-v1": ("pointmaze/umaze-dense-v2", "PointMaze_UMazeDense-v3", {}, "hdf5"),
    "antmaze-umaze-v2": ("antmaze/umaze-v1", "AntMaze_UMaze-v4", {}, "parquet"),
    "pen-human-v1": ("pen/human-v2", "AdroitHandPen-v1", {}, "hdf5"),
    "kitchen-mixed-v0": (
        "kitchen/mixed-v2",
        "FrankaKitchen-v1",
        {"tasks_to_complete": ["microwave", "kettle"]},
        "arrow",
    ),
}


def stack_steps(steps):
    if isinstance(steps[0], dict):
        return {key: stack_steps([step[key] for step in steps]) for key in steps[0]}
    return np.array(steps)


@pytest.fixture
def record_dataset(tmp_path, monkeypatch):
    """Return a function that records 10 random steps, and returns the first observation."""
    minari = pytest.importorskip("minari")
    pytest.importorskip("gymnasium_robotics")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def record_episode(name):
        minari_id, env_id, kwargs, storage = DATASETS[name]
        spec = gymnasium.spec(env_id)
        env = make_robotics_env(replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=10))
        env.action_space.seed(0)
        first, actions = env.reset(seed=0)[0], [env.action_space.sample() for _ in range(10)]
        observations, *fields, _ = zip(*map(env.step, actions), strict=True)
        fields = map(np.array, fields)
        episode = minari.data_collector.EpisodeBuffer(
            observations=stack_steps([first, *observations]),
            actions=np.array(actions),
            **dict(zip(("rewards", "terminations", "truncations"), fields, strict=True)),
        )
        scale = {"ref_min_score": 0.0, "ref_max_score": 50.0}
        with warnings.catch_warnings(action="ignore"):  # about unset author and license fields
            minari.create_dataset_from_buffers(
                f"D4RL/{minari_id}", [episode], env, data_format=storage, **scale
            )
        return first

    return record_episode


@pytest.mark.parametrize("name", DATASETS)
def test_task_replays_the_dataset(name, record_dataset):
    record_dataset(name)
    data = ebpo.load_dataset(f"d4rl:{name}")
    with find_task(data.task).make() as env:
        assert np.array_equal(env.reset(seed=0)[0], data.observations[0])
        observation, reward, *_ = env.step(data.actions[0])
    assert np.array_equal(observation, data.next_observations[0])
    assert (reward, len(data)) == (data.rewards[0], 10)


def test_run_is_scored_and_its_policy_accepts_a_dict(record_dataset, tmp_path):
    observation = record_dataset("maze2d-umaze-dense-v1")
    config = make_small_config("bc", run_dir=tmp_path / "run", train__evaluations=1)
    run = ebpo.train(config, ["data.source=d4rl:maze2d-umaze-dense-v1", "train.episodes=1"])
    result = json.loads((run.path / "result.json").read_text())
    assert result["score"] == pytest.approx(2 * result["return"])
    assert run.spec.observation_names[1:3] == ("achieved_goal[1]", "desired_goal[0]")
    vector = np.concatenate([observation[key] for key in sorted(observation)])
    assert np.array_equal(run.policy(observation), run.policy(vector))


def test_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    with pytest.raises(ebpo.UserError, match=r"ebpo\[robotics\]"):
        find_task("AntMaze_UMaze-v4")


def test_missing_dataset_names_the_download_command(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(ebpo.UserError, match="minari download D4RL/antmaze/large-play-v1"):
        ebpo.load_dataset("d4rl:antmaze-large-play-v2")
