"""The reverse sweep: the transpose of each step in turn, from the last to the first."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .breakpoints import Marks
from .past import Past, Pieces, put, take
from .runge_kutta import NODES
from .state import Entry, Problem, first_marks
from .step import Stretch, resolution


class Tape(NamedTuple):
    """All that a solve did."""

    past: Past
    marks: Marks
    log: Entry
    sources: Int[Array, " outputs"]


class Cotangents(NamedTuple):
    problem: Problem
    t: Float[Array, ""]
    x: Float[Array, "1 n"]
    ring: Pieces
    marks: Float[Array, " marks"]


def pull_back(varied: Problem, fixed: Problem, tape: Tape, d_xs: Array, d_ring: Pieces | None) -> Problem:
    """The cotangent of the leaves `varied`, given those of the outputs and, if dense, of the pieces."""
    ring = tape.past.ring

    def outputs(varied: Problem, pieces: Pieces) -> Array:
        return pieces(eqx.combine(varied, fixed).ts)[:, 0]

    def start(varied: Problem) -> tuple[Array, Array, Pieces, Array]:
        equation = eqx.combine(varied, fixed).equation
        point = Past.start(equation.t0, equation.x0, 1).latest
        return equation.t0, equation.x0, point, first_marks(equation).times

    d_varied, d_pieces = jax.vjp(outputs, varied, ring.take(tape.sources))[1](d_xs)
    d_ring = _deposit(d_ring or _zeros(ring), tape.sources, d_pieces)
    d = Cotangents(d_varied, _zeros(ring.span[0, 0]), _zeros(d_xs[:1]), d_ring, _zeros(tape.marks.times))

    def earlier(k: Array, carry: tuple[Cotangents, Array]) -> tuple[Cotangents, Array]:
        return _reverse_step(varied, fixed, tape, tape.past.count - k, *carry)

    near = jnp.full(len(tape.marks.passed) - tape.marks.first_delay, tape.past.count)
    d, _ = lax.fori_loop(jnp.int32(1), tape.past.count, earlier, (d, near))
    (d_start,) = jax.vjp(start, varied)[1]((d.t, d.x, d.ring.take(jnp.int32(0)), d.marks))
    return jax.tree.map(jnp.add, d.problem, d_start)


def _reverse_step(
    varied: Problem, fixed: Problem, tape: Tape, number: Array, d: Cotangents, near: Array
) -> tuple[Cotangents, Array]:
    (t, end), polynomial = tape.past.ring.take(number)
    passed, advanced, crossing, added = jax.tree.map(lambda y: take(y, number), tape.log)
    past, marks = tape.past._replace(count=number), eqx.tree_at(lambda m: m.passed, tape.marks, passed)

    def replay(varied: Problem, t: Array, x: Array, mark: Array, nudge: Pieces) -> Any:
        equation, ts, *_ = eqx.combine(varied, fixed)
        stretch = Stretch.between(equation, marks, resolution(t, ts))
        step, reading = stretch.step(past, t, x, end, near, nudge)
        piece = Pieces(jnp.stack([t, end]), step.polynomial)
        t1, x1 = stretch.follow(step, piece, crossing, mark)
        return (jnp.where(advanced, t1, t), jnp.where(advanced, x1, x), piece), reading.index

    nudge = jax.tree.map(lambda y: jnp.zeros((len(NODES), len(near), *y.shape[1:]), y.dtype), past.ring)
    _, vjp, read = jax.vjp(
        replay, varied, t, polynomial[0], take(marks.times, crossing.mark), nudge, has_aux=True
    )
    d_after = d.t + take(d.marks, added), d.x, d.ring.take(number)
    d_varied, d_t, d_x, d_mark, d_read = vjp(d_after)
    d_ring = _deposit(d.ring, read.ravel(), jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), d_read))
    d_marks = put(d.marks, crossing.mark, take(d.marks, crossing.mark) + d_mark)
    return Cotangents(jax.tree.map(jnp.add, d.problem, d_varied), d_t, d_x, d_ring, d_marks), read[0]


def _deposit(ring: Pieces, numbers: Int[Array, " pieces"], pieces: Pieces) -> Pieces:
    """Add to the pieces with these numbers. A loop, unlike a scatter, compiles into the sweep."""

    def add(ring: Pieces, item: tuple[Array, Pieces]) -> tuple[Pieces, None]:
        number, piece = item
        return jax.tree.map(lambda all, y: put(all, number, take(all, number) + y), ring, piece), None

    return lax.scan(add, ring, (numbers, pieces))[0]


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)
