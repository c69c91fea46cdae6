"""Batch norm over the rows of all ranks, on any device, exact however the rows are split."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from lightning_ddpx.comm.gather import all_gather_with_grad
from lightning_ddpx.comm.groups import find_team


class SyncBatchNorm(_BatchNorm):
    """What `synchronize_batch_norm` turns a layer into. Its state is that of the plain layer."""

    plain_class: type[_BatchNorm]

    def _check_input_dim(self, input: Tensor) -> None:
        self.plain_class._check_input_dim(self, input)

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        group = getattr(self, "process_group", None)  # torch's own SyncBatchNorm may have one
        if (not self.training and self.running_mean is not None) or find_team(group) is None:
            return super().forward(input)
        self._check_input_dim(input)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        dims, count = [0, *range(2, input.dim())], input.numel() // input.shape[1]
        variance, mean = torch.var_mean(wide, dims, correction=0) if count else (wide.sum(dims),) * 2
        mine = torch.stack([torch.full_like(mean, count), mean, variance])[None]
        counts, means, variances = all_gather_with_grad(mine[: min(count, 1)], group).unbind(1)  # [ranks, channels]

        # Centred moments, since E[x^2] - E[x]^2 cancels when the mean is large.
        total = counts.sum(0).detach()
        shares = counts.detach() / total
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean).square())).sum(0)
        if self.training and self.track_running_stats and len(counts):
            self._track(mean, variance * total / (total - 1).clamp(min=1))

        shape = [-1] + [1] * (input.dim() - 2)
        scale = torch.rsqrt(variance + self.eps)
        output = (wide - mean.view(shape)) * (scale if self.weight is None else scale * self.weight).view(shape)
        return (output if self.bias is None else output + self.bias.view(shape)).to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        momentum = 1 / self.num_batches_tracked.to(mean.dtype) if self.momentum is None else self.momentum
        for running, batch in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.copy_(running.to(batch.dtype).lerp(batch, momentum))


def synchronize_batch_norm(module: nn.Module) -> None:
    """Convert every batch norm layer in place, so that references to it, its hooks and its optimizer stay valid."""
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}
    known = (_BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    for name, layer in layers.items():
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise RuntimeError(f"{name} is not initialised yet. Run one batch through the model before training.")
        if type(layer).forward not in known:
            raise TypeError(
                f"sync_batchnorm cannot convert {name}, a {type(layer).__name__} with a forward of its own."
            )
    for layer in layers.values():
        if not isinstance(layer, SyncBatchNorm):
            layer.__dict__["plain_class"], layer.__class__ = type(layer), SyncBatchNorm


def restore_batch_norm(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, SyncBatchNorm):
            layer.__class__ = layer.__dict__.pop("plain_class")


@contextlib.contextmanager
def keeping_statistics(module: nn.Module, synchronized_too: bool = False) -> Iterator[None]:
    """Undo what happens in here to the running statistics of normalisation layers."""
    layers = [layer for layer in module.modules() if isinstance(layer, _NormBase)]
    saved = [
        (buffer, buffer.clone())
        for layer in layers
        if synchronized_too or not isinstance(layer, SyncBatchNorm)
        for buffer in layer.buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)  # .data: a pending backward may have saved the buffer


def has_batch_norm(module: nn.Module) -> bool:
    """Whether `module` holds a batch norm layer of any kind, lazy and synchronised ones included."""
    lazy = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
    return any(isinstance(layer, (_BatchNorm, *lazy)) for layer in module.modules())
