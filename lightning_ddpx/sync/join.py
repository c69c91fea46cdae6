"""The wrapper's part in torch's `Join`: a rank that has run out of inputs shadows the others' passes."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from lightning_ddpx._torch import in_backward
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.collectives import copy_from
from lightning_ddpx.sync.inventory import Inventory, tables_in
from lightning_ddpx.sync.replica import Replica


class _Pass(NamedTuple):
    """What a rank that has an input is about to do."""

    is_syncing: bool
    is_training: bool


_PASS: Call[_Pass | None] = Call("a forward inside join", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_END: Call[bool] = Call("the end of join", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class Shadow(JoinHook):
    """For the length of one `Join`."""

    def __init__(self, replica: Replica, divide_by_initial_world_size: bool) -> None:
        if tables_in(replica.module):
            raise ValueError(
                "join cannot train a DistEmbedding: a rank that has joined would not step its rows. Use a Trainer or "
                "Fabric with strategy='ddpx', which evens out the loaders."
            )
        self.is_over = False
        self._replica, self._team = replica, replica.team
        self._divides_by_all = divide_by_initial_world_size

    @torch.compiler.disable
    def before_forward(self, wrapper: Joinable) -> None:
        """On a rank that has an input."""
        if in_backward():  # recomputed by activation checkpointing
            return
        notice: Any = Join.notify_join_context(wrapper)
        self._agree(_Pass(self._replica.is_syncing, self._replica.module.training))
        if notice is not None:
            notice.wait()

    def main_hook(self) -> None:
        replica, team = self._replica, self._team
        if not replica.has_peers or not (theirs := self._agree(None)).is_syncing:
            return
        replica.module.zero_grad()  # as in torch, it adds nothing
        idle = replace(team.world.step, is_idle=True)
        with team.world.following(lambda: idle), replica.syncing(True), torch.enable_grad():
            replica.before_forward(theirs.is_training)
            zero = torch.zeros((), device=Inventory(replica.module).device, requires_grad=True) + 0
            replica.before_backward(zero)
            zero.backward()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Only the ranks that went on to the end have taken every step."""
        replica, self.is_over = self._replica, True
        if replica.has_peers:
            source = max(rank for rank, is_last in self._team.exchange(_END, is_last_joiner).facts.items() if is_last)
            copy_from(self._team, source, list(Inventory(replica.module).parameters.values()))
            replica.take_buffers_from(source)
            replica.share_buffers()
            replica.take_buffers_from(0)
            replica.scale_means(1)

    def _agree(self, mine: _Pass | None) -> _Pass:
        passes = {rank: one for rank, one in self._team.exchange(_PASS, mine).facts.items() if one is not None}
        self._replica.take_buffers_from(max(passes))  # as in torch
        self._replica.scale_means(1 if self._divides_by_all else self._team.size / len(passes))
        return passes[min(passes)]
