"""Whole jobs, with the kernels and the compiler that only a real GPU has."""

import json
from functools import partial

import polars as pl
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

from lightning_ddpx.meds import write_synthetic_cohort
from tests.cli.conftest import Run, command
from tests.gpu.devices import on_cpu
from tests.oracles import assert_same, randn
from tests.package import ContrastiveModule, DDPStrategy
from tests.programs import Program
from tests.ranks import as_another_host, free_port, rank
from tests.trainer.jobs import Regression, deal, own, sgd, steps_of, train_alone, trainer


class Convolutions(Regression):
    def __init__(self, norm):
        super().__init__(seed=0)
        norms = [nn.BatchNorm2d(16) if norm else nn.Identity() for _ in range(2)]
        convolutions = nn.Conv2d(3, 16, 3), norms[0], nn.GELU(), nn.Conv2d(16, 16, 3), norms[1], nn.GELU()
        self.body = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(1024, 512), nn.GELU(), nn.Linear(512, 640))
        self.head = nn.Linear(640, 1)

    def training_step(self, images, index):
        return (self.head(self.body(images)).float() - images.mean((1, 2, 3))[:, None] * 20).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.5)


def distance_from_ddp(strategy, precision, norm=False, compiles=None):
    """Between the final weights, as a share of how far they have moved."""
    torch.set_default_dtype(torch.float32)
    batches, weights = [randn(16, 3, 12, 12, seed=2 * step + rank()).float() for step in range(4)], []
    for chosen in (DDPStrategy(ddp_comm_hook=strategy.get("ddp_comm_hook")), {"bucket_size_mb": 1} | strategy):
        model = Convolutions(norm).to(memory_format=torch.channels_last)
        start = torch.cat([one.flatten() for one in model.parameters()])
        job = trainer(chosen, accelerator="cuda", precision=precision, sync_batchnorm=norm)
        is_compiled = compiles and isinstance(chosen, dict)
        job.fit(torch.compile(model, mode=compiles) if is_compiled else model, own({rank(): batches}))
        weights.append(torch.cat([one.flatten() for one in model.parameters()]))
    torch.compiler.reset()
    return ((weights[1] - weights[0]).norm() / (weights[0] - start).norm()).item()


@pytest.mark.parametrize("strategy", [{}, {"shard_optimizer": True}], ids=["whole", "sharded"])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 2e-3), ("16-mixed", 5e-3), ("bf16-mixed", 3e-2)])
def test_each_precision_reaches_the_weights_of_ddp(real_gpus, precision, tolerance, norm, strategy):
    distances = real_gpus(2).run(distance_from_ddp, strategy, precision, norm)
    assert all(distance < tolerance for distance in distances), distances


def test_a_compressing_hook_reaches_the_weights_of_ddp(real_gpus):
    distances = real_gpus(2).run(distance_from_ddp, {"ddp_comm_hook": bf16_compress_hook}, "32-true")
    assert all(distance < 1e-2 for distance in distances), distances


@pytest.mark.parametrize(
    ("mode", "strategy", "norm"),
    [("default", {}, True), ("reduce-overhead", {}, False), ("reduce-overhead", {"shard_optimizer": True}, False)],
    ids=["inductor", "cuda graphs", "cuda graphs, sharded"],
)
def test_a_compiled_model_reaches_the_weights_of_an_eager_one(real_gpus, mode, strategy, norm):
    distances = real_gpus(2).run(distance_from_ddp, strategy, "bf16-mixed", norm, mode)
    assert all(distance < 3e-2 for distance in distances), distances


class SparseTable(Regression):
    def __init__(self):
        super().__init__(seed=0)
        self.table = nn.Embedding(9, 5, sparse=True)

    def forward(self, rows):
        return super().forward(rows) + self.head(self.table(rows % 9)).squeeze(1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def fit_sparse(shards):
    trainer({"shard_optimizer": shards}, accelerator="cuda").fit(model := SparseTable(), own(deal((2, 4))))
    return model.state_dict()


@pytest.mark.parametrize("shards", [False, True])
@pytest.mark.parametrize("group", ["nccl", "gloo"])
def test_sparse_gradients_are_those_of_one_process(real_gpus, group, shards):
    want = train_alone(model := SparseTable(), steps_of(deal((2, 4))), optimizer=model.configure_optimizers())
    assert_same(real_gpus(2, group).run(fit_sparse, shards), [want] * 2)


class Dropping(ContrastiveModule):
    """Without `micro_batch_size` it encodes the same chunks, and keeps their graphs."""

    def __init__(self, micro_batch_size):
        super().__init__(optimizer=sgd, micro_batch_size=micro_batch_size)
        torch.manual_seed(0)
        self.tower = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 8))

    def encode(self, batch):
        views = [(self.tower(chunk), self.tower(chunk)) for chunk in batch.split(3)]
        return tuple(map(torch.cat, zip(*views, strict=True)))


def fit_dropping(micro_batch_size):
    model, batches = Dropping(micro_batch_size), [randn(7 + 3 * rank(), 4, seed=rank() + step) for step in (0, 2)]
    trainer(accelerator="cuda").fit(model, own({rank(): batches}))
    return on_cpu(model.state_dict())


def test_micro_batches_replay_the_gpus_generator(real_gpus):
    assert_same(real_gpus(2).run(fit_dropping, 3), real_gpus(2).run(fit_dropping, None))


def on_two_hosts(folder, *arguments):
    """Each has one GPU, which may be the same."""
    line = ["-m", "lightning_ddpx", *arguments, "trainer.num_nodes=2", "trainer.devices=1"]
    meeting, logs = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}, [folder / "0.log", folder / "1.log"]
    hosts = [
        Program(line, folder, log, meeting | as_another_host(number) | {"NODE_RANK": str(number)})
        for number, log in enumerate(logs)
    ]
    try:
        assert [host.wait() for host in hosts] == [0, 0], [log.read_text() for log in logs]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.parametrize("settings", [[], ["model=transformer", "strategy.shard_optimizer=true"]], ids=str)
def test_the_command_learns_embeds_probes_and_finetunes_in_bfloat16(real_gpus, tmp_path, settings):
    root, run = write_synthetic_cohort(tmp_path / "cohort", subjects=400, seed=3), Run(tmp_path / "run", "")
    common = [f"data.root={root}", f"data.cache_dir={tmp_path / 'cache'}", "trainer=gpu"]
    on_two_hosts(tmp_path, *common, *settings, "trainer.max_epochs=8", "output_dir=run")
    assert run.summary["world_size"] == 2 and run.summary["val_loss"] < run.summary["before"]["val_loss"] - 0.1

    common += [f"data.labels={root / 'labels/outcome'}", f"ckpt_path={run.checkpoint_path}"]
    on_two_hosts(tmp_path, "task=embed", *common, "output_dir=two")
    alone = partial(command, tmp_path, *common, "trainer.devices=1")
    alone("task=probe", "probe.fractions=[1]", "probe.resamples=50", "probe.held_out=true", "output_dir=one")
    results = json.loads((tmp_path / "one/probe.json").read_text())["results"]
    assert all(one["auroc"]["value"] > 0.6 for one in results if one["features"] == "pretrained"), results
    on_two_hosts(tmp_path, "task=finetune", *common, "trainer.max_epochs=8", "output_dir=tuned")
    assert json.loads((tmp_path / "tuned/finetune.json").read_text())["results"][0]["auroc"]["value"] > 0.6
    alone("task=embed", "trainer.accelerator=cpu", "trainer.precision=32-true", "output_dir=cpu")
    got, want = (pl.read_parquet(tmp_path / name / "embeddings.parquet")["embedding"] for name in ("two", "cpu"))
    got, want = torch.tensor(got.to_list()), torch.tensor(want.to_list())
    assert (got - want).norm() < 0.03 * want.norm()
