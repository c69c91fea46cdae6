"""Shares out a Trainer's loaders. Lightning's own way, which `uneven="pad"` keeps, shuffles for training, and pads."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader

from lightning_ddpx.data.sharding import (
    Rebuild,
    check_own_sampler,
    keep_last_batch,
    replace,
    shard_loader,
    share_seed,
    unpad_loader,
)
from lightning_ddpx.run.patches import extended
from lightning_ddpx.run.scope import Scope
from lightning_ddpx.trainer.packages import fabric_of, loaded_fabrics, package_of
from lightning_ddpx.trainer.private import pins
from lightning_ddpx.trainer.private.checking import holds

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
else:
    _DataConnector = object


def extend_loaders(scope: Scope, trainer: Trainer) -> None:
    scope.enter_context(extended(trainer._data_connector, DataConnector, scope=scope))


def predict_loaders(trainer: Trainer) -> list[Any]:
    assert trainer.predict_loop._combined_loader is not None
    return trainer.predict_loop._combined_loader.flattened


def shares_out_loaders(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def seen_indices(batch_sampler: Any) -> list[list[int]] | None:
    """Those of each batch that a loader for prediction has yielded."""
    is_noting = isinstance(batch_sampler, package_of(batch_sampler).overrides.distributed._IndexBatchSamplerWrapper)
    return batch_sampler.seen_batch_indices if is_noting else None


def sampler_wrappers() -> list[type]:
    """Each package's `DistributedSamplerWrapper`, since either works under either's Trainer."""
    fabrics = [fabric for fabric in loaded_fabrics() if holds(fabric, pins.SAMPLER_WRAPPER)]
    return [fabric.utilities.distributed.DistributedSamplerWrapper for fabric in fabrics]


def rebuilder(owner: object) -> Rebuild:
    return partial(_rebuild, package_of(owner), fabric_of(owner))


def _rebuild(package: Any, fabric: Any, loader: DataLoader, source: Any, yields_batches: bool) -> DataLoader:
    """With the arguments that Lightning would pass under ddp."""
    batches = loader.batch_sampler
    args, kwargs = package.utilities.data._get_dataloader_init_args_and_kwargs(
        replace(loader, batch_sampler=None), source
    )
    if batches is not None and loader.batch_size is None:  # the user gave a batch sampler
        batches = source if yields_batches else replace(batches, sampler=source)
        kwargs |= {"sampler": None, "batch_sampler": batches, "batch_size": 1, "drop_last": False}
    rebuilt = fabric.utilities.data._reinstantiate_wrapped_cls(loader, *args, **kwargs)
    vars(rebuilt).update({name: value for name, value in vars(loader).items() if name not in vars(rebuilt)})
    return rebuilt


class DataConnector(_DataConnector):
    scope: Scope

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        check_own_sampler(dataloader)
        if self.scope.evenness.mode == "pad":
            prepared = super()._prepare_dataloader(dataloader, shuffle, mode)
            share_seed(prepared, dataloader)
            return prepared
        if not isinstance(dataloader, DataLoader):
            return dataloader
        rebuild = rebuilder(self)
        loader: Any = keep_last_batch(dataloader) if mode == RunningStage.PREDICTING else dataloader
        if shares_out_loaders(self.trainer):
            epoch = self.trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
            seed = os.environ.get("PL_GLOBAL_SEED")
            is_training = mode == RunningStage.TRAINING
            loader = shard_loader(loader, None if seed is None else int(seed), epoch, is_training, rebuild)
        if mode != RunningStage.TRAINING:
            loader = unpad_loader(loader, rebuild, like_torchs=sampler_wrappers())
        if mode == RunningStage.PREDICTING and loader.batch_sampler is not None:  # for BasePredictionWriter
            noting = package_of(self).overrides.distributed._IndexBatchSamplerWrapper(loader.batch_sampler)
            loader = replace(loader, batch_sampler=noting)
        return loader
