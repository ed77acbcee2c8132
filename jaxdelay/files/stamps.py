"""Dates and clock times as seconds."""

import datetime
import functools
import math
import re
from typing import Any

import dateutil.parser
import numpy as np
import pandas as pd
from jaxtyping import Float

from .cells import text

DAY = 86400
CLOCK = re.compile(r"(\d++):(\d\d?)(?::(\d\d?))?(?:[.,](\d+)|:(\d{3}))?(?: ?([ap])\.?m\b\.?)?", re.I)
MIDNIGHT = "00:00:00"
MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
DATE = re.compile(rf"\d+([./-])\d\d?\1\d+|\d\W({MONTH})[a-z]*\W+\d|({MONTH})[a-z]*\W+\d+\W+\d", re.I)
ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")
COMPACT = re.compile(r"(20\d\d)([01]\d)([0-3]\d)[T_ -]?([0-2]\d)([0-5]\d)([0-5]\d(?:\.\d+)?)Z?")
# (dayfirst, yearfirst): the ways to read a date such as 03/04/05.
ORDERS = (False, False), (True, False), (False, True)


def is_stamp(cell: Any) -> bool:
    """Whether a cell is a date, a clock time or both."""
    return not math.isnan(_parts(cell)[1])


def is_date(cell: Any) -> bool:
    """Whether a cell is a date without a clock time, which a spreadsheet stores as midnight."""
    spelled = text(cell).removesuffix(MIDNIGHT)
    return bool(DATE.search(spelled)) and not CLOCK.search(spelled) and is_stamp(cell)


def readings(cells: pd.Series, first: Any) -> Float[np.ndarray, "readings rows"]:
    """Seconds since the stamp `first`, once for each way to read the dates. NaN where there is no stamp."""
    if cells.dtype.kind == "m":
        return ((cells - first) / pd.Timedelta(1, "s")).to_numpy()[None]
    if cells.dtype.kind == "M" or ISO.fullmatch(text(first)):
        cells = cells if cells.dtype.kind == "M" else cells.astype(str)
        instants = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
        return readings(instants - pd.to_datetime(text(first), utc=True), pd.Timedelta(0))
    since = np.array([_parts(cell) for cell in cells.tolist()]) - _parts(first)
    return since.T[1:] + since.T[0]


def _parts(cell: Any) -> tuple[float, ...]:
    """The fraction of a stamp's second, then its whole seconds for each order of the date.

    dateutil is slow and knows no hour past 23, so it reads all but the clock: that changes once a day.
    """
    spelled = text(cell)
    if compact := COMPACT.fullmatch(spelled):
        spelled = "{}-{}-{} {}:{}:{}".format(*compact.groups())
    clock = CLOCK.search(spelled)
    if not clock:
        return 0.0, *(_midnights(spelled) if DATE.search(spelled) else [math.nan] * len(ORDERS))
    hours, minutes, seconds, fraction, millis, half = clock.groups("")
    if fraction and not seconds:
        hours, minutes, seconds = "0", hours, minutes
    hour = int(hours) % 12 + 12 * (half in "pP") if half else int(hours)
    whole = 3600 * hour + 60 * int(minutes) + int(seconds or 0)
    midnights = _midnights(spelled.replace(clock[0], MIDNIGHT, 1))
    return float(f"0.{fraction or millis}"), *[whole + midnight for midnight in midnights]


@functools.lru_cache(maxsize=64)
def _midnights(stamp: str) -> list[float]:
    if duration := re.fullmatch(rf"(?:(\d+) days?,? )?{MIDNIGHT}", stamp):
        return [DAY * int(duration[1] or 0)] * len(ORDERS)
    orders = ORDERS[:1] * len(ORDERS) if re.search(rf"^\d{{4}}|{MONTH}", stamp, re.I) else ORDERS
    # dateutil would take GMT+1 for an hour behind.
    stamp = re.sub(r"_|(GMT|UTC)(?=[+-])", " ", stamp)
    parse = functools.partial(
        dateutil.parser.parse, default=datetime.datetime(1970, 1, 1), tzinfos=lambda _, offset: offset or 0
    )
    try:
        return [parse(stamp, dayfirst=day, yearfirst=year).timestamp() for day, year in orders]
    except ValueError, OverflowError:
        return [math.nan] * len(ORDERS)
