"""The linear plant that an equation is near its equilibrium."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from .. import checks
from ..compiled.traced import bounded_jit
from ..linear.plant import DelaySystem
from ..results import Result, Status
from ..solver.events import RightHandSide
from ..solver.functions import Functions, as_given, traced_functions

_ITERATIONS, _HALVINGS = 100, 30


class EquilibriumStatus(Status):
    SUCCESS = 0, "The equilibrium was found."
    NOT_FOUND = (
        1,
        "Newton's method found no equilibrium with finite derivatives near the guess. Start closer to one, "
        "as from the mean of a solution, and check that f does not depend on t.",
    )


def linearise(f: RightHandSide, guess: ArrayLike, tau: Any, args: Any = None) -> DelaySystem:
    """x' = f(t, x, lagged, args) as a `DelaySystem` about the equilibrium `x_op` that is near `guess`.

    The arguments are those of `solve`. Time is taken to be zero, and delays that depend on the state take
    their values at the equilibrium. The result has derivatives with respect to `args` and `tau`.
    """
    checks.require_doubles("linearise")
    matrices, found = _linearised(traced_functions(f, checks.real_array("guess", guess), tau, args))
    result = Result.first((~found, EquilibriumStatus.NOT_FOUND))
    x, A, delays, Ad = result.raise_if_failed(matrices)
    return DelaySystem(A, tau=delays, Ad=Ad, x_op=x)


@bounded_jit
def _linearised(functions: Functions) -> tuple[tuple[Array, ...], Bool[Array, ""]]:
    f, tau, sources, t = functions.f, functions.tau, functions.sources, jnp.zeros(())
    guess = functions.start(t)

    def slope(x: Array, lagged: Array) -> Array:
        return f(t, x, as_given(f, lagged, False))[0]

    def at_rest(x: Array) -> Array:
        return jnp.tile(x, (functions.delay_count, 1)) if sources is None else x[sources, None]

    def residual(x: Array) -> Array:
        return slope(x, at_rest(x))

    x = lax.custom_root(residual, guess, _newton, lambda change, y: _inverse(jax.jacfwd(change)(y)) @ y)
    A, Ad = jax.jacrev(slope, (0, 1))(x, at_rest(x))
    Ad = (
        Ad.swapaxes(0, 1) if sources is None else Ad.swapaxes(0, 1) * jax.nn.one_hot(sources, len(x))[:, None]
    )
    # What is left must be the rounding of terms of this size.
    terms = (jnp.abs(A) + jnp.abs(Ad).sum(0)) @ (jnp.abs(x) + 1e-6 * jnp.abs(guess))
    found = (jnp.abs(residual(x)) <= 1e-9 * terms).all() & jnp.isfinite(terms).all()
    return (x, A, tau(t, x) if callable(tau) else tau, Ad), found


def _newton(residual: Any, guess: Float[Array, " n"]) -> Float[Array, " n"]:
    """Each step is halved until the next would be shorter: Deuflhard's test, which needs no units."""

    def iterate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, _, count = carry
        inverse = _inverse(jax.jacfwd(residual)(x))
        step = inverse @ residual(x)
        trials = x - 0.5 ** np.arange(_HALVINGS)[:, None] * step
        scale = jnp.abs(x) + jnp.abs(step) + 1e-300
        sizes = jnp.linalg.norm(jax.vmap(residual)(trials) @ inverse.T / scale, axis=1)
        better = sizes < jnp.linalg.norm(step / scale)
        return jnp.where(better.any(), trials[better.argmax()], x), better.any(), count + 1

    return lax.while_loop(
        lambda c: c[1] & (c[2] < _ITERATIONS), iterate, (guess, jnp.bool(True), jnp.int32(0))
    )[0]


def _inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The pseudo-inverse after equilibration, so that a line of equilibria does no harm."""
    rows = 1 / lax.stop_gradient(jnp.abs(matrix).max(1, keepdims=True) + 1e-150)
    columns = 1 / lax.stop_gradient(jnp.abs(rows * matrix).max(0, keepdims=True) + 1e-100)
    return columns.T * jnp.linalg.pinv(rows * matrix * columns) * rows.T
