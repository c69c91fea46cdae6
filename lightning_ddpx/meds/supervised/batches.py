"""Batches of labelled windows for fine-tuning. They depend on neither the number of ranks nor that of workers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_ddpx.meds.batch import collate
from lightning_ddpx.meds.pairs import Key
from lightning_ddpx.meds.views import spared_codes, thin
from lightning_ddpx.meds.windows import LabelWindows

_NOISE_STREAM = 2


class LabelledBatches(Dataset[dict[str, Any]]):
    """A list of keys gives `events` and `truth`. `rows` are positions in the windows, as are the indices of `truth`."""

    def __init__(self, windows: LabelWindows, truth: np.ndarray, rows: np.ndarray) -> None:
        self.windows, self.truth, self.rows = windows, truth, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, keys: Sequence[Key]) -> dict[str, Any]:
        rows = self.rows[[position for _, position in keys]]
        return {"events": collate([self.windows[row][1] for row in rows]), "truth": torch.from_numpy(self.truth[rows])}


class NoisyBatches(LabelledBatches):
    """For training: each epoch drops other codes, and draws `mask`, the embedding's dropout, for each row.

    Dropout within the model would draw other masks on another number of ranks.
    """

    def __init__(
        self,
        windows: LabelWindows,
        truth: np.ndarray,
        rows: np.ndarray,
        *,
        drop_code: float,
        dropout: float,
        width: int,
        seed: int,
    ) -> None:
        super().__init__(windows, truth, rows)
        self.drop_code, self.dropout, self.width, self.seed = drop_code, dropout, width, seed

    def __getitem__(self, keys: Sequence[Key]) -> dict[str, Any]:
        rows = self.rows[[position for _, position in keys]]
        views, mask = [], np.zeros((len(keys), self.width), np.float32)
        for i, (epoch, position) in enumerate(keys):
            rng = np.random.default_rng([self.seed, _NOISE_STREAM, epoch, position])
            view = thin(self.windows.view(rows[i]), self.windows.max_events, rng, self.windows.keep == "latest")
            views.append(replace(view, rows=spared_codes(view.record, self.drop_code, rng).nonzero()[0]))
            mask[i] = (rng.random(self.width) >= self.dropout) / (1 - self.dropout)
        return {"events": collate(views), "truth": torch.from_numpy(self.truth[rows]), "mask": torch.from_numpy(mask)}
