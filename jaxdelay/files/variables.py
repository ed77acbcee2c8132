"""The nested variables of a MATLAB, NumPy, HDF5 or JSON file as tables."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from .table import VALUE_NAME, Key, Table

# The fields that name a signal, as in Simulink's structure with time.
LABELS = "label", "name", "tag"
Scalar = str | float | int | np.generic | None


class Variable(NamedTuple):
    path: str
    array: np.ndarray
    # The name that its structure gives to its values.
    label: str = ""


def tables_of(source: str, variables: object) -> list[Table]:
    """One table for each length of variable, the longest first."""
    by_length: dict[int, list[Variable]] = collections.defaultdict(list)
    for variable in _variables(variables, ""):
        by_length[len(variable.array)].append(variable)
    return [_table(source, by_length[length]) for length in sorted(by_length, reverse=True)]


def _table(source: str, variables: list[Variable]) -> Table:
    """A field also goes by its own name, and a field such as `values` by its structure's."""
    header: list[list[str]] = []
    columns: list[np.ndarray] = []
    # For each name, the columns of each variable that has it.
    owners: dict[str, dict[str, list[int]]] = collections.defaultdict(dict)
    for path, array, label in variables:
        *_, parent, field = f".{path}".split(".")
        names = [label, path, field, parent] if VALUE_NAME.fullmatch(field) else ["", path, field, ""]
        suffixes = [""] if array.ndim == 1 else [f"[{k}]" for k in range(array.shape[1])]
        for name in filter(None, names):
            owners[name][path] = list(range(len(header), len(header) + len(suffixes)))
        header += [[name and name + suffix for name in names] for suffix in suffixes]
        columns += list(array.reshape(len(array), -1).T)
    aliases: dict[Key, list[int]] = {
        name: paths.get(name, next(iter(paths.values())))
        for name, paths in owners.items()
        if name in paths or len(paths) == 1
    }
    frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    return Table(source, [list(row) for row in zip(*header, strict=True)], frame, aliases=aliases)


def _variables(value: object, path: str, label: str = "") -> Iterator[Variable]:
    """The vectors and matrices in a value. Samples run along the longer side."""
    match value:
        case np.ndarray() if value.dtype.names:
            yield from _variables({field: value[field] for field in value.dtype.names}, path)
        case np.ndarray() if value.size and value.squeeze().ndim in (1, 2) and value.dtype.kind not in "cV":
            array = value.squeeze()
            if isinstance(array.flat[0], bytes):
                array = np.strings.decode(array.astype("S"), errors="replace")
            yield Variable(path or "data", array.T if array.shape[0] < array.shape[-1] else array, label)
        case Mapping() if _is_struct_array(value):
            elements = zip(*value.values(), strict=True)
            yield from _variables([dict(zip(value, fields, strict=True)) for fields in elements], path)
        case Mapping():
            label = next((one for field in LABELS if isinstance(one := value.get(field), str)), "").strip(
                "<>"
            )
            for field, one in value.items():
                yield from _variables(one, f"{path}.{field}".removeprefix("."), label)
        case list() if _are_records(value):
            columns = pd.json_normalize(value).items()
            yield from _variables({name: cells.tolist() for name, cells in columns}, path)
        case list() if _has_a_header(value):
            yield from _variables({name: cells for name, *cells in zip(*value, strict=True)}, path)
        case list() if (cells := _cells(value)) is not None:
            yield from _variables(cells, path, label)
        case list():
            for k, one in enumerate(value):
                yield from _variables(one, f"{path}[{k}]")


def _holds_signals(entries: Iterable[object], count: int) -> bool:
    """Whether the `count` elements of an array are signals and not samples, by some of their fields."""
    return any(
        isinstance(one, list | np.ndarray) and np.iterable(one) and len(one) > count for one in entries
    )


def _is_struct_array(fields: Mapping[str, object]) -> bool:
    """pymatreader gives a struct array as one structure, whose fields list the elements' values."""
    lists = [one for one in fields.values() if isinstance(one, list)]
    alike = len(lists) == len(fields) and len(set(map(len, lists))) == 1
    return alike and any(_holds_signals(entries, len(entries)) for entries in lists)


def _are_records(items: list[object]) -> bool:
    first = items[0] if items else None
    return isinstance(first, dict) and not _holds_signals(first.values(), len(items))


def _has_a_header(rows: list[object]) -> bool:
    worded = [isinstance(row, list) and all(isinstance(cell, str) for cell in row) for row in rows[:2]]
    return worded == [True, False] and isinstance(rows[1], list | np.ndarray)


def _cells(items: list[object]) -> np.ndarray | None:
    """A list of single values as a vector, and one of equally long vectors as a matrix."""
    # MATLAB's empty cell is an empty matrix.
    items = [None if isinstance(item, np.ndarray) and not item.size else item for item in items]
    if all(issubclass(kind, Scalar) for kind in set(map(type, items))):
        return np.asarray(pd.Series(items))
    vectors = [_cells(item) if isinstance(item, list) else item for item in items]
    if all(
        isinstance(one, np.ndarray) and one.ndim == 1 and len(one) == np.size(vectors[0]) for one in vectors
    ):
        return np.array(vectors)
    return None
