"""The encoders' code tables, plain or split between the ranks, with the same first values and the same checkpoint."""

import torch
from torch import Tensor, nn

from lightning_ddpx.sharding.embedding import DistEmbedding

Table = nn.Embedding | DistEmbedding


def sharded_if(sharded: bool, table: nn.Embedding, rows_per_code: int = 1) -> Table:
    if not isinstance(sharded, bool):
        raise ValueError(f"sharded must be True or False, but is {sharded!r}.")
    if not sharded:
        return table
    # Codes are dealt in turn, since neighbours in a vocabulary tend to be alike in frequency.
    return DistEmbedding(table.weight, round_robin_size=rows_per_code, padding_idx=table.padding_idx, name="codes")


def linear_table(vocabulary_size: int, rows_per_code: int, width: int, sharded: bool) -> Table:
    """It stands for an `nn.Linear` over `rows_per_code` features of every code, and begins as one would."""
    table = nn.Embedding(vocabulary_size * rows_per_code, width)
    bound = table.num_embeddings**-0.5
    nn.init.uniform_(table.weight, -bound, bound)
    return sharded_if(sharded, table, rows_per_code)


def map_features(table: Table, owner: Tensor, owners: int, code: Tensor, features: Tensor) -> Tensor:
    """[owners, width]: that linear map, given the `features` of only the codes that occur, sorted by `owner`."""
    per_code = features.shape[1]
    rows = code[:, None] * per_code + torch.arange(per_code, device=code.device)
    offsets = torch.searchsorted(owner, torch.arange(owners + 1, device=code.device)) * per_code
    return bag(table, rows.flatten(), offsets, features.flatten())


def bag(table: Table, ids: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the rows of `ids` between each two neighbouring `offsets`."""
    rows: Tensor = table.weight
    if isinstance(table, DistEmbedding):
        distinct, ids = ids.unique(return_inverse=True)
        rows = table(distinct)
    return nn.functional.embedding_bag(
        ids, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
