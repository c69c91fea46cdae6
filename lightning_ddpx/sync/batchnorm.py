"""Batch norm over the rows of all ranks, on any device, exact however the rows are split."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddpx._torch import AnyBatchNorm, AnyNormWithStatistics
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.sync.normalization import Statistics, normalize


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
        output, statistics = normalize(team, self.sync_name, input, self.weight, self.bias, self.eps)
        if self.training and self.track_running_stats and not team.step.has_only_fillers:
            self._track(statistics)
        return output

    @torch.no_grad()
    def _track(self, statistics: Statistics) -> None:
        """Without any rows nothing changes. Only the device knows of that."""
        assert self.num_batches_tracked is not None
        mean, variance, total = statistics
        has_rows = total > 0
        self.num_batches_tracked.add_(has_rows)
        if self.momentum is None:
            momentum = has_rows.to(mean.dtype) / self.num_batches_tracked.clamp(min=1)
        else:
            momentum = has_rows.to(mean.dtype) * self.momentum
        unbiased = variance * (total / (total - 1).clamp(min=1))
        for running, batch in ((self.running_mean, mean), (self.running_var, unbiased)):
            assert running is not None
            if running.dtype == batch.dtype:
                running.lerp_(batch, momentum)
            else:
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
