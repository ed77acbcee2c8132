"""Each method's policy iteration on a set of integrals, in the scaled units of the record."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..linear.iteration import Gain, Iteration, iterate
from ..linear.lifting import Lifting
from ..linear.matrix_equations import Square, policy_value, riccati, riccati_solution
from .algebra import solve
from .evaluation import bellman_least_squares, fixed_point, paired_fit, paired_residual, reduced_fit
from .integrals import Integrals
from .products import excited_subspace
from .verification import Judge, Verdict, embedding, lifted_model, verdict

# The noise floor rises by these factors until the gain agrees with the point-delay model.
_FLOORS = np.array([1.0, 10.0, 100.0, 1e9])


class Problem(NamedTuple):
    integrals: Integrals
    judge: Judge
    first: Gain | None
    delta: Float[Array, ""]

    @property
    def lifting(self) -> Lifting:
        """The learner's lifting, with the integrators."""
        return dataclasses.replace(self.integrals.layout.lifting, integral=self.judge.lifting.integral)

    @property
    def embedding(self) -> np.ndarray:
        return embedding(self.lifting, self.judge.lifting)

    @property
    def W(self) -> Square:
        return self.embedding @ self.judge.W @ self.embedding.T

    def verdict(self, K: Gain) -> Verdict:
        judge, integrals, K = jax.lax.stop_gradient((self.judge, self.integrals, K))
        return verdict(judge, integrals.found.model, integrals.rate, K @ self.embedding)


class Solution(NamedTuple):
    K: Gain
    P: Square
    iteration: Iteration
    verdict: Verdict
    directions: Float[Array, ""]  # how many of them the data decided
    residual: Float[Array, ""]
    full_rank: Bool[Array, ""]


def paired(problem: Problem) -> Solution:
    """Paired windows, with the directions below the noise floor filled from the point-delay model."""
    integrals, R, W = problem.integrals, problem.judge.R, problem.W
    layout, safeguards = integrals.layout, integrals.settings.safeguards
    prior = jnp.hstack(lifted_model(integrals.found.model, layout.lifting, (layout.x_size, layout.u_size)))
    floors = jnp.asarray(safeguards.noise_floor * _FLOORS[: None if safeguards.verify else 1])

    def attempt(rung: Array) -> tuple[Iteration, Verdict]:
        dynamics, _ = paired_fit(integrals.features, layout.active, prior, floors[rung])
        F, G = _with_integrators(dynamics, np.eye(len(prior)), problem.lifting)
        run = _solve(*jax.lax.stop_gradient((F, G, W, R, problem.first, problem.delta)))
        judged = problem.verdict(run.K[-1])
        return run, judged._replace(excess=jnp.where(run.evaluated & run.converged, judged.excess, np.inf))

    def climb(carry: Any) -> Any:
        rung, _, *best = carry
        run, judged = attempt(rung)
        old = best[2]
        better = (rung == 0) | jnp.where(judged.safe == old.safe, judged.excess < old.excess, judged.safe)
        best = jax.tree.map(lambda new, old: jnp.where(better, new, old), [rung, run, judged], best)
        return rung + 1, judged.safe & judged.consistent, *best

    start: Any = (0, False, 0, *jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, 0)))
    _, _, rung, run, judged = jax.lax.while_loop(lambda c: (c[0] < len(floors)) & ~c[1], climb, start)
    dynamics, directions = paired_fit(integrals.features, layout.active, prior, floors[rung])
    K, P = _optimum(*_with_integrators(dynamics, np.eye(len(prior)), problem.lifting), W, R, run)
    return Solution(K, P, run, judged, directions, _residual(problem, dynamics, K, P), jnp.array(True))


def paired_unfilled(problem: Problem) -> Solution:
    """Paired windows on the excited directions alone. The gain along the others is zero."""
    integrals, R = problem.integrals, problem.judge.R
    subspace = excited_subspace(
        integrals.layout, integrals.features, integrals.settings.safeguards.noise_floor
    )
    dynamics, r = reduced_fit(integrals.features, subspace), len(subspace.kept)
    F, G = _with_integrators(dynamics, subspace.back, problem.lifting)
    T, back = (jax.scipy.linalg.block_diag(part, np.eye(len(F) - r)) for part in subspace[:2])
    W, first = back.T @ problem.W @ back, None if problem.first is None else problem.first @ back
    run = _solve(*jax.lax.stop_gradient((F, G, W, R, first, problem.delta)))
    K, P, run = _lifted(T, *_optimum(F, G, W, R, run), run, problem.first)
    full = subspace.back @ jnp.hstack([dynamics[:, :r] @ subspace.T, dynamics[:, r:]])
    residual = _residual(problem, full, K, P)
    return Solution(K, P, run, problem.verdict(K), subspace.kept.sum() + len(R), residual, jnp.array(True))


def paper(problem: Problem) -> Solution:
    """Algorithm 1. Without a first gain it starts from the model's; its limit does not depend on that."""
    products, R = problem.integrals.products, problem.judge.R
    assert products is not None
    T, back, kept = products.subspace
    first = problem.judge.K @ problem.embedding.T if problem.first is None else problem.first
    W = back.T @ problem.W @ back
    fixed = jax.lax.stop_gradient((products, W, R))

    def step(K: Gain) -> tuple[Square, Gain, Array]:
        P, better, _ = bellman_least_squares(*fixed, K)
        return P, better, jnp.isfinite(better).all()

    run = iterate(step, *jax.lax.stop_gradient((first @ back, problem.delta)))
    residual = bellman_least_squares(*fixed, run.K[-1])[2]
    K, P, run = _lifted(T, *fixed_point(products, W, R, run.K[-1], run.P[-1]), run, first)
    r = kept.sum()
    full_rank = (products.equations >= r * (r + 1) / 2 + len(R) * r) & (r > 0) & run.evaluated
    return Solution(K, P, run, problem.verdict(K), r + len(R), residual, full_rank)


def _with_integrators(dynamics: Array, back: Any, lifting: Lifting) -> tuple[Square, Float[Array, "d m"]]:
    """F and G from [F G], with a row for each integrator. `back` gives z from the model's state."""
    r, extra = len(dynamics), len(lifting.integral)
    F = jnp.vstack([dynamics[:, :r], back[np.array(lifting.integral, int)]])
    return jnp.pad(F, ((0, 0), (0, extra))), jnp.pad(dynamics[:, r:], ((0, extra), (0, 0)))


def _solve(F: Square, G: Array, W: Square, R: Array, first: Gain | None, delta: Array) -> Iteration:
    """Policy iteration on fitted dynamics, with a Lyapunov equation a step, or else its limit directly."""
    improve = solve(R, G.T)
    if first is None:
        P, stable = riccati(F, G @ improve, W)
        return Iteration((improve @ P)[None], P[None], jnp.array(1), stable, stable)

    def step(K: Gain) -> tuple[Square, Gain, Array]:
        P, stable = policy_value(F, G, W, R, K)
        return P, improve @ P, stable

    return iterate(step, first, delta)


def _optimum(F: Square, G: Array, W: Square, R: Array, run: Iteration) -> tuple[Gain, Square]:
    """The iteration's last gain and value, differentiable through the Riccati equation."""
    improve = solve(R, G.T)
    P = riccati_solution(F, G @ improve, W, run.P[-1])
    return improve @ P, P


def _lifted(
    T: Array, K: Gain, P: Square, run: Iteration, first: Gain | None
) -> tuple[Gain, Square, Iteration]:
    """From the coordinates ξ = T z back to z."""
    gains = run.K @ T if first is None else (run.K @ T).at[0].set(first)
    return K @ T, T.T @ P @ T, run._replace(K=gains, P=T.T @ run.P @ T)


def _residual(problem: Problem, dynamics: Array, K: Gain, P: Square) -> Float[Array, ""]:
    d, cost = len(dynamics), problem.W + K.T @ problem.judge.R @ K
    return paired_residual(
        *jax.lax.stop_gradient((problem.integrals.features, dynamics, P[:d, :d], cost[:d, :d]))
    )
