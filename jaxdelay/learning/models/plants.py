"""From a fitted model to a plant, with its operating point."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...linear.matrix_equations import solve
from ...linear.plant import DelaySystem
from ..log.record import Units
from .point_delays import Model


def as_plant(
    theta: Float[Array, "n lags channels"], lags: Array, delayed_input: bool, point: Any = None
) -> DelaySystem:
    """The plant with these coefficients at these lags, the first of which is zero."""
    n, delayed = len(theta), theta[:, 1:].swapaxes(0, 1)
    x_op, u_op = (None, None) if point is None else (point[:n], point[n:])
    Bd = delayed[..., n:] if delayed_input else None
    B = theta[:, 0, n:] if theta.shape[2] > n else None
    return DelaySystem(theta[:, 0, :n], B, tau=lags[1:], Ad=delayed[..., :n], Bd=Bd, x_op=x_op, u_op=u_op)


def unscaled(theta: Float[Array, "n lags channels"], units: Units) -> Float[Array, "n lags channels"]:
    """Coefficients in the log's own units."""
    return theta * units.scale[: len(theta), None, None] / (units.scale * units.span)


def operating_point(
    model: Model, units: Units, setpoint: Any
) -> tuple[Float[Array, " channels"], Bool[Array, ""]]:
    """[x_op, u_op] in the log's units, and whether the inputs can hold the states there.

    It is the setpoint if one is given, the origin if the log shows no offset, and otherwise the equilibrium
    nearest the log's mean.
    """
    fit, lags = model.regression, len(model.lags)
    n, static = len(fit.theta), fit.theta.sum(1)

    def drift(point: Array) -> Float[Array, " n"]:
        return model.mean[lags, :n] + jnp.tensordot(fit.theta, point - model.mean[:lags], 2)

    def nearest(point: Array, free: np.ndarray) -> Float[Array, " channels"]:
        rows = static * free
        return point - rows.T @ solve(rows @ rows.T + 1e-12 * jnp.diag(fit.signal), drift(point))

    if setpoint is not None:
        wanted = jnp.zeros_like(units.mean).at[:n].set((setpoint - units.mean[:n]) / units.scale[:n])
        point = nearest(wanted, np.arange(len(wanted)) >= n)
        held = (drift(point) ** 2 <= 0.01 * fit.signal * (1 + wanted @ wanted)).all()
        return (units.mean + units.scale * point).at[:n].set(setpoint), held
    origin = -units.mean / units.scale
    reach = ((origin - model.mean[:lags]) * model.mask).reshape(-1)
    chance = 16 * (model.variance + 1e-10 * fit.signal) * (1 + reach @ solve(fit.gram, reach))
    # A distant origin says nothing: the extrapolation to it is too uncertain for any offset to show.
    offset = (drift(origin) ** 2 > jnp.minimum(chance, fit.signal)).any()
    point = nearest(model.mean[0], np.ones(len(origin)))
    return jnp.where(offset, units.mean + units.scale * point, 0.0), jnp.array(True)
