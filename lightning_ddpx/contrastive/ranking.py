"""What the retrieval metrics share: their cut-offs, and a state that stays on its rank."""

from collections.abc import Callable, Sequence
from typing import Any

from torchmetrics import Metric

from lightning_ddpx._torchmetrics import assigned_sync
from lightning_ddpx.comm.groups import ALONE, find_team
from lightning_ddpx.comm.team import Team
from lightning_ddpx.contrastive.order import Place


class RankingMetric(Metric):
    is_differentiable = False
    full_state_update = False

    def __init__(self, ks: Sequence[int], **kwargs: Any) -> None:
        if "dist_sync_fn" in kwargs:
            raise ValueError(f"{type(self).__name__} splits its work between the ranks, and takes no dist_sync_fn.")
        super().__init__(**kwargs)
        if not isinstance(ks, Sequence) or not all(isinstance(k, int) and k > 0 for k in ks):
            raise ValueError(f"ks must be a sequence of positive integers, not {ks!r}.")
        self.ks = tuple(ks)
        self._across_ranks = False

    def sync(
        self,
        dist_sync_fn: Callable | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable | None = None,
    ) -> None:
        """Moves nothing: in `compute`, each rank scores only its own rows."""
        self._across_ranks = should_sync

    def _team(self) -> Team:
        return find_team(self.process_group) if self._across_ranks else ALONE

    def _place(self) -> Place:
        """By its path and not its age, since a rank often makes a metric only when it has a batch for it."""
        return Place(path=getattr(assigned_sync(self), "name", None))
