"""Algorithm 1 of Cui, Pang and Jiang, and their value iteration. Neither knows a model of the plant.

With the lifted state z, a value functional is z'P z and a controller is u = -K z. Along any trajectory, under
any input u, the value P of the gain K and its improvement K⁺ obey

    d(z'P z)/dt = -z'(W + K'R K) z + 2 (u + K z)' R K⁺ z.

Integrated over each window of a log, this is one row of M Υ = Y, where Υ holds P and K⁺.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..linear.iteration import Gain, Iteration, Step, iterate
from ..linear.matrix_equations import Square, one_at_a_time, solve
from .algebra import masked

# A quadratic form's weights on the products z_i z_j, for i <= j.
Form = Float[Array, " q"]
# For each window: the changes of those products, their integrals, and the integrals of u⊗z.
Rows = Float[Array, "windows 2q+mr"]
# From a form P to the weights of the integrals that make up the change of z'P z.
Flow = Float[Array, "q+mr q"]

NAMES = {"paper": "Algorithm 1", "value": "value iteration"}

_factorise = one_at_a_time(lambda matrix: jax.scipy.linalg.lu_factor(matrix))
_solve_factorised = one_at_a_time(lambda factors, right: jax.scipy.linalg.lu_solve(factors, right))
_cholesky = one_at_a_time(lambda matrix: jnp.linalg.cholesky(matrix))


def as_form(matrix: Square) -> Form:
    i, j = np.triu_indices(len(matrix))
    return (matrix + matrix.T)[i, j] * np.where(i == j, 0.5, 1)


def as_matrix(form: Form, r: int) -> Square:
    half = jnp.zeros((r, r)).at[np.triu_indices(r)].set(form / 2)
    return half + half.T


def _right_side(W: Square, R: Square, K: Gain) -> tuple[Float[Array, "mr q+mr"], Float[Array, " q+mr"]]:
    """The weights of a window's integrals in 2 (u + K z)'R K⁺ z, for each entry of K⁺, and in the cost."""
    m, r = K.shape
    columns = jax.vmap(lambda unit: 2 * jnp.append(as_form(K.T @ R @ unit), R @ unit))(
        jnp.eye(m * r).reshape(-1, m, r)
    )
    return columns, jnp.pad(as_form(W + K.T @ R @ K), (0, m * r))


def regression(
    rows: Rows, W: Square, R: Square, K: Gain
) -> tuple[Float[Array, "windows q+mr"], Float[Array, " windows"]]:
    """The paper's M and Y for the gain K."""
    columns, cost = _right_side(W, R, K)
    changes, integrals = jnp.split(rows, [len(cost) - len(columns)], 1)
    return jnp.hstack([changes, -integrals @ columns.T]), -integrals @ cost


def least_squares(rows: Rows, W: Square, R: Square, K: Gain) -> tuple[Square, Gain]:
    """One iteration as it is printed: P and K⁺ from the least-squares solution of M Υ = Y."""
    M, Y = regression(rows, W, R, K)
    units = jnp.linalg.norm(jax.lax.stop_gradient(M), axis=0) + 1e-300
    upsilon = jnp.linalg.lstsq(M / units, Y)[0] / units
    return as_matrix(upsilon[: -K.size], K.shape[1]), upsilon[-K.size :].reshape(K.shape)


class Projected(NamedTuple):
    """The same least squares, with the columns of P projected out once, since no iteration changes them.

    For changes D and integrals y, the best P in D P = y w is `values` @ w, and it leaves the sum of squares
    w' `leftover` w. Only the entries of z that are `kept` count.
    """

    values: Float[Array, "q q+mr"]
    leftover: Float[Array, "q+mr q+mr"]
    kept: Bool[Array, " r"]

    @classmethod
    def of(cls, gram: Square, kept: Bool[Array, " r"]) -> Projected:
        """From the Gram matrix of the rows."""
        q = len(used := used_columns(kept, 0))
        values = solve(masked(gram[:q, :q], used, 1e-12 * jnp.diag(gram)[:q].max()), gram[:q, q:])
        return cls(values, gram[q:, q:] - gram[q:, :q] @ values, kept)


def projected_least_squares(equations: Projected, W: Square, R: Square, K: Gain) -> tuple[Square, Gain]:
    """`least_squares`, many times faster."""
    (values, leftover, kept), (columns, cost) = equations, _right_side(W, R, K)
    projected = columns @ leftover
    better = solve(masked(projected @ columns.T, jnp.tile(kept, len(K))), projected @ cost)
    return as_matrix(values @ (better @ columns - cost), len(kept)), better.reshape(K.shape)


def residual(gram: Square, W: Square, R: Square, K: Gain, P: Square) -> Float[Array, ""]:
    """|M Υ - Y| / |Y| at a limit of the iteration, from the Gram matrix of the rows."""
    columns, cost = _right_side(W, R, K)
    error, q = jnp.append(as_form(P), cost - K.reshape(-1) @ columns), len(cost) - len(columns)
    return jnp.sqrt(jnp.abs(error @ gram @ error) / (cost @ gram[q:, q:] @ cost))


def used_columns(kept: Bool[Array, " r"], m: int) -> Bool[Array, " q+mr"]:
    """The unknowns that count. M must have as high a rank, which is the paper's Assumption 2."""
    i, j = np.triu_indices(len(kept))
    return jnp.append(kept[i] & kept[j], jnp.tile(kept, m))


class Limit(NamedTuple):
    """Where an iteration ended, with the derivatives that its equations imply, and how it got there."""

    K: Gain
    P: Square
    run: Iteration


# From the equations, W, R and a gain to its value and its improvement.
Evaluation = Callable[..., tuple[Square, Gain]]


def policy_iteration(
    evaluate: Evaluation, equations: Any, W: Square, R: Square, first: Gain, delta: Any
) -> Limit:
    """Algorithm 1 from a stabilising gain, by either form of the least squares."""
    problem = equations, W, R
    fixed = jax.lax.stop_gradient(problem)

    def step(K: Gain, _: None) -> Step:
        P, better = evaluate(*fixed, K)
        return Step(P, better, jnp.isfinite(better).all())

    @jax.custom_jvp
    def limit(problem: Any, K: Gain, P: Square) -> tuple[Gain, Square]:
        return K, P

    @limit.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        problem, K, P = primals
        feedback = jax.jacfwd(lambda K: evaluate(*problem, K)[1])(K).reshape(K.size, K.size)
        _, direct = jax.jvp(lambda problem: evaluate(*problem, K)[1], (problem,), (tangents[0],))
        dK = jnp.linalg.solve(np.eye(K.size) - feedback, direct.reshape(-1)).reshape(K.shape)
        return (K, P), (dK, jax.jvp(evaluate, (*problem, K), (*tangents[0], dK))[1][0])

    run = iterate(step, *jax.lax.stop_gradient((first, delta)))
    return Limit(*limit(problem, run.K[-1], run.P[-1]), run)


def flow_of(gram: Square, kept: Bool[Array, " r"], m: int) -> Flow:
    """The regression of each product's change on the integrals, from the Gram matrix of the rows."""
    q, units = (
        len(used_columns(kept, 0)),
        jnp.sqrt(jax.lax.stop_gradient(jnp.diag(gram)) + 1e-300)[-len(used_columns(kept, m)) :, None],
    )
    return (
        solve(masked(gram[q:, q:] / units / units.T, used_columns(kept, m), 1e-13), gram[q:, :q] / units)
        / units
    )


def value_iteration(flow: Flow, kept: Bool[Array, " r"], W: Square, R: Square, delta: Any) -> Limit:
    """P follows the Riccati equation dP/ds = F'P + P F + W - K'R K from zero, where K = R⁻¹G'P.

    The `flow` gives F'P + P F and G'P from the log. The equation is stiff, so the steps are linearly
    implicit. A step of length h evaluates the gain with its cost discounted at the rate 1 / h, which is
    sound if the discounted loop is stable. So h grows for as long as Lyapunov's test shows that.
    """
    r, used = len(kept), used_columns(kept, 0)
    q, identity = len(used), as_form(jnp.diag(1.0 * kept))

    def gain(problem: Any, P: Form) -> Gain:
        return solve(problem[2], (problem[0][q:] @ P / 2).reshape(-1, r))

    def slope(problem: Any, P: Form) -> Form:
        (flow, W, R), K = problem, gain(problem, P)
        return used * (flow[:q] @ P + as_form(W - K.T @ R @ K))

    def implicit(P: Form, rate: Any) -> Any:
        return _factorise(jnp.diag(jnp.where(used, rate, 1)) - jax.jacfwd(slope, 1)(fixed, P) * used)

    def step(_: Gain, memory: tuple[Form, Array]) -> Step:
        P = memory[0]

        def attempt(tried: Any) -> Any:
            count, _, rate, _ = tried
            change, test = _solve_factorised(
                implicit(P, 3 * rate), jnp.stack([slope(fixed, P), identity], 1)
            ).T
            stable = jnp.isfinite(_cholesky(masked(as_matrix(test, r), kept))).all()
            return count + 1, stable, 3 * rate, change

        start: Any = 0, False, memory[1] / 12, 0 * P
        _, stable, rate, change = jax.lax.while_loop(
            lambda tried: (tried[0] < 30) & ~tried[1], attempt, start
        )
        return Step(as_matrix(P + change, r), gain(fixed, P + change), stable, (P + change, rate))

    fixed = jax.lax.stop_gradient(problem := (flow, W, R))
    start = jnp.zeros(q), jnp.linalg.norm(fixed[0][:q] @ identity) / jnp.sqrt(jnp.maximum(kept.sum(), 1))
    run = iterate(step, jnp.zeros((len(R), r)), jax.lax.stop_gradient(delta), start)
    # Newton's step is all but zero at the limit, and has the limit's derivatives.
    P = as_form(run.P[-1])
    newton = _solve_factorised(implicit(P, 0.0), slope(problem, P))
    P += jnp.nan_to_num(newton) - jax.lax.stop_gradient(jnp.nan_to_num(newton))
    return Limit(gain(problem, P), as_matrix(P, r), run)


def solve_by(
    method: str,
    evaluate: Evaluation,
    equations: Any,
    gram: Square,
    kept: Array,
    W: Square,
    R: Square,
    first: Gain | None,
    delta: Any,
) -> Limit:
    """By "value" iteration or by the "paper"'s algorithm, which takes a missing first gain from the other."""
    if method == "value":
        return value_iteration(flow_of(gram, kept, len(R)), kept, W, R, delta)
    if first is None:
        flow, fixed_W, fixed_R = jax.lax.stop_gradient((flow_of(gram, kept, len(R)), W, R))
        first = value_iteration(flow, kept, fixed_W, fixed_R, 1e-2).run.K[-1]
    return policy_iteration(evaluate, equations, W, R, first, delta)
