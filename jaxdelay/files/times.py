"""The values of a time column in seconds."""

import re
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..results import JaxdelayError
from . import stamps
from .cells import Column, decimal_mark, is_blank, plain, text
from .stamps import DAY
from .table import SAMPLE_ROWS, Table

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

Seconds = Float[np.ndarray, " rows"]


class Times(NamedTuple):
    """Seconds from the first row, which is at one of the `origins`. Without those they are as written."""

    column: Column
    origins: list[Decimal]


def unit_of(label: str) -> float | None:
    """The unit in a label such as "Time (ms)", "t/min" or "timeMs", in seconds."""
    label = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text(label)).lower()
    label = re.sub(r"of[ _]day", "", label)
    label = re.sub(r"(nano|micro|milli)[ -]", r"\1", label)
    words = re.findall(r"[^\W\d_]+", label)[::-1]
    return next((unit for word in words for name, unit in UNITS.items() if re.fullmatch(name, word)), None)


def first_cell(cells: pd.Series) -> object:
    return next((cell for cell in cells.iloc[:SAMPLE_ROWS] if not is_blank(cell)), "")


def read_times(table: Table, column: int, time_unit: str | None, timezone: str | None) -> Times:
    labels = table.labels(column)
    # In the path d.time, d is a structure and no unit.
    labels = labels[len(labels) > 1 and labels[0].endswith(f".{labels[1]}") :]
    unit = next(filter(None, map(unit_of, [time_unit] if time_unit else labels)), None)
    cells = table.frame[column]
    if stamps.is_stamp(first := first_cell(cells)):
        seconds, origins = _stamped(table, column, unit, timezone)
        return Times(Column.of(cells, seconds), origins)
    read = table.numbers(column)
    values, known, origins = read.values, np.isfinite(read.values), []
    size = values[known.argmax()]
    serial = any(low <= size < high for low, high in SERIAL_DAYS)
    if unit is None and (serial or size >= EPOCH[0]):
        steps = np.abs(np.diff(values[known][:SAMPLE_ROWS]))
        step = np.median(steps[steps > 0]) if steps.any() else 1.0
        unit = _serial_unit(table, column, step) if serial else _epoch_unit(table, column, size, step)
    if size >= EPOCH[0] or (serial and unit == DAY):
        values = np.full(len(cells), np.nan)
        origin, values[known] = _since_first(cells[known], table.decimal)
        origins = [origin * Decimal(str(unit))]
    if unit is not None and unit != 1:
        # Dividing makes 20 ms exactly 0.02 s.
        values = values * unit if unit > 1 else values / round(1 / unit)
        table.notes.append(
            f"Turned {table.name(column)!r}, such as {text(first)}, into seconds at {unit:g} s each."
        )
    return Times(read._replace(values=values), origins)


def _since_first(cells: pd.Series, mark: str | None) -> tuple[Decimal, Seconds]:
    """Subtract before rounding, since an epoch stamp has more digits than a double."""
    if cells.dtype.kind in "iuf":
        counts = cells.to_numpy(float if cells.dtype.kind == "f" else np.int64)
        return Decimal(counts[0].item()), counts - counts[0]

    def exact(cell: object) -> Decimal:
        try:
            return Decimal(str(cell))
        except InvalidOperation:
            return Decimal(plain(cell, decimal_mark([cell]) or mark))

    first = exact(cells.iloc[0])
    return first, np.fromiter((exact(cell) - first for cell in cells), float)


def _whole(value: float) -> bool:
    return abs(value - round(value)) < 0.01 * min(value, 1)


def _serial_unit(table: Table, column: int, step: float) -> float | None:
    """Whether numbers in the range of serial dates are days, and not the seconds that a logger has run."""
    if re.search(r"dat(e|um)", table.name(column), re.I) or (step < 2e-5 and _whole(step * 10 * DAY)):
        return DAY
    # Faster than most loggers if it is in seconds, or whole minutes and no whole milliseconds.
    if step < 9e-4 or (step < 0.045 and _whole(step * 1440) and not _whole(step * 1000)):
        raise _ambiguous(table, column, "seconds or days. Pass time_unit='s' or time_unit='d'")
    return None


def _epoch_unit(table: Table, column: int, size: float, step: float) -> float:
    """The unit of Unix time. A counter in a finer unit passes through the same numbers, in odd steps."""
    unit = next((10.0**-k for k in (0, 3, 6, 9) if EPOCH[0] <= size / 10**k < EPOCH[1]), None)
    if unit and ((seconds := step * unit) < 95 or (_whole(seconds / 60) and _whole(DAY / seconds))):
        return unit
    raise _ambiguous(
        table,
        column,
        f"Unix time or a counter, in steps of {step:g}. Give their unit, such as time_unit='ns'",
    )


def _stamped(
    table: Table, column: int, unit: float | None, timezone: str | None
) -> tuple[Seconds, list[Decimal]]:
    cells = table.frame[column]
    first = text(first_cell(cells))
    if (zone := stamps.zone(first)).isalpha() and cells.dtype.kind == "O":
        zones = set(map(stamps.zone, cells)) - {""}
        if len(zones) > 1 and not zones <= stamps.OFFSETS.keys():
            raise _ambiguous(table, column, f"in the zones {sorted(zones)}. Write offsets, such as +01:00")
    if stamps.CLOCK.match(first) and not stamps.DATE.search(first):
        # The nearest column of dates, since each channel may have its own.
        near = (table.frame[k] for k in sorted(range(table.width), key=lambda k: abs(k - column)))
        dated = (other for other in near if stamps.is_date(first_cell(other)))
        dates = next((other for other in dated if _count(other) >= _count(cells)), None)
        if dates is None:
            return _clock_times(table, column, first, unit)
        cells = pd.Series(list(map(_joined, dates.tolist(), cells.tolist(), strict=True)), dtype=object)
    readings, origins = stamps.readings(cells, first_cell(cells))
    # In the wrong order of day and month, a log jumps by a month at midnight.
    steps = np.abs(np.diff(readings[:, np.isfinite(readings[0])]))
    best = steps.sum(axis=1).argmin()
    alike = (steps == steps[best]).all(axis=1)
    if not alike.all() and np.median(steps[best]) >= DAY:
        raise _ambiguous(table, column, "read with the day or the month first. Write them as year-month-day")
    seconds, origins = readings[best], [origins[k] for k in np.flatnonzero(alike)]
    if zone:
        return seconds, origins
    if timezone:
        return _localised(table, seconds, origins, timezone)
    usual = np.median(steps[best]) if steps.size else 0
    if (np.abs(steps[best] - 3600 - usual) < usual / 2).any():
        table.notes.append(
            "The time skips an hour. If summer time starts there, name the zone with timezone=."
        )
    return seconds, origins


def _localised(
    table: Table, seconds: Seconds, origins: list[Decimal], timezone: str
) -> tuple[Seconds, list[Decimal]]:
    """Local times without the changes to and from summer time, on the date that makes the log shortest."""
    rows = np.flatnonzero(np.isfinite(seconds))
    first, rows = rows[0], rows if seconds[rows[0]] <= seconds[rows[-1]] else rows[::-1]
    readings, starts, cause = [], [], ""
    for origin in origins:
        wall, shift = pd.to_datetime(seconds[rows] + float(origin), unit="s"), np.zeros(len(seconds))
        try:
            shift[rows] = (
                wall.tz_localize(timezone, ambiguous="infer").tz_convert(None) - wall
            ).total_seconds()
        except (ValueError, KeyError) as error:
            cause = str(error)
            continue
        readings.append(seconds + shift - shift[first])
        starts.append(origin + int(shift[first]))
    if not readings:
        raise JaxdelayError(
            f"The times of {table.source} do not fit the zone {timezone!r}. Name one such as "
            f"'Europe/Berlin', or export the log in UTC. {cause}"
        )
    return min(readings, key=lambda ts: np.abs(np.diff(ts[rows])).sum()), starts


def _clock_times(table: Table, column: int, first: str, unit: float | None) -> tuple[Seconds, list[Decimal]]:
    """Times without a date, counted on where the clock starts again."""
    (ts, *_), (origin, *_) = stamps.readings(table.frame[column], first)
    period = 3600 if re.fullmatch(r"\d+:\d+[.,]\d+", first) else DAY
    if re.fullmatch(r"\d+:\d+", first):
        labels = " ".join(table.labels(column)).lower()
        if unit == 1 or re.search(r"(?<!:)\b(mm?|min):s", labels):
            ts, origin, period = ts / 60, origin / 60, 3600
        elif unit != 60 and "h:m" not in labels:
            raise _ambiguous(table, column, "h:min or min:s. Pass time_unit='min' or time_unit='s'")
    known = np.isfinite(ts)
    if np.ptp(ts[known]) < period:
        counted = np.unwrap(ts[known], period=period)
        if (counted != ts[known]).any():
            table.notes.append(f"Counted on where the clock {table.name(column)!r} starts again from zero.")
        ts[known] = counted
    return ts, [origin, origin + period]


def _count(cells: pd.Series) -> int:
    return sum(not is_blank(cell) for cell in cells.iloc[:SAMPLE_ROWS])


def _joined(date: object, time: object) -> str:
    day = text(date).removesuffix(stamps.MIDNIGHT).rstrip()
    return "" if is_blank(date) or is_blank(time) else f"{day} {text(time)}"


def _ambiguous(table: Table, column: int, choice: str) -> JaxdelayError:
    example = text(first_cell(table.frame[column]))
    return JaxdelayError(f"The times of {table.source}, such as {example!r}, may be {choice}.")
