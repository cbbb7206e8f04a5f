"""Executes a Learner's blocks: sampling, updates and metrics, without reading a tensor."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, distributed

from ebpo.distributed import Shard, all_reduce_mean, map_rows, use_shard
from ebpo.learner.batch import Batch, Columns, get_columns
from ebpo.learner.compile.cuda_graphs import CudaGraphs
from ebpo.learner.compile.function import FunctionCompiler
from ebpo.learner.compile.trace import Scope
from ebpo.plugins import is_builtin

type Metrics = dict[tuple[str, ...], Tensor]  # from names to their values [..., names]


class BlockExecutor:
    """Holds the compiled functions and CUDA graphs of one fit."""

    def __init__(self, module: Any, ranks: Shard) -> None:
        self.module, self.ranks = module, ranks
        self.scope = Scope(module, *module.models.values())
        self.compiler = FunctionCompiler(self.scope)
        # A user's sampler, transform or termination rule may read tensors or keep Python state.
        self.is_builtin = is_builtin(type(module), module.spec.termination_fn)
        is_cuda = module.device.type == "cuda" and not distributed.is_initialized()
        has_static_update = self.is_builtin or self.compiles_update
        self.graphs = CudaGraphs(
            is_cuda and has_static_update and module.backend.compile != "false"
        )
        self.start: int | None = None  # of the block that is being sampled
        self.intervals: set[int] = set()  # on which sampling has branched

    @property
    def compiles_update(self) -> bool:
        return self.module.is_compiled and self.module.compiles_update

    def train(self, start: int, size: int) -> Metrics:
        """Sample and perform `size` updates, from update `start`. Return their mean metrics."""
        key, update = self.get_key(start, size), partial(self.update, start)
        if self.is_builtin:
            return self.graphs(key, lambda: update(self.sample(start, size)))
        return self.graphs(key, update, self.sample(start, size))

    def get_key(self, start: int, size: int) -> Hashable:
        """Return what determines the block's operators."""
        branches = ((i, self._is_first_block(start, i)) for i in sorted(self.intervals))
        return size, start % self.module.phases, *branches

    def is_interval_reached(self, interval: int) -> bool:
        self.intervals.add(interval)
        start = self.module.completed_updates if self.start is None else self.start
        return self._is_first_block(start, interval)

    def _is_first_block(self, start: int, interval: int) -> bool:
        """Return whether the block at `start` is the first at or after a multiple of `interval`."""
        return start % interval < self.module.block_size

    @torch.no_grad()
    def sample(self, start: int, size: int) -> Columns:
        self.start = start
        try:
            block: TensorDictBase = self.module.sample(size)
        finally:
            self.start = None
        return get_columns(block)

    def update(self, start: int, columns: Columns) -> Metrics:
        """Perform one update per batch of `columns`, on this rank's rows."""
        module, names = self.module, tuple(columns)
        shard = Shard(self.ranks.rank, self.ranks.world_size, columns[names[0]].shape[-2])
        call = self.compiler if self.compiles_update else operator.call
        batches = zip(*(shard.select_rows(c).unbind() for c in columns.values()), strict=True)
        with use_shard(shard):
            means = average_metrics(
                call(self.run_update, index % module.phases, names, *tensors)
                for index, tensors in enumerate(batches, start)
            )
            return dict(zip(means, all_reduce_mean(*means.values()), strict=True))

    def run_update(self, phase: int, names: tuple[str, ...], *tensors: Tensor) -> Metrics:
        metrics = self.module(Batch(**dict(zip(names, tensors, strict=True))), phase)
        return {tuple(metrics): torch.stack(list(metrics.values()))}

    def call_rowwise(self, function: Callable, *arguments: Any) -> Any:
        if self.module.is_compiled and self.is_builtin:
            function = partial(self.compiler, function)
        return map_rows(self.ranks, function, *arguments)


def average_metrics(updates: Iterable[Metrics]) -> Metrics:
    """Average each metric over the updates that record it."""
    groups, columns = defaultdict(list), defaultdict(list)
    for metrics in updates:
        for names, values in metrics.items():
            groups[names].append(values)
    for names, rows in groups.items():
        for name, column in zip(names, torch.stack(rows).unbind(-1), strict=True):
            columns[name].append(column)
    return {tuple(columns): torch.stack([torch.cat(c).mean(0) for c in columns.values()], -1)}


def read_metrics(metrics: Metrics) -> dict[str, Any]:
    """Copy the metrics to the host, which waits for the block."""
    [(names, values)] = metrics.items()
    return dict(zip(names, values.movedim(-1, 0).tolist(), strict=True))
