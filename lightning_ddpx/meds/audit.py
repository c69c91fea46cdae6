"""Signs that a folder's events are not what a model was trained on, or that some of them go unread."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from lightning_ddpx.meds.cohort import Cohort
from lightning_ddpx.meds.samples import even_sample, first_few
from lightning_ddpx.meds.vocabulary import BIRTH, describe_difference, mark

Members = Sequence[tuple[int, int | None]]
"""Subjects, by their place in the store, and the time up to which each is read."""

_SAMPLED_SUBJECTS = 1000
_MISSING_SHARE = 0.2
_FEWEST_SUBJECTS = 10  # with values of a code, for these to say anything of its unit
_FAR_IN_DEVIATIONS = 2
_FAR_AS_A_FACTOR = 5
_SHOWN_CODES = 5


def check_events(cohort: Cohort, subjects: Mapping[str, Members]) -> list[str]:
    """Warnings, from an even sample of each group's subjects.

    Groups are judged apart, since one split may come from another hospital.
    """
    store, vocabulary, warnings = cohort.store, cohort.vocabulary, []
    if store.text_values:
        warnings.append(
            f"{store.text_values:,} events have a `text_value`, which is dropped: only their code, time and number "
            "count. To use the text, make it a part of the code."
        )
    if vocabulary.std.any() and not store.has_values:
        warnings.append("The model was trained with numeric values, but these events have none.")
    if not vocabulary.has_age and mark(store.codes, BIRTH).any():
        warnings.append(f"The model cannot see age: it was not trained to read {BIRTH} as one.")
    usual = _usual_values(cohort)
    for group, members in subjects.items():
        if members:
            warnings += _check_group(cohort, group, even_sample(members, _SAMPLED_SUBJECTS), usual)
    return warnings


def _check_group(cohort: Cohort, group: str, members: Members, usual: Mapping[int, tuple[float, float]]) -> list[str]:
    events = unknown = unborn = 0
    for subject, until in members:
        record = cohort.events(subject, until)
        events, unknown = events + len(record.code), unknown + int((record.code == 0).sum())
        unborn += record.birth is None
    warnings = []
    if unknown > _MISSING_SHARE * events:
        warnings.append(
            f"{unknown / events:.0%} of the events in {group} have codes that the model does not know, and are left "
            "out. Map them to its codes, or pre-train on this cohort."
        )
    if cohort.vocabulary.has_age and unborn > _MISSING_SHARE * len(members):
        warnings.append(f"{unborn / len(members):.0%} of the subjects in {group} have no {BIRTH}, and so no age.")
    if far := _far_codes(cohort, members, usual):
        warnings.append(
            f"In {group}, values lie far from those of training, as with other units, for {len(far):,} of the codes: "
            f"{first_few(far, _SHOWN_CODES, '; ')}."
        )
    return warnings


def _far_codes(cohort: Cohort, members: Members, usual: Mapping[int, tuple[float, float]]) -> list[str]:
    """Described in words, the most common first."""
    value = pl.col("value")
    by_code = _means(cohort, members).group_by("code").agg(pl.len(), value.median(), large=value.abs().quantile(0.9))
    far = []
    for code, subjects, median, large in by_code.sort("len", "code", descending=True).iter_rows():
        mean, std = cohort.vocabulary.mean[code - 1], cohort.vocabulary.std[code - 1]
        low, high = usual.get(code, (mean, mean))
        if subjects < _FEWEST_SUBJECTS or not std or low <= median <= high:
            continue
        # A skewed code has its mean within a deviation or two of zero, so values that have shrunk are never many away.
        has_shrunk = 0 < large * _FAR_AS_A_FACTOR < abs(mean) and 2 * abs(mean) > std
        if has_shrunk or abs(median - mean) > _FAR_IN_DEVIATIONS * std:
            name = cohort.vocabulary.codes[code - 1]
            far.append(f"{name!r} has a median of {median:.4g}, against {mean:.4g} +/- {std:.3g}")
    return far


def _usual_values(cohort: Cohort) -> dict[int, tuple[float, float]]:
    """Each code's range among most train subjects, if the vocabulary was fitted on them.

    One long stay can pull a code's mean far from everyone else's values, which are then not in other units.
    """
    store = cohort.store
    if not store.counts[0].any() or describe_difference(store.fit_vocabulary(), cohort.vocabulary):
        return {}
    sample = even_sample(store.members("train"), _SAMPLED_SUBJECTS)
    means, value = _means(cohort, [(subject, None) for subject in sample]), pl.col("value")
    ranges = means.group_by("code").agg(low=value.quantile(0.05), high=value.quantile(0.95))
    return {code: (low, high) for code, low, high in ranges.iter_rows()}


def _means(cohort: Cohort, members: Members) -> pl.DataFrame:
    """A `value` for each subject and known `code`, so that a long stay does not outvote the rest."""
    codes, means = [], []
    for subject, until in members:
        record = cohort.events(subject, until)
        valued = (record.code > 0) & ~np.isnan(record.value)
        distinct, slot, counts = np.unique(record.code[valued], return_inverse=True, return_counts=True)
        codes.append(distinct)
        means.append(np.bincount(slot, record.value[valued]) / counts)
    return pl.DataFrame({"code": np.concatenate(codes), "value": np.concatenate(means)})
