"""Which column of a log holds the time, and its values in seconds."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..results import JaxdelayError
from . import stamps
from .cells import Column, decimal_mark, is_blank, numbers, plain, text
from .stamps import DAY
from .table import SAMPLE_ROWS, Table, bare

TIME_NAME = re.compile(
    r"^(t|ts|tout|x_value|t[_ ].*|[mun]?s|millis|micros|sec(ond)?s?|min(ute)?s?|hours?)$"
    r"|time|stamp|elapsed|epoch|clock|^date|zeit|^(temps|tiempo|tempo|tijd|tid|czas|время|时间|時間|時刻)\b",
    re.I,
)
UNITS = {
    r"ns|nanos|nanosec(ond)?s?": 1e-9,
    r"[uμ]s(ec)?s?|micros|microsec(ond)?s?": 1e-6,
    r"ms(ec)?s?|millis|millise[ck](ond|unde)?[sn]?": 1e-3,
    r"s|se[ck](ond|unde)?[sn]?": 1,
    r"min(ute)?[sn]?": 60,
    r"h|hrs?|hours?": 3600,
    r"d|days?": DAY,
}
# Unix time from 2001 to 2096, in seconds. The same range times 1e3, 1e6 or 1e9 gives the unit away.
EPOCH = 1e9, 4e9
# The years 2000 to 2099 as a spreadsheet and as MATLAB count their days.
SERIAL_DAYS = (36526, 73051), (730486, 767011)


def find_time(table: Table, taken: list[int]) -> int:
    """An advancing column that is named like a time, holds stamps, or comes first and has no name."""
    ranked = [(rank, -k) for k in range(table.width) if k not in taken and (rank := _rank(table, k))]
    if not ranked:
        raise JaxdelayError(
            f"{table.source} has no column that is clearly the time. Name it with time=, or give the "
            f"sampling interval with dt=. {table.listing()}"
        )
    return -max(ranked)[1]


def _rank(table: Table, column: int) -> tuple[bool, int] | None:
    """Whether a column is likely to be the time, and how fine it is. None if it cannot be."""
    labels, cells = table.labels(column), table.frame[column].iloc[:SAMPLE_ROWS]
    distinct = [cell for cell in cells.unique().tolist() if not pd.isna(cell)]
    if stamps.is_stamp(_first(cells)):
        return not stamps.is_date(distinct[len(distinct) // 2]), len(distinct)
    named = any(TIME_NAME.search(bare(label)) for label in labels)
    if not named and (column > 0 or (table.header and not any(map(unit_of, labels)))):
        return None
    values = numbers(cells, table.decimal).values
    if not np.isfinite(values).any():
        # The last resort, since reading it shows the user what is wrong with it.
        return (False, 0) if named and distinct else None
    steps = np.sign(np.diff(values[np.isfinite(values)]))
    if abs(steps.sum()) < 0.6 * np.abs(steps).sum():
        return None
    # A capital T may well be a rising temperature, but a temperature sometimes stands still or falls.
    if named and not re.match(r"T\b|T_", labels[0]) and len(distinct) > 1:
        return True, len(distinct)
    return (False, len(distinct)) if abs(steps.sum()) >= 0.95 * len(steps) else None


def unit_of(label: str) -> float | None:
    """The unit in a label such as "Time (ms)", "t/min" or "timeMs", in seconds."""
    label = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text(label)).lower()
    label = re.sub(r"(nano|micro|milli)[ -]", r"\1", label)
    words = re.findall(r"[^\W\d_]+", label)[::-1]
    return next((unit for word in words for name, unit in UNITS.items() if re.fullmatch(name, word)), None)


def read_times(table: Table, column: int, time_unit: str | None) -> tuple[Column, bool]:
    """The times in seconds, and whether they are a calendar's, whose zero means nothing to an experiment."""
    unit = next(filter(None, map(unit_of, [time_unit] if time_unit else table.labels(column))), None)
    cells = table.frame[column]
    if stamps.is_stamp(first := _first(cells)):
        return Column.of(cells, _stamped(table, column, first, unit)), True
    values, words = numbers(cells, table.decimal)
    known = np.isfinite(values)
    size = values[known.argmax()]
    serial = any(low <= size < high for low, high in SERIAL_DAYS)
    if serial and unit is None and _counts_days(table, column, values[:SAMPLE_ROWS]):
        unit = DAY
    if calendar := bool(size >= EPOCH[0] or (serial and unit == DAY)):
        values = np.full(len(cells), np.nan)
        values[known] = _since_first(cells[known], table.decimal)
        unit = unit or next((10.0**-k for k in (3, 6, 9) if EPOCH[0] <= size / 10**k < EPOCH[1]), 1)
    if unit not in (None, 1):
        # Dividing makes 20 ms exactly 0.02 s.
        values = values * unit if unit > 1 else values / round(1 / unit)
    return Column(values, words), calendar


def _first(cells: pd.Series) -> Any:
    return next((cell for cell in cells.iloc[:SAMPLE_ROWS] if not is_blank(cell)), "")


def _since_first(cells: pd.Series, mark: str | None) -> Any:
    """Subtract before rounding, since an epoch stamp has more digits than a double."""
    if cells.dtype.kind in "iuf":
        counts = cells.to_numpy(float if cells.dtype.kind == "f" else np.int64)
        return counts - counts[0]

    def exact(cell: Any) -> Decimal:
        try:
            return Decimal(str(cell))
        except InvalidOperation:
            return Decimal(plain(cell, decimal_mark([cell]) or mark))

    first = exact(cells.iloc[0])
    return [float(exact(cell) - first) for cell in cells.tolist()]


def _counts_days(table: Table, column: int, values: Float[np.ndarray, " rows"]) -> bool:
    """Whether numbers in the range of serial dates are days, and not the seconds that a logger has run."""

    def whole(value: float) -> bool:
        return abs(value - round(value)) < 0.01 * min(value, 1)

    steps = np.abs(np.diff(values[np.isfinite(values)]))
    step = np.median(steps[steps > 0]) if steps.any() else 1.0
    if re.search(r"dat(e|um)", table.name(column), re.I) or (step < 2e-5 and whole(step * 10 * DAY)):
        return True
    # Faster than most loggers if it is in seconds, or whole minutes and no whole milliseconds.
    if step < 9e-4 or (step < 0.045 and whole(step * 1440) and not whole(step * 1000)):
        raise _ambiguous(table, column, "seconds or days. Pass time_unit='s' or time_unit='d'")
    return False


def _stamped(table: Table, column: int, first: Any, unit: float | None) -> Float[np.ndarray, " rows"]:
    cells = table.frame[column]
    if stamps.CLOCK.match(text(first)) and not stamps.DATE.search(text(first)):
        dated = (other for _, other in table.frame.items() if stamps.is_date(_first(other)))
        dates = next((other for other in dated if _count(other) >= _count(cells)), None)
        if dates is None:
            return _clock_times(table, column, text(first), unit)
        cells = pd.Series(list(map(_joined, dates.tolist(), cells.tolist(), strict=True)), dtype=object)
    readings = stamps.readings(cells, _first(cells))
    # In the wrong order of day and month, a log jumps by a month at midnight.
    steps = np.abs(np.diff(readings[:, np.isfinite(readings[0])]))
    best = steps.sum(axis=1).argmin()
    if (steps != steps[best]).any() and np.median(steps[best]) >= DAY:
        raise _ambiguous(table, column, "read with the day or the month first. Write them as year-month-day")
    return readings[best]


def _clock_times(table: Table, column: int, first: str, unit: float | None) -> Float[np.ndarray, " rows"]:
    """Times without a date, counted on where the clock starts again."""
    ts = stamps.readings(table.frame[column], first)[0]
    period = 3600 if re.fullmatch(r"\d+:\d+[.,]\d+", first) else DAY
    if re.fullmatch(r"\d+:\d+", first):
        labels = " ".join(table.labels(column)).lower()
        if unit == 1 or re.search(r"(?<!:)\b(mm?|min):s", labels):
            ts, period = ts / 60, 3600
        elif unit != 60 and "h:m" not in labels:
            raise _ambiguous(table, column, "h:min or min:s. Pass time_unit='min' or time_unit='s'")
    known = np.isfinite(ts)
    if np.ptp(ts[known]) < period:
        ts[known] = np.unwrap(ts[known], period=period)
    return ts


def _count(cells: pd.Series) -> int:
    return sum(not is_blank(cell) for cell in cells.iloc[:SAMPLE_ROWS])


def _joined(date: Any, time: Any) -> str:
    day = text(date).removesuffix(stamps.MIDNIGHT).rstrip()
    return "" if is_blank(date) or is_blank(time) else f"{day} {text(time)}"


def _ambiguous(table: Table, column: int, choice: str) -> JaxdelayError:
    example = text(_first(table.frame[column]))
    return JaxdelayError(f"The times of {table.source}, such as {example!r}, may be {choice}.")
