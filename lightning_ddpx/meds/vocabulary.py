"""The codes that a model knows, and the statistics that turn their values into z-scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch

_WINSOR_QUANTILES = (0.01, 0.99)
_Z_LIMIT = 4.0


class Vocabulary:
    """`codes[i]` has index `i + 1`, since index 0 pads, and its values have `mean[i]` and `std[i]`.

    A `std` of 0 marks a code that had no value in the train split. `len()` counts the padding index too, so it is the
    `vocabulary_size` of an encoder.
    """

    def __init__(self, codes: Sequence[str], mean: np.ndarray, std: np.ndarray) -> None:
        if not len(codes) == len(mean) == len(std):
            raise ValueError(f"Got {len(codes)} codes, but {len(mean)} means and {len(std)} standard deviations.")
        self.codes = tuple(codes)
        self.mean = np.asarray(mean, dtype=np.float64)
        self.std = np.asarray(std, dtype=np.float64)

    def __len__(self) -> int:
        return len(self.codes) + 1

    def state_dict(self) -> dict[str, Any]:
        """The vocabulary in types that `torch.load(weights_only=True)` accepts."""
        return {"codes": list(self.codes), "mean": torch.tensor(self.mean), "std": torch.tensor(self.std)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Vocabulary":
        return cls(state["codes"], state["mean"].cpu().numpy(), state["std"].cpu().numpy())


def fit_vocabulary(events: pl.DataFrame) -> Vocabulary:
    """The sorted codes of `events`, with the mean and deviation of their winsorised values."""
    codes = sorted(events["code"].unique())
    position = {code: i for i, code in enumerate(codes)}
    mean, std = np.zeros(len(codes)), np.zeros(len(codes))
    # NumPy over sorted values gives every rank the same bits, whatever the order of rows or the number of threads.
    by_code = events.drop_nulls("numeric_value").group_by("code").agg(pl.col("numeric_value").sort())
    for code, series in zip(by_code["code"], by_code["numeric_value"], strict=True):
        values = series.to_numpy()
        low, high = np.quantile(values, _WINSOR_QUANTILES)
        values = values.clip(low, high)
        mean[position[code]] = values.mean()
        std[position[code]] = values.std() if high > low else 1.0
    return Vocabulary(codes, mean, std)


def apply_vocabulary(vocabulary: Vocabulary, events: pl.DataFrame) -> pl.DataFrame:
    """The events with known codes, `code` as an index and `numeric_value` as a clipped z-score or null."""
    known = pl.DataFrame({"code": vocabulary.codes, "mean": vocabulary.mean, "std": vocabulary.std})
    z = (pl.col("numeric_value") - pl.col("mean")) / pl.col("std")
    return events.join(known.with_row_index(offset=1), on="code").select(
        "subject_id",
        "time",
        code=pl.col("index").cast(pl.Int32),
        numeric_value=pl.when(pl.col("std") > 0).then(z.clip(-_Z_LIMIT, _Z_LIMIT)).cast(pl.Float32),
    )


def describe_difference(ours: Vocabulary, theirs: Vocabulary) -> str | None:
    """Why weights trained with one vocabulary do not fit the other, or None if they do."""
    if ours.codes != theirs.codes:
        unshared = sorted(set(ours.codes) ^ set(theirs.codes))
        example = f"{unshared[0]!r} is in only one of them" if unshared else "their order differs"
        return f"{len(ours.codes)} codes against {len(theirs.codes)}; {example}"
    same = np.isclose(ours.mean, theirs.mean, rtol=1e-9, atol=1e-12) & np.isclose(ours.std, theirs.std, 1e-9, 0)
    if not same.all():
        return f"the same codes, but other value statistics for {(~same).sum()}, such as {ours.codes[same.argmin()]!r}"
    return None
