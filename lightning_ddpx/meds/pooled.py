"""The default encoder: a summary of each code, mapped linearly, and one residual block."""

import torch
from torch import Tensor, nn

from lightning_ddpx.meds.batch import EventBatch
from lightning_ddpx.meds.checks import check_fraction, check_integer
from lightning_ddpx.meds.tables import bag, sharded_if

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
    """

    def __init__(
        self,
        vocabulary_size: int,
        *,
        width: int = 256,
        dropout: float = 0.0,
        decay_hours: float | None = None,
        sharded: bool = False,
    ) -> None:
        super().__init__()
        check_integer("vocabulary_size", vocabulary_size, 2)
        check_integer("width", width, 1)
        check_fraction("dropout", dropout)
        if decay_hours is not None and not decay_hours > 0:
            raise ValueError(f"decay_hours must be positive or None, but is {decay_hours!r}.")
        self.vocabulary_size, self.width, self.decay_hours = vocabulary_size, width, decay_hours
        table = nn.Embedding(vocabulary_size * _FEATURES, width)
        bound = table.num_embeddings**-0.5  # as for the nn.Linear that the table stands for
        nn.init.uniform_(table.weight, -bound, bound)
        self.table = sharded_if(sharded, table, rows_per_code=_FEATURES)
        self.bias = nn.Parameter(torch.zeros(width))
        self.block = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(2 * width, width),
        )

    def forward(self, events: EventBatch) -> Tensor:
        subject, code, features = self._summarise(events)
        rows = code[:, None] * _FEATURES + torch.arange(_FEATURES, device=code.device)
        offsets = torch.searchsorted(subject, torch.arange(len(events.code) + 1, device=code.device)) * _FEATURES
        pooled = bag(self.table, rows.flatten(), offsets, features.flatten().to(self.bias.dtype)) + self.bias
        return pooled + self.block(pooled)

    def _summarise(self, events: EventBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Each (subject, code) that occurs, sorted by subject, and its features."""
        dtype = torch.promote_types(self.bias.dtype, torch.float32)  # half precision cannot count past 256
        where = events.code.nonzero(as_tuple=True)
        z = events.numeric_value[where].to(dtype)
        days = events.days_to_end.to(dtype)
        recency = torch.exp(-(days / self._decay_days(events, days))[where])
        keys, slot = torch.unique(where[0] * self.vocabulary_size + events.code[where], return_inverse=True)
        count, total, weight, weighted = (
            z.new_zeros(len(keys)).index_add_(0, slot, term) for term in (torch.ones_like(z), z, recency, recency * z)
        )
        low, high = (
            z.new_zeros(len(keys)).scatter_reduce_(0, slot, z, end, include_self=False) for end in ("amin", "amax")
        )
        features = [torch.ones_like(count), total / count, low, high, weighted / (weight + _FADE), weight.log1p() / 2]
        return keys // self.vocabulary_size, keys % self.vocabulary_size, torch.stack(features, dim=1)

    def _decay_days(self, events: EventBatch, days: Tensor) -> Tensor | float:
        if self.decay_hours is not None:
            return self.decay_hours / 24
        # Timed events lie in order after the static ones, so the median needs no sort. A mean would follow the birth.
        middle = (events.static_mask.sum(dim=1) + (events.code != 0).sum(dim=1) - 1).clamp(min=0) // 2
        return (days.gather(1, middle[:, None]) / 2).clamp(min=_MINUTE_IN_DAYS)
