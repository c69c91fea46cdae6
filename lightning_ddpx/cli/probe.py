"""`task=probe`: how well the embeddings predict a label, beside the baselines."""

from pathlib import Path
from typing import Any

from lightning_ddpx.cli.encoding import prepare_encoding
from lightning_ddpx.cli.exits import user_errors
from lightning_ddpx.cli.outputs import PROBE_MODEL
from lightning_ddpx.cli.overrides import Given
from lightning_ddpx.cli.pictures import draw_scores
from lightning_ddpx.cli.reports import finish, print_scores, write_report
from lightning_ddpx.cli.settings import build_section
from lightning_ddpx.meds.provenance import PROBING
from lightning_ddpx.meds.supervised.head import write_model, write_predictions
from lightning_ddpx.meds.supervised.probe import Probe
from lightning_ddpx.meds.supervised.task import Task, splits_to_use


def probe(settings: dict[str, Any], given: Given) -> None:
    with user_errors():
        if settings["data"]["labels"] is None:
            raise ValueError("task=probe needs data.labels, the folder of one task's MEDS label files.")
        plan = build_section(settings, "probe", Probe, seed=settings["seed"])
        job = prepare_encoding(settings, given, splits_to_use(plan.held_out))
        task = Task(job.windows.table, job.windows.label_column, splits_to_use(plan.held_out), job.labels)
    report, embeddings = job.begin(), job.run("pretrained", "untrained")
    if not job.trainer.is_global_zero:
        return
    print("Fitting the probes and the baselines", flush=True)
    summaries = plan.summaries(job.windows)
    report |= {"classes": task.target.classes, "results": [], "constant": []}
    for fraction in sorted(set(plan.fractions)):
        subsets = task.subsets(fraction, plan.draws, plan.seed)
        fits = plan.fit(task, subsets, embeddings, summaries)
        results, constant = plan.compare(task, fits, subsets, fraction)
        report["results"] += results
        report["constant"] += constant
    report["warnings"] += job.check_encoder() + task.warnings() + plan.check_penalties(report["results"])
    print_scores(report)

    folder, kept = Path(settings["output_dir"]), fits["pretrained"][0]  # of the largest fraction
    assert kept.head is not None
    encoder, stage = job.encoders["pretrained"], job.stage(PROBING)
    write_model(folder / PROBE_MODEL, job.source, encoder, kept.head, job.windows, task, subsets[0], stage)
    for split in task.scored_splits:
        rows, inputs = task.rows[split], {key: report[key] for key in ("labels", "checkpoint", "warnings")}
        write_predictions(
            folder / f"predictions/{split}.parquet", task.table[rows], task.target, kept.outputs[rows], inputs
        )
    draw_scores(folder / "probe.png", report, task.scored_splits[-1])
    write_report(settings, report)
    stale = [] if plan.held_out else ["predictions/held_out.parquet"]
    if not plan.held_out:
        print("\nheld_out was not scored. Once every choice is made, add probe.held_out=true.")
        if (folder / stale[0]).exists():
            print(f"{folder / stale[0]} is from an earlier probe.")
    finish(settings, report["warnings"], stale)
