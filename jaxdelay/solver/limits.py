"""How many steps a solve may take, and how many it keeps in memory. Both are fixed at compilation."""

from dataclasses import dataclass, replace

import jax

from ..results import JaxdelayError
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
# A plain call grows a store no further than this many numbers.
MOST_NUMBERS = 2**28


@jax.tree_util.register_static
@dataclass(frozen=True)
class Limits:
    """The options of `solve`, and the sizes of the problem that set their defaults."""

    max_steps: int | None
    min_window: int | None
    dense: bool
    states: int = 1
    # The steps that samples of signals and declared jumps will force.
    stops: int = 0
    stores_all: bool = False

    @property
    def steps(self) -> int:
        stored = self.dense or self.stores_all
        return self.max_steps or (
            self._default(STORED_STEPS, STORED_NUMBERS) - 1 if stored else STEPS + self.stops
        )

    @property
    def tape(self) -> int:
        """A ring that holds every step, and the initial point."""
        return _power_of_two(self.steps + 1)

    @property
    def window(self) -> int:
        if self.dense:
            return self.tape
        # A large max_steps hints at short steps.
        hinted = min(self.max_steps or 0, self._default(STORED_STEPS, STORED_NUMBERS))
        wanted = self.min_window or max(hinted, self._default(WINDOW, WINDOW_NUMBERS))
        return min(_power_of_two(wanted), self.tape)

    def check(self) -> None:
        """Refuse a store that no machine should be asked for."""
        rows = self.tape if self.stores_all else self.window
        if rows * self._width > 4 * MOST_NUMBERS:
            raise JaxdelayError(
                f"Keeping {rows:,} steps would take over {8 * rows * self._width / 1e9:.0f} GB of memory. "
                "Lower max_steps or window, or solve in several parts."
            )

    def for_derivatives(self) -> "Limits":
        return replace(self, stores_all=True)

    def grown(self, status: int, more_steps: bool) -> "Limits | None":
        """Limits under which a solve that ended with `status` is worth trying again."""
        if 8 * self.window * self._width > MOST_NUMBERS:
            return None
        if status == SolveStatus.WINDOW_OVERFLOW:
            return replace(self, min_window=8 * self.window)
        if status == SolveStatus.MAX_STEPS and more_steps and self.dense and self.steps < STEPS:
            return replace(self, max_steps=8 * self.tape - 1)
        return None

    @property
    def _width(self) -> int:
        return 2 + (DEGREE + 1) * self.states

    def _default(self, steps: int, numbers: int) -> int:
        forced = min(self.stops, MOST_NUMBERS // 16 // self._width)
        return _power_of_two(max(min(steps, numbers // self._width), FEWEST_STEPS, forced))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
