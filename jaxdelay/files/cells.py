"""The cells of a log as numbers, in the spellings that loggers and spreadsheets use."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

MISSING = re.compile(r"|-+|\?|[+-]?(na|nan|nat|inf|infinity)|n/a|<na>|null|none|#[a-z/0]+[!?]?", re.I)
SWITCHES = {"true": "1", "on": "1", "false": "0", "off": "0"}
NUMBER = {
    mark: re.compile(rf"[+-]?(?=\{mark}?\d)(\d*|[1-9]\d?\d?({group}\d\d\d)+)(\{mark}\d*)?(e[+-]?\d+)?")
    for mark, group in {".": "[, '’]", ",": "[. '’]"}.items()
}


def text(cell: Any) -> str:
    """A cell as trimmed text, with one spelling for characters that look alike."""
    return unicodedata.normalize("NFKC", str(cell)).replace("\0", "").strip()


def is_blank(cell: Any) -> bool:
    """Whether a cell is empty, or holds one of the usual marks for a missing value."""
    return bool(MISSING.fullmatch(text(cell)))


def plain(cell: Any, mark: str) -> str | None:
    """A cell as `float` spells it, given the decimal mark, or None if it is no number."""
    spelled = _signed(cell)
    if not NUMBER[mark].fullmatch(spelled):
        return None
    return re.sub(rf"[^\de+\-{mark}]", "", spelled).replace(",", ".")


def is_number(cell: Any) -> bool:
    return any(plain(cell, mark) for mark in NUMBER)


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    for spelled in (
        _signed(cell) for cell in cells if isinstance(cell, str) and ("." in cell or "," in cell)
    ):
        marks = [mark for mark, pattern in NUMBER.items() if pattern.fullmatch(spelled)]
        if len(marks) == 1:
            return marks[0]
    return None


def numbers(
    cells: pd.Series, mark: str | None
) -> tuple[Float[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """The values of a column, NaN where there is none, and which cells hold a word instead.

    `mark` is the file's decimal mark, for a column that does not show its own.
    """
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(float, na_value=np.nan)
        return np.where(np.isfinite(values), values, np.nan), np.zeros(len(cells), bool)
    items = cells.tolist()
    mark = decimal_mark(items) or mark
    values = np.array([_number(cell, mark) for cell in items], float)
    words = ~np.isfinite(values)
    values[words] = np.nan
    words[words] = [not is_blank(items[k]) for k in np.flatnonzero(words)]
    return values, words


def _number(cell: Any, mark: str | None) -> float:
    if mark != "," or not isinstance(cell, str):
        try:
            return float(cell)
        except (TypeError, ValueError):
            if mark is None and "," in str(cell):
                return math.nan
    return float(plain(cell, mark or ".") or "nan")


def _signed(cell: Any) -> str:
    """A cell without a trailing % or degree sign, and with a plain minus sign in front."""
    spelled = text(cell).lower().replace("−", "-").removesuffix("%").removesuffix("°c").rstrip()
    if spelled.startswith("(") and spelled.endswith(")"):
        return "-" + spelled[1:-1]
    return "-" + spelled[:-1] if spelled.endswith("-") else SWITCHES.get(spelled, spelled)
