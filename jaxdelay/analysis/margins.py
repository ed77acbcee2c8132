"""How much gain, phase and delay a stable loop tolerates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, Int

from .. import checks
from ..linear.controller import Controller
from ..linear.lifting import Lifting
from ..linear.model import closed_loop
from ..linear.plant import DelaySystem, known, require_plant
from ..linear.wiring import own_part, state_feedback
from ..results import JaxdelayError, Result, Status
from .characteristic import derivative, moving_root
from .crossing import first_crossing
from .frequency import block_length, complementary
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
    if require_plant(plant).distributed is not None:
        raise JaxdelayError(
            "critical_delay stretches point delays only. Use stability_chart over the kernel's window."
        )
    return _of_stable_loop(_critical_delay, plant, controller, basis_size, throw)


def _of_stable_loop(kernel: Any, plant: DelaySystem, controller: Any, basis_size: Any, throw: bool) -> Any:
    plant, law = state_feedback(plant, controller)
    first, lifting = rightmost(known(plant), known(law), 1, basis_size, throw)
    stable = first[0].real < 0
    if throw:
        lifting = Result(~stable * 1, MarginStatus).raise_if_failed(lifting)
    answer = kernel(plant, law, lifting)
    xp = checks.namespace(answer, stable)
    return jax.tree.map(lambda value: xp.where(stable, value, np.nan)[()], answer)


@jax.jit
def _critical_delay(plant: DelaySystem, law: Controller, lifting: Lifting) -> Float[Array, ""]:
    own = plant.tau[: own_part(plant)[1]]
    longest = own.max()
    shares = jnp.where(longest > 0, own / jnp.where(longest > 0, longest, 1), 1)
    fixed_plant, fixed_law, fixed_shares, lifting = jax.lax.stop_gradient((plant, law, shares, lifting))
    delay, omega = first_crossing(fixed_plant, fixed_law, fixed_shares, lifting)

    def growth(plant: DelaySystem, law: Controller, tau: Array) -> Float[Array, ""]:
        tau = jnp.append(tau, plant.tau[len(tau) :])
        return moving_root(eqx.tree_at(lambda p: p.tau, plant, tau), law, 1j * omega).real

    # The crossing root must stay on the axis. This Newton step has length zero, but the right derivative.
    at = jnp.where(jnp.isfinite(delay), delay, longest)
    _, speed = derivative(lambda delay: growth(fixed_plant, fixed_law, delay * fixed_shares), at)
    return delay - growth(plant, law, at * shares) / jnp.where(
        jnp.isfinite(delay) & (speed != 0), speed, np.inf
    )


class _Bracket(NamedTuple):
    """Frequencies between which an eigenvalue t of T crosses the real axis if `of_gain`, else Re t = 1/2.

    The loop gain is real at the first kind of crossover, and has size one at the second.
    """

    low: Float[Array, ""]
    high: Float[Array, ""]
    branch: Int[Array, ""]
    of_gain: Bool[Array, ""]


@jax.jit
def _margins(plant: DelaySystem, law: Controller, lifting: Lifting) -> Margins:
    fixed = jax.lax.stop_gradient((plant, law))
    grid = _frequencies(*fixed, jax.lax.stop_gradient(lifting), block_length(plant))
    on_grid = jax.lax.map(jax.vmap(lambda omega: _loci(fixed, omega)), grid).reshape(-1, plant.m)
    brackets = jax.vmap(_brackets, (None, None, 0))(grid.reshape(-1), on_grid, np.array([False, True]))
    omega, t = jax.lax.map(
        lambda kind: jax.lax.map(lambda one: _crossover((plant, law), one), kind), brackets
    )
    found = brackets.low < brackets.high
    phase, delay = (jnp.where(found[0], value, np.inf) for value in _phase_and_delay(omega[0], t[0]))
    crossover = jnp.where(found[0].any(), omega[0, phase.argmin()], np.nan)
    at_rest = _loci((plant, law), jnp.zeros(()))
    real = jnp.append(found[1], abs(at_rest.imag) <= 1e-9 * abs(at_rest))
    return Margins(*_gains(jnp.append(t[1], at_rest).real, real), phase.min(), delay.min(), crossover)


def _offset(t: Complex[Array, "..."], of_gain: Bool[Array, ""]) -> Float[Array, "..."]:
    return jnp.where(of_gain, t.imag, t.real - 0.5)


def _brackets(grid: Float[Array, " points"], t: Complex[Array, "points m"], of_gain: Any) -> _Bracket:
    """The crossovers that promise the lowest of each of two margins. Spare brackets are empty."""
    t = jnp.take_along_axis(t, _offset(t, of_gain).argsort(1), 1)
    changes = jnp.diff(_offset(t, of_gain) > 0, axis=0)
    middle = (t[:-1] + t[1:]) / 2
    promise = jnp.where(
        of_gain, jnp.stack([middle.real, -middle.real]), jnp.stack(_phase_and_delay(grid[1:, None], middle))
    )
    promise = jnp.where(changes, jnp.nan_to_num(promise), np.inf).reshape(2, -1)
    # XLA's fast selection is for single precision, which is enough to rank them.
    chosen = jax.lax.top_k(-promise.astype(np.float32), _CROSSOVERS)[1].reshape(-1)
    cell, branch = jnp.divmod(chosen, t.shape[1])
    return _Bracket(grid[cell], grid[cell + changes[cell, branch]], branch, jnp.full(len(cell), of_gain))


def _crossover(loop: tuple[DelaySystem, Controller], bracket: _Bracket) -> tuple[Array, Array]:
    """(ω, t) at the crossover, with implicit derivatives."""

    def locus(omega: Array) -> Array:
        t = _loci(loop, omega)
        return t[_offset(t, bracket.of_gain).argsort()[bracket.branch]]

    omega = _zero(lambda omega: _offset(locus(omega), bracket.of_gain), bracket.low, bracket.high)
    return omega, locus(omega)


def _gains(t: Float[Array, " crossovers"], real: Bool[Array, " crossovers"]) -> tuple[Array, Array]:
    """The nearest gain factors k below and above 1 that put a root on the axis, where 1 + (k - 1) t = 0."""
    down, up = real & (t > 1 + 1e-12), real & (t < -1e-12)
    gain = 1 - 1 / jnp.where(down | up, t, 1)
    return jnp.where(down, gain, 0).max(), jnp.where(up, gain, np.inf).min()


def _phase_and_delay(omega: Array, t: Array) -> tuple[Array, Array]:
    """The phase in degrees, either way, and the delay that turn the loop gain t / (1 - t) to -1."""
    lag = jnp.angle(t / (t - 1))
    return jnp.degrees(abs(lag)), lag % (2 * np.pi) / omega


def _loci(loop: tuple[DelaySystem, Controller], omega: Float[Array, ""]) -> Complex[Array, " m"]:
    T = complementary(*loop, omega)
    t = T[0] if len(T) == 1 else jnp.linalg.eigvals(T)
    # Channels without feedback are rounding noise, which would cross the real axis all the time.
    return jnp.where(abs(t) <= 1e-12 * abs(t).max(), 1j, t)


def _frequencies(
    plant: DelaySystem, law: Controller, lifting: Lifting, length: int
) -> Float[Array, "blocks length"]:
    """A grid that follows T, which varies on the scale of the distance to the nearest closed-loop root."""
    poles = jnp.linalg.eigvals(closed_loop(plant, law, lifting))
    # The angles are lopsided, so that the points of a root fall between those of its conjugate.
    angles = np.pi * (np.arange(32) + 0.25) / 32
    near = abs(poles.imag[:, None] + poles.real[:, None] / np.tan(angles)).reshape(-1)
    wide = jnp.geomspace(1e-4 * abs(poles).min(), 1e2 * abs(poles).max(), 512 + -(512 + near.size) % length)
    return jnp.sort(jnp.append(near, wide)).reshape(-1, length)


def _zero(function: Callable[[Array], Array], low: Array, high: Array) -> Float[Array, ""]:
    """The frequency between `low` and `high` at which the function changes sign, by bisection."""

    def bisect(f: Any, _: Array) -> Array:
        def halve(ends: Any) -> Any:
            middle = ends.mean()
            return jnp.where(((f(middle) > 0) == positive) == np.array([True, False]), middle, ends)

        positive = f(low) > 0
        return jax.lax.while_loop(lambda e: e[1] - e[0] > 1e-14 * e[1], halve, jnp.stack([low, high])).mean()

    def divide(linear: Any, value: Array) -> Array:
        slope = linear(jnp.ones(()))
        return value / jnp.where(slope == 0, 1, slope)

    return jax.lax.custom_root(function, low, bisect, divide)
