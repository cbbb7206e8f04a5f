import json
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

from ebpo.data.dataset import from_arrays
from ebpo.envs import tasks
from ebpo.envs.evaluate import compute_episode_returns
from ebpo.envs.resolve import resolve_task
from ebpo.envs.tasks import Task, find_task, register_task
from ebpo.errors import UserError


class EndlessEnv(gymnasium.Env):
    """The reward is always 1, and no episode ends."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, shape=(1,)):
        self.observation_space = gymnasium.spaces.Box(-1, 1, shape)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, False, False, {}


@pytest.fixture
def endless_env_id():
    gymnasium.register("Endless-v0", EndlessEnv)
    yield "Endless-v0"
    del gymnasium.registry["Endless-v0"]


def make_spec_json(name, **fields):
    return json.dumps({"id": name, **fields})


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("Hopper", "hopper"),
        ("hopper-medium-v2", "hopper"),
        ("Walker2d-Medium-Replay-v0", "walker2d"),
        ("halfcheetah-mixed", "halfcheetah"),
        ("HalfCheetah-v2", "halfcheetah"),
        ("HalfCheetah-Jump", "halfcheetah-jump"),
        ("ant-angle", "ant-angle"),
        ("ib-mediocre-0.4", "ib"),
        ("pendulum-v1", "Pendulum-v1"),
    ],
)
def test_alias_resolves_to_the_task_name(alias, name):
    assert find_task(alias).name == name


@pytest.mark.parametrize(
    ("name", "episode_return", "score"),
    [
        ("halfcheetah", 4770.3, 40.7),
        ("HalfCheetah-v5", 3093.3, 27.2),
        ("hopper", 1422.1, 44.3),
        ("Hopper-v4", 467.3, 15.0),
        ("walker2d", 2852.1, 62.1),
        ("ant", 3879.7, 100),
        ("Pendulum-v1", -150, -150),
    ],
)
def test_scores_match_d4rl(name, episode_return, score):
    assert find_task(name).score(episode_return) == pytest.approx(score, abs=0.05)


@pytest.mark.parametrize("name", ["hopper", "walker2d", "ant", "ant-angle", "Hopper-v4"])
def test_termination_function_matches_the_simulator(name):
    task, observations, flags = find_task(name), [], []
    with task.make() as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        while sum(flags) < 5:
            observation, _, is_terminal, is_truncated, _ = env.step(env.action_space.sample())
            observations.append(observation)
            flags.append(is_terminal)
            if is_terminal or is_truncated:
                env.reset()
    observations = np.array(observations)
    assert task.terminated(observations).tolist() == flags
    assert task.terminated(torch.from_numpy(observations)[None]).tolist() == [flags]
    assert task.terminated(torch.full(observations.shape, torch.nan)).all()


def test_hopper_terminates_on_large_values_of_either_sign():
    observations = np.zeros((3, 11))
    observations[:, 0], observations[:, 7] = 1.25, [0, 101, -101]
    assert find_task("hopper").terminated(observations).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("name", "min_return"),
    [("halfcheetah", 3800), ("hopper", 3600), ("walker2d", 5300), ("ant", 4300)],
)
def test_cs285_expert_policies_reach_expected_returns(name, min_return, reference_data):
    with np.load(reference_data / "cs285" / f"{name}_expert_policy.npz") as file:
        net = dict(file)

    def policy(observations):
        padded = np.pad(observations, ((0, 0), (0, net["obs_mean"].size - observations.shape[1])))
        values = (padded - net["obs_mean"]) / (net["obs_std"] + 1e-6)
        values = np.tanh(np.tanh(values @ net["W0"] + net["b0"]) @ net["W1"] + net["b1"])
        return (values @ net["W2"] + net["b2"]).clip(-1, 1)

    assert np.median(compute_episode_returns(find_task(name), policy, 3, seed=0)) > min_return


def test_jump_rewards_height_and_caps_velocity():
    with find_task("halfcheetah-jump").make() as env:
        observation, _ = env.reset(seed=0)
        state, initial_height = env.unwrapped.data, observation[8]
        assert initial_height == pytest.approx(0.7 + state.qpos[1])
        for velocity in (0.0, 9.0):
            state.qvel[0], previous_position = velocity, state.qpos[0]
            observation, reward, *_ = env.step(np.full(6, 0.5))
            forward_reward = 3.0 if velocity else (state.qpos[0] - previous_position) / 0.05
            assert reward == pytest.approx(
                forward_reward - 0.15 + 15 * (observation[8] - initial_height)
            )
            assert observation[8] == pytest.approx(0.7 + state.qpos[1], abs=0.025)
            assert np.delete(observation, 8).tolist() == [*state.qpos[1:], *state.qvel]


def test_ant_angle_rewards_velocity_at_thirty_degrees():
    with find_task("ant-angle").make() as env:
        env.reset(seed=0)
        state = env.unwrapped.data
        for _ in range(10):
            previous_position = state.body("torso").xpos[:2].copy()
            observation, reward, *_ = env.step(np.full(8, 0.5))
            vx, vy = (state.body("torso").xpos[:2] - previous_position) / 0.05
            contact = 0.0005 * (state.cfrc_ext.clip(-1, 1) ** 2).sum()
            assert reward == pytest.approx(vx * 3**0.5 / 2 + vy / 2 + 1 - 1.0 - contact)
    assert observation.shape == (27,)


def test_episode_without_a_time_limit_is_truncated(endless_env_id):
    assert compute_episode_returns(find_task(endless_env_id), np.zeros_like, 1, 0).tolist() == [
        10_000
    ]


def test_spec_time_limit_may_exceed_the_default(endless_env_id):
    task = find_task(make_spec_json(endless_env_id, max_episode_steps=10_001))
    assert compute_episode_returns(task, np.zeros_like, 1, 0).tolist() == [10_001]


def test_registered_task_uses_its_discount_and_max_steps(monkeypatch):
    monkeypatch.setattr(tasks, "_TASKS", {})
    register_task(Task("Kiln", EndlessEnv, discount=0.5, max_steps=3))
    assert compute_episode_returns(find_task("kiln"), np.zeros_like, 2, 0).tolist() == [1.75, 1.75]


def test_spec_restores_kwargs_and_ignores_entry_points(monkeypatch, caplog):
    monkeypatch.setattr(tasks.log, "handlers", [caplog.handler])
    stored = json.loads(gymnasium.make("Pendulum-v1", g=2.5, max_episode_steps=7).spec.to_json())
    stored["entry_point"] = "this:s"
    stored["additional_wrappers"] = [{"name": "Zen", "entry_point": "this:s", "kwargs": {}}]
    task = find_task(json.dumps(stored))
    assert "wrappers" in caplog.text
    with find_task(task.name).make() as env:
        assert (env.unwrapped.g, env.spec.max_episode_steps) == (2.5, 7)
    assert "this" not in sys.modules


def test_modified_environment_drops_inapplicable_d4rl_settings():
    default = find_task(gymnasium.spec("Hopper-v5").to_json())
    assert (default.name, default.reference) == ("Hopper-v5", find_task("hopper").reference)
    modified = find_task(make_spec_json("Hopper-v5", kwargs={"terminate_when_unhealthy": False}))
    assert modified.terminated is modified.reference is None
    shortened = find_task(make_spec_json("Hopper-v5", max_episode_steps=50))
    assert (shortened.terminated, shortened.reference) == (default.terminated, None)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hoper", "did you mean 'hopper'"),
        ("Pendulum-v7", "did you mean 'Pendulum-v1'"),
        ("CartPole-v1", "continuous actions"),
        ("this:Pendulum-v1", "may not import"),
        (make_spec_json("this:Pendulum-v1"), "may not import"),
        (
            make_spec_json("GymV26Environment-v0", kwargs={"env_id": "this:Zen-v0"}),
            "may not import",
        ),
        (make_spec_json("Pendulum-v1", kwargs={"gravity": 1}), "cannot make Pendulum-v1.*gravity"),
        (make_spec_json("Pendulum-v1", max_episode_steps=-1), "max_episode_steps"),
        (make_spec_json("Endless-v0", kwargs={"shape": [8, 8, 3]}), "not images"),
        ('{"id": ', "JSON"),
    ],
)
def test_invalid_task_is_rejected(name, message, endless_env_id):
    with pytest.raises(UserError, match=message):
        find_task(name)
    assert "this" not in sys.modules


def test_tasks_print_nothing_write_no_files_and_do_not_import_torch(tmp_path):
    script = """
import sys
import ebpo.envs.generated
from ebpo.envs.tasks import find_task
for name in ("halfcheetah", "Hopper-v4", "halfcheetah-jump", "ib"):
    env = find_task(name).make()
    env.reset()
    env.step(env.action_space.sample())
assert "torch" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")
    assert not list(tmp_path.iterdir())


def test_action_bounds_require_matching_dataset_sizes():
    data = from_arrays(
        {"observations": np.eye(3), "actions": np.ones(3), "rewards": np.ones(3)}, "the dataset"
    )
    assert np.ravel(resolve_task("Pendulum-v1", data).action_bounds).tolist() == [-2, 2]
    with pytest.raises(UserError, match=r"observations of shape \(11,\).*\(3,\)"):
        resolve_task("hopper", data)
