"""One step of the discontinuous Galerkin method: y is a Legendre series that meets the equation at Gauss nodes.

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
from .loop import Drive, Loop
from .past import Past, read

# The most stored steps that one step may read through one delay. It bounds the search, and stops a long step
# from passing over a short event in the past.
REACH = 8


class Rule(NamedTuple):
    """The Legendre functions at the Gauss nodes and at both ends, and their weak derivative at the nodes."""

    nodes: Float[np.ndarray, " terms"]
    values: Float[np.ndarray, "terms terms"]
    ends: Float[np.ndarray, "2 terms"]
    slopes: Float[np.ndarray, "terms terms"]
    # The impulse at the start of a step, projected on the series. It ties the step to the one before.
    impulse: Float[np.ndarray, " terms"]
    # From values at the nodes to values at both ends.
    extend: Float[np.ndarray, "2 terms"]


@functools.cache
def rule(terms: int) -> Rule:
    nodes, weights = gauss(terms)
    values, ends = legendre(nodes, terms), legendre(np.array([0.0, 1.0]), terms)
    impulse = values @ ends[0]
    slopes = values @ derivative_matrix(terms).T + np.outer(impulse, ends[0])
    return Rule(nodes, values, ends, slopes, impulse, ends @ values.T * weights)


class Step(NamedTuple):
    """Step `i`, with the stored step in which each lag's look back starts, and the resolution of time."""

    i: Int[Array, ""]
    pointers: Int[Array, " lags"]
    tiny: Float[Array, ""]


class Taps(NamedTuple):
    """Where each lag looks at each time: the stored step, its width, and the place in it from 0 to 1."""

    index: Int[Array, "lags times"]
    width: Float[Array, "lags times"]
    place: Float[Array, "lags times"]


def _locate(loop: Loop, mesh: Array, step: Step, offsets: Float[Array, " times"]) -> Taps:
    window = step.pointers[:, None] + np.arange(REACH + 1)
    edges = mesh[window] - mesh[step.i] + loop.lags[:, None]
    passed = (edges[:, None, 1:-1] <= offsets[:, None]) & (window[:, None, 1:-1] <= step.i)
    index = step.pointers[:, None] + passed.sum(-1)
    width = mesh[index + 1] - mesh[index]
    return Taps(index, width, (offsets - (mesh[index] - mesh[step.i] + loop.lags[:, None])) / width)


def _distributed(
    loop: Loop, past: Past, step: Step, offsets: Array, taps: Taps, rows: Array, levels: Any
) -> tuple[Past, Float[Array, "times m"], Float[Array, "times m terms d"]]:
    """∫ K y: what the stored steps give, and the matrix on this step's series."""
    size, terms = loop.K.shape[1], rows.shape[-2]
    sides = np.array([loop.far, loop.near])
    index, width, place = (field[sides] for field in taps)
    since = offsets - loop.lags[loop.far, None]
    span = -jnp.diff(loop.lags[sides], axis=0).T
    past, moments = past.moments(index[0] + 1, index[1], since, past.mesh[step.i], span, levels)

    # Each piece's window takes in part of the step at its far end, and part of the one at its near end.
    apart = index[0] < index[1]
    far = jnp.where(apart, (1 - place[0]) * width[0], span)
    length = jnp.stack([far, apart * place[1] * width[1]])
    nodes, weights = gauss((size + terms) // 2 + 1)
    in_step = jnp.stack([place[0], 0 * place[1]])[..., None] + (length / width)[..., None] * nodes
    in_window = jnp.stack([0 * far, 1 - length[1] / span])[..., None] + (length / span)[..., None] * nodes
    weighted = legendre(jnp.clip(in_window, 0, 1), size) * (length[..., None] * weights)[..., None]
    overlap = jnp.einsum("hjqga,hjqgb->hjqab", weighted, legendre(in_step, terms))
    moments += jnp.einsum("hjqab,hjqbd->jqad", overlap, rows[sides])
    own = (overlap * (index == step.i)[..., None, None]).sum(0)
    return past, jnp.einsum("jamd,jqad->qm", loop.K, moments), jnp.einsum("jamd,jqab->qmbd", loop.K, own)


def _right_side(
    loop: Loop, past: Past, step: Step, offsets: Array, levels: Any
) -> tuple[Past, Float[Array, "times d"], Float[Array, "times d terms d"], Float[Array, "times d"]]:
    """The equation's linear terms at `offsets` into the step, as known + own @ series."""
    taps, delays = _locate(loop, past.mesh, step, offsets), len(loop.A)
    series, rows = read(past.series, taps.index)
    past = Past(past.mesh, series, past.tree)
    mine = (taps.index == step.i)[..., None]
    rows = jnp.where(mine[..., None], 0.0, rows)
    phi = legendre(taps.place[:delays], series.shape[1])
    lagged = (phi[..., None] * rows[:delays]).sum(2)
    known = jnp.einsum("kij,kqj->qi", loop.A, lagged)
    own = jnp.einsum("kij,kqa->qiaj", loop.A, phi * mine[:delays])
    if loop.near:
        past, stored, matrix = _distributed(loop, past, step, offsets, taps, rows, levels)
        m = stored.shape[1]
        known, own = known.at[:, -m:].add(stored), own.at[:, -m:].add(matrix)
    return past, known, own, lagged


def _moved_jumps(loop: Loop, past: Past, step: Step, after: Float[Array, "delays d"]) -> tuple[Past, Array]:
    """Zero, whose derivative is what x gains where a longer delay holds back a jump in the past."""
    delays = len(loop.A)
    earlier = step._replace(pointers=jnp.maximum(step.pointers - 1, 0))
    taps = _locate(loop, past.mesh, earlier, -step.tiny[None])
    series, rows = read(past.series, taps.index[:delays, 0])
    before = jnp.einsum("ka,kad->kd", legendre(taps.place[:delays, 0], series.shape[1]), rows)
    moved = (loop.lags - jax.lax.stop_gradient(loop.lags))[:delays]
    return Past(past.mesh, series, past.tree), jnp.einsum("k,kij,kj->i", moved, loop.A, before - after)


def _solve(matrix: Float[Array, "size size"], right: Float[Array, " size"]) -> Float[Array, " size"]:
    """One round of refinement keeps rounding in large channels out of small ones."""
    factors = lu_factor(jax.lax.stop_gradient(matrix))

    def refined(apply: Any, b: Array, trans: int = 0) -> Array:
        x = lu_solve(factors, b, trans)
        return x + lu_solve(factors, b - apply(x), trans)

    return jax.lax.custom_linear_solve(matrix.dot, right, refined, functools.partial(refined, trans=1))


def advance(
    loop: Loop, drive: Drive, past: Past, step: Step, *, replay: bool = False
) -> tuple[Past, Float[Array, "terms d"], Float[Array, "2 d"]]:
    """The step's series, and how far the right side at both ends lies from the polynomial through the nodes.

    A step before the start fits the history. With `replay`, loops have fixed lengths and delays may move.
    """
    _, terms, d = past.series.shape
    nodes, values, ends, slopes, impulse, extend = rule(terms)
    t = past.mesh[step.i]
    h = past.mesh[step.i + 1] - t
    # The ends are read from just inside, so that a jump which rounding puts near one lies outside the step.
    inset = jnp.minimum(4 * step.tiny, h * nodes[0])
    offsets = jnp.concatenate([h * nodes, jnp.stack([inset, h - inset])])
    past, known, own, lagged = _right_side(loop, past, step, offsets, past.depth if replay else None)
    known += loop.offset + drive.after(t + offsets, d)

    series, previous = read(past.series, jnp.maximum(step.i - 1, 0))
    past = Past(past.mesh, series, past.tree)
    start = jnp.where(t == 0, drive.initial(d), ends[1] @ previous)
    if replay:
        past, gained = _moved_jumps(
            loop, past, step, jnp.where(loop.lags[: len(loop.A), None] > inset, lagged[:, terms], start)
        )
        start += gained

    running = t >= 0
    known = jnp.where(running, known, drive.before(t + offsets, d))
    at_rest = -jnp.einsum("qa,ij->qiaj", np.vstack([values, ends]), np.eye(d))
    own, E = jnp.where(running, own, at_rest), running * loop.E / h
    matrix = slopes[:, None, :, None] * jnp.diag(E)[:, None] - own[:terms]
    right = known[:terms] + impulse[:, None] * E * start
    solution = _solve(matrix.reshape(terms * d, terms * d), right.reshape(-1)).reshape(terms, d)
    total = known + jnp.tensordot(own, solution, 2)
    return past, solution, total[terms:] - extend @ total[:terms]
