"""Each method's policy iteration on a set of integrals, in the scaled units of the record."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..linear.iteration import Gain, Iteration, iterate_on_model, limit
from ..linear.lifting import Lifting
from ..linear.matrix_equations import Square, one_at_a_time
from ..refusals import Outcome, Test
from . import algorithm
from .evaluation import Dynamics, paired_fit, paired_residual, reduced_fit
from .products import Products, excited_subspace
from .safeguarded import Summary
from .verification import Judge, Verdict, embedding, lifted_model, verdict

# The noise floor rises by these factors until the gain agrees with the point-delay model.
_FLOORS = np.array([1.0, 10.0, 100.0, 1e9])


class Problem(NamedTuple):
    summary: Summary
    judge: Judge
    first: Gain | None
    delta: Float[Array, ""]
    parasitics: Float[Array, "bands m"]

    @property
    def lifting(self) -> Lifting:
        """The learner's lifting, with the integrators."""
        return dataclasses.replace(self.summary.layout.lifting, integral=self.judge.model.lifting.integral)

    @property
    def embedding(self) -> np.ndarray:
        return embedding(self.lifting, self.judge.model.lifting)

    @property
    def W(self) -> Square:
        return self.embedding @ self.judge.W @ self.embedding.T

    @property
    def rate(self) -> Float[Array, ""]:
        """The log's bandwidth."""
        return self.summary.record.rates.max()

    def verdict(self, K: Gain) -> Verdict:
        evidence = (
            self.judge,
            self.summary.found.model,
            self.summary.record,
            self.parasitics,
            K @ self.embedding,
        )
        return verdict(*jax.lax.stop_gradient(evidence))


class Solution(NamedTuple):
    K: Gain
    P: Square
    iteration: Iteration
    verdict: Verdict
    directions: Float[Array, ""]  # how many of them the data decided
    residual: Float[Array, ""]
    rank: Outcome = Outcome(False, 0)
    equations: tuple[Products, Square, Square, Gain] | None = (
        None  # those of a model-free method, at its limit
    )


def paired(problem: Problem) -> Solution:
    """Paired windows, with the directions below the noise floor filled from the point-delay model."""
    layout = problem.summary.layout
    model = lifted_model(problem.summary.found.model, layout.lifting, layout.sizes())
    prior = jnp.hstack([model.F, model.G])
    floor, run, judged = _lowest_floor(*jax.lax.stop_gradient((problem, prior)))
    dynamics, directions = paired_fit(problem.summary.features, layout.active, prior, floor)
    F, G = _with_integrators(dynamics, np.eye(len(prior)), problem.lifting)
    K, P = limit(F, G, problem.W, problem.judge.R, run)
    return Solution(K, P, run, judged, directions, _residual(problem, dynamics, K, P))


@one_at_a_time
@jax.jit
def _lowest_floor(problem: Problem, prior: Dynamics) -> tuple[Array, Iteration, Verdict]:
    """The first noise floor whose gain agrees with the model, or else the one with the best verdict."""
    summary, safeguards = problem.summary, problem.summary.settings.safeguards
    floors = jnp.asarray(safeguards.noise_floor * _FLOORS[: None if safeguards.verify else 1])

    @jax.jit
    def attempt(floor: Array) -> tuple[Array, Iteration, Verdict]:
        dynamics, _ = paired_fit(summary.features, summary.layout.active, prior, floor)
        F, G = _with_integrators(dynamics, np.eye(len(prior)), problem.lifting)
        run = iterate_on_model(F, G, problem.W, problem.judge.R, problem.first, problem.delta)
        judged = problem.verdict(run.K[-1])
        excess = jnp.where(run.evaluated & run.converged, judged.excess, np.inf)
        return floor, run, judged._replace(excess=excess)

    def climb(carry: Any) -> Any:
        rung, _, best = carry
        tried = attempt(floors[rung])
        new, old = tried[2], best[2]
        better = (rung == 0) | jnp.where(new.safe == old.safe, new.excess < old.excess, new.safe)
        best = jax.tree.map(lambda new, old: jnp.where(better, new, old), tried, best)
        return rung + 1, new.safe & new.consistent, best

    start: Any = 0, False, jax.tree.map(jnp.zeros_like, attempt.eval_shape(floors[0]))
    return jax.lax.while_loop(lambda carry: (carry[0] < len(floors)) & ~carry[1], climb, start)[2]


def paired_unfilled(problem: Problem) -> Solution:
    """Paired windows on the excited directions alone. The gain along the others is zero."""
    summary, R = problem.summary, problem.judge.R
    subspace = excited_subspace(summary.layout, summary.features, summary.settings.safeguards.noise_floor)
    dynamics, r = reduced_fit(summary.features, subspace), len(subspace.kept)
    F, G = _with_integrators(dynamics, subspace.back, problem.lifting)
    T, back = (jax.scipy.linalg.block_diag(part, np.eye(len(F) - r)) for part in subspace[:2])
    W, first = back.T @ problem.W @ back, None if problem.first is None else problem.first @ back
    run = iterate_on_model(F, G, W, R, first, problem.delta)
    K, P, run = _lifted(T, *limit(F, G, W, R, run), run, problem.first)
    full = subspace.back @ jnp.hstack([dynamics[:, :r] @ subspace.T, dynamics[:, r:]])
    residual = _residual(problem, full, K, P)
    return Solution(K, P, run, problem.verdict(K), subspace.kept.sum() + len(R), residual)


def model_free(problem: Problem) -> Solution:
    """Algorithm 1 or value iteration. The model comes in only afterwards, for the verdict."""
    products, R, method = problem.summary.products, problem.judge.R, problem.summary.settings.method
    assert products is not None
    (T, back, kept), gram = products.subspace, products.gram
    W, first = back.T @ problem.W @ back, None if problem.first is None else problem.first @ back
    equations = algorithm.projected_least_squares, algorithm.Projected.of(gram, kept), gram, kept
    K, P, run = algorithm.solve_by(method, *equations, W, R, first, problem.delta)
    residual = algorithm.residual(*jax.lax.stop_gradient((gram, W, R, K, P)))
    rank = Test.RANK.at_least(
        products.equations * kept.any(), jnp.maximum(algorithm.used_columns(kept, len(R)).sum(), 1)
    )
    lifted = _lifted(T, K, P, run, problem.first)
    return Solution(
        *lifted, problem.verdict(lifted[0]), kept.sum() + len(R), residual, rank, (products, W, R, K)
    )


def _with_integrators(dynamics: Array, back: Any, lifting: Lifting) -> tuple[Square, Float[Array, "d m"]]:
    """F and G from [F G], with a row for each integrator. `back` gives z from the model's state."""
    r, extra = len(dynamics), len(lifting.integral)
    F = jnp.vstack([dynamics[:, :r], back[np.array(lifting.integral, int)]])
    return jnp.pad(F, ((0, 0), (0, extra))), jnp.pad(dynamics[:, r:], ((0, extra), (0, 0)))


def _lifted(
    T: Array, K: Gain, P: Square, run: Iteration, first: Gain | None
) -> tuple[Gain, Square, Iteration]:
    """From the coordinates ξ = T z back to z."""
    gains = run.K @ T if first is None else (run.K @ T).at[0].set(first)
    return K @ T, T.T @ P @ T, run._replace(K=gains, P=T.T @ run.P @ T)


def _residual(problem: Problem, dynamics: Array, K: Gain, P: Square) -> Float[Array, ""]:
    d, cost = len(dynamics), problem.W + K.T @ problem.judge.R @ K
    return paired_residual(
        *jax.lax.stop_gradient((problem.summary.features, dynamics, P[:d, :d], cost[:d, :d]))
    )
