"""What the ranks tell each other at the end of a backward, and what follows from it. No communication happens here."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from lightning_ddpx.comm.calls import Answers


class Report(NamedTuple):
    """How a rank's gradients depart from the plan, by their indices. Usually empty, which keeps the message short."""

    absent: set[int]  # planned, but with no dense gradient
    stale: set[int]  # planned, but with nothing new since the last sync
    leftovers: dict[int, tuple[int, bool]]  # not in a bucket: how many sparse dimensions, and whether it is new
    order: list[int]  # of arrival, until the plan has been fitted to it
    rows: dict[int, int]  # of the leftovers that are tables and could travel by rows: how many


@dataclass
class Verdict:
    absent: set[int]  # on every rank
    stale: set[int]  # on every rank
    leftovers: dict[int, int]  # new on some rank, in ascending order: the sparse dimensions of the mean, or 0
    order: list[int]
    rows: dict[int, list[int]]  # of the leftovers that travel by rows: how many from each rank

    @classmethod
    def of(cls, answers: Answers[Report]) -> "Verdict":
        reports = answers.distinct.values()
        if not any(map(any, reports)):
            return cls(set(), set(), {}, [], {})
        new = {index for report in reports for index, (_, is_new) in report.leftovers.items() if is_new}
        leftovers, rows = {}, {}
        for index in sorted(new):
            dims = {report.leftovers[index][0] for report in reports if index in report.leftovers}
            leftovers[index] = dims.pop() if len(dims) == 1 else 0
            if all(index in report.rows for report in reports if index in report.leftovers):
                rows[index] = [report.rows.get(index, 0) for report in answers.values()]
        return cls(
            absent=set.intersection(*(report.absent for report in reports)),
            stale=set.intersection(*(report.stale for report in reports)),
            leftovers=leftovers,
            order=list(chain.from_iterable(report.order for report in reports)),
            rows=rows,
        )
