"""Integrals over a history that may have jumps anywhere."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import checks
from ..compiled.traced import call
from ..signals import Signal
from .basis import Legendre, gauss

CELLS = 1024


def state(history: Any, t: Any, n: int) -> Float[Array, " n"]:
    return checks.shaped("history", call("history", history, t), (n,))


class Rule(NamedTuple):
    """Gauss quadrature on cells inside which both a history and a basis are smooth."""

    edges: Float[Array, " cells+1"]
    theta: Float[Array, "cells nodes"]
    weights: Float[Array, "cells nodes"]

    def averages(
        self, values: Float[Array, "cells nodes k"], grid: Float[Array, " points"]
    ) -> Float[Array, "points-1 k"]:
        """The mean of a function between neighbours in `grid`. It is zero outside the window."""
        running = jnp.pad(jnp.einsum("cq,cqk->ck", self.weights, values).cumsum(0), ((1, 0), (0, 0)))
        at_grid = jax.vmap(jnp.interp, (None, None, 1), 1)(grid, self.edges, running)
        return jnp.diff(at_grid, axis=0) / jnp.diff(grid)[:, None]


def rule_for(history: Any, basis: Legendre, n: int) -> Rule:
    grid = jnp.linspace(-1, 0, CELLS + 1) * basis.span
    jumps = history.jumps if isinstance(history, Signal) else _jumps(history, jax.lax.stop_gradient(grid), n)
    # The basis's own nodes crowd towards the ends of its pieces, where it oscillates fastest.
    crowded, _ = basis.quadrature(2 * basis.size)
    edges = jnp.sort(jnp.concatenate([grid, crowded, -basis.ends, jnp.clip(jumps, -basis.span, 0)]))
    nodes, weights = gauss(4)
    widths = jnp.diff(edges)[:, None]
    return Rule(edges, edges[:-1, None] + widths * nodes, widths * weights)


def _jumps(history: Any, grid: Float[Array, " points"], n: int) -> Float[Array, " points-1"]:
    """In each cell the time of a jump, by bisection towards the larger change; any time if there is none."""
    at = jax.vmap(lambda t: jax.lax.stop_gradient(state(history, t, n)))
    values = at(grid)
    scale = 1 / (jnp.ptp(values, axis=0) + 1e-300)

    def halve(_: int, carry: Any) -> Any:
        start, width, left, right = carry
        middle = at(start + width / 2)
        later = abs(right - middle) @ scale > abs(middle - left) @ scale
        ends = jnp.where(later[:, None], middle, left), jnp.where(later[:, None], right, middle)
        return start + later * width / 2, width / 2, *ends

    return jax.lax.fori_loop(0, 40, halve, (grid[:-1], grid[1] - grid[0], values[:-1], values[1:]))[0]
