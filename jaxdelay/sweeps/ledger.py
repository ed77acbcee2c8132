"""The cells of a running sweep: their values so far, on disk and across hosts."""

import io
import math
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from ..results import JaxdelayError
from . import storage
from .axes import Cells, Grid
from .program import Program
from .result import ERROR, PENDING, SweepResult, judge, repeated

MAX_BYTES = 2**34
# The least time between saves, and the most of a sweep's time that they may take.
SAVE_SECONDS, SAVE_SHARE = 10.0, 0.1


class Ledger:
    """One row per cell for each array of the output. Cases whose shapes differ are padded to the largest."""

    def __init__(self, grid: Grid, programs: list[Program]):
        self.grid, self.program = grid, programs[0]
        forms = [(p.structure, [a.ndim for a in p.outputs], jax.tree.leaves(p.fixed)) for p in programs]
        if any(form != forms[0] for form in forms):
            raise JaxdelayError(
                "The output's structure changes with the static axes. Return a dict of arrays with the same "
                "names and numbers of axes for each."
            )
        leaves = [
            (
                tuple(map(max, zip(*(a.shape for a in arrays), strict=True))),
                jnp.result_type(*(a.dtype for a in arrays)),
            )
            for arrays in zip(*(program.outputs for program in programs), strict=True)
        ]
        size = grid.cells * sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in leaves)
        if size > MAX_BYTES:
            raise JaxdelayError(
                f"The results would take {size / 2**30:,.0f} GiB, and the limit is {MAX_BYTES >> 30}. Return "
                "less from each cell, or use fewer cells."
            )
        self.leaves = [
            np.full((grid.cells, *shape), np.nan if jnp.issubdtype(dtype, jnp.inexact) else 0, dtype)
            for shape, dtype in leaves
        ]
        self.status = repeated(PENDING, grid.cells)
        self.message = repeated("The sweep stopped before this cell.", grid.cells)
        self.pending = np.ones(grid.cells, bool)
        self.path: Path | None = None
        self.fingerprint: str | None = None
        self.save_at = math.inf

    def record(self, cells: Cells, outcome: list[np.ndarray] | Exception) -> None:
        if isinstance(outcome, Exception):
            self._enter(cells, [], ERROR, _cause(outcome))
        else:
            self._enter(
                cells, outcome, *judge(jax.tree.unflatten(self.program.structure, outcome), cells.shape)
            )
        if time.monotonic() > self.save_at:
            self.save()

    def _enter(self, cells: Cells, leaves: list[np.ndarray], status: Any, message: Any) -> None:
        for leaf, rows in zip(self.leaves, leaves, strict=False):
            leaf[:, *map(slice, rows.shape[1:])][cells] = rows
        self.status[cells], self.message[cells], self.pending[cells] = status, message, False

    def result(self) -> SweepResult:
        shape = self.grid.shape
        values = self.program.unflatten([leaf.reshape(shape + leaf.shape[1:]) for leaf in self.leaves])
        return SweepResult(self.grid.axes, values, self.status.reshape(shape), self.message.reshape(shape))

    def resume(self, path: Path, fingerprint: str) -> None:
        """Take up what the file holds, if there is one, and keep it up to date from now on."""
        if path.exists():
            stored = storage.read(path)
            if stored.fingerprint != fingerprint:
                raise JaxdelayError(
                    f"{path} is from another sweep: the function, its data, the axes or the version of JAX "
                    "differ. Delete it to start again, or pass another path."
                )
            # A cell that raised is tried again, since the cause may have passed.
            done = (stored.status != PENDING) & (stored.status != ERROR)
            leaves = [leaf[done] for leaf in stored.leaves]
            self._enter(np.flatnonzero(done), leaves, stored.status[done], stored.message[done])
        self.path, self.fingerprint = path, fingerprint
        self.save()

    def confirm(self, cells: Cells, outcome: list[np.ndarray] | Exception) -> None:
        """Refuse to go on from a file whose cells differ from these."""
        if isinstance(outcome, Exception) or not all(
            np.allclose(leaf[:, *map(slice, rows.shape[1:])][cells], rows, rtol=1e-9, atol=0, equal_nan=True)
            for leaf, rows in zip(self.leaves, outcome, strict=True)
        ):
            raise JaxdelayError(
                f"{self.path} is from another sweep: a callback gives other values now. Delete it to start "
                "again, or pass another path."
            )

    def save(self) -> None:
        if self.path is not None:
            start = time.monotonic()
            storage.save(self.path, self.result(), self.fingerprint)
            self.save_at = start + max(SAVE_SECONDS, (time.monotonic() - start) / SAVE_SHARE)

    def exchange(self) -> None:
        """Send this host's cells to the others, and take theirs. As a file, so that messages travel too."""
        cells, file = np.flatnonzero(~self.pending), io.BytesIO()
        leaves = [leaf[cells] for leaf in self.leaves]
        mine = storage.Stored(
            {"cell": cells}, [[]] * len(leaves), leaves, self.status[cells], self.message[cells]
        )
        storage.write(file, mine)
        sent = np.frombuffer(file.getbuffer(), np.uint8)
        sizes = multihost_utils.process_allgather(np.array(len(sent)))
        parcels = multihost_utils.process_allgather(np.pad(sent, (0, sizes.max() - len(sent))))
        for parcel, size in zip(parcels, sizes, strict=True):
            theirs = storage.read(io.BytesIO(parcel[:size].tobytes()))
            self._enter(theirs.axes["cell"], theirs.leaves, theirs.status, theirs.message)


def _cause(error: Exception) -> str:
    """The message of an exception, without the traceback that JAX puts before it."""
    text = (
        str(error).rpartition("RuntimeError: ")[2]
        if isinstance(error, jax.errors.JaxRuntimeError)
        else str(error)
    )
    lines = text.strip().splitlines() or [type(error).__name__]
    return lines[-1] if "Traceback" in text else lines[0]
