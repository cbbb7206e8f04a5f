"""A dataset as a LightningDataModule."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from tensordict import TensorDict

from ebpo import keys
from ebpo.config.build import ConfigBuilder
from ebpo.config.read import Overrides
from ebpo.data.dataset import Dataset
from ebpo.data.spec import Spec
from ebpo.preparation import prepare_dataset
from ebpo.sources import open_source
from ebpo.transforms.rewards import AffineReward

BLOCKS_PER_EPOCH = 20
MAX_VALIDATION_SIZE = 1000  # transitions; at most a tenth of the dataset
MAX_BLOCK_LENGTH = 250


class OfflineDataModule(LightningDataModule):
    """Holds a dataset's scaled transitions, its `spec` and its validation split.

    `dataset` is a Dataset or any `data.source`. `overrides` sets `task` and `data.*`, as in
    `ebpo.train`. A given `spec`, such as a trained module's, replaces the dataset's own scaling.
    """

    def __init__(self, dataset: Any, overrides: Overrides = None, spec: Spec | None = None) -> None:
        super().__init__()
        if overrides or spec is None or not isinstance(dataset, Dataset):
            config = ConfigBuilder(None, overrides).build_shared()
            resolution, spec = prepare_dataset(open_source(dataset, config.data), config, spec)
            dataset = resolution.dataset
        self.spec = spec
        self.transitions = scale_transitions(dataset, spec)
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
        self.validation_indices = order[: min(MAX_VALIDATION_SIZE, -(-len(order) // 10))].clone()
        if spec.is_plant:  # consecutive rows, on which multi-step predictions can be compared
            self.validation_indices = get_validation_blocks(len(dataset)).flatten()

    @property
    def validation_transitions(self) -> TensorDict:
        return self.transitions[self.validation_indices]

    def train_dataloader(self) -> range:
        """Return one index per block of updates.

        Modules sample their own batches on the device, because most mix the dataset with model
        rollouts or apply their own TorchRL samplers and transforms.
        """
        return range(BLOCKS_PER_EPOCH)

    def val_dataloader(self) -> Any:
        batches: Any = [self.validation_transitions]
        return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def get_validation_blocks(row_count: int) -> torch.Tensor:
    """Return a plant's held-out indices: [blocks, rows], evenly spaced."""
    size = min(MAX_VALIDATION_SIZE, -(-row_count // 10))
    count = -(-size // MAX_BLOCK_LENGTH)
    stops = torch.arange(1, count + 1) * row_count // count
    return stops[:, None] + torch.arange(-(size // count), 0)


def scale_transitions(dataset: Dataset, spec: Spec) -> TensorDict:
    columns = {
        keys.OBSERVATION: spec.scale_observations(dataset.observations),
        keys.ACTION: spec.scale_actions(dataset.actions).clip(-1, 1),  # as environments do
        keys.REWARD: dataset.rewards.copy(),
        keys.NEXT_OBSERVATION: spec.scale_observations(dataset.next_observations),
        keys.TERMINATED: dataset.terminals.copy(),
        keys.DONE: dataset.ends,
        keys.HAS_NEXT_OBSERVATION: dataset.next_known.copy(),
    }
    size = len(dataset)
    tensors = {key: torch.from_numpy(column).reshape(size, -1) for key, column in columns.items()}
    return AffineReward(spec.reward_shift, spec.reward_scale)(TensorDict(tensors, [size]))
