"""Whether a cohort has the codes that a model has learned to rely on."""

from collections.abc import Sequence

import numpy as np

from lightning_ddpx.meds.samples import even_sample, first_few
from lightning_ddpx.meds.windows import LabelWindows

_SAMPLED_ROWS, _FEWEST_ROWS = 1000, 20
_COMMON, _RARE = 0.5, 0.05  # shares of the rows
_SHOWN_CODES = 5


def common_codes(windows: LabelWindows) -> list[str]:
    """Those that most train rows have."""
    shares = _shares(windows, np.flatnonzero((windows.table["split"] == "train").fill_null(False).to_numpy()))
    return [code for code, share in shares.items() if share > _COMMON]


def check_coverage(windows: LabelWindows, common: Sequence[str]) -> list[str]:
    if len(windows) < _FEWEST_ROWS:
        return []
    shares = _shares(windows, np.arange(len(windows)))
    if not (absent := [code for code in common if shares[code] < _RARE]):
        return []
    shown = first_few([repr(code) for code in absent], _SHOWN_CODES)
    return [f"Almost no row has {len(absent):,} of the {len(common):,} codes that most train rows had: {shown}."]


def _shares(windows: LabelWindows, rows: np.ndarray) -> dict[str, float]:
    vocabulary, sample = windows.cohort.vocabulary, even_sample(rows, _SAMPLED_ROWS)
    present = np.concatenate([np.unique(windows.record(row).code) for row in sample])
    return dict(zip(vocabulary.codes, np.bincount(present, minlength=len(vocabulary))[1:] / len(sample), strict=True))
