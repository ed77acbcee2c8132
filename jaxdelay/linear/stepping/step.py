"""One step of the discontinuous Galerkin method: a Legendre series that meets the equation's projection.

The method is L-stable, so stiff plants take long steps. A delay shorter than the step reads the step's own
unknown series, so short delays do too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...compiled.fusion import product
from ..basis import derivative_matrix, gauss, legendre
from .drive import Drive
from .fixed_point import Map, fixed_point
from .loop import Loop
from .past import Past, Row

# The most stored steps that one step may read through one delay. It bounds the search, and stops a long step
# from passing over a short event in the past.
REACH = 8


class Rule(NamedTuple):
    """The method on the unit interval. The right side is read at the Gauss nodes, and then at both ends."""

    nodes: Float[np.ndarray, " terms"]
    # The Legendre functions at both ends.
    ends: Float[np.ndarray, "2 terms"]
    # A series' integral from the start: the inverse of its derivative, with the impulse of its first jump.
    integral: Float[np.ndarray, "terms terms"]
    # From values to the series through the nodes, followed by what that series misses at the ends.
    project: Float[np.ndarray, "terms+2 terms+2"]


@functools.cache
def rule(terms: int) -> Rule:
    nodes, weights = gauss(terms)
    fit, ends = legendre(nodes, terms).T * weights, legendre(np.array([0.0, 1.0]), terms)
    project = np.block([[fit, np.zeros((terms, 2))], [-ends @ fit, np.eye(2)]])
    return Rule(nodes, ends, np.linalg.inv(derivative_matrix(terms).T + np.outer(ends[0], ends[0])), project)


class Step(NamedTuple):
    """Step `i`, with the stored step in which each lag's look back starts, and the resolution of time."""

    i: Int[Array, ""]
    pointers: Int[Array, " lags"]
    tiny: Float[Array, ""]


class Taps(NamedTuple):
    """Where each lag looks at each time: the stored step, its width, and the place in it from 0 to 1."""

    step: Int[Array, "lags times"]
    width: Float[Array, "lags times"]
    place: Float[Array, "lags times"]


class Outcome(NamedTuple):
    series: Float[Array, "terms d+m"]
    row: Row | None
    # How far the right side at both ends lies from the polynomial through the nodes.
    mismatch: Float[Array, "2 d"]


def locate(loop: Loop, mesh: Array, step: Step, offsets: Float[Array, " times"]) -> Taps:
    window = step.pointers[:, None] + np.arange(1, REACH)
    edges = jnp.where(window <= step.i, mesh[window] - mesh[step.i] + loop.lags[:, None], jnp.inf)
    index = step.pointers[:, None] + (edges[:, None] <= offsets[:, None]).sum(-1)
    width = mesh[index + 1] - mesh[index]
    return Taps(index, width, (offsets - (mesh[index] - mesh[step.i] + loop.lags[:, None])) / width)


def _distributed(
    loop: Loop, past: Past, step: Step, offsets: Array, taps: Taps, rows: Array
) -> tuple[Past, Float[Array, "times rows"], Float[Array, "times rows terms d"]]:
    """∫ K y: what the stored steps give, and the matrix on this step's series."""
    size, terms, span = loop.K.shape[1], rows.shape[-2], loop.widths[:, None]
    index, width, place = (field[loop.sides] for field in taps)
    since = offsets - loop.lags[loop.sides[0], None]
    past, moments = past.moments(index[0] + 1, index[1], past.mesh[step.i], since, span)

    # Each piece's window takes in part of the step at its far end, and part of the one at its near end.
    apart = index[0] < index[1]
    far = jnp.where(apart, (1 - place[0]) * width[0], span)
    length = jnp.stack([far, apart * place[1] * width[1]])
    nodes, weights = gauss((size + terms + 1) // 2)
    in_step = jnp.stack([place[0], 0 * far])[..., None] + (length / width)[..., None] * nodes
    in_window = jnp.stack([0 * far, 1 - length[1] / span])[..., None] + (length / span)[..., None] * nodes
    weighted = legendre(in_window, size) * (length[..., None] * weights)[..., None]
    # What each term of those two steps adds to the integral.
    gains = loop.K.reshape(len(loop.K), 1, size, -1)
    overlap = product(legendre(in_step, terms).mT, product(weighted, gains))
    overlap = overlap.reshape(*index.shape, terms, *loop.K.shape[2:]).swapaxes(-2, -3)
    stored = (overlap * rows[loop.sides][..., None, :, :]).sum((0, 1, 4, 5))
    stored += (loop.K[:, None] * moments[..., None, :]).sum((0, 2, 4))
    return past, stored, (overlap * (index == step.i)[..., None, None, None]).sum((0, 1))


def _delayed(
    loop: Loop, past: Past, step: Step, offsets: Array
) -> tuple[Past, Float[Array, "times d"], Callable[[Float[Array, "terms d"]], Float[Array, "times d"]]]:
    """The terms that look back, at `offsets` into the step, as known + own(this step's series)."""
    taps, delays = locate(loop, past.mesh, step, offsets), slice(1, len(loop.A))
    past, rows = past.read("series", taps.step)
    mine = (taps.step == step.i)[..., None]
    rows = jnp.where(mine[..., None], 0.0, rows[..., : loop.d])
    phi = legendre(taps.place[delays], rows.shape[-2])
    lagged, shifts = product(phi[:, :, None], rows[delays])[:, :, 0], phi * mine[delays]
    known = product(lagged, loop.A[1:].mT).sum(0)
    if loop.near:
        past, stored, kernel = _distributed(loop, past, step, offsets, taps, rows)
        known += loop.on_last(stored)

    def own(y: Array) -> Array:
        points = product(product(shifts, y), loop.A[1:].mT).sum(0)
        return points + loop.on_last((kernel * y).sum((2, 3))) if loop.near else points

    return past, known, own


def _undelayed_inverse(
    A: Float[Array, "d d"], h: Array, integrated: Bool[Array, " d"], integral: np.ndarray
) -> Map:
    """Solves a step of y' = A y, which is one small system for each eigenvalue of `integral`."""
    values, vectors = np.linalg.eig(integral)
    half = values.imag > 0  # The others are their conjugates.
    scales = jnp.where(integrated, h * values[half, None], 1)
    blocks = jax.lax.map(lambda scale: jnp.linalg.inv(np.eye(len(A)) - scale[:, None] * A), scales)
    into, back = np.linalg.inv(vectors)[half], 2 * vectors[:, half]
    return lambda right: (back @ jnp.einsum("kij,kj->ki", blocks, into @ right)).real


def advance(loop: Loop, drive: Drive, past: Past, step: Step, kick: Any = 0.0) -> tuple[Past, Outcome]:
    """Solve one step, with `kick` added to y at its start. A step before t = 0 fits the history."""
    terms, d = past.series.shape[1], loop.d
    nodes, ends, integral, project = rule(terms)
    t = past.mesh[step.i]
    h = past.mesh[step.i + 1] - t
    # The ends are read from just inside, so that a jump which rounding puts near one lies outside the step.
    inset = jnp.minimum(4 * step.tiny, h * nodes[0])
    offsets = jnp.concatenate([h * nodes, jnp.stack([inset, h - inset])])
    times = jnp.maximum(t + offsets, 0.0)

    past, previous = past.read("series", jnp.maximum(step.i - 1, 0))
    start = jnp.where(t == 0, drive.first(d), ends[1] @ previous[:, :d]) + kick
    if drive.computer is None:
        u, row = drive.u(times), None
    else:
        past, command, row = drive.command(past, t, step.tiny, start)
        u = jnp.tile(command, (len(times), 1))
    past, known, own = _delayed(loop, past, step, offsets)
    known += loop.offset + drive.after(times, d) + loop.on_last(u)

    # Before the start the equation is y = history.
    running = t >= 0
    known = jnp.where(running, known, drive.before(t + offsets, d))
    known, u = product(project, known), product(project, u)
    integrated = running & loop.differential

    def solved(right: Float[Array, "terms d"]) -> Array:
        """y from its right side, which is the derivative of the states, and the value of the rest."""
        return jnp.where(integrated, h * product(integral, right), right)

    def response(y: Float[Array, "terms d"]) -> Array:
        return solved(running * (product(y, loop.A[0].T) + product(project[:terms], own(y))))

    given = solved(known[:terms]) + np.eye(terms, 1) * integrated * start
    y = fixed_point(response, given, lambda: _undelayed_inverse(loop.A[0], h, integrated, integral))
    feedback = y[:, d - loop.m :] - (0.0 if drive.smooth_input else u[:terms])
    mismatch = known[terms:] + running * product(project[terms:], own(y))
    return past, Outcome(jnp.hstack([y, feedback]), row, mismatch)
