"""The number formats in which tiles are multiplied, and the limits of those formats."""

import enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Precision(enum.Enum):
    """How the operands of a product are held. Its result is never narrower than float32."""

    FULL = enum.auto()
    TF32 = enum.auto()  # rounded here, so that the GPU has nothing left to round in a way of its own
    HALF = enum.auto()  # float16, also under bfloat16 autocast: unit rows need its three further bits, and no range

    @classmethod
    def asked_for(cls, rows: Tensor) -> "Precision":
        """What the user's settings allow for these rows."""
        if not rows.is_cuda or rows.dtype != torch.float32:
            return cls.FULL
        # In these two cases torch can refuse a float32 result of float16 operands.
        is_refused = torch.version.hip or torch.backends.cuda.matmul.allow_fp16_accumulation
        if torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda").itemsize == 2 and not is_refused:
            return cls.HALF
        return cls.TF32 if may_round_products(rows) else cls.FULL

    def operand(self, tensor: Tensor) -> Tensor:
        """Rounded, and outside the graph."""
        tensor = tensor.detach()
        if self is Precision.TF32:
            spread = tensor * (2**13 + 1)  # Veltkamp's split, which drops 13 of the 24 bits
            return spread - (spread - tensor)
        return tensor.half() if self is Precision.HALF else tensor

    def dot(self, rows: Tensor, partners: Tensor) -> Tensor:
        """Each row's product with its partner, as a tile would hold it.

        A positive that is rounded otherwise than its negatives gives collapsed rows a lead that they do not have.
        """
        return (self.rounded(rows) * self.rounded(partners)).sum(-1)

    def rounded(self, tensor: Tensor) -> Tensor:
        """The values of an operand, in the tensor's dtype and graph."""
        return tensor if self is Precision.FULL else _Rounded.apply(tensor, self)


class _Rounded(torch.autograd.Function):
    """Rounds the values but not their gradient, which under a loss scale would not fit float16."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, precision: Precision) -> Tensor:
        return precision.operand(tensor).to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


def may_round_products(rows: Tensor) -> bool:
    """Whether torch's settings let a product round these rows to TF32 or bfloat16."""
    if rows.dtype != torch.float32 or not (rows.is_cuda or rows.is_cpu):
        return False
    backend = torch.backends.cuda if rows.is_cuda else torch.backends.mkldnn
    # The older getters raise once the newer settings have been used. This one reflects both, but torch 2.8 lacks it.
    setting = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return (setting or torch.get_float32_matmul_precision()) not in ("none", "ieee", "highest")


def nothing(dtype: torch.dtype) -> float:
    """Stands for log(0), but gives no NaN when subtracted from itself."""
    return torch.finfo(dtype).min / 4


def softplus(tensor: Tensor) -> Tensor:
    return F.softplus(tensor, threshold=40)  # the default of 20 is off by 2e-9, which float64 can see
