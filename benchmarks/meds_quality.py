"""Held-out scores on PhysioNet 2012: fine-tuned, from scratch, probed, and the baselines, with all labels and a tenth.

python benchmarks/meds_quality.py MEDS_FOLDER OUTPUT_FOLDER
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean

SEEDS, FRACTIONS = (0, 1, 2), (0.1, 1.0)


def run(folder, *overrides):
    command = [sys.executable, "-m", "lightning_ddpx", "experiment=physionet2012", f"output_dir={folder}"]
    start = time.monotonic()
    subprocess.run([*command, "trainer=cpu", "trainer.devices=2", *overrides], check=True, stdout=subprocess.DEVNULL)
    print(f"{folder}: {time.monotonic() - start:.0f} s", flush=True)


def held_out(path):
    report = json.loads(path.read_text())
    return [result for result in report["results"] + report["constant"] if result["split"] == "held_out"]


def results_of(seed, root, folder):
    """All models of one fraction learn from the same labels."""
    common = [f"seed={seed}", f"data.root={root}"]
    run(folder, *common)
    common.append(f"data.labels={root}/labels/in_hospital_mortality")
    pretrained = f"ckpt_path={folder}/checkpoints/last.ckpt"
    for fraction in FRACTIONS:
        task = [*common, "task=finetune", "finetune.held_out=true", f"finetune.fraction={fraction}"]
        run(folder / f"finetuned_{fraction}", *task, pretrained)
        yield from held_out(folder / f"finetuned_{fraction}" / "finetune.json")
        run(folder / f"scratch_{fraction}", *task, "finetune.baselines=false")
        yield {**held_out(folder / f"scratch_{fraction}" / "finetune.json")[0], "features": "from scratch"}
    probe = ["task=probe", "probe.held_out=true", "probe.draws=1", f"probe.fractions={list(FRACTIONS)}"]
    run(folder / "probe", *common, pretrained, *probe)
    for result in held_out(folder / "probe" / "probe.json"):
        if result["features"] in ("pretrained", "untrained"):
            yield {**result, "features": f"probe, {result['features']}"}


def main(root, output):
    by_model = defaultdict(list)
    for seed in SEEDS:
        for result in results_of(seed, root, Path(output, str(seed))):
            by_model[result["labels"], result["features"]].append(result)
    print("| train labels | model | AUROC | by seed | AUPRC | Brier |")
    for (labels, name), results in sorted(by_model.items(), key=lambda item: item[0][0]):
        auroc, auprc, brier = (
            [result[metric]["value"] for result in results] for metric in ("auroc", "auprc", "brier")
        )
        seeds = ", ".join(f"{value:.3f}" for value in auroc)
        print(f"| {labels:,} | {name} | {mean(auroc):.4f} | {seeds} | {mean(auprc):.3f} | {mean(brier):.4f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
