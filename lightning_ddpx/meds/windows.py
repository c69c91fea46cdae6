"""What was known of a subject at a prediction time."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
import torch
from torch.utils.data import Dataset

from lightning_ddpx.meds.audit import check_events
from lightning_ddpx.meds.batch import collate
from lightning_ddpx.meds.cache import open_store
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.cohort import Cohort, Record
from lightning_ddpx.meds.labels.audit import check_times
from lightning_ddpx.meds.labels.files import BOOLEAN, VALUE_TYPES
from lightning_ddpx.meds.labels.rows import list_rows
from lightning_ddpx.meds.views import MICROSECONDS_PER_HOUR, View, thin
from lightning_ddpx.meds.vocabulary import Vocabulary


class LabelWindows(Dataset[tuple[int, View]]):
    """For each label row, the subject's static events and those up to and including its `prediction_time`.

    Give a `DataLoader` `collate_fn=windows.collate`. A batch then holds `events`, an `EventBatch`, and `row`, its
    positions in `table`.

    Args:
        vocabulary: The encoder's.
        labels: A folder of MEDS label files, or one file, parquet or CSV. Without it, each subject's whole record is
            one window.
        splits: Keep only the rows of subjects in these splits.
        max_events: A longer window is thinned to this many events, the same ones every time.
        keep: Which those are: "random" ones, or the "latest".
        lookback_hours: Leave out the timed events that are older than this. The age stays.
        drop_repeats: Keep only one of several label rows that are the same.

    Attributes:
        table: A polars frame of `subject_id`, `prediction_time`, `boolean_value` and `split`, sorted by the first two.
            Labels of another kind have their column after these.
        label_column: The one that holds the labels, or None if none does.
        notes: What a user should be told about the folder and the labels, a line each.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        vocabulary: Vocabulary,
        labels: str | os.PathLike[str] | None = None,
        *,
        splits: Sequence[str] | None = None,
        max_events: int = 4096,
        cache_dir: str | os.PathLike[str] | None = None,
        keep: Literal["random", "latest"] = "random",
        lookback_hours: float | None = None,
        drop_repeats: bool = False,
    ) -> None:
        check_integer("max_events", max_events, 1)
        if keep not in ("random", "latest"):
            raise ValueError(f"keep must be 'random' or 'latest', but is {keep!r}.")
        if lookback_hours is not None and (type(lookback_hours) not in (int, float) or not 0 < lookback_hours < 1e8):
            raise ValueError(f"lookback_hours must be above 0 and below 1e8, or None, but is {lookback_hours!r}.")
        self.keep, self.lookback_hours = keep, lookback_hours
        store = open_store(root, cache_dir)
        self.cohort, self.max_events = Cohort(store, vocabulary), max_events
        if not self.cohort.index_of_code.any():
            raise ValueError(
                f"None of the codes in {root}, such as {store.codes[0]!r}, is in the vocabulary, which has such codes "
                f"as {vocabulary.codes[0]!r}."
            )
        table, notes = list_rows(store, None if labels is None else Path(labels).expanduser(), splits)
        self.notes: list[str] = [*store.notes, *notes]
        if vocabulary.std.any() and not store.has_values:
            self.notes.append(f"Warning: the encoder was trained with numeric values, but {root} has none")
        distinct = table.unique(maintain_order=True)
        self._repeats, self._drops_repeats = table.height - distinct.height, drop_repeats
        table = distinct if drop_repeats else table
        self._subject = store.subject_ids.searchsorted(table["subject_id"].to_numpy())
        self._until = table["until"].to_numpy()
        self._end = table["prediction_time"].dt.epoch("us").fill_null(0).to_numpy()
        others = [name for name in VALUE_TYPES if name in table.columns and name != BOOLEAN]
        self.table = table.select("subject_id", "prediction_time", BOOLEAN, "split", *others)
        self.label_column = next((name for name in (BOOLEAN, *others) if table[name].count()), None)

    def __len__(self) -> int:
        return len(self._subject)

    def __getitem__(self, row: int) -> tuple[int, View]:
        return row, thin(self.view(row), self.max_events, np.random.default_rng(0), self.keep == "latest")

    @staticmethod
    def collate(items: Sequence[tuple[int, View]]) -> dict[str, Any]:
        rows = torch.tensor([row for row, _ in items], dtype=torch.int64)
        return {"events": collate([view for _, view in items]), "row": rows}

    def record(self, row: int) -> Record:
        """The window's events before any thinning."""
        return self.cohort.record(*self._bounds(row))

    def view(self, row: int) -> View:
        record = self.record(row)
        return View(record, np.arange(len(record.time)), int(self._end[row]))

    def in_terms_of(self, vocabulary: Vocabulary) -> "LabelWindows":
        """The same rows, as a model with another vocabulary sees them."""
        other = copy.copy(self)
        other.cohort = Cohort(self.cohort.store, vocabulary)
        return other

    def count(self) -> dict[str, int]:
        """The `rows` and `events`, and how many are `empty`, `thinned` and `unknown_code_events`."""
        events, known = np.zeros((2, len(self)), np.int64)
        thinned = 0
        for row in range(len(self)):
            record = self.cohort.events(*self._bounds(row))
            codes, births = int(np.count_nonzero(record.code)), record.birth is not None
            events[row], known[row] = len(record.code) + births, codes + births
            thinned += codes + bool(record.age_code) > self.max_events
        return {
            "rows": len(self),
            "empty": int((known == 0).sum()),
            "thinned": int(thinned),
            "events": int(events.sum()),
            "unknown_code_events": int((events - known).sum()),
        }

    def warnings(self) -> list[str]:
        """What is wrong with the labels or the events, such that scores may mislead. It reads every window."""
        warnings = []
        if self._repeats:
            effect = "Each is taken once" if self._drops_repeats else "Scores that count them all are distorted"
            warnings.append(f"{self._repeats:,} label rows repeat another. {effect}.")
        warnings += check_times(self.cohort, self.table, self._subject, self._until)
        if self.lookback_hours is not None:
            records = (self.cohort.events(*self._bounds(row)) for row in range(len(self)))
            if bare := sum(record.static_count == len(record.time) for record in records):
                warnings.append(f"{bare:,} rows have no event within lookback_hours={self.lookback_hours}.")
        split = self.table["split"].fill_null("no split")
        latest = pl.DataFrame({"split": split, "subject": self._subject, "until": self._until})
        latest = latest.group_by("split", "subject").max().sort("split", "subject")
        by_split = {
            str(name): rows.drop("split").rows() for (name,), rows in latest.group_by("split", maintain_order=True)
        }
        return warnings + check_events(self.cohort, by_split)

    def _bounds(self, row: int) -> tuple[int, int, int | None]:
        """The subject, and the times of the last and the first event that may count."""
        reach = None if self.lookback_hours is None else round(self.lookback_hours * MICROSECONDS_PER_HOUR)
        return self._subject[row], int(self._until[row]), None if reach is None else int(self._end[row]) - reach
