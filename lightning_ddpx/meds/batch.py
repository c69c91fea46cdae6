"""What an encoder is given."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from lightning_ddpx.meds.prepare import STATIC
from lightning_ddpx.meds.views import View

_MICROSECONDS_PER_DAY = 86_400_000_000


@dataclass(kw_only=True)
class EventBatch:
    """Tensors of shape [subjects, events]. A row holds static events, then timed ones in order, then zeros."""

    code: Tensor  # vocabulary index; 0 pads
    numeric_value: Tensor  # z-score; 0 where there is none
    numeric_value_mask: Tensor  # True where there is one
    time_delta_days: Tensor  # since the view's previous timed event; 0 for the first, and if static
    days_to_end: Tensor  # until the end of the view's window; 0 if static
    static_mask: Tensor  # True for events without a time

    def pin_memory(self) -> "EventBatch":
        """A `DataLoader` calls this, since it does not look into dataclasses."""
        return replace(self, **{field.name: getattr(self, field.name).pin_memory() for field in fields(self)})


def collate(views: Sequence[View]) -> EventBatch:
    shape = (len(views), max([1, *(len(view.rows) for view in views)]))
    code = np.zeros(shape, np.int64)
    value = np.full(shape, np.nan, np.float32)
    time = np.full(shape, STATIC, np.int64)
    for i, view in enumerate(views):
        place = (i, slice(len(view.rows)))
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
        time_delta_days=torch.from_numpy((delta / _MICROSECONDS_PER_DAY).astype(np.float32)),
        days_to_end=torch.from_numpy((to_end / _MICROSECONDS_PER_DAY).astype(np.float32)),
        static_mask=torch.from_numpy(~timed & (code != 0)),
    )
