"""One task's labelled rows, checked for what fitting and scoring need."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from lightning_ddpx.meds.labels.files import BOOLEAN, FLOAT, INTEGER, VALUE_TYPES
from lightning_ddpx.meds.supervised.target import UNSEEN, Target

_MAX_CLASSES, _SHOWN_CLASSES = 100, 4
_FEWEST_SUBJECTS = 50  # of a class; with these, the interval of an AUROC of 0.8 is still about 0.13 wide


def splits_to_use(held_out: bool) -> list[str]:
    return ["train", "tuning", *(["held_out"] if held_out else [])]


class Task:
    """The rows of `table`, whose labels are in `column`. Messages name them by `source`.

    Attributes:
        truth: For each row, as `Target.truth` gives it.
        rows: Each split's positions in `table`.
        tuning: The tuning rows that choices are made on: all but those of classes that no model can give.
    """

    def __init__(self, table: pl.DataFrame, column: str | None, splits: Sequence[str], source: object) -> None:
        if column is None:
            raise ValueError(f"{source}: none of {', '.join(VALUE_TYPES)} holds a label for the splits that are used.")
        if missing := table[column].null_count():
            raise ValueError(f"{source}: every label needs its `{column}`, but {missing:,} rows have none.")
        check_consistent(table, column, source)
        self.table = table
        self.rows = {split: np.flatnonzero((table["split"] == split).to_numpy()) for split in splits}
        for split, rows in self.rows.items():
            _check_varied(table[column].gather(rows), split, source)
        self.target = Target.of(table[column].gather(self.rows["train"]))
        if len(self.target.classes) > _MAX_CLASSES:
            raise ValueError(
                f"{source}: `{column}` has {len(self.target.classes):,} classes, and at most {_MAX_CLASSES} can be "
                + (f"told apart. For a count, use `{FLOAT}`." if column == INTEGER else "told apart. Merge some.")
            )
        self.truth = self.target.truth(table[column])
        tuning = self.rows["tuning"]
        self.tuning = tuning[self.truth[tuning] != UNSEEN] if self.target.classes else tuning
        if not len(self.tuning):
            raise ValueError(f"{source}: no class of the tuning split occurs in the train split.")

    @property
    def scored_splits(self) -> list[str]:
        return [split for split in self.rows if split != "train"]

    def subsets(self, fraction: float, draws: int, seed: int) -> list[np.ndarray]:
        """Draws of `fraction` of each class's train rows, and at least one. A smaller one's lie within a larger's."""
        train = self.rows["train"]
        strata = [train[self.truth[train] == index] for index in range(len(self.target.classes))] or [train]
        fewest, subsets = (1 if self.target.classes else 2), []
        for draw in range(1 if fraction == 1 else draws):
            rng = np.random.default_rng([seed, draw])
            parts = [rng.permutation(rows)[: max(round(fraction * len(rows)), fewest)] for rows in strata]
            subsets.append(np.sort(np.concatenate(parts)))
        return subsets

    def constant(self, used: np.ndarray) -> list[float]:
        """The best output that knows nothing of a row: each class's share of these train rows, or their mean."""
        truth = self.truth[used]
        return (np.log(np.bincount(truth) / len(truth)) if self.target.classes else truth.mean(keepdims=True)).tolist()

    def warnings(self) -> list[str]:
        by_split = (check_counts(self.table[self.rows[split]], self.target, split) for split in self.scored_splits)
        return [warning for warnings in by_split for warning in warnings]


def check_consistent(table: pl.DataFrame, column: str, source: object) -> None:
    distinct = table.select("subject_id", "prediction_time", column).unique(maintain_order=True)
    torn = distinct.filter(pl.struct("subject_id", "prediction_time").is_duplicated())
    if torn.height:
        how = "both true and false" if column == BOOLEAN else "with different values"
        raise ValueError(
            f"{source}: {torn.n_unique(['subject_id', 'prediction_time']):,} prediction times are labelled {how}, "
            f"such as that of subject {torn['subject_id'][0]} at {torn['prediction_time'][0]}."
        )


def check_counts(table: pl.DataFrame, target: Target, split: str) -> list[str]:
    """Warnings about the rows that are scored. Subjects are counted, since one's rows are not independent."""
    doubt = "which is too few for the intervals to mean much, or to rank models by."
    if not target.classes:
        subjects = table["subject_id"].n_unique()
        return [f"{split} has only {subjects} subjects, {doubt}"] if subjects < _FEWEST_SUBJECTS else []
    counts = dict.fromkeys(target.classes, 0) | dict(
        table.group_by(target.column).agg(pl.col("subject_id").n_unique()).rows()
    )
    warnings = []
    if rare := [value for value in target.classes if counts[value] < _FEWEST_SUBJECTS]:
        if target.column == BOOLEAN:
            parts = [f"{counts[value]} {'positive' if value else 'negative'} subjects" for value in rare]
        else:
            parts = [f"{counts[value]} subjects of class {value!r}" for value in rare]
        more = f" and as few of {len(parts) - _SHOWN_CLASSES} more" if len(parts) > _SHOWN_CLASSES else ""
        warnings.append(f"{split} has only {', '.join(parts[:_SHOWN_CLASSES])}{more}, {doubt}")
    if unseen := sorted(counts.keys() - set(target.classes)):
        warnings.append(f"{split} has classes that no train label has, whose rows all count as wrong: {unseen}.")
    return warnings


def _check_varied(labels: pl.Series, split: str, source: object) -> None:
    if labels.n_unique() > 1:
        return
    if labels.name == BOOLEAN:
        found = f"of which {labels.sum():,} are true. It needs both classes."
    else:
        found = "and needs at least two different values."
    raise ValueError(f"{source}: the {split} split has {len(labels):,} labels, {found}")
