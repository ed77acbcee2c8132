"""The gain, phase and delay margins, from where the characteristic loci of T cross over."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, Int

from ..linear.controller import Controller
from ..linear.plant import DelaySystem
from .characteristic import Matrices
from .frequency import complementary

_CROSSOVERS = 8

Loop = tuple[DelaySystem, Controller]


class _Bracket(NamedTuple):
    """Frequencies between which an eigenvalue t of T crosses the real axis if `of_gain`, else Re t = 1/2.

    The loop gain is real at the first kind of crossover, and has size one at the second.
    """

    low: Float[Array, ""]
    high: Float[Array, ""]
    branch: Int[Array, ""]
    of_gain: Bool[Array, ""]
    rising: Bool[Array, ""]


def classical_margins(
    loop: Loop, grid: Float[Array, " points"], T: Complex[Array, "points m m"], stable: Bool[Array, ""]
) -> tuple[Float[Array, ""], ...]:
    """The first five of `Margins`, given T on a grid that follows it."""
    on_grid = _loci(T)
    brackets = jax.vmap(_brackets, (None, None, 0, None))(grid, on_grid, np.array([False, True]), stable)
    omega, t = jax.lax.map(lambda kind: jax.lax.map(lambda one: _crossover(loop, one), kind), brackets)
    found, sign = brackets.low < brackets.high, jnp.where(stable, 1, -1)
    phase, delay = (jnp.where(found[0], value, np.inf) for value in _phase_and_delay(omega[0], t[0], stable))
    crossover = jnp.where(found[0].any(), omega[0, phase.argmin()], np.nan)

    # Each half of the brackets serves one side. At rest a single root crosses, and elsewhere a pair.
    at_rest = _loci(complementary(*loop, jnp.zeros(())))
    leaving = on_grid[0, abs(at_rest[:, None] - on_grid[0]).argmin(1)].imag > 0
    served = found[1] & ((t[1].real > 0) == (np.arange(2 * _CROSSOVERS) >= _CROSSOVERS))
    pairs = served * jnp.where(brackets.rising[1], 2, -2)
    singles = (abs(at_rest.imag) <= 1e-9 * abs(at_rest)) * jnp.where(leaving, 1, -1)
    gains = _gains(jnp.append(t[1], at_rest).real, jnp.append(pairs, singles), stable)
    return *gains, sign * phase.min(), sign * delay.min(), crossover


def _offset(t: Complex[Array, "..."], of_gain: Bool[Array, ""]) -> Float[Array, "..."]:
    return jnp.where(of_gain, t.imag, t.real - 0.5)


def _brackets(
    grid: Float[Array, " points"], t: Complex[Array, "points m"], of_gain: Any, stable: Bool[Array, ""]
) -> _Bracket:
    """The crossovers that promise the lowest of each of two margins. Spare brackets are empty."""
    t = jnp.take_along_axis(t, _offset(t, of_gain).argsort(1), 1)
    above = _offset(t, of_gain) > 0
    changes, middle = jnp.diff(above, axis=0), (t[:-1] + t[1:]) / 2
    promise = jnp.where(
        of_gain,
        jnp.stack([middle.real, -middle.real]),
        jnp.stack(_phase_and_delay(grid[1:, None], middle, stable)),
    )
    promise = jnp.where(changes, jnp.nan_to_num(promise), np.inf).reshape(2, -1)
    # XLA's fast selection is for single precision, which is enough to rank them.
    chosen = jax.lax.top_k(-promise.astype(np.float32), _CROSSOVERS)[1].reshape(-1)
    cell, branch = jnp.divmod(chosen, t.shape[1])
    ends = grid[cell], grid[cell + changes[cell, branch]]
    return _Bracket(*ends, branch, jnp.full(len(cell), of_gain), above[cell + 1, branch])


def _crossover(loop: Loop, bracket: _Bracket) -> tuple[Array, Array]:
    """(ω, t) at the crossover, with implicit derivatives."""

    def locus(omega: Array) -> Array:
        t = _loci(complementary(*loop, omega))
        return t[_offset(t, bracket.of_gain).argsort()[bracket.branch]]

    omega = _zero(lambda omega: _offset(locus(omega), bracket.of_gain), bracket.low, bracket.high)
    return omega, locus(omega)


def _gains(
    t: Float[Array, " crossovers"], crossing: Int[Array, " crossovers"], stable: Bool[Array, ""]
) -> tuple[Array, Array]:
    """The range of gain factors round 1, or for an unstable loop the nearest with the fewest unstable roots.

    As the factor k passes 1 + (k - 1) t = 0, `crossing` roots enter the right half plane.
    """
    met = (crossing != 0) & ((t > 1 + 1e-12) | (t < -1e-12))
    gains = jnp.where(met, 1 - 1 / jnp.where(met, t, 1), np.inf)
    order = gains.argsort()
    ends = jnp.concatenate([jnp.zeros(1), gains[order], jnp.full(1, np.inf)])
    unstable = jnp.append(0, (crossing * met)[order].cumsum())
    present, ranges = (gains < 1).sum(), np.arange(len(unstable))
    best = jnp.where(stable, present, (len(ranges) * unstable + abs(ranges - present)).argmin())
    return ends[best], ends[best + 1]


def _phase_and_delay(omega: Array, t: Array, stable: Bool[Array, ""]) -> tuple[Array, Array]:
    """The phase in degrees, either way, and the delay that turn the loop gain t / (1 - t) to -1.

    The delay is added to a stable loop, and taken from an unstable one.
    """
    lag = jnp.angle(t / (t - 1))
    return jnp.degrees(abs(lag)), jnp.where(stable, lag, -lag) % (2 * np.pi) / omega


def _loci(T: Matrices) -> Complex[Array, "*points m"]:
    t = T[..., 0] if T.shape[-1] == 1 else jnp.linalg.eigvals(T)
    # Channels without feedback are rounding noise, which would cross the real axis all the time.
    return jnp.where(abs(t) <= 1e-12 * abs(t).max(-1, keepdims=True), 1j, t)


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
