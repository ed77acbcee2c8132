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
from .log.record import Units

MOST_SIZE, MOST_DELAYS = 48, 16
# Entries of the lifted state. Algorithm 1's matrices grow as their fourth power.
_MOST_DIMENSION = {"paired": 1500, "paper": 64, "value": 64}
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
        return self.directions * self.active

    @property
    def directions(self) -> Float[Any, "directions d"]:
        """The same with every function in use."""
        lifting = self.lifting
        if self.mixing is None:
            return np.eye(lifting.dimension)
        widths = [lifting.n] + [lifting.m] * bool(lifting.u_basis.size)
        return block_diag(np.eye(lifting.n), *(jnp.kron(self.mixing, np.eye(k)) for k in widths))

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
    shape: tuple[int, int], ends: Any, span: Any, method: str, size: int, basis: Any, states: Any, inputs: Any
) -> Layout:
    """For n states and m inputs, on pieces of history with these ends, in units of `span`.

    `states` and `inputs` say whose past is in use. A user's `basis` takes the place of `size`.
    """
    room_for_inputs, mixing = bool(is_traced(inputs) or inputs), None
    if basis is not None:
        size, mixing = _EXPANSION, _mixing(basis, Legendre(ends, _EXPANSION), span)
    require_room(*shape, size * len(ends) if mixing is None else len(mixing), room_for_inputs, method)
    return Layout(
        Lifting(Legendre(ends, size), Legendre(ends, size * room_for_inputs), *shape),
        size,
        states,
        inputs,
        mixing,
    )


def require_room(n: int, m: int, functions: int, past_inputs: bool, method: str) -> None:
    """Refuse a lifted state with this many basis functions in all, if it is too large."""
    dimension, most = n + functions * (n + m * past_inputs), _MOST_DIMENSION[method]
    if dimension > most or (n + m) * functions > _MOST_FEATURES:
        raise JaxdelayError(
            f"With {n} states, {m} inputs and {functions} basis functions, the lifted state has "
            f'{dimension:,} entries. The limit for method="{method}" is {most:,}, and that for channels '
            f"times functions is {_MOST_FEATURES:,}. Lower basis_size or the number of delays."
        )


def in_log_units(
    scaled: Lifting, integral: tuple[int, ...], units: Units
) -> tuple[Lifting, Float[Array, " d"]]:
    """The lifting in the log's unit of time, and the size of a scaled unit of each of its entries."""
    x_basis, u_basis = (Legendre(b.ends * units.span, b.size) for b in (scaled.x_basis, scaled.u_basis))
    x, u = units.scale[: scaled.n], units.scale[scaled.n :]
    histories = jnp.append(jnp.tile(x, x_basis.dimension), jnp.tile(u, u_basis.dimension)) * units.span**0.5
    unit = jnp.concatenate([x, histories, x[np.array(integral, int)] * units.span])
    return Lifting(x_basis, u_basis, scaled.n, scaled.m, integral), unit


def distinct_delays(tau: Any) -> Any:
    """The positive delays in increasing order, or a single zero. Traced ones must be distinct already."""
    ends = checks.delays(tau)
    if is_traced(ends):
        return jnp.sort(ends)
    ends = np.sort(ends)
    ends = ends[np.diff(ends, prepend=0) > SAME_LAG * ends[-1]] if ends[-1] else ends[-1:]
    checks.count("The number of delays", len(ends), MOST_DELAYS)
    return ends


def _mixing(basis: Any, expansion: Legendre, span: Any) -> Any:
    """Orthonormal rows that span the user's basis, in terms of `expansion`."""
    theta, weights = expansion.quadrature(4 * _EXPANSION)
    values = checks.real_array("basis", [basis(angle) for angle in theta * span]).reshape(len(theta), -1)
    xp = checks.namespace(values, theta)
    coefficients = (weights[:, None] * expansion(theta)).T @ values
    _, sizes, rows = xp.linalg.svd((coefficients / (xp.linalg.norm(coefficients, axis=0) + 1e-300)).T, False)
    if len(sizes) < values.shape[1] or (xp is np and sizes[-1] < 1e-12):
        raise JaxdelayError(f"basis must give at most {expansion.dimension} linearly independent functions.")
    return rows
