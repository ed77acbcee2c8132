"""Exact frequency responses."""

import functools
from collections.abc import Callable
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
from .characteristic import Matrices, blocks, invert, laplace, product, shifted, solve

_MOST_ENTRIES = 100_000_000

Frequencies = Float[Any, "*omega"]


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
def _responses(plant: DelaySystem, law: Controller, loop: bool, omega: Float[Array, " length"]) -> Matrices:
    return (loop_gain if loop else transfer)(plant, law, omega)


def transfer(plant: DelaySystem, law: Controller, omega: Frequencies) -> Matrices:
    """From what adds to the controller's output to the plant's outputs."""
    open_loop, B, K, passed = _parts(plant, law, omega)
    states = solve(open_loop + product(B, K), product(B, passed))[..., : plant.n, :]
    return states if plant.C is None else product(plant.C, states)


def loop_gain(plant: DelaySystem, law: Controller, omega: Frequencies) -> Matrices:
    """L, broken at the plant's input."""
    open_loop, B, K, _ = _parts(plant, law, omega)
    own = _into_plant(plant, B)
    return product(K, solve(open_loop + product(B - own, K), own))


def complementary(plant: DelaySystem, law: Controller, omega: Frequencies) -> Matrices:
    """T = L (I + L)⁻¹. Unlike L it has no poles on the axis if the loop is stable."""
    open_loop, B, K, _ = _parts(plant, law, omega)
    return product(K, solve(open_loop + product(B, K), _into_plant(plant, B)))


def controller_response(law: Controller, omega: Frequencies) -> Matrices:
    """C with u = -C y, from what the law measures, with any loads at rest."""
    s, (m, p) = 1j * omega, (len(law.u_op), len(law.x_op))
    integrators = law.Ki @ np.eye(p)[list(law.integral)] / s[..., None, None]
    on_y, on_u = (law.K0 + laplace(law.K1, s))[..., :p] + integrators, np.eye(m) + laplace(law.Ku, s)
    if law.observer is not None:
        system = law.observer.system
        own = transfer(system, Controller(np.zeros((system.m, system.n))), omega)
        on_y, on_u = on_y + own[..., :p], on_u + own[..., -m:]
    return solve(on_u, on_y)


def _into_plant(plant: DelaySystem, B: Matrices) -> Matrices:
    """The part of B behind the point where the loop is broken. An observer reads u before that point."""
    return B * (np.arange(B.shape[-2]) < own_part(plant)[0])[:, None]


def _parts(plant: DelaySystem, law: Controller, omega: Frequencies) -> tuple[Matrices, ...]:
    """(s I - A, B, K, V) with u = -K x + V v: the controller's feedback on its own output is solved for."""
    s, V = 1j * omega, np.eye(plant.m)
    A, B, K = blocks(plant, law, s)
    if law.Ku.basis.size:
        V = invert(V + laplace(law.Ku, s))
    return shifted(s, A), B, product(V, K), V


def in_blocks(respond: Callable[[Frequencies], Any], omega: Float[Any, " points"], plant: DelaySystem) -> Any:
    """`respond(omega)`, a block at a time to bound the memory."""
    if is_traced(omega):
        length = min(block_length(plant), len(omega))
        values = jax.lax.map(respond, jnp.pad(omega, (0, -len(omega) % length), "edge").reshape(-1, length))
        return values.reshape(-1, *values.shape[2:])[: len(omega)]
    length = 4 * block_length(plant)
    return np.concatenate([respond(omega[k : k + length]) for k in range(0, len(omega), length)])


def frequency_grid(poles: Complex[Any, " poles"], span: Float[Any, ""]) -> Float[Any, " points"]:
    """Increasing frequencies that follow a response with these poles and delays up to `span`.

    A response varies on the scale of the distance to the nearest pole, and with the phases of the delays.
    """
    xp, sizes = checks.namespace(poles, span), abs(poles)
    if xp is np:
        # The wide grid is fine enough for the others, but a compiled program cannot leave them out.
        poles = poles[abs(poles.real) < 0.3 * poles.imag]
    # Each pole has its own angles, so that its points fall between those of its conjugate and its twins.
    angles = np.pi * (np.arange(24) + 0.1 + 0.8 * (0.618 * np.arange(len(poles))[:, None] % 1)) / 24
    near = abs(poles.imag[:, None] + poles.real[:, None] / np.tan(angles)).reshape(-1)
    wide = xp.geomspace(1e-4 * xp.maximum(sizes.min(), 1e-12 * sizes.max()), 1e2 * sizes.max(), 384)
    turning = 0.4 * np.arange(1, 257) / xp.where(span > 0, span, 1 / sizes.max())
    return xp.sort(xp.concatenate([near, wide, turning]))
