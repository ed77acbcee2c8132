"""Exact frequency responses."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from .. import checks
from ..linear.controller import Controller
from ..linear.plant import DelaySystem
from ..linear.wiring import own_part, state_feedback
from ..results import JaxdelayError, is_traced
from .characteristic import Scalar, blocks, laplace, product, solve

_MOST_ENTRIES = 100_000_000


def frequency_response(
    plant: DelaySystem, omega: Any, controller: Any = None, *, loop: bool = False
) -> Complex[Array, "*omega rows m"]:
    """The response of the outputs to the inputs at the angular frequencies `omega`, of shape (*omega, p, m).

    With a controller the loop is closed, and the input adds to its output as in `simulate`. With `loop`, the
    result is instead the (m, m) loop gain L, broken at the plant's input, for Bode and Nyquist plots.
    """
    (plant, law), omega = state_feedback(plant, controller), checks.real_array("omega", omega)
    shape = plant.m if loop else plant.p, plant.m
    if (entries := omega.size * shape[0] * shape[1]) > _MOST_ENTRIES:
        raise JaxdelayError(
            f"The response would have {entries:,} entries (frequencies × rows × inputs), and the limit is "
            f"{_MOST_ENTRIES:,}. Ask for fewer frequencies at a time."
        )
    # Blocks of a standard length bound the memory, and let most numbers of frequencies share a compilation.
    length = min(block_length(plant), 1 << max(omega.size - 1, 0).bit_length())
    rows = checks.namespace(omega).resize(omega, (max(-(-omega.size // length), 1), length))
    respond = functools.partial(_responses, plant, law, bool(loop))
    if is_traced(plant, law, omega):
        values = jax.lax.map(respond, rows)
    else:
        with jax.core.eval_context():
            values = np.array([respond(row) for row in rows])
    return jnp.asarray(values.reshape(rows.size, *shape)[: omega.size].reshape(*omega.shape, *shape))


def block_length(plant: DelaySystem) -> int:
    """How many frequencies to work on at once."""
    return min(max(2**17 // (plant.n + plant.m) ** 2, 1), 512)


@functools.partial(jax.jit, static_argnames="loop")
def _responses(plant: DelaySystem, law: Controller, loop: bool, omega: Float[Array, " length"]) -> Array:
    def response(s: Scalar) -> Array:
        open_loop, B, K, passed = _parts(plant, law, s)
        if loop:
            own = _into_plant(plant, B)
            return product(K, solve(open_loop + product(B - own, K), own))
        states = solve(open_loop + product(B, K), product(B, passed))[: plant.n]
        return states if plant.C is None else product(plant.C, states)

    return jax.vmap(response)(1j * omega)


def complementary(plant: DelaySystem, law: Controller, omega: Float[Array, ""]) -> Complex[Array, "m m"]:
    """T = L (I + L)⁻¹. Unlike L it has no poles on the axis if the loop is stable."""
    open_loop, B, K, _ = _parts(plant, law, 1j * omega)
    return product(K, solve(open_loop + product(B, K), _into_plant(plant, B)))


def _into_plant(plant: DelaySystem, B: Array) -> Array:
    """The part of B behind the point where the loop is broken. An observer reads u before that point."""
    return B * (np.arange(len(B)) < own_part(plant)[0])[:, None]


def _parts(plant: DelaySystem, law: Controller, s: Scalar) -> tuple[Array, Array, Array, Array]:
    """(s I - A, B, K, V) with u = -K x + V v: the controller's feedback on its own output is solved for."""
    A, B, K = blocks(plant, law, s)
    V = jnp.eye(plant.m)
    if law.Ku.basis.size:
        V = solve(V + laplace(law.Ku, s), V)
    return s * np.eye(len(A)) - A, B, product(V, K), V
