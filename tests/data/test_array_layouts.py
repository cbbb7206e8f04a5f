"""Other libraries' layouts give the transitions of the episodes that they were written from."""

import json
import pickle
import sys
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

from ebpo import UserError, load_dataset

LENGTHS = np.array([12, 5, 12, 7, 12, 12, 3, 9, 12, 12, 12, 12])  # 120 rows; the time limit is 12
ENDS = np.isin(np.arange(120) + 1, LENGTHS.cumsum())
STARTS, EPISODE_IDS = np.roll(ENDS, 1), np.repeat(np.arange(12), LENGTHS)
TERMINALS = ENDS & (LENGTHS < 12)[EPISODE_IDS]
TIMEOUTS = ENDS & ~TERMINALS
STEPS = np.concatenate([np.arange(length) for length in LENGTHS])

_rng = np.random.default_rng(0)
STATES = [
    (_rng.normal(0, 9, 3) + _rng.normal(size=(n + 1, 3)).cumsum(0)).astype("f4") for n in LENGTHS
]
OBSERVATIONS = np.concatenate([states[:-1] for states in STATES])
NEXT = np.concatenate([states[1:] for states in STATES])
ACTIONS = _rng.uniform(-1, 1, (120, 2)).astype("f4")
REWARDS = np.arange(1, 121, dtype="f4")
CORE = {"observations": OBSERVATIONS, "actions": ACTIONS, "rewards": REWARDS}
FLAGS = {"terminals": TERMINALS, "timeouts": TIMEOUTS}
COMPLETE = CORE | FLAGS | {"next_observations": NEXT}


def split_episodes(array):
    return np.split(array, LENGTHS.cumsum()[:-1])


def assert_transitions(data, has_final_observations=True):
    rows = np.ones(120, bool) if has_final_observations else ~TIMEOUTS
    for key, expected in (CORE | {"terminals": TERMINALS}).items():
        assert np.array_equal(getattr(data, key), expected[rows]), key
    assert np.array_equal(data.next_known, (has_final_observations | ~TERMINALS)[rows])
    assert np.array_equal(data.next_observations[data.next_known], NEXT[rows][data.next_known])
    assert (data.ends.sum(), data.discontinuity_count) == (12, 0)


def write_arrays(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(arrays))
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def make_episode_keys(pattern, **fields):
    return {
        pattern.format(field=field, episode=index): value
        for field, values in fields.items()
        for index, value in enumerate(values)
    }


EPISODES = {"actions": split_episodes(ACTIONS), "rewards": split_episodes(REWARDS)}
WITH_FINAL_OBSERVATIONS = {
    "states": {"states": OBSERVATIONS, "next_states": NEXT, "dones": ENDS}
    | {"actions": ACTIONS, "rewards": REWARDS[:, None]},
    "neorl": {"obs": OBSERVATIONS, "next_obs": NEXT, "action": ACTIONS, "reward": REWARDS}
    | {"done": ENDS, "index": np.flatnonzero(STARTS)},
    "final observations": CORE | FLAGS | {"observations": np.concatenate(STATES)},
    "imitation": {"obs": np.concatenate(STATES), "acts": ACTIONS, "rews": REWARDS}
    | {"indices": LENGTHS.cumsum()[:-1], "terminal": np.ones(12, bool)},
    "ogbench": CORE | {"next_observations": NEXT, "terminals": ENDS, "masks": 1.0 - TERMINALS},
    "groups": make_episode_keys(
        "episode_{episode}/{field}", observations=STATES, terminated=LENGTHS < 12, **EPISODES
    ),
}
WITHOUT_FINAL_OBSERVATIONS = {
    "d3rlpy 1": CORE
    | {"terminals": TERMINALS, "episode_terminals": ENDS * 1.0}
    | {"discrete_action": False, "version": b"1.0"},
    "d3rlpy 2": {"num_episodes": 12, "columns": b"observations"}
    | make_episode_keys(
        "{field}_{episode}",
        observations=split_episodes(OBSERVATIONS),
        terminated=LENGTHS < 12,
        **EPISODES,
    ),
    "stable-baselines": {"obs": OBSERVATIONS, "actions": ACTIONS, "rewards": REWARDS}
    | {"episode_starts": STARTS, "episode_returns": np.zeros(12)},
    "dones": CORE | {"dones": ENDS},
    "ids": CORE | {"terminals": TERMINALS, "episode_id": EPISODE_IDS % 5},
    "lengths": CORE | {"terminals": TERMINALS, "episode_lengths": LENGTHS},
    "end indices": CORE | {"terminals": TERMINALS, "episode_ends": LENGTHS.cumsum()},
}
LAYOUTS = WITH_FINAL_OBSERVATIONS | WITHOUT_FINAL_OBSERVATIONS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_loads_from_every_container(layout, tmp_path):
    arrays = LAYOUTS[layout]
    paths = [write_arrays(tmp_path / name, arrays) for name in ("a.h5", "a.npz", "a.pkl")]
    for source in (arrays, *paths):
        assert_transitions(load_dataset(source), layout in WITH_FINAL_OBSERVATIONS)


def test_one_appended_observation_completes_the_last_transition():
    data = load_dataset(CORE | {"observations": np.vstack([OBSERVATIONS, NEXT[-1]])} | FLAGS)
    assert (len(data), data.ends.sum()) == (120 - TIMEOUTS[:-1].sum(), 12)
    assert np.array_equal(data.next_observations[-1], NEXT[-1])


def test_list_of_episodes_loads(tmp_path):
    episodes = [
        dict(zip(COMPLETE, arrays, strict=True))
        for arrays in zip(*map(split_episodes, COMPLETE.values()), strict=True)
    ]
    for source in (episodes, write_arrays(tmp_path / "a.pkl", episodes)):
        assert_transitions(load_dataset(source))
    del episodes[3]["terminals"]
    with pytest.raises(UserError, match="every episode's 'terminals'"):
        load_dataset(episodes)


def test_robomimic_demonstration_continues_after_success(tmp_path):
    fields = EPISODES | {"dones": split_episodes(TERMINALS | np.roll(TERMINALS, -1))}
    for group, array in (("obs", OBSERVATIONS), ("next_obs", NEXT)):
        fields[f"{group}/robot0_eef_pos"] = split_episodes(array[:, 1:])
        fields[f"{group}/object"] = split_episodes(array[:, 0])
        fields[f"{group}/image"] = split_episodes(np.zeros((120, 2, 2, 3), np.uint8))
    arrays = make_episode_keys("data/demo_{episode}/{field}", **fields, states=EPISODES["actions"])
    path = write_arrays(tmp_path / "a.hdf5", arrays | {"mask/train": [b"demo_0"]})
    with pytest.raises(UserError, match=r"'image' .* data\.keys\.observations"):
        load_dataset(path)
    data = load_dataset(path, ["data.keys.observations=obs/robot0_eef_pos,obs/object"])
    assert_transitions(data)
    assert data.observation_names == ("object", "robot0_eef_pos[0]", "robot0_eef_pos[1]")


def test_imitation_directory_loads(tmp_path):
    fields = {"obs": STATES, "acts": EPISODES["actions"], "rews": EPISODES["rewards"]}
    columns = {name: [array.tolist() for array in arrays] for name, arrays in fields.items()}
    table = pa.table(columns | {"terminal": [True] * 12})
    with pa.ipc.new_stream(tmp_path / "data-00000-of-00001.arrow", table.schema) as writer:
        writer.write(table)
    (tmp_path / "state.json").write_text(json.dumps({}))
    assert_transitions(load_dataset(tmp_path))


def test_ogbench_file_needs_rewards_and_its_terminals_are_timeouts():
    arrays = CORE | {"terminals": np.arange(120) % 12 == 11, "qpos": NEXT, "qvel": NEXT}
    data = load_dataset(arrays)
    assert (len(data), data.timeouts.sum(), data.terminals.sum()) == (110, 10, 0)
    compact = {"terminals": np.arange(120) % 12 >= 10, "valids": ~arrays["terminals"]}
    assert load_dataset(CORE | compact).compute_fingerprint() == data.compute_fingerprint()
    assert load_dataset(arrays | {"terminals": TERMINALS}).terminals.sum() == 4
    with pytest.raises(UserError, match="singletask"):
        load_dataset({key: value for key, value in arrays.items() if key != "rewards"})


def test_d3rlpy_file_before_version_1_is_rejected():
    with pytest.raises(UserError, match="one row after its action"):
        load_dataset(CORE | {"episode_terminals": ENDS, "discrete_action": False})


def split_environments(arrays, time_axis):
    """Return 2 environments of 60 steps; row 59 ends an episode."""
    return {k: a.reshape(2, 60, *a.shape[1:]).swapaxes(1, time_axis) for k, a in arrays.items()}


@pytest.mark.parametrize("time_axis", [0, 1])
@pytest.mark.parametrize("has_next", [True, False])
def test_time_axis_is_inferred(time_axis, has_next):
    arrays = COMPLETE if has_next else CORE | FLAGS
    data = load_dataset(split_environments(arrays, time_axis))
    assert_transitions(data, has_next)


def test_ambiguous_time_axis_must_be_set():
    noise = np.random.default_rng(0).normal(size=(20, 30, 3))
    arrays = {"observations": noise, "actions": noise, "rewards": noise[..., 0]}
    with pytest.raises(UserError, match=r"data\.time_axis"):
        load_dataset(arrays)
    assert load_dataset(arrays, ["data.time_axis=0"]).ends.sum() == 30
    appended = arrays | {"observations": np.concatenate([noise, noise[:, :1]], 1)}
    assert (len(load_dataset(appended)), load_dataset(appended).ends.sum()) == (600, 20)
    noise[3, -4:] = 0
    with pytest.raises(UserError, match="padded with zeros"):
        load_dataset(arrays, ["data.time_axis=1"])


@pytest.mark.parametrize("has_next", [True, False])
def test_reset_steps_of_vector_environments_are_dropped(has_next):
    envs = gymnasium.make_vec("Pendulum-v1", 3, "sync", max_episode_steps=10)
    envs.action_space.seed(0)
    observations, steps = envs.reset(seed=0)[0], []
    for _ in range(50):
        actions = envs.action_space.sample()
        steps.append((observations, actions, *envs.step(actions)[:4]))
        observations = steps[-1][2]
    keys = ("obs", "actions", "next_obs", "rewards", "terminations", "truncations")
    arrays = dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))
    data = load_dataset({k: a for k, a in arrays.items() if has_next or k != "next_obs"})
    assert (len(data), data.ends.sum()) == (3 * (45 + has_next), 15)
    assert (data.rewards < 0).all()


def make_tensordict():
    flags = {"terminated": TERMINALS, "truncated": TIMEOUTS, "done": ENDS}
    following = {key: array[:, None] for key, array in (flags | {"reward": REWARDS}).items()}
    arrays = {"observation": OBSERVATIONS, "action": ACTIONS, "step_count": STEPS[:, None]}
    arrays |= {key: np.zeros((120, 1), bool) for key in flags}
    arrays |= {"next": following | {"observation": NEXT}, "collector": {"traj_ids": EPISODE_IDS}}
    return TensorDict(arrays, [120])


def test_tensordict_and_replay_buffer_load():
    transitions = make_tensordict()
    buffer = ReplayBuffer(storage=LazyTensorStorage(200))
    with pytest.raises(UserError, match="empty replay buffer"):
        load_dataset(buffer)
    buffer.extend(transitions[torch.as_tensor(np.argsort(STEPS, kind="stable"))])  # interleaved
    transitions["action"].requires_grad_()
    for source in (transitions, buffer, transitions.reshape(2, 60)):
        assert_transitions(load_dataset(source))


@pytest.mark.parametrize("is_full", [True, False])
def test_stable_baselines3_buffer_is_unrolled_and_unscaled(is_full, tmp_path, monkeypatch):
    module = "stable_baselines3.common.buffers"
    buffer_class = type("ReplayBuffer", (), {"__module__": module})
    for name in ("stable_baselines3", module):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(ReplayBuffer=buffer_class))
    arrays = CORE | {"next_observations": NEXT, "dones": ENDS * 1.0, "timeouts": TIMEOUTS * 1.0}
    arrays = split_environments(arrays | {"actions": ACTIONS / 2}, 0)
    buffer = buffer_class()
    for key, array in arrays.items():
        ring = np.roll(array, 7, 0) if is_full else np.concatenate([array, 0 * array])
        setattr(buffer, key, ring)
    buffer.pos, buffer.full, buffer.device = 7 if is_full else 60, is_full, torch.device("cpu")
    buffer.optimize_memory_usage, buffer.handle_timeout_termination = False, True
    buffer.action_space = gymnasium.spaces.Box(-2, 2, (2,), seed=0)
    data = load_dataset(write_arrays(tmp_path / "buffer.pkl", buffer))
    assert data.actions == pytest.approx(ACTIONS, abs=1e-6)
    assert_transitions(replace(data, actions=ACTIONS))


@pytest.mark.parametrize(
    ("values", "role"),
    [
        (EPISODE_IDS, "episode_ids"),
        (np.char.add("run ", EPISODE_IDS.astype(str)), "episode_ids"),
        (STEPS * 0.05, "step_indices"),
        (STARTS, "episode_starts"),
        (np.flatnonzero(STARTS), "episode_starts"),
        (LENGTHS.cumsum(), "episode_ends"),
        (LENGTHS, "episode_lengths"),
    ],
)
def test_unused_episode_structure_is_rejected_with_its_role(values, role):
    arrays = CORE | {"terminals": TERMINALS, "x": values}
    with pytest.raises(UserError, match=rf"'x' is not used.* data\.keys\.{role}=x"):
        load_dataset(arrays)
    assert_transitions(load_dataset(arrays, {f"data.keys.{role}": "x"}), False)
    assert load_dataset(arrays, ["data.keys.ignored=x"]).ends.sum() == 5
    assert_transitions(load_dataset(arrays | FLAGS), False)  # redundant


@pytest.mark.parametrize("values", [TERMINALS, 0.99 * ~TERMINALS])
@pytest.mark.parametrize("known", [{"next_observations": NEXT}, {"episode_id": EPISODE_IDS}])
def test_unused_termination_flags_are_rejected(values, known):
    with pytest.raises(UserError, match="'x' is not used"):
        load_dataset(CORE | known | {"x": values})


def test_unrelated_arrays_are_ignored():
    extras = {"costs": np.arange(120) % 7 == 3, "seeds": [0, 1, 2], "log_probs": -REWARDS / 7}
    assert_transitions(load_dataset(COMPLETE | extras | {"infos": [{}] * 120}))


def test_table_with_array_keys_uses_its_episode_column():
    table = pd.DataFrame({key: list(array) for key, array in CORE.items()})
    table["terminals"] = TERMINALS
    assert_transitions(load_dataset(table.assign(episode=[f"run {i}" for i in EPISODE_IDS])), False)
    with pytest.raises(UserError, match="'trajectory' is not used"):
        load_dataset(table.assign(trajectory=EPISODE_IDS))


def test_unknown_keys_are_listed_and_can_be_mapped():
    arrays = {"q": OBSERVATIONS[:, :2], "dq": OBSERVATIONS[:, 2], "u": ACTIONS, "r": REWARDS}
    arrays["end"] = ENDS
    with pytest.raises(UserError, match=r"\['q', 'dq', 'u', 'r', 'end'\].*data\.keys\.actions="):
        load_dataset(arrays)
    keys = {"observations": "q,dq", "actions": "u", "rewards": "r", "dones": "end"}
    data = load_dataset(arrays, {"data.keys": keys})
    assert_transitions(data, False)
    assert data.observation_names == ("q[0]", "q[1]", "dq")
    with pytest.raises(UserError, match=r"data\.keys\.dones: .* did you mean 'end'"):
        load_dataset(arrays, {"data.keys": keys | {"dones": "ends"}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"episode_ends": LENGTHS.cumsum() - 1}, "exclusive row indices up to 120"),
        ({"episode_lengths": LENGTHS[1:]}, "sum is the number of actions"),
        ({"episode_id": np.arange(120) % 2}, "interleaved"),
        ({"actions": {"a": ACTIONS, "b": ACTIONS}}, "actions must be one array"),
    ],
)
def test_inconsistent_structure_is_rejected(change, message):
    with pytest.raises(UserError, match=message):
        load_dataset(CORE | change)


def test_cyclic_and_repeated_dicts_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("ebpo.data.arrays.store.MAX_KEY_COUNT", 1000)
    cyclic, repeated = {}, {}
    cyclic["self"] = cyclic
    for _ in range(7):
        repeated = dict.fromkeys(range(30), repeated)
    for content, message in ((cyclic, "levels deep"), (repeated, "more than 1,000 keys")):
        for source in (content, write_arrays(tmp_path / "a.pkl", content)):
            with pytest.raises(UserError, match=message):
                load_dataset(source)
