"""In-memory sources: a dict of arrays, a list of episodes, a TensorDict or a TorchRL buffer."""

import sys
from collections.abc import Mapping
from typing import Any

from ebpo.config.schema import DataConfig
from ebpo.data.arrays.load import load_store
from ebpo.data.arrays.store import open_mapping
from ebpo.data.dataset import Dataset
from ebpo.errors import UserError


def is_replay_buffer(source: Any) -> bool:
    torchrl_data = sys.modules.get("torchrl.data")  # importing it takes seconds
    return torchrl_data is not None and isinstance(source, torchrl_data.ReplayBuffer)


def read_object(source: Any, config: DataConfig, origin: str) -> Dataset:
    if is_replay_buffer(source):
        if not len(source):
            raise UserError(f"{origin} is an empty replay buffer")
        source = source[:]
    if isinstance(source, list) and all(isinstance(episode, Mapping) for episode in source):
        source = dict(enumerate(source))
    if not isinstance(source, Mapping):
        raise UserError(f"{origin} must contain named arrays, or one dict of them per episode")
    return load_store(open_mapping(source, origin), config)
