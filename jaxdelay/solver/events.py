"""Events, at which a solve stops or its state is reset."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..compiled.buffers import put
from ..results import JaxdelayError

type RightHandSide = Callable[[Array, Array, Any, Any], Any]


@dataclass(frozen=True)
class Event:
    """Something that happens where `condition(t, x, lagged, args)`, a number, changes sign.

    Attributes:
        reset: A function of the same arguments that gives the state to go on from. None stops the solve.
        direction: 1 if only a rising condition counts, -1 if only a falling one, and 0 for both.
    """

    condition: RightHandSide
    reset: RightHandSide | None = None
    direction: int = 0

    def __post_init__(self) -> None:
        if not callable(self.condition) or not (self.reset is None or callable(self.reset)):
            raise JaxdelayError("An event's condition and reset must be functions of (t, x, lagged, args).")
        if self.direction not in (-1, 0, 1):
            raise JaxdelayError(f"An event's direction must be 1, -1 or 0, but is {self.direction!r}.")


def as_events(events: Any) -> list[Event]:
    events = [] if events is None else list(events) if isinstance(events, list | tuple) else [events]
    if not all(isinstance(event, Event) for event in events):
        raise JaxdelayError("events must be an Event or a list of them, as in Event(condition, reset).")
    return events


class Occurrences(NamedTuple):
    """When events happened, in what state, and which. The last row takes whatever is not to be kept."""

    times: Float[Array, " rows"]
    states: Float[Array, "rows n"]
    indices: Int[Array, " rows"]
    total: Int[Array, ""]

    @classmethod
    def none(cls, t: Array, x: Float[Array, " n"], room: int) -> Occurrences:
        states = jnp.zeros((room + 1, len(x)), x.dtype)
        return cls(jnp.zeros(room + 1, t.dtype), states, jnp.zeros(room + 1, jnp.int32), jnp.int32(0))

    def row(self, event: Int[Array, ""]) -> Int[Array, ""]:
        """Where an event goes. An index of -1 is none."""
        return jnp.where(event < 0, len(self.times) - 1, jnp.minimum(self.total, len(self.times) - 1))

    def add(self, event: Int[Array, ""], t: Array, x: Float[Array, " n"]) -> Occurrences:
        row = self.row(event)
        times, states, indices = (put(*pair) for pair in zip(self, (row,) * 3, (t, x, event), strict=False))
        return Occurrences(times, states, indices, self.total + (event >= 0))
