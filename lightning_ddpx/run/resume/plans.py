"""Decides how a loader goes on from a saved place, on the same ranks or on others. No communication happens here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from lightning_ddpx.data.lengths import length_of
from lightning_ddpx.data.sharding import distributed_sampler, index_sampler, replace
from lightning_ddpx.run.resume.bookmark import Place
from lightning_ddpx.run.resume.reader import OTHER_ORDER, Plan, Reader

_NO_STATE = "{name} has no state_dict and load_state_dict, so it begins the epoch again"
_STREAM_IN_WORKERS = "the workers of {name} have no state that can be saved, as they would in a StatefulDataLoader"
_OTHER_RANKS = "{name} is shared out by its own code, and not for these ranks"
_WORKERS_DREW = "the workers of {name} draw from global generators, whose states cannot be restored for this loader"


class Rest(NamedTuple):
    """What is left of the epoch for one loader."""

    plan: Plan | None  # None to begin anew
    steps: tuple[int, int] | None = None  # in a whole epoch, and those left, if a step is not what it was
    doubt: str | None = None


def plan_rest(reader: Reader, place: Place, same_ranks: bool, like_torchs: Sequence[type]) -> Rest:
    """`like_torchs` are samplers that stride through one order for all ranks, as `DistributedSampler` does."""
    is_indexed = reader.has_indices and (place.is_indexed or reader.goes_on_by_itself)
    if reader.dealer is not None and place.dealt is not None and is_indexed:
        return _deal_rest(reader, place, same_ranks)
    if reader.goes_on_by_itself:
        return _by_own_state(reader, place, same_ranks)
    if not (reader.is_list or is_indexed):
        doubt = _STREAM_IN_WORKERS if hasattr(getattr(reader.loader, "dataset", None), "state_dict") else _NO_STATE
        return Rest(None, None if same_ranks else _whole_epoch(reader), doubt.format(name=reader.name))

    per_step = rows_per_step(reader, like_torchs)
    if per_step and place.rows_per_step and (place.rows_before or not same_ranks or per_step != place.rows_per_step):
        return _stride_rest(reader, place, same_ranks and per_step == place.rows_per_step)
    if same_ranks:
        return Rest(Plan(place, place.taken), doubt=_doubt_of_workers(reader, place))
    if distributed_sampler(reader.loader) is not None and place.length == length_of(reader.loader):
        return Rest(Plan(place._replace(digests=None), place.taken))  # its steps do not depend on the ranks
    return Rest(None, _whole_epoch(reader), _OTHER_RANKS.format(name=reader.name))


def plan_end(reader: Reader, place: Place, same_ranks: bool) -> Rest:
    """For an epoch that is over. Only what outlasts a pass matters: persistent workers, and a loader's own state."""
    is_same_loader = place.num_workers == reader.num_workers and place.length in (None, length_of(reader.loader))
    if reader.dealer is not None and reader.has_indices and not (same_ranks and is_same_loader and place.state):
        reader.ignores_own_state = True
    if reader.goes_on_by_itself and same_ranks and not is_same_loader:  # its state might not even load
        return Rest(None, doubt=f"{reader.name} has another length or number of workers, so its state is not loaded")
    if reader.goes_on_by_itself:
        return _by_own_state(reader, place, same_ranks)
    if not reader.is_persistent:
        return Rest(None)
    if same_ranks and place.workers_have_drawn and not is_through(place):
        return Rest(Plan(place._replace(digests=None), place.taken), doubt=_doubt_of_workers(reader, place))
    return Rest(Plan(place._replace(taken=0, digests=None), batches=[]), doubt=_doubt_of_workers(reader, place))


def is_through(place: Place) -> bool:
    return place.has_ended or (place.length is not None and place.taken >= place.length)


def rows_per_step(reader: Reader, like_torchs: Sequence[type]) -> int:
    """Of all ranks together, or 0 unless torch's samplers stride through one order and batch it."""
    if not reader.has_indices or (sampler := distributed_sampler(reader.loader)) is None:
        return 0
    if all(type(sampler).__iter__ is not kind.__iter__ for kind in (DistributedSampler, *like_torchs)):  # type: ignore[attr-defined]
        return 0
    batches = index_sampler(reader.loader)
    if batches is sampler:
        return sampler.num_replicas
    return sampler.num_replicas * batches.batch_size if type(batches) is BatchSampler else 0


def _deal_rest(reader: Reader, place: Place, same_ranks: bool) -> Rest:
    assert reader.dealer is not None and place.dealt is not None
    if (rest := reader.dealer.go_on(place.dealt, repeats=place.passes > 1)) is None:
        return Rest(None, None if same_ranks else _whole_epoch(reader), OTHER_ORDER.format(name=reader.name))
    is_alike = same_ranks and rest.items_per_step == place.dealt.items_per_step
    if not is_alike or place.state is None or place.num_workers != reader.num_workers:
        reader.ignores_own_state = True
    plan = Plan(place._replace(taken=rest.skip, is_indexed=True), rest.skip)
    return Rest(plan, None if is_alike else rest.steps, _doubt_of_workers(reader, place) if is_alike else None)


def _stride_rest(reader: Reader, place: Place, is_alike: bool) -> Rest:
    """The rest of the order is dealt as that sampler would deal a whole one, with its padding."""
    sampler: Any = distributed_sampler(reader.loader)
    size = len(sampler.dataset)
    done = place.rows_before + (0 if is_alike else place.taken * place.rows_per_step)
    rest = list(replace(sampler, num_replicas=1, rank=0, num_samples=size, total_size=size))[done:]
    mine = DistributedSampler(rest, sampler.num_replicas, sampler.rank, shuffle=False, drop_last=sampler.drop_last)  # type: ignore[arg-type, var-annotated]
    rows, batches = [rest[position] for position in mine], index_sampler(reader.loader)
    own: list[Any] = rows if batches is sampler else list(replace(batches, sampler=rows))
    if is_alike:
        return Rest(Plan(place, place.taken, own))
    place = place._replace(rows_before=done, taken=0, digests=None)
    return Rest(Plan(place, 0, own), (len(reader.loader), len(own)))


def _by_own_state(reader: Reader, place: Place, same_ranks: bool) -> Rest:
    other_ranks = _OTHER_RANKS.format(name=reader.name)
    if place.state is not None:
        return Rest(Plan(place), doubt=_doubt_of_workers(reader, place) if same_ranks else other_ranks)
    if same_ranks:  # a rank without any batch has no state
        return Rest(None, doubt=f"the state of {reader.name} was not saved" if place.taken else None)
    return Rest(None, _whole_epoch(reader), other_ranks)


def _doubt_of_workers(reader: Reader, place: Place) -> str | None:
    if reader.num_workers and not getattr(reader.loader, "in_order", True):
        return f"{reader.name} has in_order=False"
    if place.workers_have_drawn and not reader.takes_turns_as_before:
        return _WORKERS_DREW.format(name=reader.name)
    if reader.num_workers and place.num_workers != reader.num_workers and place.workers_have_drawn:
        return f"{reader.name} had {place.num_workers} workers, which drew random numbers"
    return None


def _whole_epoch(reader: Reader) -> tuple[int, int] | None:
    return None if (length := length_of(reader.given)) is None else (length, length)
