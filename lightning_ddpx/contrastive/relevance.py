"""Which documents are relevant to which query: reading that from a user's arguments, and scoring rankings by it."""

import numbers
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ddpx.contrastive.arguments import holds_integers, type_of


def read_relevant(relevant: Any, queries: int) -> tuple[Tensor, Tensor]:
    """All ids in a row, and how many belong to each query."""
    if isinstance(relevant, np.ndarray | Sequence) and len(relevant) and _holds_ids(relevant):
        relevant = torch.tensor(relevant, dtype=torch.int64)  # one for each query
    if holds_integers(relevant) and relevant.dim() in (1, 2):
        table = relevant[:, None] if relevant.dim() == 1 else relevant
        ids, counts = table[table != -1], (table != -1).sum(1)
    elif isinstance(relevant, np.ndarray | Sequence) and all(map(_holds_ids, relevant)):
        rows = [[one for one in row if one != -1] for row in relevant]
        ids = torch.tensor([one for row in rows for one in row], dtype=torch.int64)
        counts = torch.tensor([len(row) for row in rows], dtype=torch.int64)
    else:  # such as a list of tensors, in which the default collate function has swapped the queries and their ids
        raise refusal(
            f"relevant of type {type_of(relevant)}, but it needs a list or set of integers for each query, or one "
            "tensor of integers with a row for each, padded with -1"
        )
    if len(counts) != queries:
        raise refusal(f"{queries} queries, but relevant documents for {len(counts)}")
    return read_ids(ids, len(ids)), counts


def read_ids(ids: Any, documents: int) -> Tensor:
    if isinstance(ids, np.ndarray | Sequence) and _holds_ids(ids):
        ids = torch.tensor(ids, dtype=torch.int64)
    if not holds_integers(ids) or ids.dtype == torch.bool:
        raise refusal(f"ids of type {type_of(ids)}, but integers are needed, such as the documents' row numbers")
    if ids.shape != (documents,):
        raise refusal(f"document_ids of shape {tuple(ids.shape)} for {documents} documents")
    if (ids < 0).any():
        raise refusal(f"the id {int(ids.min())}, but ids start from 0")
    return ids.long()


def _holds_ids(values: Any) -> bool:
    is_plain = isinstance(values, Collection) and not isinstance(values, Tensor | dict)
    return is_plain and all(isinstance(one, numbers.Integral) for one in values)


def refusal(what: str) -> ValueError:
    return ValueError(f"CorpusRetrieval.update was passed {what}.")


def find_hits(found: Tensor, corpus: Tensor, relevant: Tensor, counts: Tensor, warns: bool) -> tuple[Tensor, Tensor]:
    """Which of the places in `found` are relevant to their query, and how many documents are."""
    known, numbers = torch.cat([corpus, relevant]).unique(return_inverse=True)
    in_corpus, wanted = numbers.split([len(corpus), len(relevant)])
    if warns and (missing := len(known) - len(corpus)):
        example = int(relevant[~torch.isin(relevant, corpus)][0])
        warnings.warn(
            f"CorpusRetrieval: {missing} relevant documents, such as the one with id {example}, are not among the "
            f"{len(corpus)} that it was given. They count as not found.",
            stacklevel=1,
        )
    queries = torch.arange(len(counts), device=counts.device)
    pairs = (queries.repeat_interleave(counts) * len(known) + wanted).unique()
    hits = torch.isin(queries[:, None] * len(known) + in_corpus[found], pairs)
    return hits.double(), (pairs // len(known)).bincount(minlength=len(counts))


def score_hits(hits: Tensor, totals: Tensor, ks: Sequence[int]) -> dict[str, Tensor]:
    places = torch.arange(1, max(hits.shape[1], int(totals.max())) + 1, dtype=hits.dtype, device=hits.device)
    gains = 1 / (places + 1).log2()
    scores = {}
    for k in ks:
        top = hits[:, :k]
        scores[f"recall_at_{k}"] = top.sum(1) / totals
        scores[f"mrr_at_{k}"] = (top / places[: top.shape[1]]).amax(1)
        scores[f"ndcg_at_{k}"] = (top * gains[: top.shape[1]]).sum(1) / gains.cumsum(0)[totals.clamp(max=k) - 1]
    return {name: values.sort().values.mean() for name, values in scores.items()}  # in an order that ranks leave alone
