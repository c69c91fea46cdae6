"""From a MEDS folder to loaders of paired views."""

import os
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from lightning_ddpx.meds.audit import check_events
from lightning_ddpx.meds.cache import open_store
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.cohort import Cohort
from lightning_ddpx.meds.pairs import PairDataset, global_batch_loader
from lightning_ddpx.meds.position import OlderPosition
from lightning_ddpx.meds.provenance import PRETRAINING, stage_on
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
        seen: Checkpoints' record of the subjects that each stage of training saw, this one last.
        warnings: What may be wrong with the folder or the views, a line each.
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
        self._store = open_store(root, cache_dir)
        self.train_digest = self._store.train_digest()
        self.seen = [stage_on(self._store, PRETRAINING)]
        self.vocabulary = self._store.fit_vocabulary() if vocabulary is None else vocabulary
        self._views = (views or RandomCut()).for_vocabulary(self.vocabulary)
        self._read()

    def match_age(self, has_age: bool) -> None:
        """Read births as a trained model did. The Trainer's hooks call this when a model or a checkpoint differs."""
        if has_age != self.vocabulary.has_age:
            self.vocabulary = Vocabulary(self.vocabulary.codes, self.vocabulary.mean, self.vocabulary.std, has_age)
            self._read()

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
        age = {"has_age": True} if self.vocabulary.has_age else {}
        return {"epoch": epoch, "step": step, "batch_size": self.batch_size, **age}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.match_age(state_dict.get("has_age", False))
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return
        if state_dict["step"] and state_dict["batch_size"] != self.batch_size:
            raise ValueError(
                f"The checkpoint stopped within an epoch at batch_size={state_dict['batch_size']}, "
                f"so it cannot resume at batch_size={self.batch_size}."
            )

    def _read(self) -> None:
        store, views, cohort = self._store, self._views, Cohort(self._store, self.vocabulary)
        self._unsaid: list[str] = list(store.notes)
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
        subjects = {split: [(subject, None) for subject in store.members(split)] for split in SPLITS[:2]}
        self.warnings: list[str] = [*check_events(cohort, subjects), *views.warnings()]
        self._unsaid += [f"Warning: {warning}" for warning in self.warnings]

    def _require_pairs(self, split: str) -> None:
        subjects, short = self.counts[split]["subjects"], self.counts[split]["too_short"]
        if subjects - short < 2:
            raise ValueError(
                f"By {self._store.split_source}, the {split} split has {subjects} subjects, of which {short} are too "
                f"short to pair. It needs two or more that have {self._pairs[split].views.needs}."
            )

    def _loader(self, split: str) -> DataLoader:
        pairs, training = self._pairs[split], split == "train"
        return global_batch_loader(pairs, self.trainer, self.batch_size, self.seed, self.num_workers, training)
