"""The values of a function over a grid, with the status of each cell."""

import dataclasses
import math
import os
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Shaped

from ..results import Result
from . import storage

OK, NONFINITE, ERROR, PENDING = "ok", "nonfinite", "error", "pending"
# An output with more entries than this goes into one column of arrays, and not a column per entry.
FRAME_ENTRIES = 64


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """`values` is the function's output as NumPy arrays, with one leading axis for each of `axes`.

    `status` is "ok", the name of a failed `Result` in the output, "nonfinite", "error" where the cell raised
    an exception, or "pending" where an interrupted sweep did not get to it. `message` gives the cause.
    """

    axes: dict[str, np.ndarray]
    values: Any
    status: Shaped[np.ndarray, "*grid"]
    message: Shaped[np.ndarray, "*grid"]

    @classmethod
    def of(cls, axes: dict[str, Any], values: Any) -> SweepResult:
        """The result for values that are computed already, with each cell's status read from them."""
        axes = {name: np.asarray(points) for name, points in axes.items()}
        values = jax.device_get(values)
        return cls(axes, values, *judge(values, tuple(map(len, axes.values()))))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.status.shape

    @property
    def ok(self) -> Bool[np.ndarray, "*grid"]:
        return self.status == OK

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """Each array of `values` under a dotted name such as "controller.K0", or "value" for a lone one."""
        return {
            jax.tree_util.keystr(path, simple=True, separator=".") or "value": leaf
            for path, leaf in jax.tree.leaves_with_path(self.values)
            if eqx.is_array(leaf)
        }

    def to_frame(self) -> Any:
        """A pandas DataFrame with one row per cell: its coordinates, its outputs and its status."""
        import pandas as pd

        cells = self.status.size
        indices = np.unravel_index(np.arange(cells), self.shape)
        columns: dict[str, Any] = {}

        def add(name: str, column: np.ndarray) -> None:
            while name in columns:
                name += "_"
            columns[name] = column if column.ndim == 1 else list(column)

        for (name, points), index in zip(self.axes.items(), indices, strict=True):
            add(name, points[index])
        for name, leaf in self.outputs.items():
            rows = leaf.reshape(cells, *leaf.shape[len(self.shape) :])
            if rows.ndim == 1 or rows[0].size > FRAME_ENTRIES:
                add(name, rows)
            else:
                for entry in np.ndindex(rows.shape[1:]):
                    add(f"{name}[{','.join(map(str, entry))}]", rows[:, *entry])
        add("status", self.status.reshape(-1))
        return pd.DataFrame(columns)

    def save(self, path: str | os.PathLike) -> None:
        """Write a NumPy archive. The file is replaced whole, or not at all."""
        storage.save(path, self)

    @classmethod
    def load(cls, path: str | os.PathLike) -> SweepResult:
        """Reopen a saved sweep. Its objects come back as dicts of their arrays, and its lists as tuples."""
        axes, paths, leaves, status, message, _ = storage.read(path)
        return cls(axes, storage.nest(list(zip(paths, leaves, strict=True))), status, message)

    def __repr__(self) -> str:
        grid = " × ".join(f"{len(points)} {name}" for name, points in self.axes.items())
        counts = ", ".join(
            f"{(self.status == name).sum():,} {name}" for name in sorted(set(self.status.flat))
        )
        return f"SweepResult({grid}: {counts})"


def repeated(text: str, cells: int) -> np.ndarray:
    """`np.full` would make a new string for each cell."""
    return np.array([text], object).repeat(cells)


def judge(values: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The status and the message of each cell. A failed `Result` says more than the NaN it leaves."""
    cells = math.prod(shape)
    status, message = repeated(OK, cells), repeated("", cells)
    # A design or a solution has its own verdict, and uses NaN for what does not apply.
    for leaf in jax.tree.leaves(
        values, is_leaf=lambda node: isinstance(getattr(node, "result", None), Result)
    ):
        if eqx.is_inexact_array(leaf):
            failed = ~np.isfinite(leaf).reshape(cells, leaf.size // cells).all(axis=1)
            status[failed], message[failed] = NONFINITE, "The output holds NaN or infinity."
    for node in reversed(jax.tree.leaves(values, is_leaf=lambda node: isinstance(node, Result))):
        if isinstance(node, Result):
            codes = np.reshape(node.code, (cells, -1))
            for code in np.unique(codes[codes != 0]):
                failed = (codes == code).any(axis=1)
                status[failed], message[failed] = node.statuses(code).name, node.statuses(code).message
    return status.reshape(shape), message.reshape(shape)
