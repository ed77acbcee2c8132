"""What `solve` returns."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .. import checks
from ..compiled.records import record
from ..compiled.traced import bounded_jit
from ..results import JaxdelayError, Result, Status, is_traced
from .past import Pieces


class SolveStatus(Status):
    """The ways in which `solve` can end."""

    SUCCESS = 0, "The solution is complete."
    NON_FINITE = (
        1,
        "The right-hand side, the history or a delay gave a non-finite value (NaN or infinity). Check their "
        "domains and whether the solution blows up. With a fixed step, lower dt.",
    )
    NEGATIVE_DELAY = 2, "A delay is negative, which would read the future. Keep tau at zero or more."
    STEP_COLLAPSED = (
        3,
        "The step size collapsed. The solution may blow up, or the problem may be too stiff for the explicit "
        'method: pass method="stiff". With a fixed step, lower dt.',
    )
    MAX_STEPS = (
        4,
        "The solver reached max_steps before the last output time. Raise max_steps or loosen the tolerances. "
        "If the steps are far shorter than the solution's features, the problem may be stiff: pass "
        'method="stiff".',
    )
    WINDOW_OVERFLOW = (
        5,
        "A delay reaches back over more steps than are kept in memory. Raise window or max_steps, or loosen "
        "the tolerances. If the steps are very short, the problem may be stiff.",
    )
    INVALID_INPUT = (
        6,
        "ts must be finite and must not decrease, dt must be positive, no tolerance may be negative, and "
        "sources must name states.",
    )
    SLIDING_MODE = (
        7,
        "The solution has entered a sliding mode: on both sides of a jump in f it heads straight back, as "
        "under dry friction or a relay. Smooth the jump, as with jnp.tanh(v / small), give the relay a "
        "hysteresis with events, or pass a fixed dt.",
    )
    ENDLESS_EVENTS = (
        8,
        "An event happens again and again in no time (Zeno behaviour), as when a ball comes to rest. Add an "
        "event that stops the solve before, or let the reset move the state clear of the condition.",
    )
    TOO_FEW_NODES = (
        9,
        "A distributed delay has too few nodes for how fast the solution turns. Pass more as nodes to "
        "distributed_delay or feedback: about two for each period within the window.",
    )
    STIFF = 10, 'The problem is stiff. Pass method="stiff".'


@record
class Solution:
    """The states `xs` at the times `ts`. They are NaN from where a failure or an event stopped the solve.

    `stats` counts `num_steps`, of which `num_accepted_steps` advanced, `num_rejected_steps` were tried again
    shorter, and the rest were repeated. `num_breakpoints` counts the steps that ended at a discontinuity, and
    `num_events` the events. `stiff` is 1 if the stiff method was used.

    The events are listed in order: when each happened, the state before its reset, and which it was. Under
    jit or vmap these have `max_events` rows, filled up with NaN and -1.
    """

    ts: Float[Array, " outputs"]
    xs: Float[Array, "outputs n"]
    event_times: Float[Array, " events"]
    event_states: Float[Array, "events n"]
    event_indices: Int[Array, " events"]
    stats: dict[str, Int[Array, ""]]
    result: Result
    _pieces: Pieces | None = field(repr=False)
    _history: Callable[[Array], Array] | Array | None = field(repr=False)
    _reached: Float[Array, ""] | None = field(repr=False)

    def evaluate(self, t: Any) -> Float[Array, "*t n"]:
        """The state at any times up to the last of `ts`, the history included. It needs `dense=True`."""
        if self._pieces is None or self._reached is None:
            raise JaxdelayError("evaluate needs the whole solution. Pass dense=True to solve.")
        if self.xs.ndim > 2:
            raise JaxdelayError("This is a batch of solutions. Use jax.vmap(lambda s: s.evaluate(t))(sol).")
        t = checks.real_array("t", t)
        if not is_traced(t, self.ts) and (t > float(self.ts[-1])).any():
            raise JaxdelayError(
                f"The solution ends at {float(self.ts[-1]):g}, before t = {t.max():g}. Solve for longer."
            )
        return _evaluate(self._pieces, self._history, self._reached, t)


@bounded_jit
def _evaluate(pieces: Pieces, history: Any, reached: Array, t: Array) -> Array:
    def at(t: Array) -> Array:
        starts = pieces.span[:, 0]
        piece = pieces.take(jnp.maximum(jnp.searchsorted(starts, t, side="right") - 1, 0))
        before = history(jnp.where(t < starts[0], t, starts[0])) if callable(history) else history
        return jnp.where(t < starts[0], before, jnp.where(t <= reached, piece(t)[0], jnp.nan))

    return jax.vmap(at)(jnp.ravel(t)).reshape(*jnp.shape(t), -1)
