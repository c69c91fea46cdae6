"""From a MEDS folder to loaders of paired views."""

import os
from pathlib import Path
from typing import Any

import polars as pl
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.cohort import Cohort
from lightning_ddpx.meds.pairs import GlobalBatchSampler, PairDataset
from lightning_ddpx.meds.reader import SPLITS, read_events, read_splits
from lightning_ddpx.meds.views import RandomCut
from lightning_ddpx.meds.vocabulary import apply_vocabulary, fit_vocabulary


class MEDSDataModule(LightningDataModule):
    """Two views of each subject: `train` for fitting, `tuning` for validation and `held_out` for testing.

    The folder is read here, so a bad one fails before any rank starts. It is never written to. Batches depend on
    neither the number of ranks nor that of loader workers.

    Args:
        root: The folder that holds `data/` and `metadata/`.
        batch_size: Subjects in a step, on all ranks together.
        views: How a record becomes two views. `RandomCut()` by default.
        max_events: A longer view is thinned at random to this many events.
        seed: With the epoch and the subject's id, it decides the order and the views.
        num_workers: Loader processes for each rank.

    Attributes:
        vocabulary: The codes and value statistics of the train split.
        counts: For each split, its `subjects` and `events`, and how many of them were left out as `too_short` to pair
            and as `unknown_code_events`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        batch_size: int = 128,
        views: RandomCut | None = None,
        max_events: int = 4096,
        seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        check_integer("batch_size", batch_size, 2)  # a lone subject has no negatives
        check_integer("max_events", max_events, 1)
        check_integer("seed", seed, 0)
        check_integer("num_workers", num_workers, 0)
        self.root = Path(root).expanduser()
        self.batch_size, self.seed, self.num_workers = batch_size, seed, num_workers
        self.counts: dict[str, dict[str, int]] = {}
        self._pairs: dict[str, PairDataset] = {}
        self._unsaid: list[str] = []
        self._start = (0, 0)
        self._read(views or RandomCut(), max_events)

    def setup(self, stage: str) -> None:
        if getattr(self.trainer, "overfit_batches", 0):
            raise ValueError(
                "overfit_batches replaces the sampler that deals MEDS batches to the ranks. Use limit_train_batches."
            )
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
        """Where the next training batch lies. Lightning restores its own counters only after workers have begun."""
        if self.trainer is None:
            return {}
        epochs: Any = self.trainer.fit_loop.epoch_progress.current
        epoch, step = epochs.processed, 0
        if epochs.started > epochs.processed:
            step = self.trainer.fit_loop.epoch_loop.batch_progress.current.ready
            if step >= self.trainer.num_training_batches:
                epoch, step = epoch + 1, 0
        return {"epoch": epoch, "step": step, "batch_size": self.batch_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return
        if state_dict["step"] and state_dict["batch_size"] != self.batch_size:
            raise ValueError(
                f"The checkpoint stopped within an epoch at batch_size={state_dict['batch_size']}, "
                f"so it cannot resume at batch_size={self.batch_size}."
            )
        self._start = (state_dict["epoch"], state_dict["step"])

    def teardown(self, stage: str) -> None:
        self._start = (0, 0)

    def _read(self, views: RandomCut, max_events: int) -> None:
        events, splits = read_events(self.root), read_splits(self.root)
        for split in SPLITS:
            subjects = splits.filter(pl.col("split") == split)
            rows = events.join(subjects, on="subject_id", how="semi")
            if split == "train":
                if rows.is_empty():
                    raise ValueError(f"{self.root}: the splits file puts no subject that has events in `train`.")
                self.vocabulary = fit_vocabulary(rows)
            known = apply_vocabulary(self.vocabulary, rows)
            pairs = PairDataset(Cohort(subjects["subject_id"].to_numpy(), known), views, max_events, self.seed)
            short, unknown = subjects.height - len(pairs), rows.height - known.height
            self._pairs[split] = pairs
            self.counts[split] = {
                "subjects": subjects.height,
                "too_short": short,
                "events": rows.height,
                "unknown_code_events": unknown,
            }
            self._unsaid.append(
                f"{split}: {subjects.height:,} subjects ({short:,} too short to pair), "
                f"{rows.height:,} events ({unknown:,} with unknown codes)"
            )
        assigned = splits.filter(pl.col("split").is_in(SPLITS))
        if others := events.join(assigned, on="subject_id", how="anti")["subject_id"].n_unique():
            self._unsaid.append(f"Left out: {others:,} subjects that are in none of {', '.join(SPLITS)}")
        self._require_pairs("train")
        self._require_pairs("tuning")

    def _require_pairs(self, split: str) -> None:
        if len(self._pairs[split]) < 2:
            counts = self.counts[split]
            raise ValueError(
                f"{self.root}: the {split} split has {counts['subjects']} subjects, of which {counts['too_short']} are "
                "too short to pair. It needs two or more that have events with known codes at two distinct times."
            )

    def _loader(self, split: str) -> DataLoader:
        trainer, training = self.trainer, split == "train"
        start = self._start if training else (0, 0)
        sampler = GlobalBatchSampler(
            len(self._pairs[split]),
            self.batch_size,
            rank=trainer.global_rank if trainer else 0,
            world_size=trainer.world_size if trainer else 1,
            seed=self.seed,
            training=training,
            start=start,
        )
        # A second fit on the same Trainer has no checkpoint to say where it is.
        sampler.set_epoch(max(start[0], trainer.current_epoch if trainer else 0))
        return DataLoader(
            self._pairs[split],
            batch_size=None,
            sampler=sampler,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            # Without its own generator a loader draws from the global one, and would shift the dropout masks.
            generator=torch.Generator(),
        )
