"""Undoes, and repeats, what Fabric does to a loader."""

from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_ddpx.data.sharding import Rebuild
from lightning_ddpx.trainer.packages import fabric_of


def sampler_inside(sampler: Any) -> Any:
    """The user's own, if Fabric has wrapped it to share it out."""
    is_wrapper = type(sampler) is fabric_of(sampler).utilities.distributed.DistributedSamplerWrapper
    return sampler.dataset._sampler if is_wrapper else None


def rebuilder(owner: object) -> Rebuild:
    return partial(_rebuild, fabric_of(owner).utilities.data._update_dataloader)


def _rebuild(update: Any, loader: DataLoader, source: Any, yields_batches: bool) -> DataLoader:
    assert not yields_batches  # a batch sampler is left as Fabric has made it
    return update(loader, source)
