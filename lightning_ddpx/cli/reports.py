"""What the tasks print, and store as JSON, once they have scores."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_ddpx.cli.inputs import list_outputs
from lightning_ddpx.cli.outputs import outputs_of
from lightning_ddpx.run.atomic import write_text

FORMAT_VERSION = 1
METRIC_NAMES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "accuracy": "accuracy",
    "brier": "Brier",
    "r2": "R2",
    "rmse": "RMSE",
    "mae": "MAE",
}
"""Those that are shown, in order. The reports hold more."""


def shown_metrics(result: Mapping[str, Any]) -> list[str]:
    return [metric for metric in METRIC_NAMES if metric in result][:3]


def print_scores(report: Mapping[str, Any], optimistic: bool = True) -> None:
    """`optimistic` says whether the report's models made their choices on its `tuning` rows."""
    results = sorted([*report["results"], *report["constant"]], key=lambda result: result["labels"])
    metrics = shown_metrics(results[0])
    print(f"\nLabels: {report['labels']}\nCheckpoint: {report['checkpoint'] or 'none, so from scratch'}")
    for split in dict.fromkeys(result["split"] for result in results):
        caveat = " (optimistic: every choice was made on it)" if split == "tuning" and optimistic else ""
        print(f"\n{split}, with 95% intervals{caveat}")
        lead = f"{results[0]['features']}'s lead in {METRIC_NAMES[metrics[0]]}"
        rows = [["labels", "features", *(METRIC_NAMES[metric] for metric in metrics), lead]]
        for result in (result for result in results if result["split"] == split):
            lead = _cell(result["lead"][metrics[0]], "+") if "lead" in result else ""
            rows.append([f"{result['labels']:,}", result["features"], *(_cell(result[name]) for name in metrics), lead])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for first, *others in rows:
            print("  ".join([first.rjust(widths[0] + 2), *map(str.ljust, others, widths[1:])]).rstrip())


def write_report(settings: Mapping[str, Any], report: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **report}, indent=2)
    write_text(Path(settings["output_dir"], f"{settings['task']}.json"), text + "\n")


def print_warnings(warnings: Sequence[str]) -> None:
    """Call it last, beside the scores, where they cannot scroll away."""
    for warning in warnings:
        print(f"\nWARNING: {warning}")


def finish(settings: Mapping[str, Any], warnings: Sequence[str], stale: Sequence[str] = ()) -> None:
    print_warnings(warnings)
    list_outputs(Path(settings["output_dir"]), *(name for name in outputs_of(settings["task"]) if name not in stale))


def _cell(score: Mapping[str, float | None], sign: str = "") -> str:
    if None in score.values():
        return "undefined"
    return f"{score['value']:{sign}.3f} ({score['low']:{sign}.3f} to {score['high']:{sign}.3f})"
