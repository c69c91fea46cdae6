"""`task=probe`: how well the embeddings predict a label, beside two baselines."""

import json
from pathlib import Path
from typing import Any

from lightning_ddpx.cli.embed import prepare_encoding
from lightning_ddpx.cli.exits import user_errors
from lightning_ddpx.cli.inputs import list_outputs
from lightning_ddpx.cli.pictures import draw_comparison
from lightning_ddpx.cli.settings import build, check_types
from lightning_ddpx.meds.summaries import summarise_codes
from lightning_ddpx.run.atomic import write_text

FORMAT_VERSION = 1
_OTHER_SPLIT = (
    "The checkpoint does not record this folder's train split as the one that it was pre-trained on. Unless this is "
    "another cohort, the encoder may have seen the subjects scored here, and the scores may be too high."
)


def probe(settings: dict[str, Any], given: set[str]) -> None:
    from lightning_ddpx.meds.probe import write_predictions  # scikit-learn takes a second to load

    with user_errors():
        if settings["data"]["labels"] is None:
            raise ValueError("task=probe needs data.labels, the folder of one task's MEDS label files.")
        node = {"_target_": "lightning_ddpx.meds.probe.Probe", **settings["probe"]}
        check_types(node, "probe.")
        plan = build("probe", node, seed=settings["seed"])
        job = prepare_encoding(settings, given, plan.splits)
        table = job.windows.table
        plan.check_labels(table, settings["data"]["labels"])
    facts, features = job.begin(), job.run("pretrained", "untrained")
    if not job.trainer.is_global_zero:
        return
    print("Fitting the probes", flush=True)
    features["summaries"] = summarise_codes(job.windows, plan.summary_codes)
    results, probabilities = plan.compare(features, table)

    output_dir, written = Path(settings["output_dir"]), [f"predictions/{split}.parquet" for split in probabilities]
    _print_report(results, plan.splits[1:])
    for name, (split, probability) in zip(written, probabilities.items(), strict=True):
        write_predictions(output_dir / name, table.filter(split=split), probability)
    draw_comparison(output_dir / "probe.png", results, plan.splits[-1])
    warnings = [] if job.same_train_split else [_OTHER_SPLIT]
    report = {"format_version": FORMAT_VERSION, "warnings": warnings, **facts, "results": results}
    write_text(output_dir / "probe.json", json.dumps(report, indent=2) + "\n")
    if not plan.held_out and (stale := output_dir / "predictions" / "held_out.parquet").exists():
        print(f"\n{stale} is from an earlier probe.")
    for warning in warnings:  # beside the scores, where it cannot scroll away
        print(f"\nWARNING: {warning}")
    list_outputs(output_dir, "probe.json", "probe.png", *written, "probe_config.yaml")


def _print_report(results: list[dict[str, Any]], splits: list[str]) -> None:
    def cell(score: dict[str, float], sign: str = "") -> str:
        return f"{score['value']:{sign}.3f} ({score['low']:{sign}.3f} to {score['high']:{sign}.3f})"

    for split in splits:
        print(f"\n{split}, with 95% intervals" + (" (optimistic: it chose the penalty)" if split == "tuning" else ""))
        print(f"{'labels':>8}  {'features':<12}{'AUROC':<24}{'AUPRC':<24}pretrained's lead in AUROC")
        for result in results:
            if result["split"] == split:
                lead = cell(result["lead"]["auroc"], "+") if "lead" in result else ""
                scores = f"{cell(result['auroc']):<24}{cell(result['auprc']):<24}{lead}"
                print(f"{result['labels']:>8,}  {result['features']:<12}{scores}".rstrip())
    if "held_out" not in splits:
        print("\nheld_out was not scored. Once every choice is made, add probe.held_out=true.")
