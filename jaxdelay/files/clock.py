"""Which column of a log holds the time, and how to read it."""

import dataclasses
import decimal
import re
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..results import JaxdelayError
from . import stamps
from .cells import is_blank, is_number, numbers, text
from .table import Table, bare

TIME_NAME = re.compile(
    r"^(t|ts|tout|x_value|t[_ ].*|[mun]?s|millis|micros|sec(ond)?s?|min(ute)?s?|hours?)$"
    r"|time|stamp|elapsed|epoch|clock|^date|zeit|^(temps|tiempo|tempo|tijd|tid|czas|время|时间|時間|時刻)\b",
    re.I,
)
# Unix time from 2001 to 2096, in seconds. The same range times 1e3, 1e6 or 1e9 gives the unit away.
EPOCH = 1e9, 4e9
# The years 2000 to 2099 as a spreadsheet and as MATLAB count their days.
SERIAL_DAYS = (36526, 73051), (730486, 767011)


@dataclasses.dataclass(frozen=True)
class Clock:
    """How the cells of the time column become seconds."""

    table: Table
    column: int
    unit: tuple[int, int] = (1, 1)
    # What is subtracted from numbers that count from a calendar's start.
    origin: decimal.Decimal = dataclasses.field(default_factory=decimal.Decimal)
    # The first stamp, where the column holds dates or clock times.
    first: Any = None
    # The column of dates that goes with a column of clock times, or the clock's period if there is none.
    dates: int | None = None
    period: float | None = None

    @property
    def text_columns(self) -> list[int]:
        """The columns that must not be rounded to doubles on the way in."""
        fits = self.origin == int(self.origin) and EPOCH[1] < self.origin < 2**53
        return [self.column] if (self.origin and not fits) or self.first is not None else []

    def read(self, frame: pd.DataFrame) -> stamps.Reading:
        cells = frame[self.column]
        if self.first is None:
            return stamps.counted(cells, self.table.decimal, self.origin)
        if self.dates is not None:
            cells = pd.Series(list(map(_joined, frame[self.dates].tolist(), cells.tolist())), dtype=object)
        return stamps.dated(cells, self.first)

    def seconds(self, readings: Float[np.ndarray, "rows readings"]) -> Float[np.ndarray, " rows"]:
        """The times of all rows, given every way to read them."""
        ts = readings[:, 0] if readings.shape[1] == 1 else self._date_order(readings)
        if self.period:
            ts = ts - self.period * np.cumsum(np.round(np.diff(ts, prepend=ts[0]) / self.period))
        return ts if self.unit == (1, 1) else ts * self.unit[0] / self.unit[1]

    def _date_order(self, readings: Float[np.ndarray, "rows readings"]) -> Float[np.ndarray, " rows"]:
        """In the wrong order of day and month, a log jumps by a month at midnight."""
        ts = readings[:, np.abs(np.diff(readings, axis=0)).sum(axis=0).argmin()]
        if (readings != ts[:, None]).any() and np.median(np.abs(np.diff(ts))) >= stamps.DAY:
            raise JaxdelayError(
                f"The dates of {self.table.source}, such as {self.first!r}, can be read with the day or the "
                "month first. Write them as year-month-day, or pass dt."
            )
        return ts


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
    labels, cells = table.labels(column), _filled(table, column)
    if cells and stamps.is_stamp(cells[0]):
        return not re.fullmatch(stamps.DATE, _date(cells[len(cells) // 2]), re.I), len(set(cells))
    named = any(TIME_NAME.search(bare(label)) for label in labels)
    if not named and (column > 0 or (table.header and not any(map(stamps.unit_of, labels)))):
        return None
    values = numbers(table.sample[column], table.decimal)[0]
    steps = np.sign(np.diff(values[np.isfinite(values)]))
    if not np.isfinite(values).any():
        # The last resort, since reading it shows the user what is wrong with it.
        return (False, 0) if named and cells else None
    if abs(steps.sum()) < 0.6 * np.abs(steps).sum():
        return None
    # A capital T may well be a rising temperature, but a temperature sometimes stands still or falls.
    if named and not re.match(r"T\b|T_", labels[0]) and len(set(cells)) > 1:
        return True, len(set(cells))
    return (False, len(set(cells))) if abs(steps.sum()) >= 0.95 * len(steps) else None


def clock_of(table: Table, column: int, time_unit: str | None) -> Clock:
    """The clock of a column, judged by its header and its first rows."""
    if time_unit is not None and not stamps.unit_of(time_unit):
        raise JaxdelayError(f"time_unit must be 'ns', 'us', 'ms', 's', 'min', 'h' or 'd', not {time_unit!r}.")
    labels = table.labels(column)
    unit = next(filter(None, map(stamps.unit_of, [time_unit] if time_unit else labels)), None)
    first = next((cell for cell in _filled(table, column) if stamps.is_stamp(cell) or is_number(cell)), 0)
    if stamps.is_stamp(first):
        return _calendar(table, column, first, unit)
    size = float(stamps.exact(first))
    for power in (0, 3, 6, 9):
        if EPOCH[0] <= size / 10**power < EPOCH[1]:
            return Clock(table, column, unit or (1, 10**power), stamps.exact(first))
    serial = any(low <= size < high for low, high in SERIAL_DAYS)
    if serial and (unit == stamps.DAYS or (unit is None and _counts_days(table, column))):
        return Clock(table, column, stamps.DAYS, stamps.exact(first))
    return Clock(table, column, unit or (1, 1), stamps.exact(first if size > EPOCH[1] else 0))


def _calendar(table: Table, column: int, first: Any, unit: tuple[int, int] | None) -> Clock:
    if not re.fullmatch(stamps.CLOCK, text(first), re.I):
        return Clock(table, column, first=first)
    for other in range(table.width):
        dates = _filled(table, other)
        if len(dates) >= len(_filled(table, column)) and re.fullmatch(stamps.DATE, _date(dates[0]), re.I):
            return Clock(table, column, first=_joined(dates[0], first), dates=other)
    if re.fullmatch(r"\d+:\d+[.,]\d+", text(first)):
        return Clock(table, column, first=first, period=3600)
    if re.fullmatch(r"\d+:\d+", text(first)):
        labels = " ".join(table.labels(column)).lower()
        if unit == (1, 1) or re.search(r"(?<!:)\b(mm?|min):s", labels):
            return Clock(table, column, (1, 60), first=first, period=60 * 3600)
        if unit != (60, 1) and "h:m" not in labels:
            raise JaxdelayError(
                f"The times of {table.source}, such as {text(first)!r}, may be hours and minutes or minutes "
                "and seconds. Pass time_unit='min' or time_unit='s'."
            )
    return Clock(table, column, first=first, period=stamps.DAY)


def _counts_days(table: Table, column: int) -> bool:
    """Whether numbers in the range of serial dates are days, and not the seconds that a logger has run."""
    steps = np.abs(np.diff(numbers(table.sample[column], table.decimal)[0]))
    step = np.median(steps[steps > 0]) if (steps > 0).any() else 1.0
    if re.search(r"dat(e|um)", table.name(column), re.I) or (step < 2e-5 and _whole(step * 10 * stamps.DAY)):
        return True
    # Faster than most loggers if it is in seconds, or whole minutes and no whole milliseconds.
    if step < 9e-4 or (step < 0.045 and _whole(step * 1440) and not _whole(step * 1000)):
        raise JaxdelayError(
            f"The times of {table.source}, such as {text(_filled(table, column)[0])!r}, may be seconds or a "
            "spreadsheet's dates, which count days. Pass time_unit='s' or time_unit='d'."
        )
    return False


def _whole(value: float) -> bool:
    return abs(value - round(value)) < 0.01 * min(value, 1)


def _filled(table: Table, column: int) -> list[Any]:
    return [cell for cell in table.sample[column].tolist() if not is_blank(cell)]


def _date(cell: Any) -> str:
    return text(cell).removesuffix(" 00:00:00")


def _joined(date: Any, time: Any) -> str:
    return "" if is_blank(date) or is_blank(time) else f"{_date(date)} {text(time)}"
