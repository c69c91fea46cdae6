"""`task=finetune`: train an encoder and a head on labels, and score them beside the baselines."""

from pathlib import Path
from typing import Any

from lightning_ddpx.cli.assemble import FACTS, check_limits
from lightning_ddpx.cli.divergence import diverged_at
from lightning_ddpx.cli.encoding import Encoding, prepare_encoding
from lightning_ddpx.cli.exits import exit_if_terminated, exit_together, user_errors
from lightning_ddpx.cli.outputs import BEST_MODEL, FINETUNING_STATE, describe_changes
from lightning_ddpx.cli.overrides import Given
from lightning_ddpx.cli.pictures import draw_scores
from lightning_ddpx.cli.reports import finish, print_scores, write_report
from lightning_ddpx.cli.restarts import require_checkpointing
from lightning_ddpx.cli.resume import differences, refuse_unasked
from lightning_ddpx.cli.settings import build_section
from lightning_ddpx.meds.checkpoint import read_plain_data
from lightning_ddpx.meds.provenance import FINETUNING
from lightning_ddpx.meds.supervised.calibration import calibrate
from lightning_ddpx.meds.supervised.finetuning import FORMAT_VERSION, Finetuning, FinetuningModule
from lightning_ddpx.meds.supervised.head import write_model
from lightning_ddpx.meds.supervised.learners import Fit
from lightning_ddpx.meds.supervised.probe import Probe
from lightning_ddpx.meds.supervised.task import Task, splits_to_use
from lightning_ddpx.trainer.private.versions import loading_options

_DEFAULT_EPOCHS = 100


def finetune(settings: dict[str, Any], given: Given) -> None:
    folder, data = Path(settings["output_dir"]), settings["data"]
    with user_errors():
        if data["labels"] is None:
            raise ValueError("task=finetune needs data.labels, the folder of one task's MEDS label files.")
        plan = build_section(settings, "finetune", Finetuning)
        scoring = build_section(settings, "probe", Probe, seed=settings["seed"])
        _set_schedule(settings["trainer"], given)
        job = prepare_encoding(settings, given, splits_to_use(plan.held_out))
        task = Task(job.windows.table, job.windows.label_column, splits_to_use(plan.held_out), job.labels)
        loading = {"batch_size": data["batch_size"], "num_workers": data["num_workers"], "seed": settings["seed"]}
        identity = job.identity()
        record = {"config": job.settings, "identity": identity}
        module = FinetuningModule(job.encoders["pretrained"], job.windows, task, plan, **loading, record=record)
        check_limits(job.trainer, *module.batch_counts())
        state = _find_state(job.settings, identity, given.typed)
    report = job.begin()
    choice = _train(job, module, state)
    job.encoders["finetuned"] = module.best.encoder
    embeddings = job.run("finetuned")["finetuned"]
    if not job.trainer.is_global_zero:
        return

    head = module.best.head()
    head = head.calibrated(calibrate(task.target, head(embeddings[task.tuning]), task.truth[task.tuning]))
    stage = job.stage(FINETUNING)
    write_model(folder / BEST_MODEL, job.source, module.best.encoder, head, job.windows, task, module.used, stage)
    print(f"\nKept the {choice['weights']} weights of step {choice['step']:,}, which had the lowest loss on tuning")
    fits = {"finetuned": [Fit(head(embeddings))]}
    if plan.baselines:
        print("Fitting the baselines", flush=True)
        fits |= scoring.fit(task, [module.used], {}, scoring.summaries(job.windows))
    results, constant = scoring.compare(task, fits, [module.used], plan.fraction)
    report |= {"classes": task.target.classes, "results": results, "constant": constant}
    report |= {"kept": choice, "history": module.history}
    report["warnings"] += job.check_encoder() + task.warnings() + scoring.check_penalties(results)
    if choice["step"] == module.history[-1]["step"]:
        report["warnings"].append("The tuning loss was still falling at the end. A longer run may score better.")
    print_scores(report)
    draw_scores(folder / "finetune.png", report, task.scored_splits[-1])
    write_report(settings, report)
    if not plan.held_out:
        print(f"\nheld_out was not scored. Once every choice is made, run task=predict with {BEST_MODEL}.")
    finish(settings, report["warnings"])


def _set_schedule(trainer: dict[str, Any], given: Given) -> None:
    if trainer["max_epochs"] is None and trainer["max_steps"] == -1:
        trainer["max_epochs"] = max(_DEFAULT_EPOCHS, trainer["min_epochs"] or 0)
    # An experiment checks seldom to save time in pre-training, but here the best epoch would slip through.
    if given.source_of("trainer.check_val_every_n_epoch").startswith("experiment="):
        trainer["check_val_every_n_epoch"] = 1
    if trainer["limit_val_batches"] == 0 or trainer["barebones"]:
        raise ValueError("task=finetune chooses its weights on tuning, so it needs validation and its logs.")


def _find_state(settings: dict[str, Any], identity: dict[str, Any], typed: set[str]) -> Path | None:
    """The file that `resume=auto` goes on from, if it is there."""
    if not settings.get("resume"):
        return None
    require_checkpointing(settings)
    if not (path := Path(settings["output_dir"], FINETUNING_STATE)).exists():
        return None
    saved = read_plain_data(path)["finetuning"]
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {saved['format_version']}. Upgrade lightning_ddpx to read it.")
    if changes := describe_changes(saved["identity"], identity):
        raise ValueError(
            f"resume=auto would go on from {path}, which has {changes}. To go on, repeat the inputs and overrides of "
            "its run. To start afresh, leave resume out or give another output_dir."
        )
    refuse_unasked(differences(saved["config"], settings), typed)
    return path


def _train(job: Encoding, module: FinetuningModule, state: Path | None) -> dict[str, Any]:
    trainer = job.trainer
    if state and trainer.is_global_zero:
        print(f"Resuming {state}", flush=True)
    # Lightning converts only within the ranks, and after loading. Both would round float64 weights to float32.
    trainer.precision_plugin.convert_module(module)
    trainer.fit(module, ckpt_path=state, **loading_options(trainer, weights_only=True))
    exit_if_terminated(trainer)
    trainer.loggers = []  # or predicting would begin another log
    if trainer.is_global_zero:
        Path(job.settings["output_dir"], FACTS).unlink(missing_ok=True)
    if (step := diverged_at(trainer)) is not None:
        message = f"training diverged: by step {step:,} the weights or val_loss were NaN or infinite."
        raise exit_together(trainer, f"{message} Try a lower finetune.encoder_lr or finetune.head_lr.")
    if (choice := module.choice()) is None:
        message = "training ended before tuning was first scored, so there are no weights to choose."
        raise exit_together(trainer, f"{message} Train for an epoch or more, or set trainer.val_check_interval.")
    return choice
