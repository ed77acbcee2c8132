"""The integrals of a filtered and scaled log, over smooth windows and on its excited directions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..compiled.staging import eagerly, either
from ..data.resampling import as_runs, stated_hold
from ..linear.plant import on_host
from ..refusals import Finding
from ..results import JaxdelayError, is_traced
from ..trajectory import Trajectory
from ..validation.regression import unconvincing, unusable
from .algorithm import regression
from .features import Features, features
from .layout import Layout, choose_layout, in_log_units
from .log.cells import Cells
from .log.record import Record, condition
from .log.windows import Windows
from .models.point_delays import Model
from .models.survey import Survey, allowed_structures, survey
from .models.tapped import with_many_lags
from .options import CHOSEN, Settings, checked_problem
from .products import Products, window_products
from .rank import RankCondition, rank_condition, square_root
from .reading import Reading, model_free
from .sizes import USUAL_SIZE, model_free_size, paired_size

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
    hold: Bool[Array, ""]

    @property
    def result(self) -> Finding:
        failures = unusable(self.record, self.found)
        if self.settings.safeguards.verify:
            failures += unconvincing(self.found, self.found.inputs.sinusoid)
        return Finding.first(*failures)


class Options(NamedTuple):
    settings: Settings
    basis_size: int | None
    basis: Callable[[Any], Any] | None
    delayed_input: bool | None
    open_loop: bool | None


class Integrals(eqx.Module):
    """Everything that `policy_iteration` needs of a log.

    Time is in units of the longest delay, and each channel in units of its standard deviation.
    """

    summary: Summary
    filtered: tuple[Cells, Windows] | None  # kept for the products, which depend on the basis size
    runs: list[Trajectory] = eqx.field(repr=False)
    arguments: tuple[Any, Any] = eqx.field(repr=False)  # tau and width, as they were given
    options: Options = eqx.field(static=True)

    @property
    def names(self) -> tuple[Any, Any]:
        return self.runs[0].state_names, self.runs[0].input_names

    @property
    def layout(self) -> Layout:
        return self.summary.layout

    @property
    def result(self) -> Finding:
        """Whether the log can be learned from. `policy_iteration` passes a refusal on."""
        return _result(self.summary)

    def resized(self, size: Any) -> Integrals:
        """With only the first `size` Legendre functions of each piece in use. `size` may be traced."""
        summary = self.summary._replace(
            layout=self.layout._replace(size=size),
            given=self.summary.given | np.eye(len(CHOSEN), dtype=bool)[0],
        )
        return dataclasses.replace(self, summary=_with_products(summary, self.filtered))

    def extended(self, data: Trajectory | list[Trajectory]) -> Integrals:
        """With further runs. The filter and the excited directions are chosen again, for all of them."""
        return safeguarded(as_runs([*self.runs, *as_runs(data)]), *self.arguments, self.options)

    def regression(self, Q: Any, R: Any, K: Any) -> tuple[Array, Array]:
        """M and Y for a gain or `Controller` K, on the excited directions of the filtered and scaled log.

        The windows' rows are condensed to as many as there are integrals, with the same least squares.
        """
        rows, _, *problem = self._equations(Q, R, K)
        return regression(rows, *problem)

    def rank_condition(self, Q: Any, R: Any, K: Any) -> RankCondition:
        """Whether that M has full rank. If not, the algorithm asks for more data: see `extended`."""
        return rank_condition(*self._equations(Q, R, K))

    def _equations(self, Q: Any, R: Any, K: Any) -> tuple[Any, ...]:
        if (products := self.summary.products) is None:
            raise JaxdelayError('Paired windows have no M and Y. Build the integrals with method="paper".')
        lifting, unit = in_log_units(self.layout.lifting, (), units := self.summary.record.units)
        (Q, R, law), n, (_, back, kept) = checked_problem(lifting, Q, R, K), lifting.n, products.subspace
        if law is None:
            raise JaxdelayError("M depends on the gain. Give K, as a matrix or a Controller.")
        states, u_unit = unit[:n, None] * back[:n], units.scale[n:]
        gain = lifting.gain(law) * unit / u_unit[:, None] @ back
        return (
            square_root(products.gram, products.equations),
            kept,
            states.T @ Q @ states,
            R * u_unit * u_unit[:, None],
            gain,
        )


_result = jax.jit(lambda summary: summary.result)


def safeguarded(runs: list[Trajectory], delays: Any, asked: Any, options: Options) -> Integrals:
    """For the model-free methods the survey's model only serves to check the result."""
    settings, basis_size, basis, delayed_input, open_loop = options
    with eagerly(runs, delays):
        cells, record = condition(runs, delays[-1], offset=settings.safeguards.offset)
        ends = delays / record.units.span if len(delays) > 1 else np.ones(1)
        allowed = allowed_structures(runs, record, delayed_input)
        found = survey(cells, record, ends, allowed, open_loop, instruments=settings.safeguards.instruments)
        if not (is_traced(found) or delayed_input):
            found = with_many_lags(cells, record, found, allowed)
        if settings.model_free:
            reading = model_free(cells, record, stated_hold(runs))
        else:
            reading = _reading(record, found.model)
    layout = _layout(record, found.model, on_host(reading), ends, options)
    given = np.array([item is not None for item in (basis_size or basis, delayed_input, asked, runs[0].hold)])

    def over(windows: Windows, width: Any) -> tuple[Features, Any]:
        return features(cells, record, windows, layout, reading, settings), width

    windows, width = _windows(record, asked, settings)
    short = Windows.instrumented(record, found.open_loop)
    instrumented = not settings.model_free and found.disturbed
    moments, width = either(instrumented, lambda: over(short, short.width), lambda: over(windows, width))
    summary = Summary(record, found, layout, moments, None, width, given, settings, reading.hold)
    filtered = (cells, windows) if settings.model_free else None
    return Integrals(_with_products(summary, filtered), filtered, runs, (delays, asked), options)


def _layout(record: Record, model: Model, reading: Reading, ends: Any, options: Options) -> Layout:
    """What the user left open follows from the reading, and for paired windows from the model too."""
    settings, size, basis, delayed_input, _ = options
    inputs = reading.past_inputs if delayed_input is None else np.bool_(delayed_input)
    states = on_host(model.mask)[1:, : record.n].any() if settings.fills else np.True_
    room = size or (
        model_free_size(record, ends, inputs) if settings.model_free else paired_size(record, model, ends)
    )
    layout = choose_layout(
        (record.n, record.m), ends, record.units.span, settings.method, room, basis, states, inputs
    )
    undecided = settings.model_free and size is None and basis is None
    return layout._replace(size=min(room, USUAL_SIZE)) if undecided else layout


def _with_products(summary: Summary, filtered: tuple[Cells, Windows] | None) -> Summary:
    if filtered is None:
        return summary
    _, _, layout, moments, _, width, _, settings, hold = summary
    return summary._replace(products=window_products(*filtered, width, layout, moments, hold, settings))


def _reading(record: Record, model: Model) -> Reading:
    """As the point-delay model has it."""
    model = on_host(model)
    xp, fit = checks.namespace(record, model), model.regression
    # Kinks and disturbances inflate the differences, but the noise can be no more than the model leaves over.
    noise = xp.minimum(record.noise, fit.predicted / xp.diag(fit.noise_gain))
    return Reading(model.hold, model.mask[1:, record.n :].any(), noise, xp.mean(fit.predicted / fit.signal))


def _windows(record: Record, width: Any, settings: Settings) -> tuple[Windows, Any]:
    """The filter that the features see, and the width of the method's windows, which a user may give."""
    least = _LEAST_SMOOTHING * record.cell
    quiet = Windows.quiet(record).width
    smoothing = quiet if settings.safeguards.filter else least
    # Algorithm 1 lays its windows over products of the filtered log. Paired windows are the filter itself.
    if settings.model_free:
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
