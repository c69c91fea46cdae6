"""The errors and the memory traffic of the losses on a GPU, beside those of open_clip's dense form."""

import collections
import math
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_ddpx import ClipLoss, InfoNCELoss, NTXentLoss, SigLipLoss
from lightning_ddpx.contrastive import tiles
from tests.oracles import dense_loss, randn

CASES = ["random", "aligned", "collapsed", "opposite", "outlier"]


def gpu_tiles(shape):
    return mock.patch.object(tiles, "GPU_TILE", shape)


def dense(loss, a, b, groups=None, negatives=None):
    """As open_clip writes ClipLoss and SigLipLoss, and NTXentLoss in the same manner."""
    a, b, scale = F.normalize(a), F.normalize(b), loss.logit_scale.exp()
    count, labels = len(a), torch.arange(len(a), device=a.device)
    if isinstance(loss, NTXentLoss):
        rows, ids = torch.cat([a, b]), (labels if groups is None else groups).repeat(2)
        excluded = ids[:, None] == ids
        for offset in (count, -count):
            excluded.diagonal(offset).fill_(False)
        logits = (scale * rows @ rows.T).masked_fill(excluded, -torch.inf)
        return F.cross_entropy(logits, torch.cat([labels + count, labels]))

    def masked(matrix, value):
        if groups is None:
            return matrix
        excluded = groups[:, None] == groups
        excluded.diagonal().fill_(False)
        return matrix.masked_fill(excluded, value)

    if isinstance(loss, ClipLoss | InfoNCELoss):
        forth = masked(scale * a @ b.T, -torch.inf)
        if negatives is not None:
            forth = torch.cat([forth, scale * a @ F.normalize(negatives).T], dim=1)
        if isinstance(loss, InfoNCELoss):
            return F.cross_entropy(forth, labels)
        back = masked(scale * b @ a.T, -torch.inf)
        return (F.cross_entropy(forth, labels) + F.cross_entropy(back, labels)) / 2
    logits = scale * a @ b.T
    logits += loss.logit_bias
    signs = 2 * torch.eye(count, device=a.device, dtype=logits.dtype) + -torch.ones_like(logits)
    return -masked(F.logsigmoid(signs * logits), 0).sum() / count


def batch_of(kind, case, extras, count=120, width=64, seed=0):
    """The arguments of a loss, in float32. `extras` are groups, and hard negatives where the loss takes them."""
    a, b, noise, centre = (randn(count, width, seed=4 * seed + part, dtype=torch.float32) for part in range(4))
    if case == "aligned":
        b = a + b
    elif case != "random":
        a, b = centre[0] + 0.05 * a, (-1 if case == "opposite" else 1) * centre[0] + 0.05 * b
    if case == "outlier":  # its column lies 2 / temperature below each row's largest entry
        b[7] *= -1
    batch = {"a": a, "b": b}
    if extras:
        batch["groups"] = torch.arange(count) % 37
    if extras and kind not in (NTXentLoss, SigLipLoss):
        batch["negatives"] = (a + noise)[:50]
    return batch


def step(formula, loss, batch, autocast=None, loss_scale=1.0):
    """The value, the embeddings' gradients and the gradients of the loss's own parameters."""
    views = {name: one.detach().requires_grad_() for name, one in batch.items() if one.is_floating_point()}
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        value = formula(loss, **batch | views)
    gradients = torch.autograd.grad(value * loss_scale, [*views.values(), *loss.parameters()])
    return value.detach(), gradients[: len(views)], gradients[len(views) :]


def ours(loss, **batch):
    first, second, *names = batch
    return loss(batch[first], batch[second], **{name: batch[name] for name in names})


def errors(formula, kind, temperature, batch, autocast=None, loss_scale=1.0):
    """For the three results of `step`, a row of the error's norm and the exact result's norm."""

    def flat(value, to_views, to_own, loss_scale=1.0):
        gradients = [torch.cat([one.flatten() for one in part]).cpu().double() for part in (to_views, to_own)]
        return value.cpu().double(), *(one / loss_scale for one in gradients)

    doubles = {name: one.double() if one.is_floating_point() else one for name, one in batch.items()}
    want = flat(*step(dense_loss, kind(temperature).float().double(), doubles))
    on_gpu = {name: one.cuda() for name, one in batch.items()}
    with gpu_tiles((48, 80)):
        got = flat(*step(formula, kind(temperature).float().cuda(), on_gpu, autocast, loss_scale), loss_scale)
    return torch.tensor([[(found - exact).norm(), exact.norm()] for found, exact in zip(got, want, strict=True)])


class Traffic(TorchDispatchMode):
    """Bytes by operator, if each reads its arguments once and writes its results once."""

    ONLY_WRITES = ("fill_", "zero_", "copy_", "new_zeros", "new_ones", "new_full", "ones_like", "zeros_like")

    def __init__(self):
        super().__init__()
        self.bytes = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name or name == "_unsafe_view"):
            if name.startswith("nll_loss"):  # it takes the whole matrix, but needs one entry of a row
                self.bytes["looked up"] += max(map(_size, args))
                self.bytes[name] -= max(map(_size, args))
            read = args[1:] if name in self.ONLY_WRITES else args
            self.bytes[name] += sum(map(_size, tree_leaves((read, result))))
        return result


def _size(value):
    if not isinstance(value, torch.Tensor):
        return 0
    lengths = [length if stride else 1 for length, stride in zip(value.shape, value.stride(), strict=True)]
    return math.prod(lengths) * value.itemsize


def bytes_a_logit(formula, kind, autocast, grouped, pairs=16384, width=512, shrink=32):
    """Forward and backward: what must be moved, and what `nll_loss` is handed besides.

    Pairs, width and tiles all shrink alike, which leaves the share of each logit almost as it is.
    """
    count = pairs // shrink
    batch = batch_of(kind, "random", False, count, width // shrink)
    batch |= {"groups": torch.arange(count) // 2} if grouped else {}
    loss, batch = kind().float().cuda(), {name: one.cuda() for name, one in batch.items()}
    with gpu_tiles([side // shrink for side in tiles.GPU_TILE]), Traffic() as traffic:
        step(formula, loss, batch, autocast)
    logits, looked_up = (2 * count if kind is NTXentLoss else count) ** 2, traffic.bytes.pop("looked up", 0)
    return traffic.bytes.total() / logits, looked_up / logits
