"""A point-delay model from a log of the whole state, by regression of the windowed derivative."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import checks
from ..compiled.staging import eagerly, either
from ..linear.plant import with_evidence
from ..refusals import Finding, LearnStatus, Test
from ..results import is_traced
from ..trajectory import Trajectory
from ..validation import regression
from ..validation.fit import Fit, StandardErrors
from ..validation.regression_evidence import evidence
from .layout import distinct_delays
from .log.cells import Cells
from .log.record import Record, condition
from .log.windows import Windows
from .models.plants import as_plant, operating_point, unscaled
from .models.point_delays import GIVEN, STRUCTURES
from .models.pruning import Pruned, pruned
from .models.survey import Survey, allowed_structures, survey

# The search goes this far beyond a bound on the delay, which may be the delay itself.
_ROOM = 1.15


def regression_fit(
    runs: list[Trajectory],
    tau: Any,
    max_tau: Any,
    delayed_input: bool | None,
    setpoint: Any,
    open_loop: bool | None,
) -> tuple[Fit, Survey]:
    """The arguments are those of `identify`. The fit keeps only the terms that the data support."""
    searched = tau is None
    if searched and max_tau is None:
        max_tau = checks.namespace(runs).asarray([run.ts[-1] - run.ts[0] for run in runs]).max() / 10
    ends = distinct_delays(_ROOM * checks.delays(max_tau, "max_tau") if searched else tau)

    def look(ends: Any) -> tuple[Cells, Record, Survey]:
        cells, record = condition(runs, ends[-1])
        allowed = allowed_structures(runs, record, delayed_input)
        allowed = allowed & ~STRUCTURES[:, GIVEN if searched else GIVEN + 1].any(1)
        if delayed_input:
            allowed = allowed & STRUCTURES[:, GIVEN:, 1].any(1)
        search = "always" if searched else "never"
        return (
            cells,
            record,
            survey(cells, record, ends / record.units.span, allowed, open_loop, search=search),
        )

    with eagerly(runs, ends):
        cells, record, found = look(ends[-1:] if searched else ends)
        if searched and not is_traced(found):
            mask, lags = jax.device_get((found.model.mask, found.model.lags))
            if mask[-1].any() and lags[-1] < 0.4:
                # The cells of a loose bound are too coarse for the delay that they showed.
                cells, record, found = look(2 * lags[-1:] * record.units.span)
        sparse = either(
            found.disturbed,
            lambda: pruned(
                cells, record, Windows.instrumented(record, found.open_loop), found.model, searched
            ),
            lambda: pruned(cells, record, Windows.quiet(record), found.model, searched),
        )
    delayed = is_traced(found) or bool(np.asarray(found.model.mask)[1:, record.n :].any())
    fit = _fit(record, found, sparse, setpoint, searched, delayed and delayed_input is not False)
    return dataclasses.replace(fit, runs=runs), found


@functools.partial(jax.jit, static_argnames=("searched", "delayed_input"))
def _fit(
    record: Record, found: Survey, sparse: Pruned, setpoint: Any, searched: bool, delayed_input: bool
) -> Fit:
    (model, errors, lag_error), units = sparse, record.units
    used = np.array([0, -1]) if searched else np.arange(len(model.lags) - 1)
    delayed = model.mask[-1].any()
    point, held = operating_point(model, units, setpoint)
    delays = units.span * model.lags[used] * (delayed | (not searched))
    plant = as_plant(unscaled(model.regression.theta, units)[:, used], delays, delayed_input, point)
    spread = as_plant(
        unscaled(errors, units)[:, used], units.span * lag_error * delayed * np.ones(len(used)), record.m > 0
    )
    lag, relative = jax.lax.stop_gradient((model.lags[-1], lag_error / model.lags[-1]))
    result = Finding.first(
        *regression.unusable(record, found),
        # A sinusoid gives each row two equations, which is enough for a first-order plant only.
        *regression.unconvincing(found, found.inputs.sinusoid & (model.mask.sum() > 2 * record.m)),
        Test.DELAY_BOUND.at_most(lag * units.span, 0.999 * units.span, searched & delayed),
        # Under a disturbance the fit is far from quadratic in the delay, so only a small error is believed.
        Test.DELAY_ERROR.at_most(
            relative, jnp.where(found.disturbed, 0.02, Test.DELAY_ERROR.limit), searched & delayed
        ),
        LearnStatus.NO_EQUILIBRIUM.when(~held),
    )
    plant = with_evidence(plant, evidence(record, found, model, lag_error * delayed) if record.m else None)
    standard = StandardErrors(spread.A, spread.B, spread.Ad, spread.Bd, spread.tau)
    residual = jnp.sqrt(model.regression.residual / model.regression.signal)
    return Fit(plant, standard, model.hold, found.disturbed, residual, found.misfit, result, [])
