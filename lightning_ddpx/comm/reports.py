"""Turns what the ranks say about themselves into messages for people. No communication happens here."""

import contextlib
import gc
import math
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from pathlib import Path
from types import CodeType, FrameType

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_TORCH = f"{os.sep}torch{os.sep}"
_AUTOGRAD = f"{_TORCH}autograd{os.sep}"
_DISTRIBUTED = f"{_TORCH}distributed{os.sep}"
_SERIALIZATION = f"{_TORCH}serialization.py"
_KERNEL = str(Path(__file__).with_name("foreign.py"))
_WALKING = threading.Lock()  # so that one thread does not switch the collector on under another
_BLOCKING = ("all_", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "scatter")

Stack = list[tuple[CodeType, int]]  # each call's code and line, from the innermost


class RankError(RuntimeError):
    """Another rank failed, left or fell out of step, so this one cannot go on."""


@dataclass(frozen=True)
class SubgroupProgress:
    members: tuple[int, ...]
    rounds: int
    call: str | None  # the one that the rank waits in


@dataclass(frozen=True)
class Progress:
    """How many calls of each sort a rank has entered."""

    rounds: int  # of this team's control plane, with the calls that needed none
    torch_calls: int  # of torch.distributed, on this team's group
    subgroups: dict[str, SubgroupProgress]


@dataclass(frozen=True)
class Status:
    """A rank's answer to a roll call."""

    progress: Progress
    is_waiting: bool  # inside one of our calls, for other ranks
    is_retired: bool  # it has wound up after a fault
    torch_call: str | None  # the torch.distributed collective that it is inside
    stack: str
    launched: dict[str, int] | None = None  # the collectives on each NCCL group, once it has stopped after a fault
    seconds_since_saving: float = math.inf


def name_ranks(ranks: Iterable[int]) -> str:
    names = [f"rank {rank}" for rank in ranks]
    if len(names) > 8:
        names = [*names[:7], f"{len(names) - 7} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def describe_mismatch(calls: Sequence[str], places: Sequence[str]) -> str:
    groups: dict[tuple[str, str], list[int]] = {}
    for rank, key in enumerate(zip(calls, places, strict=True)):
        groups.setdefault(key, []).append(rank)
    lines = [f"  {name_ranks(ranks)}: {call}, from {place}" for (call, place), ranks in groups.items()]
    advice = "Every rank must make the same collective calls, in the same order."
    return "\n".join(["The ranks have entered different calls.", *lines, advice])


def describe_stall(rank: int, call: str, seconds: float, size: int, answers: Mapping[int, Status]) -> str:
    lines = [f"Rank {rank} has waited {seconds:.0f} s in {call}."]
    if silent := [other for other in range(size) if other not in answers and other != rank]:
        lines.append(f"No answer from {name_ranks(silent)}: stopped, cut off, or in native code that holds the GIL.")
    busy = [other for other, status in answers.items() if other != rank and not status.is_waiting]
    if busy:
        lines.append(f"It waits for {name_ranks(busy)}.")
    lines += [f"Python stack of rank {other}:\n{answers[other].stack.rstrip()}" for other in busy[:4]]
    return "\n".join(lines)


def find_lone_call(answers: Mapping[int, Status]) -> tuple[int, str, int] | None:
    """A rank, the call in which it waits (one of torch's, or on a subgroup), and a rank it needs that waits for it."""
    furthest = max((status.progress.rounds for status in answers.values()), default=0)
    behind = {rank: status for rank, status in answers.items() if status.progress.rounds < furthest}
    waiting = {rank: status.progress for rank, status in answers.items() if status.is_waiting}
    for (other, status), (rank, mine) in product(behind.items(), waiting.items()):
        theirs = status.progress
        if theirs.rounds >= mine.rounds:
            continue
        if status.torch_call and theirs.torch_calls > mine.torch_calls:
            return other, status.torch_call, rank
        for name, subgroup in theirs.subgroups.items():
            entered = mine.subgroups[name].rounds if name in mine.subgroups else 0
            if subgroup.call and subgroup.rounds > entered and rank in subgroup.members:
                return other, f"{subgroup.call} on the subgroup of {name_ranks(subgroup.members)}", rank
    return None


def working_frames() -> list[Stack]:
    """For another thread to call: the main thread's frames, and during its backward those of autograd's threads.

    On a GPU, backward runs in those. torch starts them, so unlike ours, tqdm's or a loader's they do not begin in
    `threading`. They have a frame only while they run Python.
    """
    stacks = _other_threads_stacks()
    main = stacks.pop(threading.main_thread().ident or 0, None)
    if main is None:
        return []
    if not any(_AUTOGRAD in code.co_filename for code, _ in main):
        return [main]
    return [main, *(stack for stack in stacks.values() if stack[-1][0].co_filename != threading.__file__)]


def is_saving() -> bool:
    """Whether another thread of this process is inside `torch.save`, or any function named `save_checkpoint`."""
    codes = (code for stack in _other_threads_stacks().values() for code, _ in stack)
    return any(
        code.co_name == "save_checkpoint" or (code.co_name == "save" and code.co_filename.endswith(_SERIALIZATION))
        for code in codes
    )


def format_stacks(stacks: Sequence[Stack], limit: int) -> str:
    places = [[(code.co_filename, line, code.co_name, None) for code, line in stack[:limit]] for stack in stacks]
    return "In an autograd thread:\n".join("".join(traceback.format_list(one[::-1])) for one in places)  # type: ignore[arg-type]


def torch_collective(stacks: Iterable[Stack]) -> str | None:
    """The blocking torch.distributed function that one of `stacks` is inside."""
    return next(filter(None, map(_collective_at, stacks)), None)


def _other_threads_stacks() -> dict[int, Stack]:
    """A collection during the walk can let the frames' thread run on, and Python 3.11 then reads freed memory."""
    with _WALKING, contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # it would hold itself, and so every thread's tensors, until a collection
        return {
            thread: [(caller.f_code, line or 0) for caller, line in traceback.walk_stack(frame)]
            for thread, frame in frames.items()
        }


def _collective_at(stack: Stack) -> str | None:
    codes = [code for code, _ in stack]
    # The wait may lie further in: in our kernel, or in a backend that is written in Python.
    inner = list(takewhile(lambda code: _DISTRIBUTED not in code.co_filename, codes))
    if any(code.co_filename.startswith(_PACKAGE) and code.co_filename != _KERNEL for code in inner):
        return None  # a wait of our own, such as the round that comes before the user's call
    torchs = takewhile(lambda code: _DISTRIBUTED in code.co_filename, codes[len(inner) :])
    names = [code.co_name for code in torchs if code.co_name.startswith(_BLOCKING)]
    return f"torch.distributed.{names[-1]}" if names else None


def call_site() -> str:
    """The nearest few callers outside this package and torch, innermost first."""
    places: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(places) < 3:
        code = frame.f_code
        plumbing = (_PACKAGE, _TORCH, "lightning_utilities", "contextlib", f"trainer{os.sep}call.py")
        if not any(part in code.co_filename for part in plumbing):
            owner = frame.f_locals.get("self")
            name = code.co_name if owner is None else f"{type(owner).__name__}.{code.co_name}"
            places.append(f"{name} ({Path(code.co_filename).name} line {frame.f_lineno})")
        frame = frame.f_back
    return " < ".join(places) or "the autograd engine"
