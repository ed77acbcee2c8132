"""Lyapunov and Riccati equations by doubling, which needs only LU and products and so batches on any device.

Each solver returns its solution and whether that is the stabilising one. Derivatives are implicit.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Square = Float[Array, "d d"]
Solved = tuple[Square, Bool[Array, ""]]

# Each doubling squares the horizon's decay, so this resolves rates down to 1e-13 of the Cayley shift.
_MOST_DOUBLINGS = 46
_DECAYED = 1e-8
_EXPLODED = 1e100
_MOST_PASSES = 6


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which `vmap` loops over on a CPU.

    There LAPACK gains nothing from a batch, and two batched calls at once can deadlock jaxlib 0.10.
    `function` must hold no NumPy arrays, which JAX cannot batch as constants of a custom rule.
    """
    looped = jax.custom_batching.sequential_vmap(function)
    return lambda *arrays: (looped if jax.default_backend() == "cpu" else function)(*arrays)


def _double(step: Any, state: tuple[Square, ...]) -> tuple[Square, Square, Float[Array, ""]]:
    """Repeat `step` on (E, H, ...) until the transition matrix E has decayed. Return H, E and its size."""

    def going(carry: Any) -> Any:
        count, size, _ = carry
        return (count < _MOST_DOUBLINGS) & (size > _DECAYED) & (size < _EXPLODED)

    def advance(carry: Any) -> Any:
        state = step(*carry[2])
        return carry[0] + 1, jnp.abs(state[0]).sum(), state

    _, size, (E, H, *_) = jax.lax.while_loop(going, advance, (0, jnp.ones(()), state))
    return (H + H.T) / 2, E, size


def _rates(F: Square) -> Float[Array, " d"]:
    """How fast each state moves, in a measure that does not depend on the states' units."""
    return jnp.abs(F * F.T).sum(0) ** 0.5


def _mean_rate(F: Square) -> Float[Array, ""]:
    """The geometric mean of the eigenvalues' sizes, or zero if F is singular but for rounding."""
    lu = jnp.abs(jax.lax.linalg.lu(F)[0])
    pivots, cancelled = jnp.diag(lu), jnp.tril(lu * lu.T, -1).sum(1)
    return jnp.exp(jnp.log(jnp.where(pivots > 1e-14 * cancelled, pivots, 0)).mean())


@one_at_a_time
def _lyapunov(F: Square, W: Square) -> Solved:
    # Midway between the fastest and the slowest rate, a stiff F loses only half as many digits.
    slow = jnp.linalg.inv(F)
    shift = (_rates(F).max() / _rates(slow).max()) ** 0.5
    eye = jnp.eye(len(F))
    inverse = jnp.linalg.inv(F - shift * eye)
    start = eye + 2 * shift * inverse, 2 * shift * inverse.T @ W @ inverse
    P, _, size = _double(lambda E, H: (E @ E, H + E.T @ H @ E), start)
    # A matrix that is singular but for rounding does not count as stable.
    condition = jnp.abs(F * slow.T).sum() + _rates(F) @ jnp.abs(jnp.diag(slow))
    return P, (size <= _DECAYED) & (condition < 1e14)


def lyapunov(F: Square, W: Square) -> Solved:
    """The P with F'P + P F + W = 0, for symmetric W, and whether F is stable."""
    fixed = jax.lax.stop_gradient(F)
    return jax.lax.custom_linear_solve(
        lambda P: -(F.T @ P + P @ F),
        W,
        solve=lambda _, W: _lyapunov(fixed, W),
        transpose_solve=lambda _, W: _lyapunov(fixed.T, W),
        has_aux=True,
    )


def policy_value(
    F: Square, G: Float[Array, "d m"], W: Square, R: Float[Array, "m m"], K: Float[Array, "m d"]
) -> Solved:
    """The P for which z'P z is ∫ z'W z + u'R u dt along z' = F z + G u with u = -K z, if that is stable."""
    return lyapunov(F - G @ K, W + K.T @ R @ K)


def _riccati_pass(
    F: Square, S: Square, W: Square, shift: Float[Array, ""]
) -> tuple[Square, Square, Float[Array, ""]]:
    d, eye = len(F), jnp.eye(len(F))
    inverse = jnp.linalg.inv(F - shift * eye)
    other = jnp.linalg.inv(F - shift * eye + S @ inverse.T @ W)
    start = eye + 2 * shift * other, 2 * shift * other.T @ W @ inverse, 2 * shift * other @ S @ inverse.T

    def step(E: Square, H: Square, G: Square) -> tuple[Square, ...]:
        solved = jnp.linalg.solve(eye + G @ H, jnp.hstack([E, G]))
        return E @ solved[:, :d], H + E.T @ H @ solved[:, :d], G + E @ solved[:, d:] @ E.T

    return _double(step, start)


@one_at_a_time
def _riccati(F: Square, S: Square, W: Square) -> Solved:
    """Doubling, repeated on the remaining defect until that is at rounding level. One pass is usual."""
    # This shift does not depend on units. The factor keeps it off F's own eigenvalues in textbook cases.
    shift = 0.618 * _mean_rate(jnp.block([[F, -S], [-W, -F.T]]))
    rates = _rates(F)

    def going(carry: Any) -> Any:
        count, _, _, error, size = carry
        curable = (size <= _DECAYED) | (~(size < _EXPLODED) & (jnp.trace(S) > 0))
        return (count < _MOST_PASSES) & ~(error <= 3e-11) & curable

    def correct(carry: Any) -> Any:
        count, P, defect, _, _ = carry
        X, E, size = _riccati_pass(F - S @ P, S, defect, shift)
        # An unstable mode that W does not see is never damped unless the next pass puts a price on it.
        growth = jnp.nan_to_num((E / size) ** 2).sum(0) + 1e-20
        P += jnp.where(size < _EXPLODED, X, jnp.diag(shift * growth / (growth @ jnp.diag(S))))
        drift, feedback = F.T @ P, P @ S @ P
        defect = drift + drift.T - (feedback + feedback.T) / 2 + W
        terms = abs(F * P).sum(0) + abs(jnp.diag(rates * P)) + abs(jnp.diag(feedback)) + jnp.diag(W)
        error = jnp.fmin(_relative(defect, terms), _relative(X, jnp.abs(jnp.diag(P))))
        return count + 1, P, defect, jnp.where(size < _EXPLODED, error, np.inf), size

    _, P, _, error, size = jax.lax.while_loop(going, correct, (0, jnp.zeros_like(W), W, np.inf, 0.0))
    # Rounding puts any mode within reach, at a price so high that P S P is all cancellation.
    reached = 1e-13 * jnp.vdot(abs(P), abs(S) @ abs(P)) <= abs(jnp.vdot(P, S @ P)) + jnp.trace(W)
    return P, (size <= _DECAYED) & (error <= 1e-7) & reached


def _relative(error: Square, diagonal: Float[Array, " d"]) -> Float[Array, ""]:
    """The largest entry of `error`, in the units that scale `diagonal` to one."""
    scale = jnp.sqrt(diagonal + 1e-8 * diagonal.max() + 1e-300)
    return jnp.abs(error / scale / scale[:, None]).max()


def riccati(F: Square, S: Square, W: Square) -> Solved:
    """The stabilising P with F'P + P F - P S P + W = 0, and whether there is one."""
    P, ok = _riccati(*jax.lax.stop_gradient((F, S, W)))
    return riccati_solution(F, S, W, P), ok


@jax.custom_jvp
def riccati_solution(F: Square, S: Square, W: Square, P: Square) -> Square:
    """P, which solves the Riccati equation already, with the derivatives that the equation implies."""
    return P


@riccati_solution.defjvp
def _riccati_jvp(primals: Any, tangents: Any) -> Any:
    (F, S, _, _), (dF, dS, dW, _) = primals, tangents
    P = riccati_solution(*primals)
    return P, lyapunov(F - S @ P, dF.T @ P + P @ dF - P @ dS @ P + dW)[0]
