"""Lyapunov and Riccati equations by doubling, which needs only LU and products and so batches on any device.

Each solver returns its solution and whether that is the stabilising one. Derivatives are implicit.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Square = Float[Array, "d d"]
Solved = tuple[Square, Bool[Array, ""]]

# Each doubling squares the horizon's decay, so this resolves rates down to 1e-12 of the fastest.
_MOST_DOUBLINGS = 46
_DECAYED = 1e-8


def _shift(F: Square) -> Float[Array, ""]:
    """A rate in the middle of F's spectrum, for the Cayley transform. It does not depend on units."""
    return 0.618 * (jnp.abs(F * F.T).sum() / len(F)) ** 0.5 + 1e-300


def _double(step: Any, state: tuple[Square, ...]) -> Solved:
    """Repeat `step` on (E, H, ...) until the transition matrix E has decayed, and return H."""

    def going(carry: Any) -> Any:
        size = jnp.abs(carry[1][0]).max()
        return (carry[0] < _MOST_DOUBLINGS) & (size > _DECAYED) & (size < 1e100)

    _, (E, H, *_) = jax.lax.while_loop(going, lambda carry: (carry[0] + 1, step(*carry[1])), (0, state))
    return (H + H.T) / 2, (jnp.abs(E).max() <= _DECAYED) & jnp.isfinite(H).all()


def _lyapunov(F: Square, W: Square) -> Solved:
    shift, eye = _shift(F), jnp.eye(len(F))
    inverse = jnp.linalg.inv(F - shift * eye)
    start = eye + 2 * shift * inverse, 2 * shift * inverse.T @ W @ inverse
    return _double(lambda E, H: (E @ E, H + E.T @ H @ E), start)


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


def _riccati(F: Square, S: Square, W: Square) -> Solved:
    d = len(F)
    eye = jnp.eye(d)
    shift = _shift(jnp.block([[F, S], [W, F.T]]))
    inverse = jnp.linalg.inv(F - shift * eye)
    other = jnp.linalg.inv(F - shift * eye + S @ inverse.T @ W)
    start = eye + 2 * shift * other, 2 * shift * other.T @ W @ inverse, 2 * shift * other @ S @ inverse.T

    def step(E: Square, H: Square, G: Square) -> tuple[Square, ...]:
        solved = jnp.linalg.solve(eye + G @ H, jnp.hstack([E, G]))
        return E @ solved[:, :d], H + E.T @ H @ solved[:, :d], G + E @ solved[:, d:] @ E.T

    return _double(step, start)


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
