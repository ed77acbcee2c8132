"""What kind of log this is: which delays it shows, whether its input is held, and whether it is disturbed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ... import checks
from ...compiled.staging import either
from ...data.resampling import stated_hold
from ...results import is_traced
from ...trajectory import Trajectory
from ..log.cells import Cells
from ..log.moments import Sums, over_log
from ..log.record import Record
from ..log.windows import Windows
from .lag_search import search_lag
from .point_delays import HELD, NOW, SEARCHED, STRUCTURES, Model, best_model, following
from .regression import lag_sums
from .residuals import Inputs, high_band, high_band_sums, slow_misfit, slow_sums


class Survey(NamedTuple):
    """The sparsest point-delay model that explains the log, or else the one that comes nearest."""

    model: Model
    disturbed: Bool[Array, ""]
    open_loop: Bool[Array, ""]
    misfit: Float[Array, ""]  # the share of a derivative that is neither explained, noise nor a disturbance
    inputs: Inputs
    unsettled: Bool[Array, ""]  # whether another lag could explain more
    intensity: Float[Array, " n"]  # the variance per cell of a white disturbance on each derivative


def allowed_structures(runs: list[Trajectory], record: Record, delayed_input: bool | None) -> Any:
    """The structures that agree with what the user said of the input."""
    said, steps = stated_hold(runs), checks.namespace(record.steps).asarray(record.steps)
    allowed = HELD | ~steps if said is None else said == HELD
    if delayed_input is False or not record.m:
        allowed = allowed & ~STRUCTURES[:, NOW + 1 :, 1].any(1)
    return allowed


def survey(
    cells: Cells,
    record: Record,
    given: Any,
    allowed: Any,
    open_loop: bool | None,
    *,
    instruments: bool = True,
    search: str = "if needed",
) -> Survey:
    """Survey a log with these delays, in spans. `search` is "always", "never" or "if needed"."""
    lags = checks.namespace(given).concatenate([np.zeros(1), given, np.ones(1)])
    without_feedback = record.steps if open_loop is None else np.bool_(open_loop)
    choose = functools.partial(_choose, allowed=allowed, instruments=instruments, search=search)
    if not is_traced(cells, record, lags):
        return choose(cells, record, lags, without_feedback)
    # The choices have no derivative, so a gradient need only go through the model that wins.
    found = choose(*jax.lax.stop_gradient((cells, record, lags, without_feedback)))
    model = either(
        found.disturbed,
        lambda: following(cells, record, Windows.instrumented(record, found.open_loop), lags, found.model),
        lambda: following(cells, record, Windows.quiet(record), lags, found.model),
    )
    return found._replace(model=model)


def _choose(
    cells: Cells, record: Record, lags: Array, open_loop: Any, allowed: Any, instruments: bool, search: str
) -> Survey:
    """Fit in quiet windows, and again with instruments if that shows a disturbance."""
    quiet, short = Windows.quiet(record), Windows.instrumented(record, open_loop)

    def quiet_fit(lags: Array, allowed: Array) -> Survey:
        sums = over_log(_quiet_sums, cells, quiet, lags, record.duration)
        return _quiet_fit(record, sums, lags, allowed, open_loop, np.bool_(instruments))

    def instrumented_fit(lags: Array, allowed: Array) -> Survey:
        return _instrumented_fit(record, over_log(lag_sums, cells, short, lags), lags, allowed, found)

    def explain(fit: Callable[[Array, Array], Survey], windows: Windows) -> Survey:
        def with_free_lag() -> Survey:
            return fit(*search_lag(cells.sample(), record, windows, lags, allowed))

        if search == "always":
            return with_free_lag()
        first = fit(lags, allowed & ~SEARCHED)
        return either(search != "never" and first.unsettled, with_free_lag, lambda: first)

    found = explain(quiet_fit, quiet)
    return either(instruments and found.disturbed, lambda: explain(instrumented_fit, short), lambda: found)


@jax.jit
def _quiet_sums(cells: Cells, windows: Windows, lags: Array, duration: Array) -> list[Sums]:
    arguments = cells, windows, lags
    return [lag_sums(*arguments), high_band_sums(*arguments), slow_sums(*arguments, duration)]


@jax.jit
def _quiet_fit(
    record: Record, sums: list[Sums], lags: Array, allowed: Array, open_loop: Array, instruments: Array
) -> Survey:
    fitted, high, wide = (band.moments(record) for band in sums)
    model = best_model(record, fitted, lags, allowed)
    fit, (intensity, inputs) = model.regression, high_band(record, model, high)
    white = intensity * fitted.noise[0, 0]
    # Within a window a disturbance moves the state, which biases its rate. Feedback spreads the bias.
    biased = intensity * record.cell / (2 * record.rates) > jnp.where(open_loop, 0.05, 0.003)
    disturbed = ((white > 0.2 * fit.residual) & biased).any() & instruments
    model = model._replace(bias=jnp.maximum(model.bias - 1.5 * white, 0))
    slow = slow_misfit(record, model, wide, intensity)
    settled = model.fits & model.plain & (slow < 0.01)
    return Survey(model, disturbed, open_loop, jnp.maximum(_misfit(model), slow), inputs, ~settled, intensity)


@jax.jit
def _instrumented_fit(record: Record, sums: Sums, lags: Array, allowed: Array, quiet: Survey) -> Survey:
    model = best_model(record, sums.moments(record), lags, allowed)
    # The short windows pass much of the disturbance, which says nothing of the plant's own motion.
    signal = jnp.minimum(model.regression.signal, quiet.model.regression.signal)
    model = model._replace(regression=model.regression._replace(signal=signal))
    return quiet._replace(model=model, misfit=_misfit(model), unsettled=~model.fits)


def _misfit(model: Model) -> Float[Array, ""]:
    return jnp.sqrt((model.bias / model.regression.signal).max() + 1e-30) * ~model.fits
