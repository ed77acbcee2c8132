"""The spectral abscissa over a grid of parameters."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..analysis.roots import SIZES
from ..analysis.search import frequency_bound, search, size_for
from ..linear.controller import Controller
from ..linear.plant import DelaySystem
from ..linear.resolution import given_lifting, largest_size, lifting_for
from ..linear.wiring import state_feedback
from ..results import JaxdelayError
from .axes import Grid
from .grid import sweep
from .result import SweepResult

_LARGEST_QUICK_SIZE = 36


def stability_chart(function: Callable[..., Any], axes: Mapping[str, Any]) -> SweepResult:
    """The spectral abscissa at each cell of a grid, usually of two parameters. It is negative where stable.

    Args:
        function: Takes one keyword argument for each axis, and returns a `DelaySystem` or a pair of one and
            its controller. It is traced by JAX.
        axes: The values of each parameter.
    """
    checks.require_doubles("stability_chart")
    grid = Grid(axes, ())
    points = grid.arguments(np.arange(grid.cells))
    plant, law = _loop(function, jax.tree.map(lambda values: values[0], points))
    largest = largest_size(jax.eval_shape(lambda plant: given_lifting(plant, law, law.integral, 1), plant))
    block = int(np.clip(2048 // plant.n**2, 1, 256))

    def over(cells: np.ndarray, kernel: Any, **options: Any) -> Any:
        """`kernel` at these cells, in blocks of a fixed length so that their number compiles nothing."""
        blocks = np.resize(cells, (-(-len(cells) // block), block))
        shared = {"function": function, "points": points, "kernel": kernel, "options": options}
        values = sweep(_block, {"cells": blocks}, shared=shared, block_size=1).values
        return jax.tree.map(lambda leaf: leaf.reshape(blocks.size, *leaf.shape[2:])[: len(cells)], values)

    needed, read, shortest, pending = over(np.arange(grid.cells), _survey)
    checks.delays(shortest[pending].min(initial=0))
    unread = tuple(np.flatnonzero(~read.any(0)).tolist())
    abscissa = np.full(grid.cells, np.nan)
    # Most cells are settled by the quick search, each at the smallest size that will do.
    for thorough, top in (False, _LARGEST_QUICK_SIZE), (True, largest):
        for size in np.unique(SIZES[1:].clip(max=max(min(top, largest), 1))).tolist():
            (cells,) = np.nonzero(pending & (needed <= size))
            if len(cells):
                found, wanted = over(cells, _abscissa, size=size, unread=unread, thorough=thorough)
                abscissa[cells], pending[cells] = found, np.isnan(found)
                needed[cells] = np.fmin(wanted, 2 * size) if thorough else wanted
        needed[:] = max(10, law.K1.basis.size, law.Ku.basis.size)
    return SweepResult.of(grid.axes, abscissa.reshape(grid.shape))


def _loop(function: Callable[..., Any], point: dict[str, Any]) -> tuple[DelaySystem, Controller]:
    returned = function(**point)
    plant, controller = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
    if not isinstance(plant, DelaySystem):
        raise JaxdelayError(
            f"The function must return a DelaySystem or (plant, controller), not a {type(plant).__name__}."
        )
    return state_feedback(plant, controller)


def _block(
    cells: Array, function: Any, points: dict[str, Array], kernel: Any, options: dict[str, Any]
) -> Any:
    def cell(index: Array) -> Any:
        return kernel(*_loop(function, {name: values[index] for name, values in points.items()}), **options)

    return jax.vmap(cell)(cells)


def _survey(plant: DelaySystem, law: Controller) -> tuple[Array, ...]:
    """A first guess at the size, whose past is read, the shortest delay, and whether the loop is finite."""
    width = lifting_for(plant, law, 1, law.integral).widest
    spread = [] if plant.distributed is None else [plant.distributed.weights]
    read = jnp.concatenate([one.any(1) for one in (plant.Ad, law.K1.weights, *spread)]).any(0)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((plant, law))]).all()
    return size_for(1j * frequency_bound(plant, law, 0.0), width), read, plant.tau.min(), finite


def _abscissa(
    plant: DelaySystem, law: Controller, size: int, unread: tuple[int, ...], thorough: bool
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    lifting = dataclasses.replace(lifting_for(plant, law, size, law.integral), unread=unread)
    roots, needed = search(plant, law, lifting, 1, thorough)
    return jnp.where(needed <= size, roots[0].real, np.nan), needed
