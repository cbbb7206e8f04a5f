"""Noise that does not depend on the number of ranks: see `ebpo.distributed`."""

import torch
from torch import Tensor

from ebpo.distributed import get_shard


def normal_like(tensor: Tensor) -> Tensor:
    """Sample standard normal noise for a tensor [..., batch, features]."""
    shard = get_shard()
    return shard.select_rows(torch.randn(shard.get_global_shape(tensor), device=tensor.device))


def uniform_like(tensor: Tensor) -> Tensor:
    """Sample uniform noise in [−1, 1) for a tensor [..., batch, features]."""
    shard = get_shard()
    noise = torch.rand(shard.get_global_shape(tensor), device=tensor.device)
    return 2 * shard.select_rows(noise) - 1
