"""Moves a graph's random operators out of it, so that they run in their eager order."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.fx import GraphModule


def extract_noise_samplers(module: GraphModule) -> list[Callable[[], Tensor]] | None:
    """Replace each random operator by a last input, and return the functions that sample them.

    If one depends on a tensor, as randn_like does, leave them all and return None.
    """
    graph, is_random = module.graph, torch.Tag.nondeterministic_seeded
    nodes = [node for node in graph.nodes if is_random in getattr(node.target, "tags", ())]
    if any(node.all_input_nodes for node in nodes):
        return None
    samplers: list[Callable[[], Tensor]] = []
    last_input = graph.find_nodes(op="placeholder")[-1]
    for node in nodes:
        samplers.append(partial(node.target, *node.args, **node.kwargs))
        with graph.inserting_after(last_input):
            last_input = graph.placeholder(f"noise{len(samplers)}")
        node.replace_all_uses_with(last_input)
        graph.erase_node(node)
    module.recompile()
    return samplers
