"""The second half of `learn`: policy iteration on the integrals, and the design that comes of it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .. import checks
from ..compiled.staging import eagerly
from ..linear.controller import Controller
from ..linear.design import Design, Iterates
from ..linear.plant import with_evidence
from ..linear.value import Value
from ..linear.weights import integral_action
from ..refusals import Finding, LearnStatus, Test
from ..results import JaxdelayError, is_traced
from ..validation.regression_evidence import evidence
from . import methods
from .algorithm import NAMES
from .layout import in_log_units
from .literal import BoxIntegrals
from .models.plants import as_plant, operating_point, unscaled
from .options import checked_problem
from .report import LearnReport
from .safeguarded import Integrals, Summary
from .sizes import by_residual
from .verification import Judge, appoint


def policy_iteration(
    integrals: Integrals | BoxIntegrals,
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
        initial: A stabilising gain or `Controller` to iterate from. Every iterate is kept. Without it,
            Algorithm 1 takes its first gain from value iteration.
        delta: The iteration stops when the gain changes by less than this share of its size.
        setpoint: The state to regulate to. By default it is the origin if the log shows no offset, and
            otherwise the equilibrium nearest the log's mean.
        integral, integral_weight: Integral action, as in `lqr`.
        throw: Whether a refusal raises. Otherwise it shows in `design.result`.
    """
    literal, n = isinstance(integrals, BoxIntegrals), integrals.layout.lifting.n
    method = integrals.method if isinstance(integrals, BoxIntegrals) else integrals.summary.settings.method
    Q, R, initial = checked_problem(integrals.layout.lifting, Q, R, initial)
    integral, weight = integral_action(integral, integral_weight, Q, len(R))
    if integral and method != "paired":
        raise JaxdelayError(
            f'{NAMES[method].capitalize()} has no integral action. Use method="paired" with `integral`.'
        )
    if method == "value" and initial is not None:
        raise JaxdelayError('Value iteration starts from zero. Leave `initial` out, or use method="paper".')
    if literal and setpoint is not None:
        raise JaxdelayError(
            "Without safeguards the log is taken about the origin. Subtract the setpoint from it."
        )
    if not is_traced(delta) and not 0 < delta < 1:
        raise JaxdelayError(f"delta must lie between 0 and 1, but is {delta}.")
    if isinstance(integrals, BoxIntegrals):
        design = integrals.design(Q, R, initial, delta)
        return design.result.raise_if_failed(design) if throw else design
    summary, (state_names, input_names) = integrals.summary, integrals.names
    setpoint = None if setpoint is None else checks.shaped("setpoint", setpoint, (n,))

    def solve(summary: Summary) -> Design:
        used = _lags_in_use(summary)
        return _design(
            summary, Q, R, initial, delta, setpoint, used, weight, integral, _unseen_inputs(summary)
        )

    def at_size(size: int) -> Design:
        return solve(integrals.resized(size).summary._replace(given=summary.given))

    undecided = summary.settings.model_free and not summary.given[0]
    if undecided and not is_traced(summary, Q, R, initial, delta, setpoint):
        with eagerly():
            design = by_residual(at_size, summary.layout.lifting.size)
    else:
        design = solve(summary)
    # The names stay out of the compiled program, so that a log with other names reuses it.
    if state_names or input_names:
        controller = dataclasses.replace(design.controller, state_names=state_names, input_names=input_names)
        design = dataclasses.replace(design, controller=controller)
    return design.result.raise_if_failed(design) if throw else design


def _unseen_inputs(summary: Summary) -> bool:
    """Whether the model has an input delay that a model-free learner left out."""
    mask, n = summary.found.model.mask, summary.record.n
    if is_traced(mask, summary.layout.past_inputs):
        return False
    return bool(np.asarray(mask)[1:, n:].any() and not summary.layout.past_inputs)


def _lags_in_use(summary: Summary) -> np.ndarray:
    """Which of the model's lags its plant lists: zero, then at least one delay."""
    mask = summary.found.model.mask
    used = [k for k in range(1, len(mask)) if is_traced(mask) or np.asarray(mask)[k].any()]
    return np.array([0, *(used or [1])])


@functools.partial(jax.jit, static_argnames=("integral", "unseen_inputs"))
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
    unseen_inputs: bool,
) -> Design:
    settings, units, model = summary.settings, summary.record.units, summary.found.model
    lifting, unit = in_log_units(summary.layout.lifting, integral, units)
    x_unit, u_unit, e_unit = unit[: lifting.n], units.scale[lifting.n :], unit[lifting.blocks[3]]
    weight = None if weight is None else weight * jnp.outer(e_unit, e_unit)
    Q, R = Q * jnp.outer(x_unit, x_unit), R * jnp.outer(u_unit, u_unit)
    layout = summary.layout
    if unseen_inputs:
        lifted = dataclasses.replace(layout.lifting, u_basis=layout.lifting.x_basis)
        layout = layout._replace(lifting=lifted, past_inputs=True)
    judge = appoint(model, layout, Q, R, integral, weight)
    first = None if initial is None else lifting.gain(initial) * unit / u_unit[:, None]
    shown = evidence(summary.record, summary.found, model)
    problem = methods.Problem(summary, judge, first, delta, shown.parasitics)
    paired = methods.paired if settings.fills else methods.paired_unfilled
    solved = methods.model_free(problem) if settings.model_free else paired(problem)

    point, held = operating_point(model, units, setpoint)
    plant = as_plant(
        unscaled(model.regression.theta, units)[:, used],
        units.span * model.lags[used],
        bool(lifting.u_basis.size) or unseen_inputs,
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
        solved.rank,
        *(verdict.tests(summary.found) if verify else []),
        LearnStatus.NOT_CONVERGED.when(~(run.evaluated & run.converged) | (verify & ~verdict.safe)),
        Test.EXCESS.at_most(verdict.excess, where=verify),
        LearnStatus.NO_EQUILIBRIUM.when(~held),
        Test.HOLD.at_most(verdict.hold_gain, where=verify),
    )
