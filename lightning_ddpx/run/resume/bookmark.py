"""Our entry in a checkpoint: where the fit stands, and each rank's share of what it takes to go on from there.

The entry holds plain values and tensors, besides the state that a user's loader gives. Its keys are the fields below.
"""

import pickle
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_ddpx.comm.calls import Call, Filler, StandIn, do_nothing
from lightning_ddpx.comm.objects import collect_bytes, dumps, receive_collected
from lightning_ddpx.comm.team import Team
from lightning_ddpx.data.passes import Dealt
from lightning_ddpx.data.randomness import RandomState, pack, unpack
from lightning_ddpx.run.resume.indices import Digests
from lightning_ddpx.sync.comparing import checksums

KEY = "ddpx"
VERSION = 1

# What was done last.
BEFORE_EPOCH = "before the epoch"
STARTED = "the epoch's first hooks"
TRAINED = "a batch and its hooks"
VALIDATED = "the validation after a batch"
STEPPED = "all that follows a batch"
ENDED = "the last epoch's hooks"  # but not yet its plateau schedulers

_SHARES: Call[int] = Call("saving a checkpoint", filler=Filler.COUNTS, idle=StandIn(receive_collected))
_COPIES: Call[Any] = Call("comparing what the ranks save", filler=Filler.COUNTS, idle=StandIn(do_nothing))


class Position(NamedTuple):
    """The same on every rank."""

    stage: str
    epoch: int
    step: int = 0  # the batches of this epoch that are done
    is_last: bool = False  # whether those are all. Between epochs, whether the one before came to its last batch
    total_steps: int = 0
    logger_step: int = 0


class Place(NamedTuple):
    """Of one loader on one rank."""

    length: int | None = None
    passes: int = 0  # in this epoch. More than one if it is cycled
    taken: int = 0  # batches of the last pass
    has_ended: bool = False
    digests: Digests | None = None
    dealt: Dealt | None = None  # if its sampler is ours
    rows_before: int = 0  # with torch's DistributedSampler, those that other ranks had read before this pass
    rows_per_step: int = 0
    is_indexed: bool = False  # whether its batches are those of its sampler
    state: bytes | None = None  # its own, pickled
    is_state_behind: bool = False  # by the last batch
    num_workers: int = 0
    workers: Mapping[int, Any] = {}
    workers_have_drawn: bool = False
    random_at_start: RandomState | None = None
    random_at_first_batch: RandomState | None = None
    sampler_before_epoch: Mapping[Any, Any] = {}
    sampler_before_pass: Mapping[Any, Any] = {}
    sampler_after_epoch: Mapping[Any, Any] = {}


class Share(NamedTuple):
    """One rank's."""

    random: RandomState | None = None
    random_at_loading: RandomState | None = None  # when the loaders were asked for
    random_before_training: RandomState | None = None
    random_before_epoch: RandomState | None = None
    random_before_prefetch: RandomState | None = None
    seed: str | None = None  # that of `seed_everything`, which samplers take
    loaded_in: int = 0  # the epoch
    validation_loaded_in: int | None = None
    has_validated: bool = False
    places: Sequence[Place] = ()
    has_samplers_of_first: bool = False  # then its places leave their states out
    have_common_states: bool = False  # whether all ranks' loaders had one state after their first batch
    buffers: Mapping[str, Tensor] = {}  # if they are not those of the state dict
    shares_buffers: bool = False
    gradients: Mapping[str, Tensor] | None = {}  # that manual optimization has yet to use. None if they are rank 0's
    switches: Mapping[tuple[str, str], bool] = {}  # those that the fit has changed
    routes: Any = None  # by which the gradients travel, on rank 0
    trainable: Sequence[bool] = ()  # the parameters for which those were chosen
    totals: Sequence[Any] = ()  # of the values that are logged for the epoch
    metrics: Mapping[str, Tensor] = {}  # the last that callbacks saw
    needs: Mapping[str, int] = {}  # what the steps were seen to count on
    doubts: Sequence[str] = ()  # why a resume may not be exact


class Bookmark(NamedTuple):
    position: Position
    shares: Sequence[Share | None]  # None for a rank that could not be asked. Empty if all ranks' steps are alike


def write(team: Team, position: Position, mine: Share, is_together: bool) -> dict[str, Any] | None:
    """The entry, on rank 0. With `is_together`, all ranks call it."""
    data = dumps(_flat(_without_copies(team, mine) if is_together and team.size > 1 else mine))
    parts = [data] + [b""] * (team.size - 1)
    if is_together and team.size > 1:
        parts = collect_bytes(team, _SHARES, data)
    if team.rank != 0:
        return None
    seen: dict[bytes, bytes] = {}
    shares = [_with_loader_states(_interned(pickle.loads(part), seen)) if part else None for part in parts]
    return entry_of(position, shares)


def entry_of(position: Position, shares: Sequence[Any] = ()) -> dict[str, Any]:
    return {"version": VERSION, "position": position._asdict(), "shares": list(shares)}


def read(entry: Mapping[str, Any]) -> Bookmark:
    if entry["version"] > VERSION:
        raise ValueError(
            f"The checkpoint's {KEY!r} entry has format {entry['version']}, and this release of lightning_ddpx reads "
            f"only up to {VERSION}. Upgrade it, or delete that entry to resume as Lightning would."
        )
    shares = [share and _share_of(share) for share in entry["shares"]]
    return Bookmark(Position(**entry["position"]), [share and _with_copies(share, shares[0]) for share in shares])


def _without_copies(team: Team, mine: Share) -> Share:
    """Gradients and samplers' indices can be large, and mostly are rank 0's."""
    gradients = mine.gradients or {}
    sums = list(gradients), checksums([one.to_dense() for one in gradients.values()])
    samplers = zlib.crc32(dumps([(place.sampler_before_epoch, place.sampler_after_epoch) for place in mine.places]))
    first_sums, first_samplers = team.exchange(_COPIES, (sums, samplers)).facts.get(0, (None, None))
    if team.rank != 0 and sums == first_sums:
        mine = mine._replace(gradients=None)
    if team.rank != 0 and samplers == first_samplers:
        places = [place._replace(sampler_before_epoch={}, sampler_after_epoch={}) for place in mine.places]
        mine = mine._replace(places=places, has_samplers_of_first=True)
    return mine


def _with_copies(share: Share, first: Share) -> Share:
    if share.gradients is None:
        share = share._replace(gradients=first.gradients)
    if share.has_samplers_of_first:
        places = [
            place._replace(sampler_before_epoch=its.sampler_before_epoch, sampler_after_epoch=its.sampler_after_epoch)
            for place, its in zip(share.places, first.places, strict=True)
        ]
        share = share._replace(places=places, has_samplers_of_first=False)
    return share


def _flat(record: Share | Place) -> dict[str, Any]:
    flat = {name: pack(one) if isinstance(one, RandomState) else one for name, one in record._asdict().items()}
    if isinstance(record, Share):
        return flat | {"places": list(map(_flat, record.places))}
    return flat | {"dealt": record.dealt and record.dealt._asdict()}


def _with_loader_states(share: dict[str, Any]) -> dict[str, Any]:
    """No pickle stays inside the entry, since loading that would get round `weights_only`."""
    for place in share["places"]:
        place["state"] = [] if place["state"] is None else [pickle.loads(place["state"])]
    return share


def _interned(value: Any, seen: dict[bytes, bytes]) -> Any:
    """Most random states are equal, between ranks too, and a file holds one object once."""
    if type(value) is dict:
        return {name: _interned(one, seen) for name, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_interned(one, seen) for one in value)
    return seen.setdefault(value, value) if type(value) is bytes else value


def _share_of(flat: Mapping[str, Any]) -> Share:
    return Share(**_with_random_states(flat))._replace(places=list(map(_place_of, flat["places"])))


def _place_of(flat: Mapping[str, Any]) -> Place:
    state, dealt = dumps(flat["state"][0]) if flat["state"] else None, flat["dealt"] and Dealt(**flat["dealt"])
    return Place(**_with_random_states(flat))._replace(state=state, dealt=dealt)


def _with_random_states(flat: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: RandomState(*unpack(value)) if name.startswith("random") and value is not None else value
        for name, value in flat.items()
    }
