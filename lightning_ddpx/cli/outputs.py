"""The files that each task after pre-training leaves, and how they are kept from another run's."""

import itertools
import json
from pathlib import Path
from typing import Any

from lightning_ddpx.cli.inputs import as_path
from lightning_ddpx.run.atomic import write_text

EMBEDDINGS, PREDICTIONS = "embeddings.parquet", "predictions.parquet"
PROBE_MODEL, BEST_MODEL = "checkpoints/probe.ckpt", "checkpoints/best.ckpt"
FINETUNING_STATE = "checkpoints/finetune_last.ckpt"
RESULTS = {
    "embed": [EMBEDDINGS],
    "probe": [PROBE_MODEL, "probe.json", "probe.png", "predictions/tuning.parquet", "predictions/held_out.parquet"],
    "finetune": [BEST_MODEL, FINETUNING_STATE, "finetune.json", "finetune.png"],
    "predict": [PREDICTIONS, "predict.json", "predict.png"],
}


def record_of(task: str) -> str:
    return f"{task}_config.yaml"


def outputs_of(task: str) -> list[str]:
    return [*RESULTS[task], record_of(task)]


def check_not_own_input(settings: dict[str, Any]) -> None:
    written = [Path(settings["output_dir"], name) for name in outputs_of(settings["task"])]
    for key, value in (("ckpt_path", settings["ckpt_path"]), ("data.labels", settings["data"]["labels"])):
        if as_path(value) in written:
            raise ValueError(f"task={settings['task']} would replace its own {key}, {value}. Give another output_dir.")


def describe_changes(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    """Between two runs' identities. Their keys are settings, or names of what they hold a digest of."""
    changed = [key for key in now if earlier.get(key) != now[key]]
    return ", ".join(
        key if key.startswith("other ") else f"{key}={earlier.get(key)} (now {now[key]})" for key in changed
    )


def claim(settings: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """Take the task's places in `output_dir`. Another run's results are moved away, and a warning about it returned."""
    task, folder = settings["task"], Path(settings["output_dir"])
    stamp, warnings = folder / f".{task}_run.json", []
    earlier = json.loads(stamp.read_text()) if stamp.exists() else {}
    changes = describe_changes(earlier["identity"], identity) if earlier else "unknown inputs"
    if changes and any((folder / name).exists() for name in RESULTS[task]):
        stem = "_".join(filter(None, [task, Path(earlier.get("labels") or "").stem]))
        stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        place = next(path for path in (folder / "earlier" / stem for stem in stems) if not path.exists())
        for name in (name for name in outputs_of(task) if (folder / name).exists()):
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(place / name)
        warnings.append(
            f"output_dir held the outputs of task={task} with {changes}. They were moved to {place}, and not "
            "overwritten. Give each run an output_dir of its own."
        )
    write_text(stamp, json.dumps({"labels": settings["data"]["labels"], "identity": identity}))
    return warnings
