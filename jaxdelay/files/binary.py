"""Logs that are not text: workbooks, MATLAB and NumPy files, and DataFrames."""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..results import JaxdelayError
from . import layout
from .cells import text
from .table import SAMPLE_ROWS, Table


def read_frame(frame: pd.DataFrame) -> Iterator[Table]:
    """An index that could hold the times becomes the last column."""
    header = [
        [text(name) for name in frame.columns.get_level_values(k)] for k in range(frame.columns.nlevels)
    ]
    labels = {label: [k] for k, label in enumerate(frame.columns) if isinstance(label, int)}
    index = frame.index
    frame = frame.set_axis(range(frame.shape[1]), axis=1).reset_index(drop=True)
    if index.nlevels == 1 and (index.name is not None or index.dtype.kind in "fmM"):
        frame[frame.shape[1]] = index
        header = [[*row, "time" if index.name is None else text(index.name)] for row in header]
    if frame.empty:
        raise JaxdelayError("The DataFrame is empty.")
    yield Table("The DataFrame", header, frame, aliases=labels)


def read_workbook(path: Path, sheet: str | None) -> Iterator[Table]:
    """Each sheet that holds numbers, or the one named."""
    from python_calamine import CalamineWorkbook

    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    if sheet is not None and sheet not in book.sheet_names:
        raise JaxdelayError(f"{path.name} has no sheet {sheet!r}. Its sheets are {book.sheet_names}.")
    for name in book.sheet_names if sheet is None else [sheet]:
        rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        start = layout.data_start(rows[:SAMPLE_ROWS])
        if start is not None:
            header, width = layout.header_rows(rows[:start], rows[start : start + layout.TYPICAL_ROWS])
            frame = pd.DataFrame(rows[start:], index=range(start + 1, len(rows) + 1)).iloc[:, :width]
            yield Table(f"{path.name}, sheet {name!r}", header, frame[frame.ne("").any(axis=1)])


def read_matlab(path: Path) -> Iterator[Table]:
    from pymatreader import read_mat

    return _tables(path.name, read_mat(path))


def read_numpy(path: Path) -> Iterator[Table]:
    with path.open("rb") as file:
        stored = np.load(file)
        return _tables(path.name, {"data": stored} if isinstance(stored, np.ndarray) else dict(stored))


def _tables(source: str, variables: Mapping[str, Any]) -> Iterator[Table]:
    """One table for each length of variable, the longest first. Samples run along the longer side."""
    by_length: dict[int, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name, array in _arrays(variables):
        by_length[max(array.shape)][name] = array.T if array.shape[0] < array.shape[-1] else array
    for length in sorted(by_length, reverse=True):
        names: list[str] = []
        columns: list[np.ndarray] = []
        matrices: dict[str, list[int]] = {}
        for name, array in by_length[length].items():
            if array.ndim == 2:
                positions = list(range(len(names), len(names) + array.shape[1]))
                matrices |= {name.rpartition(".")[2]: positions, name: positions}
            names += [name] if array.ndim == 1 else [f"{name}[{k}]" for k in range(array.shape[1])]
            columns += list(array.reshape(length, -1).T)
        # A field of a structure also goes by its own name.
        header = [names, [name.rpartition(".")[2] for name in names]]
        yield Table(source, header, pd.DataFrame(dict(enumerate(columns)), copy=False), aliases=matrices)


def _arrays(variables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The vectors and matrices among the variables, and in their fields."""
    for name, value in variables.items():
        if isinstance(value, list) and value and all(isinstance(item, float | int | str) for item in value):
            value = np.array(value)
        if isinstance(value, np.ndarray) and value.dtype.names:
            value = {field: value[field] for field in value.dtype.names}
        if isinstance(value, Mapping):
            yield from _arrays(value, f"{prefix}{name}.")
        elif (
            isinstance(value, np.ndarray) and value.dtype.kind in "biufmMU" and value.squeeze().ndim in (1, 2)
        ):
            yield prefix + name, value.squeeze()
