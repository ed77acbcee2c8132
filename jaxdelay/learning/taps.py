"""The filters that give the windowed lifted state and its derivative."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array

from ..linear.basis import Legendre, gauss, legendre
from .log.windows import TAPS, Taps, Windows
from .options import Shape


def lifted_taps(windows: Windows, basis: Legendre, rule: str, shape: Shape | None = None) -> Taps:
    """Taps for a channel now and for its integral against each basis function, then for their derivatives.

    With a `shape`, the windows are averaged with that weight over the room that they leave.
    """
    nodes, weights = quadrature_rule(rule, max(96 // basis.pieces, 2 * basis.size + 8))
    lags = basis.ends[:, None] - nodes * basis.widths[:, None]
    on_piece = weights[:, None] * legendre(nodes, basis.size)
    mixing = scipy.linalg.block_diag(1, *[on_piece] * basis.pieces)
    mixing = mixing * jnp.append(1, jnp.repeat(basis.widths**0.5, basis.size))
    taps = jnp.hstack([part @ mixing for part in windows.taps(jnp.append(0.0, lags))])
    if shape is None:
        return taps
    shifts = (np.arange(TAPS) - np.arange(TAPS)[:, None]) * windows.cell / windows.room
    average = jnp.where((shifts >= 0) & (shifts <= 1), evaluate(shape, 1 - 2 * shifts), 0)
    return average @ taps / average[0].sum()


def evaluate(shape: Shape, s: Any) -> Array:
    """A user's window at each of the points `s`, clipped to its support."""
    return jnp.vectorize(lambda point: jnp.asarray(shape(point), float))(jnp.clip(s, -1, 1))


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
