"""The choices made for a log before it is integrated: its survey, the basis and the input's history."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..linear.basis import Legendre
from ..linear.lifting import SAME_LAG, Lifting
from ..results import JaxdelayError, is_traced
from .features import Layout
from .log.record import Record, condition
from .log.resampling import as_runs
from .log.windows import Windows
from .models.survey import Survey, allowed_structures, survey
from .options import Safeguards, Settings
from .products import MOST_DIRECTIONS

_SIZES, _MOST_SIZE, _MOST_DIMENSION = (8, 12, 16, 24, 32), 48, 1500
# A user's basis is expanded in this many Legendre functions, so that every controller has one form.
_EXPANSION = 32


class Plan(NamedTuple):
    record: Record
    found: Survey
    layout: Layout
    width: Float[Array, ""] | None
    given: Bool[Array | np.ndarray, " chosen"]
    settings: Settings


def make_plan(
    data: Any,
    tau: Any,
    *,
    method: str = "paired",
    basis_size: int | None = None,
    basis: Any = None,
    window: Any = None,
    width: Any = None,
    rule: str = "gauss",
    delayed_input: bool | None = None,
    open_loop: bool | None = None,
    safeguards: Safeguards = Safeguards(),
) -> Plan:
    """Check the arguments of `integrals`, survey the log, and choose what the user left open."""
    checks.require_doubles("learn")
    settings = Settings(
        method, rule, window, safeguards, method == "paired" and safeguards.fill and basis is None
    )
    runs, ends = as_runs(data), distinct_delays(tau)
    if not runs[0].us.shape[1]:
        raise JaxdelayError("The log has no inputs, so there is nothing to control. Pass us to Trajectory.")
    if basis_size is not None:
        checks.count("basis_size", basis_size, _MOST_SIZE)
    record = condition(runs, ends[-1], offset=safeguards.offset)
    ends = ends / record.units.span if len(ends) > 1 else np.ones(1)
    found = survey(
        record,
        ends,
        allowed_structures(runs, record, delayed_input),
        open_loop,
        instruments=safeguards.instruments,
    )

    mask, n = checks.namespace(found).asarray(found.model.mask), record.n
    states = mask[1:, :n].any() | (not settings.fills)
    inputs = mask[1:, n:].any() if delayed_input is None else np.bool_(delayed_input)
    room_for_inputs = bool(is_traced(inputs) or inputs)
    size = (
        _EXPANSION if basis is not None else basis_size or _size(record, found, ends, method, room_for_inputs)
    )
    lifting = Lifting(Legendre(ends, size), Legendre(ends, size * room_for_inputs), n, record.m)
    layout = Layout(lifting, size * states, size * inputs, _mixing(basis, lifting.x_basis, record.units.span))
    _check_dimension(layout, method)

    used = range(1, len(mask)) if is_traced(mask) else (np.flatnonzero(mask[1:].any(1)) + 1).tolist() or [1]
    given = np.array(
        [option is not None for option in (basis_size or basis, delayed_input, width, runs[0].hold)]
    )
    return Plan(
        record,
        found,
        layout,
        _width(width, record),
        given,
        dataclasses.replace(settings, used_lags=(0, *used)),
    )


def distinct_delays(tau: Any) -> Any:
    """The positive delays in increasing order, or a single zero. Traced ones must be distinct already."""
    ends = checks.delays(tau)
    if is_traced(ends):
        return jnp.sort(ends)
    ends = np.sort(ends)
    ends = ends[np.diff(ends, prepend=0) > SAME_LAG * ends[-1]] if ends[-1] else ends[-1:]
    checks.count("The number of delays", len(ends), 16)
    return ends


def _size(record: Record, found: Survey, ends: Any, method: str, inputs: bool) -> int:
    if method == "paper":
        # The unknowns grow as the square of the lifted state. `learn` also tries each smaller size.
        channels = record.n + record.m * inputs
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
