"""Compiles a traced graph with Inductor."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ebpo.errors import UserError, flatten_message
from ebpo.imports import pause_gc
from ebpo.io import get_cache_directory
from ebpo.learner.seeding import fork_rng

log = logging.getLogger(__name__)

INDUCTOR_OPTIONS = {
    "fallback_random": True,  # eager random numbers, so that compilation changes only rounding
    "pattern_matcher": False,  # it would undo DECOMPOSITIONS
    "size_asserts": False,
    "alignment_asserts": False,
}


def compile_graph(
    graph: GraphModule,
    state: Sequence[Tensor],
    examples: Sequence[Tensor],
    is_differentiable: bool = False,
) -> Callable[..., Sequence[Tensor]]:
    """Return a function of tensors like `examples`, which updates `state` in place."""
    used_state = []
    for node, tensor in zip(graph.graph.find_nodes(op="placeholder"), state, strict=False):
        if node.users:
            used_state.append(tensor if is_differentiable else tensor.detach())
        else:
            graph.graph.erase_node(node)
    graph.recompile()
    with torch.set_grad_enabled(is_differentiable):
        return partial(_compile_with_inductor(graph, [*used_state, *examples]), *used_state)


@cache
def can_compile(device: torch.device) -> bool:
    """Compile a trivial function, since an installed compiler may lack Python's headers."""
    example = torch.zeros(2, device=device)
    try:
        _compile_with_inductor(make_fx(lambda tensor: [tensor + 1])(example), [example])
    except Exception as error:
        reason = flatten_message(error)[:200]
        log.info("No working compiler was found, so updates run eagerly and slower (%s).", reason)
        return False
    return True


def _compile_with_inductor(graph: GraphModule, inputs: list[Any]) -> Callable:
    with pause_gc(), fork_rng(inputs[0].device):
        from torch import _inductor

        _set_inductor_cache()
        for node in graph.graph.find_nodes(op="placeholder"):
            node.meta.pop("val", None)  # Inductor would prefer it to `inputs`, and omit gradients
        # Kernels are launched from C++ on a CPU, and from a CUDA graph on a GPU.
        options = {"config_patches": INDUCTOR_OPTIONS | {"cpp_wrapper": inputs[0].is_cpu}}
        return _inductor.standalone_compile(
            graph, inputs, dynamic_shapes="from_example_inputs", options=options
        )


def _set_inductor_cache() -> None:
    """Move Inductor's cache from the temporary directory to ours, unless the user has set it."""
    from torch._inductor.runtime import cache_dir_utils as inductor

    if inductor.cache_dir() == inductor.default_cache_dir():
        # The code is specific to the processor, and a cluster's nodes share the home directory.
        processor = str(sorted(torch.cpu.get_capabilities().items())).encode()
        with suppress(UserError):
            directory = get_cache_directory("compiled") / hashlib.sha256(processor).hexdigest()[:12]
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory)
