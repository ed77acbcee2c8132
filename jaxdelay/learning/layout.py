"""What the lifted state holds for a log: the basis, its size, and whether past inputs enter."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, Float

from .. import checks
from ..linear.basis import Legendre
from ..linear.lifting import SAME_LAG, Lifting
from ..results import JaxdelayError, is_traced
from .log.record import Record
from .models.point_delays import Model
from .options import Settings

_SIZES, MOST_SIZE = (8, 12, 16, 24, 32), 48
LEAST_SIZE = {"paired": _SIZES[0], "paper": 1}
# Entries of the lifted state. Algorithm 1's matrices grow as their fourth power.
_MOST_DIMENSION = {"paired": 1500, "paper": 64}
# Every channel is integrated against every function, whether or not its past enters the lifted state.
_MOST_FEATURES = 4000
# A user's basis is expanded in this many Legendre functions, so that every controller has one form.
_EXPANSION = 32


class Layout(NamedTuple):
    """A lifting, and the part of it that is in use.

    The size and the flags may be traced, since Legendre bases nest. `mixing` spans a user's basis instead.
    """

    lifting: Lifting
    size: Any
    past_states: Any
    past_inputs: Any
    mixing: Float[Array, "functions dimension"] | None

    def sizes(self, size: Any = None) -> tuple[Any, Any]:
        """The functions per piece that are in use for x and for u, or would be at another size."""
        size = self.size if size is None else size
        return size * self.past_states, size * self.past_inputs

    @property
    def active(self) -> Bool[Array, " d"]:
        """Which entries of z are in use."""
        lifting = self.lifting
        blocks = zip((lifting.x_basis, lifting.u_basis), self.sizes(), (lifting.n, lifting.m), strict=True)
        used = [np.repeat(np.tile(np.arange(b.size), b.pieces), width) < size for b, size, width in blocks]
        return jnp.concatenate([np.ones(lifting.n, bool), *used])

    @property
    def selection(self) -> Float[Array, "directions d"]:
        """Orthonormal or zero rows that give the lifted state in use from z."""
        lifting = self.lifting
        if self.mixing is None:
            return jnp.diag(self.active.astype(float))
        widths = [lifting.n] + [lifting.m] * bool(lifting.u_basis.size)
        return (
            block_diag(np.eye(lifting.n), *(jnp.kron(self.mixing, np.eye(k)) for k in widths)) * self.active
        )

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """The feature and the channel of each entry of [Z, U, Ż], for the taps of `lifted_taps`."""
        lifting = self.lifting
        n, m, functions = lifting.n, lifting.m, 1 + lifting.x_basis.dimension
        x = np.indices((functions, n)).reshape(2, -1)
        u = np.indices((1 + lifting.u_basis.dimension, m)).reshape(2, -1) + np.array([[0], [n]])
        z = np.hstack([x, u[:, m:]])
        feature, channel = np.hstack([z, u[:, :m], z + np.array([[functions], [0]])])
        return feature, channel


def choose_layout(
    record: Record,
    model: Model,
    ends: Any,
    settings: Settings,
    basis_size: int | None,
    basis: Any,
    delayed_input: bool | None,
) -> Layout:
    """The layout for pieces of history with these ends, in spans. The model settles what is left at None."""
    mask, n = checks.namespace(model).asarray(model.mask), record.n
    states = mask[1:, :n].any() | (not settings.fills)
    inputs = mask[1:, n:].any() if delayed_input is None else np.bool_(delayed_input)
    room_for_inputs = bool(is_traced(inputs) or inputs)
    if basis is None:
        size = basis_size or _size(record, model, ends, settings.method, room_for_inputs)
        mixing, functions = None, size * len(ends)
    else:
        size, mixing = _EXPANSION, _mixing(basis, Legendre(ends, _EXPANSION), record.units.span)
        functions = len(mixing)
    require_room(n, record.m, functions, room_for_inputs, settings.method)
    lifting = Lifting(Legendre(ends, size), Legendre(ends, size * room_for_inputs), n, record.m)
    return Layout(lifting, size, states, inputs, mixing)


def require_room(n: int, m: int, functions: int, past_inputs: bool, method: str) -> None:
    """Refuse a lifted state with this many basis functions in all, if it is too large."""
    dimension, most = n + functions * (n + m * past_inputs), _MOST_DIMENSION[method]
    if dimension > most or (n + m) * functions > _MOST_FEATURES:
        raise JaxdelayError(
            f"With {n} states, {m} inputs and {functions} basis functions, the lifted state has "
            f'{dimension:,} entries. The limit for method="{method}" is {most:,}, and that for channels '
            f"times functions is {_MOST_FEATURES:,}. Lower basis_size or the number of delays."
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


def _size(record: Record, model: Model, ends: Any, method: str, inputs: bool) -> int:
    if method == "paper":
        # The unknowns grow as the square of the lifted state. `learn` also tries each smaller size.
        channels = record.n + record.m * inputs
        return int(np.clip((32 - record.n) // (channels * len(ends)), 1, 8))
    if is_traced(model):
        return _SIZES[0]
    # The kernels oscillate as the plant does, and jump where a delay lies inside a piece.
    theta, fits, mask = map(np.asarray, (model.regression.theta, model.fits, model.mask))
    natural = np.abs(np.linalg.eigvals(np.nan_to_num(theta[:, 0, : record.n])).imag).max()
    turns = max(record.rates.max(), natural * fits) * np.diff(ends, prepend=0).max() / 2
    needed = 4 + turns + 6 * mask[-1].any()
    return next((size for size in _SIZES if size >= needed), MOST_SIZE)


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
