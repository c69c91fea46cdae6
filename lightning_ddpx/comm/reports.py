"""Turns what the ranks say about themselves into messages for people. No communication happens here."""

import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_TORCH = f"{os.sep}torch{os.sep}"
_BLOCKING = ("all_", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "scatter")


class RankError(RuntimeError):
    """Another rank failed, left or fell out of step, so this one cannot go on."""


@dataclass(frozen=True)
class Status:
    """A rank's answer to a roll call."""

    rounds: int  # control rounds entered
    waiting: bool  # inside one of our calls, for other ranks
    torch_call: str | None  # the torch.distributed collective that it is inside
    torch_calls: int  # how many of those it has entered
    stack: str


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
    busy = [other for other, status in answers.items() if other != rank and not status.waiting]
    if busy:
        lines.append(f"It waits for {name_ranks(busy)}.")
    lines += [f"Python stack of rank {other}:\n{answers[other].stack.rstrip()}" for other in busy[:4]]
    return "\n".join(lines)


def find_lone_collective(rank: int, answers: Mapping[int, Status]) -> int | None:
    """A rank that is blocked in a torch.distributed collective which `rank`, waiting for it, has not entered."""
    if mine := answers.get(rank):
        for other, status in answers.items():
            if status.torch_call and status.rounds < mine.rounds and status.torch_calls > mine.torch_calls:
                return other
    return None


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def torch_collective(frame: FrameType | None) -> str | None:
    """The blocking torch.distributed function that `frame` is inside."""
    found = None
    while frame is not None and f"{_TORCH}distributed{os.sep}" in frame.f_code.co_filename:
        if frame.f_code.co_name.startswith(_BLOCKING):
            found = f"torch.distributed.{frame.f_code.co_name}"
        frame = frame.f_back
    return found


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
