"""Exact frequency responses."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from .. import checks
from ..linear.controller import Controller, as_controller
from ..linear.plant import DelaySystem
from .characteristic import blocks, bordered, laplace


def frequency_response(
    plant: DelaySystem, omega: Any, controller: Any = None, *, loop: bool = False
) -> Complex[Array, "*omega rows m"]:
    """The response of the states to the inputs at the angular frequencies `omega`, of shape (*omega, n, m).

    With a controller the loop is closed, and the input adds to its output as in `simulate`. With `loop`, the
    result is instead the (m, m) loop gain L, broken at the plant's input, for Bode and Nyquist plots.
    """
    law = as_controller(controller, plant)
    return _response(plant, law, checks.real_array("omega", omega), bool(loop))


@functools.partial(jax.jit, static_argnames="loop")
def _response(plant: DelaySystem, law: Controller, omega: Float[Array, "*omega"], loop: bool) -> Array:
    def closed(s: Array) -> Array:
        matrix = bordered(plant, law, s)
        return jnp.linalg.solve(matrix, np.eye(len(matrix), plant.m, plant.m - len(matrix)))[: plant.n]

    def opened(s: Array) -> Array:
        A, B, K = blocks(plant, law, s)
        around = K @ jnp.linalg.solve(s * np.eye(len(A)) - A, B)
        return jnp.linalg.solve(np.eye(plant.m) + laplace(law.Ku, s), around)

    values = jax.lax.map(opened if loop else closed, 1j * omega.reshape(-1), batch_size=512)
    return values.reshape(*omega.shape, *values.shape[1:])


def complementary(plant: DelaySystem, law: Controller, omega: Float[Array, ""]) -> Complex[Array, "m m"]:
    """T = L (I + L)⁻¹. Unlike L it has no poles on the axis if the loop is stable."""
    _, B, _ = blocks(plant, law, 1j * omega)
    return -jnp.linalg.solve(bordered(plant, law, 1j * omega), jnp.pad(B, ((0, plant.m), (0, 0))))[len(B) :]
