"""Dates and clock times as seconds."""

import datetime
import functools
import math
import re
from decimal import Decimal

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
ZONE = re.compile(r":\d\d(?:[.,]\d+)? ?(?:[AP]M )?(?![AP]M)([A-Z]{1,5}\b(?![+-])|(?:GMT|UTC)?[+-]\d[\d:]*)")
# Hours ahead of UTC in winter. dateutil knows no names, and a log needs only those that it changes between.
EUROPE = {"GMT BST": 0, "WET WEST": 0, "CET CEST": 1, "MEZ MESZ": 1, "EET EEST": 2}
AMERICA = {"AST ADT": -4, "EST EDT": -5, "CST CDT": -6, "MST MDT": -7, "PST PDT": -8}
OCEANIA = {"ACST ACDT": 9.5, "AEST AEDT": 10, "NZST NZDT": 12}
OFFSETS = {"UTC": 0} | {
    name: int(3600 * (hours + summer))
    for names, hours in (EUROPE | AMERICA | OCEANIA).items()
    for summer, name in enumerate(names.split())
}
# (dayfirst, yearfirst): the ways to read a date such as 03/04/05.
ORDERS = (False, False), (True, False), (False, True)


def is_stamp(cell: object) -> bool:
    """Whether a cell is a date, a clock time or both."""
    return not math.isnan(_parts(cell)[1])


def is_date(cell: object) -> bool:
    """Whether a cell is a date without a clock time, which a spreadsheet stores as midnight."""
    spelled = text(cell).removesuffix(MIDNIGHT)
    return bool(DATE.search(spelled)) and not CLOCK.search(spelled) and is_stamp(cell)


def zone(cell: object) -> str:
    """The name or offset of a stamp's time zone, if it has one."""
    return found[1] if (found := ZONE.search(text(cell))) else ""


def readings(cells: pd.Series, first: object) -> tuple[Float[np.ndarray, "orders rows"], list[Decimal]]:
    """Seconds since the stamp `first`, and its Unix time, for each order of the date. NaN is no stamp."""
    if cells.dtype.kind not in "mM" and not ISO.fullmatch(text(first)):
        fraction, *whole = start = _parts(first)
        since = np.fromiter(map(_parts, cells), (float, len(start)), len(cells)) - start
        return since.T[1:] + since.T[0], [Decimal(one) + Decimal(str(fraction)) for one in whole]
    if cells.dtype.kind == "m":
        origin = pd.Timedelta(first)
    else:
        origin = pd.to_datetime(text(first), utc=True)
        cells = cells if cells.dtype.kind == "M" else cells.astype(str)
        cells = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    return ((cells - origin) / pd.Timedelta(1, "s")).to_numpy()[None], [Decimal(origin.value) / 10**9]


def _parts(cell: object) -> tuple[float, ...]:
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
        dateutil.parser.parse,
        default=datetime.datetime(1970, 1, 1),
        tzinfos=lambda name, offset: offset or OFFSETS.get(name, 0),
    )
    try:
        return [parse(stamp, dayfirst=day, yearfirst=year).timestamp() for day, year in orders]
    except ValueError, OverflowError:
        return [math.nan] * len(ORDERS)
