"""What a model predicts. Its outputs are [rows, classes] logits, or [rows, 1] for a float label."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy.special import log_softmax, softmax

from lightning_ddpx.meds.labels.files import BOOLEAN, FLOAT, VALUE_TYPES

UNSEEN = -1
"""The truth of a row whose class no train row has."""


@dataclass(frozen=True)
class Target:
    column: str
    classes: tuple[Any, ...]  # sorted; empty for a float

    @classmethod
    def of(cls, train_labels: pl.Series) -> "Target":
        return cls(train_labels.name, () if train_labels.name == FLOAT else tuple(train_labels.unique().sort()))

    def truth(self, labels: pl.Series) -> np.ndarray:
        """Each row's index in `classes`, or its float."""
        if not self.classes:
            return labels.to_numpy().astype(np.float64)
        index = {value: place for place, value in enumerate(self.classes)}
        return np.array([index.get(value, UNSEEN) for value in labels], np.int64)

    def loss(self, outputs: np.ndarray, truth: np.ndarray) -> float:
        """The mean log loss or squared error. Unlike AUROC, it is least where the risks are right."""
        if not self.classes:
            return float(np.mean((outputs[:, 0] - truth) ** 2))
        return float(-log_softmax(outputs, axis=1)[np.arange(len(truth)), truth].mean())

    def predictions(self, outputs: np.ndarray, risk_type: type[np.floating]) -> list[pl.Series]:
        """The `predicted_*` columns."""
        name = f"predicted_{self.column}"
        if not self.classes:
            return [pl.Series(name, outputs[:, 0], pl.Float32)]
        probabilities = softmax(outputs, axis=1).astype(np.float32)
        if self.column == BOOLEAN:
            risk = probabilities[:, 1]
            return [pl.Series(name, risk >= 0.5), pl.Series("predicted_boolean_probability", risk.astype(risk_type))]
        likeliest = pl.Series(name, self.classes, VALUE_TYPES[self.column]).gather(outputs.argmax(axis=1))
        return [likeliest, pl.Series("predicted_probabilities", probabilities).arr.to_list()]
