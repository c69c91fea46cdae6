"""Lets updated weights stay in flight until some code reaches for them. Where in doubt, it waits."""

import logging
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddpx import _torch
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transports.base import Wait
from lightning_ddpx.sharding.tripwires import Tripwires, can_be_wired, kept_by

log = logging.getLogger("lightning_ddpx")

_DELAYING: "weakref.WeakSet[Arrivals]" = weakref.WeakSet()


class Delivery(NamedTuple):
    """New values for some parameters, which are valid after `wait`."""

    wait: Wait
    parameters: list[Tensor]
    values: list[Tensor]


class Arrivals:
    """When a rank waits is its own affair, so the ranks need agree on nothing here.

    The first step's weights are waited for at once, and are wired all the same. That rehearsal shows which of them
    forward uses without tripping a wire, as a CUDA graph does. Those are never left in flight.

    Args:
        order: Returns parameters in the order in which forward is likely to use them, the same on all ranks.
    """

    def __init__(
        self,
        team: Team,
        model: nn.Module,
        order: Callable[[], Sequence[Tensor]],
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        self._team, self._model, self._order, self._optimizers = team, model, order, optimizers
        self._hook_owners: Sequence[object] | None = None
        self._ahead: deque[Delivery] = deque()
        self._pending: dict[int, Tensor] = {}  # by id: those whose wire has not tripped
        self._writes: dict[int, int] = {}  # to each, as torch had counted them when it was sent
        self._wires: Tripwires | None = None
        self._rehearsed: set[int] = set()
        self._in_rehearsal: dict[int, Tensor] = {}
        self._unseen: list[Tensor] = []  # in the rehearsal's forward
        self._urgent: set[int] = set()
        self._lock = threading.RLock()

    def allow_delay(self, hook_owners: Sequence[object]) -> None:
        self._hook_owners = hook_owners
        _DELAYING.add(self)

    def in_order_of_use(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        turns = {id(one): turn for turn, one in enumerate(self._order())}
        return sorted(parameters, key=lambda one: turns.get(id(one), len(turns)))

    def expect(self, delivery: Delivery) -> None:
        self._ahead.append(delivery)
        self._pending.update((id(one), one) for one in delivery.parameters)
        self._writes.update((id(one), _torch.count_writes(one)) for one in delivery.parameters)

    def watch(self) -> None:
        """After a step's deliveries have all been started."""
        if self._hook_owners is None or not self._pending or _torch.has_compiled():  # its guards would see the wires
            self.settle()
            return
        _torch.before_compiling(_settle_all)
        with self._lock:
            if self._pending.keys() <= self._rehearsed:
                self._wait_for_urgent()
            else:
                self._rehearse(self._hook_owners)
            if self._pending:
                self._wires = Tripwires(self._model, self._optimizers(), list(self._pending.values()), self._reach)

    def end_forward(self) -> None:
        self._unseen += [one for key, one in self._in_rehearsal.items() if key in self._pending]
        self._rehearsed.update(self._in_rehearsal)
        self.settle()

    def after_backward(self) -> None:
        self._urgent.update(id(one) for one in self._unseen if one.grad is not None)
        self._unseen = []

    def settle(self) -> None:
        with self._lock:
            while self._ahead:
                self._receive()
            self._forget()

    def close(self) -> None:
        """After a fault too, when the weights may never come."""
        _DELAYING.discard(self)
        self._writes.clear()  # an error would cut the run's end short
        try:
            self.settle()
        except RankError:
            pass
        finally:
            self._forget()

    def _rehearse(self, hook_owners: Sequence[object]) -> None:
        expected = dict(self._pending)
        self.settle()
        strays = expected.keys() - map(id, self._model.parameters())
        self._urgent |= strays | kept_by([*self._model.modules(), *hook_owners])
        self._in_rehearsal = expected
        self._pending = {key: one for key, one in expected.items() if type(one) is nn.Parameter}

    def _wait_for_urgent(self) -> None:
        for key in [key for key, one in self._pending.items() if key in self._urgent or not can_be_wired(one)]:
            self._reach(key)

    def _reach(self, key: int) -> None:
        with self._lock:
            while key in self._pending and self._ahead:
                self._receive()
            if key in self._pending:  # in a rehearsal
                Tripwires.cut([self._pending.pop(key)])
            elif not (self._pending or self._ahead):
                self._forget()

    def _receive(self) -> None:
        delivery, is_winding_up = self._ahead[0], sys.exc_info()[1] is not None
        try:
            with _torch.outside_modes():
                delivery.wait()
                if self._ahead and self._ahead[0] is delivery:  # unless a signal's handler has seen to it meanwhile
                    self._unpack(delivery)
        except RankError:
            log.warning(f"Rank {self._team.rank} has not received all weights of the last step, so some are older.")
            self._forget()
            if not is_winding_up:  # a second error would cut that short. The fault stays known to the next call
                raise

    def _unpack(self, delivery: Delivery) -> None:
        if delivery.parameters:
            device = delivery.parameters[0].device
            self._wait_for_gpu(device)
            _torch.copy_each([one.data for one in delivery.parameters], delivery.values)
            self._wait_for_gpu(device)
        self._ahead.popleft()
        Tripwires.cut(delivery.parameters)
        for parameter in delivery.parameters:
            self._pending.pop(id(parameter), None)
        self._check_unwritten(delivery.parameters)

    def _check_unwritten(self, parameters: list[Tensor]) -> None:
        known = [one for one in parameters if id(one) in self._writes]
        if written := [one for one in known if _torch.count_writes(one) != self._writes[id(one)]]:
            self._writes.clear()  # one error is enough
            raise RuntimeError(
                f"On rank {self._team.rank}, an extension or a scripted function has changed a weight of shape "
                f"{tuple(written[0].shape)} before its new value had arrived. With shard_optimizer=True, take the "
                "weight from its module each time, or pass weight.detach()."
            )

    def _wait_for_gpu(self, device: torch.device) -> None:
        """Once a wire is cut, code on any stream may read the weight, so it is not enough to order this one."""
        if device.type == "cuda" and self._wires is not None:
            torch.cuda.current_stream(device).synchronize()
            if self._team.abort is not None and self._team.monitor is not None:  # what has arrived may be garbage
                self._team.monitor.check()

    def _forget(self) -> None:
        if self._wires is not None:
            self._wires.remove()
        self._wires, self._pending, self._in_rehearsal = None, {}, {}
        self._ahead.clear()


def _settle_all(*_: object) -> None:
    for arrivals in list(_DELAYING):
        arrivals.settle()


if hasattr(os, "register_at_fork"):  # a child, such as a loader's worker, could never receive them
    os.register_at_fork(before=_settle_all)
