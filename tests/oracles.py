"""Textbook formulas in plain torch, which share no code with the package."""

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


def dense_loss(loss, a, b, groups=None, **more):
    formula = {"ClipLoss": clip, "NTXentLoss": ntxent, "SigLipLoss": siglip}[type(loss).__name__]
    scalars = [getattr(loss, name).to(a.dtype) for name in ("logit_scale", "logit_bias") if hasattr(loss, name)]
    return formula(a, b, *scalars, groups, **more)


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
