"""The first half of `learn`: the integrals of the log that no iteration changes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..compiled.staging import eagerly, either
from ..data.resampling import as_runs
from ..refusals import Finding
from ..results import JaxdelayError, is_traced
from ..validation import regression
from .features import Features, features
from .layout import LEAST_SIZE, MOST_SIZE, Layout, choose_layout, distinct_delays, require_room
from .log.cells import Cells
from .log.record import Record, condition
from .log.windows import Windows
from .models.survey import Survey, allowed_structures, survey
from .options import Safeguards, Settings, Shape
from .products import Products, window_products

# The width, in cells, of the least smoothing that gives an accurate derivative.
_LEAST_SMOOTHING = 12


class Summary(NamedTuple):
    """All that the compiled iteration sees of a log. No shape in it depends on the log's length."""

    record: Record
    found: Survey
    layout: Layout
    features: Features
    products: Products | None
    width: Float[Array, ""]
    given: Bool[Array | np.ndarray, " chosen"]
    settings: Settings

    @property
    def result(self) -> Finding:
        failures = regression.unusable(self.record, self.found)
        if self.settings.safeguards.verify:
            failures += regression.unconvincing(self.found, self.found.inputs.sinusoid)
        return Finding.first(*failures)


class Integrals(eqx.Module):
    """Everything that `policy_iteration` needs of a log.

    Time is in units of the longest delay, and each channel in units of its standard deviation.
    """

    summary: Summary
    filtered: tuple[Cells, Windows] | None  # kept for Algorithm 1, whose products depend on the basis size
    names: tuple[Any, Any] = eqx.field(static=True)

    @property
    def result(self) -> Finding:
        """Whether the log can be learned from. `policy_iteration` passes a refusal on."""
        return _result(self.summary)

    def resized(self, size: Any) -> "Integrals":
        """With only the first `size` Legendre functions of each piece in use. `size` may be traced."""
        summary = self.summary._replace(layout=self.summary.layout._replace(size=size))
        if self.filtered is not None:
            _, found, layout, moments, _, width, _, settings = summary
            products = window_products(*self.filtered, width, layout, moments, found.model.hold, settings)
            summary = summary._replace(products=products)
        return dataclasses.replace(self, summary=summary)


_result = jax.jit(lambda summary: summary.result)


def integrals(
    data: Any,
    tau: Any,
    *,
    method: str = "paired",
    basis_size: int | None = None,
    basis: Callable[[Any], Any] | None = None,
    window: Shape | None = None,
    width: Any = None,
    rule: str = "gauss",
    delayed_input: bool | None = None,
    open_loop: bool | None = None,
    safeguards: Safeguards = Safeguards(),
) -> Integrals:
    """Integrate a log against windows in time and a basis of the history.

    Args:
        data: A `Trajectory` or a list of them.
        tau: The plant's delay or delays, or an upper bound on them.
        method: "paired" keeps the moments of the windowed states. "paper" adds the window integrals of z⊗z
            and u⊗z that Algorithm 1 needs.
        basis_size: Legendre functions per piece of history. The pieces end at the delays.
        basis: A function from θ to the values of N basis functions, in place of the Legendre functions.
        window: A function that gives the window's shape on -1 <= s <= 1.
        width: A window's length, in the log's unit of time.
        rule: The quadrature rule: "gauss", "midpoint", "trapezoid" or "simpson".
        delayed_input: Whether the controller gets a term on past inputs.
        open_loop: Whether the log was taken without feedback. It is assumed for step inputs only.
        safeguards: Which safeguards are on.
    """
    checks.require_doubles("learn")
    paper = method == "paper"
    settings = Settings(method, rule, window, safeguards, not paper and safeguards.fill and basis is None)
    runs, delays = as_runs(data), distinct_delays(tau)
    n, m = runs[0].xs.shape[1], runs[0].us.shape[1]
    if not m:
        raise JaxdelayError("The log has no inputs, so there is nothing to control. Pass us to Trajectory.")
    if runs[0].loads is not None:
        raise JaxdelayError(
            "Policy iteration on the log's integrals has no feedforward from loads. Call learn without "
            "method, basis_size, initial or safeguards, or leave the loads out."
        )
    least = LEAST_SIZE[method] if basis_size is None else checks.count("basis_size", basis_size, MOST_SIZE)
    require_room(n, m, least * len(delays) if basis is None else 1, bool(delayed_input), method)

    with eagerly(runs, delays):
        cells, record = condition(runs, delays[-1], offset=safeguards.offset)
        ends = delays / record.units.span if len(delays) > 1 else np.ones(1)
        allowed = allowed_structures(runs, record, delayed_input)
        found = survey(cells, record, ends, allowed, open_loop, instruments=safeguards.instruments)
    layout = choose_layout(record, found.model, ends, settings, basis_size, basis, delayed_input)
    given = np.array([item is not None for item in (basis_size or basis, delayed_input, width, runs[0].hold)])

    def over(windows: Windows, width: Any) -> tuple[Features, Any]:
        return features(cells, record, windows, layout, found.model, settings), width

    windows, width = _windows(record, width, settings)
    short = Windows.instrumented(record, found.open_loop)
    moments, width = either(
        not paper and found.disturbed, lambda: over(short, short.width), lambda: over(windows, width)
    )
    summary = Summary(record, found, layout, moments, None, width, given, settings)
    names = runs[0].state_names, runs[0].input_names
    if paper:
        return Integrals(summary, (cells, windows), names).resized(layout.size)
    return Integrals(summary, None, names)


def _windows(record: Record, width: Any, settings: Settings) -> tuple[Windows, Any]:
    """The filter that the features see, and the width of the method's windows, which a user may give."""
    least = _LEAST_SMOOTHING * record.cell
    quiet = Windows.quiet(record).width
    smoothing = quiet if settings.safeguards.filter else least
    # Algorithm 1 lays its windows over products of the filtered log. Paired windows are the filter itself.
    if settings.method == "paper":
        return Windows(record.cell, smoothing), 1.2 * quiet if width is None else _scaled(width, record)
    width = smoothing if width is None else _scaled(width, record)
    if settings.window is None:
        return Windows(record.cell, width), width
    room = checks.namespace(width, least).maximum(width - least, 2 * record.cell)
    return Windows(record.cell, least, room), width


def _scaled(width: Any, record: Record) -> Any:
    scaled = checks.shaped("width", width, ()) / record.units.span
    low, high = Windows.limits(record)
    if not is_traced(scaled, low) and not low <= scaled <= high:
        low, high = (f"{limit * record.units.span:.3g}" for limit in (low, high))
        raise JaxdelayError(f"For this log and tau, width must be between {low} and {high}, but is {width}.")
    return scaled
