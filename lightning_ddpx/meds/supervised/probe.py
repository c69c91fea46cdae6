"""Score models of one task beside its baselines, with intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.supervised.bootstrap import resample, with_interval
from lightning_ddpx.meds.supervised.calibration import calibration_curve
from lightning_ddpx.meds.supervised.learners import Fit, fit_constant, fit_linear, fit_trees
from lightning_ddpx.meds.supervised.metrics import METRICS, Scorer
from lightning_ddpx.meds.supervised.summaries import summarise_codes
from lightning_ddpx.meds.supervised.target import Target
from lightning_ddpx.meds.supervised.task import Task
from lightning_ddpx.meds.windows import LabelWindows

Result = dict[str, Any]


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

    def summaries(self, windows: LabelWindows) -> np.ndarray:
        """Of the cohort's own codes. With only those that an encoder knows, a baseline would flatter any transfer."""
        return summarise_codes(windows.in_terms_of(windows.cohort.store.fit_vocabulary()), self.summary_codes)

    def fit(
        self, task: Task, subsets: Sequence[np.ndarray], embeddings: Mapping[str, np.ndarray], summaries: np.ndarray
    ) -> dict[str, list[Fit]]:
        """For each subset of the train rows, a linear model of each kind of features, and trees on the summaries."""
        with threadpool_limits(1):  # these products are too small to gain from threads, and a busy machine stalls them
            fits = {
                name: [fit_linear(task, used, features, self.inverse_penalties) for used in subsets]
                for name, features in {**embeddings, "summaries": summaries}.items()
            }
            return {**fits, "trees": [fit_trees(task, used, summaries, self.seed) for used in subsets]}

    def compare(
        self, task: Task, fits: Mapping[str, Sequence[Fit]], subsets: Sequence[np.ndarray], fraction: float
    ) -> tuple[list[Result], list[Result]]:
        """A result for each model and scored split, and the same for a constant."""
        fits = {**fits, "constant": [fit_constant(task, used) for used in subsets]}
        results = []
        for split in task.scored_splits:
            rows = task.rows[split]
            models = {name: [fit.outputs[rows] for fit in draws] for name, draws in fits.items()}
            for result in self.score(task.target, task.table[rows], models):
                penalties = [fit.inverse_penalty for fit in fits[result["features"]] if fit.inverse_penalty]
                facts = {"split": split, "fraction": fraction, "labels": len(subsets[0])}
                results.append({**facts, "inverse_penalties": penalties, **result})
        models_results = [result for result in results if result["features"] != "constant"]
        return models_results, [result for result in results if result["features"] == "constant"]

    def score(self, target: Target, table: pl.DataFrame, models: Mapping[str, Sequence[np.ndarray]]) -> list[Result]:
        """For each model, the metrics as means over the outputs of its draws, and its first draw's calibration.

        All but the first model also hold that one's `lead`: its score less theirs, on the same resamples.
        """
        scorer, subjects = Scorer(target, table[target.column]), table["subject_id"].to_numpy()
        results, leader = [], None
        for name, draws in models.items():
            scores = resample(partial(scorer.mean, draws), subjects, self.resamples, self.seed)
            result: Result = {"features": name, **_by_metric(target, scores)}
            if leader is None:
                leader = scores
            else:
                result["lead"] = _by_metric(target, leader - scores)
            results.append({**result, "calibration": calibration_curve(target, draws[0], scorer.truth)})
        return results

    def check_penalties(self, results: Sequence[Result]) -> list[str]:
        """Warnings, where most of a result's draws chose a penalty on the grid's edge."""
        warnings = []
        edges = {"smallest": min(self.inverse_penalties), "largest": max(self.inverse_penalties)}
        for edge, value in edges.items() if len(set(self.inverse_penalties)) > 1 else ():
            found = [
                f"{result['features']} with {result['labels']:,} labels"
                for result in results
                if result["split"] == "tuning"
                and 2 * result["inverse_penalties"].count(value) > len(result["inverse_penalties"])
            ]
            if found:
                warnings.append(
                    f"The penalty lies on the grid's edge, at the {edge} of probe.inverse_penalties ({value:g}), for "
                    f"{', '.join(found)}. A wider grid may score better."
                )
        return warnings


def _by_metric(target: Target, scores: np.ndarray) -> Result:
    return {metric: with_interval(column) for metric, column in zip(METRICS[target.column], scores.T, strict=True)}
