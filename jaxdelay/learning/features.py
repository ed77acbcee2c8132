"""The windowed lifted state Z, its derivative Ż and the input U, and their moments."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, Float

from ..linear.basis import gauss
from ..linear.lifting import Lifting
from .log.record import Record
from .log.windows import TAPS, Taps, Windows, moments
from .models.point_delays import Model
from .options import Shape


class Layout(NamedTuple):
    """A lifting, and the part of it that is in use.

    The sizes may be traced, since Legendre bases nest. `mixing` spans a user's basis instead.
    """

    lifting: Lifting
    x_size: Any
    u_size: Any
    mixing: Float[Array, "functions dimension"] | None

    @property
    def directions(self) -> int:
        """The most entries that the lifted state in use can have."""
        lifting = self.lifting
        if self.mixing is None:
            return lifting.dimension
        return lifting.n + len(self.mixing) * (lifting.n + lifting.m * bool(lifting.u_basis.size))

    @property
    def active(self) -> Bool[Array, " d"]:
        """Which entries of z are in use."""
        lifting = self.lifting
        blocks = (lifting.x_basis, self.x_size, lifting.n), (lifting.u_basis, self.u_size, lifting.m)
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

    def resized(self, size: Any) -> "Layout":
        """With only the first `size` Legendre functions of each piece in use."""
        return self._replace(x_size=size * (self.x_size > 0), u_size=size * (self.u_size > 0))

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """The feature and the channel of each entry of [Z, U, Ż], for the taps of `lifted_taps`."""
        lifting = self.lifting
        n, m, functions = lifting.n, lifting.m, 1 + lifting.x_basis.dimension
        x = np.indices((functions, n)).reshape(2, -1)
        u = np.indices((1 + lifting.u_basis.dimension, m)).reshape(2, -1) + np.array([[0], [n]])
        z = np.hstack([x, u[:, m:]])
        feature, channel = np.hstack([z, u[:, :m], z + np.array([[functions], [0]])])
        return feature, channel


class Features(NamedTuple):
    """The moments of [Z, U, Ż] over the windows."""

    mean: Float[Array, " 2d+m"]
    gram: Float[Array, "2d+m 2d+m"]
    noise: Float[Array, "d d"]  # the covariance of Z's sensor noise, with a floor for rounding errors
    width: Float[Array, ""]


def lifted_taps(
    record: Record, windows: Windows, layout: Layout, rule: str, shape: Shape | None = None
) -> Taps:
    """Taps for a channel now and for its integral against each basis function, then for their derivatives.

    With a `shape`, the windows are averaged with that weight over the room that they leave.
    """
    basis = layout.lifting.x_basis
    nodes, weights = quadrature_rule(rule, max(96 // basis.pieces, 2 * basis.size + 8))
    # Just inside each piece, so that a node on its end belongs to it.
    theta = ((1e-12 + nodes * (1 - 2e-12)) * basis.widths[:, None] - basis.ends[:, None]).reshape(-1)
    mixing = block_diag(np.ones((1, 1)), (weights * basis.widths[:, None]).reshape(-1, 1) * basis(theta))
    taps = jnp.hstack([part @ mixing for part in windows.taps(record, jnp.append(0.0, -theta))])
    if shape is None:
        return taps
    shifts = (np.arange(TAPS) - np.arange(TAPS)[:, None]) * record.cell / windows.room
    average = jnp.where((shifts >= 0) & (shifts <= 1), evaluate(shape, 1 - 2 * shifts), 0)
    return average @ taps / average[0].sum()


def evaluate(shape: Shape, s: Any) -> Array:
    """A user's window at each of the points `s`, clipped to its support."""
    return jnp.vectorize(lambda point: jnp.asarray(shape(point), float))(jnp.clip(s, -1, 1))


def lifted_moments(record: Record, windows: Windows, taps: Taps, layout: Layout, model: Model) -> Features:
    """The moments of the features that `lifted_taps` give."""
    n, d = record.n, layout.lifting.dimension
    sums = moments(record, windows, taps, hold=model.hold)
    feature, channel = layout.positions()
    flat = feature * (n + record.m) + channel
    gram = sums.gram[flat][:, flat]
    fit, (feature, channel) = model.regression, (feature[:d], channel[:d])
    # Kinks and disturbances inflate the differences, but the noise can be no more than the model leaves over.
    sensor = jnp.pad(jnp.minimum(record.noise, fit.predicted / jnp.diag(fit.noise_gain)), (0, record.m))
    noise = sums.noise[feature][:, feature] * (channel[:, None] == channel) * sensor[channel]
    # The inputs are exact, but their faint directions would soak up the equations' errors all the same.
    floor = 1e-13 + (channel >= n) * jnp.mean(fit.predicted / fit.signal) / 100
    return Features(sums.mean.reshape(-1)[flat], gram, noise + jnp.diag(floor), windows.width)


@functools.cache
def quadrature_rule(name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """About `count` nodes on 0 <= s <= 1, and their weights."""
    if name == "gauss":
        return gauss(count)
    if name == "midpoint":
        return (np.arange(count) + 0.5) / count, np.full(count, 1 / count)
    inner = {"trapezoid": [2.0, 2.0], "simpson": [4.0, 2.0]}[name]
    weights = np.r_[1, np.tile(inner, count // 2)[:-1], 1]
    return np.linspace(0, 1, len(weights)), weights / weights.sum()
