"""`task=predict`: apply a probe or a fine-tuned model to any split or cohort, and score it where there are labels."""

from pathlib import Path
from typing import Any

import numpy as np

from lightning_ddpx.cli.encoding import Encoding, prepare_encoding
from lightning_ddpx.cli.exits import user_errors
from lightning_ddpx.cli.outputs import BEST_MODEL, PREDICTIONS, PROBE_MODEL
from lightning_ddpx.cli.overrides import Given
from lightning_ddpx.cli.pictures import draw_scores
from lightning_ddpx.cli.reports import finish, print_scores, write_report
from lightning_ddpx.cli.settings import build_section
from lightning_ddpx.meds.labels.files import VALUE_TYPES
from lightning_ddpx.meds.provenance import FINETUNING, check_stages, has_same_splits, stages_of
from lightning_ddpx.meds.subjects import HASHED, SPLITS
from lightning_ddpx.meds.supervised.coverage import check_coverage
from lightning_ddpx.meds.supervised.head import Head, saved_head, write_predictions
from lightning_ddpx.meds.supervised.probe import Probe
from lightning_ddpx.meds.supervised.task import check_consistent, check_counts

_ALL = "all"


def predict(settings: dict[str, Any], given: Given) -> None:
    folder = Path(settings["output_dir"])
    with user_errors():
        if unknown := sorted(settings["predict"].keys() - {"split"}):
            raise ValueError(f"Nothing reads predict.{unknown[0]}.")
        if (split := settings["predict"]["split"]) not in (*SPLITS, _ALL):
            raise ValueError(f"predict.split={split} is not valid. It takes {', '.join(SPLITS)} or {_ALL}.")
        scoring = build_section(settings, "probe", Probe, seed=settings["seed"])
        job = prepare_encoding(settings, given, None if split == _ALL else [split])
        head = _head_for(job)
        _check_split(job, split, given)
    report, embeddings = job.begin(), job.run("pretrained")["pretrained"]
    if not job.trainer.is_global_zero:
        return
    table, outputs, origin = job.windows.table, head(embeddings), job.source["meds"]["head"]
    report |= {"split": split, "classes": head.target.classes, "fitted_on": origin["stage"]["labels"]}
    report["warnings"] += _check_origin(job, split) + check_coverage(job.windows, origin["common_codes"])
    if job.windows.label_column is None:
        (folder / "predict.png").unlink(missing_ok=True)
        if job.labels:
            report["warnings"].append(f"Nothing is scored: {job.labels} has no values in {', '.join(VALUE_TYPES)}.")
    else:
        has_label = table[head.target.column].is_not_null()
        if missing := (~has_label).sum():
            report["warnings"].append(f"{missing:,} rows have no label. They have predictions, but are not scored.")
        labelled, scored = table.filter(has_label), outputs[has_label.to_numpy()]
        report["warnings"] += check_counts(labelled, head.target, split)
        name = "finetuned" if origin["stage"]["name"] == FINETUNING else "probe"
        models = {name: [scored], "constant": [np.tile(origin["constant"], (len(scored), 1))]}
        results = scoring.score(head.target, labelled, models)
        ours, constant = ({"split": split, "labels": origin["rows"], **result} for result in results)
        report |= {"results": [ours], "constant": [constant]}
        print_scores(report, optimistic=False)
        draw_scores(folder / "predict.png", report, split)
    inputs = {key: report[key] for key in ("labels", "checkpoint", "warnings")}
    # MEDS-DEV pins meds-evaluation 0.0.3, which takes only Float64. Version 0.0.6 takes either width.
    write_predictions(folder / PREDICTIONS, table, head.target, outputs, inputs, risk_type=np.float64)
    write_report(settings, report)
    finish(settings, report["warnings"])


def _head_for(job: Encoding) -> Head:
    if "head" not in job.source["meds"]:
        raise ValueError(
            f"{job.settings['ckpt_path']} has an encoder but no head. task=predict needs {PROBE_MODEL} of task=probe, "
            f"or {BEST_MODEL} of task=finetune."
        )
    head, column = saved_head(job.source), job.windows.label_column
    if column not in (None, head.target.column):
        fitted_on = job.source["meds"]["head"]["stage"]["labels"]
        raise ValueError(
            f"The model predicts the `{head.target.column}` of {fitted_on}, but {job.labels} has `{column}`."
        )
    if column:
        check_consistent(job.windows.table.drop_nulls(column), column, job.labels)
    return head


def _check_split(job: Encoding, split: str, given: Given) -> None:
    store, advice = job.windows.cohort.store, f"For every subject, set predict.split={_ALL}."
    if not len(job.windows):
        raise ValueError(f"No row belongs to the {split} split, by {store.split_source}. {advice}")
    is_new = not has_same_splits(job.source["meds"]["head"]["stage"], store)
    if is_new and store.split_source == HASHED and "predict.split" not in given.chosen:
        raise ValueError(f"data.root has no splits, so {split} would be an arbitrary tenth of it. {advice}")


def _check_origin(job: Encoding, split: str) -> list[str]:
    stage, store, warnings = job.source["meds"]["head"]["stage"], job.windows.cohort.store, []
    if job.windows.label_column and Path(stage["labels"]).stem != Path(str(job.labels)).stem:
        warnings.append(f"The model was fitted on {stage['labels']}. Make sure that these labels mean the same.")
    if not has_same_splits(stage, store):
        warnings.append("The risks were calibrated on other subjects. In another cohort they may be too high or low.")
    elif split != "held_out":
        warnings.append("These rows include those that the model was fitted or chosen on, so scores are too high.")
    return warnings + check_stages([*stages_of(job.source["meds"]), stage], store)
