"""The pictures that tasks leave in `output_dir`. They need no display, and matplotlib loads only when one is drawn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_ddpx.run.atomic import replacing

_PANELS = {
    "Loss": {"train_loss": "train", "val_loss": "tuning"},
    "Retrieval over the tuning split": {"val_recall_at_1": "recall at 1", "val_recall_at_10": "recall at 10"},
}


def draw_curves(path: Path, curves: Mapping[str, Sequence[Sequence[float]]]) -> None:
    """`curves` holds (step, value) for each metric."""
    with _two_panels(path) as panels:
        for panel, (title, names) in zip(panels, _PANELS.items(), strict=True):
            for name in filter(curves.get, names):
                marker = "o" if len(curves[name]) < 40 else None
                panel.plot(*zip(*curves[name], strict=True), marker=marker, markersize=3, label=names[name])
            panel.set(title=title, xlabel="optimizer step")
            if panel.lines:
                panel.legend(frameon=False)


def draw_comparison(path: Path, results: Sequence[Mapping[str, Any]], split: str) -> None:
    results = [result for result in results if result["split"] == split]
    names = list(dict.fromkeys(result["features"] for result in results))
    with _two_panels(path) as panels:
        for panel, metric in zip(panels, ("auroc", "auprc"), strict=True):
            for number, name in enumerate(names):
                mine = [result for result in results if result["features"] == name]
                value, low, high = ([result[metric][key] for result in mine] for key in ("value", "low", "high"))
                x = [place + 0.12 * (number - 1) for place in range(len(mine))]
                (line,) = panel.plot(x, value, "os^"[number], label=name)
                panel.vlines(x, low, high, color=line.get_color())
            panel.set_xticks(range(len(mine)), [f"{100 * one['fraction']:g}%\n({one['labels']:,})" for one in mine])
            panel.set(title=f"{metric.upper()} on {split}, with 95% intervals", xlabel="train labels used")
            panel.set_xlim(-0.5, len(mine) - 0.5)
        panels[0].legend(frameon=False)


@contextmanager
def _two_panels(path: Path) -> Iterator[Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.25)
    yield panels
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
