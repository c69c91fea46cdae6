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
from lightning_ddpx.cli.inputs import begin_output, list_outputs, seed
from lightning_ddpx.cli.restarts import find_checkpoint
from lightning_ddpx.cli.resume import check_changes, check_resumable
from lightning_ddpx.meds import MEDSDataModule
from lightning_ddpx.meds.checkpoint import read_checkpoint
from lightning_ddpx.run.atomic import write_text
from lightning_ddpx.trainer.private.versions import loading_options

SUMMARY = "summary.json"
_FROM_CHECKPOINT = ("embeddings.parquet", "probe.json", "probe.png", "predictions")
# summary.json has the rest.
_SHOWN = ("val_loss", "val_recall_at_1", "val_recall_at_10", "val_mrr", "val_alignment", "val_uniformity")


def pretrain(settings: dict[str, Any], given: set[str]) -> None:
    output_dir = Path(settings["output_dir"])
    with user_errors():
        ckpt_path = find_checkpoint(settings)
        settings["ckpt_path"] = ckpt_path and str(ckpt_path)
        seed(settings["seed"])
        checkpoint = read_checkpoint(ckpt_path) if ckpt_path else None
        trainer = build_trainer(settings)
        data = build_data(settings)
        model = build_model(settings, data)
        check_schedule(settings, trainer, data)
        changes = ""
        if checkpoint:
            check_resumable(checkpoint, settings, trainer, model, data)
            changes = check_changes(checkpoint["meds"]["config"], settings, given)
        del checkpoint
        if trainer.is_global_zero:
            _begin_output(output_dir, settings, ckpt_path, changes)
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
        write_text(output_dir / SUMMARY, json.dumps(summary, indent=2) + "\n")
        _print_report(before, after, output_dir)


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


def _print_report(before: dict[str, float], after: dict[str, float], output_dir: Path) -> None:
    if after:
        print(f"\n{'tuning split':<18}{'before':>10}{'after':>10}")
    for name in _SHOWN:
        if name in after:
            print(f"{name:<18}{before.get(name, math.nan):>10.4f}{after[name]:>10.4f}")
    list_outputs(output_dir, CHECKPOINT, SUMMARY, CURVES, "config.yaml", "logs", "synthetic_meds")
