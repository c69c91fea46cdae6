"""Deal global batches of subjects to the ranks, and turn a rank's share into pairs of views."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_ddpx.meds.batch import collate
from lightning_ddpx.meds.cohort import Cohort
from lightning_ddpx.meds.views import View, Views, thin

Key = tuple[int, int]
"""An epoch and a position in the data set. The epoch travels in the key, as persistent workers hear of nothing else."""

_ORDER_STREAM, _VIEW_STREAM = 0, 1
_MEASURED_PAIRS = 256


class PairDataset(Dataset[dict[str, Any]]):
    """The pairs that `members` give. A list of keys gives a whole batch: `a`, `b` and `subject_id`.

    Where a subject can give several pairs, the batch also has `groups`.
    """

    def __init__(self, cohort: Cohort, members: np.ndarray, views: Views, max_events: int, seed: int) -> None:
        self.cohort, self.views, self.max_events, self.seed = cohort, views, max_events, seed
        counts = np.array([views.count_pairs(cohort.record(subject)) for subject in members], np.int64)
        self.too_short = int((counts == 0).sum())
        self._subject = np.repeat(members, counts)
        self._pair = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        self._grouped = bool(self._pair.any())

    def __len__(self) -> int:
        return len(self._subject)

    def __getitem__(self, keys: Sequence[Key]) -> dict[str, Any]:
        firsts, seconds, subject_ids = [], [], []
        for epoch, position in keys:
            subject_id, first, second, rng = self._draw(epoch, position)
            firsts.append(thin(first, self.max_events, rng))
            seconds.append(thin(second, self.max_events, rng))
            subject_ids.append(subject_id)
        ids = torch.tensor(subject_ids, dtype=torch.int64)
        groups = {"groups": ids} if self._grouped else {}
        return {"a": collate(firsts), "b": collate(seconds), "subject_id": ids, **groups}

    def median_sizes(self) -> tuple[int, int]:
        """The events in each view before any thinning, over an even sample of the first epoch's pairs."""
        positions = range(0, len(self), math.ceil(len(self) / _MEASURED_PAIRS))
        sizes = [[len(view.rows) for view in self._draw(0, position)[1:3]] for position in positions]
        first, second = np.median(sizes, axis=0)
        return round(first), round(second)

    def _draw(self, epoch: int, position: int) -> tuple[int, View, View, np.random.Generator]:
        subject, pair = int(self._subject[position]), int(self._pair[position])
        subject_id = int(self.cohort.store.subject_ids[subject])
        rng = np.random.default_rng([self.seed, _VIEW_STREAM, epoch, pair, subject_id % 2**64])
        return subject_id, *self.views(self.cohort.record(subject), rng, pair), rng


class GlobalBatchSampler(DistributedSampler[list[Key]]):
    """For each global batch, this rank's keys: maybe none, and never a repeat. All ranks take the same steps.

    It is a `DistributedSampler` so that no strategy shards it again.

    Args:
        training: If False, every epoch has the same batches and views.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        *,
        rank: int,
        world_size: int,
        seed: int,
        training: bool,
    ) -> None:
        super().__init__(range(size), num_replicas=world_size, rank=rank, seed=seed)  # type: ignore[arg-type]
        self.size, self.batch_size, self.training = size, batch_size, training

    def __len__(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def __iter__(self) -> Iterator[list[Key]]:
        epoch = self.epoch if self.training else 0
        # Evaluation is shuffled too, once: neighbouring ids often share a site or a year, and would skew the loss.
        order = np.random.default_rng([self.seed, _ORDER_STREAM, epoch]).permutation(self.size)
        return (self._share(order, epoch, step) for step in range(len(self)))

    def _share(self, order: np.ndarray, epoch: int, step: int) -> list[Key]:
        batch = order[step * self.batch_size : (step + 1) * self.batch_size]
        return [(epoch, position) for position in np.array_split(batch, self.num_replicas)[self.rank].tolist()]


def global_batch_loader(
    batches: Any, trainer: Trainer | None, batch_size: int, seed: int, num_workers: int, training: bool
) -> DataLoader:
    """Of a sized data set that turns a list of keys into a batch."""
    sampler = GlobalBatchSampler(
        len(batches),
        batch_size,
        rank=trainer.global_rank if trainer else 0,
        world_size=trainer.world_size if trainer else 1,
        seed=seed,
        training=training,
    )
    sampler.set_epoch(trainer.current_epoch if trainer else 0)  # Lightning makes the first iterator before it does
    return DataLoader(
        batches,
        batch_size=None,
        sampler=sampler,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        pin_memory=trainer is not None and trainer.strategy.root_device.type == "cuda",
        # Without its own generator a loader draws from the global one, and would shift the dropout masks.
        generator=torch.Generator(),
    )
