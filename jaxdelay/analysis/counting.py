"""How many characteristic roots lie to the right of a line, by the argument principle. It runs on the host.

The count uses the exact equation alone, so it is independent of the lifted model that proposes the roots.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from ..linear.controller import Controller
from ..linear.lifting import Lifting
from ..linear.plant import DelaySystem
from .characteristic import characteristic, determinant
from .search import DEPTH

_MOST_POINTS = 20_000
_MOST_ENTRIES = 2**20
# Where a root's own phase turns, in units of its distance from the line.
_BESIDE = np.array([-16, -6, -2.4, -1, -0.3, 0.3, 1, 2.4, 6, 16])


class Count(NamedTuple):
    """A number of roots, and the frequencies along the line that it took. They crowd beside each root."""

    roots: int
    omega: Float[np.ndarray, " points"]


def all_found(
    plant: DelaySystem, law: Controller, roots: Complex[np.ndarray, " found"], lifting: Lifting, short: bool
) -> bool:
    """False if the count contradicts `roots`. A `short` list claims to hold all that there are."""
    if not (span := float(lifting.span)):
        # Without delays the roots are a matrix's eigenvalues, which come counted.
        return True
    last = roots.real.min()
    # The last root may tie with others that were not asked for, so the line passes on its right.
    edges = [last + 0.02 * min(1 / span, abs(last) or np.inf) * step for step in (1, 8, 64)]
    if short and (deeper := last - 1 / span) > -DEPTH / span:
        edges.insert(0, deeper)
    for edge in edges:
        if (count := roots_beyond(plant, law, edge, roots, lifting)) is not None:
            return count.roots == (roots.real > edge).sum()
    return True


def roots_beyond(
    plant: DelaySystem,
    law: Controller,
    edge: float,
    hints: Complex[np.ndarray, " hints"],
    lifting: Lifting,
) -> Count | None:
    """The number of roots with Re s > edge, or None if rounding hides the phase of det Δ on that line.

    det Δ grows as sⁿ, so on the way up the line its phase gains a quarter turn for each of n, and loses half
    a turn for each root on the right. Points are added until neighbours differ little. At first they follow
    the delays' phases as far as `lifting` resolves them, and any roots that `hints` suggests.
    """
    span, band = lifting.span, lifting.size / lifting.widest
    order, distance = plant.n + len(law.integral), abs(hints.real - edge)
    low, high = min(distance.min(), 1 / span) / 4 + 1e-100, 1e3 * order * (band + abs(hints).max())
    sharp = distance < 0.5 * hints.imag
    omega = np.concatenate(
        [
            np.arange(0, 2 * band, 0.5 / span),
            np.exp(np.arange(np.log(low), np.log(high), 0.4)),
            abs(hints.imag[sharp, None] + distance[sharp, None] * _BESIDE).reshape(-1),
        ]
    )
    omega = np.unique(omega)

    def logarithm(omega: Float[np.ndarray, " points"]) -> Complex[np.ndarray, " points"]:
        """Of det Δ over a polynomial of its degree, whose roots all lie on the left."""
        length = 1 + _MOST_ENTRIES // (order + plant.m) ** 2
        parts = (edge + 1j * omega[k : k + length] for k in range(0, len(omega), length))
        with np.errstate(all="ignore"):
            values = np.concatenate([_log_determinant(characteristic(plant, law, s)) for s in parts])
        return values - order * np.log(1j * omega + band)

    values = logarithm(omega)
    while len(omega) < _MOST_POINTS and omega[-1] < 1e100 and np.isfinite(values).all():
        # At the far end s must outweigh all other terms together.
        if abs(np.exp(min(values[-1].real, 1) + 1j * values[-1].imag) - 1) > 0.05:
            added = omega[-1] * np.exp(0.4 * np.arange(1, 30))
            omega, values = np.append(omega, added), np.append(values, logarithm(added))
            continue
        steps = np.diff(values)
        turns = (steps.imag + np.pi) % (2 * np.pi) - np.pi
        # A double root between two points turns the phase fully, and shows only in their neighbours' sizes.
        bent = abs(np.diff(steps.real / (widths := np.diff(omega)))) * np.minimum(widths[1:], widths[:-1]) > 1
        (coarse,) = np.nonzero((abs(turns) > 1.2) | np.append(bent, False) | np.append(False, bent))
        if not len(coarse):
            count = -turns.sum() / np.pi
            return Count(round(count), omega) if abs(count - round(count)) < 0.1 else None
        if (widths[coarse] < 1e-12 * omega[coarse + 1]).any():
            break
        added = (omega[coarse, None] + widths[coarse, None] * np.arange(1, 4) / 4).reshape(-1)
        places = coarse.repeat(3) + 1
        omega, values = np.insert(omega, places, added), np.insert(values, places, logarithm(added))
    return None


def _log_determinant(matrices: Complex[np.ndarray, "points n n"]) -> Complex[np.ndarray, " points"]:
    if matrices.shape[-1] <= 2:
        return np.log(determinant(matrices))
    sign, size = np.linalg.slogdet(matrices)
    return size + 1j * np.angle(sign)
