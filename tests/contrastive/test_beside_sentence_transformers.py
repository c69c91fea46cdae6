"""These need `pip install sentence-transformers`."""

import pytest
import torch
from torch import nn

from lightning_ddpx import CorpusRetrieval, InfoNCELoss, MatryoshkaLoss
from tests.contrastive.test_losses import value_and_gradients
from tests.oracles import assert_same, randn


@pytest.fixture
def library():
    for part in ("losses", "evaluation"):
        pytest.importorskip(f"sentence_transformers.sentence_transformer.{part}")
    return pytest.importorskip("sentence_transformers.sentence_transformer")


class Given(nn.Module):
    def forward(self, features):
        return features


@pytest.mark.parametrize("widths", [None, [8, 2, 4]])
def test_the_losses_are_theirs(library, float64, widths):
    model = library.SentenceTransformer(modules=[Given()], device="cpu")
    theirs, ours = library.losses.MultipleNegativesRankingLoss(model), InfoNCELoss()
    if widths:
        theirs = library.losses.MatryoshkaLoss(model, theirs, widths, [1, 2, 3])
        ours = MatryoshkaLoss(ours, widths, [1, 2, 3])
    views = randn(4, 9, 8).unbind()
    want = value_and_gradients(
        lambda *views: theirs([{"sentence_embedding": one} for one in views], None), ours, *views
    )
    got = value_and_gradients(lambda a, b, *more: ours(a, b, negatives=torch.stack(more, 1)), ours, *views)
    assert_same(got, want)


@pytest.mark.filterwarnings("ignore:CorpusRetrieval")
def test_the_scores_are_their_evaluators(library):
    documents = randn(60, 6)[torch.arange(80) % 60]
    queries, ks = documents[:25] + randn(25, 6, seed=1), [1, 3, 10]
    relevant = [{n, 3 * n, n + 60, 7}.difference(range(n % 3 * 4)) if n % 8 else set() for n in range(25)]
    evaluator = library.evaluation.InformationRetrievalEvaluator(
        queries={n: n for n in range(25)},
        corpus={f"{n:02}": n for n in range(80)},
        relevant_docs={n: {f"{one:02}" for one in wanted} for n, wanted in enumerate(relevant)},
        **dict.fromkeys(["mrr_at_k", "ndcg_at_k", "precision_recall_at_k"], ks),
    )
    evaluator.embed_inputs = lambda _, rows, encode_fn_name, **__: {"query": queries}.get(encode_fn_name, documents)[
        rows
    ]
    want = evaluator(library.SentenceTransformer(modules=[Given()], device="cpu"))
    got = CorpusRetrieval(ks)(queries=queries, relevant=relevant, documents=documents, document_ids=range(80))
    assert len(got) == 9
    for name, score in got.items():
        assert score.item() == pytest.approx(want["cosine_" + name.replace("_at_", "@")], abs=1e-12)
