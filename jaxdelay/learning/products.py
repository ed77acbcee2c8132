"""The window integrals of Algorithm 1: those of z⊗z, of u⊗z and of the derivative of z⊗z."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .algebra import masked, principal_directions, solve
from .features import Features, Layout, evaluate, quadrature_rule
from .log.record import Record
from .log.windows import Taps, Windows, over_windows
from .models.survey import Survey
from .options import Settings

MOST_DIRECTIONS = 64
# A window of Algorithm 1 spans at most this many steps between filtered samples, and one starts every
# `_HOP` steps.
_STEPS, _HOP = 32, 2


class Subspace(NamedTuple):
    """Coordinates ξ = T z on the directions that the log excites, with z ≈ back ξ."""

    T: Float[Array, "r d"]
    back: Float[Array, "d r"]
    kept: Bool[Array, " r"]


class Products(NamedTuple):
    """The least squares of Algorithm 1, with the columns of P projected out once for all iterations.

    Over a window, let y hold the integrals of ξ_i ξ_j (i <= j) and of u ⊗ ξ, and let ∫ d(ξ'Pξ) = D p.
    For D p = y w, the best p is `values` @ w, and the sum of squared residuals is w' `leftover` w.
    """

    subspace: Subspace
    values: Float[Array, "q q+mr"]
    leftover: Float[Array, "q+mr q+mr"]
    total: Float[Array, "q+mr q+mr"]  # y'y
    equations: Float[Array, ""]


def excited_subspace(layout: Layout, features: Features, noise_floor: float) -> Subspace:
    """The principal directions of the lifted state whose amplitude is `noise_floor` times the noise's."""
    d, select = layout.lifting.dimension, layout.selection
    gram, noise = (select @ matrix @ select.T for matrix in (features.gram[:d, :d], features.noise))
    T, back, kept = principal_directions(gram, noise_floor**2 * noise)
    return Subspace(T @ select, select.T @ back, kept)


def window_products(
    record: Record,
    windows: Windows,
    taps: Taps,
    layout: Layout,
    found: Survey,
    features: Features,
    settings: Settings,
) -> Products:
    """Integrate the filtered log's products over overlapping windows."""
    subspace = excited_subspace(layout, features, settings.safeguards.noise_floor)
    d, r, (feature, channel) = layout.lifting.dimension, len(subspace.kept), layout.positions()
    i, j = np.triu_indices(r)
    s = 2 * np.arange(_STEPS + 1) * windows.stride * record.cell / features.width - 1
    rule = quadrature_rule("simpson" if settings.rule == "simpson" else "trapezoid", _STEPS)[1]
    weights = (s <= 1) * rule * evaluate(settings.window or (lambda s: (1 - s * s) ** 4), s)

    def summand(integrals: Array, valid: Array) -> tuple[Array, Array]:
        signals = integrals[:, feature, channel] - features.mean
        xi, u, rate = signals[:, :d] @ subspace.T.T, signals[:, d:-d], signals[:, -d:] @ subspace.T.T
        change = xi[:, i] * rate[:, j] + rate[:, i] * xi[:, j]
        products = jnp.hstack(
            [change, xi[:, i] * xi[:, j], (u[:, :, None] * xi[:, None]).reshape(len(u), -1)]
        )
        steps = np.arange(len(valid)) - np.arange(0, len(valid) - _STEPS, _HOP)[:, None]
        band = jnp.where((steps >= 0) & (steps <= _STEPS), weights[steps.clip(0, _STEPS)], 0)
        whole = (band != 0) @ ~valid == 0
        rows = (whole[:, None] * band) @ products
        return rows.T @ rows, whole.sum()

    gram, count = over_windows(record, windows, taps, summand, hold=found.model.hold, overlap=_STEPS)
    q, used = len(i), subspace.kept[i] & subspace.kept[j]
    changes, cross, total = gram[:q, :q], gram[:q, q:], gram[q:, q:]
    values = solve(masked(changes, used, 1e-12 * jnp.diag(changes).max()), cross)
    return Products(subspace, values, total - cross.T @ values, total, count)
