"""What a user does with saved files. A release runs this to record its values, and the tests run it again.

The stored pickles name the classes here, and the stored values follow from this code. So add to it, and change nothing.
"""

from functools import partial

import polars as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddpx import ContrastiveModule, DistEmbedding, RetrievalMetrics
from lightning_ddpx.meds import MEDSContrastiveModule, MEDSDataModule, load_encoder
from tests.cli.conftest import command_here
from tests.package import WEIGHTS_ONLY
from tests.ranks import rank
from tests.trainer.jobs import lightnings_trainer

# Not random, since a generator's stream is no promise of torch's.
ROWS = torch.arange(96, dtype=torch.float64).square().sin().view(24, 4)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
MEDS_RUN = [
    "data.root=cohort",
    "data.cache_dir=cache",
    "data.batch_size=6",
    "experiment=exact",
    "model.encoder.width=4",
    "model.projection_width=4",
    "model.scheduler.total_steps=6",
    "trainer.devices=1",
]


class Towers(ContrastiveModule):
    def __init__(self, table=None, norm=False, **options):
        super().__init__(**options)
        middle = nn.BatchNorm1d(5) if norm else nn.Identity()
        self.encoder = nn.Sequential(nn.Linear(4, 5, bias=False), middle, nn.Tanh(), nn.Linear(5, 3))
        self.table = table

    def encode(self, rows):
        a, b = self.encoder(ROWS[rows]), self.encoder(ROWS[rows] + ROWS[rows - 1] / 2)
        return (a, b) if self.table is None else (a + self.table(rows % 7), b)


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def fit(model, strategy=None, ckpt_path=None, **options):
    """Two steps an epoch, on however many ranks there are."""
    job = lightnings_trainer(strategy if world_size() > 1 else "auto", **options)
    loader = DataLoader(range(24), 12 // world_size())
    job.fit(model, loader, loader, ckpt_path=ckpt_path, **WEIGHTS_ONLY)
    return job


def scores_of(job):
    return {name: value.double() for name, value in job.callback_metrics.items() if name.startswith("val_")}


def use_pickle(path, cohort, cache):
    """Open a pickled module, embed with it, and train it."""
    module = torch.load(str(path).format(rank=rank()), weights_only=False)
    if isinstance(module, RetrievalMetrics):
        module.update(ROWS[12:][rank() :: world_size()], ROWS[12:][rank() :: world_size()].tanh().roll(1, 1))
        return module.compute()
    if isinstance(module, Towers):
        return _use_towers(module)
    if isinstance(module, DistEmbedding):
        return _use_table(module)
    if isinstance(module, nn.Sequential):
        return _use_network(module)
    data = MEDSDataModule(cohort, batch_size=6, max_events=32, cache_dir=cache)
    return _use_meds_module(module, data) if isinstance(module, MEDSContrastiveModule) else _embed(module, data)


def _use_towers(model):
    with torch.no_grad():
        views = model.eval().encode(torch.arange(5))
    job = fit(model.train(), max_epochs=1, sync_batchnorm=world_size() > 1)
    return {"views": views, "weights": model.state_dict(), "scores": scores_of(job)}


def _use_table(table):
    ids = torch.tensor([[6, 0], [3, 3]])
    with torch.no_grad():
        before = table(ids)
    optimizer = SGD(table.parameters())
    table(torch.arange(6)[rank() :: world_size()]).square().mean().backward()
    optimizer.step()
    with torch.no_grad():
        return {"before": before, "after": table(ids), "weights": table.state_dict()}


def _use_network(network):
    """Its batch norm is synchronised, so each rank's rows come out as they would in the whole batch."""
    total = network(ROWS[rank() :: world_size()]).pow(3).sum(0)
    total.sum().backward()
    gradient = network[0].weight.grad
    return {"total": _sum_of_ranks(total.detach()), "gradient": _sum_of_ranks(gradient), "state": network.state_dict()}


def _sum_of_ranks(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


@torch.no_grad()
def _embed(encoder, data):
    return encoder.eval()(next(iter(data.train_dataloader()))["a"])


def _use_meds_module(model, data):
    batch = next(iter(data.train_dataloader()))
    with torch.no_grad():
        before = model.eval().encode(batch)
    job = lightnings_trainer(
        None if world_size() > 1 else "auto", max_steps=2, limit_val_batches=0, precision="64-true"
    )
    job.fit(model.train(), data)
    with torch.no_grad():
        return {"before": before, "after": model.eval().encode(batch)}


def new_towers(table):
    return Towers(DistEmbedding(shape=(7, 3)) if table else None, optimizer=partial(torch.optim.AdamW, lr=0.03))


def resume(path, table, shard_optimizer):
    job = fit(model := new_towers(table), {"shard_optimizer": shard_optimizer}, path, max_epochs=2)
    return {"weights": model.state_dict(), "scores": scores_of(job), "steps": job.global_step}


def resume_meds(cwd):
    """`cwd` holds `cohort` and `meds.ckpt`, as it does for the next two."""
    command_here(cwd, *MEDS_RUN, "trainer.max_epochs=2", "ckpt_path=meds.ckpt", "output_dir=resumed")
    checkpoint = torch.load(cwd / "resumed/checkpoints/last.ckpt", weights_only=True)
    return {name: checkpoint[name] for name in ("state_dict", "global_step", "callbacks")}


def embed_meds(cwd):
    command_here(cwd, "task=embed", *MEDS_RUN[:2], "trainer.devices=1", "ckpt_path=meds.ckpt", "output_dir=embedded")
    table = pl.read_parquet(cwd / "embedded/embeddings.parquet")
    return {"subjects": table["subject_id"].to_list(), "embeddings": torch.tensor(table["embedding"].to_list())}


def load_meds_encoder(cwd):
    encoder, vocabulary = load_encoder(cwd / "meds.ckpt")
    return _embed(encoder, MEDSDataModule(cwd / "cohort", batch_size=6, vocabulary=vocabulary, cache_dir=cwd / "cache"))
