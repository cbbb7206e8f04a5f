"""Errors for settings that need more memory than there is."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch

from ebpo.config.fields import iter_settings
from ebpo.config.schema import LearnerConfig
from ebpo.data.memory import require_memory
from ebpo.errors import UserError, flatten_message


def check_network_sizes(config: LearnerConfig, section: str) -> None:
    """Raise UserError if the float32 weights between hidden layers cannot fit in memory."""
    for entry in iter_settings(config, f"{section}."):
        if entry.name.endswith("hidden") and isinstance(entry.value, list):
            weight_count = sum(inputs * outputs for inputs, outputs in pairwise(entry.value))
            require_memory(4 * weight_count, f"a network with {entry.key}={entry.value}")


@contextmanager
def wrap_allocation_errors() -> Iterator[None]:
    """Convert a failed allocation to a UserError. PyTorch's CPU allocator raises RuntimeError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_allocation = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_allocation or "DefaultCPUAllocator" in str(error)):
            raise
        raise UserError(
            "training ran out of memory; lower the hidden, batch_size, members or rollout "
            f"settings ({flatten_message(error) or 'MemoryError'})"
        ) from error
