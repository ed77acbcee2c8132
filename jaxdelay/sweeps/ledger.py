"""The cells of a running sweep: their values so far, on disk and across hosts."""

import io
import json
import math
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Int

from ..results import JaxdelayError
from . import storage
from .axes import Grid
from .program import Program
from .result import ERROR, PENDING, SweepResult, judge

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
        size = grid.cells * sum(math.prod(shape) * dtype.itemsize for shape, dtype in leaves)
        if size > MAX_BYTES:
            raise JaxdelayError(
                f"The results would take {size / 2**30:,.0f} GiB, and the limit is {MAX_BYTES >> 30}. Return "
                "less from each cell, or use fewer cells."
            )
        self.leaves = [
            np.full((grid.cells, *shape), np.nan if jnp.issubdtype(dtype, jnp.inexact) else 0, dtype)
            for shape, dtype in leaves
        ]
        self.status, self.message = np.empty(grid.cells, object), np.empty(grid.cells, object)
        self.status[:], self.message[:] = PENDING, "The sweep stopped before this cell."
        self.path: Path | None = None
        self.fingerprint: str | None = None
        self.save_at = math.inf

    def record(self, cells: Int[np.ndarray, " cells"], outcome: list[np.ndarray] | Exception) -> None:
        if isinstance(outcome, Exception):
            self.status[cells], self.message[cells] = ERROR, _cause(outcome)
            return
        for leaf, rows in zip(self.leaves, outcome, strict=True):
            leaf[:, *map(slice, rows.shape[1:])][cells] = rows
        self.status[cells], self.message[cells] = judge(
            jax.tree.unflatten(self.program.structure, outcome), cells.shape
        )
        if time.monotonic() > self.save_at:
            self.save()

    def unfinished(self, cells: Int[np.ndarray, " cells"]) -> np.ndarray:
        """A cell that raised is tried again on resuming, since the cause may have passed."""
        status = self.status[cells]
        return (status == PENDING) | (status == ERROR)

    def result(self) -> SweepResult:
        shape = self.grid.shape
        values = self.program.unflatten([leaf.reshape(shape + leaf.shape[1:]) for leaf in self.leaves])
        return SweepResult(self.grid.axes, values, self.status.reshape(shape), self.message.reshape(shape))

    def resume(self, path: Path, fingerprint: str) -> None:
        """Take up what the file holds, if there is one, and keep it up to date from now on."""
        if path.exists():
            header, arrays = storage.read_arrays(path)
            if header["fingerprint"] != fingerprint:
                raise JaxdelayError(
                    f"{path} is from another sweep: the function, its data, the axes or the version of JAX "
                    "differ. Delete it to start again, or pass another path."
                )
            self._take(slice(None), header["statuses"], arrays)
        self.path, self.fingerprint = path, fingerprint
        self.save()

    def save(self) -> None:
        if self.path is not None:
            start, result = time.monotonic(), self.result()
            storage.write(
                self.path, result.axes, result.values, result.status, result.message, self.fingerprint
            )
            self.save_at = start + max(SAVE_SECONDS, (time.monotonic() - start) / SAVE_SHARE)

    def exchange(self, mine: Int[np.ndarray, " cells"]) -> None:
        """Send this host's cells to the others, and take theirs. As bytes, so that messages travel too."""
        table, codes = storage.encode_statuses(self.status[mine], self.message[mine])
        values = {f"value_{k}": leaf[mine] for k, leaf in enumerate(self.leaves)}
        buffer = io.BytesIO()
        np.savez(buffer, cells=mine, table=json.dumps(table), status=codes, **values)  # type: ignore[arg-type]
        sent = np.frombuffer(buffer.getbuffer(), np.uint8)
        sizes = multihost_utils.process_allgather(np.array(len(sent)))
        parcels = multihost_utils.process_allgather(np.pad(sent, (0, sizes.max() - len(sent))))
        for parcel, size in zip(parcels, sizes, strict=True):
            arrays = dict(np.load(io.BytesIO(parcel[:size].tobytes())))
            self._take(arrays["cells"], json.loads(arrays["table"].item()), arrays)

    def _take(self, cells: slice | np.ndarray, table: list, arrays: dict[str, np.ndarray]) -> None:
        codes = arrays["status"].reshape(-1)
        self.status[cells], self.message[cells] = storage.decode_statuses(table, codes)
        for k, leaf in enumerate(self.leaves):
            leaf[cells] = arrays[f"value_{k}"].reshape(len(codes), *leaf.shape[1:])


def _cause(error: Exception) -> str:
    """The message of an exception, without the traceback that JAX puts before it."""
    text = (
        str(error).rpartition("RuntimeError: ")[2]
        if isinstance(error, jax.errors.JaxRuntimeError)
        else str(error)
    )
    lines = text.strip().splitlines() or [type(error).__name__]
    return lines[-1] if "Traceback" in text else lines[0]
