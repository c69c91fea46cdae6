"""`task=embed`: one embedding for each label row."""

from pathlib import Path
from typing import Any

from lightning_ddpx.cli.encoding import prepare_encoding
from lightning_ddpx.cli.exits import user_errors
from lightning_ddpx.cli.outputs import EMBEDDINGS
from lightning_ddpx.cli.overrides import Given
from lightning_ddpx.cli.reports import finish
from lightning_ddpx.meds.embeddings import write_embeddings


def embed(settings: dict[str, Any], given: Given) -> None:
    with user_errors():
        job = prepare_encoding(settings, given)
    facts, outputs = job.begin(), job.run("pretrained")
    if job.trainer.is_global_zero:
        write_embeddings(Path(settings["output_dir"], EMBEDDINGS), job.windows, outputs["pretrained"], facts)
        finish(settings, facts["warnings"])
