"""Where the data start in a file or a sheet, and which of the rows above them name the columns."""

import collections
import re
from collections.abc import Sequence
from typing import Any

from .cells import is_blank, is_number, text
from .stamps import is_stamp, unit_of

# Rows from the end of the sample that show what a row of data looks like.
TYPICAL_ROWS = 30
HEADER_ROWS = 5


def data_start(rows: Sequence[Sequence[Any]]) -> int | None:
    """The index of the first row of data among the first rows of a table, if there is one."""
    filled = [k for k, row in enumerate(rows) if any(map(text, row))]
    typical = [rows[k] for k in filled[-TYPICAL_ROWS:]]
    most = max((sum(map(_is_value, row)) for row in typical), default=0)
    typical = [row for row in typical if 2 * sum(map(_is_value, row)) > most]
    votes = collections.Counter(k for row in typical for k, cell in enumerate(row) if _is_value(cell))
    votes.subtract(k for row in typical for k, cell in enumerate(row) if _is_word(cell))
    numeric = [k for k, count in votes.items() if count > 0]

    def tally(index: int) -> tuple[int, int]:
        cells = [rows[index][k] for k in numeric if k < len(rows[index])]
        return sum(map(_is_value, cells)), sum(map(_is_word, cells))

    def clean(index: int) -> bool:
        values, words = tally(index)
        return values >= min(2, len(numeric)) and words == 0

    if not numeric:
        return None
    # Two clean rows together, since one alone may be a date or a list of gains among the titles.
    pairs = (k for k in range(len(filled) - 1) if clean(filled[k]) and clean(filled[k + 1]))
    first = next(pairs, next((k for k, index in enumerate(filled) if clean(index)), None))
    if first is None:
        return None
    # Rows just above that hold mostly numbers are data too, so that their bad cells get reported.
    while first and (above := tally(filled[first - 1]))[0] > above[1]:
        first -= 1
    numbered = first + 1 < len(filled) and _numbers_the_columns(rows[filled[first]], rows[filled[first + 1]])
    return filled[first + numbered]


def header_rows(above: Sequence[Sequence[Any]], used: Sequence[int], width: int) -> list[list[str]]:
    """Of the rows above the data, the one that names the `used` columns, then its units and groups."""
    rows = [[text(cell) for cell in row] for row in above if any(map(text, row))][-HEADER_ROWS:]
    rows = [row for row in rows if len(row) > max(used)]
    rows = [
        [re.sub(r"^(#+|%+\s|%(?=\w)|//)\s*", "", row[0]), *row[1:width]] + [""] * (width - len(row))
        for row in rows
    ]

    def names(row: list[str]) -> int:
        return len({row[k] for k in used if row[k] and not _is_unit(row[k])})

    def score(index: int) -> tuple[bool, int, int]:
        # Units follow the names, and can be as varied as they are.
        is_units = index > 0 and any(unit_of(cell) and _is_unit(cell) for cell in rows[index])
        return not is_units, names(rows[index]), index

    best = max(range(len(rows)), key=score, default=None)
    if best is None or 2 * sum(bool(rows[best][k]) for k in used) <= len(used):
        return []
    return rows[best:] + rows[:best][::-1]


def used_columns(rows: Sequence[Sequence[Any]]) -> list[int]:
    """The columns that hold numbers or stamps in the first rows of data."""
    rows = rows[:TYPICAL_ROWS]
    return sorted({k for row in rows[: len(rows) // 2 + 1] for k, cell in enumerate(row) if _is_value(cell)})


def _is_value(cell: Any) -> bool:
    return is_number(cell) or is_stamp(cell)


def _is_word(cell: Any) -> bool:
    return not is_blank(cell) and not _is_value(cell)


def _is_unit(cell: str) -> bool:
    return bool(re.fullmatch(r"[(\[].*[)\]]|[-=:_ ]+|°.|%|[mnuμ]?s|sec|min", cell))


def _numbers_the_columns(row: Sequence[Any], following: Sequence[Any]) -> bool:
    """Whether a row is the header 0, 1, 2 ... that pandas gives to columns without names."""
    cells = [text(cell) for cell in row if text(cell)]
    counts = len(cells) > 2 and cells == [str(k) for k in range(len(cells))]
    return counts and not all(text(cell).lstrip("-").isdigit() for cell in following)
