"""Holding an optimal design to a bound on Ms, by scaling R or the sensors' noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int

from .. import checks
from ..analysis.characteristic import product
from ..analysis.constrained import open_loop, open_loop_grid
from ..analysis.frequency import controller_response, in_blocks
from ..analysis.peaks import sensitivity
from ..linear.caution import EFFORT, EITHER, Caution, Detuning
from ..linear.design import Design
from ..linear.matrix_equations import Square
from ..linear.plant import DelaySystem, on_host
from ..linear.robustness import Robustness
from ..results import JaxdelayError, Result, Status, is_traced
from .assumptions import cross_spectra

TOO_SENSITIVE = (
    "No factor on R or on the sensors' noise keeps Ms within max_sensitivity. An unstable pole, more so "
    "behind a dead time, sets a floor under Ms. Raise max_sensitivity, or leave it out."
)
# The logarithms of the factors that are tried first, and how near to the bound Ms is then brought.
_RUNGS = np.log(10) * np.array([0.5, 1, 2, 3, 4.5, 6, 8])
_TOLERANCE = 1e-3

Solver = Callable[[float, float], Design]
# The powers of one factor on R and on the noise.
Way = Int[np.ndarray, "2"]


def checked_bound(max_sensitivity: ArrayLike, *arguments: object) -> float:
    """A user's bound on Ms. The search that meets it needs concrete `arguments`."""
    if is_traced(max_sensitivity, arguments):
        raise JaxdelayError(
            "A bound on Ms is met by a search on the host. Call this outside jit, vmap and grad, or put "
            "margins(...).sensitivity, which is differentiable, into a cost of your own."
        )
    if not (bound := float(checks.shaped("max_sensitivity", max_sensitivity, ()))) > 1:
        raise JaxdelayError(
            f"max_sensitivity must be above 1, since S tends to 1 at high frequency, but is {bound:g}. From "
            "1.2 to 2 is usual. It is a ratio, and not in decibels."
        )
    return bound


def ended(status: Status) -> Result:
    """The result of a search on the host."""
    code: Any = np.asarray(status, np.int32)
    return Result(code, type(status))


class _Probe(NamedTuple):
    """A design at the factor exp(`step`), with its Ms, which is inf if it failed."""

    step: float
    design: Design
    sensitivity: float


def detuned(solve: Solver, bound: float, Q: Square, R: Square, failure: Status) -> Design:
    """The cheapest design found with Ms within `bound`, or else the first, with the status `failure`.

    `solve` takes the factors on R and on the sensors' noise. Ms is that on the controller's own plant.
    """
    first = _probe(0.0, solve(1.0, 1.0))
    if not first.design.result.ok:
        return first.design
    law, found = on_host(first.design.controller), [(np.zeros(2), first)]
    if law.plant is None:
        raise JaxdelayError("max_sensitivity needs a model to measure Ms on. Leave the safeguards on.")
    if first.sensitivity > bound:
        ways = np.array(EFFORT if law.observer is None else EITHER)
        # Round an unstable pole it is the gentle loop that comes near to -1, so there the factors must fall.
        found = _along_each(solve, ways, first, bound) or _along_each(solve, -ways, first, bound)
    if not found:
        return replace(first.design, result=ended(failure))
    if len(found) > 1:
        price = _mean_cost(law.plant, Q, R)
        found.sort(key=lambda pair: price(pair[1].design))
    way, best = found[0]
    detuning = Detuning(bound, best.sensitivity, first.sensitivity, *np.exp(best.step * way))
    report: Any = best.design.report
    caution = report.caution or Caution(loop=Robustness(np.inf), optimum=Robustness(np.inf))
    return replace(best.design, report=replace(report, caution=caution._replace(detuning=detuning)))


def _probe(step: float, design: Design) -> _Probe:
    law = on_host(design.controller)
    return _Probe(step, design, sensitivity(law.plant, law)[0] if law.plant and design.result.ok else np.inf)


def _along_each(
    solve: Solver, ways: Int[np.ndarray, "ways 2"], first: _Probe, bound: float
) -> list[tuple[Way, _Probe]]:
    return [(way, one) for way in ways if (one := _along(solve, way, first, bound)) is not None]


def _along(solve: Solver, way: Way, first: _Probe, bound: float) -> _Probe | None:
    """The least factor that meets the bound, by the Illinois method on the distance 1 / Ms."""

    def probe(step: float) -> _Probe:
        return _probe(step, solve(*np.exp(step * way)))

    outside = first
    for step in _RUNGS:
        if (inside := probe(step)).sensitivity <= bound:
            break
        if inside.sensitivity == np.inf:
            return None
        outside = inside
    else:
        return None
    aim = 1 / (bound - _TOLERANCE * (bound - 1) / 2)
    short, spare, side = aim - 1 / outside.sensitivity, 1 / inside.sensitivity - aim, 0
    for _ in range(12):
        if bound - inside.sensitivity <= _TOLERANCE * (bound - 1):
            break
        one = probe((outside.step * spare + inside.step * short) / (spare + short))
        if one.sensitivity <= bound:
            inside, spare, short, side = one, 1 / one.sensitivity - aim, short / (1 + (side > 0)), 1
        else:
            outside, short, spare, side = one, aim - 1 / one.sensitivity, spare / (1 + (side < 0)), -1
    return inside


def _mean_cost(plant: DelaySystem, Q: Square, R: Square) -> Callable[[Design], float]:
    """The mean of y'Q y + u'R u, up to a factor, under this plant's disturbances and sensor noise."""
    assert plant.disturbance is not None
    omega = open_loop_grid(plant)[0]
    G, pushed, noise = (
        open_loop(plant, omega),
        cross_spectra(plant, plant.disturbance, omega),
        plant.disturbance.V,
    )

    def price(design: Design) -> float:
        law = on_host(design.controller)
        C = in_blocks(lambda omega: controller_response(law, omega), omega, plant)
        S = np.linalg.inv(np.eye(plant.p) + product(G, C))
        terms = (Q, S, pushed), (Q, np.eye(plant.p) - S, noise), (R, product(C, S), pushed + noise)
        spectra = [np.trace(W @ M @ V @ M.conj().mT, axis1=1, axis2=2).real for W, M, V in terms]
        return float(np.trapezoid(np.sum(spectra, 0), omega))

    return price
