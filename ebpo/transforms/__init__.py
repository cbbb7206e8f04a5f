"""TorchRL transforms for replay buffers. Each works alone, on any buffer in TorchRL's layout."""

from ebpo.buffers.samplers import WindowSampler
from ebpo.transforms.backup import EpisodicBackup
from ebpo.transforms.rewards import EnergyPenalty, RewardPenalty, RewardTransform

__all__ = ["EnergyPenalty", "EpisodicBackup", "RewardPenalty", "RewardTransform", "WindowSampler"]
