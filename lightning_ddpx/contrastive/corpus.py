"""Retrieval of documents from a corpus, of which each rank keeps its own part."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.collectives import TensorCall, all_gather, gather_rows
from lightning_ddpx.comm.team import Team
from lightning_ddpx.contrastive.arguments import holds_floats, type_of
from lightning_ddpx.contrastive.order import Place, check_paths
from lightning_ddpx.contrastive.pairs import normalize
from lightning_ddpx.contrastive.ranking import RankingMetric
from lightning_ddpx.contrastive.relevance import find_hits, read_ids, read_relevant, refusal, score_hits
from lightning_ddpx.contrastive.tiles import tiles

_BLOCK = 8192  # documents that are held in float64 at once
_STEPS = 2**30  # cosines are compared in steps of one over this, so that equal documents tie wherever they lie
_PLACES = 2**32  # a key holds a cosine, and below it the document's place among the sorted ids
_NO_KEY = torch.iinfo(torch.int64).min


class _Holdings(NamedTuple):
    width: int | None
    documents: int
    is_double: bool
    place: Place


_START = Call("computing CorpusRetrieval", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_Holdings)
_GATHER = TensorCall("gathering for CorpusRetrieval", filler=Filler.COUNTS, idle=gather_rows, ragged=True)


class CorpusRetrieval(RankingMetric):
    """How well queries find their relevant documents, by cosine, among those of every update on every rank.

        metric.update(queries=embeddings, relevant=[[3, 17], [5]])
        metric.update(documents=embeddings, document_ids=torch.tensor([3, 4, 5]))

    `compute` returns `recall_at_k`, `mrr_at_k` and `ndcg_at_k` for each k, as sentence-transformers'
    `InformationRetrievalEvaluator` defines them. Queries with no relevant document are left out, and of documents that
    tie, the one with the lower id comes first.
    """

    queries: list[Tensor]
    relevant: list[Tensor]  # the ids for one query after another
    relevant_counts: list[Tensor]
    documents: list[Tensor]
    document_ids: list[Tensor]

    def __init__(self, ks: Sequence[int] = (1, 5, 10), **kwargs: Any) -> None:
        super().__init__(ks, **kwargs)
        if not self.ks:
            raise ValueError("ks must hold at least one number.")
        for name in ("queries", "relevant", "relevant_counts", "documents", "document_ids"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(
        self,
        *,
        queries: Tensor | None = None,
        relevant: Tensor | Sequence[Collection[int]] | None = None,
        documents: Tensor | None = None,
        document_ids: Tensor | Sequence[int] | None = None,
    ) -> None:
        """Add queries, documents or both, each as (rows, width).

        Args:
            relevant: For each query, the ids of its documents: a list or set, or a row of a tensor padded with -1.
            document_ids: An integer from 0 up for each document. One that comes again, on any rank, counts once.
        """
        if (queries is None) != (relevant is None) or (documents is None) != (document_ids is None):
            raise ValueError("CorpusRetrieval.update takes queries with relevant, and documents with document_ids.")
        added: dict[str, Tensor] = {}
        if queries is not None:
            added["queries"] = _checked_rows("queries", queries, self._width())
            added["relevant"], added["relevant_counts"] = read_relevant(relevant, len(queries))
        if documents is not None:
            added["documents"] = _checked_rows("documents", documents, self._width(queries))
            added["document_ids"] = read_ids(document_ids, len(documents))
        for name, tensor in added.items():
            getattr(self, name).append(tensor.detach().to(self.device, copy=True))

    @torch.no_grad()
    def compute(self) -> dict[str, Tensor]:
        """NaN without queries or documents, or if an embedding is not finite."""
        team = self._team()
        everyones = self._agree(team)
        width = max(one.width or 0 for one in everyones)
        start = sum(one.documents for one in everyones[: team.rank])

        def joined(parts: list[Tensor], dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.cat(
                [torch.empty(0, *shape, dtype=dtype, device=self.device), *(one.to(self.device) for one in parts)]
            )

        # In float64, which no setting of torch rounds, and whose own rounding lies far below a step.
        queries = all_gather(team, _GATHER, normalize(joined(self.queries, torch.float64, width)))
        relevant, counts, ids = (
            all_gather(team, _GATHER, joined(parts, torch.int64))
            for parts in (self.relevant, self.relevant_counts, self.document_ids)
        )
        documents = torch.cat(self.documents).to(self.device) if self.documents else queries[:0]
        sketches = all_gather(team, _GATHER, _sketch(documents))
        corpus, places = _place_documents(ids, sketches)

        names = [f"{name}_at_{k}" for k in self.ks for name in ("recall", "mrr", "ndcg")]
        scores = dict.fromkeys(names, queries.new_tensor(math.nan))
        if len(corpus) and counts.any() and queries.isfinite().all() and sketches.isfinite().all():
            depth = min(max(self.ks), len(corpus))
            mine = _best_keys(queries, documents, places[start : start + len(documents)], depth)
            keys = all_gather(team, _GATHER, mine[None]).transpose(0, 1).flatten(1).topk(depth).values
            hits, totals = find_hits(_PLACES - 1 - keys % _PLACES, corpus, relevant, counts, warns=team.rank == 0)
            scores = score_hits(hits[totals > 0], totals[totals > 0], self.ks)
        dtype = torch.float64 if any(one.is_double for one in everyones) else torch.float32
        return {name: score.to(dtype) for name, score in sorted(scores.items())}

    def _width(self, more: Tensor | None = None) -> int | None:
        return next((one.shape[1] for one in (*self.queries[:1], *self.documents[:1], more) if one is not None), None)

    def _agree(self, team: Team) -> list[_Holdings]:
        is_double = any(one.dtype == torch.float64 for one in (*self.queries, *self.documents))
        mine = _Holdings(self._width(), sum(map(len, self.documents)), is_double, self._place())
        everyones = team.exchange(_START, mine, f"ks={self.ks}").facts
        check_paths({rank: one.place for rank, one in everyones.items()})
        if difference := first_difference({rank: one.width for rank, one in everyones.items() if one.width}):
            raise ValueError(
                f"CorpusRetrieval: rank {difference.first_rank} has embeddings of width {difference.first} but rank "
                f"{difference.rank} has {difference.other}."
            )
        return list(everyones.values())


def _sketch(documents: Tensor) -> Tensor:
    """[documents, 4]: about as far apart as the unit rows are."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(documents.shape[1], 4, generator=generator, dtype=torch.float64, device="cpu") / 2
    return torch.cat([normalize(block.double()) @ directions.to(block.device) for block in documents.split(_BLOCK)])


def _place_documents(ids: Tensor, sketches: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct ids in order, and each document's place among them, or -1 if it has come before."""
    corpus, places = ids.unique(return_inverse=True)
    numbers = torch.arange(len(ids), device=ids.device)
    firsts = torch.full_like(corpus, len(ids)).scatter_reduce_(0, places, numbers, "amin")[places]
    differs = (sketches - sketches[firsts]).norm(dim=1) > 0.1  # half precision moves a row by a tenth of that
    if differs.any():
        raise ValueError(
            f"CorpusRetrieval: different documents have the id {int(ids[differs][0])}. An id must be a document's own "
            "in the whole corpus, and not its place in a batch or on a rank."
        )
    return corpus, places.masked_fill(firsts != numbers, -1)


def _best_keys(queries: Tensor, documents: Tensor, places: Tensor, depth: int) -> Tensor:
    """[queries, depth]. Keys are distinct integers, so the best of all ranks' best do not depend on who had what."""
    best = places.new_full((len(queries), depth), _NO_KEY)
    for block, its_places in zip(documents.split(_BLOCK), places.split(_BLOCK), strict=True):
        is_first = its_places >= 0
        tiebreaks = _PLACES - 1 - its_places[is_first]
        for tile in tiles(queries, normalize(block[is_first].double()), None):
            keys = tile.values.mul_(_STEPS).round_().long().mul_(_PLACES).add_(tiebreaks[tile.columns])
            best[tile.rows] = torch.cat([best[tile.rows], keys], dim=1).topk(depth).values
    return best


def _checked_rows(name: str, rows: Any, width: int | None) -> Tensor:
    if not holds_floats(rows):
        raise refusal(f"{name} of type {type_of(rows)}, but a floating-point tensor is needed")
    if rows.dim() != 2 or width not in (None, rows.shape[1]):
        raise refusal(f"{name} of shape {tuple(rows.shape)}, but (rows, {width or 'width'}) is needed")
    return rows
