"""A restricted unpickler.

Unpickling can call any global that the file names. Here, globals resolve to stubs that only decode
numbers. NumPy's own constructors are excluded, because they can interpret bytes as pointers.
"""

import pickle
import re
from typing import Any

import numpy as np

# What a Stable-Baselines3 replay buffer refers to besides arrays. None of it is imported.
_INERT_GLOBAL = re.compile(
    r"torch\.device|(gym|gymnasium)\.spaces\.[\w.]+|numpy\.random\.[\w.]+"
    r"|gym\.utils\.seeding\.[\w.]+"
)


class ObjectStub:
    state: Any = None

    def __init__(self, *_: Any) -> None:
        """Ignore the arguments; `__setstate__` receives the data."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


class ReplayBufferStub(ObjectStub):
    """A Stable-Baselines3 `ReplayBuffer` or `DictReplayBuffer`."""


class ArrayStub(ObjectStub):
    values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, buffer = state
        self.values = _decode_array(buffer, dtype, shape, "F" if is_fortran else "C").values


class _DtypeStub:
    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biuf]\d", code):
            raise pickle.UnpicklingError(f"the dtype {code} is not numeric")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code


def _decode_array(
    buffer: Any, dtype: _DtypeStub, shape: Any = 1, order: Any = "C", axis_order: Any = None
) -> ArrayStub:
    array = ArrayStub()
    buffer = buffer.encode("latin1") if isinstance(buffer, str) else buffer
    values = np.frombuffer(buffer, str(dtype.code))
    is_permuted = order == "K" and axis_order is not None
    array.values = values.reshape(shape, order="C" if is_permuted else order)
    if is_permuted:
        array.values = array.values.transpose(axis_order)
    return array


def _decode_scalar(dtype: _DtypeStub, buffer: Any) -> float:
    return _decode_array(buffer, dtype).values.item()


class RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stubs = {
            "numpy.dtype": _DtypeStub,
            "numpy.ndarray": ArrayStub,
            "numpy.core.multiarray._reconstruct": ArrayStub,
            "numpy.core.multiarray.scalar": _decode_scalar,
            "numpy.core.numeric._frombuffer": _decode_array,
            "_codecs.encode": lambda text, *_: text.encode("latin1"),  # bytes in protocols 0 to 2
            "collections.OrderedDict": lambda: {},
            "stable_baselines3.common.buffers.ReplayBuffer": ReplayBufferStub,
            "stable_baselines3.common.buffers.DictReplayBuffer": ReplayBufferStub,
        }
        requested = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if _INERT_GLOBAL.fullmatch(requested):
            return ObjectStub
        if requested not in stubs:
            raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")
        return stubs[requested]
