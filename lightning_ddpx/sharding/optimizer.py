"""Has each rank step, and keep the state of, only its share of the parameters, with the user's own optimizers."""

import contextlib
import functools
import os
import types
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_ddpx._torch import has_step_post_hooks
from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Answers, Call, Filler, Idle, StandIn
from lightning_ddpx.comm.reports import RankError, name_ranks
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sharding.arrivals import Arrivals
from lightning_ddpx.sharding.separable import check_parameters_are_separable
from lightning_ddpx.sharding.state import check_state_can_be_joined, replicate_state
from lightning_ddpx.sharding.weights import Weights, weights_of

_DEAL: Call[tuple[int, int, int, bytes]] = Call("sharding an optimizer", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
# By a name that all ranks share. A routine outlasts its run, and may then expect a step of weights that are gone.
_OPEN: dict[bytes, Weights] = {}
# Optimizers whose sharded run is over, with the hook that keeps each from stepping on a part of its state.
_PARTIAL: "weakref.WeakKeyDictionary[Optimizer, RemovableHandle]" = weakref.WeakKeyDictionary()


def choose_owners(sizes: Sequence[int], loads: list[int]) -> list[int]:
    """The largest first, each to the rank that has least so far. Adds to `loads`."""
    owners = [0] * len(sizes)
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        owners[position] = loads.index(min(loads))
        loads[owners[position]] += sizes[position]
    return owners


def rejoin(team: Team, optimizer: Optimizer, tables: Container[int]) -> None:
    """Make an optimizer whole again that an earlier run on these ranks has sharded."""
    if optimizer in _PARTIAL:
        replicate_state(team, optimizer, tables)
        mark_whole(optimizer)


def mark_whole(optimizer: Optimizer) -> None:
    """It has all of its state again, and may step."""
    if optimizer in _PARTIAL:
        _PARTIAL.pop(optimizer).remove()


class ShardedOptimizers:
    """An optimizer keeps its groups, and so its scheduler works as before. During `step` it finds no gradient for the
    parameters of other ranks, so it skips them and makes no state for them.

    Parameters are dealt out whole, which keeps optimizers exact that use a tensor's norm or shape.

    Args:
        unowned: Returns the ids of the parameters that every rank is to step itself.
    """

    def __init__(self, team: Team, unowned: Callable[[], Iterable[int]], arrivals: Arrivals) -> None:
        self.owners: dict[int, int] = {}  # by the id of the parameter
        self._team, self._find_unowned, self._arrivals = team, unowned, arrivals
        self._unowned: set[int] = set()
        self._weights: dict[bytes, Weights] = {}
        self._dropped: set[int] = set()  # the parameters whose gradient only their owner has kept for the next step
        self._foreign: dict[int, tuple[list[int], list[Tensor]]] = {}  # for each optimizer, with the ids of all
        # Frozen parameters are balanced apart, since they may never need state.
        self._loads = {trainable: [0] * team.size for trainable in (True, False)}
        self._undo = contextlib.ExitStack()

    def adopt(self, optimizer: Optimizer) -> None:
        """All ranks call it together, and it does nothing the second time."""
        if id(optimizer) in self._foreign:
            return
        check_state_can_be_joined(optimizer)
        check_parameters_are_separable(optimizer)
        self.foreign(optimizer)
        original, before = optimizer.step, vars(optimizer).get("step")

        @functools.wraps(getattr(original, "__func__", original))  # a scheduler looks for its mark on the function
        def step(_: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            return self._step(optimizer, original, closure, options)

        vars(optimizer)["step"] = types.MethodType(step, optimizer)
        self._undo.callback(lambda: vars(optimizer).update(step=before) if before else vars(optimizer).pop("step"))
        self._undo.callback(lambda: _PARTIAL.update({optimizer: optimizer.register_step_pre_hook(_refuse_to_step)}))

    def foreign(self, optimizer: Optimizer) -> list[Tensor]:
        """The parameters that other ranks step. Any that were added since the last call are dealt out first."""
        parameters = [one for group in optimizer.param_groups for one in group["params"]]
        known, foreign = self._foreign.get(id(optimizer), (None, []))
        if known != (ids := list(map(id, parameters))):
            new = {id(one): one for one in parameters if id(one) not in self.owners}
            self._unowned.update(new.keys() & self._find_unowned())
            for trainable in self._loads:
                alike = [one for one in new.values() if one.requires_grad == trainable]
                self._deal([one for one in alike if id(one) not in self._unowned], self._loads[trainable])
            foreign = [one for one in parameters if self.owners.get(id(one), self._team.rank) != self._team.rank]
            self._foreign[id(optimizer)] = ids, foreign
        if not set(map(id, optimizer.state)).isdisjoint(map(id, foreign)):  # it was loaded, or made ahead as by Adagrad
            for parameter in foreign:
                optimizer.state.pop(parameter, None)
        return foreign

    def drop_foreign_gradients(self, optimizer: Optimizer) -> None:
        """After a sync that has left each mean with its owner alone."""
        for parameter in self.foreign(optimizer):
            if parameter.grad is not None:
                self._dropped.add(id(parameter))
                parameter.grad = None

    def close(self) -> None:
        self._undo.close()

    def _deal(self, parameters: list[Tensor], loads: list[int]) -> None:
        if not parameters:
            return
        sizes = [one.nbytes for one in parameters]
        everyones = self._team.exchange(_DEAL, (len(sizes), sum(sizes), hash(tuple(sizes)), os.urandom(8))).facts
        if difference := first_difference(everyones, key=lambda facts: facts[:3]):
            (count, nbytes, *_), (other_count, other_nbytes, *_) = difference.first, difference.other
            raise ValueError(
                "The ranks' optimizers hold different parameters, or hold them in different orders: rank 0 has "
                f"{count} of {nbytes} bytes and rank {difference.rank} has {other_count} of {other_nbytes} bytes. Were "
                "they collected in a set?"
            )
        owned: list[list[Tensor]] = [[] for _ in loads]
        for parameter, owner in zip(parameters, choose_owners(sizes, loads), strict=True):
            owned[owner].append(parameter)
            self.owners[id(parameter)] = owner
        name = everyones[0][-1]
        _OPEN[name] = self._weights[name] = weights_of(self._team, owned, self._arrivals)
        self._undo.callback(lambda: _OPEN.pop(name).close())

    def _step(self, optimizer: Optimizer, step: Callable, closure: Callable[[], Any] | None, options: dict) -> Any:
        if has_step_post_hooks(optimizer):
            raise ValueError("With shard_optimizer=True, a step post-hook would see only this rank's share updated.")
        hidden: list[tuple[Tensor, Tensor]] = []
        touched: list[bytes] = []
        calls = 0

        def hide() -> None:
            self._arrivals.settle()
            touched.extend(self._touched_by(optimizer))
            hidden.extend((one, one.grad) for one in self.foreign(optimizer) if one.grad is not None)
            for parameter, _ in hidden:
                parameter.grad = None

        def evaluate() -> Any:
            nonlocal calls
            if (calls := calls + 1) > 1:
                raise ValueError(f"shard_optimizer=True cannot shard {type(optimizer).__name__}: it steps in stages.")
            loss = closure()  # type: ignore[misc]
            hide()
            return loss

        try:
            if closure is None:
                hide()
            result = step(**options) if closure is None else step(closure=evaluate, **options)
        finally:
            for parameter, gradient in hidden:
                parameter.grad = gradient
        self._share(tuple(touched))
        return result

    def _touched_by(self, optimizer: Optimizer) -> list[bytes]:
        """The weights that its step may change. All ranks find the same, and mostly those of the step before."""
        self.foreign(optimizer)
        stepped = set(self._foreign[id(optimizer)][0])
        dropped, self._dropped = self._dropped, set()

        def may_change(one: Tensor) -> bool:
            return id(one) in stepped and (one.requires_grad or one.grad is not None or id(one) in dropped)

        return [name for name, weights in self._weights.items() if any(map(may_change, weights.parameters))]

    def _share(self, touched: tuple[bytes, ...]) -> None:
        answers = self._team.exchange(_STEP, touched)
        _check_all_step(self._team, answers)
        touched_anywhere = set().union(*set(answers.values()))
        for name, weights in self._weights.items():
            if name in touched_anywhere:
                weights.share()
        self._arrivals.watch()


def _check_all_step(team: Team, answers: Answers[tuple[bytes, ...]]) -> None:
    if len(answers.facts) < team.size:
        others = name_ranks([rank for rank in range(team.size) if rank not in answers.facts])
        raise RankError(f"Rank {min(answers.facts)} is in the sharded optimizer's step, without {others}.")


def _stand_in(team: Team, answers: Answers[tuple[bytes, ...]]) -> None:
    """For a step that was expected and has not come. If it came on another rank, the next round raises."""
    _check_all_step(team, answers)
    for name in answers.first:
        if name in _OPEN:
            _OPEN[name].stand_in()


_STEP: Call[tuple[bytes, ...]] = Call(
    "the sharded optimizer's step", filler=Filler.COUNTS, idle=StandIn(_stand_in), repeats=True
)


def _refuse_to_step(*_: Any) -> None:
    raise RuntimeError(
        "Since a fit with shard_optimizer=True, this optimizer holds only one rank's share of its state. Only another "
        "fit with ddpx on the same ranks can use it. Otherwise make a new one, and resume from a checkpoint."
    )
