"""Records a torch function's operators, and replays them in NumPy.

On one row, a torch operator's overhead is several times a NumPy operator's, and exceeds the
arithmetic. A trace also omits the Python code between the operators.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

type Call = tuple[str, tuple[Any, ...], dict[str, Any], Any]  # name, args, kwargs and result

MAX_ERROR = 1e-3  # of a replay, compared to the recorded output
# NumPy converts a Python scalar on every call. These keep a float64 operand in float64.
_ZERO, _HALF = np.array(0, np.float32), np.array(0.5, np.float32)
# By the name of the torch function. No operator modifies its arguments.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "__getitem__": operator.getitem,
    "add": np.add,
    "addcmul": lambda x, first, second: x + first * second,
    "addmm": lambda bias, x, weight: x.dot(weight) + bias,
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "detach": np.asarray,
    "gt": np.greater,
    "linear": lambda x, weight, bias: x.dot(weight.T) + bias[None],
    "mul": np.multiply,
    "relu_": lambda x: np.maximum(x, _ZERO),
    "silu": lambda x: (half := x * _HALF) * np.tanh(half) + half,  # exp would overflow
    "sub": np.subtract,
    "tanh": np.tanh,
    "where": np.where,
}


class TracedFunction:
    """A torch function of one row per input, as a function of NumPy vectors.

    `function` must be deterministic and have no Python state. The first call records it, and so
    does the next call after its weights change. If it has an unsupported operator, such as a branch
    on an input's value, `fallback` is called instead.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        fallback: Callable[..., Any],
        is_supported: bool = True,
    ) -> None:
        self.function, self.fallback, self.is_supported = function, fallback, is_supported
        self._trace: _Trace | None = None

    def __call__(self, *vectors: np.ndarray) -> np.ndarray:
        rows = [vector[None] for vector in vectors]
        if self.is_supported and (self._trace is None or self._trace.is_stale()):
            try:
                self._trace = _Trace(self.function, rows)
            except (NotImplementedError, TypeError):  # an operator, or the form of its arguments
                self._trace, self.is_supported = None, False
        return (self._trace.replay(rows) if self._trace else self.fallback(*rows))[0]


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func.__name__ != "__get__" or isinstance(result, Tensor):  # shapes and dtypes are fixed
            self.calls.append((func.__name__, args, kwargs or {}, result))
        return result


class _Trace:
    """The operators that depend on the inputs. The results of all others are constants."""

    def __init__(self, function: Callable[..., Tensor], rows: list[np.ndarray]) -> None:
        inputs = [torch.tensor(row) for row in rows]
        with torch.no_grad(), _Recorder() as recorder:
            output = function(*inputs)
        self._values: list[Any] = [None] * len(inputs)  # inputs, constants and results
        self._steps: list[tuple[str, Callable[[list[Any]], Any], int]] = []
        indices = {id(tensor): index for index, tensor in enumerate(inputs)}  # in `_values`
        weights: dict[int, Tensor] = {}  # the tensors that predate the call
        results: set[int] = set()
        for name, args, kwargs, result in recorder.calls:
            tensors = {id(item): item for item in _find_tensors([*args, *kwargs.values()])}
            weights |= {key: tensors[key] for key in tensors.keys() - indices.keys() - results}
            results |= set(map(id, _find_tensors(result)))
            if indices.keys().isdisjoint(tensors):
                continue
            if name == "split" and kwargs.get("dim") == -1:
                stop = 0
                for part in result:
                    columns = slice(stop, stop := stop + part.shape[-1])
                    self._add_step("__getitem__", (args[0], (..., columns)), part, indices)
            elif name in _OPERATORS and kwargs.keys() <= {"inplace"}:
                self._add_step(name, args, result, indices)
            else:
                raise NotImplementedError(name)
        self._weights = list(weights.values())
        # An inference tensor has no version counter.
        if id(output) not in indices or any(map(Tensor.is_inference, self._weights)):
            raise NotImplementedError
        self._output_index, self._versions = indices[id(output)], self._get_versions()
        if not np.allclose(self.replay(rows), output.numpy(), atol=MAX_ERROR, equal_nan=True):
            raise NotImplementedError  # such as an in-place operator on a view

    def is_stale(self) -> bool:
        return self._get_versions() != self._versions

    def replay(self, rows: list[np.ndarray]) -> np.ndarray:
        values = rows + self._values[len(rows) :]  # a copy, so that threads can share a trace
        for name, get_arguments, index in self._steps:
            values[index] = _OPERATORS[name](*get_arguments(values))
        return values[self._output_index]

    def _add_step(self, name: str, args: Any, result: Tensor, indices: dict[int, int]) -> None:
        positions = [indices[id(x)] if id(x) in indices else self._add_value(x) for x in args]
        # With one integer, itemgetter would not return a sequence.
        items = positions if len(positions) > 1 else [slice(positions[0], positions[0] + 1)]
        indices[id(result)] = self._add_value(None)
        self._steps.append((name, operator.itemgetter(*items), indices[id(result)]))

    def _add_value(self, value: Any) -> int:
        self._values.append(value.numpy(force=True) if isinstance(value, Tensor) else value)
        return len(self._values) - 1

    def _get_versions(self) -> list[tuple[int, int]]:
        return [(weight._version, weight.data_ptr()) for weight in self._weights]


def _find_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _find_tensors(item)]
    return [value] if isinstance(value, Tensor) else []
