"""An embedding table whose rows are split between the ranks."""

import math
import operator
import os
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lightning_ddpx._torch import is_in_torchs_ddp, node_class
from lightning_ddpx.comm.agree import attempt, first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.graph import keep_backward_on_one_thread
from lightning_ddpx.comm.groups import connect, find_team
from lightning_ddpx.sharding.cache import RowCache
from lightning_ddpx.sharding.guards import CopyWatch, warn_if_used_directly, watch_optimizers
from lightning_ddpx.sharding.host import guard_loss_scale, moved
from lightning_ddpx.sharding.options import backend_in_job, check_gather_sms, check_table_backend
from lightning_ddpx.sharding.partition import Partition, check_layout
from lightning_ddpx.sharding.pending import PendingRows
from lightning_ddpx.sharding.problems import together
from lightning_ddpx.sharding.route import Route, as_ids
from lightning_ddpx.sharding.shard import READ, WRITE, Shard
from lightning_ddpx.sharding.sources import InMemory, Random, open_source, with_seed_of

Paths = str | os.PathLike | Sequence[str | os.PathLike]
_ADVICE = "A DistEmbedding works under strategy='ddpx' and our DistributedDataParallel, not under torch's DDP."


class _Table(NamedTuple):
    """What a rank says about a table that is about to be split."""

    settings: str
    seed: int | None
    number: int


_SPLIT = Call("splitting a DistEmbedding", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_Table)


class DistEmbedding(nn.Module):
    """Like `nn.Embedding`, but each rank stores, and trains, only its own rows.

    Built before the process group, it reads nothing until the ranks are known. Built after, all ranks build it
    together. `weight` is this rank's rows, and `state_dict()` holds the whole table.

    Args:
        src: A tensor, a `.pt` or `.npy` file, or a list of files that are joined by rows. Any other file is raw
            binary and needs `shape` and `dtype`. Without it the values are standard normal.
        shape: One or two dimensions.
        device: Where the rows are stored, and None is "cpu". `.to()` does not move them, and results come on the
            device of the ids.
        partition_book: The number of rows of each rank. By default they are split evenly.
        backend: How rows travel: "shm", "gloo" or "nccl". "auto" or None is the job's backend for `device`. With
            "nccl", rows in host memory travel by way of the GPUs.
        cache_policy: How many of the other ranks' rows to cache for lookups that need no gradient.
        round_robin_size: Deal blocks of this many rows to the ranks in turn, which spreads the frequent ids.
        name: Shown in errors.
        padding_idx: A row that gets no gradient, and starts as zeros if there is no `src`.
        sparse: Whether the gradient is sparse.
        gather_sms: cuGraph's limit for its own kernel. Any but -1 or None brings a warning that it has no effect.
    """

    weight: nn.Parameter
    _not_rank_zero: Tensor

    def __init__(
        self,
        src: Tensor | Paths | None = None,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        device: str | torch.device | None = "cpu",
        partition_book: Sequence[int] | None = None,
        backend: str | None = "auto",
        cache_policy: int | None = None,
        round_robin_size: int = 0,
        name: str | None = None,
        *,
        padding_idx: int | None = None,
        sparse: bool = False,
        gather_sms: int | None = -1,
    ) -> None:
        super().__init__()
        self.name, self._copies = name, CopyWatch()

        def build() -> None:
            source = open_source(src, shape, dtype)
            self.shape, rows = torch.Size(source.shape), source.shape[0]
            self._book = None if partition_book is None else list(map(operator.index, partition_book))
            self._block = round_robin_size
            check_layout(rows, self._book, round_robin_size)
            place, way = torch.device("cpu" if device is None else device), "auto" if backend is None else backend
            check_table_backend(way, place)
            check_gather_sms(gather_sms)
            if padding_idx is not None and not -rows <= padding_idx < rows:
                raise ValueError(f"padding_idx={padding_idx} is out of range for a table of {rows} rows.")
            if cache_policy is not None and (type(cache_policy) is not int or cache_policy < 1):
                raise ValueError(f"cache_policy must be the number of rows to cache, or None, not {cache_policy!r}.")
            if not isinstance(sparse, bool):
                raise ValueError(f"sparse must be True or False, not {sparse!r}.")
            padding = None if padding_idx is None else padding_idx % rows
            source = replace(source, zero_row=padding) if isinstance(source, Random) else source
            trainable = source.dtype.is_floating_point or source.dtype.is_complex
            self.weight = PendingRows.of(source, source.dtype, place, trainable)
            self._shard = Shard(self.weight, rows, way, sparse, padding)
            self._shard.cache = None if cache_policy is None else RowCache(min(cache_policy, max(rows, 1)))

        together(find_team(), "building a DistEmbedding", build)
        # Whatever copies rank 0's state over the other ranks' rows also clears this, and so is found out.
        self.register_buffer("_not_rank_zero", torch.ones((), device="cpu"), persistent=False)
        self.shard_rows()
        self._shard.may_repeat = self._shard.is_split and src is None

    @classmethod
    def from_tensor(cls, tensor: Tensor, device: str | torch.device | None = "cpu", **options: Any) -> "DistEmbedding":
        return cls(tensor, device=device, **options)

    @classmethod
    def from_file(cls, file_path: Paths, device: str | torch.device | None = "cpu", **options: Any) -> "DistEmbedding":
        return cls(file_path, device=device, **options)

    @torch.compiler.disable
    def forward(self, ids: Any) -> Tensor:
        """The rows of `ids`, which may have any shape. Ranks that do not call this serve their rows all the same."""
        shard = self._ready()
        route, problem = attempt(lambda: self._route(ids), shard.bad_input_to(READ))
        cached = shard.cache is not None and not (self.weight.requires_grad and torch.is_grad_enabled())
        device = ids.device if isinstance(ids, Tensor) else self.device
        if self.weight.is_cpu:
            guard_loss_scale()
        if device.type == "cpu" and shard.is_split:
            keep_backward_on_one_thread()
        rows = _Lookup.apply(self.weight, shard, route, problem, cached, device)
        found = nn.functional.embedding(moved(route.inverse, device), rows.view(len(rows), math.prod(self.shape[1:])))
        return found if self.dim == 2 else found.squeeze(-1)

    def __getitem__(self, ids: Any) -> Tensor:
        return self(ids)

    @torch.compiler.disable
    def __setitem__(self, ids: Any, rows: Tensor) -> None:
        """Every rank calls it. Of rows with the same id, the last one on the highest rank is written."""

        def prepare() -> tuple[Route, Tensor]:
            route = self._route(ids)
            self._check_rows(rows, (*route.inverse.shape, *self.shape[1:]))
            return route, rows.detach().to(self.device).reshape(-1, *self.shape[1:])[route.last_places()]

        shard = self._ready()
        prepared, problem = attempt(prepare, shard.bad_input_to(WRITE))
        route, distinct = prepared or (None, None)
        shard.write(route, problem, distinct)

    def load_from_global_tensor(self, tensor: Tensor) -> None:
        """Every rank passes the whole table, and takes its own rows."""
        shard = self._ready()
        together(shard.team(), "load_from_global_tensor", lambda: self._check_rows(tensor, self.shape))
        self.weight.detach().copy_(self._own_rows(tensor))
        self._was_loaded()

    def load_from_local_tensor(self, tensor: Tensor) -> None:
        """Every rank passes its own rows."""
        shard = self._ready()
        together(shard.team(), "load_from_local_tensor", lambda: self._check_rows(tensor, self.weight.shape))
        self.weight.detach().copy_(tensor.detach())
        self._was_loaded()

    def get_local_tensor(self, host_view: bool = False) -> Tensor:
        """This rank's rows, in ascending order of id, and not a copy. `host_view` insists that they be on the host."""
        if host_view and not self.weight.is_cpu:
            raise ValueError(
                f"host_view=True needs a table in host memory, but this one is on {self.device}. For a copy, use "
                "get_local_tensor().cpu()."
            )
        return self._ready().weight.detach()

    def get_local_offset(self) -> int:
        """The id of this rank's first row."""
        shard = self._ready()
        return shard.partition.offset(shard.rank)

    def get_comm(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None

    @property
    def dim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def num_embeddings(self) -> int:
        return self.shape[0]

    @property
    def embedding_dim(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def padding_idx(self) -> int | None:
        return self._shard.padding_idx

    @property
    def sparse(self) -> bool:
        return self._shard.sparse

    @property
    def partition_book(self) -> list[int]:
        return list(self._book or self._shard.partition.counts)

    @property
    def cache_hit_rate(self) -> float:
        """Of the distinct remote rows in this rank's cached lookups so far, the share that did not have to travel."""
        cache = self._shard.cache
        return cache.hits / cache.requests if cache is not None and cache.requests else 0.0

    def shard_rows(self) -> None:
        """Keep only this rank's rows, if there are other ranks. The strategy, the wrapper and a first use call this."""
        shard, weight = self._shard, self.weight
        if shard.is_split or (team := find_team()).size == 1:
            return
        source = weight.source if isinstance(weight, PendingRows) else InMemory.of(weight)
        settings = (
            f"shape {tuple(self.shape)}, {self.dtype}, {self.device.type}, backend={shard.backend!r}, "
            f"partition_book={self._book}, round_robin_size={self._block}, sparse={shard.sparse}, "
            f"padding_idx={shard.padding_idx}"
        )
        tables = team.exchange(_SPLIT, _Table(settings, getattr(source, "seed", None), shard.next_number()))
        if difference := first_difference(tables.facts, key=lambda table: table.settings):
            raise ValueError(
                f"The DistEmbedding on rank 0 has {difference.first.settings}, but that on rank {difference.rank} has "
                f"{difference.other.settings}."
            )
        shard.backend = backend_in_job(shard.backend, self.device)
        if shard.backend == "shm":
            connect(None, "shm")

        partition = Partition.of(self.shape[0], team.size, self._book, self._block)
        source = with_seed_of(source, tables.first.seed)
        with torch.inference_mode(False):
            rows = together(
                team, "reading a DistEmbedding", lambda: source.read(partition, team.rank, self.dtype, self.device)
            )
            self._not_rank_zero = torch.tensor(float(team.rank != 0), device="cpu")
        if isinstance(weight, PendingRows):
            weight.fill(rows)
        weight.grad, weight.data = None, rows
        shard.split(partition, team.rank, max(table.number for table in tables.values()), self.name)
        watch_optimizers()

    def extra_repr(self) -> str:
        name = "" if self.name is None else f"name={self.name!r}, "
        return f"{name}shape={tuple(self.shape)}, partition_book={self.partition_book}"

    def _ready(self) -> Shard:
        shard = self._shard
        if is_in_torchs_ddp(self.weight):
            raise RuntimeError(_ADVICE)
        if self.weight is not shard.weight:
            raise RuntimeError("A DistEmbedding's weight cannot be replaced. Use load_from_global_tensor.")
        self.shard_rows()
        if isinstance(self.weight, PendingRows):
            self.weight.fill_whole()
        return shard

    def _route(self, ids: Any) -> Route:
        if self._shard.rank and self._not_rank_zero.item() < 0.5:
            raise RuntimeError(f"Rank 0's rows were copied over those of rank {self._shard.rank}. {_ADVICE}")
        return Route(self._shard.partition, as_ids(ids, self.device), self.padding_idx)

    def _check_rows(self, rows: Any, shape: Sequence[int]) -> None:
        if not isinstance(rows, Tensor):
            raise TypeError(f"The rows must be a tensor, not a {type(rows).__name__}.")
        if (rows.shape, rows.dtype) != (tuple(shape), self.dtype):
            raise ValueError(
                f"The rows are {rows.dtype} of shape {tuple(rows.shape)}, but must be {self.dtype} of {tuple(shape)}."
            )

    def _was_loaded(self) -> None:
        self._shard.may_repeat = False
        self._copies.forget()

    def _own_rows(self, whole: Tensor) -> Tensor:
        partition, rank = self._shard.partition, self._shard.rank
        if partition.block:
            return whole.detach()[partition.rows_of(rank)]
        return whole.detach().narrow(0, partition.offset(rank), partition.counts[rank])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DistEmbedding":
        """Follows a change of dtype, and not of device."""
        dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        if isinstance(weight := self.weight, PendingRows):
            weight.convert(dtype)
        elif dtype != self.dtype:
            gradient, weight.grad = weight.grad, None
            weight.data = weight.data.to(dtype)
            weight.grad = None if gradient is None else gradient.to(dtype)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if keep_vars or not self._shard.is_split:
            super()._save_to_state_dict(destination, prefix, keep_vars)
        else:
            destination[prefix + "weight"] = self._copies.watch(self._ready().whole())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: dict, *rest: Any) -> None:
        key, errors = prefix + "weight", rest[-1]
        if isinstance(whole := state_dict.get(key), Tensor):
            if whole.shape != self.shape or whole.is_meta:
                errors.append(f"{key} is {tuple(whole.shape)} on {whole.device}, not the table's {tuple(self.shape)}.")
                return
            state_dict = {**state_dict, key: self._own_rows(whole)}
            self._was_loaded()
        super()._load_from_state_dict(state_dict, prefix, {**metadata, "assign_to_params_buffers": False}, *rest)


class _Lookup(torch.autograd.Function):
    """The rows come on `device`, so that backward runs in that device's thread, in turn with its other collectives."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, shard: Shard, route: Route, problem: Any, cached: bool, device: torch.device
    ) -> Tensor:
        ctx.shard, ctx.route = shard, route
        return moved(shard.read(route, problem, cached), device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.shard.gradient(ctx.route, moved(gradient, ctx.shard.weight.device)), None, None, None, None, None


def check_only_looked_up(loss: Tensor, tables: Container[int]) -> None:
    warn_if_used_directly(loss, tables, node_class(_Lookup))


def shards_in(module: nn.Module) -> dict[int, Shard]:
    """The tables that are split, by the id of their weight."""
    shards = [part._shard for part in module.modules() if isinstance(part, DistEmbedding)]
    return {id(shard.weight): shard for shard in shards if shard.is_split}
