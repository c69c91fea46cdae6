"""What a `ContrastiveModule` does with its views, unless a subclass has a `compute_loss` for them."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.contrastive import MatryoshkaLoss, SupConLoss
from lightning_ddpx.trainer.views import in_order, is_for_negatives


def default_loss(loss: Any, views: Any, groups: Tensor | None, owner: str) -> Tensor:
    given = in_order(views)
    if isinstance(loss.loss if isinstance(loss, MatryoshkaLoss) else loss, SupConLoss):
        if groups is None:
            raise TypeError(f"SupConLoss needs labels. Return them from {owner}.groups(batch).")
        return loss(given[0] if len(given) == 1 else torch.stack(given, dim=1), groups)

    named_negatives = sum(map(is_for_negatives, views)) if isinstance(views, Mapping) else 0
    if len(given) not in (2, 3) or len(given) - named_negatives < 2:
        found = list(views) if isinstance(views, Mapping) else [type(view).__name__ for view in given]
        raise TypeError(
            f"{owner}.encode must return two tensors, and may add one of negatives, but it returned {found}. For other "
            "views, override compute_loss(views, batch)."
        )
    a, b, negatives = (*given, None)[:3]
    more = {} if negatives is None else {"negatives": negatives}
    return loss(a, b, **more) if groups is None else loss(a, b, groups, **more)


@torch.compiler.disable
@functools.lru_cache(maxsize=32)
def has_older_helper(kind: Any, base: type) -> bool:
    """Whether its `compute_loss` is a helper, from before that name was a hook's.

    Such a one has other parameters, and either cannot take two arguments or is used by the subclass itself.
    """
    signature = inspect.signature(kind.compute_loss)
    names = list(signature.parameters)
    try:
        signature.bind("self", "views", "batch")
    except TypeError:
        return True
    if names[1:2] == ["views"] or names[2:3] == ["batch"]:
        return False
    own_classes = [one for one in kind.__mro__ if one not in base.__mro__]
    members = [member for one in own_classes for name, member in vars(one).items() if name != "compute_loss"]
    methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return any("compute_loss" in method.__code__.co_names for method in methods if inspect.isfunction(method))
