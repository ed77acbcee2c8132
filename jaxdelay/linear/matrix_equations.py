"""Lyapunov and Riccati equations by doubling, which needs only LU and products and so batches on any device.

Each solver returns its solution and whether that is the stabilising one. Derivatives are implicit.

XLA takes about 10 ms to compile each distinct sum or elementwise expression, and no time for a product. So
both solvers are built from products, one kind of inverse and few kinds of sum, which a program compiles once
for each size of matrix.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, ArrayLike, Bool, Float

Square = Float[Array, "d d"]
Solved = tuple[Square, Bool[Array, ""]]

# Each doubling squares the horizon's decay, so this resolves rates down to 1e-13 of the Cayley shift.
_MOST_DOUBLINGS = 46
_DECAYED = 1e-8
_EXPLODED = 1e50
_MOST_PASSES = 6


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which `vmap` loops over on a CPU.

    There LAPACK gains nothing from a batch.
    `function` must hold no NumPy arrays, which JAX cannot batch as constants of a custom rule.
    """
    looped = jax.custom_batching.sequential_vmap(function)
    return jax.jit(lambda *arrays: (looped if jax.default_backend() == "cpu" else function)(*arrays))


_cholesky_solve = one_at_a_time(lambda matrix, rhs: cho_solve(cho_factor(matrix, lower=True), rhs))


@jax.jit
def solve(matrix: Square, rhs: Float[ArrayLike, "d ..."]) -> Float[Array, "d ..."]:
    """matrix⁻¹ rhs by Cholesky's method. It is NaN unless `matrix` is positive definite."""
    fixed = jax.lax.stop_gradient(matrix)
    return jax.lax.custom_linear_solve(
        lambda x: matrix @ x, rhs, lambda _, b: _cholesky_solve(fixed, b), symmetric=True
    )


def _inverse(matrix: Square) -> Square:
    if jax.default_backend() != "cpu":
        return jnp.linalg.inv(matrix)
    # On a CPU, `inv` compiles a loop to apply its pivots. Factorising the matrix beside the identity makes
    # LAPACK do that. It stores by columns, so the transposes save two copies.
    d = len(matrix)
    lu = jax.lax.linalg.lu(jnp.vstack([matrix, jnp.eye(d)]).T)[0]
    return jax.lax.linalg.triangular_solve(lu[:, :d], lu[:, d:], left_side=True).T


def _size(matrix: Square) -> Float[Array, ""]:
    return abs(matrix).sum()


def _rates(F: Square) -> Float[Array, " d"]:
    """How fast each state moves, in a measure that does not depend on the states' units."""
    return abs(F * F.T).sum(0) ** 0.5


def _double(step: Any, state: tuple[Square, ...]) -> tuple[Square, Square, Float[Array, ""]]:
    """Repeat `step` on (E, H, ...) until the transition matrix E has decayed. Return H, E and its size."""

    def going(carry: Any) -> Any:
        count, size, _ = carry
        return (count < _MOST_DOUBLINGS) & (size > _DECAYED) & (size < _EXPLODED)

    def advance(carry: Any) -> Any:
        state = step(*carry[2])
        return carry[0] + 1, _size(state[0]), state

    _, size, (E, H, *_) = jax.lax.while_loop(going, advance, (0, jnp.ones(()), state))
    return (H + H.T) / 2, E, size


@one_at_a_time
def _lyapunov(F: Square, W: Square) -> Solved:
    slow, eye = _inverse(F), jnp.eye(len(F))
    # Midway between the fastest and the slowest rate, a stiff F loses only half as many digits.
    shift = (_rates(F).max() / _rates(slow).max()) ** 0.5
    inverse = _inverse(F - shift * eye)
    scaled = 2 * shift * inverse
    P, _, size = _double(lambda E, H: (E @ E, H + E.T @ H @ E), (eye + scaled, scaled.T @ W @ inverse))
    # A matrix that is singular but for rounding does not count as stable.
    condition = _size(slow.T * (abs(F) + eye * _rates(F)))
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


def _mean_rate(F: Square) -> Float[Array, ""]:
    """The geometric mean of the eigenvalues' sizes, or zero if F is singular but for rounding."""
    lu = abs(jax.lax.linalg.lu(F)[0])
    # Each pivot, less the rounding error of the products that were subtracted from it.
    pivots = (jnp.eye(len(F)) * lu - 1e-14 * jnp.tril(lu * lu.T, -1)).sum(1)
    return jnp.exp(jnp.log(jnp.maximum(pivots, 0)).mean())


def _riccati_pass(
    F: Square, S: Square, W: Square, shift: Float[Array, ""]
) -> tuple[Square, Square, Float[Array, ""]]:
    eye = jnp.eye(len(F))
    shifted = F - shift * eye
    inverse = _inverse(shifted)
    reach = S @ inverse.T
    scaled = 2 * shift * _inverse(shifted + reach @ W)

    def step(E: Square, H: Square, G: Square) -> tuple[Square, ...]:
        inverse = _inverse(eye + G @ H)
        ahead = inverse @ E
        return E @ ahead, H + E.T @ H @ ahead, G + E @ (inverse @ G) @ E.T

    return _double(step, (eye + scaled, scaled.T @ W @ inverse, scaled @ reach))


@one_at_a_time
def _riccati(F: Square, G: Float[Array, "d m"], improve: Float[Array, "m d"], W: Square) -> Solved:
    """Doubling, repeated on the remaining defect until that is at rounding level. One pass is usual."""
    S, eye, rates = G @ improve, jnp.eye(len(F)), _rates(F)
    # This shift does not depend on units. The factor keeps it off F's own eigenvalues in textbook cases.
    shift = 0.618 * _mean_rate(jnp.block([[F, -S], [-W, -F.T]]))

    def going(carry: Any) -> Any:
        count, _, _, error, size = carry
        stalled = (size > _DECAYED) & (size < _EXPLODED)
        # A defect that survives a pass is mostly rounding, so each pass is satisfied with less.
        return (count < _MOST_PASSES) & ~(error <= 6e-12 * 5.0**count) & ~stalled

    def correct(carry: Any) -> Any:
        count, P, defect, _, _ = carry
        X, E, size = _riccati_pass(F - G @ (improve @ P), S, defect, shift)
        # An unstable mode that W does not see is never damped unless the next pass puts a price on it.
        growth = eye * jnp.fmax(E.T @ E / size**2, 1e-20)
        P += jnp.where(size < _EXPLODED, X, shift * growth / _size(growth * S))
        # Where control is cheap, G'P is a small difference. Going through S would lose twice as many digits.
        drift, feedback = P @ F, (P @ G) @ (improve @ P)
        defect = drift + drift.T - (feedback + feedback.T) / 2 + W
        # The defect counts in the units that scale the equation's diagonal terms to one.
        terms = (abs(F * P) + eye * (rates * abs(P) + abs(feedback) + W)).sum(0)
        scale = jax.lax.rsqrt(terms + 1e-8 * terms.max() + 1e-300)
        error = (abs(defect) * scale * scale[:, None]).max()
        return count + 1, P, defect, jnp.where(size < _EXPLODED, error, np.inf), size

    _, P, _, error, size = jax.lax.while_loop(going, correct, (0, jnp.zeros_like(W), W, np.inf, 0.0))
    # Rounding puts any mode within reach, at a price so high that P S P is all cancellation.
    reached = (eye * (abs(P @ (S @ P)) + W) - 1e-13 * abs(P) * (abs(S) @ abs(P))).sum() >= 0
    return P, (size <= _DECAYED) & (error <= 1e-7) & reached


def optimum(
    F: Square, G: Float[Array, "d m"], W: Square, R: Float[Array, "m m"]
) -> tuple[Float[Array, "m d"], Square, Bool[Array, ""]]:
    """The stabilising gain K of least `policy_value`, that value, and whether there is such a gain."""
    improve = solve(R, G.T)
    P, ok = _riccati(*jax.lax.stop_gradient((F, G, improve, W)))
    P = riccati_solution(F, G @ improve, W, P)
    return improve @ P, P, ok


@jax.custom_jvp
def riccati_solution(F: Square, S: Square, W: Square, P: Square) -> Square:
    """P, which solves the Riccati equation already, with the derivatives that the equation implies."""
    return P


@riccati_solution.defjvp
def _riccati_jvp(primals: Any, tangents: Any) -> Any:
    (F, S, _, _), (dF, dS, dW, _) = primals, tangents
    P = riccati_solution(*primals)
    return P, lyapunov(F - S @ P, dF.T @ P + P @ dF - P @ dS @ P + dW)[0]
