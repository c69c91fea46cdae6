"""Shares out a Trainer's loaders. Lightning's own way shuffles every training loader, and pads."""

import os
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader

from lightning_ddpx.data.sharding import keep_last_batch, replace, shard_loader, unpad_loader
from lightning_ddpx.run.patches import extended
from lightning_ddpx.run.scope import Scope

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
else:
    _DataConnector = object


def extend_loaders(scope: Scope, trainer: Trainer) -> None:
    scope.enter_context(extended(trainer._data_connector, DataConnector))


def predict_loaders(trainer: Trainer) -> list[Any]:
    assert trainer.predict_loop._combined_loader is not None
    return trainer.predict_loop._combined_loader.flattened


def seen_indices(batch_sampler: object) -> list[list[int]] | None:
    """Those of each batch that a loader for prediction has yielded."""
    return batch_sampler.seen_batch_indices if isinstance(batch_sampler, _IndexBatchSamplerWrapper) else None


class DataConnector(_DataConnector):
    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        if not isinstance(dataloader, DataLoader):
            return dataloader
        loader: Any = keep_last_batch(dataloader) if mode == RunningStage.PREDICTING else dataloader
        if self.trainer._accelerator_connector.use_distributed_sampler:
            epoch = self.trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
            seed = os.environ.get("PL_GLOBAL_SEED")
            loader = shard_loader(loader, None if seed is None else int(seed), epoch)
        if mode != RunningStage.TRAINING:
            loader = unpad_loader(loader, like_torchs=[DistributedSamplerWrapper])
        if mode == RunningStage.PREDICTING and loader.batch_sampler is not None:  # for BasePredictionWriter
            loader = replace(loader, batch_sampler=_IndexBatchSamplerWrapper(loader.batch_sampler))
        return loader
