"""What a user passes to `identify` or `learn`, checked and put in the terms of the outputs route."""

from typing import Any, NamedTuple

from .. import checks
from ..data.readings import resolutions
from ..data.resampling import Stretch, even_stretches, loads_as_inputs, stated_hold
from ..learning.layout import distinct_delays
from ..results import JaxdelayError
from ..trajectory import Trajectory

MOST_OUTPUTS, MOST_INPUTS, MOST_ORDER = 8, 8, 32


class Request(NamedTuple):
    """What the user said of a plant, in the log's units. `longest` bounds the delays; `given` lists them."""

    longest: Any
    given: Any
    order: int | None
    delayed_input: bool | None
    setpoint: Any
    open_loop: bool | None

    @classmethod
    def of(
        cls,
        p: int,
        tau: Any,
        max_tau: Any,
        order: int | None,
        delayed_input: bool | None,
        setpoint: Any,
        open_loop: bool | None,
    ) -> Request:
        """For a log with p measured columns."""
        if tau is not None and max_tau is not None:
            raise JaxdelayError("Give tau if the delay is known, or max_tau to look for it, but not both.")
        given, longest = None, None if max_tau is None else checks.delays(max_tau, "max_tau").max()
        if tau is not None:
            given = distinct_delays(tau)
            longest = given[-1]
        order = None if order is None else checks.count("order", order, max(MOST_ORDER, p), least=p)
        setpoint = None if setpoint is None else checks.shaped("setpoint", setpoint, (p,))
        return cls(longest, given, order, delayed_input, setpoint, open_loop)


class Log(NamedTuple):
    """Runs on an even clock. The last `loads` columns of the inputs are measured disturbances."""

    stretches: list[Stretch]
    dt: Any
    hold: bool | None
    loads: int
    resolution: Any  # of each sensor that is coarse, and else zero

    @classmethod
    def of(cls, runs: list[Trajectory]) -> tuple[Log, Any]:
        """The log, and whether traced time stamps were uneven."""
        stretches, dt, uneven = even_stretches([loads_as_inputs(run) for run in runs], 0.0)
        loads = stretches[0].us.shape[1] - runs[0].us.shape[1]
        return cls(stretches, dt, stated_hold(runs), loads, resolutions(runs)), uneven

    @property
    def m(self) -> int:
        return self.stretches[0].us.shape[1] - self.loads

    @property
    def numbers(self) -> int:
        """How many the outputs and the inputs hold."""
        return sum(one.xs.size + one.us.size for one in self.stretches)


def within_limits(run: Trajectory) -> bool:
    loads = 0 if run.loads is None else run.loads.shape[1]
    return run.xs.shape[1] <= MOST_OUTPUTS and 0 < run.us.shape[1] <= MOST_INPUTS - loads


def require_within_limits(run: Trajectory) -> None:
    if not within_limits(run):
        raise JaxdelayError(
            f"A fit from outputs or with loads needs an input, and takes at most {MOST_OUTPUTS} outputs, and "
            f"{MOST_INPUTS} inputs and loads together. Check that xs and us have one row per sample, or "
            "split the plant."
        )
