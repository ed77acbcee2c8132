"""How many steps a solve may take, and how many it keeps in memory. Both are fixed at compilation."""

from typing import NamedTuple

from ..results import JaxdelayError, is_traced
from .problem import Equation
from .runge_kutta import DEGREE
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


class Limits(NamedTuple):
    steps: int
    window: int
    dense: bool
    # What takes the place of `steps` when the solve is differentiated.
    stored_steps: int
    # The numbers that are kept of each step.
    width: int

    @classmethod
    def of(cls, equation: Equation, max_steps: int | None, window: int | None, dense: bool) -> Limits:
        """The options of `solve`, with defaults that suit the size of the equation."""
        width, stops = 2 + (DEGREE + 1) * equation.x0.size, STEPS_PER_MARK * equation.given_marks
        if is_traced(equation):
            fewest = max(FEWEST_STEPS, min(stops, MOST_NUMBERS // 64 // width))
        else:  # A plain call can start with less, since it grows.
            fewest = max(FEWEST_STEPS // 4, min(stops, 4 * STORED_STEPS, STORED_NUMBERS // width))
        stored = _power_of_two(max(min(STORED_STEPS, STORED_NUMBERS // width), fewest))
        # A large max_steps hints at short steps.
        window = window or max(min(WINDOW, WINDOW_NUMBERS // width), fewest, min(max_steps or 0, stored))
        stored_steps = max_steps or stored - 1
        return cls(
            max_steps or (stored_steps if dense else STEPS + stops), window, dense, stored_steps, width
        )

    @property
    def ring(self) -> int:
        """The size of the ring of past steps."""
        return self.tape if self.dense else min(_power_of_two(self.window), self.tape)

    @property
    def tape(self) -> int:
        """The size of a ring that holds every step, and the initial point."""
        return _power_of_two(self.steps + 1)

    def grown(self, status: int, steps: int, more_steps: bool) -> "Limits | None":
        """Limits under which a solve that ended with `status` after so many steps is worth trying again."""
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


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
