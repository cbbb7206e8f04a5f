"""Ranks, batch shards and collectives.

Every rank samples the whole batch and its noise from the same seed, then keeps every
`world_size`-th row. Any number of ranks therefore computes the gradient of a single process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, distributed

from ebpo.errors import UserError

CONTROL_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank, world size and device."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    device_type: str = "cpu"

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.device_type == "cpu" else f"cuda:{self.local_rank}")

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0, and return its result or raise its UserError on all ranks."""
        if self.world_size == 1:
            return function()
        message: list[Any] = [None]
        if self.is_global_zero:
            try:
                message[0] = function()
            except UserError as error:
                message[0] = error
        distributed.broadcast_object_list(message, group=_get_control_group())
        if isinstance(message[0], UserError):
            raise message[0]
        return message[0]

    def all_reduce_max(self, value: int) -> int:
        if self.world_size == 1:
            return value
        tensor = torch.tensor(int(value))
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX, _get_control_group())
        return int(tensor)


@dataclass(frozen=True)
class Shard:
    """One rank's rows of tensors [..., batch_size, features]."""

    rank: int = 0
    world_size: int = 1
    batch_size: int = 0  # over all ranks

    def select_rows(self, tensor: Tensor) -> Tensor:
        if self.world_size == 1:
            return tensor
        return tensor[..., self.rank :: self.world_size, :].contiguous()

    def get_global_shape(self, tensor: Tensor) -> tuple[int, ...]:
        if self.world_size == 1:
            return tensor.shape
        return (*tensor.shape[:-2], self.batch_size, tensor.shape[-1])


_active_shard = ContextVar("shard", default=Shard())  # noqa: B039 (a Shard is immutable)
get_shard = _active_shard.get


@contextmanager
def use_shard(shard: Shard) -> Iterator[None]:
    token = _active_shard.set(shard)
    try:
        yield
    finally:
        _active_shard.reset(token)


def all_reduce_mean(*means: Tensor) -> list[Tensor]:
    """Convert means over the active shard into means over the global batch."""
    shard = get_shard()
    if shard.world_size == 1:
        return list(means)
    fraction = len(range(shard.rank, shard.batch_size, shard.world_size)) / shard.batch_size
    total = _all_reduce_sum(torch.cat([mean.detach().flatten() for mean in means]) * fraction)
    parts = total.split([mean.numel() for mean in means])
    return [part.view_as(mean) for part, mean in zip(parts, means, strict=True)]


def map_rows(ranks: Shard, function: Callable, *arguments: Any) -> Any:
    """Return `function(*arguments)` on all ranks, each of which computes only its own rows.

    Tensors are [..., rows, features], and the result is one or a dict of them. Rows that an active
    shard has already divided are not divided again.
    """
    row_count = next(a for a in arguments if isinstance(a, Tensor)).shape[-2]
    is_divided = get_shard().world_size > 1
    if is_divided or not 1 < ranks.world_size <= row_count:
        return function(*arguments)
    with use_shard(shard := replace(ranks, batch_size=row_count)):
        result = function(
            *(shard.select_rows(a) if isinstance(a, Tensor) else a for a in arguments)
        )
    if isinstance(result, Tensor):
        return _gather_rows(shard, result)
    return {key: _gather_rows(shard, tensor) for key, tensor in result.items()}


def _gather_rows(shard: Shard, tensor: Tensor) -> Tensor:
    """Sum zero-padded tensors, since all_gather needs equal numbers of rows."""
    rows = torch.zeros(*tensor.shape[:-2], shard.batch_size, tensor.shape[-1], device=tensor.device)
    rows[..., shard.rank :: shard.world_size, :] = tensor
    distributed.all_reduce(rows)
    return rows.to(tensor.dtype)


def broadcast_tensor(tensor: Tensor) -> Tensor:
    """Overwrite `tensor` with rank 0's values."""
    if get_shard().world_size > 1:
        distributed.broadcast(tensor, 0)
    return tensor


@torch.library.custom_op("ebpo::all_reduce_sum", mutates_args=())
def _all_reduce_sum(tensor: Tensor) -> Tensor:
    """A functional all-reduce, as an operator that can be traced into the compiled update."""
    total = tensor.clone()
    distributed.all_reduce(total)
    return total


_all_reduce_sum.register_fake(lambda tensor: torch.empty_like(tensor))


def _get_control_group() -> Any:
    """Return the CPU group on which ranks wait for rank 0's evaluation and I/O.

    The default group times out after ten minutes under NCCL. Gloo still detects a dead rank
    immediately, by its closed socket.
    """
    return _create_control_group(distributed.group.WORLD)


@lru_cache(maxsize=1)
def _create_control_group(default_group: Any) -> Any:
    return distributed.new_group(backend="gloo", timeout=CONTROL_TIMEOUT)
