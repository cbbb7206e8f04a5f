"""Maps one traced update over the stacked states of a population.

Random operators become inputs of the graph and are sampled per member, so a member's result differs
from that of a separate run only by rounding. Constants that differ between members become inputs
too, so an algorithm needs no code for a population of hyperparameters.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from ebpo.learner.compile.decompositions import DECOMPOSITIONS
from ebpo.learner.compile.inductor import compile_graph

copy_tensors = torch._foreach_copy_  # (destinations, sources)

# These operators, and their in-place variants, accept a tensor instead of a float.
TENSOR_SCALAR_OPERATORS = {
    *("add", "sub", "rsub", "mul", "div", "pow", "lerp", "clamp", "clamp_min", "clamp_max"),
    *("lt", "le", "gt", "ge", "scalar_tensor"),
}


def batch_graphs(
    graphs: Sequence[GraphModule], state: list[Tensor], examples: list[Tensor], is_compiled: bool
) -> Callable[..., Sequence[Tensor]]:
    """Return a function of tensors like `examples`, which updates `state`. All are [members, ...].

    `graphs` must have equal descriptions.
    """
    graph, constants = _lift_constants(graphs)
    state = [*(torch.tensor(values, device=state[0].device) for values in constants), *state]
    mapped = torch.vmap(torch.func.functionalize(graph))
    batched = make_fx(lambda *tensors: mapped(*tensors), DECOMPOSITIONS, "fake")(*state, *examples)
    return compile_graph(batched, state, examples) if is_compiled else partial(batched, *state)


def describe_graph(module: GraphModule) -> str:
    """Return the operators, shapes and constants, except the floats that can become inputs."""
    indices, rows = {node: [index] for index, node in enumerate(module.graph.nodes)}, []
    for node in indices:
        arguments: Any = ["float" if _is_liftable(node, a) else a for a in node.args]
        target: Any = getattr(node.meta.get("val"), "shape", None)
        if node.op == "get_attr":
            target = getattr(module, str(node.target)).tolist()
        elif node.op == "call_function":
            target = node.target
        rows.append((target, map_arg((arguments, node.kwargs), indices.__getitem__)))
    return repr(rows)


def _lift_constants(modules: Sequence[GraphModule]) -> tuple[GraphModule, list[list[float]]]:
    """Return one graph whose first inputs are the floats that differ, and each member's values."""
    graph = torch.fx.Graph()
    copies: dict[Node, Node] = {}
    constants: list[list[float]] = []
    graph.output(graph.graph_copy(modules[0].graph, copies))
    first_input = graph.find_nodes(op="placeholder")[0]
    for nodes in zip(*(module.graph.nodes for module in modules), strict=True):
        floats = {
            index: [node.args[index] for node in nodes]
            for index, argument in enumerate(nodes[0].args)
            if _is_liftable(nodes[0], argument)
        }
        if all(len(set(values)) == 1 for values in floats.values()):
            continue
        node: Any = copies[nodes[0]]
        for index, values in floats.items():
            with graph.inserting_before(first_input):
                node.update_arg(index, graph.placeholder(f"constant{len(constants)}"))
            constants.append(values)
        node.target = node.target.overloadpacket  # which selects the overload for tensors
        if node.target is torch.ops.aten.scalar_tensor:
            node.target, node.kwargs = torch.ops.aten.clone, {}
    return GraphModule(modules[0], graph), constants


def _is_liftable(node: Node, argument: Any) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return isinstance(argument, float) and name.rstrip("_") in TENSOR_SCALAR_OPERATORS
