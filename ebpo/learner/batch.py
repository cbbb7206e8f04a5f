"""The batch of one update."""

from types import SimpleNamespace

from tensordict import TensorDictBase
from torch import Tensor

from ebpo import keys

type Columns = dict[str, Tensor]


class Batch(SimpleNamespace):
    """Tensors [batch, features]. Every other key of the sampled TensorDict is an attribute too."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    terminated: Tensor


def get_columns(transitions: TensorDictBase) -> Columns:
    """Return contiguous tensors by Batch attribute, which are faster to index than a TensorDict."""
    leaves = sorted(transitions.keys(True, leaves_only=True), key=_get_attribute_name)
    return {_get_attribute_name(key): transitions[key].contiguous() for key in leaves}


def _get_attribute_name(key: str | tuple[str, ...]) -> str:
    if key == keys.NEXT_OBSERVATION:
        return "next_observation"
    return key if isinstance(key, str) else key[-1]
