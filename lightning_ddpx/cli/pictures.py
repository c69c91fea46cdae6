"""The pictures that tasks leave in `output_dir`. They need no display, and matplotlib loads only when one is drawn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightning_ddpx.cli.reports import METRIC_NAMES, shown_metrics
from lightning_ddpx.run.atomic import replacing

_PANELS = {
    "Loss": {"train_loss": "train", "val_loss": "tuning"},
    "Retrieval over the tuning split": {"val_recall_at_1": "recall at 1", "val_recall_at_10": "recall at 10"},
}


def draw_curves(path: Path, curves: Mapping[str, Sequence[Sequence[float]]]) -> None:
    """`curves` holds (step, value) for each metric."""
    with _panels(path, 2) as panels:
        for panel, (title, names) in zip(panels, _PANELS.items(), strict=True):
            for name in filter(curves.get, names):
                marker = "o" if len(curves[name]) < 40 else None
                panel.plot(*zip(*curves[name], strict=True), marker=marker, markersize=3, label=names[name])
            panel.set(title=title, xlabel="optimizer step")
            if panel.lines:
                panel.legend(frameon=False)


def draw_scores(path: Path, report: Mapping[str, Any], split: str) -> None:
    """Two metrics for each model and number of labels, and the calibration of the models with the most labels."""
    results = [result for result in report["results"] if result["split"] == split]
    names = list(dict.fromkeys(result["features"] for result in results))
    with _panels(path, 3) as (*metric_panels, calibration):
        for number, name in enumerate(names):
            mine = [result for result in results if result["features"] == name]
            style = {"color": f"C{number}", "marker": "os^D"[number]}
            x = np.arange(len(mine)) + 0.14 * (number - (len(names) - 1) / 2)
            for panel, metric in zip(metric_panels, shown_metrics(results[0]), strict=False):
                value, low, high = np.array([list(result[metric].values()) for result in mine], float).T
                panel.plot(x, value, linestyle="none", **style)
                panel.vlines(x, low, high, color=style["color"])
                panel.set_xticks(range(len(mine)), [f"{result['labels']:,}" for result in mine])
                panel.set(title=f"{METRIC_NAMES[metric]}, with 95% intervals", xlabel="train labels used")
                panel.set_xlim(-0.5, len(mine) - 0.5)
            points = [(point["predicted"], point["observed"]) for point in mine[-1]["calibration"]]
            calibration.plot(*zip(*points, strict=True), markersize=4, linewidth=1, label=name, **style)
        centre = points[0][0]
        calibration.axline((centre, centre), slope=1, color="grey", linestyle=":", label="calibrated")
        calibration.set(title="Calibration", xlabel="predicted", ylabel="observed")
        calibration.figure.suptitle(f"{Path(report['labels']).stem}, on {split}", parse_math=False)
        calibration.figure.legend(loc="outside lower center", ncols=len(names) + 1, frameon=False)


@contextmanager
def _panels(path: Path, count: int) -> Iterator[Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 3.6 * count, 4), layout="constrained")
    panels = figure.subplots(1, count)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.25)
    yield panels
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
