"""Solving on a growing basis until the answer has converged."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..results import is_traced
from .controller import Controller
from .lifting import Lifting
from .model import Frame, closed_loop, modal_frame
from .plant import DelaySystem, known
from .resolution import given_lifting, largest_size, lifting_for

_CONVERGED = 1e-10
_ACCEPTABLE = 1e-6
_COARSE = 1e-3


class Trial(NamedTuple):
    """One solve at one basis size. P is the value that `answer` rests on, and is void unless `stable`."""

    answer: Any
    P: Float[Array, "d d"]
    stable: Bool[Array, ""]
    doubtful: Bool[Array, ""]  # whether rounding may have spoilt it


class Refined(NamedTuple):
    """The last trial. Its estimated relative `error` is NaN for a given basis size."""

    trial: Trial
    error: Any = np.nan
    unresolved: Any = False


Solver = Callable[[Lifting, Frame | None], Trial]


def refine(
    solve: Solver,
    plant: DelaySystem,
    controller: Controller | None,
    integral: tuple[int, ...],
    basis_size: int | None,
    *,
    coarse: bool = False,
) -> Refined:
    """`solve` at `basis_size`, or else at the size where it converges or proves the loop unstable.

    A `coarse` answer has about three digits, which puts an optimal controller within 1e-6 of its cost.
    """
    if basis_size is not None:
        return Refined(_attempt(solve, plant, given_lifting(plant, controller, integral, basis_size)))
    before, acceptable = None, _COARSE if coarse else _ACCEPTABLE
    for rung, lifting in enumerate(_ladder(plant, controller, integral, coarse)):
        trial = _attempt(solve, plant, lifting)
        P, stable = known((trial.P, trial.stable))
        error, before = _error(P, stable, known(lifting), before)
        if is_traced(P):
            # A compiled program cannot grow its arrays, so it compares two sizes.
            if rung:
                break
        elif not stable and _has_unstable_root(*known((plant, controller, lifting))):
            return Refined(trial, np.float64(0))
        # Where more digits would take seconds, fewer will do.
        elif error <= max(
            coarse * _COARSE, min(_CONVERGED * max(len(lifting.live) / 100, 1) ** 4, _ACCEPTABLE)
        ):
            break
    unresolved = ~(error <= acceptable)
    return Refined(trial, error, unresolved & stable if is_traced(P) else unresolved)


def _attempt(solve: Solver, plant: DelaySystem, lifting: Lifting) -> Trial:
    """Solve, and again in better coordinates if that is called for. A compiled program cannot find those."""
    trial = solve(lifting, None)
    doubtful = known(trial.doubtful)
    if is_traced(doubtful) or not doubtful or not lifting.size:
        return trial
    return solve(lifting, modal_frame(*known((plant, lifting))))


def _ladder(
    plant: DelaySystem, controller: Controller | None, integral: tuple[int, ...], coarse: bool
) -> Iterator[Lifting]:
    """Liftings of growing size. Each costs a compilation, so small models take long strides."""
    unit = lifting_for(plant, controller, 1, integral, cut=not coarse)
    if unit.dimension > 50:
        unit = given_lifting(plant, controller, integral, 1)
    largest = largest_size(unit)
    size = 16 if largest >= 80 else 8 if largest >= 16 else 4
    if coarse:
        size = size // 2 if unit.dimension < 20 or is_traced(plant) else 4
    # A smaller basis would drop part of a kernel unnoticed.
    kernels = (
        (plant.distributed,) if controller is None else (plant.distributed, controller.K1, controller.Ku)
    )
    size = max([size, *(min(kernel.basis.size, largest) for kernel in kernels if kernel is not None)])
    while size < largest * 0.8:
        lifting = unit.resized(size)
        yield lifting
        size = 2 * size if len(lifting.live) < 150 else 3 * size // 2
    yield unit.resized(largest)


def _error(P: Float[Any, "d d"], stable: Any, lifting: Lifting, before: Any) -> tuple[Any, Any]:
    """P's relative error, and what the next size is compared with: P0 and the mean of P1.

    The last Legendre coefficients of P1 bound the error at once. Kinks keep them large long after the cost
    has converged, which then shows in the change from one size to the next.
    """
    xp, n = checks.namespace(P, lifting), lifting.n
    P = xp.where(stable, P, np.nan)
    channels, last = _channels(lifting)
    size = channels @ abs(P.diagonal())
    # Scaling each channel takes out its unit. A channel that holds only rounding errors is left out.
    scale = xp.where(size <= 1e-12 * size.max(), np.inf, size) ** -0.5
    tail = abs(P[:n] * scale[:n, None] * (scale @ channels))[:, last].max(initial=0)
    bases = (lifting.x_basis, n), (lifting.u_basis, lifting.m)
    means = [(basis.integrals / basis.ends[-1] ** 0.5).repeat(width) for basis, width in bases]
    summary = P[:n] * xp.concatenate([np.ones(n), *means, np.ones(len(lifting.integral))]) @ channels.T
    change = np.nan if before is None else abs((summary - before) * scale[:n, None] * scale).max()
    return xp.fmin(tail, change), summary


def _channels(lifting: Lifting) -> tuple[Float[np.ndarray, "channels d"], Bool[np.ndarray, " d"]]:
    """Which entries of z make up each state, history or integrator, and which are of the two last degrees."""
    channel, last = np.arange(lifting.dimension), np.zeros(lifting.dimension, bool)
    _, c, d, _ = lifting.blocks
    for block, width in (c, lifting.n), (d, lifting.m):
        if block.stop > block.start:
            function, own = np.divmod(np.arange(block.stop - block.start), width)
            channel[block], last[block] = block.start + own, function % lifting.size >= lifting.size - 2
    return (np.unique(channel)[:, None] == channel) * 1.0, last


def _has_unstable_root(plant: DelaySystem, controller: Controller | None, lifting: Lifting) -> bool:
    """Whether the model has an unstable eigenvalue slow enough to be a true root and no artefact of it."""
    roots = np.linalg.eigvals(closed_loop(plant, controller, lifting))
    roots = roots[roots.real >= -1e-12 * abs(roots).max()]
    return not lifting.size or bool((abs(roots.imag) <= 0.75 * lifting.size / lifting.widest).any())
