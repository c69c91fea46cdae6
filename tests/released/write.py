"""Records a release: python -m tests.released.write tests/released/VERSION

Run it once, on the release's commit, and commit the folder. The tests find it, and it is never written again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torchmetrics import SumMetric

import lightning_ddpx
from lightning_ddpx import ClipLoss, DDPXStrategy, DistEmbedding, NTXentLoss, RetrievalMetrics, SigLipLoss, functional
from lightning_ddpx.meds import (
    MEDSContrastiveModule,
    MEDSDataModule,
    PooledEncoder,
    TripletTransformer,
    warmup_cosine,
    write_synthetic_cohort,
)
from tests.cli.conftest import command_here
from tests.ranks import Ranks, rank
from tests.released import births, interface, uses
from tests.released.uses import ROWS, SGD, Towers

CONFIGS = Path(lightning_ddpx.__file__).parent.parent / "configs"


def write_interface(folder):
    names = {name: interface.describe(interface.find(name)) for name in interface.public_names()}
    # Its ** takes three of torch's arguments and refuses all others, so naming the three would break no call.
    names["lightning_ddpx:DDPXStrategy"].remove("VAR_KEYWORD needless")
    described = {
        "names": names,
        "strategies": interface.registered_strategies(),
        "strategy_attributes": interface.strategy_attributes(DDPXStrategy()),
    }
    (folder / "interface.json").write_text(json.dumps(described, indent=1) + "\n")


def write_configs(folder, scratch):
    files = sorted(path.relative_to(CONFIGS) for path in CONFIGS.glob("*/**/*.yaml"))
    choices = [f"{path.parent.as_posix()}={path.stem}" for path in files]
    settings = {choice: interface.settings_with(choice, scratch) for choice in choices}
    common = set.intersection(*map(set, settings.values()))
    described = {
        "common_keys": sorted(common),
        "choices": {choice: sorted(keys.keys() - common) for choice, keys in settings.items()},
        "targets": sorted({one[key] for one in settings.values() for key in one if key.endswith("_target_")}),
    }
    (folder / "configs.json").write_text(json.dumps(described, indent=1) + "\n")


def write_meds_checkpoint(folder, scratch):
    """It stops after the first of the second epoch's three steps."""
    command_here(scratch, *uses.MEDS_RUN, "trainer.max_steps=4", "output_dir=run")
    checkpoint = torch.load(scratch / "run/checkpoints/last.ckpt", weights_only=True)
    # The command records its output folder in full. Nothing else in the file is changed.
    config = json.dumps(checkpoint["meds"]["config"]).replace(f"{scratch}/", "")
    checkpoint["meds"]["config"] = json.loads(config)
    torch.save(checkpoint, scratch / "meds.ckpt")
    shutil.copy(scratch / "meds.ckpt", folder)


def write_checkpoint(path, table, shard_optimizer):
    torch.manual_seed(0)
    uses.fit(uses.new_towers(table), {"shard_optimizer": shard_optimizer}, max_epochs=1).save_checkpoint(path)


def modules_of_one_process(vocabulary):
    yield "clip", Towers(loss=ClipLoss())
    yield "ntxent", Towers(loss=NTXentLoss(learn_temperature=True), optimizer=SGD, micro_batch_size=4)
    yield "siglip", Towers(loss=SigLipLoss(), optimizer=SGD)
    yield "retrieval", RetrievalMetrics(ks=(1, 3))

    yield "table_unread", DistEmbedding(shape=(7, 3), padding_idx=0, name="codes")
    yield "table_unread_from_tensor", DistEmbedding(ROWS[:7].clone(), round_robin_size=2, sparse=True)
    for name, cache_policy in (("table_filled", None), ("table_with_cache", 3)):
        table = DistEmbedding(ROWS[:7].clone(), cache_policy=cache_policy)
        with torch.no_grad():
            table(torch.arange(4))
        yield name, table

    size = len(vocabulary)
    for layout, sharded in (("plain", False), ("sharded", True)):
        encoders = {
            "pooled": PooledEncoder(size, width=3, sharded=sharded),
            "transformer": TripletTransformer(size, width=4, layers=1, heads=2, dropout=0.0, sharded=sharded),
        }
        for name, encoder in encoders.items():
            options = {"projection_width": 3, "optimizer": SGD, "scheduler": warmup_cosine}
            yield f"meds_module_{name}_{layout}", MEDSContrastiveModule(encoder, vocabulary, **options)
    yield "meds_encoder_pooled_sharded", PooledEncoder(size, width=2, sharded=True)
    yield "meds_encoder_transformer_plain", TripletTransformer(size, width=2, layers=1, heads=1)


def pickle_during_a_fit(folder):
    """The strategy has then replaced the metric's sync."""
    model = Towers(optimizer=SGD)
    model.total = SumMetric()
    model.on_train_end = lambda: rank() or torch.save(model.total, folder.parent / "metric_during_a_fit.pt")
    uses.fit(model, max_epochs=1)


def pickle_on_ranks(folder):
    torch.manual_seed(0)
    wrapper = functional.to(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), rank(), device="cpu")
    wrapper(ROWS[rank() :: 2]).sum().backward()
    wrapper.close()
    fitted = Towers(norm=True, optimizer=SGD, micro_batch_size=12)
    uses.fit(fitted, {"shard_optimizer": True}, sync_batchnorm=True, max_epochs=1)
    if rank() == 0:
        torch.save(wrapper.module, folder / "sync_batch_norm.pt")
        torch.save(fitted, folder / "after_a_fit.pt")

    pickle_during_a_fit(folder)

    # A table that has been split holds one rank's rows, and its cache another's.
    split = Towers(DistEmbedding(shape=(7, 3), cache_policy=2), optimizer=SGD)
    uses.fit(split, max_epochs=1)
    torch.save(split, folder / f"split_table.rank{rank()}.pt")


def write_files(folder, scratch, ranks):
    cohort, cache = write_synthetic_cohort(scratch / "cohort", subjects=20), scratch / "cache"
    shutil.copytree(cohort, folder / "cohort", ignore=shutil.ignore_patterns("labels"))
    write_meds_checkpoint(folder, scratch)
    values = {use.__name__: use(scratch) for use in (uses.resume_meds, uses.embed_meds, uses.load_meds_encoder)}

    for name, table, shard_optimizer in (("sharded_optimizer.ckpt", False, True), ("table.ckpt", True, False)):
        ranks.run(write_checkpoint, folder / name, table, shard_optimizer)
        values[name] = ranks.run(uses.resume, folder / name, table, shard_optimizer)[0]

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    (pickles := folder / "pickles").mkdir()
    for name, module in modules_of_one_process(MEDSDataModule(cohort, cache_dir=cache).vocabulary):
        torch.save(module, pickles / f"{name}.pt")
    ranks.run(pickle_on_ranks, pickles)
    for path in sorted(pickles.iterdir()):
        if ".rank" not in path.name:
            values[path.name] = uses.use_pickle(path, cohort, cache)
    values["split_table"] = ranks.run(uses.use_pickle, pickles / "split_table.rank{rank}.pt", cohort, cache)[0]
    torch.save(values, folder / "values.pt")


def main(folder):
    folder.mkdir()
    ranks = Ranks(2)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        try:
            write_interface(folder)
            write_configs(folder, scratch)
            write_files(folder, scratch, ranks)
            births.write(folder, scratch / "births", command_here)
        finally:
            ranks.stop()


if __name__ == "__main__":
    from tests.released import write  # under this name the ranks can find its functions

    write.main(Path(sys.argv[1]).resolve())
