"""Replays the kernels of a whole block as one CUDA graph."""

import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

from tensordict.nn import CudaGraphModule

from ebpo.imports import pause_gc

WARMUP_CALLS = 2


class CudaGraphs:
    """`graphs(key, function, *tensors)` computes `function(*tensors)`.

    The first two calls with a `key` run eagerly, and later ones replay the second. `key` must
    therefore determine every branch of `function`, which may not read a tensor on the host.
    """

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self.graphs: dict[Hashable, CudaGraphModule] = {}

    def __call__(self, key: Hashable, function: Callable, *tensors: Any) -> Any:
        if not self.is_enabled:
            return function(*tensors)
        if key not in self.graphs:
            with warnings.catch_warnings(action="ignore"):  # that the class is experimental
                self.graphs[key] = CudaGraphModule(function, warmup=WARMUP_CALLS)
        graph = self.graphs[key]
        # Collecting an earlier stage's graph would invalidate a capture.
        with pause_gc() if graph.counter < WARMUP_CALLS else nullcontext():
            return graph(*tensors)
