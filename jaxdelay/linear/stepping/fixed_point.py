"""The linear equation of a step, y = start + response(y), where y has a column for each channel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Bool, Float

from ...compiled.fusion import product

Series = Float[Array, "terms d"]
Map = Callable[[Series], Series]

# Up to this many unknowns LAPACK is left out: even in a branch not taken it keeps the loop from fusing.
FEW_UNKNOWNS = 64
MOST_ITERATIONS = 48
TOLERANCE = 2e-14


def fixed_point(response: Map, start: Series) -> Series:
    """Picard's iteration costs the square of the channels, and converges unless the step is stiff.

    A factorisation costs their cube, and always works.
    """

    def solve(apply: Map, right: Series) -> Series:
        y, converged = _iterated(apply, right)
        # Under vmap a branch that depends on the member would always be taken.
        return lax.cond(unvmap_any(~converged), lambda: _factorised(apply, right), lambda: y)

    return lax.custom_linear_solve(lambda y: y - response(y), start, solve, solve)


def _iterated(apply: Map, right: Series) -> tuple[Series, Bool[Array, ""]]:
    def improve(carry: Any) -> Any:
        y, _, count = carry
        change = right - apply(y)
        # Each channel by its own size, so that units do not matter.
        size = jnp.maximum(jnp.abs(y), jnp.abs(right)).max(0)
        converged = (jnp.abs(change) <= TOLERANCE * (size + 1e-15 * size.max())).all() & (
            size.max() < jnp.inf
        )
        return y + change, converged, count + 1

    first = right, jnp.bool(False), 0
    return lax.while_loop(lambda c: ~c[1] & (c[2] < MOST_ITERATIONS), improve, first)[:2]


def _factorised(apply: Map, right: Series) -> Series:
    """One round of refinement keeps the rounding of large channels out of small ones."""
    inverse = (_by_elimination if right.size <= FEW_UNKNOWNS else _by_lapack)(apply, right)
    y = inverse(right)
    return y + inverse(right - apply(y))


def _by_lapack(apply: Map, like: Series) -> Map:
    factors = lu_factor(jax.jacfwd(apply)(like).reshape(like.size, -1))
    return lambda b: lu_solve(factors, b.ravel()).reshape(b.shape)


def _by_elimination(apply: Map, like: Series) -> Map:
    """Gauss and Jordan's, on the columns of the matrix stacked on the identity, with partial pivoting."""
    size, identity = like.size, jnp.eye(like.size)

    def eliminate(carry: tuple[Array, Array], k: Array) -> Any:
        columns, unused = carry
        best = jnp.where(unused, jnp.abs(columns[:, k]), -1).argmax()
        chosen, pivot = jnp.arange(size) == best, columns[best] / columns[best, k]
        return (
            jnp.where(chosen[:, None], pivot, columns - columns[:, k, None] * pivot),
            unused & ~chosen,
        ), best

    columns = lax.map(lambda unit: jnp.append(apply(unit.reshape(like.shape)), unit), identity)
    (columns, _), order = lax.scan(eliminate, (columns, jnp.ones(size, bool)), jnp.arange(size))
    inverse = columns[order, size:].reshape(*like.shape, *like.shape).swapaxes(1, 2)
    return lambda b: product(b[:, None, None], inverse).sum(0)[:, 0]
