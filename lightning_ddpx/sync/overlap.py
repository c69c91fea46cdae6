"""Decides whether buckets may leave during backward, where they share one queue with the user's own collectives.

NCCL pairs collectives by their order alone, and a rank that has launched one may block until its peers have too. So a
bucket may leave early only if it leaves at the same point of every rank's backward. That is so in a regular step whose
graphs are alike, which the ranks find out in a vote. They start it with backward, and finish it at the first bucket.
In a run it rides on the vote on losses.
"""

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_ddpx._torch import creation_number, will_run
from lightning_ddpx.comm.calls import Answers, Call, Filler, Idle
from lightning_ddpx.comm.graph import walk_back
from lightning_ddpx.comm.team import Team


class _Graph(NamedTuple):
    """Digests of what a rank's backward will run."""

    order: int  # of the parameters and custom functions
    operations: int  # of all nodes
    may_communicate: bool  # whether an earlier backward has, or there has been none


_VOTE: Call[None] = Call("the start of backward", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_HIDDEN: Call[list[int]] = Call("the backward of a reentrant checkpoint", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_CHECKPOINT = "CheckpointFunctionBackward"  # torch's, DeepSpeed's and Megatron's all have this name


class OverlapVote:
    """Graphs are alike if backward meets their parameters and custom functions in one order.

    If it has collectives, the other operations must be the same too: any of them may be the first to need what a
    checkpoint computes again, with the collectives in that.

    Args:
        accumulators: The node of each parameter, by its index.
        after_checkpoint: Called when a node has run that hides a graph of its own from the vote.
    """

    def __init__(self, team: Team, accumulators: Mapping[int, Any], after_checkpoint: Callable[[], None]) -> None:
        self._team, self._after_checkpoint = team, after_checkpoint
        self._indices = {node: index for index, node in accumulators.items()}
        self._has_collectives: bool | None = None  # in any backward so far
        self._launched_before = 0  # at the start of this one
        self._digests: tuple[int, int] | None = None  # of the forwards since the last sync
        self._functions: weakref.WeakSet[Any] = weakref.WeakSet()  # weak, since a backward may never come
        self._has_voted = False
        self._has_reached_outputs = False
        self._are_alike = False
        self._hooks = contextlib.ExitStack()

    def note_forward(self, outputs: Sequence[Tensor]) -> None:
        """Backward runs the newest node first, and a gradient is complete once its parameter's oldest user has run."""
        first_uses: dict[int, int] = {}
        events, kinds = [], []
        for node, edges in walk_back(outputs):
            kinds.append(type(node).__name__)
            for earlier, _ in edges:
                if (index := self._indices.get(earlier)) is not None:
                    number = creation_number(node)
                    first_uses[index] = min(number, first_uses.get(index, number))
            if isinstance(node, BackwardCFunction):
                self._functions.add(node)
                events.append((creation_number(node), _label(type(node).__name__)))
        events += [(number, index) for index, number in first_uses.items()]
        order, operations = self._digests or (0, 0)
        self._digests = hash((order, *(label for _, label in sorted(events)))), hash((operations, *map(_label, kinds)))
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(self._reach_outputs)

    def start(self) -> None:
        """From inside backward, before any other call. A backward that is tried again keeps its first vote."""
        if self._has_voted:
            return
        control, graph = self._team.control, tuple(self._describe_backward() or ())
        self._has_voted = control.ride(graph, self._count_riders)
        step = self._team.step
        if not (self._has_voted or step.fillers or step.idle):
            control.start_alone(_VOTE, graph, self._count_votes)
            self._has_voted, self._launched_before = True, self._team.progress().torch_calls

    def allows_overlap(self) -> bool:
        """In front of the outputs the graph is unknown, and another rank may not even have started its vote."""
        if not (self._has_voted and self._has_reached_outputs):
            return False
        self._team.control.finish_deferred()
        return self._are_alike

    def end_backward(self, buckets_sent: int) -> None:
        if self._has_voted and not self._has_collectives:
            self._has_collectives = self._team.progress().torch_calls - self._launched_before > buckets_sent

    def share_hidden(self, indices: Iterable[int]) -> list[int]:
        """The gradients that have arrived inside a checkpoint on any rank."""
        return sorted(set().union(*self._team.exchange(_HIDDEN, sorted(indices)).values()))

    def reset(self) -> None:
        self._digests = None
        self._has_voted = self._has_reached_outputs = self._are_alike = False
        self._functions.clear()
        self._hooks.close()

    def _count_votes(self, answers: Answers[Any]) -> None:
        self._are_alike = _are_alike(answers.riders)

    def _count_riders(self, answers: Answers[Any]) -> None:
        self._count_votes(answers)
        self._launched_before = self._team.progress().torch_calls  # any call of backward's has waited for this

    def _reach_outputs(self, _: Tensor) -> None:
        self._has_reached_outputs = self._digests is not None

    def _describe_backward(self) -> _Graph | None:
        """None if the graph is unknown. A rank's loss need not use all outputs, so the engine says what it will run."""
        if self._digests is None:
            return None
        try:
            parameters = list(map(will_run, self._indices))
        except RuntimeError:  # under `torch.autograd.grad`, which fills no bucket
            return None
        functions = sorted(filter(will_run, self._functions), key=creation_number)
        for node in functions:
            if type(node).__name__ == _CHECKPOINT:
                self._hooks.callback(node.register_hook(lambda *_: self._after_checkpoint()).remove)
        order, operations = self._digests
        order = hash((order, *parameters, *(_label(type(node).__name__) for node in functions)))
        return _Graph(order, operations, self._has_collectives is not False)


def _are_alike(votes: Sequence[tuple | None]) -> bool:
    graphs = [_Graph(*vote) for vote in votes if vote]
    if len(graphs) < len(votes) or len({graph.order for graph in graphs}) > 1:
        return False
    return len({graph.operations for graph in graphs}) == 1 or not any(graph.may_communicate for graph in graphs)


@functools.lru_cache(maxsize=4096)
def _label(kind: str) -> int:
    """Unlike any parameter's index, and unlike the hash of a string it is the same in every process."""
    return -2 - zlib.crc32(kind.encode())
