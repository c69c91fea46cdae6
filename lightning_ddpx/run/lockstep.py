"""Owns the state of a step: this rank's role in it, and whose loss counts. A step reads top to bottom here."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_ddpx.comm.agree import Problem, raise_first
from lightning_ddpx.comm.calls import Answers, Call, Filler, Idle
from lightning_ddpx.comm.collectives import TensorCall, all_reduce, combine, copy_from
from lightning_ddpx.comm.control import has_requesters
from lightning_ddpx.comm.step import StepState
from lightning_ddpx.comm.tape import Mark, Tape, marks_behind
from lightning_ddpx.comm.team import Solo, Team
from lightning_ddpx.run.counts import Loss, RunningMean, Told, refuse_in_manual_step, tell
from lightning_ddpx.run.evenness import Evenness
from lightning_ddpx.run.feeds.evaluation import EvaluationFeed
from lightning_ddpx.run.feeds.training import TrainingFeed
from lightning_ddpx.run.feeds.turns import Turn
from lightning_ddpx.run.logs import SyncedLog
from lightning_ddpx.run.metrics import Metrics
from lightning_ddpx.run.signals import Signals
from lightning_ddpx.sync.batchnorm import keeping_statistics, synchronized_statistics
from lightning_ddpx.sync.replica import Replica

Closure = Callable[[], Any]


class _Outcome(NamedTuple):
    """What a rank says when the user's step has returned."""

    logs: Any
    has_loss: bool = False
    calls: int = 0  # how many it made in the step, which tells how far it got
    averaged_over: Told = None


_START: Call[int] = Call("starting a training step", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_TRAINED = Call("the end of training_step", filler=Filler.LEFT_OUT, idle=Idle.MUST_CALL, facts=_Outcome)
_EVALUATED = Call("the end of an evaluation step", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_Outcome)
_NEEDED: Call[set[Mark]] = Call("a step with no loss on some ranks", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_MEAN_LOSS = TensorCall("the mean of the losses", filler=Filler.LEFT_OUT, idle=combine)
_BACKWARD_OVER: Call[None] = Call("the end of backward", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class Lockstep:
    """The only writer of what `team.step` returns."""

    def __init__(
        self, team: Team, device: torch.device, log: SyncedLog, metrics: Metrics, signals: Signals, evenness: Evenness
    ) -> None:
        self.replica = Replica(nn.Module(), Solo())  # until there is a model to train
        self.gave_loss = True  # whether this rank's last training step returned one
        self._team, self._device = team, device
        self._log, self._metrics, self._signals, self._evenness = log, metrics, signals, evenness
        self._mean = RunningMean(team, device)
        self._weighed_loss: Tensor | None = None  # of the last step, if it came with a count
        self._regular = StepState.regular(team.size)
        self._step = self._regular
        self._voted = self._regular  # what the vote on this step's batches gave
        self._tape = Tape()
        self._recording = replace(self._regular, tape=self._tape)  # the usual state of a forward, made once
        self._until_step_ends = contextlib.ExitStack()
        self._until_next_batch = contextlib.ExitStack()  # in evaluation
        self._has_gradients = False  # whether any rank has given a loss since the last optimizer step

    def leading(self) -> contextlib.AbstractContextManager[None]:
        return self._team.following(lambda: self._step)

    def train(self, replica: Replica) -> None:
        self.replica = replica

    @staticmethod
    def padding(team: Team) -> contextlib.AbstractContextManager[None]:
        """In here this rank is a filler, unknown to the others. It works under any strategy, so it needs no run."""
        team.settle()
        step = replace(team.step, is_filler=True)
        return team.following(lambda: step)

    # A training step

    @contextlib.contextmanager
    def training_step(self) -> Iterator[None]:
        """From the fetch to the last hook."""
        try:
            with self._until_step_ends:
                yield
        except StopIteration:  # a hook may end the epoch before the step has run
            self.end_training_batch()
            raise
        finally:
            self._team.control.forget_deferred()
            self._voted = self._regular
            self._publish(self._regular)
            self._evenness.end_step()

    def vote_on_training_batch(self, feed: TrainingFeed, may_defer: bool = False, accumulates: bool = False) -> Turn:
        turn = feed.next_turn(self._follow if may_defer else None, accumulates)
        self._begin_training(turn)
        return turn

    def vote_again(self, turn: Turn) -> None:
        """For a step that fetches for itself, if the last one has left its batch."""
        self._signals.act(self._team.exchange(_START, self._signals.vote(between_batches=True)).values())
        self._begin_training(turn)

    @contextlib.contextmanager
    def optimization(self) -> Iterator[None]:
        """Around forward, backward and the optimizer's step."""
        with keeping_statistics(self.replica.module) if self._step.is_filler else contextlib.nullcontext():
            yield
        self._team.settle()
        if self._step.idle:  # under accumulation no sync would hold an idle rank until the others' backward is over
            self._team.exchange(_BACKWARD_OVER)
        self._publish(self._voted)
        self._log.end_passes()

    def end_training_batch(self) -> None:
        """After its last hook, and before its logs are read."""
        self._team.settle()
        self._log.end_training()

    def manual_step(self, step: Closure) -> Any:
        """Run a step that does its own backward."""
        with self.optimization():
            self._log.hold()
            output = step()
            outcomes = self._end_step(_TRAINED, False, 0, refuse_in_manual_step(output))
        raise_first(one.averaged_over for one in outcomes.values() if isinstance(one.averaged_over, Problem))
        self.replica.take_buffers_from(min(outcomes.facts))
        return output

    def automatic_step(self, step: Callable[[], Loss], parameters: Iterable[Tensor], is_first: bool) -> Tensor | None:
        """Run `step`, and return what this rank must backpropagate: None only if that holds for all ranks.

        Args:
            parameters: Those in which gradients accumulate.
            is_first: Whether their gradients are cleared before this backward.
        """
        if is_first:
            self._mean.restart()
        if self._team.size == 1:
            loss, count = step()
            return None if loss is None else self._weighed(loss, count, {0: tell(count, 0)}, parameters)

        calls_before = self._team.control.joint_calls
        recording = replace(self._voted, tape=self._tape) if self._voted.fillers else self._recording
        self._publish(recording)
        self._log.hold()
        loss, count = step()
        self._team.settle()
        self.gave_loss = loss is not None

        # A rank without a loss may have left early. It follows the others through the rest of their step.
        self._publish(self._voted if self.gave_loss else replace(self._voted, is_idle=True))
        calls = self._team.control.joint_calls - calls_before
        mine = _Outcome(self._log.release(), self.gave_loss, calls, tell(count, self._team.rank))

        def hear(outcomes: Answers[_Outcome]) -> None:
            nonlocal loss
            loss = self._loss_after_vote(outcomes, loss, count, parameters)

        self._team.control.defer(_TRAINED, mine, hear, is_carrier=True)
        # A plain loss is backpropagated as it is, whatever the vote says. A table's gradient cannot be weighed later.
        if loss is None or count is not None or self._voted.fillers or has_requesters():
            self._team.settle()
        return loss

    def closure_for(self, optimizer: Optimizer, closure: Closure, is_automatic: bool) -> Closure:
        if self._team.size == 1:
            return closure
        if is_automatic:
            closure = partial(self._drop_gradients_without_loss, closure, optimizer)
        if isinstance(optimizer, LBFGS):
            closure = partial(self._mean_loss, closure, is_automatic)
        return closure

    # An evaluation step

    @contextlib.contextmanager
    def evaluation(self) -> Iterator[None]:
        """Around a whole pass, which a hook may start in the middle of a training step."""
        self._team.settle()
        before = self._step
        self._publish(self._regular)
        try:
            with self._evenness.between_steps(), self._until_next_batch:
                yield
        finally:
            self._publish(before)

    def vote_on_evaluation_batch(self, feed: EvaluationFeed) -> Turn:
        """A rank that was idle in the last step follows the others until they too have come here."""
        try:
            turn = next(feed)
        finally:
            self._publish(self._regular)
            self._until_next_batch.close()
            self._evenness.end_step()
        if turn.idle:
            self._publish(replace(self._regular, idle=turn.idle, is_idle=self._team.rank in turn.idle))
        elif turn.fillers:
            self._publish(self._regular.with_fillers(turn.fillers, self._team.rank))
        if self._step.is_filler:
            self._until_next_batch.enter_context(self._metrics.undoing_updates())
        self._evenness.begin_step(turn.shape)
        self._log.next_step()
        return turn

    @contextlib.contextmanager
    def waiting_for_others(self) -> Iterator[None]:
        """For a rank whose evaluation steps fetch for themselves, and may be over before the others' are."""
        before = self._step
        self._publish(replace(before, is_idle=True))
        try:
            yield
        finally:
            self._publish(before)

    def start_evaluation_step(self) -> None:
        self._log.hold()

    def end_evaluation_step(self) -> None:
        if self._log.is_holding:
            self._end_step(_EVALUATED)
        self._log.end_passes()

    # The parts of a step

    def _publish(self, step: StepState) -> None:
        before, self._step = self._step, step
        if before.contributors != step.contributors or before.fillers != step.fillers:
            self._team.step_has_changed()

    def _follow(self, turn: Turn) -> None:
        """The vote on batches. It may end in the middle of the step."""
        if turn.fillers:
            self._voted = self._regular.with_fillers(turn.fillers, self._team.rank)
            self._publish(replace(self._voted, tape=self._step.tape))
        self._evenness.begin_step(turn.shape)
        self._log.next_step()

    def _begin_training(self, turn: Turn) -> None:
        self._follow(turn)
        self._log.begin_training()
        self.replica.claim_overlap()
        if self._step.is_filler:
            self._until_step_ends.enter_context(self._metrics.undoing_updates())
        else:
            self._metrics.stop_watching()

    def _end_step(self, call: Call[_Outcome], *outcome: Any) -> Answers[_Outcome]:
        self._team.settle()
        outcomes = self._team.exchange(call, _Outcome(self._log.release(), *outcome))
        self._log.receive(outcomes)
        return outcomes

    def _loss_after_vote(
        self, outcomes: Answers[_Outcome], loss: Tensor | None, count: Any, parameters: Iterable[Tensor]
    ) -> Tensor | None:
        self._log.receive(outcomes)
        contributors = self._voted.contributors
        idle: tuple[int, ...] = ()
        if not all(outcome.has_loss for outcome in outcomes.distinct.values()):
            contributors = tuple(rank for rank, outcome in outcomes.facts.items() if outcome.has_loss)
            idle = tuple(rank for rank, outcome in outcomes.with_fillers.items() if not outcome.has_loss)
        self._share_statistics(outcomes, contributors, idle)
        tape = self._tape.take()

        if not contributors:
            self._publish(replace(self._voted, contributors=()))
            # Gradients that earlier batches have left must still be averaged.
            return self._zero() if self._has_gradients and self.replica.is_syncing else None
        self._has_gradients = True
        counts: dict[int, Told] = {contributors[0]: None}
        if any(outcome.averaged_over is not None for outcome in outcomes.distinct.values()):
            counts = {rank: outcomes.facts[rank].averaged_over for rank in contributors}
        loss = self._weighed(loss, count, counts, parameters)
        if not idle:
            return loss
        self._publish(replace(self._step, contributors=contributors, idle=idle))
        return self._loss_beside_idle_ranks(loss, tape)

    def _share_statistics(
        self, outcomes: Answers[_Outcome], contributors: tuple[int, ...], idle: tuple[int, ...]
    ) -> None:
        """A rank that left early has missed updates to its buffers, so they come from one that got furthest."""
        source = contributors[0] if contributors else max(outcomes.facts, key=lambda rank: outcomes.facts[rank].calls)
        self.replica.take_buffers_from(source)
        if idle:
            copy_from(self._team, source, synchronized_statistics(self.replica.module))

    def _weighed(self, loss: Any, count: Any, told: dict[int, Told], parameters: Iterable[Tensor]) -> Any:
        """The sync takes the mean over the contributors, so a loss is weighed by its share times their number."""
        share, self._weighed_loss = self._mean.add(told, count, parameters), None
        if share is None or loss is None:
            return loss
        weighed = self._mean.weigh(loss, count if self._team.rank in told else 0, share * len(told))
        self._weighed_loss = weighed.detach()
        return weighed

    def _loss_beside_idle_ranks(self, loss: Tensor | None, tape: list[tuple[Mark, Tensor]]) -> Tensor:
        """The others' losses may depend on an idle rank's rows, and only that rank can take their gradient further."""
        mine = set() if loss is None else marks_behind(loss)
        needed = set().union(*self._team.exchange(_NEEDED, mine).values())
        if loss is not None:
            return loss
        zeros = [zero for mark, zero in tape if mark in needed]
        return sum(zeros, self._zero())

    def _drop_gradients_without_loss(self, closure: Closure, optimizer: Optimizer) -> Any:
        """If no rank gave a loss, even zeroed gradients must go, or momentum and weight decay would still act."""
        loss = closure()
        self._team.settle()
        if not self._has_gradients:
            optimizer.zero_grad(set_to_none=True)
        self._has_gradients = False
        return loss

    def _mean_loss(self, closure: Closure, is_automatic: bool) -> Any:
        """For an optimizer whose step depends on the loss, which must then be the same on every rank."""
        loss = closure()
        if is_automatic and not self._step.contributors:  # the optimizer needs a number all the same
            return torch.zeros((), dtype=torch.float64, device=self._device)
        if loss is None:
            return None
        loss = loss if self._weighed_loss is None else self._weighed_loss
        mine = torch.as_tensor(loss, dtype=torch.float64, device=self._device).detach()
        return all_reduce(self._team, _MEAN_LOSS, mine) / self._step.divisor

    def _zero(self) -> Tensor:
        return torch.zeros((), device=self._device, requires_grad=True) + 0
