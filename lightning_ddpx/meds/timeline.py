"""A subject's state at several moments. Summaries of single codes cannot tell which values came together."""

import torch
from torch import Tensor, nn

from lightning_ddpx.meds.tables import linear_table, map_features

_FEATURES = 2  # whether a code has occurred yet, and its last value


class Timeline(nn.Module):
    """One linear map of every moment's state. It gives [subjects, 2 * width]: the last moment's, and the maximum."""

    def __init__(self, vocabulary_size: int, width: int, snapshots: int, sharded: bool) -> None:
        super().__init__()
        self.snapshots = snapshots
        self.table = linear_table(vocabulary_size, _FEATURES, width, sharded)
        self.bias = nn.Parameter(torch.zeros(width))

    def states(self, z: Tensor, has_value: Tensor, is_static: Tensor, lag: Tensor, slot: Tensor, slots: int) -> Tensor:
        """[snapshots, slots, features], from events in order of time. Moments lie 1 apart in `lag`, the last at 0."""
        first_moment = (self.snapshots - 1 - lag.floor()).clamp(min=0).long() * ~is_static
        # An index into `values` that rises with time: 0 for no event, and 1 for an event without a value.
        index = torch.where(has_value, torch.arange(2, len(z) + 2, device=z.device), 1)
        values = nn.functional.pad(z, (2, 0))
        newest = index.new_zeros(self.snapshots * slots).scatter_reduce_(0, first_moment * slots + slot, index, "amax")
        newest = newest.view(self.snapshots, slots).cummax(dim=0).values
        return torch.stack([(newest > 0).to(z.dtype), values[newest]], dim=2)

    def forward(self, states: Tensor, subject: Tensor, subjects: int, code: Tensor) -> Tensor:
        """`subject` and `code` are those of each slot."""
        moments = torch.arange(self.snapshots, device=code.device)
        owner, features = (moments[:, None] * subjects + subject).flatten(), states.flatten(0, 1).to(self.bias.dtype)
        mapped = map_features(self.table, owner, self.snapshots * subjects, code.repeat(self.snapshots), features)
        mapped = mapped.view(self.snapshots, subjects, len(self.bias)) + self.bias
        return torch.cat([mapped[-1], mapped.amax(dim=0)], dim=1)
