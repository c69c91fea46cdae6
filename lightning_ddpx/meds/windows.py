"""What was known of a subject at a prediction time."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_ddpx.meds.batch import collate
from lightning_ddpx.meds.cache import open_store
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.cohort import Cohort, Record
from lightning_ddpx.meds.labels import list_rows
from lightning_ddpx.meds.views import View, thin
from lightning_ddpx.meds.vocabulary import Vocabulary


class LabelWindows(Dataset[tuple[int, View]]):
    """For each label row, the subject's static events and those up to and including its `prediction_time`.

    Give a `DataLoader` `collate_fn=windows.collate`. A batch then holds `events`, an `EventBatch`, and `row`, its
    positions in `table`.

    Args:
        vocabulary: The encoder's.
        labels: A folder of MEDS label files, or one file. Without it, each subject's whole record is one window.
        splits: Keep only the rows of subjects in these splits.
        max_events: A longer window is thinned at random to this many events, the same ones every time.

    Attributes:
        table: A polars frame of `subject_id`, `prediction_time`, `boolean_value` and `split`, sorted by the first two.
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
    ) -> None:
        check_integer("max_events", max_events, 1)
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
        self._subject = store.subject_ids.searchsorted(table["subject_id"].to_numpy())
        self._until = table["until"].to_numpy()
        self._end = table["prediction_time"].dt.epoch("us").fill_null(0).to_numpy()
        self.table = table.select("subject_id", "prediction_time", "boolean_value", "split")

    def __len__(self) -> int:
        return len(self._subject)

    def __getitem__(self, row: int) -> tuple[int, View]:
        record = self.record(row)
        view = View(record, np.arange(len(record.time)), int(self._end[row]))
        return row, thin(view, self.max_events, np.random.default_rng(0))

    @staticmethod
    def collate(items: Sequence[tuple[int, View]]) -> dict[str, Any]:
        rows = torch.tensor([row for row, _ in items], dtype=torch.int64)
        return {"events": collate([view for _, view in items]), "row": rows}

    def record(self, row: int) -> Record:
        """The window's events before any thinning."""
        return self.cohort.record(self._subject[row], int(self._until[row]))

    def count(self) -> dict[str, int]:
        """The `rows` and `events`, and how many are `empty`, `thinned` and `unknown_code_events`."""
        events, known = np.zeros((2, len(self)), np.int64)
        for row, (subject, until) in enumerate(zip(self._subject, self._until.tolist(), strict=True)):
            codes = self.cohort.index_of_code.take(self.cohort.store.code[self.cohort.rows(subject, until)])
            events[row], known[row] = len(codes), np.count_nonzero(codes)
        return {
            "rows": len(self),
            "empty": int((known == 0).sum()),
            "thinned": int((known > self.max_events).sum()),
            "events": int(events.sum()),
            "unknown_code_events": int((events - known).sum()),
        }
