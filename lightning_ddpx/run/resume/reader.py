"""Reads one training loader for the loop. It knows its place after every batch, and can begin at such a place."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_ddpx._torch import forget_workers, has_drained_stream, has_workers, send_first_batch_to
from lightning_ddpx.comm.objects import dumps
from lightning_ddpx.data.lengths import length_of, own_loader
from lightning_ddpx.data.randomness import RandomState
from lightning_ddpx.data.samplers import ShardSampler
from lightning_ddpx.data.sharding import distributed_sampler, index_sampler
from lightning_ddpx.run.patches import assigned
from lightning_ddpx.run.resume.bookmark import Place
from lightning_ddpx.run.resume.indices import Draw, Indices
from lightning_ddpx.run.resume.samplers import SamplerState
from lightning_ddpx.run.resume.states import with_numpy
from lightning_ddpx.run.resume.streams import LoadedState, counters_in
from lightning_ddpx.run.resume.workers import Workers

OTHER_ORDER = "the sampler of {name} does not repeat the order that it had, which is right only if it resumes by itself"
NOT_TAKEN = b""  # in place of a state that is asked for only when a checkpoint is saved
_LARGE_STATE_BYTES = 2**20  # copying more after every batch, such as a replay buffer, would slow the steps


class Surroundings(Protocol):
    def get_random(self) -> RandomState: ...

    def set_random(self, state: RandomState | None) -> None: ...

    def doubt(self, reason: str) -> None: ...


class Plan(NamedTuple):
    """How the next pass begins. It starts from whatever states `place` has."""

    place: Place
    skip: int = 0
    batches: Sequence[Any] | None = None  # of indices, in place of the sampler's


class Reader:
    def __init__(self, given: Any, surroundings: Surroundings) -> None:
        self.given, self.loader = given, own_loader(given)
        self.name = type(self.loader).__name__
        self.sampler_state = SamplerState(self.loader)
        self.place = Place(sampler_before_epoch=self.sampler_state.get())
        self.plan: Plan | None = None
        self.is_asleep = False  # then it seems to be empty, and its loader is not touched
        self.ignores_own_state = False  # once that is not about the batches of these ranks
        sampler = distributed_sampler(self.loader)
        self.dealer = sampler if isinstance(sampler, ShardSampler) else None
        self._around = surroundings
        self._has_large_state = False
        self._loaded: LoadedState | None = None
        self._first_counters = counters_in(self._stream)
        self._workers: Workers | None = None
        self._draw: Draw | None = None
        self._random_after_skip: RandomState | None = None
        self._begin_draw: Callable[[Any], Iterator[Any]] = iter

    # What kind of loader it is

    @property
    def num_workers(self) -> int:
        return self.loader.num_workers if isinstance(self.loader, DataLoader) else 0

    @property
    def is_persistent(self) -> bool:
        return self.num_workers > 0 and self.loader.persistent_workers

    @property
    def has_indices(self) -> bool:
        """Whether each batch is one of its sampler's. A subclass with another length splits or joins them."""
        loader = self.loader
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return False
        return type(loader).__len__ is DataLoader.__len__ or length_of(loader) == length_of(index_sampler(loader))

    @property
    def is_list(self) -> bool:
        return isinstance(self.loader, list | tuple | range | Tensor)

    @property
    def state_holder(self) -> Any:
        """The loader, or a stream that is read in this process, or None."""
        loader = self.loader
        if _is_stateful(loader):
            return None if self.ignores_own_state else loader
        return self._stream if _is_stateful(self._stream) else None

    @property
    def _stream(self) -> IterableDataset | None:
        """If it is read in this process."""
        stream = self.loader.dataset if isinstance(self.loader, DataLoader) and not self.num_workers else None
        return stream if isinstance(stream, IterableDataset) else None

    def doubts_of_later_epochs(self) -> list[str]:
        if self.state_holder is None and counters_in(self._stream) != self._first_counters:
            return [f"{type(self._stream).__name__} counts something, and has no state_dict to save that"]
        return self.sampler_state.doubts()

    @property
    def goes_on_by_itself(self) -> bool:
        return self.state_holder is not None

    @property
    def takes_turns_as_before(self) -> bool:
        """Whether each batch after a resume is loaded by the worker that would have loaded it."""
        return self._can_choose_worker or (self.has_indices and self.goes_on_by_itself)

    # As a loader

    def __len__(self) -> int:
        return len(self.given)

    def __iter__(self) -> Iterator[Any]:
        if self.is_asleep:
            return iter(())
        plan, self.plan = self.plan, None
        if plan is None:
            self._begin_pass()
        else:
            self._go_back(plan.place)
        earlier, self._draw = self._draw, None
        was_running = self.is_persistent and self._workers is not None and has_workers(self.loader)
        if self.num_workers and not was_running:
            self._workers = Workers(self.loader, self.place.workers if plan else None)

        new = _Batches(self._next, plan)
        first_worker = plan.skip % self.num_workers if plan and self._can_choose_worker else 0
        with self._reading(plan, is_held=first_worker > 0):
            new.source = iter(self.given)
        if first_worker and self._draw is not None:
            self._draw.is_held = False
            send_first_batch_to(new.source, first_worker)
        if was_running:
            self._take_leftovers(earlier)
        if plan is None:
            self.place = self.place._replace(taken=0, workers=self._workers.states if self._workers else {})
            if self.state_holder is not self.loader:  # in case its first batch drains it
                self.place = self.place._replace(state=self._own_state())
        elif self.is_list:
            new.source = islice(new.source, plan.skip, None)
        elif plan.place.is_state_behind and plan.place.state is not None:
            next(new.source, None)
        return new

    def end_pass(self, is_through: bool) -> None:
        """Leave the loader as the plan's pass has left it, with no further batch for the loop."""
        plan, batches = self.plan, iter(self)
        if self.goes_on_by_itself and is_through:  # it may do something at its end, or at its start
            next(batches, None)
        elif self._is_keeping_state:  # only a batch shows whether for good, or for its next pass
            next(batches, None)
            if not self._is_keeping_state:
                self.plan = plan
                iter(self)
                self._loaded = None

    @property
    def _is_keeping_state(self) -> bool:
        return self._loaded is not None and self._loaded.is_kept()

    def _next(self, batches: "_Batches") -> Any:
        try:
            batch = next(batches.source) if batches.has_begun else self._first(batches)
        except StopIteration:
            self.place = self.place._replace(has_ended=True)  # its state is from before, so a resume meets the end too
            raise
        self._note_batch(has_drained_stream(batches.source))
        return batch

    def _first(self, batches: "_Batches") -> Any:
        batches.has_begun = True
        if batches.plan is None:
            self.place = self.place._replace(random_at_first_batch=self._around.get_random())
        elif self._has_yet_to_skip:  # the sampler must draw as it did then, and the batch be loaded as it would be now
            self._random_after_skip = self._around.get_random()
            self._around.set_random(batches.plan.place.random_at_first_batch)
        try:
            with self._reading(batches.plan):  # a subclass may make its iterator only now
                return next(batches.source)
        finally:
            if self._draw is not None and self._draw.has_begun:
                self.place = self.place._replace(taken=self._draw.skipped, is_indexed=True)

    # The parts of a pass

    @property
    def _watches_indices(self) -> bool:
        return self.has_indices and not self.goes_on_by_itself

    @property
    def _can_choose_worker(self) -> bool:
        return self.num_workers > 0 and self._watches_indices and type(self.loader).__iter__ is DataLoader.__iter__

    @property
    def _has_yet_to_skip(self) -> bool:
        return self._watches_indices and not (self._draw is not None and self._draw.has_begun)

    def _begin_pass(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            loaded.forget()
        before = self.place
        self.place = Place(
            length=length_of(self.loader),
            passes=before.passes + 1,
            taken=before.taken,  # until the batches that persistent workers have left over are counted
            is_indexed=self.has_indices and type(self.loader).__iter__ is DataLoader.__iter__,
            num_workers=self.num_workers,
            random_at_start=self._around.get_random(),
            sampler_before_epoch=before.sampler_before_epoch,
            sampler_before_pass={} if self.dealer is not None else self.sampler_state.get(),  # that has drawn already
        )

    def _go_back(self, place: Place) -> None:
        self.place = place._replace(length=length_of(self.loader), num_workers=self.num_workers, has_ended=False)
        if self.is_persistent:
            forget_workers(self.loader)
        if place.state is not None and self.state_holder is not None:
            state = with_numpy(pickle.loads(place.state))
            self._loaded = LoadedState(self._stream, state)
            self.state_holder.load_state_dict(state)
        self.sampler_state.set(place.sampler_before_pass)
        self._around.set_random(place.random_at_start)

    @contextlib.contextmanager
    def _reading(self, plan: Plan | None, is_held: bool = False) -> Iterator[None]:
        """An iterator that the loader makes in here is the loop's. Others, which user code may make, are left alone."""

        def begin_draw(sampler: Any) -> Draw:
            indices = iter(sampler if plan is None or plan.batches is None else plan.batches)
            skip, expected = (0, None) if plan is None else (plan.skip, plan.place.digests)
            self._draw = Draw(indices, self.dealer is None, skip, expected, self._after_skip)
            self._draw.is_held = is_held
            return self._draw

        with contextlib.ExitStack() as undo:
            undo.enter_context(assigned(self, "_begin_draw", begin_draw))
            if self._watches_indices:
                indices = Indices(index_sampler(self.loader), lambda sampler: self._begin_draw(sampler))
                name = "sampler" if self.loader.batch_sampler is None else "batch_sampler"
                undo.enter_context(assigned(self.loader, name, indices))
            if self._workers is not None:
                undo.enter_context(self._workers.starting())
            yield

    def _after_skip(self, is_as_expected: bool) -> None:
        random, self._random_after_skip = self._random_after_skip, None
        self._around.set_random(random)
        if not is_as_expected:
            self._around.doubt(OTHER_ORDER.format(name=self.name))

    def _take_leftovers(self, earlier: Draw | None) -> None:
        """Persistent workers load all that they were asked for, also if the pass is cut short."""
        assert self._workers is not None
        if earlier is None:
            self._workers.take_all()
            return
        for batch in range(self.place.taken, earlier.drawn):
            self._workers.take(batch)

    def _note_batch(self, is_drained: bool) -> None:
        """A stream that has come to its end may have the state of its next pass by now."""
        place, draw, workers = self.place, self._draw, self._workers
        if workers is not None and self.has_indices:
            workers.take(place.taken)
        elif workers is not None:  # a stream's workers take no fixed turns
            workers.take_all()
        self.place = place._replace(
            taken=place.taken + 1,
            digests=draw.digests.popleft() if draw is not None and draw.digests else None,
            state=place.state if is_drained else self._own_state(),
            is_state_behind=is_drained,
            workers={} if workers is None else workers.states,
            workers_have_drawn=workers is not None and workers.have_drawn,
        )

    def _own_state(self) -> bytes | None:
        """Taken after every batch, since a checkpoint can be of an earlier one than the last that was fetched."""
        if self._has_large_state:
            return NOT_TAKEN
        state = self.current_state()
        self._has_large_state = state is not None and len(state) > _LARGE_STATE_BYTES
        return state

    def current_state(self) -> bytes | None:
        if (holder := self.state_holder) is None:
            return None
        try:
            return dumps(holder.state_dict())
        except Exception:  # a fit that saves nothing must not fail for it. A resume says that there was no state
            return None


class _Batches:
    """One pass. The loop alone holds it, and with it the loader's iterator and workers."""

    def __init__(self, fetch: Callable[["_Batches"], Any], plan: Plan | None) -> None:
        self.source: Iterator[Any] = iter(())
        self.plan, self.has_begun = plan, False
        self._fetch = fetch

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        return self._fetch(self)


def _is_stateful(value: Any) -> bool:
    is_weights = getattr(type(value), "state_dict", None) is nn.Module.state_dict
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not is_weights
