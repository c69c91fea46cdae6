"""The training loaders of a fit, read together: their places after any step, and the way back to them."""

import pickle
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from lightning_ddpx.comm.objects import dumps
from lightning_ddpx.data.randomness import RandomState
from lightning_ddpx.run.resume.bookmark import Place
from lightning_ddpx.run.resume.plans import Rest, is_through, plan_end, plan_rest, rows_per_step
from lightning_ddpx.run.resume.reader import NOT_TAKEN, Reader
from lightning_ddpx.run.resume.states import is_plain, without_numpy

NOT_EXACT = "This resume will not give exactly the weights of an unbroken run: {reasons}."


class _Before(NamedTuple):
    places: list[Place]
    random: RandomState


class Readers:
    """`like_torchs` are samplers that stride through one order for all ranks, as `DistributedSampler` does."""

    def __init__(self, device: torch.device, like_torchs: Sequence[type] = ()) -> None:
        self.all: list[Reader] = []
        self.fetches = 0  # since the iterators were made
        self.is_asleep = False
        self._device, self._like_torchs = device, like_torchs
        self._generators: list[torch.Generator] = []
        self._before_fetch: _Before | None = None
        self._random_for_prefetch: RandomState | None = None
        self._said: set[str] = set()

    # What each reader needs

    def get_random(self) -> RandomState:
        return RandomState.current(self._device, self._generators)

    def set_random(self, state: RandomState | None) -> None:
        if state is not None:
            state.restore(self._device, self._generators)

    def doubt(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            warnings.warn(NOT_EXACT.format(reasons=reason), stacklevel=2)

    # Reading

    def follow(self, loaders: Sequence[Any]) -> list[Reader]:
        """Before iterators are made. A loader that is given again keeps its reader, as it may keep its workers."""
        known = {id(reader.given): reader for reader in self.all}
        self.all = [known.pop(id(loader)) if id(loader) in known else Reader(loader, self) for loader in loaders]
        for reader in self.all:
            reader.is_asleep = self.is_asleep
            reader.place = reader.place._replace(passes=0)
        plain = [reader.loader for reader in self.all if isinstance(reader.loader, DataLoader)]
        self._generators = [loader.generator for loader in plain if loader.generator is not None]
        self.fetches, self._before_fetch = 0, None
        return self.all

    def before_epoch(self) -> None:
        for reader in self.all:
            reader.place = reader.place._replace(sampler_before_epoch=reader.sampler_state.get())

    def before_fetch(self, is_prefetch: bool) -> None:
        self.fetches += 1
        if is_prefetch and not self.is_asleep:
            random, self._random_for_prefetch = self._random_for_prefetch, None
            self.set_random(random)
            self._before_fetch = _Before([reader.place for reader in self.all], self.get_random())

    def places(self, steps: int, holds_batch: bool, is_over: bool) -> tuple[list[Place], RandomState | None]:
        """With the random state from before a prefetch.

        Args:
            steps: Those that were taken since the iterators were made.
            holds_batch: Whether the loop has fetched a batch for the next step.
            is_over: Whether the epoch is.
        """
        before = self._before_fetch if holds_batch and not is_over else None
        places = [reader.place for reader in self.all] if before is None else before.places
        completed = [
            self._complete(reader, place, steps, is_over) for reader, place in zip(self.all, places, strict=True)
        ]
        return completed, None if before is None else before.random

    def for_checkpoint(self, places: Sequence[Place], is_over: bool) -> tuple[list[Place], list[str]]:
        """With their states as they are saved, and the reasons for doubt."""
        saved, doubts = list(places), []
        for number, (reader, place) in enumerate(zip(self.all, places, strict=False)):
            if place.state == NOT_TAKEN:
                now = reader.place
                if (now.passes, now.taken) != (place.passes, place.taken) or (now.has_ended and not is_over):
                    doubts.append(f"the state of {reader.name} is too large to keep for each batch, and had moved on")
                length = None if now.has_ended else place.length  # it has met its end, and must not be made to again
                place = place._replace(
                    state=reader.current_state(), is_state_behind=False, has_ended=False, length=length
                )
            if place.state is not None:
                state = without_numpy(pickle.loads(place.state))
                # Lightning saves a loader's state whatever it holds, but not a stream's.
                is_fit = reader.state_holder is reader.loader or is_plain(state)
                if not is_fit:
                    doubts.append(f"the state of the stream in {reader.name} would not load with weights_only=True")
                place = place._replace(state=dumps(state) if is_fit else None)
            saved[number] = place
            doubts += reader.doubts_of_later_epochs()
        return saved, doubts

    def _complete(self, reader: Reader, place: Place, steps: int, is_over: bool) -> Place:
        return place._replace(
            dealt=None if reader.dealer is None else reader.dealer.dealt_after(steps),
            rows_per_step=0 if reader.dealer is not None else rows_per_step(reader, self._like_torchs),
            sampler_after_epoch=reader.sampler_state.get() if is_over else {},
        )

    # Going back

    def take_seeds(self, places: Sequence[Place]) -> None:
        """A script that sets no seed gets another one each time that it starts."""
        for reader, place in zip(self.all, places, strict=False):
            if reader.dealer is not None and place.dealt is not None:
                reader.dealer.seed = place.dealt.seed

    def rewind_samplers(self, places: Sequence[Place]) -> None:
        for reader, place in zip(self.all, places, strict=False):
            reader.sampler_state.set(place.sampler_before_epoch)

    def plan_rest(self, places: Sequence[Place], same_ranks: bool, before_prefetch: RandomState | None) -> list[Rest]:
        """The next iterators go on from there."""
        self.is_asleep, self._random_for_prefetch = False, before_prefetch
        rests = []
        for reader, place in zip(self.all, places, strict=True):
            rests.append(plan_rest(reader, place, same_ranks, self._like_torchs))
            reader.plan = rests[-1].plan
        return rests

    def count_steps_from(self, step: int) -> None:
        """After `plan_rest`, the loop's number for the next step."""
        for reader in self.all:
            if reader.dealer is not None:
                reader.dealer.number_next_step(step)

    def end_epoch(self, places: Sequence[Place], same_ranks: bool) -> list[Rest]:
        """Leave the loaders as the epoch has left them."""
        rests = []
        for reader, place in zip(self.all, places, strict=True):
            rests.append(plan_end(reader, place, same_ranks))
            reader.plan, reader.is_asleep = rests[-1].plan, False
            if reader.plan is not None or reader.is_persistent:  # workers draw a seed only when they start
                reader.end_pass(is_through(place))
            reader.sampler_state.set(place.sampler_after_epoch)
            reader.place = place._replace(state=None) if reader.state_holder is None else place
        return rests
