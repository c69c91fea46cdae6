import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lightning_ddpx import CorpusRetrieval
from lightning_ddpx.contrastive import corpus
from tests.contrastive.test_losses import small_tiles
from tests.oracles import assert_same, corpus_retrieval, randn, share
from tests.ranks import rank
from tests.trainer.jobs import Regression, trainer

# Some documents are copies of others under another id, and so tie.
DOCUMENTS = randn(30, 5)[torch.arange(37) % 30]
IDS = torch.arange(37) * 17 % 37 + 2**40
QUERIES = DOCUMENTS[:11] + randn(11, 5, seed=1)
RELEVANT = [IDS[[n, n + 30 if n < 7 else n, 3 * n, 20][: (n + 1) % 5]].tolist() for n in range(11)]


def expected():
    return corpus_retrieval(QUERIES, RELEVANT, DOCUMENTS, IDS.tolist())


def score(queries, documents, device="cpu"):
    metric = CorpusRetrieval().to(device)
    for rows in share(torch.arange(11), queries, rank()).split(4) if queries[rank()] else ():
        metric.update(queries=QUERIES[rows].to(device), relevant=[RELEVANT[row] for row in rows])
    for rows in share(torch.arange(37), documents, rank()).split(6) if documents[rank()] else ():
        metric.update(documents=DOCUMENTS[rows].to(device), document_ids=IDS[rows].to(device))
    with small_tiles((3, 4)), mock.patch.object(corpus, "_BLOCK", 9):
        return metric.compute()


def test_scores_have_the_same_bits_on_any_number_of_ranks(ranks):
    (alone,) = ranks(1).run(score, (11,), (37,))
    assert_same(alone, expected())
    for queries, documents in [((5, 6), (19, 18)), ((0, 11), (37, 0)), ((0, 2, 9), (0, 33, 4))]:
        assert_same(ranks(len(queries)).run(score, queries, documents), [alone] * len(queries), 0)


@given(
    relevant=st.lists(st.lists(st.integers(0, 14), max_size=5), min_size=1, max_size=6).filter(any),
    count=st.integers(1, 15),
    ks=st.lists(st.integers(1, 20), min_size=1, max_size=3, unique=True),
    tile=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    seed=st.integers(0, 99),
)
@pytest.mark.filterwarnings("ignore:CorpusRetrieval")
def test_any_tiling_gives_the_textbook_scores_with_ties_and_missing_documents(relevant, count, ks, tile, seed):
    queries, documents = randn(len(relevant), 3, seed=seed).sign(), randn(count, 3, seed=seed + 100).sign()
    ids, metric = list(range(count))[::-1], CorpusRetrieval(ks)
    table = torch.tensor([(row + [-1] * 5)[:5] for row in relevant])
    metric.update(queries=queries, relevant=table if seed % 2 else relevant, documents=documents, document_ids=ids)
    with small_tiles(tile):
        assert_same(metric.compute(), corpus_retrieval(queries, relevant, documents, ids, ks))


class Searching(Regression):
    def __init__(self):
        super().__init__()
        self.retrieval = CorpusRetrieval()

    def validation_step(self, rows, index, dataloader_idx):
        if dataloader_idx == 0:
            self.retrieval.update(queries=QUERIES[rows], relevant=[RELEVANT[row] for row in rows])
        else:
            self.retrieval.update(documents=DOCUMENTS[rows], document_ids=IDS[rows])

    def on_validation_epoch_end(self):
        self.log_dict(self.retrieval.compute(), sync_dist=True)
        self.retrieval.reset()


def validate(strategy):
    job = trainer(strategy)
    job.validate(Searching(), [DataLoader(range(11), 5), DataLoader(range(37), 4)], verbose=False)
    return job.callback_metrics


def test_a_trainer_scores_two_loaders_that_do_not_divide(ranks):
    assert_same(ranks(3).run(validate, None), [expected()] * 3)


def add_documents_again(are_others):
    metric = CorpusRetrieval()
    metric.update(queries=QUERIES[rank() :: 2], relevant=RELEVANT[rank() :: 2])
    documents = DOCUMENTS.roll(rank(), 0) if are_others else DOCUMENTS.bfloat16() if rank() else DOCUMENTS
    metric.update(documents=documents, document_ids=IDS)
    if not are_others:
        return metric.compute()
    with pytest.raises(ValueError, match="different documents have the id"):
        return metric.compute()


def test_a_document_that_comes_again_counts_once_and_another_with_its_id_raises(ranks):
    assert_same(ranks(2).run(add_documents_again, False), [expected()] * 2)
    ranks(2).run(add_documents_again, True)


def pass_other_widths():
    (metric := CorpusRetrieval()).update(documents=DOCUMENTS[:2, : 4 + rank()], document_ids=[rank(), 2 + rank()])
    with pytest.raises(ValueError, match="width 4 but rank 1 has 5"):
        metric.compute()


def test_other_widths_raise_on_every_rank(ranks):
    ranks(2).run(pass_other_widths)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda ids: np.array([[one, -1] for one in ids])])
def test_ids_may_come_in_any_usual_form(form):
    got = CorpusRetrieval()(queries=QUERIES[:2], relevant=form([3, 1]), documents=DOCUMENTS, document_ids=np.arange(37))
    assert_same(got, corpus_retrieval(QUERIES[:2], [[3], [1]], DOCUMENTS, range(37)))


def test_relevant_documents_outside_the_corpus_are_named():
    (metric := CorpusRetrieval([1])).update(queries=QUERIES[:1], relevant=[{0, 99}])
    metric.update(documents=DOCUMENTS[:1], document_ids=[0])
    with pytest.warns(UserWarning, match="id 99"):
        assert metric.compute()["recall_at_1"] == 0.5


@pytest.mark.parametrize("spoiled", ["queries", "documents", "no documents"])
def test_there_is_no_score_without_finite_embeddings(spoiled):
    given = {"queries": QUERIES.clone(), "relevant": RELEVANT}
    if spoiled != "no documents":
        given |= {"documents": DOCUMENTS.clone(), "document_ids": IDS}
        given[spoiled][3, 0] = math.nan
    scores = CorpusRetrieval()(**given)
    assert scores.keys() == expected().keys() and all(score.isnan() for score in scores.values())


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"queries": QUERIES}, "queries with relevant"),
        ({"queries": QUERIES, "relevant": RELEVANT[:3]}, "11 queries, but relevant documents for 3"),
        ({"queries": QUERIES[:2], "relevant": [IDS[:2], IDS[2:4]]}, "padded with -1"),
        ({"queries": QUERIES[:1], "relevant": [["doc1"]]}, "integers"),
        ({"queries": QUERIES[:1], "relevant": torch.tensor([[True, False]])}, "integers"),
        ({"queries": QUERIES[:1], "relevant": [[-2]]}, "id -2"),
        ({"queries": QUERIES[0], "relevant": RELEVANT}, r"shape \(5,\)"),
        ({"documents": DOCUMENTS[:1], "document_ids": ["doc1"]}, "row numbers"),
        ({"documents": DOCUMENTS, "document_ids": IDS[:3]}, "for 37 documents"),
        ({"queries": QUERIES, "relevant": RELEVANT, "documents": DOCUMENTS[:, :2], "document_ids": IDS}, r"rows, 5"),
    ],
)
def test_a_bad_update_is_refused_and_adds_nothing(given, words):
    with pytest.raises(ValueError, match=words):
        (metric := CorpusRetrieval()).update(**given)
    assert not any(metric.metric_state.values())
