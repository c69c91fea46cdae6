"""Keeps code that was written for ddp right. It has never seen a step in which the ranks' batches differ.

The regular steps show whether it counts on that. If so, the feeds even the other steps out. Where they cannot, a call
that would abort, hang or mix in wrong rows ends in an error on every rank.
"""

import contextlib
import enum
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_ddpx.comm import foreign
from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Answers, Call, Filler, StandIn
from lightning_ddpx.comm.foreign import ForeignCall
from lightning_ddpx.comm.groups import ALONE, find_team, world_team
from lightning_ddpx.comm.reports import RankError, call_site, name_ranks
from lightning_ddpx.comm.team import Team

TRAINING, EVALUATION, PREDICTION = "training", "evaluation", "prediction"

_PAD = 'Set DDPXStrategy(uneven="pad"), which repeats samples until the ranks are even, as ddp does.'
_CANNOT_PAD = (
    'DDPXStrategy(uneven="pad") evens out the loaders that it shares out, and in training has a rank without a batch '
    "repeat another's. Otherwise give all ranks equal batches, or use all_gather_with_grad and all_reduce_with_grad."
)
_WITHOUT_ROWS = ("barrier", "broadcast")  # a filler adds nothing of its batch to these
_BETWEEN_TWO = ("send", "recv")
_CALLS_CHECKED_AFTER_RUN = 32  # a script that gathers its outputs does so soon, and later calls should cost nothing
_AFTER_RUN = contextlib.ExitStack()  # until the next one
_LAST_RUN: list["Evenness"] = []  # if it had uneven steps


class Need(enum.IntEnum):
    """What a step counts on."""

    NOTHING = 0
    EQUAL_ROWS = 1  # it calls the strategy's collectives, for which an idle rank can stand in
    EVERY_RANK = 2  # it calls torch.distributed


@dataclass(frozen=True)
class Shape:
    """How the ranks' batches compare in one step. The same on every rank."""

    stage: str
    is_uneven: bool = False
    ddp_would_pad: bool = False
    is_strided: bool = False  # whether rank r has rows r, r + W, ...
    is_padded: bool = False


class Evenness:
    """For the length of a run."""

    def __init__(self, team: Team) -> None:
        self.mode = "auto"
        self._team = team
        self._needs: dict[str, Need] = {}  # by stage
        self._step: Shape | None = None
        self._last: Shape | None = None
        self._last_uneven: Shape | None = None
        self._is_in_users_step = False
        self._said: set[str] = set()

    # A run

    def watching(self, mode: str) -> contextlib.AbstractContextManager[None]:
        self.mode = mode
        _AFTER_RUN.close()
        return foreign.watching(self._before_foreign_call) if self._team.size > 1 else contextlib.nullcontext()

    def outlast_run(self) -> None:
        """What the ranks have collected from uneven steps, the script may gather after the run."""
        if self._last_uneven is None:
            return
        calls_left = _CALLS_CHECKED_AFTER_RUN

        def check(call: ForeignCall) -> None:
            nonlocal calls_left
            if calls_left and world_team() is self._team and call.group.group_name == self._team.name:
                calls_left -= call.name not in _BETWEEN_TWO
                self._before_foreign_call(call)

        _AFTER_RUN.enter_context(foreign.watching(check))
        _AFTER_RUN.callback(_LAST_RUN.clear)
        _LAST_RUN.append(self)

    @staticmethod
    def of_last_run() -> "Evenness":
        return _LAST_RUN[0] if _LAST_RUN else Evenness(ALONE)

    # A step

    def need(self, stage: str) -> Need:
        """What this rank has seen."""
        if self.mode != "auto":
            return Need.NOTHING
        return self._needs.get(stage, Need.NOTHING)

    @property
    def needs(self) -> dict[str, int]:
        return {stage: int(need) for stage, need in self._needs.items()}

    def recall(self, needs: Mapping[str, int]) -> None:
        """What an earlier run has seen: the fit that this one resumes, or evaluates."""
        self._needs |= {stage: Need(need) for stage, need in needs.items()}

    def begin_step(self, shape: Shape) -> None:
        self._step = self._last = shape
        if shape.is_uneven:
            self._last_uneven = shape

    def end_step(self) -> None:
        self._step = None

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Around a pass, which a hook may start in the middle of a step."""
        before, self._step = self._step, None
        try:
            with self.users_step(False):
                yield
        finally:
            self._step = before

    @contextlib.contextmanager
    def users_step(self, is_inside: bool = True) -> Iterator[None]:
        """Only in here do the strategy's collectives count: callbacks and logs do not use them to find their rows."""
        before, self._is_in_users_step = self._is_in_users_step, is_inside
        try:
            yield
        finally:
            self._is_in_users_step = before

    def say_once(self, message: str) -> None:
        if message not in self._said and self._team.rank == 0:
            warnings.warn(message, stacklevel=2)
        self._said.add(message)

    # The strategy's collectives

    @property
    def is_padded(self) -> bool:
        return self._step is not None and self._step.is_padded

    @property
    def may_count_on_rank(self) -> bool:
        """Whether the user's step is running on rows that ddp would have padded."""
        return self.mode == "auto" and self._is_in_users_step and self._step is not None and self._step.ddp_would_pad

    @property
    def has_dealt_by_stride(self) -> bool:
        """Whether rows that differ in number between the ranks were dealt to them in turn."""
        shape = self._step if self._step is not None and self._step.is_uneven else self._last_uneven
        return shape is not None and shape.is_strided

    def note_collective(self, name: str, is_ragged: bool = False) -> None:
        """Called on every rank that makes it."""
        step = self._step
        if step is None or not self._is_in_users_step:
            return
        self._note(step, Need.EQUAL_ROWS)
        if step.stage == TRAINING and self.may_count_on_rank and (is_ragged or self._team.step.fillers):
            raise RankError(
                f"{name} is called in an uneven step, and no earlier step has shown that it needs padding. Labels "
                f"from a rank's number, or a loss that is scaled by world_size, would be wrong. {_PAD} If the step "
                'does not count on even ranks, set uneven="exact".'
            )

    def explain(self, error: BaseException) -> None:
        """User code can count on even ranks in many ways, such as by having more than one row."""
        is_ours = isinstance(error, RankError) and "torch.distributed" not in str(error)
        if self._last is None or not self._last.ddp_would_pad or is_ours or not isinstance(error, Exception):
            return
        if "uneven=" not in str(error):
            advice = f"The ranks' last batches differed in size or number. If the code works under ddp: {_PAD}"
            if len(error.args) == 1 and str(error) == error.args[0]:
                error.args = (f"{error}\n{advice}",)
            else:
                warnings.warn(advice, stacklevel=2)

    # torch.distributed's collectives

    def _before_foreign_call(self, call: ForeignCall) -> None:
        self._team.settle()
        if self._team.run is not None and call.name not in _BETWEEN_TWO:
            self._team.run.tell_news()
        step = self._step
        if step is not None and (call.name != "barrier" or step.stage != TRAINING):
            self._note(step, Need.EVERY_RANK)
        shape = self._last_uneven if step is None else step
        if shape is None or not shape.is_uneven:
            return
        advice = _PAD if shape.ddp_would_pad else _CANNOT_PAD
        if call.name not in _BETWEEN_TWO:
            team = find_team(call.group)
            sizes = [(tuple(tensor.shape), tensor.numel()) for tensor in call.tensors]
            _check(team, team.exchange(_FOREIGN, (sizes, advice, call_site()), call.name))
        elif step is not None and step.ddp_would_pad and self.mode == "auto":  # only two ranks know of this call
            self._team.fail(f"rank {self._team.rank} called torch.distributed.{call.name} in an uneven step. {advice}")

    def _note(self, step: Shape, need: Need) -> None:
        self._needs[step.stage] = max(self._needs.get(step.stage, Need.NOTHING), need)


def _check(team: Team, answers: Answers[tuple[list[Any], str, str]]) -> None:
    _, advice, place = answers.first
    call, fillers = f"torch.distributed.{answers.detail}, from {place},", team.step.fillers
    absent = [rank for rank in range(team.size) if rank not in answers.facts]
    if answers.detail not in _WITHOUT_ROWS and not team.step.has_only_fillers:
        absent += fillers
    if absent:
        ranks = name_ranks(team.members[rank] for rank in absent)
        raise RankError(f"{call} needs every rank, but there is no batch for {ranks} in this step. {advice}")

    shapes = {team.members[rank]: sizes for rank, (sizes, _, _) in answers.facts.items()}
    if difference := first_difference(shapes, key=lambda sizes: [numel for _, numel in sizes]):
        one, other = (sizes[0][0] if sizes else () for sizes in (difference.first, difference.other))
        raise RankError(
            f"{call} has shape {one} on rank {difference.first_rank} but {other} on rank {difference.rank}, since the "
            f"ranks had different numbers of samples. {advice}"
        )


# A filler makes the call like any rank, and is then named for it.
_FOREIGN: Call[tuple[list[Any], str, str]] = Call(
    "a call of torch.distributed", filler=Filler.COUNTS, idle=StandIn(_check)
)
