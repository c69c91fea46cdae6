"""A loss over several prefixes of the width."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_ddpx.contrastive.arguments import holds_floats
from lightning_ddpx.contrastive.base import is_number
from lightning_ddpx.contrastive.infonce import InfoNCELoss


class MatryoshkaLoss(nn.Module):
    """The weighted sum of `loss` over the first `widths` columns, so that an embedding still works when it is cut.

    Kusupati et al., "Matryoshka Representation Learning", arXiv:2205.13147.

        loss = MatryoshkaLoss(InfoNCELoss(), widths=[384, 128, 64])(queries, documents)

    Args:
        widths: Columns beyond the largest are not trained.
        weights: One for each width. By default 1.
    """

    def __init__(self, loss: nn.Module, widths: Sequence[int], weights: Sequence[float] | None = None) -> None:
        super().__init__()
        if not isinstance(loss, nn.Module):
            raise TypeError(f"loss must be a module, such as InfoNCELoss(), not {loss!r}.")
        if not (isinstance(widths, Sequence) and widths and all(type(one) is int and one > 0 for one in widths)):
            raise ValueError(f"widths must be a sequence of positive integers, not {widths!r}.")
        if len(set(widths)) < len(widths):
            raise ValueError(f"widths must differ, but they are {widths!r}.")
        weights = [1.0] * len(widths) if weights is None else weights
        if not (isinstance(weights, Sequence) and all(is_number(one) and 0 <= one < math.inf for one in weights)):
            raise ValueError(f"weights must be a sequence of finite numbers, none of them negative, not {weights!r}.")
        if len(weights) != len(widths):
            raise ValueError(f"There are {len(widths)} widths but {len(weights)} weights.")
        self.loss, self.widths, self.weights = loss, tuple(widths), tuple(map(float, weights))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Takes what `loss` takes. It cuts the floating-point tensors whose rows are as wide as the first one's."""
        prefixes = dict(sorted(zip(self.widths, self.weights, strict=True)))
        full = next((one.shape[-1] for one in (*args, *kwargs.values()) if _has_rows(one)), 0)

        def cut_to(width: int) -> tuple[list[Any], dict[str, Any]]:
            def cut(value: Any) -> Any:
                return value[..., :width] if _has_rows(value) and value.shape[-1] == full else value

            return [cut(one) for one in args], {name: cut(one) for name, one in kwargs.items()}

        if isinstance(self.loss, InfoNCELoss) and type(self.loss).forward is InfoNCELoss.forward:
            positional, named = cut_to(max(prefixes))
            return self.loss._over_prefixes(prefixes, *positional, **named)  # with one gather, and shared products

        losses = []
        for width, weight in reversed(prefixes.items()):
            positional, named = cut_to(width)
            losses.append(weight * self.loss(*positional, **named))
            if full < width:  # only now, since the loss finds out on all ranks if just some are too narrow
                raise ValueError(f"MatryoshkaLoss has a width of {width}, but was passed views of width {full}.")
        return sum(losses[1:], losses[0])


def _has_rows(value: Any) -> bool:
    return holds_floats(value) and value.dim() > 1
