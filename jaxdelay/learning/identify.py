"""A point-delay model from a log."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..compiled.staging import eagerly, either
from ..data.resampling import as_runs
from ..linear.design import Report
from ..linear.plant import DelaySystem
from ..refusals import LearnStatus
from ..results import JaxdelayError, Result, is_traced
from ..trajectory import Trajectory
from .layout import distinct_delays
from .log.cells import Cells
from .log.record import Record, condition
from .log.windows import Windows
from .models import excitation
from .models.plants import as_plant, operating_point, unscaled
from .models.point_delays import GIVEN, STRUCTURES
from .models.pruning import Pruned, pruned
from .models.replay import replay
from .models.survey import Survey, allowed_structures, survey
from .report import in_words
from .verification import supports_design


class StandardErrors(NamedTuple):
    """For each entry of a plant. It is zero where the entry was dropped or the delay was given."""

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    Ad: Float[Array, "delays n n"]
    Bd: Float[Array, "delays n m"]
    tau: Float[Array, " delays"]


class Fit(Report):
    """A fitted plant and how well it fits. It prints as a report.

    `residual` is the share of each state's derivative that the plant leaves over, and `misfit` the largest
    share that neither sensor noise nor a white disturbance accounts for.
    """

    plant: DelaySystem
    errors: StandardErrors
    hold: Array
    disturbed: Array
    residual: Float[Array, " n"]
    misfit: Array
    result: Result
    runs: list[Trajectory] = eqx.field(repr=False)

    @property
    def report(self) -> "Fit":
        return self

    def replay(self) -> list[tuple[Trajectory, Trajectory]]:
        """Pairs of (logged, simulated) stretches. An unstable plant restarts from the log now and then."""
        return [
            pair for run in self.runs for pair in replay(jax.device_get(self.plant), run, bool(self.hold))
        ]

    @property
    def simulation_error(self) -> Float[np.ndarray, " n"]:
        """Each state's root-mean-square difference between the log and `replay`."""
        errors = np.vstack([logged.xs - simulated.xs for logged, simulated in self.replay()])
        return np.sqrt(np.mean(errors**2, axis=0))

    def rows(self) -> list[tuple[str, str]]:
        plant, errors = jax.device_get((self.plant, self.errors))
        tau = in_words(plant.tau) + (f" ± {in_words(errors.tau, 2)}" if errors.tau.any() else ", as given")
        rows = [("tau", tau if plant.Ad.any() or plant.Bd.any() else "the log shows no delay")]
        for name in "A", "B", "Ad", "Bd":
            if getattr(plant, name).any():
                rows += [(name, in_words(getattr(plant, name))), ("  ±", in_words(getattr(errors, name), 2))]
        rows += [
            ("operating point", f"x = {in_words(plant.x_op)}, u = {in_words(plant.u_op)}"),
            ("input", "held between samples" if self.hold else "continuous between samples"),
            ("disturbance", "found, and instrumented against" if self.disturbed else "none found"),
            ("residual", f"{in_words(self.residual, 2)} of the derivatives"),
            ("unexplained", f"{float(self.misfit):.1%}"),
        ]
        if not self.result.ok:
            return [*rows, ("refused", self.result.message)]
        return [*rows, ("simulation error", f"{in_words(self.simulation_error, 3)} rms")]


def identify(
    data: Any,
    tau: Any = None,
    *,
    max_tau: Any = None,
    delayed_input: bool | None = None,
    setpoint: Any = None,
    open_loop: bool | None = None,
    throw: bool = True,
) -> Fit:
    """Fit a `DelaySystem` to a log, keeping only the terms that the data support.

    Args:
        data: A `Trajectory` or a list of them.
        tau: The delay or delays, where they are known.
        max_tau: Otherwise, the longest delay to look for. By default that is a tenth of the longest run.
        delayed_input: False rules out an input delay, and True requires one.
        setpoint: The operating point's state. By default it is the origin if the log shows no offset, and
            otherwise the equilibrium nearest the log's mean.
        open_loop: Whether the log was taken without feedback. It is assumed for step inputs only.
        throw: Whether a refusal raises. Otherwise it shows in `fit.result`.
    """
    checks.require_doubles("identify")
    runs, searched = as_runs(data), tau is None
    if tau is not None and max_tau is not None:
        raise JaxdelayError("Give tau if the delay is known, or max_tau to look for it, but not both.")
    if searched and max_tau is None:
        max_tau = checks.namespace(runs).asarray([run.ts[-1] - run.ts[0] for run in runs]).max() / 10
    ends = distinct_delays(checks.delays(max_tau, "max_tau") if searched else tau)
    setpoint = None if setpoint is None else checks.shaped("setpoint", setpoint, runs[0].xs.shape[1:])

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
    fit = dataclasses.replace(fit, runs=runs)
    return fit.result.raise_if_failed(fit) if throw else fit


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
    # Under a disturbance the fit is far from quadratic in the delay, so only a small error is to be believed.
    vague = delayed & (
        (model.lags[-1] > 0.999) | (lag_error > jnp.where(found.disturbed, 0.02, 0.25) * model.lags[-1])
    )
    evidence = jax.lax.stop_gradient((found.model, model.regression.theta, record.rates.max()))
    supported = supports_design(*evidence, delayed_input) if record.m else jnp.array(True)
    result = Result.first(
        *excitation.unusable(record, found),
        # A sinusoid gives each row two equations, which is enough for a first-order plant only.
        *excitation.unconvincing(found, found.inputs.sinusoid & (model.mask.sum() > 2 * record.m)),
        (searched & vague, LearnStatus.DELAY_NOT_FOUND),
        (~supported, LearnStatus.UNCERTAIN),
        (~held, LearnStatus.NO_EQUILIBRIUM),
    )
    standard = StandardErrors(spread.A, spread.B, spread.Ad, spread.Bd, spread.tau)
    residual = jnp.sqrt(model.regression.residual / model.regression.signal)
    return Fit(plant, standard, model.hold, found.disturbed, residual, found.misfit, result, [])
