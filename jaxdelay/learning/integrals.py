"""The first half of `learn`: the integrals of the log that no iteration changes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import checks
from ..linear.basis import Legendre
from ..linear.lifting import SAME_LAG, Lifting
from ..results import JaxdelayError, Result, is_traced
from . import excitation
from .features import Features, Layout, Shape, lifted_moments, lifted_taps
from .options import Safeguards
from .products import MOST_DIRECTIONS, Products, window_products
from .record import Record, Units, condition
from .resampling import as_runs
from .status import LearnStatus
from .survey import Survey, allowed_structures, only_if, survey
from .windows import Windows

METHODS, RULES = ("paired", "paper"), ("gauss", "midpoint", "trapezoid", "simpson")
_SIZES, _MOST_SIZE, _MOST_DIMENSION = (8, 12, 16, 24, 32, 48), 48, 1500
# A user's basis is expanded in this many Legendre functions, so that every controller has one form.
_EXPANSION = 32


class Settings(NamedTuple):
    """The static choices behind a set of integrals."""

    method: str
    rule: str
    window: Shape | None
    safeguards: Safeguards
    given: frozenset[str]  # the options that the user set
    used_lags: tuple[int, ...]
    names: tuple[tuple[str, ...] | None, tuple[str, ...] | None]


class Integrals(eqx.Module):
    """Everything that `policy_iteration` needs of a log. Its size does not depend on the log's length.

    Time is in units of the longest delay, and each channel in units of its standard deviation.
    """

    layout: Layout
    features: Features
    products: Products | None
    found: Survey
    units: Units
    noise: Float[Array, " n"]
    rate: Float[Array, ""]
    refusal: Int[Array, ""]
    settings: Settings = eqx.field(static=True)

    @property
    def result(self) -> Result:
        """Whether the log can be learned from. `policy_iteration` passes a refusal on."""
        return Result(self.refusal, LearnStatus)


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
    for name, value, choices in ("method", method, METHODS), ("rule", rule, RULES):
        if value not in choices:
            raise JaxdelayError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")
    runs, ends = as_runs(data), distinct_delays(tau)
    if not runs[0].us.shape[1]:
        raise JaxdelayError("The log has no inputs, so there is nothing to control. Pass us to Trajectory.")
    record = condition(runs, ends[-1], offset=safeguards.offset)
    ends = (ends / record.units.span) if len(ends) > 1 else np.ones(1)
    allowed = allowed_structures(runs, record, delayed_input)
    stored = record if is_traced(record) else jax.device_put(record)
    found = survey(stored, ends, allowed, open_loop, instruments=safeguards.instruments)
    mask, n = checks.namespace(found).asarray(found.model.mask), record.n
    inputs = mask[1:, n:].any() if delayed_input is None else np.bool_(delayed_input)
    states = mask[1:, :n].any() | (method == "paper" or basis is not None or not safeguards.fill)
    size = _size(record, found, ends, method, basis_size, basis, inputs)
    lifting = Lifting(
        Legendre(ends, size), Legendre(ends, size * bool(is_traced(inputs) or inputs)), n, record.m
    )
    layout = Layout(lifting, size * states, size * inputs, _mixing(basis, lifting.x_basis, record.units.span))
    _check_dimension(layout, method)
    options = {"basis_size": basis_size, "basis": basis, "width": width, "delayed_input": delayed_input}
    given = {name for name, value in {**options, "hold": runs[0].hold}.items() if value is not None}
    used = range(1, len(mask)) if is_traced(mask) else np.flatnonzero(mask[1:].any(1)) + 1
    names = runs[0].state_names, runs[0].input_names
    settings = Settings(
        method, rule, window, safeguards, frozenset(given), (0, *(list(map(int, used)) or [1])), names
    )
    return build(stored, found, layout, _width(width, record), settings)


def build(record: Record, found: Survey, layout: Layout, width: Any, settings: Settings) -> Integrals:
    """The integrals of a surveyed record."""
    built = _quiet_integrals(record, found, layout, width, settings)
    if settings.method == "paper":
        return built
    features = only_if(
        found.disturbed,
        lambda: _instrumented(record, found, layout, settings.rule),
        None if not is_traced(found) else built.features,
    )
    return built if features is None else eqx.tree_at(lambda tree: tree.features, built, features)


@functools.partial(jax.jit, static_argnames="settings")
def _quiet_integrals(
    record: Record, found: Survey, layout: Layout, width: Any, settings: Settings
) -> Integrals:
    paper, safeguards = settings.method == "paper", settings.safeguards
    smooth = found.width if safeguards.filter else 12 * record.cell
    outer = (1.2 * found.width if paper else smooth) if width is None else width
    if paper or settings.window is None:
        windows = Windows(smooth if paper else outer, jnp.zeros(()))
    else:
        windows = Windows(12 * record.cell, jnp.maximum(outer - 12 * record.cell, 2 * record.cell))
    taps = lifted_taps(record, windows, layout, settings.rule, None if paper else settings.window)
    features = lifted_moments(record, windows, taps, layout, found.model)
    products = None
    if paper:
        products = window_products(record, windows, taps, layout, found, features, outer, settings)
    failures = excitation.unusable(record, found)
    if safeguards.verify:
        failures += [
            (excitation.one_sinusoid(record, found), LearnStatus.ONE_SINUSOID),
            *excitation.unconvincing(found),
        ]
    noise = jnp.sqrt(record.noise * record.cell + 1e-300)
    return Integrals(
        layout,
        features._replace(width=outer),
        products,
        found,
        record.units,
        noise,
        record.rates.max(),
        Result.first(*failures).code,
        settings,
    )


@functools.partial(jax.jit, static_argnames="rule")
def _instrumented(record: Record, found: Survey, layout: Layout, rule: str) -> Features:
    windows = Windows.instrumented(record, found.open_loop)
    return lifted_moments(record, windows, lifted_taps(record, windows, layout, rule), layout, found.model)


def distinct_delays(tau: Any) -> Float[Array, " delays"]:
    """The positive delays in increasing order, or a single zero. Traced ones must be distinct already."""
    ends = checks.delays(tau)
    if is_traced(ends):
        return jnp.sort(ends)
    ends = np.sort(ends)
    ends = ends[np.diff(ends, prepend=0) > SAME_LAG * ends[-1]] if ends[-1] else ends[-1:]
    checks.count("The number of delays", len(ends), 16)
    return ends


def _size(record: Record, found: Survey, ends: Any, method: str, given: Any, basis: Any, inputs: Any) -> int:
    if basis is not None:
        return _EXPANSION
    if given is not None:
        return checks.count("basis_size", given, _MOST_SIZE)
    if method == "paper":
        # The unknowns grow as the square of the lifted state. `learn` also tries each smaller size.
        channels = record.n + record.m * bool(is_traced(inputs) or inputs)
        return int(np.clip((32 - record.n) // (channels * len(ends)), 1, 8))
    if is_traced(record, found):
        return _SIZES[0]
    # The kernels oscillate as the plant does, and jump where a delay lies inside a piece.
    model = jax.device_get(found.model)
    natural = np.abs(np.linalg.eigvals(np.nan_to_num(model.regression.theta[:, 0, : record.n])).imag).max()
    turns = max(record.rates.max(), natural * model.fits) * np.diff(ends, prepend=0).max() / 2
    needed = 4 + turns + 6 * model.mask[-1].any()
    return next((size for size in _SIZES if size >= needed), _MOST_SIZE)


def _mixing(basis: Any, expansion: Legendre, span: Any) -> Any:
    """Orthonormal rows that span the user's basis, in terms of `expansion`."""
    if basis is None:
        return None
    theta, weights = expansion.quadrature(4 * _EXPANSION)
    values = checks.real_array("basis", [basis(angle) for angle in theta * span]).reshape(len(theta), -1)
    xp = checks.namespace(values, theta)
    coefficients = (weights[:, None] * expansion(theta)).T @ values
    _, sizes, rows = xp.linalg.svd((coefficients / (xp.linalg.norm(coefficients, axis=0) + 1e-300)).T, False)
    if len(sizes) < values.shape[1] or (xp is np and sizes[-1] < 1e-12):
        raise JaxdelayError(f"basis must give at most {expansion.dimension} linearly independent functions.")
    return rows


def _width(width: Any, record: Record) -> Any:
    if width is None:
        return None
    scaled = checks.shaped("width", width, ()) / record.units.span
    low, high = Windows.limits(record)
    if not is_traced(scaled, low) and not low <= scaled <= high:
        low, high = (f"{limit * record.units.span:.3g}" for limit in (low, high))
        raise JaxdelayError(f"For this log and tau, width must be between {low} and {high}, but is {width}.")
    return scaled


def _check_dimension(layout: Layout, method: str) -> None:
    dimension, most = layout.directions, MOST_DIRECTIONS if method == "paper" else _MOST_DIMENSION
    if dimension > most:
        raise JaxdelayError(
            f'The lifted state has {dimension} entries, and the limit for method="{method}" is {most}. Lower '
            "basis_size or the number of delays."
        )
