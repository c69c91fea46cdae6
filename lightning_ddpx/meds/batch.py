"""What an encoder is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_ddpx.meds.prepare import MICROSECONDS_PER_DAY, STATIC
from lightning_ddpx.meds.views import View


@dataclass(kw_only=True)
class EventBatch:
    """Tensors of shape [subjects, events]. A row holds static events, then timed ones in order, then zeros."""

    code: Tensor  # vocabulary index; 0 pads
    numeric_value: Tensor  # z-score; 0 where there is none
    numeric_value_mask: Tensor  # True where there is one
    time_delta_days: Tensor  # since the view's previous timed event; 0 for the first, and if static
    days_to_end: Tensor  # until the end of the view's window; 0 if static
    static_mask: Tensor  # True for events without a time
    age_mask: Tensor | None = None  # True for the static event whose value is the age at the window's end

    def pin_memory(self) -> "EventBatch":
        """A `DataLoader` calls this, since it does not look into dataclasses."""
        return replace(self, **{name: field.pin_memory() for name, field in vars(self).items() if field is not None})


def with_age(embedding: Tensor, events: EventBatch) -> Tensor:
    """The embedding with the age as its first number. Left to training, age is lost among hundreds of events."""
    if events.age_mask is None:
        return embedding
    age = (events.numeric_value * events.age_mask).sum(dim=1, keepdim=True).to(embedding.dtype)
    first = torch.where(events.age_mask.any(dim=1, keepdim=True), age, embedding[:, :1])
    return torch.cat([first, embedding[:, 1:]], dim=1)


def collate(views: Sequence[View]) -> EventBatch:
    shape = (len(views), max([1, *(len(view.rows) + bool(view.record.age_code) for view in views)]))
    code = np.zeros(shape, np.int64)
    value = np.full(shape, np.nan, np.float32)
    time = np.full(shape, STATIC, np.int64)
    is_age = np.zeros(shape, bool)
    for i, view in enumerate(views):
        start = int(view.record.age_code > 0)
        if start:  # always there, and without a value if the age is unknown or hidden
            code[i, 0], is_age[i, 0] = view.record.age_code, True
            value[i, 0] = view.record.age(view.end) if view.shows_age else np.nan
        place = (i, slice(start, start + len(view.rows)))
        code[place] = view.record.code[view.rows]
        value[place] = view.record.value[view.rows]
        time[place] = view.record.time[view.rows]

    timed, has_value = time != STATIC, ~np.isnan(value)
    end = np.array([view.end for view in views], np.int64)[:, None]
    # Subtract as integers: float32 cannot tell minutes apart in a record of decades.
    to_end = end - np.where(timed, time, end)
    delta = np.zeros(shape, np.int64)
    delta[:, 1:] = (to_end[:, :-1] - to_end[:, 1:]) * (timed[:, :-1] & timed[:, 1:])
    return EventBatch(
        code=torch.from_numpy(code),
        numeric_value=torch.from_numpy(np.where(has_value, value, np.float32(0))),
        numeric_value_mask=torch.from_numpy(has_value),
        time_delta_days=torch.from_numpy((delta / MICROSECONDS_PER_DAY).astype(np.float32)),
        days_to_end=torch.from_numpy((to_end / MICROSECONDS_PER_DAY).astype(np.float32)),
        static_mask=torch.from_numpy(~timed & (code != 0)),
        age_mask=torch.from_numpy(is_age),
    )
