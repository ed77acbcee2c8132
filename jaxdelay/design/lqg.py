"""The optimal controller of a plant of which only the outputs are measured.

By the separation principle it is the optimal regulator, acting on a Kalman filter's estimate of the state,
of the state's history and of the disturbances. The past inputs and loads are known, and need no estimate.
"""

import contextlib
import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .. import checks
from ..compiled.staging import eagerly
from ..linear.basis import Kernel
from ..linear.caution import Caution
from ..linear.controller import Controller, Observer, priorities
from ..linear.design import Design, Iterates, Report
from ..linear.discrete import continuous_riccati
from ..linear.lifting import Lifting, lift
from ..linear.matrix_equations import Square, optimum
from ..linear.plant import DelaySystem, Disturbance, equilibria, on_host
from ..linear.refinement import Trial, refine
from ..linear.regulated import head_start, with_disturbance
from ..linear.resolution import require_liftable
from ..linear.value import Value
from ..linear.weights import integral_action
from ..results import JaxdelayError, Result, Status, is_traced
from .assumptions import assume
from .cautious import UNSAFE, cautious
from .detuning import TOO_SENSITIVE, checked_bound, detuned

# In NumPy, or in JAX where it is traced.
Matrix = Float[Any, "rows columns"]


class LqgStatus(Status):
    SUCCESS = 0, "The optimal controller was found."
    NOT_STABILISABLE = (
        1,
        "The plant cannot be stabilised, or no stabilising law is optimal: an unstable mode is out of the "
        "inputs' reach, or Q does not weigh a mode on the imaginary axis. Check B, Bd and `integral`, or "
        "weigh every output.",
    )
    NOT_DETECTABLE = (
        2,
        "The outputs do not show a mode that is unstable, or no disturbance moves a mode on the imaginary "
        "axis. Check C and `disturbance`, or measure more.",
    )
    UNRESOLVED = (
        3,
        "The answer did not converge as the basis grew: the plant is very large, or very fast compared with "
        "its delays. Pass basis_size to accept an approximation. Under jit, pass one that is large enough.",
    )
    UNSAFE = 4, UNSAFE
    TOO_SENSITIVE = 5, TOO_SENSITIVE


class LqgReport(Report):
    """How `lqg` solved.

    Attributes:
        response_time: How long the regulator takes to undo an offset, which sets the assumed disturbances.
        assumed: The number of loads that it assumed at the inputs.
        mean_cost: The long-run mean of y'Q y + u'R u and the integrators' cost, with the loads at rest.
    """

    basis_size: Int[Array, ""]
    states: Int[Array, ""]
    response_time: Float[Array, ""]
    assumed: Int[Array, ""]
    mean_cost: Float[Array, ""]
    caution: Caution | None = None

    def rows(self) -> list[tuple[str, str]]:
        assumed = f", with a slow load assumed at {int(self.assumed)} of the inputs" if self.assumed else ""
        return [
            *(self.caution.rows() if self.caution else []),
            ("method", f"a regulator on a Kalman filter of {int(self.states)} states{assumed}"),
            ("basis size", str(int(self.basis_size))),
            ("response time", f"{float(self.response_time):.3g}"),
            ("mean cost", f"{float(self.mean_cost):.4g}"),
        ]


class _Weights(NamedTuple):
    Q: Square
    R: Square
    integral: tuple[int, ...]
    integral_weight: Any


def lqg(
    plant: Any,
    Q: ArrayLike,
    R: ArrayLike,
    *,
    disturbance: ArrayLike | None = None,
    noise: ArrayLike | None = None,
    integral: Any = (),
    integral_weight: ArrayLike | None = None,
    basis_size: int | None = None,
    caution: ArrayLike = 1.0,
    max_sensitivity: float | None = None,
    throw: bool = True,
) -> Design:
    """The output feedback that minimises the long-run mean of y'Q y + u'R u.

    Args:
        plant: A `DelaySystem`, or a fit. A fitted plant brings its own disturbances and sensor noise,
            and gets the best controller that is safe on its log's evidence.
        Q, R: The weights on the outputs and the inputs, each a number, a diagonal or a matrix.
        disturbance: The intensity of white noise on x', likewise. By default each input has a slow load.
        noise: The intensity of the sensors' white noise: a sample's variance times the sampling interval. By
            default it makes the filter about as fast as the regulator.
        integral: Indices of the outputs to hold at their set points by integral action.
        caution: A factor on the sensors' noise alone. A larger one gives a slower filter and a gentler loop.
        max_sensitivity: A bound on Ms. R, the noise or both are scaled until it holds, whichever costs least.
        integral_weight, basis_size, throw: As for `lqr`.

    Returns:
        A design whose `value` and `iterates` are those of the regulator, were the state known.
    """
    checks.require_doubles("lqg")
    require_liftable(plant := on_host(getattr(plant, "plant", plant)))
    if not plant.m:
        raise JaxdelayError("The plant has no inputs, so there is nothing to control. Give it B or Bd.")
    if plant.distributed is not None:
        raise JaxdelayError("lqg takes no distributed delay. Use lqr, or approximate it by several delays.")
    Q, R = checks.weights(Q, R, plant.p, plant.m)
    weights = _Weights(Q, R, *integral_action(integral, integral_weight, Q, plant.m))
    if disturbance is not None:
        disturbance = checks.weight("disturbance", disturbance, plant.n, definite=False)
    if noise is not None:
        noise = checks.weight("noise", noise, plant.p, definite=True)
    caution = checks.weight("caution", caution, 1, definite=True)

    given = plant, weights, disturbance, noise, caution

    def safe(R: Square, caution: Square) -> Design:
        def optimal(plant: DelaySystem, effort: float, factor: float) -> Design:
            scaled = weights._replace(R=effort * R)
            return _optimal(plant, scaled, disturbance, noise, factor * caution, basis_size)

        return cautious(optimal, plant, Q, R, LqgStatus.UNSAFE)

    def scaled(effort: float, factor: float) -> Design:
        return safe(effort * R, factor * caution)

    with eagerly(given) if plant.evidence or max_sensitivity is not None else contextlib.nullcontext():
        if max_sensitivity is None:
            design = safe(R, caution)
        else:
            design = detuned(scaled, checked_bound(max_sensitivity, given), Q, R, LqgStatus.TOO_SENSITIVE)
    return design.result.raise_if_failed(design) if throw else design


def _optimal(
    plant: DelaySystem,
    weights: _Weights,
    disturbance: Square | None,
    noise: Square | None,
    caution: Square,
    basis_size: int | None,
) -> Design:
    Q, R = weights[:2]
    first = refine(functools.partial(_regulate, plant, weights), plant, None, (), basis_size, coarse=True)
    value, iterates, time, lasting = first.trial.answer
    xp, held = checks.namespace(time), np.array(weights.integral, int)
    if weights.integral_weight is None:
        weights = weights._replace(integral_weight=xp.diag(Q.diagonal()[held] / (4 * lasting[held]) ** 2))
    before = 0 if plant.disturbance is None or disturbance is not None else len(plant.disturbance.A)
    assumed = assume(plant, R, disturbance, noise, time)
    plant = plant.replaced(disturbance=replace(assumed, V=caution * assumed.V))
    regulated = _with_loads(with_disturbance(plant, assumed), assumed)
    solve = functools.partial(_design, plant, regulated, weights)
    trial, _, unresolved = refine(solve, regulated, None, (), basis_size, coarse=True)
    controller, mean_cost, detectable, size = trial.answer
    # Q cannot weigh a mode that the outputs hide, so the regulator fails on it too.
    failures = [~detectable, ~(first.trial.stable & trial.stable), unresolved]
    code = xp.select(failures, [2, 1, 3], 0)
    size, states, loads = map(xp.asarray, (size, controller.observer.system.n, len(assumed.A) - before))
    report = LqgReport(size, states, time, loads, mean_cost)
    return Design(controller, value, iterates, Result(code, LqgStatus), report)


def _optimum(F: Matrix, G: Matrix, W: Matrix, R: Matrix) -> tuple[Matrix, Matrix, Any]:
    """`optimum`. Each fit has a shape of its own to compile, so a regular problem is solved on the host."""
    if not is_traced(F, G, W, R):
        improve = np.linalg.solve(R, G.T)
        with (
            contextlib.suppress(np.linalg.LinAlgError, FloatingPointError),
            np.errstate(over="raise", invalid="raise"),
        ):
            P = continuous_riccati(F, G @ improve, W)
            K = improve @ P
            terms = np.array([F.T @ P + P @ F, -K.T @ R @ K, W])
            if np.abs(terms.sum(0)).max() <= 1e-7 * np.abs(terms).max():
                return K, P, np.True_
    K, P, found = on_host(optimum(F, G, W, R))
    xp = checks.namespace(P)
    return xp.where(found, K, 0), xp.where(found, P, np.eye(len(P))), found


def _at_rest(lifting: Lifting, x: Float[Any, "n k"], u: Float[Any, "m k"]) -> Float[Any, "d k"]:
    """The lifted state after a long time at each column of x under that of u."""
    xp = checks.namespace(lifting, x, u)
    return xp.vstack(
        [x, xp.kron(lifting.x_basis.integrals[:, None], x), xp.kron(lifting.u_basis.integrals[:, None], u)]
    )


def _padded(lifting: Lifting, P: Square) -> Square:
    """A value on the lifting's live entries as one on all of them."""
    live = np.eye(lifting.dimension)[lifting.live]
    return live.T @ P @ live


def _regulate(plant: DelaySystem, weights: _Weights, lifting: Lifting, _: Any) -> Trial:
    """The regulator of the plant alone, how long it takes to undo an offset, and that for each output."""
    xp, live = checks.namespace(plant, weights, lifting), np.eye(lifting.dimension)[lifting.live]
    F, G = lift(plant, lifting)
    H = plant.output_matrix @ live.T[: plant.n]
    K, P, found = _optimum(live @ F @ live.T, live @ G, H.T @ weights.Q @ H, weights.R)
    K, P = K @ live, _padded(lifting, P)
    x, u = equilibria(plant, priorities(weights.Q, weights.integral))
    z, y = _at_rest(lifting, x, u), plant.output_matrix @ x
    costs, rates = (z * (P @ z)).sum(0), (y * (weights.Q @ y)).sum(0)
    lasting = costs / xp.where(rates > 0, rates, 1)
    # Where no offset can be held or none costs anything, the plant's own time scale serves.
    own = plant.tau.max() + 1 / (xp.abs(plant.A * plant.A.T).sum() ** 0.5 + 1e-30)
    time = xp.where(costs.sum() > 0, costs.sum() / (rates.sum() + 1e-300), own)
    iterates = Iterates(K[None], P[None], xp.ones((), int), lifting, plant.x_op, plant.u_op)
    answer = Value(P, lifting, plant.x_op), iterates, time, xp.where(lasting > 0, lasting, time)
    return Trial(answer, P, found, xp.asarray(False))


def _with_loads(disturbed: DelaySystem, disturbance: Disturbance) -> DelaySystem:
    """The last inputs, which are the loads, as states that decay."""
    xp, n, loads = checks.namespace(disturbed), disturbed.n, len(disturbance.load_rates)
    if not loads:
        return disturbed
    into, m = np.eye(n + loads, n), disturbed.m - loads
    A = into @ xp.hstack([disturbed.A, disturbed.B[:, m:]]) - xp.diag(
        xp.append(np.zeros(n), disturbance.load_rates)
    )
    Ad, Bd = into @ xp.dstack([disturbed.Ad, disturbed.Bd[..., m:]]), into @ disturbed.Bd[..., :m]
    return DelaySystem(
        A, into @ disturbed.B[:, :m], tau=disturbed.tau, Ad=Ad, Bd=Bd, C=disturbed.output_matrix @ into.T
    )


def _design(plant: DelaySystem, regulated: DelaySystem, weights: _Weights, lifting: Lifting, _: Any) -> Trial:
    xp, (Q, R, integral, integral_weight) = checks.namespace(plant, weights, lifting), weights
    noise, p, loads, k = plant.disturbance, plant.p, plant.loads, len(lifting.live)
    assert noise is not None
    live, n = np.eye(lifting.dimension)[lifting.live], regulated.n - loads
    F, G = lift(regulated, lifting)
    H = regulated.output_matrix @ np.eye(regulated.n, lifting.dimension)
    seen, e = xp.pad(H @ live.T, ((0, 0), (0, len(integral)))), np.eye(len(integral), k + len(integral), k)
    W = seen.T @ Q @ seen + e.T @ integral_weight @ e
    extended = xp.pad(live @ F @ live.T, (0, len(integral))) + e.T @ seen[np.array(integral, int)]
    K, P, found = _optimum(extended, xp.pad(live @ G, ((0, len(integral)), (0, 0))), W, R)
    K, Ki = K[:, :k] @ live, K[:, k:]

    # The filter estimates the states other than the loads, and those of their histories that the plant reads.
    read = (
        np.ones(n, bool)
        if is_traced(plant.Ad)
        else np.pad(np.asarray(plant.Ad).any((0, 1)), (0, n - plant.n))
    )
    read[plant.n :] = False
    unknown = np.r_[np.ones(n), np.zeros(loads), np.tile(np.pad(read, (0, loads)), lifting.x_basis.dimension)]
    estimated = np.eye(lifting.dimension)[unknown.nonzero()]
    F, H, into = estimated @ F @ estimated.T, H @ estimated.T, np.eye(len(estimated), n)
    L, X, detectable = _optimum(F.T, H.T, into @ noise.W @ into.T, noise.V)
    known, order = with_disturbance(plant, noise), np.r_[plant.m : plant.m + loads, : plant.m]
    B, Bd = (
        xp.hstack([L.T, into @ known.B[:, order]]),
        xp.pad(into @ known.Bd[..., order], ((0, 0), (0, 0), (p, 0))),
    )
    system = DelaySystem(F - L.T @ H, B, tau=plant.tau, Bd=Bd, C=K @ estimated.T)

    x, u = equilibria(plant, priorities(Q, integral))
    target = live @ _at_rest(lifting, np.eye(regulated.n, plant.n) @ x, u)
    observer = Observer(system, head_start(P, target), Q, R, integral_weight)
    past, Ku = lifting.kernels(K)
    columns = np.eye(regulated.n, p + loads, p - n) * (np.arange(p + loads) >= p)
    K1 = Kernel(past.basis, past.weights @ columns) if loads else None
    point: Any = {"x_op": plant.y_op, "u_op": plant.u_op, "load_op": plant.load_op}
    controller = Controller(
        K[:, : regulated.n] @ columns,
        K1,
        Ku,
        Ki=Ki,
        integral=integral,
        plant=plant,
        observer=observer,
        **point,
    )
    # The estimate is driven by the innovations, and so are the integrators, by the sensors' noise.
    driven = xp.vstack([live @ estimated.T @ L.T, np.eye(p)[list(integral)]])
    mean_cost = xp.trace(driven.T @ P @ driven @ noise.V) + xp.trace(Q @ H @ X @ H.T)
    return Trial(
        (controller, mean_cost, detectable, lifting.size),
        _padded(lifting, P[:k, :k]),
        found,
        xp.asarray(False),
    )
