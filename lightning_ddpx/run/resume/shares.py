"""Chooses what a rank resumes from, if the bookmark has no share of its own."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run.resume.bookmark import Place, Share
from lightning_ddpx.run.resume.reader import Reader

_SEEDS: Call[int] = Call("comparing random states", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_STATES: Call[Any] = Call("comparing the loaders' states", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def share_for(team: Team, shares: Sequence[Share | None]) -> Share:
    """All ranks call it together."""
    known = [share for share in shares if share is not None]
    if not known:
        return Share()
    seeds = team.exchange(_SEEDS, zlib.crc32(torch.get_rng_state().numpy().tobytes())).values()
    own = shares[team.rank] if team.rank < len(shares) else None
    mine = own or _like(known[0], is_seeded_alike=seeds[team.rank] == seeds[0])

    # With broadcasts, one share has the buffers that all ranks were about to get.
    buffers = next((share.buffers for share in known if share.buffers and share.shares_buffers), mine.buffers)
    if own is not None and len(shares) == team.size:
        return mine._replace(buffers=buffers)
    by_loader = zip(mine.places, *(share.places for share in known), strict=True)
    may_be_common = len(known) == len(shares) or mine.have_common_states
    places = [_with_common_state(place, everyones, may_be_common) for place, *everyones in by_loader]
    return mine._replace(buffers=buffers, places=places)


def have_common_states(team: Team, places: Sequence[Place]) -> bool:
    """All ranks call it together. A checkpoint after a failure has only rank 0's, which may then serve all."""
    digests = [zlib.crc32(place.state) if place.state else None for place in places]
    return not first_difference(team.exchange(_STATES, digests).facts)


def any_has_state(team: Team, readers: Sequence[Reader]) -> bool:
    """All ranks call it together."""
    return any(team.exchange(_STATES, any(reader.state_holder is not None for reader in readers)).values())


def _like(first: Share, is_seeded_alike: bool) -> Share:
    """Ranks that start from one seed mostly stay alike. Others must not begin to draw the same numbers."""
    places = [place._replace(digests=None, has_ended=False) for place in first.places]
    if is_seeded_alike:
        return first._replace(places=places)
    places = [place._replace(workers={}, random_at_start=None, random_at_first_batch=None) for place in places]
    without_random = {name: None for name in Share._fields if name.startswith("random")}
    return first._replace(places=places, **without_random)  # type: ignore[arg-type]


def _with_common_state(mine: Place, everyones: Sequence[Place], may_be_common: bool) -> Place:
    """A loader's state is of use to another rank only if it was the same on all, as one for the whole job is."""
    is_common = may_be_common and all(place.state == everyones[0].state for place in everyones)
    return mine._replace(state=everyones[0].state if is_common else None)
