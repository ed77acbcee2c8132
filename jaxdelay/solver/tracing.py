"""From the traced functions to an `Equation`, with the signals that `f` reads brought to light.

This is compiled apart from the loop, which takes far longer to compile and is shared by all equations that
trace the same way, whatever the lengths of their signals.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..compiled.programs import Operation
from ..compiled.switches import Switched, is_switch
from ..compiled.traced import Traced, bounded_jit
from ..signals import Signal, segment_name
from .breakpoints import Rough, highest_order
from .functions import Functions
from .problem import Equation

# A network of more delays leaves the kink at the start to the control of the error.
FEW_EDGES = 64
# Switches and events can add any number of marks. They are given as many echoes as this many samples.
MANY_MARKS = 1000


@bounded_jit
def pose(functions: Functions, t0: Float[Array, ""], jumps: Float[Array, " jumps"]) -> Equation:
    f = functions.f
    lookups = _timed_lookups(f)
    samples = _part(f, [slot for lookup, _ in lookups for slot in lookup.inputs[:2]])(t0)
    signals = [Signal(samples[2 * k], samples[2 * k + 1], hold) for k, (_, hold) in enumerate(lookups)]
    reads = _part(f, [lookup.inputs[2] for lookup, _ in lookups])
    shapes = tuple(lookup.takes[2][0] for lookup, _ in lookups)

    # The samples around each read become further arguments, which stay the same during a step.
    block, taken = f.program.block, {lookup.outputs for lookup, _ in lookups}
    inputs = block.inputs + tuple(slot for lookup, _ in lookups for slot in lookup.outputs)
    operations = tuple(operation for operation in block.operations if operation.outputs not in taken)
    rhs = Switched.of(f.cut(block._replace(inputs=inputs, operations=operations), f.program.outputs))
    history, tau = _switched(functions.history), _switched(functions.tau)

    jumps = jnp.sort(jumps)
    beginnings = _beginnings(t0, jumps, history)
    count = functions.delay_count
    marks = sum(map(len, [jumps, beginnings.times[1:], *(signal.ts for signal in signals)]))
    switches = sum(one.size for one in (rhs, history, tau) if isinstance(one, Switched))
    # Only a jump of the state itself needs the steps to end wherever an edge brings it round.
    rough = functions.x0 is not None or functions.neutral or any(functions.resets) or len(jumps) > 0
    rough |= history.size > 0 if isinstance(history, Switched) else getattr(history, "hold", False)
    return Equation(
        rhs=rhs,
        history=history,
        tau=tau,
        sources=functions.sources,
        resets=functions.resets,
        t0=t0,
        x0=functions.start(t0)[None],
        signals=signals,
        reads=reads,
        jumps=jumps,
        beginnings=beginnings,
        read_shapes=shapes,
        directions=functions.directions,
        neutral=functions.neutral,
        tracked=rough or functions.sources is None or count <= FEW_EDGES,
        highest_order=highest_order(marks + MANY_MARKS * bool(switches or functions.resets), count),
    )


def _switched[T](function: Traced | T) -> Switched | T:
    return Switched.of(function) if isinstance(function, Traced) else function


def _timed_lookups(f: Traced) -> list[tuple[Operation, bool]]:
    """The reads of signals at times that are smooth functions of t alone, and whether each is held.

    A step needs only two samples of such a signal. Any other read is a switch like the rest.
    """
    (t, *others), found = f.program.block.inputs, []
    timed, irregular = {t}, set(others)
    for operation in f.program.block.operations:
        inputs, ranks = operation.inputs, [len(shape) for shape, _ in operation.takes]
        moves, regular = not timed.isdisjoint(inputs), irregular.isdisjoint(inputs)
        for hold in False, True:
            # Under vmap the ranks are not those in the name.
            if moves and regular and operation.name == segment_name(hold, *ranks):
                found += [(operation, hold)] * timed.isdisjoint(inputs[:2])
        if not regular or (moves and (operation.bodies or is_switch(operation))):
            irregular.update(operation.outputs)
        elif moves:
            timed.update(operation.outputs)
    return found


def _part(f: Traced, slots: Sequence[int]) -> Traced:
    """Some of the values within `f`, as a function of t."""
    block = f.program.block
    quiet = tuple(operation for operation in block.operations if not operation.acts)
    part = block._replace(inputs=block.inputs[:1], operations=quiet, outputs=tuple(slots))
    return f.cut(part, jax.tree.structure(list(slots)))


def _beginnings(t0: Array, jumps: Array, history: object) -> Rough:
    """The marks in the history, and the initial time, where the state itself may jump."""
    sampled = Rough.of(history) if isinstance(history, Signal) else Rough(jumps[:0], jnp.zeros(0, jnp.int32))
    times, orders = jnp.append(sampled.times, jumps), jnp.pad(sampled.orders, (0, len(jumps)))
    times = jnp.where(times < t0, times, -jnp.inf)
    order = jnp.argsort(lax.stop_gradient(times))
    return Rough(jnp.append(times[order], t0), jnp.pad(orders[order], (0, 1)))
