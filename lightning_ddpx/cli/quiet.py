"""Silence what Lightning says that a user of this command can do nothing about. Anything else still shows."""

import logging
import re
import warnings

_NOTICES = re.compile(
    r".*Tip: |[GTH]PU available|Initializing distributed|-+\ndistributed_backend|LOCAL_RANK: "
    r"|Loading `train_dataloader`|`Trainer.fit` stopped: `max_"
    r"|Restor(ing|ed all) states|Loaded model weights|`Trainer\(\w+=1(\.0)?\)` was"
)
_WARNINGS = (
    r".*does not have many workers",  # ranks and workers compete for the same cores
    r".*isinstance\(treespec, LeafSpec\)",  # a deprecation within Lightning
    r"The number of training batches .* is smaller than the logging interval",  # the interval spans epochs
    r"Using `DistributedSampler` with the dataloaders",  # ours repeats no subject
    r"You're resuming from a checkpoint that ended before the epoch ended",  # ours resumes
    r"GPU available but not used",
    r"Couldn't infer the batch indices fetched from your dataloader",  # our batches carry their own
)


def quieten() -> None:
    for name in (
        "lightning.pytorch.utilities.rank_zero",
        "lightning.pytorch.accelerators.cuda",
        "lightning.fabric.utilities.rank_zero",
        "lightning.fabric.utilities.distributed",
    ):
        logging.getLogger(name).addFilter(_is_news)
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message)


def _is_news(record: logging.LogRecord) -> bool:
    return not _NOTICES.match(record.getMessage())
