"""Batch norm's passes over one rank's rows: torch's fused kernels where it has them, and plain operations elsewhere.

Inputs are [rows, channels, ...]. All other tensors are [channels], in float32 or the input's dtype if that is wider.
"""

import functools

import torch
from torch import Tensor

from lightning_ddpx._torch import has_kernel


class Plain:
    """These are differentiable, and take an input without rows."""

    @staticmethod
    def moments(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(input.to(statistics_dtype(input)), _other_dims(input), correction=0)
        return mean, variance

    @staticmethod
    def normalize(input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor) -> Tensor:
        output = centred(input, mean) * _spread(invstd if weight is None else invstd * weight, input)
        return (output if bias is None else output + _spread(bias, input)).to(input.dtype)

    @staticmethod
    def sums(gradient: Tensor, input: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor]:
        """Of the gradient, and of its product with the centred input."""
        return channel_sums(gradient), channel_sums(gradient * centred(input, mean))

    @staticmethod
    def input_gradient(
        gradient: Tensor,
        input: Tensor,
        weight: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        sums: Tensor,
        counts: Tensor,
    ) -> Tensor:
        """`sums` is [2, channels], over all ranks, and `counts` holds each rank's values in one channel."""
        plain, projected = sums / counts.sum().clamp(min=1)
        inner = gradient - _spread(plain, input) - centred(input, mean) * _spread(projected * invstd.square(), input)
        return (inner * _spread(invstd if weight is None else invstd * weight, input)).to(input.dtype)


class Fused(Plain):
    """Those of torch's own `SyncBatchNorm`."""

    @staticmethod
    def moments(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        mean, invstd = torch.batch_norm_stats(input, eps)
        return mean, invstd.pow(-2).sub_(eps)

    @staticmethod
    def normalize(input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor) -> Tensor:
        return torch.batch_norm_elemt(input, weight, bias, mean, invstd, 0.0)  # it has no use for the epsilon

    @staticmethod
    def sums(gradient: Tensor, input: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor]:
        # No gradient of the weight is asked for, so any vector of the statistics' dtype serves as one.
        sums = torch.batch_norm_backward_reduce(gradient, input, mean, invstd, invstd, True, False, False)
        return sums[0], sums[1]

    @staticmethod
    def input_gradient(
        gradient: Tensor,
        input: Tensor,
        weight: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        sums: Tensor,
        counts: Tensor,
    ) -> Tensor:
        return torch.batch_norm_backward_elemt(gradient, input, mean, invstd, weight, sums[0], sums[1], counts.int())


def kernels_for(input: Tensor) -> type[Plain]:
    return Fused if input.numel() and _has_fused_kernels(input.device.type) else Plain


def dense(tensor: Tensor, like: Tensor) -> Tensor:
    """In a layout that the fused kernels take. A channels-last tensor stays so."""
    for layout in (torch.channels_last, torch.channels_last_3d):
        if like.is_contiguous(memory_format=layout):
            return tensor.contiguous(memory_format=layout)
    return tensor.contiguous()


def statistics_dtype(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def centred(input: Tensor, mean: Tensor) -> Tensor:
    return input - _spread(mean, input)


def channel_sums(tensor: Tensor) -> Tensor:
    return tensor.sum(_other_dims(tensor), dtype=statistics_dtype(tensor))


@functools.cache
def _has_fused_kernels(device_type: str) -> bool:
    return has_kernel("aten::batch_norm_stats", device_type.upper())


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _spread(by_channel: Tensor, input: Tensor) -> Tensor:
    return by_channel.view(-1, *[1] * (input.dim() - 2))
