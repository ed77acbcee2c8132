"""What kind of log this is: which delays it shows, whether its input is held, and whether it is disturbed."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..results import is_traced
from ..trajectory import Trajectory
from .point_delays import (
    HELD,
    NOW,
    SEARCHED,
    STRUCTURES,
    Model,
    at_minimum,
    best_model,
    lag_taps,
    leftover,
    search_lag,
)
from .record import Record
from .windows import NARROWEST, Windows, moments

T = TypeVar("T")


class Survey(NamedTuple):
    """The sparsest point-delay model that explains the log, or else the one that comes nearest."""

    model: Model
    disturbed: Bool[Array, ""]
    open_loop: Bool[Array, ""]
    width: Float[Array, ""]  # of the quiet windows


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
        HELD == said.pop() if len(said) == 1 else HELD | ~checks.namespace(record.steps).asarray(record.steps)
    )
    if delayed_input is False or not record.m:
        allowed = allowed & ~STRUCTURES[:, NOW + 1 :, 1].any(1)
    return allowed


def survey(
    record: Record,
    given: Array,
    allowed: Any,
    open_loop: bool | None,
    *,
    instruments: bool = True,
    search: str = "if needed",
) -> Survey:
    """Survey a record with these delays, in spans. The free lag is sought "always", "never" or "if needed"."""
    xp = checks.namespace(given)
    lags = xp.concatenate([np.zeros(1), given, np.ones(1)])
    open_loop = record.steps if open_loop is None else np.bool_(open_loop)

    def explain(fit: Callable[..., Survey], find: Callable[..., Any]) -> Survey:
        def with_free_lag() -> Survey:
            return fit(record, *find(record, lags, allowed, open_loop), open_loop)

        if search == "always":
            return with_free_lag()
        first = fit(record, lags, allowed & ~SEARCHED, open_loop)
        return first if search == "never" else only_if(_is_false(first.model.fits), with_free_lag, first)

    quiet = explain(_quiet_fit, _quiet_search)
    if not instruments:
        return quiet._replace(disturbed=np.False_)
    return only_if(quiet.disturbed, lambda: explain(_instrumented_fit, _instrumented_search), quiet)


def _is_false(flag: Any) -> Any:
    return checks.namespace(flag).logical_not(flag)


@jax.jit
def _quiet_fit(record: Record, lags: Array, allowed: Array, open_loop: Array) -> Survey:
    windows = Windows.quiet(record)
    model = best_model(record, windows, lags, allowed)
    fit = model.regression
    white = _white_disturbance(record, model) * (windows.taps(record, lags[:1])[0] ** 2).sum()
    disturbed = (white > 0.3 * fit.residual + 1e-4 * fit.signal).any()
    return Survey(
        model._replace(bias=jnp.maximum(model.bias - 1.5 * white, 0)), disturbed, open_loop, windows.width
    )


@jax.jit
def _instrumented_fit(record: Record, lags: Array, allowed: Array, open_loop: Array) -> Survey:
    model = best_model(record, Windows.instrumented(record, open_loop), lags, allowed)
    return Survey(model, jnp.array(True), open_loop, Windows.quiet(record).width)


@jax.jit
def _quiet_search(record: Record, lags: Array, allowed: Array, open_loop: Array) -> tuple[Array, Array]:
    return _searched(record, Windows.quiet(record), lags, allowed)


@jax.jit
def _instrumented_search(
    record: Record, lags: Array, allowed: Array, open_loop: Array
) -> tuple[Array, Array]:
    return _searched(record, Windows.instrumented(record, open_loop), lags, allowed)


def _searched(record: Record, windows: Windows, lags: Array, allowed: Array) -> tuple[Array, Array]:
    """The lags with the free one found, and the structures left to choose from."""
    structure, lag = search_lag(record, windows, lags, allowed)
    lags = at_minimum(record, windows, lags.at[-1].set(lag), structure)
    return lags, allowed & (~SEARCHED | (np.arange(len(HELD)) == structure))


def _white_disturbance(record: Record, model: Model) -> Float[Array, " n"]:
    """The variance, per cell, of a white disturbance on each state's derivative.

    It is what the residual holds beyond sensor noise above the band of any smooth probe, where the model's
    own errors have died away.
    """
    windows = Windows(NARROWEST * record.cell, 4 * record.cell)
    taps = jnp.pad(jnp.diff(lag_taps(record, windows, model.lags), 4, axis=0), ((0, 4), (0, 0)))
    sums = moments(record, windows, taps, hold=model.hold)
    residual, noise_gain = leftover(sums, model.regression.theta)
    return jnp.maximum(residual - 2 * noise_gain @ record.noise, 0) / sums.noise[0, 0]
