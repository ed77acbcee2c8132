"""What kind of log this is: which delays it shows, whether its input is held, and whether it is disturbed."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ... import checks
from ...results import is_traced
from ...trajectory import Trajectory
from ..log.record import Record
from ..log.windows import Windows
from .lag_search import search_lag
from .point_delays import HELD, NOW, PLAIN, SEARCHED, STRUCTURES, Model, best_model
from .residuals import Inputs, high_band, slow_misfit

T = TypeVar("T")


class Survey(NamedTuple):
    """The sparsest point-delay model that explains the log, or else the one that comes nearest."""

    model: Model
    disturbed: Bool[Array, ""]
    open_loop: Bool[Array, ""]
    width: Float[Array, ""]  # of the quiet windows
    misfit: Float[Array, ""]  # the share of a derivative that is neither explained, noise nor a disturbance
    inputs: Inputs
    settled: Bool[Array, ""]  # whether another lag could add nothing


def only_if(needed: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where it is needed. A plain call compiles it, and a batch runs it, only if it is."""
    if not is_traced(needed):
        return compute() if needed else otherwise

    def choose() -> T:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), compute(), otherwise)

    return jax.lax.cond(eqxi.unvmap_any(needed), choose, lambda: jax.tree.map(jnp.asarray, otherwise))


def allowed_structures(runs: list[Trajectory], record: Record, delayed_input: bool | None) -> Any:
    """The structures that agree with what the user said of the input."""
    said = {run.hold for run in runs} - {None}
    allowed = (
        said.pop() == HELD if len(said) == 1 else HELD | ~checks.namespace(record.steps).asarray(record.steps)
    )
    if delayed_input is False or not record.m:
        allowed = allowed & ~STRUCTURES[:, NOW + 1 :, 1].any(1)
    return allowed


def survey(
    record: Record,
    given: Any,
    allowed: Any,
    open_loop: bool | None,
    *,
    instruments: bool = True,
    search: str = "if needed",
) -> Survey:
    """Survey a record with these delays, in spans. `search` is "always", "never" or "if needed"."""
    xp = checks.namespace(given)
    lags = xp.concatenate([np.zeros(1), given, np.ones(1)])
    without_feedback = record.steps if open_loop is None else np.bool_(open_loop)

    def explain(fit: Callable[..., Survey], find: Callable[..., Any], known: Any) -> Survey:
        def with_free_lag() -> Survey:
            return fit(record, *find(record, lags, allowed, known), known)

        if search == "always":
            return with_free_lag()
        first = fit(record, lags, allowed & ~SEARCHED, known)
        unsettled = checks.namespace(first.settled).logical_not(first.settled)
        return first if search == "never" else only_if(unsettled, with_free_lag, first)

    quiet = explain(_quiet_fit, _quiet_search, without_feedback)
    if not instruments:
        return quiet._replace(disturbed=jnp.array(False))
    return only_if(quiet.disturbed, lambda: explain(_instrumented_fit, _instrumented_search, quiet), quiet)


@jax.jit
def _quiet_fit(record: Record, lags: Array, allowed: Array, open_loop: Array) -> Survey:
    windows = Windows.quiet(record)
    model = best_model(record, windows, lags, allowed)
    fit, (intensity, inputs) = model.regression, high_band(record, model, windows.width)
    white = intensity * (windows.taps(record, lags[:1])[0] ** 2).sum()
    # Within a window a disturbance moves the state, which biases its rate. Feedback spreads the bias.
    biased = intensity * record.cell / (2 * record.rates) > jnp.where(open_loop, 0.05, 0.003)
    disturbed = ((white > 0.2 * fit.residual) & biased).any()
    model = model._replace(bias=jnp.maximum(model.bias - 1.5 * white, 0))
    slow = slow_misfit(record, model, windows.width, intensity)
    settled = model.fits & jnp.asarray(PLAIN)[model.structure] & (slow < 0.01)
    return Survey(
        model, disturbed, open_loop, windows.width, jnp.maximum(_misfit(model), slow), inputs, settled
    )


@jax.jit
def _instrumented_fit(record: Record, lags: Array, allowed: Array, quiet: Survey) -> Survey:
    model = best_model(record, Windows.instrumented(record, quiet.open_loop), lags, allowed)
    # The short windows pass much of the disturbance, which says nothing of the plant's own motion.
    signal = jnp.minimum(model.regression.signal, quiet.model.regression.signal)
    model = model._replace(regression=model.regression._replace(signal=signal))
    return quiet._replace(model=model, misfit=_misfit(model), settled=model.fits)


@jax.jit
def _quiet_search(record: Record, lags: Array, allowed: Array, _: Any) -> tuple[Array, Array]:
    return search_lag(record, Windows.quiet(record), lags, allowed)


@jax.jit
def _instrumented_search(record: Record, lags: Array, allowed: Array, quiet: Survey) -> tuple[Array, Array]:
    return search_lag(record, Windows.instrumented(record, quiet.open_loop), lags, allowed)


def _misfit(model: Model) -> Float[Array, ""]:
    return jnp.sqrt((model.bias / model.regression.signal).max() + 1e-30) * ~model.fits
