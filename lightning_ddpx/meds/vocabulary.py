"""The codes that a model knows, and the statistics that turn their values into z-scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

BIRTH, DEATH = "MEDS_BIRTH", "MEDS_DEATH"
_WINSOR_QUANTILES = (0.01, 0.99)


class Vocabulary:
    """`codes[i]` has index `i + 1`, since index 0 pads, and its values have `mean[i]` and `std[i]`.

    A `std` of 0 marks a code that had no value in the train split. `len()` counts the padding index too, so it is the
    `vocabulary_size` of an encoder.

    Args:
        has_age: Whether a birth is read as the age at a window's end. Otherwise it is an event like any other.
    """

    has_age = False  # for pickles that lack it

    def __init__(self, codes: Sequence[str], mean: np.ndarray, std: np.ndarray, has_age: bool = False) -> None:
        if has_age and not mark(codes, BIRTH).any():
            raise ValueError(f"has_age needs the code {BIRTH}.")
        if not len(codes) == len(mean) == len(std):
            raise ValueError(f"Got {len(codes)} codes, but {len(mean)} means and {len(std)} standard deviations.")
        self.codes = tuple(codes)
        self.mean = np.asarray(mean, dtype=np.float64)
        self.std = np.asarray(std, dtype=np.float64)
        self.has_age = has_age

    def __len__(self) -> int:
        return len(self.codes) + 1

    def state_dict(self) -> dict[str, Any]:
        """The vocabulary in types that `torch.load(weights_only=True)` accepts."""
        mean, std = torch.tensor(self.mean), torch.tensor(self.std)
        return {"codes": list(self.codes), "mean": mean, "std": std, "has_age": self.has_age}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Vocabulary":
        return cls(state["codes"], state["mean"].cpu().numpy(), state["std"].cpu().numpy(), state.get("has_age", False))


def mark(codes: Sequence[str], kind: str) -> np.ndarray:
    """True for the code `kind` and for its variants, such as `MEDS_DEATH//IN_HOSPITAL`."""
    return np.array([code.partition("//")[0] == kind for code in codes], bool)


def extend(known: Vocabulary, other: Vocabulary) -> Vocabulary:
    """The known codes, with their indices and statistics, and after them those that only `other` has."""
    mean, std, codes = list(known.mean), list(known.std), list(known.codes)
    place_of = {code: place for place, code in enumerate(codes)}
    for code, its_mean, its_std in zip(other.codes, other.mean, other.std, strict=True):
        if code not in place_of:
            codes.append(code)
            mean.append(its_mean)
            std.append(its_std)
        elif not std[place_of[code]]:  # it had no values, which would have the new ones dropped
            mean[place_of[code]], std[place_of[code]] = its_mean, its_std
    return Vocabulary(codes, np.array(mean), np.array(std), known.has_age or other.has_age)


def winsorised_moments(values: np.ndarray) -> tuple[float, float]:
    """The mean and deviation of one code's values. A constant has deviation 1."""
    values = np.sort(values).astype(np.float64)  # sorted, so that the order of rows cannot change the last bit
    low, high = np.quantile(values, _WINSOR_QUANTILES)
    values = values.clip(low, high)
    return values.mean(), values.std() if high > low else 1.0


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
