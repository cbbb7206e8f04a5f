"""Seeds that depend only on a run's seed, its stage and a purpose."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def fork_rng(device: torch.device) -> AbstractContextManager:
    """Restore the random state of the CPU and of `device`, without initializing other GPUs."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def use_seed(device: torch.device, seed: int, stage_name: str, purpose: object) -> Iterator[None]:
    digest = hashlib.sha256(f"{seed} {stage_name} {purpose}".encode()).digest()
    with fork_rng(device):
        # torch.manual_seed would record a stack trace for each backend that is not initialized.
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        for generator in generators:
            generator.manual_seed(int.from_bytes(digest[:7]))
        yield
