"""How many steps a solve may take, and how many it keeps in memory. Both are fixed at compilation."""

import enum
from typing import NamedTuple

from ..results import JaxdelayError, is_traced
from .problem import Equation
from .radau import FEW_STATES, RADAU
from .runge_kutta import DORMAND_PRINCE
from .solution import SolveStatus

STEPS = 2**22
# Where every step is stored, for dense output or a gradient. The store is cleared at each call, so a larger
# one would slow short solves.
STORED_STEPS = 2**14
WINDOW = 2**12
# For many states the defaults shrink to this many numbers, but not below FEWEST_STEPS.
STORED_NUMBERS = 2**21
WINDOW_NUMBERS = 2**18
FEWEST_STEPS = 2**10
# The steps allowed for each sample of a signal and each declared jump, with their echoes.
STEPS_PER_MARK = 8
# No store, and no array of outputs, may hold more than this many numbers. Stores grow to a quarter of it.
MOST_NUMBERS = 2**30
# The most states whose Jacobian is factorised, and the events that are recorded at first.
MOST_STIFF_STATES = 2000
EVENTS = 2**10
# What has no forward derivative, and so no Jacobian.
OPAQUE = "custom_vjp_call", "pure_callback", "io_callback"


class Method(enum.Enum):
    EXPLICIT = "explicit"
    STIFF = "stiff"
    # Explicit until stiffness is noticed. Then the host starts again, or else the program itself.
    NOTICE = "notice"
    BOTH = "both"

    @classmethod
    def of(cls, name: str | None, equation: Equation, fixed_step: bool, abstract: bool) -> Method:
        """`abstract` says that the host will not see the result."""
        n, opaque = equation.x0.size, equation.rhs.function.uses(*OPAQUE)
        if name is None:
            if fixed_step or opaque or n > (FEW_STATES if abstract else MOST_STIFF_STATES):
                return cls.EXPLICIT
            return cls.BOTH if abstract else cls.NOTICE
        if name == "stiff" and opaque:
            raise JaxdelayError(
                'method="stiff" needs the Jacobian of f, which a callback or jax.custom_vjp does not give. '
                "Give that part a jax.custom_jvp."
            )
        if name == "stiff" and n > MOST_STIFF_STATES:
            raise JaxdelayError(
                f'method="stiff" takes up to {MOST_STIFF_STATES:,} states, since its Jacobian is dense, but '
                f'there are {n:,}. Use method="explicit".'
            )
        return cls(name)


class Limits(NamedTuple):
    steps: int
    window: int
    dense: bool
    # What takes the place of `steps` when the solve is differentiated.
    stored_steps: int
    # The numbers that are kept of each step.
    width: int
    method: Method
    states: int
    # How many events are recorded.
    events: int

    @classmethod
    def of(
        cls,
        equation: Equation,
        method: Method,
        max_steps: int | None,
        window: int | None,
        max_events: int | None,
        dense: bool,
    ) -> Limits:
        """The options of `solve`, with defaults that suit the size of the equation."""
        n, stops = equation.x0.size, STEPS_PER_MARK * equation.given_marks
        width = 2 + ((RADAU if method is Method.STIFF else DORMAND_PRINCE).degree + 1) * n
        if is_traced(equation):
            fewest = max(FEWEST_STEPS, min(stops, MOST_NUMBERS // 64 // width))
        else:  # A plain call can start with less, since it grows.
            fewest = max(FEWEST_STEPS // 4, min(stops, 4 * STORED_STEPS, STORED_NUMBERS // width))
        stored = power_of_two(max(min(STORED_STEPS, STORED_NUMBERS // width), fewest))
        # A large max_steps hints at short steps.
        window = window or max(min(WINDOW, WINDOW_NUMBERS // width), fewest, min(max_steps or 0, stored))
        stored_steps = max_steps or stored - 1
        events = max_events or (EVENTS if any(equation.resets) else 1)
        steps = max_steps or (stored_steps if dense else STEPS + stops)
        return cls(steps, window, dense, stored_steps, width, method, n, events)

    @property
    def patience(self) -> int | None:
        """The explicit steps that cost as much as a solve by the stiff formula, if that may be chosen."""
        return 30 * (80 + self.states**2) if self.method in (Method.NOTICE, Method.BOTH) else None

    @property
    def ring(self) -> int:
        """The size of the ring of past steps."""
        return self.tape if self.dense else min(power_of_two(self.window), self.tape)

    @property
    def tape(self) -> int:
        """The size of a ring that holds every step, and the initial point."""
        return power_of_two(self.steps + 1)

    def grown(self, status: int, steps: int, more_steps: bool) -> "Limits | None":
        """Limits under which a solve that ended with `status` after so many steps is worth trying again."""
        if status == SolveStatus.STIFF:
            return self._replace(method=Method.STIFF)
        if status == SolveStatus.WINDOW_OVERFLOW and self._fits(8 * self.ring):
            return self._replace(window=8 * self.ring)
        stored = 8 * (steps + 1) - 1
        if status == SolveStatus.MAX_STEPS and more_steps and steps < STEPS and self._fits(stored):
            return self._replace(steps=max(self.steps, stored), stored_steps=stored)
        return None

    def _fits(self, rows: int) -> bool:
        return rows * self.width <= MOST_NUMBERS // 4


def require_room(rows: int, width: int, what: str, remedy: str) -> None:
    """Refuse an array that no machine should be asked for."""
    if rows * width > MOST_NUMBERS:
        raise JaxdelayError(
            f"Keeping {rows:,} {what} would take {8 * rows * width / 2**30:,.0f} GB of memory, and the limit "
            f"is {8 * MOST_NUMBERS // 2**30} GB. {remedy}, or solve in several parts."
        )


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
