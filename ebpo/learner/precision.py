"""The precision of hidden layers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ebpo.nets.mlp import MLP


@contextmanager
def use_precision(dtype: torch.dtype, *networks: nn.Module) -> Iterator[None]:
    """Compute the hidden layers of every MLP in `networks` in `dtype`."""
    modules = (module for network in networks for module in network.modules())
    previous_dtypes = {mlp: mlp.hidden_dtype for mlp in modules if isinstance(mlp, MLP)}
    for mlp in previous_dtypes:
        mlp.hidden_dtype = dtype
    try:
        yield
    finally:
        for mlp, previous_dtype in previous_dtypes.items():
            mlp.hidden_dtype = previous_dtype


def choose_precision(setting: str, device: torch.device) -> torch.dtype:
    """Resolve `auto` to bfloat16 only where it is native: emulation is over 100 times slower."""
    if setting != "auto":
        return getattr(torch, setting)
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if is_native else torch.float32
