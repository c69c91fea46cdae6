"""The ranks of one process group, and the control plane on which they agree what to do next.

Every collective starts with a small message from each rank that says which call it is in. Calls that differ become an
error that names them, where the data plane would hang or mix up tensors. Only CPU messages are waited for, so a GPU is
never made to wait for the host.
"""

import atexit
import contextlib
import logging
import pickle
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddpx.comm.c10d import GlooLink, TorchTransport
from lightning_ddpx.comm.meter import Meter, MeteredTransport
from lightning_ddpx.comm.monitor import REPORT_SECONDS, Monitor
from lightning_ddpx.comm.reports import RankError, call_site, describe_mismatch, name_ranks
from lightning_ddpx.comm.shm import SharedMemoryError, ShmTransport
from lightning_ddpx.comm.transport import Transport

log = logging.getLogger("lightning_ddpx")

_LEADING, _STANDING_BY, _ASIDE = range(3)
_TOO_LONG = b"."  # no pickle is this short


class Overlap(Protocol):
    """The gradient synchronizer, whose buckets leave unannounced."""

    launched: int
    backward_started: Callable[[], None]

    def launch_up_to(self, count: int) -> None: ...


class Team:
    """Made by `groups.connect`, on all ranks together."""

    # For each kind of call that a rank can take part in without making it: a function of the team and the ranks' facts.
    stand_ins: ClassVar[dict[str, Callable[["Team", list[Any]], object]]] = {}
    # Those of them that some ranks may make alone. The others serve them from whichever call they wait in.
    requests: ClassVar[set[str]] = set()
    gradient_requests: ClassVar[set[str]] = set()

    def __init__(self, group: dist.ProcessGroup, gloo_only: bool, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.overlap: Overlap | None = None
        self.on_aside: Callable[[list[Any]], None] | None = None
        # A rank that has no more to do in this step follows the others through their calls, and adds nothing.
        self.standing_by = False
        # A rank that repeats an old batch only to keep in step makes every call, and adds nothing.
        self.is_filler = False
        # If a dict, it collects for each differentiable collective a zero whose backward passes through it.
        self.tape: dict[int, Tensor] | None = None
        self.givers = self.size  # how many ranks give a loss in this step, which gradients are averaged over
        self.joint_calls = 0  # calls so far that were not requests
        self.why_no_shm: str | None = None
        self.meter = Meter()

        store = dist.distributed_c10d._get_process_group_store(group)
        store = dist.PrefixStore(f"ddpx/{store.add(f'ddpx/teams/{self.rank}', 1)}", store)
        self._arrive(store, gloo_only, timeout)
        self.monitor = Monitor(store, self.rank, self.size, timeout, _call_counter(group))
        # Two groups, since buckets are in flight while control messages pass.
        self._control, self._gloo = (
            TorchTransport.private_gloo(dist.PrefixStore(name, store), self.rank, self.size, timeout, self.monitor)
            for name in ("control", "data")
        )
        self._link = GlooLink(self._control)
        self._shm: ShmTransport | None = None
        self._nccl: TorchTransport | None = None
        if not gloo_only:
            if "nccl" in dist.get_backend_config(group):
                self._nccl = TorchTransport("nccl", group, self.monitor)
            try:
                self._shm = ShmTransport.attach(self.rank, self.size, self._link.share, self.monitor)
            except SharedMemoryError as error:
                self.why_no_shm = str(error)
        transports: list[Transport] = [one for one in (self._shm, self._nccl, self._gloo) if one is not None]
        self._metered = {one.name: MeteredTransport(one, self.meter, self.rank, self.size) for one in transports}
        atexit.register(self.close)

    def transport(self, device: torch.device, gloo_only: bool = False) -> Transport:
        best = "gloo" if gloo_only else "shm" if device.type == "cpu" else "nccl"
        return self._metered.get(best) or self._metered["gloo"]

    def share_memory(self, nbytes: int) -> list[Tensor]:
        assert self._shm is not None
        return self._shm.share_memory(nbytes)

    def exchange(self, call: str, facts: Any = None, detail: object = None) -> list[Any]:
        """Enter `call` with the other ranks, and return each rank's facts: None for a rank that only stands by.

        Two calls of one kind are different calls if their `detail` differs.
        """
        self.joint_calls += call not in self.requests
        while True:
            messages = self._round(call, detail, _STANDING_BY if self.standing_by else _LEADING, facts)
            if any(role == _ASIDE for _, role, _, _ in messages):
                continue
            # NCCL needs the same order of calls on every rank, so a rank that is behind sends its buckets first.
            if self.overlap is not None and (launched := max(message[2] for message in messages)):
                self.overlap.launch_up_to(launched)
            if all(name == (call, detail) for name, _, _, _ in messages):
                return [message[3] for message in messages]
            name = self._first_of(messages)
            given = [message[3] if message[0] == name else None for message in messages]
            if name == (call, detail):
                return given
            with torch.no_grad():
                self.stand_ins[name[0]](self, given)

    def aside(self, call: str, news: Any) -> None:
        """Hand `news` to every rank's `on_aside`, whichever call it is in. That call then goes on as before."""
        self._round(call, None, _ASIDE, news)

    @contextlib.contextmanager
    def stand_by(self, condition: bool = True) -> Iterator[None]:
        before, self.standing_by = self.standing_by, self.standing_by or condition
        try:
            yield
        finally:
            self.standing_by = before

    @contextlib.contextmanager
    def counting_everyone(self) -> Iterator[None]:
        """For calls that are not about the current batch, in which a filler counts like any rank."""
        before, self.is_filler = self.is_filler, False
        try:
            yield
        finally:
            self.is_filler = before

    def close(self) -> None:
        atexit.unregister(self.close)
        self.overlap = self.on_aside = None
        self.monitor.close()
        self.monitor.fault = self.monitor.fault or "its connections to the other ranks have been closed."
        for transport in (self._shm, self._nccl, self._gloo, self._control):
            if transport is not None:
                transport.close()

    def _first_of(self, messages: list[tuple]) -> tuple[str, object]:
        """Of different calls, the one that all ranks now take part in."""
        names = [message[0] for message in messages]
        # A gradient comes last, and only where a sync lies ahead: it must reach its owner between zero_grad and step.
        for kinds in (self.requests, self.gradient_requests if self.overlap is not None else ()):
            if request := next((name for name in names if name[0] in kinds), None):
                return request
        leading = {name for name, role, _, _ in messages if role == _LEADING}
        if len(leading) != 1 or (name := leading.pop())[0] not in self.stand_ins:
            raise self._mismatch(names)
        return name

    def _round(self, call: str, detail: object, role: int, facts: Any) -> list[tuple]:
        self.monitor.call = call
        self.monitor.check()
        self.monitor.rounds += 1
        launched = 0 if self.overlap is None else self.overlap.launched
        start = time.perf_counter()
        messages = self._share(((call, detail), role, launched, facts))
        self.meter.waiting_seconds += time.perf_counter() - start
        if self.on_aside is not None and any(message[1] == _ASIDE for message in messages):
            self.on_aside([message[3] if message[1] == _ASIDE else None for message in messages])
        return messages

    def _share(self, value: Any) -> list[Any]:
        mine = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if self._shm is None:
            messages = self._link.share(mine)
        else:
            messages = self._shm.mesh.share(mine if len(mine) <= self._shm.mesh.message_bytes else _TOO_LONG)
            if _TOO_LONG in messages:
                messages = self._link.share(mine)
        return [value if rank == self.rank else pickle.loads(message) for rank, message in enumerate(messages)]

    def _mismatch(self, names: list[tuple[str, object]]) -> RankError:
        calls = [call if detail is None else f"{call} ({detail})" for call, detail in names]
        return RankError(describe_mismatch(calls, self._share(call_site())))

    def _arrive(self, store: dist.Store, gloo_only: bool, timeout: float) -> None:
        """Wait for all ranks here, because gloo's own rendezvous would not say who is missing."""
        store.set(f"arrived/{self.rank}", str(gloo_only))
        keys = [f"arrived/{rank}" for rank in range(self.size)]
        start, report_at = time.monotonic(), min(REPORT_SECONDS, timeout)
        while not store.check(keys):
            seconds = time.monotonic() - start
            time.sleep(min(0.002 + seconds / 10, 0.25))
            if seconds >= report_at:
                missing = name_ranks(rank for rank, key in enumerate(keys) if not store.check([key]))
                report = f"Rank {self.rank} has waited {seconds:.0f} s for {missing} to join it in {call_site()}."
                if seconds >= timeout:
                    raise RankError(report)
                log.warning(report)
                report_at = timeout
        gloo = [rank for rank, choice in enumerate(store.multi_get(keys)) if choice == b"True"]
        if 0 < len(gloo) < self.size:
            raise ValueError(f"Only {name_ranks(gloo)} asked for backend='gloo'. All ranks must use one backend.")


def _call_counter(group: dist.ProcessGroup) -> Callable[[], int]:
    """Counts the collectives that were entered on `group`, without keeping it alive."""
    reference = weakref.ref(group)

    def count() -> int:
        try:
            return reference()._get_sequence_number_for_group()  # type: ignore[union-attr]
        except (AttributeError, RuntimeError):
            return 0

    return count
