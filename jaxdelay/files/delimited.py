"""Logs saved as text: CSV, TSV and columns between spaces."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import chardet
import clevercsv
import pandas as pd

from ..results import JaxdelayError
from . import layout
from .cells import decimal_mark, is_number
from .table import CHUNK_CELLS, SAMPLE_ROWS, Table

HEAD_BYTES = 1 << 18
# A file of numbers has too few letters to tell other code pages apart.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def read_text(path: Path, separator: str | None, encoding: str | None) -> Table:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    encoding = encoding or chardet.detect(head, include_encodings=ENCODINGS)["encoding"] or "utf-8"
    lines = io.TextIOWrapper(io.BytesIO(head), encoding, errors="replace").readlines()
    lines = lines[: -1 if len(head) == HEAD_BYTES else None][:SAMPLE_ROWS]
    separator = separator or _separator(lines)

    reader = csv.reader(
        map(str.lstrip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    rows, ends = [], [0]
    for row in reader:
        rows.append(row)
        ends.append(reader.line_num)
    start = layout.data_start(rows)
    if start is None:
        raise JaxdelayError(
            f"{path.name} has no rows of numbers in its first {SAMPLE_ROWS:,} lines. Check the export, or "
            "name the separator with separator=."
        )

    data = [row for row in rows[start:] if any(row)]
    above = rows[:start]
    if separator == " ":
        above = [_spaced_names(line, data[0]) for line in lines[: ends[start]]]
    header, width = layout.header_rows(above, data)
    if not header:
        _refuse_split_decimals(path, above, data[0], ends[start] + 1, separator)
    decimal = decimal_mark(cell for row in data[:100] for cell in row) or (
        "," if separator == ";" and any("," in cell for cell in data[0]) else None
    )
    # One spare column, where a line that has too many values shows.
    spare = max(width, *map(len, rows[start:])) + 1

    def chunks(as_text: Sequence[int]) -> Iterator[pd.DataFrame]:
        with path.open(encoding=encoding, errors="replace") as file:
            for _ in range(ends[start]):
                file.readline()
            with pd.read_csv(
                file,
                sep=r"\s+" if separator == " " else separator,
                decimal="," if decimal == "," and separator != "," else ".",
                names=range(spare),
                dtype=dict.fromkeys(as_text, object),
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                chunksize=max(CHUNK_CELLS // spare, SAMPLE_ROWS),
            ) as frames:
                try:
                    for frame in frames:
                        frame.index += ends[start] + 1
                        _refuse_extra_values(path, frame.iloc[:, width:], width)
                        yield frame.dropna(how="all")
                except pd.errors.ParserError as error:
                    found = re.search(r"(?:line|row) (\d+)", str(error))
                    line = f", near line {int(found[1]) + ends[start]}," if found else ""
                    raise JaxdelayError(
                        f"{path.name}{line} has too many values or an unclosed quote. Correct or delete "
                        "that line."
                    ) from None

    sample = pd.DataFrame([(row + [""] * width)[:width] for row in data], dtype=object)
    return Table(path.name, header, sample, chunks, "line", decimal)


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
    return next((names for names in splits if len(names) == count), [])


def _refuse_split_decimals(
    path: Path, above: list[list[str]], row: list[str], line: int, separator: str
) -> None:
    """Unquoted decimal commas between commas would pass for a table of whole numbers under a title."""
    names = len(above[-1]) if above else 0
    if separator == "," and names > 1 and all(cell.strip().lstrip("-").isdigit() for cell in row):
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
