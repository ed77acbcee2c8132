"""How much gain, phase and delay a stable loop tolerates."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from .. import checks
from ..linear.controller import Controller, as_controller
from ..linear.lifting import Lifting
from ..linear.plant import DelaySystem, require_plant
from ..linear.resolution import closed_loop, known
from ..results import JaxdelayError, Result, Status
from .characteristic import derivative, moving_root
from .crossing import first_crossing
from .frequency import complementary
from .roots import rightmost

_CROSSOVERS = 8


class MarginStatus(Status):
    SUCCESS = 0, "The loop is stable."
    UNSTABLE = (
        1,
        "The loop is unstable already, so it has no margin. Look at its roots, and start from a shorter "
        "delay or a stabilising controller.",
    )


class Margins(NamedTuple):
    """Changes at the plant's input, the same in every channel, at which the loop first loses stability.

    The loop is stable for gain factors between `gain_down` and `gain_up`, for a phase lag or lead below
    `phase` degrees, and for an extra input delay below `delay`. `crossover` is the angular frequency that
    sets `phase`.
    """

    gain_down: Float[Array, ""]
    gain_up: Float[Array, ""]
    phase: Float[Array, ""]
    delay: Float[Array, ""]
    crossover: Float[Array, ""]


def margins(
    plant: DelaySystem, controller: Any, *, basis_size: int | None = None, throw: bool = True
) -> Margins:
    """The gain, phase and extra-input-delay margins of a stable loop. Those that never bind are 0 or inf.

    An unstable loop raises, or gives NaN without `throw`. `basis_size` is that of `roots`.
    """
    require_plant(plant)
    if not plant.m:
        raise JaxdelayError("The plant has no inputs, so there is no loop to break. Use critical_delay.")
    return _of_stable_loop(_margins, plant, controller, basis_size, throw)


def critical_delay(
    plant: DelaySystem, controller: Any = None, *, basis_size: int | None = None, throw: bool = True
) -> Float[Array, ""]:
    """The longest delay at the first loss of stability, as all the plant's delays grow in proportion.

    The controller stays as it is. The result is inf if stability is never lost. A loop that is unstable
    already raises, or gives NaN without `throw`. `basis_size` is that of `roots`.
    """
    return _of_stable_loop(_critical_delay, plant, controller, basis_size, throw)


def _of_stable_loop(kernel: Any, plant: DelaySystem, controller: Any, basis_size: Any, throw: bool) -> Any:
    law = as_controller(controller, plant)
    first, lifting = rightmost(known(plant), known(law), 1, basis_size, throw)
    stable = first[0].real < 0
    if throw:
        lifting = Result(~stable * 1, MarginStatus).raise_if_failed(lifting)
    answer = kernel(plant, law, lifting)
    xp = checks.namespace(answer, stable)
    return jax.tree.map(lambda value: xp.where(stable, value, np.nan)[()], answer)


@jax.jit
def _critical_delay(plant: DelaySystem, law: Controller, lifting: Lifting) -> Float[Array, ""]:
    longest = plant.tau.max()
    shares = jnp.where(longest > 0, plant.tau / jnp.where(longest > 0, longest, 1), 1)
    fixed_plant, fixed_law, fixed_shares, lifting = jax.lax.stop_gradient((plant, law, shares, lifting))
    delay, omega = first_crossing(fixed_plant, fixed_law, fixed_shares, lifting)

    def growth(plant: DelaySystem, law: Controller, tau: Array) -> Float[Array, ""]:
        return moving_root(eqx.tree_at(lambda p: p.tau, plant, tau), law, 1j * omega).real

    # The crossing root must stay on the axis. This Newton step has length zero, but the right derivative.
    at = jnp.where(jnp.isfinite(delay), delay, longest)
    _, speed = derivative(lambda delay: growth(fixed_plant, fixed_law, delay * fixed_shares), at)
    return delay - growth(plant, law, at * shares) / jnp.where(
        jnp.isfinite(delay) & (speed != 0), speed, np.inf
    )


@jax.jit
def _margins(plant: DelaySystem, law: Controller, lifting: Lifting) -> Margins:
    """With t an eigenvalue of T, the loop gain has size one where Re t = 1/2, and is real where t is."""
    fixed = jax.lax.stop_gradient((plant, law))
    grid = _frequencies(*fixed, jax.lax.stop_gradient(lifting))
    on_grid = jax.lax.map(lambda omega: _loci(fixed, omega), grid, batch_size=512)

    def crossovers(part: Any, scores: Any) -> tuple[Array, ...]:
        """(ω, t, whether it exists) for the zeros of `part` that promise the lowest of each score."""
        ordered = jnp.take_along_axis(on_grid, part(on_grid).argsort(1), 1)
        changes = (part(ordered[:-1]) > 0) != (part(ordered[1:]) > 0)
        promise = jnp.stack(scores(grid[1:, None], (ordered[:-1] + ordered[1:]) / 2))
        promise = jnp.where(changes, jnp.nan_to_num(promise), np.inf).reshape(len(promise), -1)
        cell, branch = jnp.divmod(jax.lax.top_k(-promise, _CROSSOVERS)[1].reshape(-1), plant.m)

        def locus(loop: Any, omega: Array, branch: Array) -> Array:
            t = _loci(loop, omega)
            return t[part(t).argsort()[branch]]

        def refine(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            cell, branch = bracket
            omega = _zero(
                lambda loop, omega: part(locus(loop, omega, branch)), (plant, law), grid[cell], grid[cell + 1]
            )
            return omega, locus((plant, law), omega, branch)

        return *jax.lax.map(refine, (cell, branch)), changes[cell, branch]

    omega, t, real = crossovers(lambda t: t.real - 0.5, _phase_and_delay)
    phase, delay = (jnp.where(real, value, np.inf) for value in _phase_and_delay(omega, t))
    crossover = jnp.where(real.any(), omega[phase.argmin()], np.nan)
    _, t, real = crossovers(jnp.imag, lambda _, t: (t.real, -t.real))
    at_rest = _loci((plant, law), jnp.zeros(()))
    t = jnp.append(t, at_rest)
    real = jnp.append(real, abs(at_rest.imag) <= 1e-9 * abs(at_rest))
    # A gain factor k puts a root on the axis where 1 + (k - 1) t = 0.
    down, up = real & (t.real > 1 + 1e-12), real & (t.real < -1e-12)
    gain = 1 - 1 / jnp.where(down | up, t.real, 1)
    return Margins(
        jnp.where(down, gain, 0).max(), jnp.where(up, gain, np.inf).min(), phase.min(), delay.min(), crossover
    )


def _phase_and_delay(omega: Array, t: Array) -> tuple[Array, Array]:
    """The phase in degrees, either way, and the delay that turn the loop gain t / (1 - t) to -1."""
    lag = jnp.angle(t / (t - 1))
    return jnp.degrees(abs(lag)), lag % (2 * np.pi) / omega


def _loci(loop: tuple[DelaySystem, Controller], omega: Float[Array, ""]) -> Complex[Array, " m"]:
    T = complementary(*loop, omega)
    t = T[0] if len(T) == 1 else jnp.linalg.eigvals(T)
    # Channels without feedback are rounding noise, which would cross the real axis all the time.
    return jnp.where(abs(t) <= 1e-12 * abs(t).max(), 1j, t)


def _frequencies(plant: DelaySystem, law: Controller, lifting: Lifting) -> Float[Array, " points"]:
    """A grid that follows T, which varies on the scale of the distance to the nearest closed-loop root."""
    poles = jnp.linalg.eigvals(closed_loop(plant, law, lifting))
    angles = np.pi * (np.arange(64) + 0.5) / 64
    near = abs(poles.imag[:, None] + poles.real[:, None] / np.tan(angles)).reshape(-1)
    wide = jnp.geomspace(1e-4 * abs(poles).min(), 1e2 * abs(poles).max(), 512)
    return jnp.sort(jnp.append(near, wide))


def _zero(function: Any, loop: Any, low: Array, high: Array) -> Float[Array, ""]:
    """The frequency between `low` and `high` at which function(loop, ω) changes sign, by bisection."""

    def bisect(f: Any, _: Array) -> Array:
        def halve(_: int, ends: Any) -> Any:
            middle = ends.mean()
            return jnp.where(((f(middle) > 0) == positive) == np.array([True, False]), middle, ends)

        positive = f(low) > 0
        return jax.lax.fori_loop(0, 44, halve, jnp.stack([low, high])).mean()

    def divide(linear: Any, value: Array) -> Array:
        slope = linear(jnp.ones(()))
        return value / jnp.where(slope == 0, 1, slope)

    return jax.lax.custom_root(lambda omega: function(loop, omega), low, bisect, divide)
