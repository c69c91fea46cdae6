"""Textbook formulas in plain torch, which share no code with the package."""

import math
from collections import defaultdict

import torch
import torch.nn.functional as F


def randn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def share(tensor, counts, rank):
    return None if tensor is None else tensor.split(list(counts))[rank]


def assert_same(got, want, tolerance=1e-10):
    torch.testing.assert_close(got, want, atol=tolerance, rtol=0)


def gradients(module):
    return {
        name: None if one.grad is None else one.grad.to_dense().to("cpu", copy=True)
        for name, one in module.named_parameters()
    }


def same_group(count, groups):
    """Pairs of different rows that are not each other's negatives."""
    groups = torch.arange(count) if groups is None else groups
    return (groups[:, None] == groups) & ~torch.eye(count, dtype=torch.bool)


def clip(a, b, logit_scale, groups=None, negatives=None):
    a, b, labels = F.normalize(a), F.normalize(b), torch.arange(len(a))
    logits = (logit_scale.exp() * a @ b.T).masked_fill(same_group(len(a), groups), -torch.inf)
    forward = logits if negatives is None else torch.cat([logits, logit_scale.exp() * a @ F.normalize(negatives).T], 1)
    return (F.cross_entropy(forward, labels) + F.cross_entropy(logits.T, labels)) / 2


def ntxent(a, b, logit_scale, groups=None):
    rows, count = F.normalize(torch.cat([a, b])), len(a)
    excluded = same_group(count, groups).repeat(2, 2) | torch.eye(2 * count, dtype=torch.bool)
    logits = (logit_scale.exp() * rows @ rows.T).masked_fill(excluded, -torch.inf)
    return F.cross_entropy(logits, torch.arange(2 * count).roll(count))


def siglip(a, b, logit_scale, logit_bias, groups=None):
    logits = logit_scale.exp() * F.normalize(a) @ F.normalize(b).T + logit_bias
    terms = F.logsigmoid((2 * torch.eye(len(a), dtype=a.dtype) - 1) * logits)
    return -terms.masked_fill(same_group(len(a), groups), 0).sum() / len(a)


def infonce(a, b, logit_scale, groups=None, negatives=None, margin=None):
    a, b = F.normalize(a), F.normalize(b)
    cosines = (a @ b.T).masked_fill(same_group(len(a), groups), -torch.inf)
    if negatives is not None:
        cosines = torch.cat([cosines, a @ F.normalize(negatives).T], 1)
    left_out = cosines.isinf()
    if margin is not None:
        left_out |= (cosines > cosines.diag()[:, None] + margin) & ~torch.eye(*cosines.shape, dtype=torch.bool)
    logits = (logit_scale.exp() * cosines.masked_fill(left_out, 0)).masked_fill(left_out, -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(a)))


def supcon(rows, labels, logit_scale):
    """Equation 2 of Khosla et al., one anchor at a time."""
    rows, terms = F.normalize(rows), []
    for i in range(len(rows)):
        others = torch.arange(len(rows)) != i
        if (is_positive := labels[others] == labels[i]).any():
            terms.append(-(logit_scale.exp() * rows[others] @ rows[i]).log_softmax(0)[is_positive].mean())
    return torch.stack(terms).mean() if terms else 0 * (rows.sum() + logit_scale)


def dense_loss(loss, a, b, groups=None, negatives=None, shared_negatives=None):
    """For SupConLoss, `b` holds the labels."""
    kind = next(one.__name__ for one in type(loss).__mro__ if one.__module__.startswith("lightning_ddpx"))
    blocks = [one.flatten(0, -2) for one in (negatives, shared_negatives) if one is not None]
    more = {"negatives": torch.cat(blocks)} if blocks else {}
    if kind == "MatryoshkaLoss":
        terms = []
        for width, weight in zip(loss.widths, loss.weights, strict=True):
            views = a[:, :width], b[:, :width] if b.dim() == 2 else b
            terms.append(weight * dense_loss(loss.loss, *views, groups, *(one[:, :width] for one in more.values())))
        return sum(terms)
    scalars = [getattr(loss, name).to(a.dtype) for name in ("logit_scale", "logit_bias") if hasattr(loss, name)]
    if kind == "SupConLoss":
        return supcon(a, b, *scalars)
    if kind == "InfoNCELoss":
        return infonce(a, b, *scalars, groups, **more, margin=loss.margin)
    return {"ClipLoss": clip, "NTXentLoss": ntxent, "SigLipLoss": siglip}[kind](a, b, *scalars, groups, **more)


def corpus_retrieval(queries, relevant, documents, ids, ks=(1, 5, 10)):
    scores = defaultdict(list)
    for query, wanted in zip(F.normalize(queries), map(set, relevant), strict=True):
        cosines = [round(float(query @ document), 12) for document in F.normalize(documents)]
        ranking = [one for _, one in sorted(zip([-cosine for cosine in cosines], ids, strict=True))]
        for k in ks if wanted else ():
            places = [place for place, one in enumerate(ranking[:k], 1) if one in wanted]
            best = sum(1 / math.log2(place + 1) for place in range(1, min(k, len(wanted)) + 1))
            scores[f"recall_at_{k}"].append(len(places) / len(wanted))
            scores[f"mrr_at_{k}"].append(1 / places[0] if places else 0.0)
            scores[f"ndcg_at_{k}"].append(sum(1 / math.log2(place + 1) for place in places) / best)
    return {name: torch.tensor(values, dtype=torch.float64).mean() for name, values in scores.items()}


def retrieval(a, b, groups=None, ks=(1, 5, 10)):
    a, b, excluded = F.normalize(a), F.normalize(b), same_group(len(a), groups)
    scores = {"alignment": (a - b).square().sum(1).mean()}
    for direction, similarity in (("a_to_b", a @ b.T), ("b_to_a", b @ a.T)):
        places = ((similarity >= similarity.diag()[:, None]) & ~excluded).sum(1).double()
        scores |= {f"recall_at_{k}_{direction}": (places <= k).double().mean() for k in ks}
        scores[f"mrr_{direction}"] = places.reciprocal().mean()
    for name in [*(f"recall_at_{k}" for k in ks), "mrr"]:
        scores[name] = (scores[f"{name}_a_to_b"] + scores[f"{name}_b_to_a"]) / 2
    apart = ~excluded & ~torch.eye(len(a), dtype=torch.bool)
    spreads = [(-2 * (view[:, None] - view).square().sum(2))[apart].exp().mean().log() for view in (a, b)]
    return scores | {"uniformity": sum(spreads) / 2}
