"""The gain, phase and delay margins, from where the characteristic loci of T cross over.

Where an eigenvalue t of T has Re t = 1/2, the loop gain t / (1 - t) has size one. Where t is real, so is the
loop gain. The arrays here have a row for each of these two kinds of crossover.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Complex, Float, Int

from .. import checks
from ..linear.controller import Controller
from ..linear.plant import DelaySystem
from ..results import is_traced
from .characteristic import Matrices
from .control_flow import largest, while_loop
from .frequency import complementary

_CROSSOVERS = 8
_MOST_STEPS = 60

Flag = Bool[Any, ""]
Number = Float[Any, ""]
Table = Float[Any, "2 brackets"]


class _Brackets(NamedTuple):
    """Frequencies between which a branch of the loci crosses over. Spare brackets are empty."""

    low: Table
    high: Table
    branch: Int[Any, "2 brackets"]
    rising: Bool[Any, "2 brackets"]


def classical_margins(
    plant: DelaySystem,
    law: Controller,
    grid: Float[Any, " points"],
    T: Complex[Any, "points m m"],
    stable: Flag,
) -> tuple[Number, ...]:
    """The first five of `Margins`, given T on a grid that follows it."""
    xp, on_grid = checks.namespace(plant, law, T, stable), _loci(T)
    brackets = _brackets(grid, _sorted(xp.stack([on_grid, on_grid])), stable)

    def locus(omega: Table) -> Complex[Any, "2 brackets"]:
        t = _sorted(_loci(complementary(plant, law, omega)))
        return xp.take_along_axis(t, brackets.branch[..., None], -1)[..., 0]

    omega = _zeros(lambda omega: _offset(locus(omega)), brackets.low, brackets.high)
    t, found, sign = locus(omega), brackets.low < brackets.high, xp.where(stable, 1, -1)
    phase, delay = (xp.where(found[0], value, np.inf) for value in _phase_and_delay(omega[0], t[0], stable))
    crossover = xp.where(found[0].any(), omega[0, phase.argmin()], np.nan)

    # Each half of the brackets serves one side of 1. At rest a single root crosses, and elsewhere a pair.
    at_rest = _loci(complementary(plant, law, np.zeros(1)))[0]
    leaving = on_grid[0, abs(at_rest[:, None] - on_grid[0]).argmin(1)].imag > 0
    served = found[1] & ((t[1].real > 0) == (np.arange(2 * _CROSSOVERS) >= _CROSSOVERS))
    pairs = served * xp.where(brackets.rising[1], 2, -2)
    singles = (abs(at_rest.imag) <= 1e-9 * abs(at_rest)) * xp.where(leaving, 1, -1)
    gains = _gains(xp.append(t[1], at_rest).real, xp.append(pairs, singles), stable)
    return *gains, sign * phase.min(), sign * delay.min(), crossover


def _loci(T: Matrices) -> Complex[Any, "*points m"]:
    xp = checks.namespace(T)
    t = T[..., 0] if T.shape[-1] == 1 else xp.linalg.eigvals(xp.nan_to_num(T))
    # Channels without feedback are rounding noise, which would cross the real axis all the time.
    return xp.where(abs(t) <= 1e-12 * abs(t).max(-1, keepdims=True), 1j, t)


def _offset(t: Complex[Any, "2 *rest"]) -> Float[Any, "2 *rest"]:
    return checks.namespace(t).stack([t[0].real - 0.5, t[1].imag])


def _sorted(t: Complex[Any, "2 points m"]) -> Complex[Any, "2 points m"]:
    """In an order in which each branch's offset is continuous."""
    return t if t.shape[-1] == 1 else checks.namespace(t).take_along_axis(t, _offset(t).argsort(-1), -1)


def _brackets(grid: Float[Any, " points"], t: Complex[Any, "2 points m"], stable: Flag) -> _Brackets:
    """Of each kind, the crossovers that promise the lowest of each of its two margins."""
    xp, above, kind = checks.namespace(t, stable), _offset(t) > 0, np.arange(2)[:, None]
    changes, middle = above[:, 1:] != above[:, :-1], (t[:, :-1] + t[:, 1:]) / 2
    promise = xp.array(
        [_phase_and_delay(grid[1:, None], middle[0], stable), (middle[1].real, -middle[1].real)]
    )
    promise = xp.where(changes[:, None], xp.nan_to_num(promise), np.inf).reshape(2, 2, -1)
    cell, branch = xp.divmod(largest(-promise, _CROSSOVERS).reshape(2, -1), t.shape[-1])
    return _Brackets(
        grid[cell], grid[cell + changes[kind, cell, branch]], branch, above[kind, cell + 1, branch]
    )


def _gains(
    t: Float[Any, " crossovers"], crossing: Int[Any, " crossovers"], stable: Flag
) -> tuple[Number, Number]:
    """The range of gain factors round 1, or for an unstable loop the nearest with the fewest unstable roots.

    As the factor k passes 1 + (k - 1) t = 0, `crossing` roots enter the right half plane.
    """
    xp, met = checks.namespace(t, stable), (crossing != 0) & ((t > 1 + 1e-12) | (t < -1e-12))
    gains = xp.where(met, 1 - 1 / xp.where(met, t, 1), np.inf)
    order = gains.argsort()
    ends = xp.concatenate([np.zeros(1), gains[order], np.full(1, np.inf)])
    unstable = xp.append(0, (crossing * met)[order].cumsum())
    present, ranges = (gains < 1).sum(), np.arange(len(unstable))
    best = xp.where(stable, present, (len(ranges) * unstable + abs(ranges - present)).argmin())
    return ends[best], ends[best + 1]


def _phase_and_delay(omega: Any, t: Any, stable: Flag) -> tuple[Any, Any]:
    """The phase in degrees, either way, and the delay that turn the loop gain t / (1 - t) to -1.

    The delay is added to a stable loop, and taken from an unstable one.
    """
    xp = checks.namespace(omega, t, stable)
    lag = xp.angle(t * (t.conj() - 1))
    return xp.degrees(abs(lag)), xp.where(stable, lag, -lag) % (2 * np.pi) / omega


def _zeros(function: Callable[[Table], Table], low: Table, high: Table) -> Table:
    """Where each entry changes sign in its bracket, by the Illinois method, with implicit derivatives."""
    xp = checks.namespace(low)

    def search(f: Callable[[Table], Table], _: Table) -> Table:
        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            count, old, at_old, new, at_new, _ = carry
            move = at_new * (old - new) / xp.where(at_new == at_old, np.inf, at_new - at_old)
            at_next = f(new + move)
            crossed = (at_next > 0) != (at_new > 0)
            old, at_old = xp.where(crossed, new, old), xp.where(crossed, at_new, at_old / 2)
            return count + 1, old, at_old, new + move, at_next, (abs(move) > 1e-13 * new).any()

        start = 0, low, f(low), high, f(high), True
        return while_loop(lambda carry: carry[-1] & (carry[0] < _MOST_STEPS), step, start)[3]

    def divide(linear: Callable[[Table], Table], value: Table) -> Table:
        slope = linear(xp.ones(low.shape))
        return value / xp.where(slope == 0, 1, slope)

    return jax.lax.custom_root(function, low, search, divide) if is_traced(low) else search(function, low)
