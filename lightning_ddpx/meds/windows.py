"""What was known of a subject at a prediction time."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch.utils.data import Dataset

from lightning_ddpx.meds.batch import collate
from lightning_ddpx.meds.cache import EventStore, open_store
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.cohort import Cohort, Record
from lightning_ddpx.meds.prepare import STATIC
from lightning_ddpx.meds.reader import find_parquet, read_labels
from lightning_ddpx.meds.subjects import SPLITS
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
        table = _whole_records(store) if labels is None else _label_rows(Path(labels).expanduser(), store)
        assigned = [pl.DataFrame({"subject_id": store.subject_ids[store.members(name)]}) for name in splits or SPLITS]
        assigned = [ids.with_columns(split=pl.lit(name)) for ids, name in zip(assigned, splits or SPLITS, strict=True)]
        table = table.join(pl.concat(assigned).unique(), on="subject_id", how="inner" if splits else "left")
        table = table.sort("subject_id", "prediction_time", "boolean_value")
        self._subject = store.subject_ids.searchsorted(table["subject_id"].to_numpy())
        self._until = table["prediction_time"].fill_null(STATIC).to_numpy()
        self.table = table.cast({"prediction_time": pl.Datetime("us")})

    def __len__(self) -> int:
        return len(self._subject)

    def __getitem__(self, row: int) -> tuple[int, View]:
        record, until = self.record(row), int(self._until[row])
        view = View(record, np.arange(len(record.time)), 0 if until == STATIC else until)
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


def _whole_records(store: EventStore) -> pl.DataFrame:
    """A record is seen from its last event. One with no timed event has no such time."""
    last = np.where(np.diff(store.offsets) > 0, store.time[store.offsets[1:] - 1], STATIC)
    table = pl.DataFrame({"subject_id": store.subject_ids, "prediction_time": pl.Series(last).replace(STATIC, None)})
    return table.with_columns(boolean_value=pl.lit(None, pl.Boolean))


def _label_rows(labels: Path, store: EventStore) -> pl.DataFrame:
    if not labels.exists():
        raise FileNotFoundError(f"The labels {labels} do not exist.")
    tables = []
    for path in [labels] if labels.is_file() else find_parquet(labels):
        if (table := read_labels(path)) is None:
            continue
        if len(unknown := np.setdiff1d(table["subject_id"].to_numpy(), store.subject_ids)):
            raise ValueError(
                f"{path} has labels for {len(unknown):,} subjects that the MEDS folder lacks, such as {unknown[0]}."
            )
        tables.append(table.with_columns(file=pl.lit(str(path))))
    if not tables:
        raise ValueError(f"There are no labels in {labels}: no .parquet file, or only empty ones.")
    rows, key = pl.concat(tables), ["subject_id", "prediction_time"]
    shared = rows.unique([*key, "file"]).filter(pl.struct(key).is_duplicated()).sort(*key, "file")
    if shared.height:
        raise ValueError(
            f"{' and '.join(shared['file'][:2])} both label subject {shared['subject_id'][0]} at the same time. "
            "Give the folder of one task, without copies."
        )
    return rows.drop("file")
