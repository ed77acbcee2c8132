"""The columns that the user names: in one table, in several, or among a historian's tags."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..results import JaxdelayError
from .cells import text
from .layout import is_word
from .stamps import is_stamp
from .table import SAMPLE_ROWS, VALUE_NAME, Key, Table, bare, folded, matching

TAG_NAME = re.compile(r"tag|name|variable|signal|channel|point|item|sensor|field|topic|metric|id$", re.I)
QUALITY_NAME = re.compile(r"qualit|status", re.I)


class Channel(NamedTuple):
    table: Table
    column: int

    @property
    def name(self) -> str:
        name = self.table.name(self.column)
        return f"{self.table.sheet}.{name}" if self.table.sheet and VALUE_NAME.fullmatch(name) else name


def as_keys(columns: Key | Sequence[Key] | None) -> list[Key]:
    listed = np.iterable(columns) and not isinstance(columns, str)
    keys: list[Key] = [] if columns is None else list(columns) if listed else [columns]  # type: ignore[arg-type, list-item]
    for key in keys:
        if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
            raise JaxdelayError(f"A column is given by its name or its position, not by {key!r}.")
    return keys


def choose(tables: list[Table], keys: list[Key], clocks: list[Key]) -> dict[Key, list[Channel]]:
    """From the first table that has every column and clock, or else each from wherever it is."""
    if not tables:
        raise JaxdelayError(
            "The file holds no columns of numbers. Save MATLAB tables and timeseries as arrays, or as CSV."
        )
    whole = (table for table in tables if all(map(table.find, keys + clocks)))
    if table := next(whole, None):
        if others := [other.sheet for other in whole if other.sheet]:
            table.notes.append(f"Read the sheet {table.sheet!r}, and not {others}. Choose with sheet=.")
        return {key: [Channel(table, column) for column in table.find(key)] for key in keys}
    tags = [found for table in tables if (found := _Tags.of(table))]
    return {key: _anywhere(tables, tags, key) for key in keys}


def _anywhere(tables: list[Table], tags: list[_Tags], key: Key) -> list[Channel]:
    searches = (
        lambda: [[Channel(table, column) for column in table.named(key)] for table in tables],
        lambda: [[one.channel(k)] for one in tags for k in matching(str(key), [one.names])],
        # A sheet of times and values goes by its own name.
        lambda: [[Channel(one, 1)] for one in tables if one.width == 2 and matching(str(key), [[one.sheet]])],
        lambda: [[Channel(one, column) for column in one.find(key)] for one in tables if len(tables) == 1],
    )
    for search in searches:
        if len(found := list(filter(None, search()))) == 1:
            return found[0]
        if found:
            names = [f"{table.sheet}.{table.name(column)}".lstrip(".") for (table, column), *_ in found]
            raise JaxdelayError(f"{key!r} fits each of {names}. Give one of these names.")
    raise missing(tables, key, [name for one in tags for name in one.names])


def missing(tables: list[Table], key: Key, tags: Sequence[str] = ()) -> JaxdelayError:
    lines = []
    for table in tables:
        close = difflib.get_close_matches(
            str(key), [*(table.name(k) for k in range(table.width) if table.header), *tags], n=1
        )
        hint = f" Did you mean {close[0]!r}?" if close else ""
        lines.append(f"{table.source} has no column {key!r}.{hint} {table.listing()}")
    return JaxdelayError("\n".join(lines) + (f" Its tags include {list(tags[:50])}." if tags else ""))


@dataclasses.dataclass
class _Tags:
    """A historian's table, with a row for each tag, time and value."""

    table: Table
    tag: int
    value: int

    @classmethod
    def of(cls, table: Table) -> _Tags | None:
        names = [folded(bare(table.name(k))) for k in range(table.width)]
        heads = [table.frame[k].iloc[:SAMPLE_ROWS] for k in range(table.width)]
        worded = [k for k, cells in enumerate(heads) if all(map(is_word, cells.iloc[:3]))]
        values = [k for k, name in enumerate(names) if VALUE_NAME.fullmatch(name.rpartition(".")[2])]
        if not values and len(worded) == 1 and table.width == 3:
            values = [k for k in range(3) if k not in worded and not is_stamp(heads[k].iloc[0])][-1:]
        named = [k for k, name in enumerate(names) if TAG_NAME.search(name) and k not in values]
        tags = [k for k in named if k in worded] or named or worded
        return cls(table, tags[0], values[0]) if tags and len(values) == 1 else None

    @functools.cached_property
    def codes(self) -> tuple[np.ndarray, pd.Index]:
        codes, cells = pd.factorize(self.table.frame[self.tag], use_na_sentinel=False)
        merged, names = pd.factorize(pd.Index([text(cell).removesuffix(".0") for cell in cells]))
        return merged[codes], names

    @property
    def names(self) -> list[str]:
        return self.codes[1].tolist()

    def channel(self, index: int) -> Channel:
        """The rows of one tag, whose value is blank where the historian calls its quality bad."""
        table, name = self.table, self.names[index]
        frame = table.frame[self.codes[0] == index]
        if alike := [
            other for other in self.names if other != name and folded(other).rstrip(".") == folded(name)
        ]:
            table.notes.append(f"Took {alike} for other tags than {name!r}, and left their rows out.")
        for k in range(table.width):
            if QUALITY_NAME.search(table.name(k)):
                frame[self.value] = frame[self.value].mask(_is_bad(frame[k]))
        header = [list(row) for row in table.header] or [["" if k == self.tag else "time" for k in range(3)]]
        header[0][self.value] = name
        return Channel(dataclasses.replace(table, header=header, frame=frame, empty=()), self.value)


def _is_bad(quality: pd.Series) -> pd.Series:
    """In words, or in OPC's codes, where 192 is good and those below 64 are bad."""
    if quality.dtype.kind in "iuf":
        return (quality < 64) & (quality == 192).any()
    return quality.astype(str).str.match(r"\s*bad", case=False)
