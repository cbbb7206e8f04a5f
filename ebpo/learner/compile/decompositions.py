"""Decompositions of matrix multiplications into operations that Inductor can fuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

KERNEL_WIDTH = 16  # the columns that a CPU's matrix kernel computes at once
CAN_TRANSPOSE = torch.__version__ >= "2.16"  # Inductor 2.11 then reads a weight after its update


def _decompose_matmul(left: Tensor, right: Tensor) -> Any:
    """Rewrite a dimension of size 1 as a pointwise product, and transpose a narrow product."""
    if left.shape[-1] == 1:
        return left * right
    if right.shape[-1] == 1:
        return (left * right.mT).sum(-1, keepdim=True)
    if left.shape[-2] == 1:
        return (left.mT * right).sum(-2, keepdim=True)
    row_count, column_count = left.shape[-2], right.shape[-1]
    is_narrow = column_count % KERNEL_WIDTH and column_count < min(row_count, 64)
    if is_narrow and left.is_cpu and CAN_TRANSPOSE:
        # The remaining columns would take up to three times as long as the transposed product.
        return _multiply(right.mT.contiguous(), left.mT).mT
    return NotImplemented


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    return (torch.bmm if left.ndim == 3 else torch.mm)(left, right)


def _decompose_addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    """Add the bias separately, so that it is fused with the activation."""
    if scales:
        return NotImplemented
    return _multiply(left, right) + bias


DECOMPOSITIONS: dict[Any, Callable] = {
    aten.mm.default: _decompose_matmul,
    aten.bmm.default: _decompose_matmul,
    aten.addmm.default: _decompose_addmm,
    aten.baddbmm.default: _decompose_addmm,
}
