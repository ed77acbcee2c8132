"""Logs saved as text: CSV, TSV and columns between spaces."""

import csv
import dataclasses
import io
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import chardet
import clevercsv
import pandas as pd

from ..results import JaxdelayError
from . import layout
from .cells import decimal_mark, is_number
from .stamps import is_stamp
from .table import CHUNK_CELLS, SAMPLE_ROWS, Table

HEAD_BYTES = 1 << 18
# A file of numbers has too few letters to tell other code pages apart.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@dataclasses.dataclass(frozen=True)
class Body:
    """The lines of data in a text file, which pandas reads once their form is known."""

    path: Path
    encoding: str
    separator: str
    decimal: str | None
    lines_above: int
    # The table's columns, and how many cells the sampled lines have as a rule and at most.
    width: int
    usual: int
    longest: int

    def chunks(self, as_text: Sequence[int]) -> Iterator[pd.DataFrame]:
        try:
            for frame in self._frames(as_text):
                frame.index += self.lines_above + 1
                _refuse_extra_values(self.path, frame.iloc[:, self.width :], self.width)
                frame = frame.dropna(how="all")
                yield _blank_short_rows(frame, self.usual) if self.separator == " " else frame
        except pd.errors.ParserError as error:
            found = re.search(r"(?:line|row) (\d+)", str(error))
            line = f", near line {int(found[1]) + self.lines_above}," if found else ""
            raise JaxdelayError(
                f"{self.path.name}{line} has too many values or an unclosed quote. Correct or delete it."
            ) from None

    def _frames(self, as_text: Sequence[int]) -> Iterator[pd.DataFrame]:
        # One spare column, where a line that has too many values shows.
        columns = max(self.width, self.longest) + 1
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            for _ in range(self.lines_above):
                file.readline()
            yield from pd.read_csv(
                file,
                sep=r"\s+" if self.separator == " " else self.separator,
                decimal="," if self.decimal == "," and self.separator != "," else ".",
                names=range(columns),
                dtype=dict.fromkeys(as_text, object),
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                chunksize=max(CHUNK_CELLS // columns, SAMPLE_ROWS),
            )


def read_text(path: Path, separator: str | None, encoding: str | None) -> Table:
    lines, encoding = _first_lines(path, encoding)
    separator = separator or _separator(lines)
    reader = csv.reader(
        map(str.lstrip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    # A quoted cell may span lines.
    ends = [(row, reader.line_num) for row in reader]
    rows = [row for row, _ in ends]
    start = layout.data_start(rows)
    if start is None:
        raise JaxdelayError(
            f"{path.name} has no rows of numbers in its first {SAMPLE_ROWS:,} lines. Check the export, or "
            "name the separator with separator=."
        )
    lines_above = ends[start - 1][1] if start else 0
    above, data = rows[:start], [row for row in rows[start:] if any(row)]
    if separator == " ":
        above = [_spaced_names(line, data[0]) for line in lines[:lines_above]]
    header, width = layout.header_rows(above, data)
    if not header and separator == ",":
        _refuse_split_decimals(path, above, data[0], lines_above + 1)

    decimal = decimal_mark(cell for row in data for cell in row)
    if decimal is None and separator == ";" and any("," in cell for cell in data[0]):
        decimal = ","
    usual = statistics.mode(sum(map(bool, row)) for row in data)
    body = Body(path, encoding, separator, decimal, lines_above, width, usual, max(map(len, rows[start:])))
    sample = pd.DataFrame([(row + [""] * width)[:width] for row in data], dtype=object)
    return Table(path.name, header, sample, body.chunks, "line", decimal)


def _first_lines(path: Path, encoding: str | None) -> tuple[list[str], str]:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    encoding = encoding or chardet.detect(head, include_encodings=ENCODINGS)["encoding"] or "utf-8"
    lines = io.TextIOWrapper(io.BytesIO(head), encoding, errors="replace").readlines()
    return lines[: -1 if len(head) == HEAD_BYTES else None][:SAMPLE_ROWS], encoding


def _separator(lines: list[str]) -> str:
    body = [line for line in lines[-100:] if re.search(r"\d", line) and not line.startswith("#")][-30:]
    dialect = clevercsv.Detector().detect("".join(body), delimiters=list(",;\t|"))
    return (dialect and dialect.delimiter) or " "


def _spaced_names(line: str, data: list[str]) -> list[str]:
    """The names in a line above columns between spaces, where a name may hold spaces itself."""
    line = re.sub(r"^\s*(#+|%|//)", "", line).strip()
    count = sum(map(bool, data))
    words = [name.strip('"') for name in re.findall(r'"[^"]*"|[^\s(\[]+(?:\s*[(\[].*?[)\]])?|\S+', line)]
    splits = (re.split(r"\s*[,;]\s*", line), words, re.split(r"\s{2,}|\t", line))
    # One name may stand over a date and its clock time.
    padded = (["date", *names] for names in splits if is_stamp(" ".join(data[:2])))
    return next((names for names in (*splits, *padded) if len(names) == count), [])


def _blank_short_rows(frame: pd.DataFrame, usual: int) -> pd.DataFrame:
    """Between spaces, a missing value shifts the rest of its row into the wrong columns."""
    short = [line for line, cell in frame.loc[frame[usual - 1].isna(), 0].items() if layout.is_value(cell)]
    if short:
        frame = frame.astype(object)
        frame.loc[short] = "nan"
    return frame


def _refuse_split_decimals(path: Path, above: list[list[str]], row: list[str], line: int) -> None:
    """Unquoted decimal commas between commas would pass for a table of whole numbers under a title."""
    names = len(above[-1]) if above else 0
    if names > 1 and all(cell.strip().lstrip("-").isdigit() for cell in row):
        raise JaxdelayError(
            f"{path.name}, line {line}, has {len(row)} values ({','.join(row)}) under {names} names. If the "
            "commas are also decimal marks, save the file with semicolons. Else name every column."
        )


def _refuse_extra_values(path: Path, extra: pd.DataFrame, width: int) -> None:
    """A number past the last column means that the line's cells have shifted, or two lines have merged."""
    for line, *cells in extra.dropna(how="all").itertuples():
        if any(map(is_number, cells)):
            raise JaxdelayError(
                f"{path.name}, line {line}, has more than the {width} values of the other lines. Correct or "
                "delete that line."
            )
