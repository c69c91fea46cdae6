"""Read labels from CSV as spreadsheets save it. What could be read in two ways is refused, with its line."""

import csv
import re
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

_IDS = ("subject_id", "patient_id")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)
_TIME = re.compile(
    r"(?P<first>\d{1,4})[-/.](?P<second>\d{1,2})[-/.](?P<third>\d{1,4})"
    r"(?:(?:T|,?\s+)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<seconds>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)?)?",
    re.IGNORECASE,
)
_MOST_TITLE_LINES = 100
_ISO = "Write times as 2024-01-31 14:30"


def read_spreadsheet(path: Path) -> pl.DataFrame:
    """`subject_id`, `prediction_time` and any value columns, with the types that a parquet file would have."""
    lines, columns, separator = _cells(path)
    times = columns["prediction_time"]
    parsers: dict[str, tuple[Callable[[str], Any], Any]] = {
        "subject_id": (_integer, pl.Int64),
        "prediction_time": (partial(_time, day_first=_day_comes_first(times)), None),
        "boolean_value": (_or_missing(_truth), pl.Boolean),
        "integer_value": (_or_missing(_integer), pl.Int64),
        "float_value": (_or_missing(_number_parser(columns.get("float_value", []), separator)), pl.Float64),
        "categorical_value": (lambda cell: cell or None, pl.String),
    }
    table = []
    for name in parsers.keys() & columns.keys():
        parse, dtype = parsers[name]
        values = []
        for line, cell in zip(lines, columns[name], strict=True):
            try:
                values.append(parse(cell))
            except ValueError as error:
                raise ValueError(f"{path}, line {line}: `{name}` is {cell!r}. {error}.") from error
        if name == "prediction_time":
            dtype = _time_type(path, times, values)
        table.append(pl.Series(name, values, dtype))
    return pl.DataFrame(table)


def _cells(path: Path) -> tuple[list[int], dict[str, list[str]], str]:
    """The number of each line that holds anything, each column's cells, and what separates them."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    lines = text.split("\n")
    header, separator, names = _find_header(path, lines)
    # Strict, or a quote that is never closed would swallow the rows after it.
    reader = csv.reader(
        (f"{line}\n" for line in lines[header:]), delimiter=separator, skipinitialspace=True, strict=True
    )
    numbered: list[tuple[int, list[str]]] = [(header, [])]
    try:
        numbered += ((header + reader.line_num, [cell.strip() for cell in row]) for row in reader)
    except csv.Error as error:
        raise ValueError(f"{path}, line {numbered[-1][0] + 1}: {error}. Is a quote left open?") from error
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named `{repeated[0]}`.")
    rows = {line: row for line, row in numbered if any(row)}
    width = max(place for place, name in enumerate(names) if name) + 1
    for line, row in rows.items():
        if any(row[width:]):
            raise ValueError(f"{path}, line {line} has more cells than the header. Quote any that hold {separator!r}.")
        row += [""] * (width - len(row))
    return list(rows), {name: [row[i] for row in rows.values()] for i, name in enumerate(names[:width])}, separator


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line's number, since a title may stand above it, its separator and its names."""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for separator in ",;\t":
            names = _names([cell.strip().strip('"') for cell in line.split(separator)])
            if {"subject_id", "prediction_time"} <= set(names):
                return number, separator, _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
    raise ValueError(
        f"{path} has no header with `subject_id` and `prediction_time`, separated by commas, semicolons or tabs."
    )


def _names(row: list[str]) -> list[str]:
    names = ["_".join(cell.lower().split()) for cell in row]
    return names if _IDS[0] in names else [_IDS[0] if name in _IDS else name for name in names]


def _or_missing(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda cell: None if cell.lower() in _MISSING else parse(cell)


def _truth(cell: str) -> bool:
    if cell.lower() not in _TRUTHS:
        raise ValueError("Write TRUE or FALSE, or 1 or 0")
    return _TRUTHS[cell.lower()]


def _integer(cell: str) -> int:
    # Not 1.000, which may be a thousand, nor 1.23E+11, in which a spreadsheet has lost an id's last digits.
    if not (match := re.fullmatch(r"([+-]?\d+)(?:[.,]00?)?", cell)) or not -(2**63) <= int(match[1]) < 2**63:
        raise ValueError("Write a whole number of 64 bits with all its digits, and no separators")
    return int(match[1])


def _number_parser(cells: list[str], separator: str) -> Callable[[str], float]:
    """A mark that is always followed by three digits may separate thousands, unless it is a point beside commas."""
    doubtful = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    marks = {mark for cell in cells for mark in ".," if cell.count(mark) == 1 and not doubtful.fullmatch(cell)}
    decimal = marks.pop() if len(marks) == 1 else None if separator != "," and not marks else "."

    def parse(cell: str) -> float:
        plain = cell if decimal is None else cell.replace(decimal, "d")
        if not re.fullmatch(r"[+-]?(\d+d?\d*|d\d+)(e[+-]?\d+)?", plain, re.IGNORECASE) or "d" in cell.lower():
            raise ValueError("Write numbers with a decimal point, and without separators of thousands or units")
        return float(plain.replace("d", "."))

    return parse


def _day_comes_first(cells: list[str]) -> bool | None:
    """For dates that end in the year. None unless some day above 12 settles it, and none contradicts it."""
    dates = [match for match in map(_TIME.fullmatch, cells) if match and len(match["first"]) <= 2]
    first, second = (any(int(date[part]) > 12 for date in dates) for part in ("first", "second"))
    return None if first == second else first


def _time(cell: str, day_first: bool | None) -> datetime:
    if not (match := _TIME.fullmatch(cell)):
        raise ValueError(_ISO)
    year, month, day = match["first"], match["second"], match["third"]
    if len(year) != 4:
        if len(day) != 4:
            raise ValueError(f"Its year needs four digits. {_ISO}")
        if day_first is None and int(year) != int(month):
            raise ValueError(f"The file does not show whether the day or the month comes first. {_ISO}")
        year, month, day = (day, month, year) if day_first else (day, year, month)
    hour, minute, second = (int(match[part] or 0) for part in ("hour", "minute", "seconds"))
    if match["half"]:
        if hour > 12:
            raise ValueError(_ISO)
        hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
    microsecond = int((match["fraction"] or "").ljust(6, "0")[:6])
    return datetime(int(year), int(month), int(day), hour, minute, second, microsecond, _zone(match["zone"]))


def _zone(text: str | None) -> timezone | None:
    if text is None:
        return None
    digits = re.sub(r"\D", "", text).ljust(4, "0")
    offset = timedelta(hours=int(digits[:2]), minutes=int(digits[2:]))
    return timezone(-offset if text[0] == "-" else offset)


def _time_type(path: Path, cells: list[str], times: list[datetime]) -> pl.DataType:
    zoned = {time.tzinfo is not None for time in times}
    if len(zoned) > 1:
        raise ValueError(f"{path}: some of `prediction_time` have a time zone and some have none.")
    return pl.Datetime("us", "UTC" if True in zoned else None) if any(":" in cell for cell in cells) else pl.Date()
