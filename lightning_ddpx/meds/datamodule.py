"""From a MEDS folder to loaders of paired views."""

import os
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from lightning_ddpx.meds.cache import EventStore, open_store
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.cohort import Cohort
from lightning_ddpx.meds.pairs import GlobalBatchSampler, PairDataset
from lightning_ddpx.meds.position import OlderPosition
from lightning_ddpx.meds.subjects import SPLITS
from lightning_ddpx.meds.views import RandomCut, Views
from lightning_ddpx.meds.vocabulary import Vocabulary
from lightning_ddpx.trainer.bookmarks import KeepBookmark, position_of


class MEDSDataModule(LightningDataModule):
    """Two views of each subject: `train` for fitting, `tuning` for validation and `held_out` for testing.

    The folder is read here, so a bad one fails before any rank starts. It is never written to. Batches depend on
    neither the number of ranks nor that of loader workers.

    Args:
        root: The folder that holds `data/` and `metadata/`.
        batch_size: Pairs in a step, on all ranks together.
        views: How a record becomes two views. `RandomCut()` by default.
        max_events: A longer view is thinned at random to this many events.
        seed: With the epoch and the subject's id, it decides the order and the views.
        num_workers: Loader processes for each rank.
        vocabulary: A checkpoint's, to go on with its model. By default it is fitted on the train split.
        cache_dir: Where the prepared events are kept. By default `~/.cache/lightning-ddpx`.

    Attributes:
        vocabulary: The codes and value statistics in use.
        counts: For each split, its `subjects`, `pairs` and `events`, and how many were left out as `too_short` to pair
            and as `unknown_code_events`.
        train_digest: Stands for the set of train subjects in checkpoints.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        batch_size: int = 128,
        views: Views | None = None,
        max_events: int = 4096,
        seed: int = 0,
        num_workers: int = 0,
        vocabulary: Vocabulary | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        check_integer("batch_size", batch_size, 2)  # a lone subject has no negatives
        check_integer("max_events", max_events, 1)
        check_integer("seed", seed, 0)
        check_integer("num_workers", num_workers, 0)
        self.batch_size, self.max_events, self.seed, self.num_workers = batch_size, max_events, seed, num_workers
        self.counts: dict[str, dict[str, int]] = {}
        self._pairs: dict[str, PairDataset] = {}
        self._unsaid: list[str] = []
        store = open_store(root, cache_dir)
        self.train_digest = store.train_digest()
        self.vocabulary = store.fit_vocabulary() if vocabulary is None else vocabulary
        self._read(store, (views or RandomCut()).for_vocabulary(self.vocabulary))

    def setup(self, stage: str) -> None:
        if getattr(self.trainer, "overfit_batches", 0):
            raise ValueError(
                "overfit_batches replaces the sampler that deals MEDS batches to the ranks. Use limit_train_batches."
            )
        if self.trainer is not None and stage == "fit":
            callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
            others = [one for one in callbacks if not isinstance(one, OlderPosition | KeepBookmark)]
            callbacks[:] = [OlderPosition(self), KeepBookmark(), *others]
        while self._unsaid:
            rank_zero_info(self._unsaid.pop(0))

    def train_dataloader(self) -> DataLoader:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader:
        return self._loader("tuning")

    def test_dataloader(self) -> DataLoader:
        self._require_pairs("held_out")
        return self._loader("held_out")

    def state_dict(self) -> dict[str, Any]:
        """Where the next training batch lies."""
        if self.trainer is None or (position := position_of(self.trainer)) is None:
            return {}
        epoch, step = (position.epoch + 1, 0) if position.step and position.is_last else (position.epoch, position.step)
        return {"epoch": epoch, "step": step, "batch_size": self.batch_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return
        if state_dict["step"] and state_dict["batch_size"] != self.batch_size:
            raise ValueError(
                f"The checkpoint stopped within an epoch at batch_size={state_dict['batch_size']}, "
                f"so it cannot resume at batch_size={self.batch_size}."
            )

    def _read(self, store: EventStore, views: Views) -> None:
        cohort, self._split_source = Cohort(store, self.vocabulary), store.split_source
        self._unsaid += store.notes
        for split, events in zip(SPLITS, store.counts, strict=False):
            members = store.members(split)
            pairs = self._pairs[split] = PairDataset(cohort, members, views, self.max_events, self.seed)
            unknown = int(events[cohort.index_of_code == 0].sum())
            self.counts[split] = {
                "subjects": len(members),
                "too_short": pairs.too_short,
                "pairs": len(pairs),
                "events": int(events.sum()),
                "unknown_code_events": unknown,
            }
            self._unsaid.append(
                f"{split}: {len(members):,} subjects ({pairs.too_short:,} too short to pair), {len(pairs):,} pairs, "
                f"{events.sum():,} events ({unknown:,} with unknown codes)"
            )
        self._require_pairs("train")
        self._require_pairs("tuning")
        first, second = self._pairs["train"].median_sizes()
        self._unsaid.append(f"The two views of a train pair have a median of {first:,} and {second:,} events")

    def _require_pairs(self, split: str) -> None:
        subjects, short = self.counts[split]["subjects"], self.counts[split]["too_short"]
        if subjects - short < 2:
            raise ValueError(
                f"By {self._split_source}, the {split} split has {subjects} subjects, of which {short} are too short "
                f"to pair. It needs two or more that have {self._pairs[split].views.needs}."
            )

    def _loader(self, split: str) -> DataLoader:
        trainer, training = self.trainer, split == "train"
        sampler = GlobalBatchSampler(
            len(self._pairs[split]),
            self.batch_size,
            rank=trainer.global_rank if trainer else 0,
            world_size=trainer.world_size if trainer else 1,
            seed=self.seed,
            training=training,
        )
        sampler.set_epoch(trainer.current_epoch if trainer else 0)  # Lightning makes the first iterator before it does
        return DataLoader(
            self._pairs[split],
            batch_size=None,
            sampler=sampler,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            pin_memory=trainer is not None and trainer.strategy.root_device.type == "cuda",
            # Without its own generator a loader draws from the global one, and would shift the dropout masks.
            generator=torch.Generator(),
        )
