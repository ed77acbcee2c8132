"""Which column of a table holds the time of a channel."""

import re

import numpy as np
import pandas as pd

from ..results import JaxdelayError
from . import stamps
from .columns import missing
from .table import SAMPLE_ROWS, Key, Table, bare, folded
from .times import first_cell, unit_of

TIME_NAME = re.compile(
    r"^(t|ts|tout|x_value\d*|t[_ ].*|(?-i:t(\d+|[xyu])))$"
    r"|^([mun]?s|millis|micros|sec(ond)?s?|min(ute)?s?|hours?)$"
    r"|time|stamp|elapsed|epoch|clock|^date|zeit|^(temps|tiempo|tempo|tijd|tid|czas|время|时间|時間|時刻)\b",
    re.I,
)


def find_clocks(table: Table, columns: list[int], keys: list[Key]) -> dict[int, int]:
    """The time column of each of these columns, among those that the user names if there are any."""
    clocks = [clock for key in keys for clock in table.find(key)] if keys else _candidates(table, columns)
    if not clocks:
        raise missing([table], keys[0])
    if twice := set(clocks) & set(columns):
        raise chosen_twice(table.name(twice.pop()))
    own = {column: _nearest(table, clocks, column) for column in columns}
    for column, clock in own.items() if len(clocks) > 1 else ():
        table.notes.append(
            f"Took {table.name(clock)!r}, in column {clock}, for the time of {table.name(column)!r}."
        )
    return own


def chosen_twice(name: str) -> JaxdelayError:
    return JaxdelayError(
        f"The column {name!r} is chosen twice. Name each once among states, inputs, loads and time."
    )


def _candidates(table: Table, taken: list[int]) -> list[int]:
    """The likeliest time column, and those that are named like it, as in t1, x, t2, u."""
    ranks = {k: rank for k in range(table.width) if k not in taken and (rank := _rank(table, k))}
    if not ranks:
        raise JaxdelayError(
            f"{table.source} has no column that is clearly the time. Name it with time=, or give the "
            f"sampling interval with dt=. {table.listing()}"
        )
    best = max(ranks, key=ranks.__getitem__)
    words = {word for k in range(table.width) if k not in ranks for word in _words(table.name(k))}

    def stem(clock: int) -> list[str]:
        """A clock's name without numbers and the names of channels, however they are abbreviated."""
        own = _words(table.name(clock))
        return [word for word in own if TIME_NAME.search(word) or not any(w.startswith(word) for w in words)]

    alike = [k for k in ranks if (stem(k), ranks[k][0]) == (stem(best), ranks[best][0])]
    # Without a channel for each, they are one clock in two units, or temperatures.
    channels = set(range(table.width)) - set(ranks)
    if len(alike) > 1 and {_nearest(table, alike, column) for column in channels} != set(alike):
        alike = [best]
    others = [
        table.name(k) for k in ranks if k not in alike and not stamps.is_date(first_cell(table.frame[k]))
    ]
    if others or not table.header:
        rivals = f", and not {others}" if others else ""
        table.notes.append(f"Took {table.name(best)!r} for the time{rivals}. Name another with time=.")
    return alike


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^t)(?=[xyu]$)", " ", bare(name))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def _nearest(table: Table, clocks: list[int], column: int) -> int:
    """A channel's clock is in its structure, or shares its name, or else is the nearest on its left."""

    def parents(k: int) -> list[str]:
        return re.split(r"[.\[]", max(table.labels(k), key=len, default=""))[:-1]

    def kinship(clock: int) -> tuple[int, int, bool, int]:
        depth = sum(parents(clock)[: k + 1] == parents(column)[: k + 1] for k in range(len(parents(clock))))
        words = (word for word in _words(table.name(clock)) if not TIME_NAME.search(word))
        shared = sum(map(folded(table.name(column)).startswith, words))
        return depth, shared, clock < column, -abs(clock - column)

    return max(clocks, key=kinship)


def _rank(table: Table, column: int) -> tuple[bool, int] | None:
    """Whether a column is likely to be the time, and how fine it is. None if it cannot be."""
    labels, cells = table.labels(column), table.frame[column].iloc[:SAMPLE_ROWS]
    distinct = [cell for cell in cells.unique().tolist() if not pd.isna(cell) and cell != ""]
    if stamps.is_stamp(first_cell(cells)):
        return not stamps.is_date(distinct[len(distinct) // 2]), len(distinct)
    named = any(TIME_NAME.search(bare(label)) for label in labels)
    if not named and (column > 0 or (table.header and not any(map(unit_of, labels)))):
        return None
    values = table.numbers(column, SAMPLE_ROWS).values
    if not np.isfinite(values).any():
        # The last resort, since reading it shows the user what is wrong with it.
        return (False, 0) if named and distinct else None
    steps = np.sign(np.diff(values[np.isfinite(values)]))
    if abs(steps.sum()) < 0.6 * np.abs(steps).sum():
        return None
    # T and t1 may well be rising temperatures, but a temperature sometimes stands still or falls.
    if named and not re.match(r"T\b|T_|t\d", labels[0]) and len(distinct) > 1:
        return True, len(distinct)
    return (False, len(distinct)) if abs(steps.sum()) >= 0.95 * len(steps) else None
