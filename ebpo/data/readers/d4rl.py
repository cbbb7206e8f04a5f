"""D4RL's datasets by ID.

Locomotion files are read from or downloaded to D4RL's cache directory. The other IDs resolve to
Minari's versions, because D4RL's own files do not match any maintained environment.
"""

import logging
import os
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import pooch

from ebpo.config.schema import DataConfig
from ebpo.data.dataset import Dataset
from ebpo.data.readers.hdf5 import read_hdf5
from ebpo.data.readers.minari import read_minari_id
from ebpo.errors import UserError, flatten_message, make_unknown_name_error

log = logging.getLogger(__name__)

BASE_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
TASKS = ("halfcheetah", "hopper", "walker2d", "ant")
QUALITIES = ("random", "medium", "medium-replay", "medium-expert", "expert")
IDS = {"-".join(parts): parts for parts in product(TASKS, QUALITIES, ("v0", "v2"))}
_ANTMAZES = (
    "umaze",
    "umaze-diverse",
    "medium-play",
    "medium-diverse",
    "large-play",
    "large-diverse",
)
MINARI_IDS = {
    **{f"antmaze-{n}-v{v}": f"D4RL/antmaze/{n}-v1" for n, v in product(_ANTMAZES, "012")},
    **{
        f"maze2d-{maze}{reward}-v{v}": f"D4RL/pointmaze/{maze}{reward}-v2"
        for maze, reward, v in product(("open", "umaze", "medium", "large"), ("", "-dense"), "01")
    },
    **{
        f"{task}-{quality}-v{v}": f"D4RL/{task}/{quality}-v2"
        for task in ("pen", "door", "hammer", "relocate")
        for quality, v in product(("human", "cloned", "expert"), "01")
    },
    **{f"kitchen-{n}-v0": f"D4RL/kitchen/{n}-v2" for n in ("complete", "partial", "mixed")},
}
# Checksums of the v2 files, from TensorFlow Datasets.
SHA256 = {
    "halfcheetah-random": "25407aef85b5d16c0f36b4149341edb4acc6a9e88c1db529b2de19e7464874ba",
    "halfcheetah-medium": "41324e8487a9556d8cfa4538827f8937f4d63dae3030825ebc9f3a726ed08ca0",
    "halfcheetah-medium-replay": "48d494a4770c11f48260736dec090b78bdca8375647ed4d24bfa5b6610c7f683",
    "halfcheetah-medium-expert": "015db75dae5bbe8e94029b71fa0bafc2073365df0c94744e71031189f3f79c06",
    "hopper-random": "63103ef7059db4c0819bd054f4e83ff339030b50bcdb46bdbe50385f234b5054",
    "hopper-medium": "5bdf1bc4a713c82941de44633df669b36c89850b652a25985166796d25cf71a0",
    "hopper-medium-replay": "e121c5f7c9857a307baa9edc6a2c3b48e85fedb9ac316ecddd0f48ca7ef4e39b",
    "hopper-medium-expert": "9d51ad87f8c905be3880d84c6140bcdb7fbf39a19e046a237f238ba34fec9e26",
    "walker2d-random": "4e863bb6090cf4a461548bd470564b32f1ae5b32ef3085f816b2ede7f092e7fa",
    "walker2d-medium": "cf00f43add04c17fdfc2958dd581dea0851b2e5bedbe6fda073758a8f841aeda",
    "walker2d-medium-replay": "e75de96a4f77acf7d4e0d6fdf0d7ccb177c26c44bb4388e4fd99f543ccfa18db",
    "walker2d-medium-expert": "6b8d7f868c45bbaedf460be797fb7271b46dee6ebe45fe7a64319f2005b59a04",
    "ant-random": "f9f61c047c16d999e0a772f9d42640ee4ecf93a3da28cdfdd0b64bef3c8413e3",
    "ant-medium": "1ada99d2ccce14760160c24df3967452d9c5ab8d2d67d121cc544055781badf9",
    "ant-medium-replay": "0fe15d06d96cdd49cf7a6b5cb7355ac53ac643a5f0b5a60fa34c120e1d600e75",
    "ant-medium-expert": "7ebcf78fe75885eceee5d3d9c14d86de782ca5ab80f721fdf2b4761bd3ad5c8b",
    "ant-expert": "36db6bf41cd06abafd74540d0dcbbb163b26001706ce17f4949c2d030f2ea133",
}


def read_d4rl(name: str, config: DataConfig) -> Dataset:
    name = name.strip().lower()
    if name in MINARI_IDS:
        message = "Reading %s as Minari's %s. Its data and scores differ from D4RL's original."
        log.warning(message, name, MINARI_IDS[name])
        return read_minari_id(MINARI_IDS[name], config)
    if name not in IDS:
        raise make_unknown_name_error("D4RL dataset", name, [*IDS, *MINARI_IDS])
    task, quality, version = IDS[name]
    remote_path = _get_remote_path(task, quality.replace("-", "_"), version)
    directory = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser()
    path = directory / Path(remote_path).name
    checksum = SHA256.get(f"{task}-{quality}") if version == "v2" else None
    if not path.exists():
        _download_file(remote_path, path, checksum)
    elif checksum and pooch.file_hash(str(path)) != checksum:
        log.warning("%s differs from the published file; delete it to download it again.", path)
    return replace(read_hdf5(path, config), task=task)


def _get_remote_path(task: str, quality: str, version: str) -> str:
    if version == "v2":
        return f"gym_mujoco_v2/{task}_{quality}-v2.hdf5"
    if quality == "medium_replay":
        return f"gym_mujoco/{task.removesuffix('2d')}_mixed.hdf5"
    return f"gym_mujoco/{task}_{quality}.hdf5"


def _download_file(remote_path: str, path: Path, checksum: str | None) -> None:
    """Download to a temporary file, which Pooch renames to `path` only if every check passes."""

    def download_hdf5(url: str, temporary_path: str, pooch_instance: Any) -> None:
        pooch.HTTPDownloader(progressbar=True)(url, temporary_path, pooch_instance)
        h5py.File(temporary_path).close()  # detects truncation even without a checksum

    urls, reasons = [f"{BASE_URL}/{remote_path}"], []
    if mirror := os.environ.get("EBPO_D4RL_URL", "").rstrip("/"):
        urls = [f"{mirror}/{remote_path}", f"{mirror}/{path.name}"]  # D4RL's layout, or a flat one
    for url in urls:
        try:
            pooch.retrieve(url, checksum, path.name, path.parent, downloader=download_hdf5)
            return
        except (OSError, ValueError) as error:
            reasons.append(flatten_message(error))
    hint = f"download {' or '.join(urls)} and save it as {path}"
    raise UserError(f"{hint}; the automatic download failed: {'; '.join(reasons)}")
