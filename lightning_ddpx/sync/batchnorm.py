"""Batch norm over the rows of all ranks, on any device, exact however the rows are split."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddpx._torch import AnyBatchNorm, AnyNormWithStatistics
from lightning_ddpx.comm.gather import gather
from lightning_ddpx.comm.groups import find_team


class SyncBatchNorm(nn.SyncBatchNorm):
    """What `synchronize_batch_norm` mixes into a layer's class, so that code which looks for either still finds it."""

    plain_class: type[AnyBatchNorm]
    sync_name: str

    def __reduce_ex__(self, _: Any) -> tuple:
        return _new_layer, (self.plain_class,), self.__getstate__()

    def _check_input_dim(self, input: Tensor) -> None:
        self.plain_class._check_input_dim(self, input)

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        if not self.training and self.running_mean is not None:
            return AnyBatchNorm.forward(self, input)
        team = find_team(getattr(self, "process_group", None))  # torch's own SyncBatchNorm may have a group
        if team.size == 1:
            return AnyBatchNorm.forward(self, input)
        self._check_input_dim(input)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        dims, count = [0, *range(2, input.dim())], input.numel() // input.shape[1]
        variance, mean = torch.var_mean(wide, dims, correction=0) if count else (wide.sum(dims),) * 2
        mine = torch.stack([torch.full_like(mean, count), mean, variance])[None]
        everyones = gather(team, mine[: min(count, 1)], detail=f"in the batch norm {self.sync_name}")
        counts, means, variances = everyones.unbind(1)  # [ranks, channels]

        # Centred moments, since E[x^2] - E[x]^2 cancels when the mean is large.
        total = counts.sum(0).detach()
        shares = counts.detach() / total
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean).square())).sum(0)
        has_real_rows = len(counts) > 0 and not team.step.has_only_fillers
        if self.training and self.track_running_stats and has_real_rows:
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


@functools.cache
def _synchronized(plain: type) -> type[SyncBatchNorm]:
    return type("SyncBatchNorm", (SyncBatchNorm, plain), {"plain_class": plain})


def _new_layer(plain: type) -> SyncBatchNorm:
    return object.__new__(_synchronized(plain))


def synchronize_batch_norm(module: nn.Module) -> list[nn.Module]:
    """Convert every batch norm layer in place, so that references to it, its hooks and its optimizer stay valid.

    Returns the layers that were not converted already.
    """
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, AnyBatchNorm)}
    known = (AnyBatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    for name, layer in layers.items():
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise RuntimeError(f"{name} is not initialised yet. Run one batch through the model before training.")
        if type(layer).forward not in known:
            raise TypeError(
                f"sync_batchnorm cannot convert {name}, a {type(layer).__name__} with a forward of its own."
            )
    plain = {name: layer for name, layer in layers.items() if not isinstance(layer, SyncBatchNorm)}
    for name, layer in plain.items():
        vars(layer)["sync_name"] = name
        layer.__class__ = _synchronized(type(layer))  # type: ignore[arg-type]
    return list(plain.values())


def restore_batch_norm(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, SyncBatchNorm):
            del layer.sync_name
            layer.__class__ = layer.plain_class  # type: ignore[assignment]


@contextlib.contextmanager
def keeping_statistics(module: nn.Module, synchronized_too: bool = False) -> Iterator[None]:
    """Undo what happens in here to the running statistics of normalisation layers."""
    layers = [layer for layer in module.modules() if isinstance(layer, AnyNormWithStatistics)]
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


def synchronized_statistics(module: nn.Module) -> list[Tensor]:
    layers = [layer for layer in module.modules() if isinstance(layer, SyncBatchNorm)]
    return [buffer for layer in layers for buffer in layer.buffers(recurse=False)]


def trains_local_batch_norm(module: nn.Module) -> bool:
    """Whether a layer takes its statistics from this rank's rows alone."""
    layers = [layer for layer in module.modules() if isinstance(layer, AnyBatchNorm)]
    return any((one.training or one.running_mean is None) and not isinstance(one, nn.SyncBatchNorm) for one in layers)


def has_batch_norm(module: nn.Module) -> bool:
    """Whether `module` holds a batch norm layer of any kind, lazy and synchronised ones included."""
    lazy = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
    return any(isinstance(layer, (AnyBatchNorm, *lazy)) for layer in module.modules())
