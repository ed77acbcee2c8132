"""Time stamps as seconds: numbers in any unit, epoch stamps, clock times and dates."""

import datetime
import decimal
import functools
import math
import re
from typing import Any

import dateutil.parser
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from .cells import is_blank, numbers, plain, text

DAY, DAYS = 86400.0, (86400, 1)
# Each unit's spellings and its length, as a fraction so that 20 ms becomes exactly 0.02 s.
UNITS = {
    r"ns|nanos|nanosec(ond)?s?": (1, 10**9),
    r"[uμ]s(ec)?s?|micros|microsec(ond)?s?": (1, 10**6),
    r"ms(ec)?s?|millis|millise[ck](ond|unde)?[sn]?": (1, 1000),
    r"s|se[ck](ond|unde)?[sn]?": (1, 1),
    r"min(ute)?[sn]?": (60, 1),
    r"h|hrs?|hours?": (3600, 1),
    r"d|days?": DAYS,
}
CLOCK = r"(\d+):(\d\d?)(?::(\d\d?))?(?:[.,](\d+)|:(\d{3}))? ?(?:([ap])\.?m\.?)?"
ZONE = r" ?(?:z|[a-z]{3,4})? ?(?:([+-])(\d\d):?(\d\d)?)?"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?:\d{{1,4}}[./-]\d\d?[./-]\d{{1,4}}|\d\d?[ -]{MONTH}[ -]\d{{2,4}}|{MONTH} \d\d?,? \d{{4}})"
)
STAMP = re.compile(rf"(?=.)({DATE})?(?:(?:^|[t_, ]+){CLOCK}{ZONE})?", re.I)
ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")
# Other ways to write a stamp, each with its translation: 20240304T100000, C's ctime, and "2 days 10:00:00".
RESPELLINGS: dict[str, Any] = {
    r"(20\d\d)([01]\d)([0-3]\d)[T_ -]?([0-2]\d)([0-5]\d)([0-5]\d)((?:\.\d+)?Z?)": r"\1-\2-\3 \4:\5:\6\7",
    r"\w{3} (\w{3}) +(\d+) ([\d:.]+)(?: [A-Z]+)? (\d{4})": r"\2 \1 \4 \3",
    r"(\d+) days?,? (\d+)(:.*)": lambda found: f"{24 * int(found[1]) + int(found[2])}{found[3]}",
}
# (dayfirst, yearfirst): the ways to read a date such as 03/04/05.
ORDERS = [(False, False), (True, False), (False, True)]

Reading = tuple[Float[np.ndarray, "rows readings"], Bool[np.ndarray, " rows"]]


def unit_of(label: str) -> tuple[int, int] | None:
    """The unit in a label such as "Time (ms)", "t/min" or "timeMs", in seconds as a fraction."""
    label = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text(label)).lower()
    label = re.sub(r"(nano|micro|milli)[ -]", r"\1", label)
    words = re.findall(r"[^\W\d_]+", label)[::-1]
    return next((unit for word in words for name, unit in UNITS.items() if re.fullmatch(name, word)), None)


def is_stamp(cell: Any) -> bool:
    """Whether a cell is a date, a clock time or both."""
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return cell is not pd.NaT
    return bool(_match(cell))


def counted(cells: pd.Series, mark: str | None, origin: decimal.Decimal) -> Reading:
    """Numbers less `origin`, subtracted before rounding: an epoch stamp has more digits than a double."""
    values, words = numbers(cells, mark)
    if origin and cells.dtype.kind in "iu":
        values = (cells.astype("Int64") - int(origin)).to_numpy(float, na_value=np.nan)
    elif origin and cells.dtype.kind == "f":
        values -= float(origin)
    elif origin:
        known = np.isfinite(values)
        values[known] = [float(exact(cell) - origin) for cell in cells[known].tolist()]
    return values[:, None], words


def exact(cell: Any) -> decimal.Decimal:
    """A cell that holds a large number, with all its digits."""
    if isinstance(cell, float):
        return decimal.Decimal(cell)
    try:
        return decimal.Decimal(str(cell))
    except decimal.InvalidOperation:
        return decimal.Decimal(plain(cell, ".") or plain(cell, ",") or "nan")


def dated(cells: pd.Series, first: Any) -> Reading:
    """Seconds since the stamp `first`, once for each way to read the dates."""
    if cells.dtype.kind == "m" or isinstance(first, datetime.timedelta):
        seconds = (pd.to_timedelta(cells, errors="coerce") - first) / pd.Timedelta(1, "s")
    elif isinstance(first, datetime.date) or ISO.fullmatch(text(first)):
        instants = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
        seconds = (instants - pd.to_datetime(first, utc=True)) / pd.Timedelta(1, "s")
    else:
        parts = np.array([_parts(cell) for cell in [first, *cells.tolist()]])
        since = parts[1:] - parts[0]
        seconds = since[:, 2:] + since[:, :1] + since[:, 1:2]
    readings = np.array(seconds, float).reshape(len(cells), -1)
    words = np.isnan(readings).all(axis=1)
    words[words] = [not is_blank(cell) for cell in cells[words].tolist()]
    return readings, words


def _match(cell: Any) -> re.Match | None:
    spelled = text(cell)
    respelled = (re.sub(f"^{old}$", new, spelled) for old, new in RESPELLINGS.items())
    return STAMP.fullmatch(spelled) or next(filter(None, map(STAMP.fullmatch, respelled)), None)


def _parts(cell: Any) -> tuple[float, ...]:
    """The whole seconds and the fraction of a stamp's clock, then its date in seconds for each order."""
    match = _match(cell)
    if not match:
        return (math.nan,) * (2 + len(ORDERS))
    date, hours, minutes, seconds, fraction, millis, half, sign, zone_hours, zone_minutes = match.groups("")
    if fraction and not seconds:
        hours, minutes, seconds = "", hours, minutes
    hour = int(hours or 0) % 12 + 12 * (half in "pP") if half else int(hours or 0)
    zone = int(f"{sign}1") * (60 * int(zone_hours or 0) + int(zone_minutes or 0))
    whole = 3600 * hour + 60 * (int(minutes or 0) - zone) + int(seconds or 0)
    return whole, float(f"0.{fraction or millis}"), *_midnights(date)


@functools.lru_cache(maxsize=64)
def _midnights(date: str) -> tuple[float, ...]:
    orders = ORDERS[:1] * len(ORDERS) if re.match(r"\d{4}|.*[a-z]{3}[ .-]+\d+$", date, re.I) else ORDERS
    try:
        return tuple(
            DAY * dateutil.parser.parse(date or "2000-01-01", dayfirst=d, yearfirst=y).toordinal()
            for d, y in orders
        )
    except ValueError:
        return (math.nan,) * len(ORDERS)
