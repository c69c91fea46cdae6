"""A few of many: to look at when all would take too long, or to name in a message."""

import math
from collections.abc import Sequence
from typing import Any


def even_sample(items: Any, most: int) -> Any:
    """A slice of a sequence or an array, evenly spaced, and so the same on every rank and in every run."""
    return items[:: math.ceil(len(items) / most)]


def first_few(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join([*texts[:most], "..."] if len(texts) > most else texts)
