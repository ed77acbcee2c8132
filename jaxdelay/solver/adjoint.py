"""The reverse sweep: the transpose of each step in turn, from the last to the first."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .breakpoints import Marks
from .buffers import put, take
from .equation import Equation
from .past import Past, Pieces
from .state import Entry, Problem, first_marks
from .step import Stretch, nodes, resolution


class Tape(NamedTuple):
    """All that a solve did."""

    past: Past
    marks: Marks
    log: Entry
    sources: Int[Array, " outputs"]


class Owed(NamedTuple):
    """The cotangents of what one step read. As in `Past`, they are written at the start of the next."""

    numbers: Int[Array, "reads delays"]
    pieces: Pieces
    index: Int[Array, ""]
    mark: Float[Array, ""]


class Sweep(NamedTuple):
    """The cotangents of all that is known after piece `number`."""

    number: Int[Array, ""]
    equation: Equation
    t: Float[Array, ""]
    x: Float[Array, "1 n"]
    ring: Pieces
    marks: Float[Array, " marks"]
    owed: Owed

    def flush(self) -> "Sweep":
        # A loop over the pieces, unlike a scatter, compiles into the sweep.
        flat = jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), self.owed[:2])
        ring, _ = lax.scan(lambda ring, item: (_deposit(ring, *item), None), self.ring, flat)
        return self._replace(ring=ring, marks=_deposit(self.marks, *self.owed[2:]))


def pull_back(varied: Problem, fixed: Problem, tape: Tape, d_xs: Array, d_ring: Pieces | None) -> Problem:
    """The cotangent of the leaves `varied`, given those of the outputs and, if dense, of the pieces."""
    equation, ts, _ = eqx.combine(varied, fixed)

    def output(sweep: Sweep, item: tuple[Array, Array, Array]) -> tuple[Sweep, Array]:
        t, source, d_x = item
        sweep = lax.while_loop(
            lambda s: s.number > source, partial(_reverse_step, varied, fixed, tape), sweep
        )
        _, vjp = jax.vjp(Pieces.__call__, tape.past.ring.take(source).copies(1), t)
        d_piece, d_t = vjp(d_x[None])
        return sweep._replace(ring=_deposit(sweep.ring, source, d_piece)), d_t

    def start(varied: Problem) -> tuple[Any, ...]:
        equation, ts, _ = eqx.combine(varied, fixed)
        point = Past.start(equation.t0, equation.x0, 1).latest
        return ts, equation.t0, equation.x0, point, first_marks(equation).times

    last, d_ring = tape.past.count - 1, d_ring or _zeros(tape.past.ring.copies(1))
    reads = len(nodes(equation)), len(tape.marks.passed) - tape.marks.first_delay
    numbers = jnp.full(reads, last)
    owed = Owed(numbers, _zeros(d_ring.take(numbers)), jnp.int32(0), _zeros(equation.t0))
    sweep = Sweep(
        last, *_zeros((varied.equation, equation.t0, equation.x0)), d_ring, _zeros(tape.marks.times), owed
    )
    sweep, d_ts = lax.scan(output, sweep, (ts, tape.sources, d_xs), reverse=True)
    sweep = sweep.flush()
    (d_start,) = jax.vjp(start, varied)[1](
        (d_ts, sweep.t, sweep.x, sweep.ring.take(jnp.int32(0)), sweep.marks)
    )
    return d_start._replace(equation=jax.tree.map(jnp.add, d_start.equation, sweep.equation))


def _reverse_step(varied: Problem, fixed: Problem, tape: Tape, sweep: Sweep) -> Sweep:
    sweep = sweep.flush()
    (t, end), polynomial = tape.past.ring.take(sweep.number).copies(1)
    passed, advanced, crossing, added = jax.tree.map(lambda y: take(y, sweep.number), tape.log)
    past, marks = tape.past._replace(count=sweep.number), replace(tape.marks, passed=passed)
    shortest = resolution(t, eqx.combine(varied, fixed).ts)

    def replay(equation: Equation, t: Array, x: Array, mark: Array, nudge: Pieces) -> Any:
        stretch = Stretch.between(eqx.combine(equation, fixed.equation), marks, shortest)
        step, reading = stretch.step(past, t, x, end, sweep.owed.numbers[0], nudge)
        piece = Pieces(jnp.stack([t, end]), step.polynomial)
        t1, x1 = stretch.follow(step, piece, crossing, mark)
        return (jnp.where(advanced, t1, t), jnp.where(advanced, x1, x), piece), reading.index

    nudge = _zeros(sweep.owed.pieces)
    mark = take(marks.times, crossing.mark)
    _, vjp, read = jax.vjp(replay, varied.equation, t, polynomial[0], mark, nudge, has_aux=True)
    d_after = sweep.t + take(sweep.marks, added), sweep.x, sweep.ring.take(sweep.number)
    d_equation, d_t, d_x, d_mark, d_read = vjp(d_after)
    d_equation = jax.tree.map(jnp.add, sweep.equation, d_equation)
    owed = Owed(read, d_read, crossing.mark, d_mark)
    return Sweep(sweep.number - 1, d_equation, d_t, d_x, sweep.ring, sweep.marks, owed)


def _deposit(arrays: Any, index: Int[Array, ""], rows: Any) -> Any:
    return jax.tree.map(lambda array, row: put(array, index, take(array, index) + row), arrays, rows)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)
