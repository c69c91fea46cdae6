"""A transformer over (code, time, value) triplets."""

import torch
from torch import Tensor, nn

from lightning_ddpx.meds.batch import EventBatch, with_age
from lightning_ddpx.meds.checks import check_fraction, check_integer
from lightning_ddpx.meds.tables import sharded_if


class TripletTransformer(nn.Module):
    """One token for each event, the sum of embeddings of its code, time and value, pooled to [subjects, width].

    Attention costs the square of a view's length: give the data module a `max_events` of a few hundred.

    Args:
        vocabulary_size: `len(vocabulary)`.
        sharded: Whether each rank holds only its share of the tables, as a `DistEmbedding`.
    """

    def __init__(
        self,
        vocabulary_size: int,
        *,
        width: int = 64,
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.1,
        sharded: bool = False,
    ) -> None:
        super().__init__()
        check_integer("vocabulary_size", vocabulary_size, 2)
        for name, value in (("width", width), ("layers", layers), ("heads", heads)):
            check_integer(name, value, 1)
        check_fraction("dropout", dropout)
        if width % heads:
            raise ValueError(f"width ({width}) must be a multiple of heads ({heads}).")
        self.vocabulary_size, self.width = vocabulary_size, width
        self.code = sharded_if(sharded, nn.Embedding(vocabulary_size, width, padding_idx=0))
        # A direction for each code, since a high value means something else for every one.
        self.value = sharded_if(sharded, nn.Embedding(vocabulary_size, width, padding_idx=0))
        self.time = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width))
        self.start = nn.Parameter(torch.zeros(width))
        # Sequence-first layers keep off torch's fused inference path, which fails under CPU autocast.
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 2 * width, dropout, "gelu", norm_first=True) for _ in range(layers)
        )

    def forward(self, events: EventBatch) -> Tensor:
        dtype, subjects = self.start.dtype, len(events.code)
        log_hours = torch.log1p(24 * events.days_to_end.to(dtype))
        tokens = (
            self.code(events.code)
            + self.value(events.code) * events.numeric_value.to(dtype)[..., None]
            + self.time(log_hours[..., None]) * ~events.static_mask[..., None]
        )
        # The start token gives a view with no events something to attend to.
        tokens = torch.cat([self.start.expand(subjects, 1, -1), tokens], dim=1)
        padding = nn.functional.pad(events.code == 0, (1, 0), value=False)
        if subjects == 0:
            # Attention refuses an empty batch, yet this rank's backward must reach every parameter.
            tokens = nn.functional.pad(tokens, (0, 0, 0, 0, 0, 1))
            padding = padding.new_zeros(tokens.shape[:2])

        hidden = tokens.transpose(0, 1)  # [events, subjects, width]
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=padding)
        present = ~padding.T[..., None]
        return with_age(((hidden * present).sum(dim=0) / present.sum(dim=0))[:subjects], events)
