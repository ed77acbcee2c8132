"""The first delay at which a root reaches the imaginary axis.

At a crossing s = iω with longest delay h, the delays enter only through the phase φ = ωh. For each φ the loop
is a finite matrix, whose eigenvalues move smoothly with φ however sharp the loop's resonances are. So φ is
scanned, and Newton's method on the exact equation starts from every eigenvalue that comes near the axis.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from ..linear.basis import Legendre
from ..linear.controller import Controller
from ..linear.lifting import Lifting
from ..linear.model import LiftedModel
from ..linear.plant import DelaySystem
from .characteristic import Slopes, characteristic, derivative

_SAMPLES = 48
_STARTS = 24


def first_crossing(
    plant: DelaySystem, law: Controller, shares: Float[Array, " delays"], lifting: Lifting
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """(h, ω) of the first crossing with the delays h * shares, beyond their present values; h may be inf.

    Any delays after those that `shares` lists are an observer's, and stay as they are.
    """
    frozen = _frozen_loop(plant, law, shares, lifting)
    now = plant.tau[: len(shares)].max()
    periodic = ((shares == 0) | (shares == 1)).all()
    # Incommensurate phases never repeat, so the scan ends once the shortest delay has turned many times.
    turns = jnp.minimum(16 / jnp.where(shares > 0, shares, 1).min(), 512)

    def delay(phase: Array, omega: Array) -> Array:
        ahead = jnp.where(periodic, (phase - omega * now) % (2 * np.pi), phase - omega * now)
        return jnp.where((omega > 0) & (ahead > 0), now + ahead / omega, np.inf)

    def turn(carry: Any) -> Any:
        count, best, frequency, fastest = carry
        phases = 2 * np.pi * (count + (np.arange(_SAMPLES + 1) + 0.37) / _SAMPLES)
        poles = jax.lax.map(lambda phase: jnp.linalg.eigvals(frozen(phase)), phases)
        poles, travel = poles[:-1], abs(poles[:-1, :, None] - poles[1:, None]).min(2)
        near = abs(poles.real) <= 1.5 * travel
        # Lowered by its own uncertainty, so that a crossing just ahead is not taken as passed.
        slack = 2 * (2 * np.pi / _SAMPLES + travel * now)
        promise = jnp.where(near, delay(phases[:-1, None] + slack, poles.imag) - slack / poles.imag, np.inf)
        promise, chosen = jax.lax.top_k(-promise.reshape(-1), _STARTS)
        starts = phases[chosen // poles.shape[1]], poles.reshape(-1)[chosen]
        phase, omega = jax.vmap(_cross, (None, None, None, 0, 0))(plant, law, shares, *starts)
        delays = jnp.append(best, jnp.where(promise > -np.inf, delay(phase, omega), np.inf))
        fastest = jnp.maximum(fastest, jnp.where(poles.real + 8 * travel >= 0, abs(poles.imag), 0).max())
        return count + 1, delays.min(), jnp.append(frequency, omega)[delays.argmin()], fastest

    def going(carry: Any) -> Any:
        count, best, _, fastest = carry
        passed = count - fastest * now / (2 * np.pi)
        beaten = (count >= turns / 4) & (2 * np.pi * count >= 1.5 * fastest * best)
        return (count == 0) | (~periodic & ~beaten & (passed < turns))

    start: Any = 0, np.inf, 1.0, 0.0
    return jax.lax.while_loop(going, turn, start)[1:3]


def _frozen_loop(
    plant: DelaySystem, law: Controller, shares: Float[Array, " delays"], lifting: Lifting
) -> Any:
    """The closed-loop matrix as a function of the phase. Only the controller's memory is lifted."""
    x_basis, u_basis = (
        Legendre(own.ends, lifting.size) if own.size else own for own in (law.K1.basis, law.Ku.basis)
    )
    own, fixed = len(shares), DelaySystem(plant.A, plant.B, tau=0.0)
    if own < len(plant.tau):
        fixed, u_basis = (
            DelaySystem(plant.A, plant.B, tau=plant.tau[own:], Bd=plant.Bd[own:]),
            lifting.u_basis,
        )
    memory = Lifting(x_basis, u_basis, plant.n, plant.m, law.integral, lifting.unread)
    model = LiftedModel.of(fixed, memory)
    F, G, K = model.F, model.G, model.from_z(memory.gain(law))
    delayed = jnp.pad(plant.Ad[:own], ((0, 0), (0, 0), (0, len(F) - plant.n))) - plant.Bd[:own] @ K
    closed = F - G @ K + 0j
    return lambda phase: closed.at[: plant.n].add(jnp.tensordot(jnp.exp(-1j * phase * shares), delayed, 1))


def _cross(
    plant: DelaySystem,
    law: Controller,
    shares: Float[Array, " delays"],
    phase: Float[Array, ""],
    s: Complex[Array, ""],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """(φ, ω) of the crossing near this start, with ω = 0 if there is none."""

    def matrix(phase: Array, s: Array) -> Array:
        turned = jnp.exp(-1j * phase * jnp.pad(shares, (0, len(plant.tau) - len(shares))))[:, None, None]
        parts = turned * plant.Ad, turned * plant.Bd, plant.tau * (np.arange(len(turned)) >= len(shares))
        return characteristic(eqx.tree_at(lambda p: (p.Ad, p.Bd, p.tau), plant, parts), law, s)

    def step(carry: Any) -> Any:
        count, phase, s, _ = carry
        # Just off the estimate, Δ has an inverse even once that is exact.
        s = s * (1 + 1e-12)
        at = Slopes.of(lambda s: matrix(phase, s), s)
        move = at.first / at.second
        speed = -(at.inverse.T * derivative(lambda phase: matrix(phase, s), phase)[1]).sum() / at.first
        turn = jnp.clip(-(s + move).real / speed.real, -0.3, 0.3)
        done = (abs(turn) <= 1e-8) & (abs(at.first * s) > 1e7)
        return count + 1, phase + turn, s + move + speed * turn, done

    start = abs(s)
    _, phase, s, done = jax.lax.while_loop(
        lambda carry: (carry[0] < 30) & ~carry[3], step, (0, phase, s, False)
    )
    # A root that only touches the origin needs an infinite delay.
    return phase, jnp.where(done & (s.imag > 1e-5 * start), s.imag, 0)
