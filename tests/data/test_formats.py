"""File formats: all give the same arrays, and none can execute code or exhaust memory."""

import io
import json
import os
import pickle
import subprocess
import sys
import warnings
import zipfile
from itertools import pairwise

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from ebpo import UserError, load_dataset


def make_episodes(seed):
    """Return float32 episodes, which every format stores exactly. Only the second terminates."""
    rng = np.random.default_rng(seed)
    return [
        {
            "observations": rng.normal(size=(steps + 1, 3)).astype(np.float32),
            "actions": rng.normal(size=(steps, 1)).astype(np.float32),
            "rewards": rng.normal(size=steps).astype(np.float32),
            "terminations": (np.arange(steps) == steps - 1) & (index == 1),
            "truncations": (np.arange(steps) == steps - 1) & (index != 1),
        }
        for index, steps in enumerate(rng.integers(1, 9, 12))
    ]


def as_arrays(episodes):
    def concatenate_field(name, rows=slice(None)):
        return np.concatenate([episode[name][rows] for episode in episodes])

    return {
        "observations": concatenate_field("observations", slice(-1)),
        "next_observations": concatenate_field("observations", slice(1, None)),
        "actions": concatenate_field("actions"),
        "rewards": concatenate_field("rewards"),
        "terminals": concatenate_field("terminations"),
        "timeouts": concatenate_field("truncations"),
    }


def as_table(episodes):
    """Return one row per step, plus one for the final observation of a truncated episode."""
    rows = []
    for index, episode in enumerate(episodes):
        steps = zip(
            episode["actions"][:, 0], episode["rewards"], episode["terminations"], strict=True
        )
        steps = [*steps, (0, 0, False)][: len(episode["rewards"]) + episode["truncations"][-1]]
        for observation, (action, reward, terminated) in zip(
            episode["observations"], steps, strict=False
        ):
            rows.append([index, *map(float, [*observation, action, reward]), bool(terminated)])
    return pd.DataFrame(rows, columns=["run", "x", "y", "z", "u", "r", "terminated"])


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@pytest.fixture
def write_minari(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write_dataset(name, episodes, env="Pendulum-v1", **options):
        buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes]
        with warnings.catch_warnings(action="ignore"):  # about unset author and license fields
            minari.create_dataset_from_buffers(name, buffers, env, **options)
        return tmp_path / name

    return write_dataset


def assert_arrays_equal(data, arrays):
    for name, array in arrays.items():
        rows = data.next_known if name == "next_observations" else slice(None)
        assert np.array_equal(getattr(data, name)[rows], array[rows]), name
    assert data.next_known[~data.terminals].all()


@pytest.mark.parametrize("seed", range(5))
def test_all_formats_give_the_same_arrays(seed, tmp_path):
    arrays, table = as_arrays(make_episodes(seed)), as_table(make_episodes(seed))
    list_table = pd.DataFrame({name: list(array) for name, array in arrays.items()})
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    list_table.to_parquet(tmp_path / "lists.parquet")
    for source in (list_table, tmp_path / "a.npz", tmp_path / "lists.parquet"):
        assert_arrays_equal(load_dataset(source), arrays)
    assert_arrays_equal(load_dataset(write_hdf5(tmp_path / "a.H5", arrays)), arrays)

    table.to_csv(tmp_path / "a.csv")
    table.to_parquet(tmp_path / "a.parquet", row_group_size=7)
    columns = {"observations": "x,y,z", "actions": "u", "reward": "r"}
    columns |= {"episode": "run", "terminal": "terminated"}
    for source in (table, table.set_index("run"), tmp_path / "a.csv", tmp_path / "a.parquet"):
        assert_arrays_equal(load_dataset(source, {"data.columns": columns}), arrays)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_dataset_written_by_minari_loads(data_format, write_minari):
    directory = write_minari("lab/swing-v0", make_episodes(0), data_format=data_format)
    for source in (directory, directory / "data", "minari:lab/swing-v0"):
        data = load_dataset(source)
        assert_arrays_equal(data, as_arrays(make_episodes(0)))
        assert data.task == "Pendulum-v1"
        assert data.next_known.all()
    with pytest.raises(UserError, match="did you mean 'lab/swing-v0'"):
        load_dataset("minari:lab/swing-v1")


def test_minari_continuing_episodes_keep_their_last_transition(write_minari):
    episodes = make_episodes(0)
    for previous, episode in pairwise(episodes):
        episode["observations"][0] = previous["observations"][-1]
    data = load_dataset(write_minari("continuing-v0", episodes))
    assert_arrays_equal(data, as_arrays(episodes))
    assert data.next_known.all()


def test_minari_termination_inside_an_episode_loads(write_minari):
    episodes = make_episodes(0)
    episodes[0]["terminations"][0] = True
    assert_arrays_equal(load_dataset(write_minari("inner-v0", episodes)), as_arrays(episodes))


@pytest.mark.parametrize("name", ["a.h5", "a.npz", "a.pickle", "swing-v0/data/main_data.hdf5"])
def test_git_lfs_pointer_is_named(name, tmp_path, write_minari):
    write_minari("swing-v0", make_episodes(0))
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 1000\n")
    with pytest.raises(UserError, match=f"{name} is a Git LFS pointer"):
        load_dataset(tmp_path / name.split("/")[0])


def test_minari_preserves_environment_arguments(write_minari):
    directory = write_minari("moon-v0", make_episodes(0), gymnasium.make("Pendulum-v1", g=1.6))
    assert json.loads(load_dataset(directory).task)["kwargs"] == {"g": 1.6}


def test_minari_entry_point_is_not_imported(write_minari, tmp_path, monkeypatch):
    (tmp_path / "untrusted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    file = write_minari("swing-v0", make_episodes(0)) / "data" / "metadata.json"
    metadata = json.loads(file.read_text())
    spec = json.loads(metadata["env_spec"]) | {"entry_point": "untrusted:Env"}
    del metadata["observation_space"]  # Minari would build the environment to find it
    file.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    assert load_dataset(file.parent).task == "Pendulum-v1"


def test_minari_discrete_actions_are_rejected(write_minari):
    episode = make_episodes(0)[0]
    steps = len(episode["rewards"])
    episode |= {"observations": np.zeros((steps + 1, 4)), "actions": np.zeros(steps, int)}
    with pytest.raises(UserError, match="Discrete actions"):
        load_dataset(write_minari("pole-v0", [episode], "CartPole-v1"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_industrial_benchmark_pickles_load(protocol, tmp_path):
    frames = np.random.default_rng(0).normal(size=(1040, 6))
    states = [frames[step : step + 30][::-1].ravel() for step in range(1011)]
    action = np.array([50, -0.5, -7], ">f4")
    rows = [(states[i], action, np.float64(-i), i == 999, states[i + 1]) for i in range(1010)]
    (tmp_path / "bad.pickle").write_bytes(pickle.dumps(rows, protocol))
    data = load_dataset(tmp_path / "bad.pickle")
    assert (data.task, data.frames, data.newest_first) == ("ib", 30, True)
    assert np.array_equal(data.next_observations, states[1:])
    assert np.array_equal(data.rewards, -np.arange(1010))
    assert (data.actions == [1, -0.5, -1]).all()
    assert data.timeouts.nonzero()[0].tolist() == [999, 1009]
    assert not data.terminals.any()


def test_pickled_code_is_not_executed(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = np.array([DirectoryCreator()])
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([DirectoryCreator()]))
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(np.array([None])))
    np.savez(tmp_path / "c.npz", observations=objects, actions=objects, rewards=objects)
    for name, message in (("a.pkl", "mkdir"), ("b.pkl", "is not numeric"), ("c.npz", "Object")):
        with pytest.raises(UserError, match=message):
            load_dataset(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("reference_type", ["link", "soft link", "storage", "virtual"])
def test_hdf5_references_to_other_files_are_rejected(reference_type, tmp_path):
    arrays = as_arrays(make_episodes(0))
    external_path = str(write_hdf5(tmp_path / "other.h5", arrays))
    shape = arrays.pop("rewards").shape
    with h5py.File(write_hdf5(tmp_path / "a.h5", arrays), "a") as file:
        if reference_type == "link":
            file["rewards"] = h5py.ExternalLink(external_path, "rewards")
        elif reference_type == "soft link":
            file["external"] = h5py.ExternalLink(external_path, "/")
            file["rewards"] = h5py.SoftLink("/external/rewards")
        elif reference_type == "storage":
            file.create_dataset("rewards", shape, "u1", external=[(external_path, 0, shape[0])])
        else:
            layout = h5py.VirtualLayout(shape, "f4")
            layout[:] = h5py.VirtualSource(external_path, "rewards", shape)
            file.create_virtual_dataset("rewards", layout)
    with pytest.raises(UserError, match=r"rewards is (a link|stored in external files)"):
        load_dataset(tmp_path / "a.h5")


def test_declared_size_above_memory_limit_is_rejected(tmp_path):
    header = io.BytesIO()
    declared = {"descr": "<f4", "fortran_order": False, "shape": (10**13, 3)}
    np.lib.format.write_array_header_1_0(header, declared)
    with h5py.File(tmp_path / "a.h5", "w") as file, zipfile.ZipFile(tmp_path / "a.npz", "w") as npz:
        for name in ("observations", "actions", "rewards"):
            file.create_dataset(name, (10**13, 3), "f4", chunks=(10, 3))
            npz.writestr(f"{name}.npy", header.getvalue())
    for name in ("a.h5", "a.npz"):
        with pytest.raises(UserError, match=r"too large: its 360,000\.0 GB"):
            load_dataset(tmp_path / name)


def test_parquet_memory_estimate_uses_value_count(tmp_path, monkeypatch):
    zeros = pa.FixedSizeListArray.from_arrays(np.zeros(1_000_000), 1000)
    table = pa.table({"observations": zeros, "actions": np.ones(1000), "rewards": np.ones(1000)})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert (tmp_path / "a.parquet").stat().st_size < 100_000
    (tmp_path / "limit").write_text("10000000\n")
    monkeypatch.setattr("ebpo.data.memory._CGROUP_LIMIT_PATH", tmp_path / "limit")
    with pytest.raises(UserError, match="too large"):
        load_dataset(tmp_path / "a.parquet")


@pytest.mark.parametrize("name", ["a.hdf5", "a.npz", "a.parquet", "a.pickle"])
@pytest.mark.parametrize("fraction", [0, 0.6])
def test_truncated_file_is_rejected(name, fraction, tmp_path):
    arrays = as_arrays(make_episodes(0))
    write_hdf5(tmp_path / "a.hdf5", arrays)
    np.savez(tmp_path / "a.npz", **arrays)
    as_table(make_episodes(0)).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.pickle").write_bytes(pickle.dumps(list(arrays.values())))
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UserError, match=f"{name} is .*corrupt"):
        load_dataset(tmp_path / name)


def test_reading_hdf5_does_not_import_slow_libraries(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", as_arrays(make_episodes(0)))
    script = "import sys, ebpo; ebpo.load_dataset(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert not {"torch", "pandas", "pyarrow", "gymnasium"} & set(modules)


@pytest.mark.parametrize(
    ("task", "returns"),
    [
        ("hopper", [3717, 3718]),
        ("halfcheetah", [4068, 4002]),
        ("walker2d", [5329, 5437]),
        ("ant", [4713, 4651]),
    ],
)
def test_cs285_datasets_have_published_returns(task, returns, reference_data):
    data = load_dataset(reference_data / "cs285" / f"{task}_expert_2ep.hdf5")
    assert data.timeouts.nonzero()[0].tolist() == [999, 1999]
    assert data.rewards.reshape(2, -1).sum(1) == pytest.approx(returns, abs=1)
