"""The reverse sweep: the transpose of each step in turn, from the last to the first."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import unvmap_max
from jax import lax
from jaxtyping import Array, Float, Int

from ..compiled.buffers import put, take
from ..signals import Segment
from .breakpoints import Marks
from .past import Past, Pieces
from .problem import Equation, Problem
from .state import Entry
from .step import Memory, advance, finish, nodes
from .stretch import Stretch


class Tape(NamedTuple):
    """All that a solve did."""

    past: Past
    marks: Marks
    log: Entry
    # The piece that gave each output, and how many outputs were reached.
    sources: Int[Array, " outputs"]
    done: Int[Array, ""]


class Cotangents(NamedTuple):
    """Those of the outputs, of the pieces if they are kept, and of the events' times and states."""

    xs: Float[Array, "outputs n"]
    ring: Pieces | None
    events: tuple[Float[Array, " events"], Float[Array, "events n"]] | None


class Owed(NamedTuple):
    """The cotangents of what one step read. As in `Past`, they are written at the start of the next."""

    numbers: Int[Array, "reads delays"]
    pieces: Pieces
    mark_index: Int[Array, ""]
    mark: Float[Array, ""]


class Sweep(NamedTuple):
    """The cotangents of all that is known after piece `number`."""

    number: Int[Array, ""]
    equation: Equation
    samples: list[Segment]
    t: Float[Array, ""]
    x: Float[Array, "1 n"]
    ring: Pieces
    marks: Float[Array, " marks"]
    owed: Owed

    def flush(self, sources: Int[Array, " delays"] | None) -> Sweep:
        numbers, (span, polynomial) = self.owed[:2]
        if sources is None:
            ring = _deposit_each(self.ring, numbers, self.owed.pieces)
        else:
            polynomials = self.ring.polynomial.at[numbers, :, :, sources].add(polynomial[..., 0])
            ring = Pieces(self.ring.span.at[numbers].add(span), polynomials)
        return self._replace(ring=ring, marks=_deposit(self.marks, *self.owed[2:]))


def pull_back(varied: Problem, fixed: Problem, tape: Tape, cotangents: Cotangents) -> Problem:
    """The cotangent of the leaves `varied`."""
    equation, ts, *_ = eqx.combine(varied, fixed)

    d_xs = jnp.where(jnp.arange(len(ts))[:, None] < tape.done, cotangents.xs, 0)
    d_ring, window = cotangents.ring, len(tape.past.ring.span)
    # A step without an event owes the row after the last.
    d_events = jax.tree.map(lambda y: jnp.concatenate([y, jnp.zeros_like(y[:1])]), cotangents.events)

    def output(d_ring: Pieces, item: tuple[Array, Array, Array]) -> tuple[Pieces, Array]:
        t, source, d_x = item
        d_piece, d_t = jax.vjp(Pieces.__call__, tape.past.ring.take(source).copies(1), t)[1](d_x[None])
        return _deposit(d_ring, source, d_piece), d_t

    def start(varied: Problem) -> tuple[Any, ...]:
        equation, ts, *_ = eqx.combine(varied, fixed)
        point = Past.start(equation.t0, equation.x0, 1, equation.stepper.degree).latest
        return ts, _samples(equation), equation.t0, equation.x0, point, equation.first_marks(window).times

    d_ring, d_ts = lax.scan(output, d_ring or _zeros(tape.past.ring.copies(1)), (ts, tape.sources, d_xs))
    last = tape.past.total - 1
    numbers = jnp.full((len(nodes(equation)) + bool(equation.guards), equation.delay_count), last)
    owed = Owed(numbers, _zeros(d_ring.take(numbers, equation.sources)), jnp.int32(0), _zeros(equation.t0))
    d_equation, d_samples, d_t, d_x = _zeros((varied.equation, _samples(equation), equation.t0, equation.x0))
    # Under vmap all members count down from the longest run, so that JAX need not copy their buffers.
    sweep = Sweep(unvmap_max(last), d_equation, d_samples, d_t, d_x, d_ring, _zeros(tape.marks.times), owed)
    sweep = lax.while_loop(
        lambda s: s.number > 0, lambda s: _reverse_step(varied, fixed, tape, d_events, s), sweep
    )
    sweep = sweep.flush(equation.sources)
    (d_start,) = jax.vjp(start, varied)[1](
        (d_ts, sweep.samples, sweep.t, sweep.x, sweep.ring.take(jnp.int32(0)), sweep.marks)
    )
    return d_start._replace(equation=jax.tree.map(jnp.add, d_start.equation, sweep.equation))


def _reverse_step(varied: Problem, fixed: Problem, tape: Tape, d_events: Any, sweep: Sweep) -> Sweep:
    problem = eqx.combine(varied, fixed)
    # Beyond its own run a member repeats its last step, on cotangents that are still zero.
    sweep, number = sweep.flush(problem.equation.sources), jnp.minimum(sweep.number, tape.past.total - 1)
    taken = (t, end), polynomial = tape.past.ring.take(number).copies(1)
    passed, advanced, crossing, added, switched = jax.tree.map(lambda y: take(y, number), tape.log)
    modes, cut, row = switched or (None, None, number)
    past, marks = tape.past._replace(total=number), replace(tape.marks, passed=passed)
    stretch = Stretch.between(problem.equation, marks, modes, problem.resolution(t))

    def replay(varied: Equation, segments: list, t: Array, x: Array, mark: Array, nudge: Pieces) -> Any:
        here = stretch._replace(equation=eqx.combine(varied, fixed.equation), segments=segments)
        memory = Memory(past, sweep.owed.numbers[0], nudge)
        step, reading = advance(
            here, memory, t, x, end, taken, lambda size: problem.control.scale(size, size)
        )
        piece = Pieces(jnp.stack([t, end]), step.polynomial)
        x1 = step.x if cut is None else piece(cut.t)
        t1, before, x1, numbers = finish(here, memory, piece, x1, cut, (crossing, mark, problem.instant))
        after = jnp.where(advanced, t1, t), jnp.where(advanced, x1, x), piece, d_events and (t1, before[0])
        return after, jnp.concatenate([reading.numbers, numbers])

    # Whatever the step takes from a long array is an input of its own, so its cotangent stays short.
    inputs = stretch.segments, t, polynomial[0], take(marks.times, crossing.mark), _zeros(sweep.owed.pieces)
    _, vjp, read = jax.vjp(replay, varied.equation, *inputs, has_aux=True)
    d_event = jax.tree.map(lambda y: jnp.where(sweep.number == number, take(y, row), 0), d_events)
    d_after = sweep.t + take(sweep.marks, added), sweep.x, sweep.ring.take(sweep.number), d_event
    d_equation, d_segments, d_t, d_x, d_mark, d_read = vjp(d_after)
    d_equation = jax.tree.map(jnp.add, sweep.equation, d_equation)
    d_samples = list(map(_deposit_each, sweep.samples, stretch.rows, d_segments, strict=True))
    owed = Owed(read, d_read, crossing.mark, d_mark)
    return Sweep(sweep.number - 1, d_equation, d_samples, d_t, d_x, sweep.ring, sweep.marks, owed)


def _deposit(arrays: Any, index: Int[Array, ""], rows: Any) -> Any:
    return jax.tree.map(lambda array, row: put(array, index, take(array, index) + row), arrays, rows)


def _deposit_each(arrays: Any, indices: Int[Array, "i j"], rows: Any) -> Any:
    """Add rows at these indices. A loop, unlike a scatter, compiles into the sweep."""
    flat = jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), (indices, rows))
    return lax.scan(lambda arrays, item: (_deposit(arrays, *item), None), arrays, flat)[0]


def _samples(equation: Equation) -> list[Segment]:
    return [Segment(signal.ts, signal.values) for signal in equation.signals]


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)
