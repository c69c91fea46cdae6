"""`task=pretrain`: score, train, score again, and report."""

import json
import math
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ddpx.cli.assemble import (
    CHECKPOINT,
    CURVES,
    FACTS,
    build_data,
    build_model,
    build_trainer,
    check_schedule,
)
from lightning_ddpx.cli.divergence import diverged_at
from lightning_ddpx.cli.exits import exit_if_terminated, exit_together, user_errors
from lightning_ddpx.cli.inputs import as_path, begin_output, data_root, list_outputs, seed
from lightning_ddpx.cli.outputs import RESULTS
from lightning_ddpx.cli.overrides import Given
from lightning_ddpx.cli.reports import print_warnings
from lightning_ddpx.cli.restarts import find_checkpoint
from lightning_ddpx.cli.resume import check_changes, check_resumable, follow_checkpoint
from lightning_ddpx.meds import MEDSDataModule
from lightning_ddpx.meds.cache import open_store
from lightning_ddpx.meds.checkpoint import read_checkpoint, saved_vocabulary
from lightning_ddpx.meds.provenance import stages_of
from lightning_ddpx.meds.transfer import take_weights, vocabulary_for
from lightning_ddpx.run.atomic import write_text
from lightning_ddpx.trainer.private.versions import loading_options

SUMMARY = "summary.json"
_FROM_CHECKPOINT = [name for names in RESULTS.values() for name in names]
# summary.json has the rest.
_SHOWN = ("val_loss", "val_recall_at_1", "val_recall_at_10", "val_mrr", "val_alignment", "val_uniformity")


def pretrain(settings: dict[str, Any], given: Given) -> None:
    output_dir = Path(settings["output_dir"])
    with user_errors():
        ckpt_path = find_checkpoint(settings)
        settings["ckpt_path"] = ckpt_path and str(ckpt_path)
        seed(settings["seed"])
        checkpoint = read_checkpoint(ckpt_path) if ckpt_path else None
        if checkpoint:
            follow_checkpoint(settings, checkpoint, given)
        trainer = build_trainer(settings)
        if settings.get("init_from") is None:
            data, origin = build_data(settings), ""
            model = build_model(settings, data)
        else:
            data, model, origin = _from_other_run(settings, given)
        check_schedule(settings, trainer, data)
        changes = ""
        if checkpoint:
            check_resumable(checkpoint, settings, trainer, model, data)
            changes = check_changes(checkpoint["meds"]["config"], settings, given.typed)
        del checkpoint
        if trainer.is_global_zero:
            _begin_output(output_dir, settings, ckpt_path, changes)
            if origin and not ckpt_path:
                print(origin, flush=True)
    data.setup("fit")  # says what was read; left to spawned ranks, it would do so at every launch

    # A restart is a part of one run, whose `before` is the untrained model's.
    before = _score(trainer, model, data, None if settings.get("resume") else ckpt_path)
    # Before 2.6 Lightning would unpickle anything, but `read_checkpoint` has refused such a file.
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path, **loading_options(trainer, weights_only=True))
    exit_if_terminated(trainer)
    if (step := diverged_at(trainer)) is not None:
        (output_dir / FACTS).unlink(missing_ok=True)
        raise exit_together(
            trainer,
            f"training diverged: by step {step:,} the weights or val_loss were NaN or infinite. They were not saved, "
            f"so any {output_dir / CHECKPOINT} is from before. Try a lower model.optimizer.lr.",
        )
    after = _score(trainer, model, data, None)

    if trainer.is_global_zero:
        facts = json.loads((output_dir / FACTS).read_text())
        (output_dir / FACTS).unlink()
        summary = {**facts, "val_loss": None, **_finite(after), "before": _finite(before), "data": data.counts}
        summary["warnings"] = data.warnings
        write_text(output_dir / SUMMARY, json.dumps(summary, indent=2) + "\n")
        _print_report(before, after)
        print_warnings(data.warnings)
        list_outputs(output_dir, CHECKPOINT, SUMMARY, CURVES, "config.yaml", "logs", "synthetic_meds")


def _from_other_run(settings: dict[str, Any], given: Given) -> tuple[MEDSDataModule, LightningModule, str]:
    """The data and the model of a run with `init_from`, and what to say of them."""
    path = settings["init_from"] = str(as_path(settings["init_from"]))
    if Path(path) == Path(settings["output_dir"], CHECKPOINT):
        raise ValueError(f"This run would replace its own init_from, {path}. Give another output_dir.")
    source = read_checkpoint(path)
    follow_checkpoint(settings, source, given)
    cohorts = open_store(data_root(settings), settings["data"]["cache_dir"]).fit_vocabulary()
    data = build_data(settings, vocabulary=vocabulary_for(source, cohorts))
    data.seen[:0] = stages_of(source["meds"])
    model = build_model(settings, data)
    try:
        fresh = take_weights(model, source)
    except ValueError as error:
        raise ValueError(f"init_from={path}: {error}") from error
    known = saved_vocabulary(source).codes
    origin = (
        f"Starting from the weights of {path}. It knows {len(set(known) & set(cohorts.codes)):,} of this cohort's "
        f"{len(cohorts.codes):,} codes, and {len(data.vocabulary.codes) - len(known):,} are added"
    )
    return data, model, origin + (f". These start afresh: {', '.join(fresh)}" if fresh else "")


def _begin_output(output_dir: Path, settings: dict[str, Any], ckpt_path: Path | None, changes: str) -> None:
    begin_output(settings, "config.yaml")
    # An earlier run's summary must not be taken for this one's.
    (output_dir / SUMMARY).unlink(missing_ok=True)
    if ckpt_path:
        print(f"Resuming {ckpt_path}" + (f", which had {changes}" if changes else ""), flush=True)
    elif (output_dir / CHECKPOINT).exists():
        print(f"Starting afresh: {output_dir / CHECKPOINT} will be replaced. To go on, set resume=auto.", flush=True)
    if stale := [name for name in _FROM_CHECKPOINT if (output_dir / name).exists()]:
        print(f"From an earlier checkpoint, and not updated by this run: {', '.join(stale)}", flush=True)


def _score(trainer: Trainer, model: LightningModule, data: MEDSDataModule, ckpt_path: Path | None) -> dict[str, float]:
    if trainer.limit_val_batches == 0:
        return {}
    # Under spawn each call has new processes, and each would start a log of its own.
    loggers, trainer.loggers = trainer.loggers, []
    options = loading_options(trainer, weights_only=True)
    results = trainer.validate(model, datamodule=data, ckpt_path=ckpt_path, verbose=False, **options)
    trainer.loggers = loggers
    exit_if_terminated(trainer)
    return dict(results[0]) if results else {}


def _finite(scores: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def _print_report(before: dict[str, float], after: dict[str, float]) -> None:
    if after:
        print(f"\n{'tuning split':<18}{'before':>10}{'after':>10}")
    for name in _SHOWN:
        if name in after:
            print(f"{name:<18}{before.get(name, math.nan):>10.4f}{after[name]:>10.4f}")
