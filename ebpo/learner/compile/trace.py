"""Traces a function of a module's state to a flat graph, backward passes included."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from ebpo.errors import UserError
from ebpo.imports import pause_gc
from ebpo.learner.compile.decompositions import DECOMPOSITIONS


@dataclass
class Trace:
    graph: GraphModule  # from the state and the tensor arguments to a list of tensors
    output_spec: pytree.TreeSpec
    is_differentiable: bool

    def unflatten(self, outputs: Sequence[Tensor]) -> Any:
        return pytree.tree_unflatten(outputs, self.output_spec)


class Scope(nn.Module):
    """The modules whose parameters and buffers a traced function may read and update."""

    def __init__(self, module: nn.Module, *others: nn.Module) -> None:
        super().__init__()
        self.is_tracing = False
        submodules = set(module.modules())
        self.roots = nn.ModuleList([module, *(m for m in others if m not in submodules)])

    def get_state(self) -> dict[str, Tensor]:
        return dict(self.named_parameters()) | dict(self.named_buffers())

    def forward(self, function: Callable, *arguments: Any) -> Any:
        return function(*arguments)

    def trace(self, function: Callable, *arguments: Any) -> Trace:
        """Arguments that are not tensors become constants. Nothing is computed or changed."""
        state = self.get_state()
        output_metadata: list[Any] = []

        def run_flat(*tensors: Tensor) -> list[Tensor]:
            inputs = iter(tensors[len(state) :])
            filled = (next(inputs) if isinstance(a, Tensor) else a for a in arguments)
            fake_state = dict(zip(state, tensors, strict=False))
            result = functional_call(self, fake_state, (function, *filled))
            outputs, output_spec = pytree.tree_flatten(result)
            output_metadata[:] = output_spec, any(output.requires_grad for output in outputs)
            return outputs

        self.is_tracing = True
        try:
            with pause_gc():
                tracer = make_fx(run_flat, DECOMPOSITIONS, "fake")
                graph = tracer(*state.values(), *copy_examples(arguments))
        except GuardOnDataDependentSymNode as error:
            raise UserError(
                f"{type(self.roots[0]).__name__} branches on a tensor's value, so it cannot be "
                "compiled or batched over seeds; use torch.where, or one seed and "
                "train.compile=false"
            ) from error
        finally:
            self.is_tracing = False
        return Trace(graph, *output_metadata)


def copy_examples(arguments: Sequence[Any]) -> list[Tensor]:
    """Return contiguous copies of the tensors, so that a graph assumes no aliasing among them."""
    tensors = (argument for argument in arguments if isinstance(argument, Tensor))
    return [t.new_empty(t.shape).copy_(t.detach()).requires_grad_(t.requires_grad) for t in tensors]
