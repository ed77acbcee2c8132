"""The optimal controller of a known plant."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .. import checks
from ..compiled.staging import eagerly
from ..linear.caution import Caution
from ..linear.controller import Controller, as_controller
from ..linear.design import Design, Iterates, Report
from ..linear.iteration import Gain, iterate_on_model, limit
from ..linear.lifting import Lifting
from ..linear.matrix_equations import lyapunov
from ..linear.model import Frame, LiftedModel
from ..linear.plant import DelaySystem
from ..linear.refinement import Trial, refine
from ..linear.resolution import require_liftable
from ..linear.value import ModelValue, Value
from ..linear.weights import integral_action, state_weight
from ..results import JaxdelayError, Result, Status
from .cautious import UNSAFE, cautious
from .lqg import lqg

# Convergence is quadratic, so after a step this small only rounding errors are left.
_DELTA = 1e-7


class LqrStatus(Status):
    SUCCESS = 0, "The optimal controller was found."
    NOT_STABILISABLE = (
        1,
        "The plant cannot be stabilised, or no stabilising law is optimal: an unstable mode is out of the "
        "inputs' reach, or Q does not weigh a mode on the imaginary axis. Check B, Bd and `integral`, or "
        "weigh every state. A mode that grows by over 1e9 during a delay (2e4 under jit) is also beyond "
        "double precision.",
    )
    UNSTABLE_INITIAL = (
        2,
        "The first gain (`initial`) does not stabilise the plant. Pass a stabilising one, with u = -K x, or "
        "leave it out to solve directly.",
    )
    ITERATION_STALLED = (
        3,
        "Policy iteration did not converge from this first gain. Leave `initial` out to solve directly.",
    )
    UNRESOLVED = (
        4,
        "The answer did not converge as the basis grew: the plant is very large, or very fast compared with "
        "its delays. Pass basis_size to accept an approximation. Under jit, pass one that is large enough.",
    )
    UNSAFE = 5, UNSAFE


class LqrReport(Report):
    """How `lqr` solved. `error` is its estimate of the value's relative error, or NaN for a given size."""

    basis_size: Int[Array, ""]
    pieces: Int[Array, ""]
    dimension: Int[Array, ""]
    error: Float[Array, ""]
    improvements: Int[Array, ""]
    caution: Caution | None = None

    def rows(self) -> list[tuple[str, str]]:
        steps = int(self.improvements)
        chosen = "as given" if np.isnan(self.error) else f"refined to a relative error of {self.error:.0e}"
        return [
            *(self.caution.rows() if self.caution else []),
            ("method", f"policy iteration, {steps} improvements" if steps else "direct Riccati solution"),
            ("basis size", f"{int(self.basis_size)}, {chosen}"),
            ("pieces of history", str(int(self.pieces))),
            ("lifted states", str(int(self.dimension))),
        ]


class ModelIterates(Iterates):
    """Iterates whose values know the plant."""

    plant: DelaySystem
    R: Float[Array, "m m"]

    @property
    def values(self) -> list[Value]:
        rows = zip(self.P[: len(self)], self.K, strict=False)
        return [ModelValue(P, self.lifting, self.x_op, self.plant, K, self.R) for P, K in rows]


def lqr(
    plant: Any,
    Q: Any,
    R: Any,
    *,
    initial: Any = None,
    basis_size: int | None = None,
    integral: Any = (),
    integral_weight: Any = None,
    throw: bool = True,
) -> Design:
    """The controller that minimises ∫ x'Q x + u'R u dt, among those that stabilise `plant`.

    It reads the whole state. For a plant that was fitted to a log of outputs, whose states nobody measures,
    or of loads, it is `lqg`'s controller, which reads the log's columns. For any fit it is the best
    controller that is safe on the log's evidence, and the report says if that is not the optimum.

    Args:
        plant: A `DelaySystem`, or a fit.
        Q, R: Each a number, a diagonal or a matrix. A Q whose size fits only the outputs weighs those.
        initial: A stabilising gain or `Controller`. Policy iteration starts from it and keeps every iterate.
            Without it the Riccati equation is solved directly.
        basis_size: Legendre functions per piece of history. By default it grows until the answer converges.
        integral: Indices of the states to hold at their setpoints by integral action.
        integral_weight: The weight on those integrals. By default they act a few times more slowly than the
            loop without them.
        throw: Whether a failure raises. Otherwise it shows in `design.result`.
    """
    checks.require_doubles("lqr")
    require_liftable(plant := getattr(plant, "plant", plant))
    if plant.disturbance is not None and (plant.C is not None or plant.loads):
        if initial is not None:
            raise JaxdelayError(
                "A plant fitted to outputs or loads has no first gain to iterate from. Leave `initial` out."
            )
        return lqg(
            plant,
            Q,
            R,
            integral=integral,
            integral_weight=integral_weight,
            basis_size=basis_size,
            throw=throw,
        )
    Q, R = state_weight(Q, plant), checks.weight("R", R, plant.m, definite=True)
    integral, weight = integral_action(integral, integral_weight, Q, plant.m)
    first = None if initial is None else as_controller(initial, plant)

    def optimum(plant: DelaySystem, effort: float, _: float) -> Design:
        solve = functools.partial(_solve, plant, Q, effort * R, weight, first)
        trial, error, unresolved = refine(solve, plant, first, integral, basis_size)
        design = trial.answer
        if basis_size is not None:
            return design
        code = checks.namespace(unresolved, design.result).where(
            unresolved, int(LqrStatus.UNRESOLVED), design.result.code
        )
        return replace(design, result=Result(code, LqrStatus), report=replace(design.report, error=error))

    with eagerly(plant, Q, R, weight, first) if plant.evidence else contextlib.nullcontext():
        design = cautious(optimum, plant, Q, R, LqrStatus.UNSAFE)
    return design.result.raise_if_failed(design) if throw else design


@jax.jit
def _solve(
    plant: DelaySystem,
    Q: Any,
    R: Any,
    weight: Any,
    first: Controller | None,
    lifting: Lifting,
    frame: Frame | None,
) -> Trial:
    model = LiftedModel.of(plant, lifting, frame)
    problem = model.F, model.G, model.weight_with_integrators(Q, R, weight), R
    run = iterate_on_model(*problem, None if first is None else model.from_z(lifting.gain(first)), _DELTA)
    K, P = limit(*problem, run)
    if frame is not None:
        run = run._replace(evaluated=run.evaluated & _decays(*jax.lax.stop_gradient((plant, model, K))))
    result = Result.first(
        (~run.evaluated & (run.length == 1) & (first is not None), LqrStatus.UNSTABLE_INITIAL),
        (~run.evaluated, LqrStatus.NOT_STABILISABLE),
        (~run.converged, LqrStatus.ITERATION_STALLED),
    )
    doubtful = ~result.ok | model.cancels(P)
    K, P, point = model.to_z(K), model.value_on_z(P), (plant.x_op, plant.u_op)
    pieces = max(lifting.x_basis.pieces, lifting.u_basis.pieces)
    numbers: Any = map(jnp.asarray, (lifting.size, pieces, len(model.F), np.nan, run.length - 1))
    design = Design(
        lifting.controller(K, x_op=plant.x_op, u_op=plant.u_op, plant=plant),
        ModelValue(P, lifting, plant.x_op, plant, K, R),
        ModelIterates(model.to_z(run.K), model.value_on_z(run.P), run.length, lifting, *point, plant, R),
        result,
        LqrReport(*numbers),
    )
    return Trial(design, P, run.evaluated, doubtful)


def _decays(plant: DelaySystem, model: LiftedModel, K: Gain) -> Bool[Array, ""]:
    """Whether the loop decays faster than rounding alone makes a mode on the axis that Q does not weigh."""
    A, eye = plant.static[0], jnp.eye(len(model.F))
    slowest = 1e-7 * jnp.minimum(1 / model.lifting.span, abs(A * A.T).max() ** 0.5)
    return lyapunov(model.F - model.G @ K + slowest * eye, eye)[1]
