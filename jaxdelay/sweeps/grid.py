"""Any JAX function over a grid of named axes."""

import collections
import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from .. import checks
from ..results import JaxdelayError, is_traced
from .axes import MAX_CELLS, Cells, Grid
from .blocks import one_blas_thread
from .ledger import Ledger
from .program import Program, on_devices
from .result import SweepResult

Outcome = tuple[Cells, list[np.ndarray] | Exception]
# How many of a file's cells are computed again before it is trusted, if the function calls back into Python.
_RECHECKED = 4


class Case(NamedTuple):
    """The cells that share their static arguments, and so their program."""

    cells: Cells
    program: Program


def sweep(
    function: Callable[..., Any],
    axes: Mapping[str, Any],
    *,
    static: str | Sequence[str] = (),
    batch_size: int | None = None,
    shared: Mapping[str, Any] | None = None,
    path: str | os.PathLike | None = None,
    block_size: int | None = None,
    progress: bool = True,
) -> SweepResult:
    """Call `function` at every cell of a grid, on all cores, devices and hosts.

    A cell that fails is marked in the result's `status`, and leaves the others as they would be without it.

    Args:
        function: A JAX function with one keyword argument for each axis, that returns any pytree.
        axes: The values of each argument, along their first axis. The grid has at most 10 million cells.
        static: The axes whose values the function needs in Python. It is compiled once for each combination
            of them. An axis of text or objects is always static.
        batch_size: The most cells in progress at once, though at least one block on each device. By default
            it follows from the compiled program's memory. It does not change a bit of the results.
        shared: Further keyword arguments, the same for every cell. Their arrays are passed to the compiled
            program, so that new data of the same shapes need no new compilation.
        path: A file that is kept up to date, and from which the same sweep resumes after an interruption.
        block_size: How many cells one `vmap` takes. It changes the speed, and may change the last digits.
        progress: Whether a long sweep shows a progress bar.
    """
    if is_traced(function, axes, shared):
        raise JaxdelayError("sweep runs on the host, outside jit, vmap and grad. Put those inside it.")
    batch_size = None if batch_size is None else checks.count("batch_size", batch_size, 10**12)
    block_size = None if block_size is None else checks.count("block_size", block_size, MAX_CELLS)
    grid = Grid(axes, static)
    cases, failures = _trace_cases(function, grid, dict(shared or {}))
    ledger = Ledger(grid, [case.program for case in cases])
    host, hosts = jax.process_index(), jax.process_count()
    if path is not None:
        digests = b"".join(case.program.digest() + grid.digest(case.program.arrays) for case in cases)
        ledger.resume(Path(f"{path}.{host}" if host else path), hashlib.sha256(digests).hexdigest())
        for turn, case in enumerate(cases):
            if case.program.calls_back and (done := case.cells[~ledger.pending[case.cells]]).size:
                # Only its results can show that a callback has changed.
                again = np.zeros(grid.cells, bool)
                again[done[np.linspace(0, len(done) - 1, _RECHECKED).astype(int)]] = True
                with _without_callback_logs():
                    for cells, outcome in _compute(case, turn, grid, again, batch_size, block_size):
                        ledger.confirm(cells, outcome)
    for failure in failures:
        ledger.record(*failure)
    left = int(ledger.pending.sum())
    bar = tqdm(total=left, unit="cell", delay=2, leave=False, disable=not progress or host > 0)
    try:
        with bar, _without_callback_logs():
            for turn, case in enumerate(cases):
                if ledger.pending[case.cells].any():
                    for cells, outcome in _compute(case, turn, grid, ledger.pending, batch_size, block_size):
                        ledger.record(cells, outcome)
                        bar.update(hosts * len(cells))
        if hosts > 1:
            ledger.exchange()
    finally:
        ledger.save()
    return ledger.result()


def _trace_cases(
    function: Callable[..., Any], grid: Grid, shared: dict[str, Any]
) -> tuple[list[Case], list[Outcome]]:
    """The cases that can be traced, and the errors of the others. If none can, the function is at fault."""
    if both := [name for name in shared if name in grid.axes]:
        raise JaxdelayError(f"{both[0]!r} is both an axis and shared. Give it once.")
    cases, failures = [], []
    for keywords, cells in grid.cases():
        try:
            cases.append(Case(cells, Program(function, shared | keywords, grid.arguments(cells[:1]))))
        except Exception as error:
            failures.append((cells, error))
    if not cases:
        first = failures[0][1]
        if isinstance(first, jax.errors.JAXTypeError | jax.errors.JAXIndexError) or "concrete" in str(first):
            raise JaxdelayError(
                "The function needs the value of an argument in Python, for a shape or a branch. Name that "
                f"axis in static, or write the function with jax.numpy. {str(first).splitlines()[0]}"
            ) from first
        raise first
    return cases, list(failures)


def _compute(
    case: Case, turn: int, grid: Grid, pending: np.ndarray, batch_size: int | None, block_size: int | None
) -> Iterator[Outcome]:
    """This host's pending cells of a case, a block on each device at a time. Hosts take blocks in turn."""
    block, calls, compiled = case.program.plan(len(case.cells), block_size)
    size, shared = block * jax.local_device_count(), on_devices(case.program.inputs)
    mine = case.cells[
        (np.arange(len(case.cells)) // block + turn) % jax.process_count() == jax.process_index()
    ]

    def evaluate(cells: Cells, lanes: Cells) -> list[Outcome]:
        """A cell keeps its lane, and the idle lanes repeat one of them. Halving corners an exception."""
        padded = np.full(size, cells[lanes[0]])
        padded[lanes] = cells[lanes]
        try:
            leaves = jax.device_get(compiled(shared, list(grid.arguments(padded).values())))
            return [(cells[lanes], [leaf[lanes] for leaf in leaves])]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if len(lanes) == 1:
                return [(cells[lanes], error)]
        return [outcome for half in np.array_split(lanes, 2) for outcome in evaluate(cells, half)]

    chunks = (mine[start : start + size] for start in range(0, len(mine), size))
    jobs = ((cells, np.flatnonzero(pending[cells])) for cells in chunks if pending[cells].any())
    workers = calls if batch_size is None else max(min(calls, batch_size // size), 1)
    with one_blas_thread(case.program.survey):
        for outcomes in _in_threads(evaluate, jobs, workers):
            yield from outcomes


@contextlib.contextmanager
def _without_callback_logs() -> Iterator[None]:
    """JAX logs a traceback whenever a cell raises. The result's messages say the same in one line."""
    logger = logging.getLogger("jax._src.callback")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def _in_threads(function: Callable[..., Any], items: Iterable[tuple], workers: int) -> Iterator[Any]:
    """`starmap` in threads, which XLA lets run together. Few are ahead, so an interruption is prompt."""
    with ThreadPoolExecutor(workers) as pool:
        ahead: collections.deque[Future] = collections.deque()
        try:
            for item in items:
                ahead.append(pool.submit(function, *item))
                if len(ahead) > 4 * workers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
