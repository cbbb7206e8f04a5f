"""Compiles a function, such as a whole update or a rollout step, at its first call.

The eager function is traced to a flat graph, which Inductor compiles. An algorithm is therefore
ordinary PyTorch, except that it must not branch on a tensor's value.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ebpo.distributed import get_shard
from ebpo.learner.compile.inductor import compile_graph
from ebpo.learner.compile.noise import extract_noise_samplers
from ebpo.learner.compile.trace import Scope, copy_examples
from ebpo.learner.seeding import fork_rng


class FunctionCompiler:
    """`compiler(function, *arguments)` computes `function(*arguments)`.

    Each combination of function, tensor shapes and other arguments is compiled once, so none of
    them may be a new object at every call.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.seconds = 0.0  # spent compiling
        self.variants: dict[Any, Callable] = {}

    def __call__(self, function: Callable, *arguments: Any) -> Any:
        if self.scope.is_tracing:  # it becomes part of the enclosing trace
            return function(*arguments)
        signature = ((a.shape, a.requires_grad) if isinstance(a, Tensor) else a for a in arguments)
        key = function, torch.is_grad_enabled(), get_shard(), *signature
        if (variant := self.variants.get(key)) is None:
            with self.count_seconds():
                variant = self.variants[key] = self._compile(function, *arguments)
        return variant(*(a.contiguous() for a in arguments if isinstance(a, Tensor)))

    @contextmanager
    def count_seconds(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def _compile(self, function: Callable, *arguments: Any) -> Callable:
        trace = self.scope.trace(function, *arguments)
        state, examples = list(self.scope.get_state().values()), copy_examples(arguments)
        samplers = extract_noise_samplers(trace.graph) or []
        with fork_rng(state[0].device):
            examples += [sample() for sample in samplers]
        compiled = compile_graph(trace.graph, state, examples, trace.is_differentiable)
        return lambda *tensors: trace.unflatten(compiled(*tensors, *(s() for s in samplers)))
