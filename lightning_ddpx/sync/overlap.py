"""Decides whether buckets may leave during backward, where they share one queue with the user's own collectives.

NCCL pairs collectives by their order alone, and a rank that has launched one may block until its peers have too. So a
bucket may leave early only if it leaves at the same point of every rank's backward. That is so in a regular step whose
graphs are alike, which the ranks find out in a vote. They start it with backward, and finish it at the first bucket.
"""

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_ddpx._torch import creation_number, will_run
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.control import Started
from lightning_ddpx.comm.graph import walk_back
from lightning_ddpx.comm.team import Team

_VOTE: Call[int | None] = Call("the start of backward", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_HIDDEN: Call[list[int]] = Call("the backward of a reentrant checkpoint", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_CHECKPOINT = "CheckpointFunctionBackward"  # torch's, DeepSpeed's and Megatron's all have this name


class OverlapVote:
    """Graphs are alike if backward meets their parameters and custom functions, which may communicate, in one order.

    Args:
        accumulators: The node of each parameter, by its index.
        after_checkpoint: Called when a node has run that hides a graph of its own from the vote.
    """

    def __init__(self, team: Team, accumulators: Mapping[int, Any], after_checkpoint: Callable[[], None]) -> None:
        self._team, self._after_checkpoint = team, after_checkpoint
        self._indices = {node: index for index, node in accumulators.items()}
        self._digest: int | None = None  # of the forwards since the last sync
        self._functions: weakref.WeakSet[Any] = weakref.WeakSet()  # weak, since a backward may never come
        self._vote: Started[int | None] | None = None
        self._are_alike: bool | None = None
        self._hooks = contextlib.ExitStack()

    def note_forward(self, outputs: Iterable[Tensor]) -> None:
        """Backward runs the newest node first, and a gradient is complete once its parameter's oldest user has run."""
        first_uses: dict[int, int] = {}
        events = []
        for node, edges in walk_back(outputs):
            for earlier, _ in edges:
                if (index := self._indices.get(earlier)) is not None:
                    number = creation_number(node)
                    first_uses[index] = min(number, first_uses.get(index, number))
            if isinstance(node, BackwardCFunction):
                self._functions.add(node)
                events.append((creation_number(node), _label(node)))
        events += [(number, index) for index, number in first_uses.items()]
        self._digest = hash((self._digest or 0, *(label for _, label in sorted(events))))

    def start(self) -> None:
        """From inside backward, before any other call. A backward that is tried again keeps its first vote."""
        step = self._team.step
        if self._vote is None and not (step.fillers or step.idle):
            self._vote = self._team.control.start(_VOTE, self._describe_backward())

    def allows_overlap(self) -> bool:
        if self._vote is not None and self._are_alike is None:
            digests = set(self._team.control.finish(self._vote).values())
            self._are_alike = len(digests) == 1 and None not in digests
        return bool(self._are_alike)

    def share_hidden(self, indices: Iterable[int]) -> list[int]:
        """The gradients that have arrived inside a checkpoint on any rank."""
        return sorted(set().union(*self._team.exchange(_HIDDEN, sorted(indices)).values()))

    def reset(self) -> None:
        self._digest = self._vote = self._are_alike = None
        self._functions.clear()
        self._hooks.close()

    def _describe_backward(self) -> int | None:
        """None if the graph is unknown. A rank's loss need not use all outputs, so the engine says what it will run."""
        if self._digest is None:
            return None
        try:
            parameters = list(map(will_run, self._indices))
        except RuntimeError:  # under `torch.autograd.grad`, which fills no bucket
            return None
        functions = sorted(filter(will_run, self._functions), key=creation_number)
        for node in functions:
            if type(node).__name__ == _CHECKPOINT:
                self._hooks.callback(node.register_hook(lambda *_: self._after_checkpoint()).remove)
        return hash((self._digest, *parameters, *map(_label, functions)))


def _label(function: Any) -> int:
    """Unlike any parameter's index, and unlike the hash of a string it is the same in every process."""
    return -2 - zlib.crc32(type(function).__name__.encode())
