"""One step of the discontinuous Galerkin method: a Legendre series that meets the equation's projection.

The method is L-stable, so stiff plants take long steps. A delay shorter than the step reads the step's own
unknown series, so short delays do too.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float, Int

from ..basis import derivative_matrix, gauss, legendre
from .drive import Drive, widen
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
    # A series' derivative, including the impulse of its jump from zero at the start.
    derivative: Float[np.ndarray, "terms terms"]
    # From values to the series through the nodes, followed by what that series misses at the ends.
    project: Float[np.ndarray, "terms+2 terms+2"]


@functools.cache
def rule(terms: int) -> Rule:
    nodes, weights = gauss(terms)
    fit, ends = legendre(nodes, terms).T * weights, legendre(np.array([0.0, 1.0]), terms)
    project = np.block([[fit, np.zeros((terms, 2))], [-ends @ fit, np.eye(2)]])
    return Rule(nodes, ends, derivative_matrix(terms).T + np.outer(ends[0], ends[0]), project)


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
) -> tuple[Past, Float[Array, "times m"], Float[Array, "times m terms d"]]:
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
    overlap = jnp.einsum("hjqga,hjqgb->hjqab", weighted, legendre(in_step, terms))
    moments += jnp.einsum("hjqab,hjqbd->jqad", overlap, rows[loop.sides])
    own = (overlap * (index == step.i)[..., None, None]).sum(0)
    return past, jnp.einsum("jamd,jqad->qm", loop.K, moments), jnp.einsum("jamd,jqab->qmbd", loop.K, own)


def _delayed(
    loop: Loop, past: Past, step: Step, offsets: Array
) -> tuple[Past, Float[Array, "times d"], Float[Array, "times d terms d"]]:
    """The terms that look back, at `offsets` into the step, as known + own @ series."""
    taps, delays = locate(loop, past.mesh, step, offsets), slice(1, len(loop.A))
    past, rows = past.read("series", taps.step)
    mine = (taps.step == step.i)[..., None]
    rows = jnp.where(mine[..., None], 0.0, rows[..., : len(loop.offset)])
    phi = legendre(taps.place[delays], rows.shape[-2])
    # Sums of products fuse with their neighbours, where each small einsum would be a call to a library.
    lagged = (phi[..., None] * rows[delays]).sum(2)
    known = (loop.A[1:, None] * lagged[:, :, None]).sum((0, 3))
    own = (loop.A[1:, None, :, None] * (phi * mine[delays])[:, :, None, :, None]).sum(0)
    if loop.near:
        past, stored, matrix = _distributed(loop, past, step, offsets, taps, rows)
        known, own = known.at[:, -loop.m :].add(stored), own.at[:, -loop.m :].add(matrix)
    return past, known, own


def _solve(matrix: Float[Array, "size size"], right: Float[Array, " size"]) -> Float[Array, " size"]:
    """One round of refinement keeps the rounding of large channels out of small ones."""
    factors = lu_factor(jax.lax.stop_gradient(matrix))

    def refined(apply: Any, b: Array, trans: int = 0) -> Array:
        x = lu_solve(factors, b, trans)
        return x + lu_solve(factors, b - apply(x), trans)

    return jax.lax.custom_linear_solve(matrix.dot, right, refined, functools.partial(refined, trans=1))


def advance(loop: Loop, drive: Drive, past: Past, step: Step, kick: Any = 0.0) -> tuple[Past, Outcome]:
    """Solve one step, with `kick` added to y at its start. A step before t = 0 fits the history."""
    terms, d = past.series.shape[1], len(loop.offset)
    nodes, ends, derivative, project = rule(terms)
    t = past.mesh[step.i]
    h = past.mesh[step.i + 1] - t
    # The ends are read from just inside, so that a jump which rounding puts near one lies outside the step.
    inset = jnp.minimum(4 * step.tiny, h * nodes[0])
    offsets = jnp.concatenate([h * nodes, jnp.stack([inset, h - inset])])
    times = jnp.maximum(t + offsets, 0.0)

    past, previous = past.read("series", jnp.maximum(step.i - 1, 0))
    start = jnp.where(t == 0, widen(drive.start() - drive.x_op, d), ends[1] @ previous[:, :d]) + kick
    if drive.computer is None:
        u, row = drive.u(times), None
    else:
        past, command, row = drive.command(past, t, step.tiny, start)
        u = jnp.tile(command, (len(times), 1))
    past, known, own = _delayed(loop, past, step, offsets)
    known += loop.offset + drive.after(times, d) + u @ np.eye(d)[d - loop.m :]

    # Before the start the equation is 0 = history - y.
    running = t >= 0
    E, now = running * loop.E / h, jnp.where(running, loop.A[0], -np.eye(d))
    known = jnp.where(running, known, drive.before(t + offsets, d))
    known, own, u = (jnp.tensordot(project, values, 1) for values in (known, running * own, u))
    matrix = (
        jnp.kron(derivative, jnp.diag(E)) - jnp.kron(np.eye(terms), now) - own[:terms].reshape(terms * d, -1)
    )
    y = _solve(matrix, (known[:terms] + ends[0, :, None] * E * start).ravel()).reshape(terms, d)

    feedback = y[:, d - loop.m :] - (0.0 if drive.smooth_input else u[:terms])
    return past, Outcome(jnp.hstack([y, feedback]), row, known[terms:] + (own[terms:] * y).sum((2, 3)))
