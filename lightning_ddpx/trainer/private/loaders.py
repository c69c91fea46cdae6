"""Shares out a Trainer's loaders. Lightning's own way, which `uneven="pad"` keeps, shuffles for training, and pads."""

import os
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.data import _reinstantiate_wrapped_cls
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.data import _get_dataloader_init_args_and_kwargs
from torch.utils.data import DataLoader

from lightning_ddpx.data.sharding import (
    check_own_sampler,
    keep_last_batch,
    replace,
    shard_loader,
    share_seed,
    unpad_loader,
)
from lightning_ddpx.run.patches import extended
from lightning_ddpx.run.scope import Scope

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


def seen_indices(batch_sampler: object) -> list[list[int]] | None:
    """Those of each batch that a loader for prediction has yielded."""
    return batch_sampler.seen_batch_indices if isinstance(batch_sampler, _IndexBatchSamplerWrapper) else None


def rebuild(loader: DataLoader, source: Any, yields_batches: bool) -> DataLoader:
    """With the arguments that Lightning would pass under ddp."""
    batches = loader.batch_sampler
    args, kwargs = _get_dataloader_init_args_and_kwargs(replace(loader, batch_sampler=None), source)  # type: ignore[arg-type]
    if batches is not None and loader.batch_size is None:  # the user gave a batch sampler
        batches = source if yields_batches else replace(batches, sampler=source)
        kwargs |= {"sampler": None, "batch_sampler": batches, "batch_size": 1, "drop_last": False}
    rebuilt = _reinstantiate_wrapped_cls(loader, *args, **kwargs)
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
        loader: Any = keep_last_batch(dataloader) if mode == RunningStage.PREDICTING else dataloader
        if shares_out_loaders(self.trainer):
            epoch = self.trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
            seed = os.environ.get("PL_GLOBAL_SEED")
            is_training = mode == RunningStage.TRAINING
            loader = shard_loader(loader, None if seed is None else int(seed), epoch, is_training, rebuild)
        if mode != RunningStage.TRAINING:
            loader = unpad_loader(loader, rebuild, like_torchs=[DistributedSamplerWrapper])
        if mode == RunningStage.PREDICTING and loader.batch_sampler is not None:  # for BasePredictionWriter
            loader = replace(loader, batch_sampler=_IndexBatchSamplerWrapper(loader.batch_sampler))
        return loader
