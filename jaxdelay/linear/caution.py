"""Backing a design off until it is safe on the evidence of a log."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .robustness import Robustness

# Each rung multiplies R, the assumed sensor noise or both by this.
_RUNG, _RUNGS = 4.0, 14
# Ways to back off: whether R grows, and whether the noise does.
Ways = tuple[tuple[int, int], ...]
EFFORT, BOTH, EITHER = ((1, 0),), ((1, 1),), ((1, 1), (1, 0), (0, 1))


class Detuning(NamedTuple):
    """The `bound` on Ms, the design's own `sensitivity`, the `optimum`'s, and the factors that part them."""

    bound: float
    sensitivity: float
    optimum: float
    effort: float
    noise: float

    def __str__(self) -> str:
        met = f"{self.sensitivity:.4g}, of at most {self.bound:g}"
        if self.optimum <= self.bound:
            return met
        return f"{met}, with {_factors(self.effort, self.noise)}; the optimum has {self.optimum:.3g}"


def _factors(effort: float, noise: float) -> str:
    return f"R × {effort:.4g}" + f", sensor noise × {noise:.4g}" * bool(noise != 1)


class Caution(NamedTuple):
    """How far a design was backed off.

    Attributes:
        effort, noise: The factors on R and on the sensors' noise that it was designed with.
        cost: How much that adds to the mean cost on the fitted plant, as a share of the optimum.
        loop, optimum: How it does on the evidence, and how the optimal controller does.
        detuning: How a bound on Ms was met. The figures above are then relative to that design.
    """

    effort: Any = 1.0
    noise: Any = 1.0
    cost: Any = 0.0
    loop: Robustness = Robustness()
    optimum: Robustness = Robustness()
    detuning: Detuning | None = None

    @property
    def margin(self) -> Any:
        return self.loop.margin

    @property
    def optimum_margin(self) -> Any:
        return self.optimum.margin

    @property
    def frequency(self) -> Any:
        return self.optimum.frequency

    def rows(self) -> list[tuple[str, str]]:
        """A report's first lines: none if the optimum is safe and Ms has no bound."""
        return self._evidence_rows() + ([] if self.detuning is None else [("Ms", str(self.detuning))])

    def _evidence_rows(self) -> list[tuple[str, str]]:
        if self.optimum.safe:
            return []
        cause = f"the optimum has {self.optimum}. To use it, probe harder or for longer there"
        cause += "" if self.optimum.margin else ", or sample faster"
        if not self.loop.safe:
            return [("refused", cause)]
        price = f"costs {float(self.cost):.1%} more" if np.isfinite(self.cost) else "is gentler"
        factors = _factors(float(self.effort), float(self.noise))
        return [("caution", f"this controller {price} ({factors}): {cause}")]


class Attempt(NamedTuple):
    """A design, how its loop does, and its mean cost on the fitted plant."""

    design: Any
    loop: Robustness = Robustness()
    cost: float = np.inf


def best_safe(attempt: Callable[[float, float], Attempt], ways: Ways) -> tuple[Any, Caution]:
    """The cheapest safe design, or else the optimal one. `attempt` takes the factors on R and the noise."""
    first = attempt(1.0, 1.0)
    caution, found, rungs = Caution(loop=first.loop, optimum=first.loop), [], _RUNGS
    if first.loop.safe:
        return first.design, caution
    for powers in ways:
        for rung in range(1, rungs + 1):
            effort, noise = _RUNG ** (rung * np.array(powers))
            if (one := attempt(effort, noise)).loop.safe:
                found.append((one, caution._replace(effort=effort, noise=noise, loop=one.loop)))
                rungs = min(rungs, 2 * rung + 1)
                break
    if not found:
        return first.design, caution
    best, caution = min(found, key=lambda pair: pair[0].cost)
    price = max(best.cost / first.cost - 1, 0) if 0 < first.cost < np.inf else np.nan
    return best.design, caution._replace(cost=price)
