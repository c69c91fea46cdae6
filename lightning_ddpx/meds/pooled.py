"""The default encoder: a summary of each code, mapped linearly, and one residual block."""

import torch
from torch import Tensor, nn

from lightning_ddpx.meds.batch import EventBatch, with_age
from lightning_ddpx.meds.checks import check_fraction, check_integer
from lightning_ddpx.meds.tables import linear_table, map_features
from lightning_ddpx.meds.timeline import Timeline

_FEATURES = 6  # presence; the mean, minimum and maximum of z; and, weighted by recency, its mean and the log count
_FADE = 1e-3  # a code whose recency weights sum to less than this fades out, instead of dividing zero by zero
_MINUTE_IN_DAYS = 1 / 1440


class PooledEncoder(nn.Module):
    """Summarise each code's events, evenly and by recency, and map the result to [subjects, width].

    The map is a weighted bag of table rows, so its cost follows the events and not the vocabulary.

    Args:
        vocabulary_size: `len(vocabulary)`.
        decay_hours: An event this long before the window's end weighs 1/e. By default it is half the median age of
            the window's events, which suits records of any length.
        sharded: Whether each rank holds only its share of the table, as a `DistEmbedding`.
        snapshots: Also follow each code's last value through this many moments, `decay_hours` apart. That makes half
            of the embedding, and a ReLU takes the residual block's place.
    """

    snapshots: int | None = None  # for pickles that lack it

    def __init__(
        self,
        vocabulary_size: int,
        *,
        width: int = 256,
        dropout: float = 0.0,
        decay_hours: float | None = None,
        sharded: bool = False,
        snapshots: int | None = None,
    ) -> None:
        super().__init__()
        check_integer("vocabulary_size", vocabulary_size, 2)
        check_integer("width", width, 1)
        check_fraction("dropout", dropout)
        if decay_hours is not None and not decay_hours > 0:
            raise ValueError(f"decay_hours must be positive or None, but is {decay_hours!r}.")
        self.vocabulary_size, self.width, self.decay_hours = vocabulary_size, width, decay_hours
        self.snapshots = snapshots
        if snapshots is None:
            self.table = linear_table(vocabulary_size, _FEATURES, width, sharded)
            self.bias = nn.Parameter(torch.zeros(width))
            self.block = nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(2 * width, width),
            )
        else:
            check_integer("snapshots", snapshots, 2)
            check_integer("With snapshots, width", width, 4)
            summary_width = width - 2 * (width // 4)
            self.table = linear_table(vocabulary_size, _FEATURES, summary_width, sharded)
            self.bias = nn.Parameter(torch.zeros(summary_width))
            self.timeline = Timeline(vocabulary_size, width // 4, snapshots, sharded)
            # A residual block learns a few thousand labels by heart before the timeline has learned anything.
            self.block = nn.Sequential(nn.ReLU(), nn.Dropout(dropout))

    def forward(self, events: EventBatch) -> Tensor:
        dtype = torch.promote_types(self.bias.dtype, torch.float32)  # half precision cannot count past 256
        where = events.code.nonzero(as_tuple=True)
        days = events.days_to_end.to(dtype)
        lag = (days / self._decay_days(events, days))[where]
        keys, slot = torch.unique(where[0] * self.vocabulary_size + events.code[where], return_inverse=True)
        subject, code, subjects = keys // self.vocabulary_size, keys % self.vocabulary_size, len(events.code)
        z = events.numeric_value[where].to(dtype)
        features = _summarise(z, lag, slot, len(keys)).to(self.bias.dtype)
        pooled = map_features(self.table, subject, subjects, code, features) + self.bias
        if self.snapshots is None:
            return with_age(pooled + self.block(pooled), events)
        states = self.timeline.states(
            z, events.numeric_value_mask[where], events.static_mask[where], lag, slot, len(keys)
        )
        course = self.timeline(states, subject, subjects, code)
        return with_age(self.block(torch.cat([pooled, course], dim=1)), events)

    def _decay_days(self, events: EventBatch, days: Tensor) -> Tensor | float:
        if self.decay_hours is not None:
            return self.decay_hours / 24
        # Timed events lie in order after the static ones, so the median needs no sort. A mean would follow the birth.
        middle = (events.static_mask.sum(dim=1) + (events.code != 0).sum(dim=1) - 1).clamp(min=0) // 2
        return (days.gather(1, middle[:, None]) / 2).clamp(min=_MINUTE_IN_DAYS)


def _summarise(z: Tensor, lag: Tensor, slot: Tensor, slots: int) -> Tensor:
    """[slots, features]. An event's `slot` numbers its (subject, code), and its `lag` is its age in decay times."""
    recency = torch.exp(-lag)
    count, total, weight, weighted = (
        z.new_zeros(slots).index_add_(0, slot, term) for term in (torch.ones_like(z), z, recency, recency * z)
    )
    low, high = (z.new_zeros(slots).scatter_reduce_(0, slot, z, end, include_self=False) for end in ("amin", "amax"))
    features = [torch.ones_like(count), total / count, low, high, weighted / (weight + _FADE), weight.log1p() / 2]
    return torch.stack(features, dim=1)
