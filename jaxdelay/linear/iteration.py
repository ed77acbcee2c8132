"""The loop of policy iteration, whatever evaluates the policies: a model or data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .matrix_equations import Square, optimum, policy_value, riccati_solution, solve

Gain = Float[Array, "m d"]

MOST_ITERATES = 48


class Step(NamedTuple):
    """A gain's value, the improved gain, whether those were found, and what the next step needs besides."""

    P: Square
    better: Gain
    evaluated: Bool[Array, ""]
    memory: Any = None


class Iteration(NamedTuple):
    """Each gain and its value. Rows from `length` on repeat the last."""

    K: Float[Array, "rows m d"]
    P: Float[Array, "rows d d"]
    length: Int[Array, ""]
    evaluated: Bool[Array, ""]
    converged: Bool[Array, ""]


def iterate(step: Callable[[Gain, Any], Step], K: Gain, delta: Any, memory: Any = None) -> Iteration:
    """Evaluate and improve from K, until the gain changes by less than the share `delta` of its size."""

    def advance(carry: tuple[Iteration, Gain, Any]) -> tuple[Iteration, Gain, Any]:
        (Ks, Ps, i, _, _), K, memory = carry
        P, better, evaluated, memory = step(K, memory)
        converged = (i > 0) & (jnp.linalg.norm(K - Ks[i - 1]) <= delta * jnp.linalg.norm(K))
        return Iteration(Ks.at[i].set(K), Ps.at[i].set(P), i + 1, evaluated, converged), better, memory

    def going(carry: tuple[Iteration, Gain, Any]) -> Bool[Array, ""]:
        return (carry[0].length < MOST_ITERATES) & carry[0].evaluated & ~carry[0].converged

    m, d = K.shape
    gains, values = jnp.zeros((MOST_ITERATES, m, d)), jnp.zeros((MOST_ITERATES, d, d))
    start = Iteration(gains, values, jnp.array(0), jnp.array(True), jnp.array(False))
    done = jax.lax.while_loop(going, advance, (start, K, memory))[0]
    kept = jnp.minimum(np.arange(MOST_ITERATES), done.length - 1)
    return done._replace(K=done.K[kept], P=done.P[kept])


def iterate_on_model(
    F: Square, G: Float[Array, "d m"], W: Square, R: Float[Array, "m m"], first: Gain | None, delta: Any
) -> Iteration:
    """Policy iteration on z' = F z + G u, with a Lyapunov equation a step, or else its limit directly."""
    if first is None:
        K, P, found = optimum(F, G, W, R)
        return Iteration(K[None], P[None], jnp.ones((), int), found, found)
    F, G, W, R, first, delta = jax.lax.stop_gradient((F, G, W, R, first, delta))
    improve = solve(R, G.T)

    def evaluate_and_improve(K: Gain, _: None) -> Step:
        P, stable = policy_value(F, G, W, R, K)
        return Step(P, improve @ P, stable)

    return iterate(evaluate_and_improve, first, delta)


def limit(
    F: Square, G: Float[Array, "d m"], W: Square, R: Float[Array, "m m"], run: Iteration
) -> tuple[Gain, Square]:
    """The gain and the value that `run` converged to, differentiable through the Riccati equation."""
    improve = solve(R, G.T)
    P = riccati_solution(F, G @ improve, W, run.P[-1])
    return improve @ P, P
