"""The window integrals of Algorithm 1: those of z⊗z, of u⊗z and of the derivative of z⊗z."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .algebra import principal_directions
from .features import Features
from .layout import Layout
from .log.cells import Cells
from .log.moments import Sums, gram_of, over_log
from .log.windows import Windows, over_windows
from .options import Settings
from .taps import evaluate, lifted_taps, quadrature_rule

# A window of Algorithm 1 spans at most this many steps between filtered samples, and one starts every
# `_HOP` steps.
_STEPS, _HOP = 32, 2


class Subspace(NamedTuple):
    """Coordinates ξ = T z on the directions that the log excites, with z ≈ back ξ."""

    T: Float[Array, "r d"]
    back: Float[Array, "d r"]
    kept: Bool[Array, " r"]


class Products(NamedTuple):
    """The Gram matrix of the windows' rows, in the coordinates of `subspace`, and how many they are."""

    subspace: Subspace
    gram: Float[Array, "2q+mr 2q+mr"]
    equations: Float[Array, ""]


@jax.jit
def excited_subspace(layout: Layout, features: Features, noise_floor: float) -> Subspace:
    """The principal directions of the lifted state whose amplitude is `noise_floor` times the noise's."""
    d, select = layout.lifting.dimension, layout.selection
    gram, noise = (select @ matrix @ select.T for matrix in (features.gram[:d, :d], features.noise))
    T, back, kept = principal_directions(gram, noise_floor**2 * noise)
    return Subspace(T @ select, select.T @ back, kept)


def window_products(
    cells: Cells,
    smoothing: Windows,
    width: Array,
    layout: Layout,
    features: Features,
    hold: Array,
    settings: Settings,
) -> Products:
    """Filter the log with `smoothing`, and integrate its products over overlapping windows of this width."""
    subspace = excited_subspace(layout, features, settings.safeguards.noise_floor)
    sums = over_log(_product_sums, cells, smoothing, width, layout, features.mean, subspace.T, hold, settings)
    return _products(sums.products, subspace)


@jax.jit
def _product_sums(
    cells: Cells,
    smoothing: Windows,
    width: Array,
    layout: Layout,
    mean: Array,
    T: Array,
    hold: Array,
    settings: Settings,
) -> Sums:
    (r, d), (feature, channel) = T.shape, layout.positions()
    i, j = np.triu_indices(r)
    s = 2 * np.arange(_STEPS + 1) * smoothing.stride * smoothing.cell / width - 1
    rule = quadrature_rule("simpson" if settings.rule == "simpson" else "trapezoid", _STEPS)[1]
    if settings.rule == "midpoint":
        # Every second filtered sample is the middle of a panel.
        rule = np.arange(_STEPS + 1) % 2 * 2 / _STEPS
    weights = (s <= 1) * rule * evaluate(settings.window or (lambda s: (1 - s * s) ** 4), s)

    def summand(integrals: Array, valid: Array) -> Array:
        signals = integrals[feature, channel] - mean[:, None]
        xi, u, rate = T @ signals[:d], signals[d:-d], T @ signals[-d:]
        change, cross = xi[i] * rate[j] + rate[i] * xi[j], (u[:, None] * xi).reshape(-1, len(valid))
        steps = np.arange(len(valid))[:, None] - np.arange(0, len(valid) - _STEPS, _HOP)
        band = jnp.where((steps >= 0) & (steps <= _STEPS), weights[steps.clip(0, _STEPS)], 0)
        whole = ~((band != 0) & ~valid[:, None]).any(0)
        return gram_of(jnp.vstack([whole, jnp.vstack([change, xi[i] * xi[j], cross]) @ (band * whole)]))

    taps = lifted_taps(smoothing, layout.lifting.x_basis, settings.rule)
    return Sums(over_windows(cells, smoothing, taps, summand, hold=hold, overlap=_STEPS))


@jax.jit
def _products(sums: Array, subspace: Subspace) -> Products:
    return Products(subspace, sums[1:, 1:], sums[0, 0])
