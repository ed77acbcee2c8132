"""The cells of a log as numbers, in the spellings that loggers and spreadsheets use."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

MISSING = re.compile(
    r"|-+|\?|[+-]?(na|nan|nat|inf|infinity)|n/a|<na>|null|none|#[a-z/0]+[!?]?"
    # The states that a historian writes in place of a value.
    r"|bad( input)?|no data|i/o timeout|comm fail|calc failed|scan off|shutdown|pt created",
    re.I,
)
SWITCHES = {"true": "1", "on": "1", "false": "0", "off": "0"}
NUMBER = {
    mark: re.compile(rf"[+-]?(?=\{mark}?\d)(\d*|[1-9]\d?\d?({group}\d\d\d)+)(\{mark}\d*)?(e[+-]?\d+)?")
    for mark, group in {".": "[, '’]", ",": "[. '’]"}.items()
}


class Column(NamedTuple):
    """The values of a column, not finite where there is none, and which cells hold a word instead."""

    values: Float[np.ndarray, " rows"]
    words: Bool[np.ndarray, " rows"]
    # The first row whose number depends on a decimal mark that is not known.
    doubtful: int | None = None
    # A number whose decimal mark was assumed.
    assumed: str = ""

    @classmethod
    def of(cls, cells: pd.Series, values: Float[np.ndarray, " rows"]) -> Column:
        words = np.isnan(values)
        words[words] = [not is_blank(cell) for cell in cells[words].tolist()]
        return cls(values, words)


def numbers(cells: pd.Series, mark: str | None, usual: str) -> Column:
    """`mark` is the file's decimal mark, for a column that does not show its own.

    Where neither shows one, 1.005 has the `usual` mark, except beside whole numbers such as 995.
    """
    if cells.dtype.kind in "biuf":
        return Column(cells.to_numpy(float, na_value=np.nan), np.zeros(len(cells), bool))
    items = (cells if cells.dtype == object else cells.astype(str)).to_numpy(object)
    mark, assumed = decimal_mark(items) or mark, ""
    if mark is None:
        spelled = [
            _signed(cell) for cell in pd.unique(items) if isinstance(cell, str | int) and is_number(cell)
        ]
        if not any(cell.lstrip("+-").isdigit() for cell in spelled) and all(
            usual in cell for cell in spelled
        ):
            mark, assumed = usual, "".join(spelled[:1])
    values = pd.to_numeric(items, errors="coerce").astype(float)
    unusual = np.isnan(values) if mark == "." else [isinstance(cell, str) for cell in items]
    values[unusual] = [float(plain(cell, mark)) for cell in items[unusual]]
    words = Column.of(cells, values).words
    doubtful = next((int(row) for row in np.flatnonzero(words) if is_number(items[row])), None)
    return Column(values, words, doubtful, assumed)


def plain(cell: object, mark: str | None) -> str:
    """A cell as `float` spells it, given its decimal mark. It is "nan" if it is no number, or is in doubt."""
    spelled = _signed(cell)
    if not NUMBER[mark or "."].fullmatch(spelled) or (mark is None and re.search("[.,]", spelled)):
        return "nan"
    return re.sub(r"[. '’]" if mark == "," else r"[, '’]", "", spelled).replace(",", ".")


def decimal_mark(cells: Iterable[object]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            marks = [mark for mark, pattern in NUMBER.items() if pattern.fullmatch(_signed(cell))]
            if len(marks) == 1:
                return marks[0]
    return None


def written(cell: object) -> str:
    return str(cell).replace("\0", "").strip()


def text(cell: object) -> str:
    """A cell as trimmed text, with one spelling for characters that look alike."""
    return unicodedata.normalize("NFKC", written(cell))


def is_blank(cell: object) -> bool:
    """Whether a cell is empty, or holds one of the usual marks for a missing value."""
    return bool(MISSING.fullmatch(text(cell)))


def is_number(cell: object) -> bool:
    spelled = _signed(cell)
    return bool(NUMBER["."].fullmatch(spelled) or NUMBER[","].fullmatch(spelled))


def _signed(cell: object) -> str:
    """A cell without a trailing % or degree sign, and with a plain minus sign in front."""
    spelled = text(cell).lower().replace("−", "-").removesuffix("%").removesuffix("°c").rstrip()
    if spelled.startswith("(") and spelled.endswith(")"):
        return "-" + spelled[1:-1]
    return "-" + spelled[:-1] if spelled.endswith("-") else SWITCHES.get(spelled, spelled)
