"""The second half of `learn`: policy iteration on the integrals, and the design that comes of it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..linear.basis import Legendre
from ..linear.controller import Controller, as_controller
from ..linear.design import Design, Iterates
from ..linear.lifting import Lifting
from ..linear.plant import DelaySystem, with_evidence
from ..linear.value import Value
from ..linear.weights import integral_action
from ..refusals import Finding, LearnStatus, Test
from ..results import JaxdelayError, is_traced
from ..validation.regression_evidence import evidence
from . import methods
from .integrals import Integrals, Summary
from .log.record import Units
from .models.plants import as_plant, operating_point, unscaled
from .report import LearnReport
from .verification import Judge, appoint


def policy_iteration(
    integrals: Integrals,
    Q: Any,
    R: Any,
    *,
    initial: Any = None,
    delta: Any = 1e-6,
    setpoint: Any = None,
    integral: Any = (),
    integral_weight: Any = None,
    throw: bool = True,
) -> Design:
    """Learn the controller that minimises ∫ x'Q x + u'R u dt from a log's `integrals`.

    Args:
        Q, R: Each a number, a diagonal or a matrix.
        initial: A stabilising gain or `Controller` to iterate from. Every iterate is kept.
        delta: The iteration stops when the gain changes by less than this share of its size.
        setpoint: The state to regulate to. By default it is the origin if the log shows no offset, and
            otherwise the equilibrium nearest the log's mean.
        integral, integral_weight: Integral action, as in `lqr`.
        throw: Whether a refusal raises. Otherwise it shows in `design.result`.
    """
    summary, (state_names, input_names) = integrals.summary, integrals.names
    n, m = summary.record.n, summary.record.m
    Q, R = checks.weights(Q, R, n, m)
    integral, weight = integral_action(integral, integral_weight, Q, m)
    if integral and summary.settings.method == "paper":
        raise JaxdelayError('Algorithm 1 has no integral action. Use method="paired" with `integral`.')
    if not is_traced(delta) and not 0 < delta < 1:
        raise JaxdelayError(f"delta must lie between 0 and 1, but is {delta}.")
    if initial is not None:
        initial = as_controller(initial, DelaySystem(np.zeros((n, n)), np.zeros((n, m)), tau=0))
    setpoint = None if setpoint is None else checks.shaped("setpoint", setpoint, (n,))
    design = _design(summary, Q, R, initial, delta, setpoint, _lags_in_use(summary), weight, integral)
    # The names stay out of the compiled program, so that a log with other names reuses it.
    if state_names or input_names:
        controller = dataclasses.replace(design.controller, state_names=state_names, input_names=input_names)
        design = dataclasses.replace(design, controller=controller)
    return design.result.raise_if_failed(design) if throw else design


def _lags_in_use(summary: Summary) -> np.ndarray:
    """Which of the model's lags its plant lists: zero, then at least one delay."""
    mask = summary.found.model.mask
    used = [k for k in range(1, len(mask)) if is_traced(mask) or np.asarray(mask)[k].any()]
    return np.array([0, *(used or [1])])


@functools.partial(jax.jit, static_argnames="integral")
def _design(
    summary: Summary,
    Q: Array,
    R: Array,
    initial: Controller | None,
    delta: Array,
    setpoint: Any,
    used: Array,
    weight: Any,
    integral: tuple[int, ...],
) -> Design:
    settings, units, model = summary.settings, summary.record.units, summary.found.model
    lifting, unit = _in_log_units(summary.layout.lifting, integral, units)
    x_unit, u_unit, e_unit = unit[: lifting.n], units.scale[lifting.n :], unit[lifting.blocks[3]]
    weight = None if weight is None else weight * jnp.outer(e_unit, e_unit)
    Q, R = Q * jnp.outer(x_unit, x_unit), R * jnp.outer(u_unit, u_unit)
    judge = appoint(model, summary.layout, Q, R, integral, weight)
    first = None if initial is None else lifting.gain(initial) * unit / u_unit[:, None]
    shown = evidence(summary.record, summary.found, model)
    problem = methods.Problem(summary, judge, first, delta, shown.parasitics)
    paired = methods.paired if settings.fills else methods.paired_unfilled
    solved = methods.paper(problem) if settings.method == "paper" else paired(problem)

    point, held = operating_point(model, units, setpoint)
    plant = as_plant(
        unscaled(model.regression.theta, units)[:, used],
        units.span * model.lags[used],
        bool(lifting.u_basis.size),
        point,
    )
    K, Ks = (gain * u_unit[:, None] / unit for gain in (solved.K, solved.iteration.K))
    P, Ps = (value * units.span / jnp.outer(unit, unit) for value in (solved.P, solved.iteration.P))
    x_op, u_op = plant.x_op, plant.u_op
    return Design(
        lifting.controller(K, x_op=x_op, u_op=u_op, plant=with_evidence(plant, shown)),
        Value(P, lifting, x_op),
        Iterates(Ks, Ps, solved.iteration.length, lifting, x_op, u_op),
        _result(problem, solved, held),
        LearnReport.of(problem, solved, plant),
    )


def _in_log_units(
    scaled: Lifting, integral: tuple[int, ...], units: Units
) -> tuple[Lifting, Float[Array, " d"]]:
    """The lifting in the log's unit of time, and the size of a scaled unit of each of its entries."""
    x_basis, u_basis = (Legendre(b.ends * units.span, b.size) for b in (scaled.x_basis, scaled.u_basis))
    x, u = units.scale[: scaled.n], units.scale[scaled.n :]
    histories = jnp.append(jnp.tile(x, x_basis.dimension), jnp.tile(u, u_basis.dimension)) * units.span**0.5
    unit = jnp.concatenate([x, histories, x[np.array(integral, int)] * units.span])
    return Lifting(x_basis, u_basis, scaled.n, scaled.m, integral), unit


def _result(problem: methods.Problem, solved: methods.Solution, held: Array) -> Finding:
    summary, judge, run = problem.summary, problem.judge, solved.iteration
    verify = summary.settings.safeguards.verify
    unstable_start = (
        ~run.evaluated & (run.length == 1) & (problem.first is not None) & (summary.products is None)
    )
    if verify and problem.first is not None:
        start = Judge.regret(*jax.lax.stop_gradient((judge, problem.first @ problem.embedding)))
        unstable_start = ~jnp.isfinite(start).all()
    verdict, size = jax.lax.stop_gradient(solved.verdict), judge.sizes[0]
    # The judge must follow the states' oscillation within a piece of history.
    needed = jax.lax.stop_gradient(problem.rate * judge.model.lifting.x_basis.widths.max() / 2 + 2)
    return summary.result.then(
        Test.RESOLUTION.at_least(size, jnp.ceil(needed), verify & (size > 0)),
        LearnStatus.NOT_STABILISABLE.when(verify & ~judge.stabilisable),
        LearnStatus.UNSTABLE_INITIAL.when(unstable_start),
        LearnStatus.RANK_DEFICIENT.when(~solved.full_rank),
        *(verdict.tests(summary.found) if verify else []),
        LearnStatus.NOT_CONVERGED.when(~(run.evaluated & run.converged) | (verify & ~verdict.safe)),
        Test.EXCESS.at_most(verdict.excess, where=verify),
        LearnStatus.NO_EQUILIBRIUM.when(~held),
        Test.HOLD.at_most(verdict.hold_gain, where=verify),
    )
