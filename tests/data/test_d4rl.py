"""D4RL IDs, downloaded from a server on the loopback interface."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import h5py
import numpy as np
import pytest

from ebpo import UserError, load_dataset
from ebpo.data.readers import d4rl

V2_PATH = "gym_mujoco_v2/hopper_medium_replay-v2.hdf5"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "remote")
    with HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("EBPO_D4RL_URL", f"http://127.0.0.1:{httpd.server_port}")
        monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield httpd
        httpd.shutdown()


def write_dataset(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["observations"] = np.random.default_rng(0).normal(size=(20, 11))
        file["actions"], file["rewards"] = np.zeros((20, 3)), np.arange(20.0)
        file["terminals"], file["timeouts"] = np.arange(20) == 19, np.zeros(20, bool)
    return path


def test_download_is_verified_and_cached(tmp_path, monkeypatch):
    remote = write_dataset(tmp_path / "remote" / V2_PATH)
    checksum = hashlib.sha256(remote.read_bytes()).hexdigest()
    monkeypatch.setitem(d4rl.SHA256, "hopper-medium-replay", checksum)
    data = load_dataset("d4rl:hopper-medium-replay-v2")
    assert (data.task, data.rewards.tolist()) == ("hopper", list(range(20)))
    assert [path.name for path in (tmp_path / "cache").iterdir()] == [remote.name]
    remote.unlink()
    assert (
        load_dataset("d4rl:hopper-medium-replay-v2").compute_fingerprint()
        == data.compute_fingerprint()
    )


def test_download_from_a_flat_mirror_is_cached(tmp_path, monkeypatch):
    remote = write_dataset(tmp_path / "remote" / "ant_medium_expert-v2.hdf5")
    checksum = hashlib.sha256(remote.read_bytes()).hexdigest()
    monkeypatch.setitem(d4rl.SHA256, "ant-medium-expert", checksum)
    assert load_dataset("d4rl:ant-medium-expert-v2").task == "ant"
    assert (tmp_path / "cache" / remote.name).read_bytes() == remote.read_bytes()


@pytest.mark.parametrize("remote_path", [V2_PATH, "hopper_medium_replay-v2.hdf5"])
def test_download_with_wrong_checksum_is_discarded(remote_path, tmp_path):
    write_dataset(tmp_path / "remote" / remote_path)
    with pytest.raises(UserError, match="SHA256"):
        load_dataset("d4rl:hopper-medium-replay-v2")
    assert not list((tmp_path / "cache").iterdir())


def test_truncated_download_without_checksum_is_discarded(tmp_path):
    remote = write_dataset(tmp_path / "remote" / "gym_mujoco" / "hopper_medium.hdf5")
    remote.write_bytes(remote.read_bytes()[:-100])
    with pytest.raises(UserError, match="truncated"):
        load_dataset("d4rl:hopper-medium-v0")
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    ("name", "filename"),
    [
        ("walker2d-medium-replay-v0", "walker_mixed.hdf5"),
        ("hopper-medium-replay-v0", "hopper_mixed.hdf5"),
        ("walker2d-medium-expert-v0", "walker2d_medium_expert.hdf5"),
        ("ant-medium-replay-v0", "ant_mixed.hdf5"),
    ],
)
def test_v0_ids_map_to_their_filenames(name, filename, tmp_path):
    write_dataset(tmp_path / "remote" / "gym_mujoco" / filename)
    assert load_dataset(f"d4rl:{name}").task == name.split("-")[0]


def test_failed_download_reports_url_and_cache_path(tmp_path, server, monkeypatch):
    server.shutdown()
    server.server_close()
    cache_path = tmp_path / "cache" / "hopper_medium_replay-v2.hdf5"
    with pytest.raises(UserError, match=f"{V2_PATH} or .* and save it as {cache_path};"):
        load_dataset("d4rl:hopper-medium-replay-v2")

    warnings = []
    monkeypatch.setattr(d4rl.log, "warning", lambda message, *_: warnings.append(message))
    write_dataset(cache_path)
    assert len(load_dataset("d4rl:hopper-medium-replay-v2")) == 20
    assert "differs from the published file" in warnings[0]


def test_misspelled_id_suggests_closest_match():
    with pytest.raises(UserError, match="did you mean 'hopper-medium-v2'"):
        load_dataset("d4rl:hoper-medium-v2")
