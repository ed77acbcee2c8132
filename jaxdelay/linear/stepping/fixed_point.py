"""The linear equation of a step, y = start + response(y), where y has a column for each channel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float

from ...compiled.fusion import product

Series = Float[Array, "terms d"]
Map = Callable[[Series], Series]

# Up to this many unknowns LAPACK is left out: even in a branch not taken it keeps the loop from fusing.
FEW_UNKNOWNS = 64
MOST_ITERATIONS = 48
# On the last change. The rounding in a stiff step may keep it from getting below the second.
TOLERANCE, STIFF_TOLERANCE = 2e-14, 1e-11


def fixed_point(response: Map, start: Series, near_inverse: Callable[[], Map]) -> Series:
    """By the cheapest of three ways that converges.

    Picard's iteration serves unless the step is stiff. Then the map from `near_inverse()` speeds it up,
    unless a stiff term has a delay shorter than the step. Factorising the whole equation always works.
    """

    def solve(apply: Map, right: Series, transposed: bool = False) -> Series:
        def factorised() -> Series:
            return _factorised(apply, right)

        def preconditioned() -> Series:
            inverse = _transpose(near_inverse(), right) if transposed else near_inverse()
            return _iterated(apply, right, inverse, STIFF_TOLERANCE, otherwise=factorised)

        stiff = factorised if right.size <= FEW_UNKNOWNS else preconditioned
        return _iterated(apply, right, lambda residual: residual, TOLERANCE, otherwise=stiff)

    return lax.custom_linear_solve(lambda y: y - response(y), start, solve, partial(solve, transposed=True))


def _iterated(
    apply: Map, right: Series, inverse: Map, enough: float, otherwise: Callable[[], Series]
) -> Series:
    """Correct y by `inverse` of its residual. If the last change is above `enough`, do `otherwise`."""

    def going(carry: Any) -> Array:
        _, change, before, count = carry
        most = jnp.where(change < 0.5, MOST_ITERATIONS, MOST_ITERATIONS // 3)  # Sooner if it diverges.
        return (change > jnp.where(change < before, TOLERANCE, enough)) & (count < most)

    def improve(carry: Any) -> Any:
        y, before, _, count = carry
        step = inverse(right - apply(y))
        # Each channel by its own size, so that units do not matter.
        size = jnp.maximum(jnp.abs(y), jnp.abs(step)).max(0)
        return y + step, (jnp.abs(step) / (size + 1e-15 * size.max() + 1e-300)).max(), before, count + 1

    y, change, *_ = lax.while_loop(going, improve, (inverse(right), jnp.inf, jnp.inf, 0))
    # Under vmap a branch that depends on the member would always be taken.
    return lax.cond(unvmap_any(~(change <= enough)), otherwise, lambda: y)


def _transpose(linear: Map, like: Series) -> Map:
    return lambda y: jax.linear_transpose(linear, like)(y)[0]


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
        columns = jnp.where(chosen[:, None], pivot, columns - columns[:, k, None] * pivot)
        return (columns, unused & ~chosen), best

    columns = lax.map(lambda unit: jnp.append(apply(unit.reshape(like.shape)), unit), identity)
    (columns, _), order = lax.scan(eliminate, (columns, jnp.ones(size, bool)), jnp.arange(size))
    inverse = columns[order, size:].reshape(*like.shape, *like.shape).swapaxes(1, 2)
    return lambda b: product(b[:, None, None], inverse).sum(0)[:, 0]
