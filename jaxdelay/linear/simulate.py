"""The response of a linear time-delay plant, open loop or under feedback."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, is_traced
from ..signals import Multisine, Signal
from ..trajectory import Trajectory
from .controller import as_controller, require_fit
from .plant import DelaySystem, on_host, require_plant
from .sampled import SampledController
from .stepping.drive import Computer, Drive
from .stepping.loop import close_loop
from .stepping.problem import Problem
from .stepping.response import respond, room_for
from .stepping.sources import Opaque, changes, source

MOST_TICKS = 2**22


def simulate(
    plant: DelaySystem,
    ts: Any,
    history: Any,
    *,
    x0: Any = None,
    controller: Any = None,
    u: Any = None,
    disturbance: Any = None,
    setpoint: Any = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> Trajectory:
    """The plant's states and total inputs at the times `ts`, to about ten digits of each channel's peak.

    `u`, `disturbance` and `setpoint` may each be a constant, a function of t, a `Signal`, or an array with a
    row for each time in `ts`, which is joined by straight lines.

    Args:
        history: The state for t <= ts[0]: a constant, a function of t or a `Signal`. Past inputs are at the
            plant's `u_op`.
        x0: The state at ts[0], where it differs from the end of the history.
        controller: A static gain K with u = -K x, a `Controller` or a `SampledController`.
        u: Adds to the feedback. Without a controller it is the whole input, and is `u_op` by default. A
            sampled controller adds it at each tick, before clipping.
        disturbance: Adds to x'.
        setpoint: The state that the controller aims for, which is its `x_op` by default.
        max_steps: Room for this many steps. Outside jit and vmap the room grows by itself.
        throw: Whether a failure raises. Otherwise it gives NaN.
    """
    checks.require_doubles("simulate")
    ts = checks.times(ts)
    problem = pose(plant, ts, history, x0, controller, u, disturbance, setpoint)
    max_steps = None if max_steps is None else checks.count("max_steps", max_steps, 2**28)
    times = ts - ts[0]
    outputs, result = respond(problem, times, room_for(problem, len(ts), max_steps))
    names = {name: getattr(controller, name, None) for name in ("state_names", "input_names")}
    hold = _is_held(problem, times)
    if throw:
        return Trajectory(ts, *result.raise_if_failed(outputs), hold, **names)
    blank = Trajectory(ts, *(np.zeros(y.shape) for y in outputs), hold, **names)
    return eqx.tree_at(lambda data: (data.xs, data.us), blank, outputs)


def pose(
    plant: DelaySystem,
    ts: Float[Array, " times"],
    history: Any,
    x0: Any,
    controller: Any,
    u: Any = None,
    disturbance: Any = None,
    setpoint: Any = None,
) -> Problem:
    """The arguments of `simulate`, checked and put in the integrator's terms."""
    plant, controller = on_host((require_plant(plant), controller))
    is_open, sampled = controller is None, isinstance(controller, SampledController)
    if is_open and setpoint is not None:
        raise JaxdelayError("A setpoint needs a controller to follow it. Pass one, or leave setpoint out.")
    law = as_controller(None if sampled else controller, plant)
    loop, steady = close_loop(plant, law)
    rest = plant.u_op if is_open else np.zeros(plant.m)

    past, rough = source("history", history, ts, plant.x_op)
    given = {"u": rest if u is None else u, "disturbance": disturbance, "setpoint": setpoint}
    origins = {"u": rest, "disturbance": np.zeros(plant.n), "setpoint": law.x_op}
    found = {
        name: source(name, value, ts, origins[name]) for name, value in given.items() if value is not None
    }
    sources = dict.fromkeys(given) | {name: pair[0] for name, pair in found.items()}
    later = [pair[1] for name, pair in found.items() if name == "disturbance" or not sampled]

    xp = checks.namespace(ts, rough, later)
    span = xp.maximum(ts[-1] - ts[0], 1e-200)
    computer = reference = None
    if sampled:
        require_fit(controller.feedforward.shape, plant)
        computer = Computer(controller, _ticks(ts, controller.dt))
        # A last short step takes in a tick at the very end.
        later, span = [*later, computer.ticks], span + 1e-6 * controller.dt
    elif setpoint is not None:
        blank = np.zeros((len(law.integral), plant.n))
        reference = -steady @ checks.namespace(law).vstack([np.eye(plant.n), blank, law.feedforward])
    jumps = [xp.where(rough < 0, rough, np.inf), *(xp.where((0 < t) & (t < span), t, np.inf) for t in later)]
    x0 = None if x0 is None else checks.shaped("x0", x0, (plant.n,))
    drive = Drive(past, x0, **sources, reference=reference, computer=computer, u_op=plant.u_op, open=is_open)
    return Problem(loop, drive, xp.asarray(span), xp.sort(xp.concatenate(jumps)))


def _ticks(ts: Float[Array, " times"], dt: float) -> Float[np.ndarray, " ticks"]:
    """The controller's times since the start. Those within rounding of an output are moved onto it."""
    if is_traced(ts):
        raise JaxdelayError("A sampled controller needs concrete ts, which set the number of its ticks.")
    times, slack = ts - ts[0], 1e-9 * dt + 4 * np.spacing(np.abs(ts).max())
    if times[-1] / dt > MOST_TICKS:
        raise JaxdelayError(
            f"The controller would tick {times[-1] / dt:.1e} times, and the limit is {MOST_TICKS:,}. Shorten "
            "ts or sample more slowly."
        )
    ticks = dt * np.arange(int((times[-1] + slack) / dt) + 1)
    nearest = times[np.minimum(np.searchsorted(times, ticks - slack), len(times) - 1)]
    return np.where(np.abs(nearest - ticks) <= slack, nearest, ticks)


def _is_held(problem: Problem, times: Float[Array, " times"]) -> bool | None:
    """True if the total input changes only at `times`, False if it never jumps, else None."""
    drive, u = problem.drive, problem.drive.u.function
    if drive.computer is not None:
        jumps = drive.computer.ticks
    elif any(isinstance(f, Opaque) for f in (u, drive.setpoint and drive.setpoint.function)):
        return None
    elif drive.setpoint and getattr(drive.setpoint.function, "hold", False):
        return None
    elif isinstance(u, Multisine) or (isinstance(u, Signal) and not u.hold):
        return False
    elif not drive.open:
        return None if isinstance(u, Signal) else False
    else:
        jumps = changes(u) if isinstance(u, Signal) else np.zeros(0)
    if is_traced(jumps, times):
        return None
    return bool(np.isin(jumps[(jumps > 0) & (jumps < times[-1])], times).all()) or None
