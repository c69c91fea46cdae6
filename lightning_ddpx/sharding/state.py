"""Converts between the optimizer state that one rank holds and that of an ordinary checkpoint."""

import pickle
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ddpx._torch import tree_map_only
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.objects import broadcast_bytes, collect_bytes, dumps
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sharding.assembly import assemble, assemble_sparse
from lightning_ddpx.sharding.shard import Shard

State = dict[str, Any]
# In a parameter group that holds a table: whose rows its state is for. It is saved with one rank's `state_dict`.
RANK_KEY = "rows_of_rank"
_SAVE: Call[Any] = Call("saving the optimizer's state", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_REJOIN: Call[Any] = Call("rejoining the optimizer's state", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def holds_any(optimizer: Optimizer, tables: Container[int]) -> bool:
    return any(id(parameter) in tables for parameter in _parameters(optimizer))


def check_state_can_be_joined(optimizer: Optimizer) -> None:
    """Before training, and not at the first checkpoint."""
    _checked_state(optimizer)


def whole_state(team: Team, optimizer: Optimizer, tables: Mapping[int, Shard], is_sharded: bool) -> State:
    """Complete on rank 0, and without the other ranks' parts elsewhere."""
    if not (is_sharded or holds_any(optimizer, tables)):
        return optimizer.state_dict()
    state, parameters = _checked_state(optimizer), _parameters(optimizer)
    mine = state["state"]
    held = team.exchange(_SAVE, {index for index, entry in mine.items() if entry}).values()
    entries = {}
    for index, parameter in enumerate(parameters):
        holders = [rank for rank, theirs in enumerate(held) if index in theirs]
        if holders and id(parameter) in tables:
            entries[index] = _join(team, tables[id(parameter)], mine[index])
        elif holders and is_sharded and holders[0] != 0:  # one at a time, which bounds the copies in flight
            data = dumps(mine[index]) if team.rank == holders[0] else b""
            if parts := collect_bytes(team, _SAVE, data):
                entries[index] = pickle.loads(parts[holders[0]])
        elif index in mine:
            entries[index] = mine[index]
    entries |= {key: entry for key, entry in mine.items() if not isinstance(key, int)}
    groups = [{key: value for key, value in group.items() if key != RANK_KEY} for group in state["param_groups"]]
    return state | {"state": entries, "param_groups": groups}


def replicate_state(team: Team, optimizer: Optimizer, tables: Container[int]) -> None:
    """Give every rank the state that only a parameter's owner has."""
    parameters = [one for one in _parameters(optimizer) if id(one) not in tables]
    held = team.exchange(_REJOIN, {index for index, one in enumerate(parameters) if optimizer.state.get(one)}).facts
    owners = {index: rank for rank, theirs in held.items() for index in theirs}
    for index, owner in sorted(owners.items()):
        parameter = parameters[index]
        data = dumps(optimizer.state[parameter]) if team.rank == owner else b""
        optimizer.state[parameter] = pickle.loads(broadcast_bytes(team, _REJOIN, data, owner))
        move_state(optimizer, parameter, parameter.device)


def own_state(state: State, optimizer: Optimizer, tables: Mapping[int, Shard], foreign: Container[int]) -> State:
    """This rank's part, as a copy: the checkpoint may be mapped from a file that is about to be replaced."""
    if not any(id(one) in tables or id(one) in foreign for one in _parameters(optimizer)):
        return tree_map_only(Tensor, Tensor.clone, state)
    saved = [index for group in state["param_groups"] for index in group["params"]]
    parameters = dict(zip(saved, map(id, _parameters(optimizer)), strict=False))  # torch reports a different number
    entries = {}
    for index, entry in state["state"].items():
        if (shard := tables.get(parameters.get(index, 0))) is not None:
            entries[index] = _cut(shard, entry)
        elif parameters.get(index, 0) not in foreign:
            entries[index] = tree_map_only(Tensor, Tensor.clone, entry)
    return state | {"state": entries}


def move_state(optimizer: Optimizer, parameter: Tensor, device: torch.device) -> None:
    """Step counters stay on the host, where reading them is free, unless the optimizer's kernels need them."""
    group = next((group for group in optimizer.param_groups if any(one is parameter for one in group["params"])), {})
    entry = optimizer.state[parameter]
    for name in entry:
        if name != "step" or group.get("fused") or group.get("capturable"):
            entry[name] = tree_map_only(Tensor, lambda tensor: tensor.to(device), entry[name])


def _checked_state(optimizer: Optimizer) -> State:
    """Only in torch's layout can each parameter's state be found. Further entries may be numbers, such as a step."""
    state = optimizer.state_dict()
    further = [key for key in state if key not in ("state", "param_groups")]
    is_torchs = len(state) - len(further) == 2 and isinstance(state["state"], Mapping)
    if is_torchs and all(isinstance(state[key], int | float | str | None) for key in further):
        numbers = [number for group in state["param_groups"] for number in group.get("params", ())]
        if len(numbers) == len(_parameters(optimizer)) and set(numbers) == set(range(len(set(numbers)))):
            return state
    raise ValueError(
        f"{type(optimizer).__name__} has a state_dict of its own, with the keys {list(state)}, so the ranks' shares of "
        "it could not be joined for a checkpoint. Set shard_optimizer=False, and give any DistEmbedding a plain "
        "optimizer. Or return the optimizers that it wraps from configure_optimizers."
    )


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _join(team: Team, shard: Shard, entry: Any) -> Any:
    def join(tensor: Tensor) -> Tensor | None:
        if tensor.shape[:1] != shard.weight.shape[:1]:
            if tensor.numel() == 1:  # such as the step counter
                return tensor
            raise ValueError(
                f"The optimizer keeps state of shape {tuple(tensor.shape)} for {len(shard.weight)} rows of a "
                "DistEmbedding, which cannot be saved by rows. Give the table another optimizer."
            )
        if tensor.is_sparse:
            return assemble_sparse(team, shard.partition, tensor)
        return assemble(team, shard.partition, tensor, [rank == 0 for rank in range(team.size)])

    return tree_map_only(Tensor, join, entry)


def _cut(shard: Shard, entry: Any) -> Any:
    rows, mine = sum(shard.partition.counts), shard.partition.rows_of(shard.rank)
    return tree_map_only(
        Tensor, lambda one: one.index_select(0, mine) if one.shape[:1] == (rows,) else one.clone(), entry
    )
