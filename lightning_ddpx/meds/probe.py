"""Score features by logistic regression: fitted on `train`, with the penalty chosen on `tuning`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression  # type: ignore[import-untyped]
from sklearn.metrics import roc_auc_score  # type: ignore[import-untyped]
from sklearn.preprocessing import StandardScaler  # type: ignore[import-untyped]
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from lightning_ddpx.meds.bootstrap import METRICS, resampled_scores, with_interval
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.run.atomic import replacing


@dataclass(frozen=True, kw_only=True)
class Probe:
    """The settings under `probe` in configs/config.yaml."""

    held_out: bool
    fractions: Sequence[float]
    draws: int
    inverse_penalties: Sequence[float]
    resamples: int
    summary_codes: int
    seed: int

    def __post_init__(self) -> None:
        for name, minimum in (("draws", 1), ("resamples", 20), ("summary_codes", 1)):
            check_integer(name, getattr(self, name), minimum)
        if not self.fractions or not all(0 < fraction <= 1 for fraction in self.fractions):
            raise ValueError(f"fractions must be numbers above 0 and at most 1, but are {self.fractions}.")
        if not self.inverse_penalties or not all(0 < value < np.inf for value in self.inverse_penalties):
            raise ValueError(f"inverse_penalties must be positive numbers, but are {self.inverse_penalties}.")

    @property
    def splits(self) -> list[str]:
        return ["train", "tuning", *(["held_out"] if self.held_out else [])]

    def check_labels(self, table: pl.DataFrame, source: object) -> None:
        if missing := table["boolean_value"].null_count():
            raise ValueError(f"{source}: the probe needs a `boolean_value`, but {missing:,} rows have none.")
        distinct = table.select("subject_id", "prediction_time", "boolean_value").unique(maintain_order=True)
        if (torn := distinct.filter(pl.struct("subject_id", "prediction_time").is_duplicated())).height:
            raise ValueError(
                f"{source}: {torn.height // 2:,} prediction times are labelled both true and false, such as that of "
                f"subject {torn['subject_id'][0]} at {torn['prediction_time'][0]}."
            )
        for split in self.splits:
            truth = table.filter(split=split)["boolean_value"]
            if truth.n_unique() < 2:
                raise ValueError(
                    f"{source}: the {split} split has {len(truth):,} labels, of which {truth.sum():,} are true. "
                    "The probe needs both classes."
                )

    def compare(
        self, features: Mapping[str, np.ndarray], table: pl.DataFrame
    ) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
        """A result for each fraction, set of features and scored split, and by split the probabilities of one probe.

        That probe is the first features' at the largest fraction. Other features' results also hold its `lead`.
        """
        truth, subjects = table["boolean_value"].to_numpy(), table["subject_id"].to_numpy()
        rows = {split: np.flatnonzero((table["split"] == split).to_numpy()) for split in self.splits}
        scaled = {
            name: StandardScaler().fit(x[rows["train"]]).transform(x.astype(np.float64)) for name, x in features.items()
        }
        results, probabilities = [], {}
        for fraction in sorted(set(self.fractions)):
            subsets = [rows["train"][subset] for subset in self.subsets(truth[rows["train"]], fraction)]
            leader: dict[str, np.ndarray] = {}
            for name, x in scaled.items():
                models = [self._fit(x[used], truth[used], x[rows["tuning"]], truth[rows["tuning"]]) for used in subsets]
                for split in self.splits[1:]:
                    scored = rows[split]
                    logits = np.array([model.decision_function(x[scored]) for model in models])
                    scores = resampled_scores(truth[scored], logits, subjects[scored], self.resamples, self.seed)
                    result = {"features": name, "split": split, "fraction": fraction, "labels": len(subsets[0])}
                    result |= {"inverse_penalties": [model.C for model in models], **_by_metric(scores)}
                    if split in leader:
                        result["lead"] = _by_metric(leader[split] - scores)
                    else:
                        leader[split], probabilities[split] = scores, models[0].predict_proba(x[scored])[:, 1]
                    results.append(result)
        return results, probabilities

    def subsets(self, truth: np.ndarray, fraction: float) -> list[np.ndarray]:
        """Draws of `fraction` of each class, and at least one. A smaller fraction's lie within a larger one's."""
        subsets = []
        for draw in range(1 if fraction == 1 else self.draws):
            rng = np.random.default_rng([self.seed, draw])
            classes = [rng.permutation(np.flatnonzero(truth == value)) for value in (False, True)]
            subsets.append(np.sort(np.concatenate([rows[: max(round(fraction * len(rows)), 1)] for rows in classes])))
        return subsets

    def _fit(self, x: np.ndarray, y: np.ndarray, tuning_x: np.ndarray, tuning_y: np.ndarray) -> LogisticRegression:
        with threadpool_limits(1):  # these products are too small to gain from threads, and a busy machine stalls them
            models = [LogisticRegression(C=value, max_iter=5000).fit(x, y) for value in sorted(self.inverse_penalties)]
        return max(models, key=lambda model: roc_auc_score(tuning_y, model.decision_function(tuning_x)))


def write_predictions(path: Path, labels: pl.DataFrame, probability: np.ndarray) -> None:
    """With exactly the columns that meds-evaluation takes. Its times have no zone, so those with one become UTC."""
    table = labels.select("subject_id", "prediction_time", "boolean_value").with_columns(
        pl.col("prediction_time").dt.epoch("us").cast(pl.Datetime("us")),
        predicted_boolean_value=pl.Series(probability >= 0.5),
        predicted_boolean_probability=pl.Series(probability, dtype=pl.Float32),
    )
    with replacing(path) as file:
        table.write_parquet(file)


def _by_metric(scores: np.ndarray) -> dict[str, Any]:
    return {metric: with_interval(column) for metric, column in zip(METRICS, scores.T, strict=True)}
