"""The response of a linear time-delay plant, open loop or under feedback."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, is_traced
from ..signals import Signal
from ..trajectory import Trajectory
from .controller import as_controller, reads_outputs, sensors
from .plant import DelaySystem, on_host, require_plant
from .sampled import SampledController
from .stepping.drive import Computer, Drive
from .stepping.loop import close_loop
from .stepping.problem import Problem
from .stepping.response import respond
from .stepping.sources import changes, source

# At worst a step factorises a dense system of 16 unknowns for each channel.
MOST_CHANNELS = 400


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
    loads: Any = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> Trajectory:
    """The plant's states and total inputs at the times `ts`, to about ten digits of each channel's peak.

    Its outputs are in `ys`. `u`, `disturbance`, `setpoint` and `loads` may each be a constant, a function of
    t, a `Signal`, or an array with a row for each time in `ts`, which is joined by straight lines.

    Args:
        history: The state for t <= ts[0]: a constant, a function of t or a `Signal`. Past inputs are at the
            plant's `u_op`.
        x0: The state at ts[0], where it differs from the end of the history.
        controller: A static gain K with u = -K x, a `Controller` or a `SampledController`.
        u: Adds to the feedback. Without a controller it is the whole input, and is `u_op` by default. A
            sampled controller adds it at each tick, before clipping.
        disturbance: Adds to x'.
        setpoint: What the controller aims for, in the terms that it measures. By default it is its `x_op`.
        loads: The measured disturbances, which are at `load_op` by default and before ts[0].
        max_steps: Room for this many steps. Outside jit and vmap the room grows by itself.
        throw: Whether a failure raises. Otherwise it gives NaN.
    """
    checks.require_doubles("simulate")
    ts = checks.times(ts)
    max_steps = None if max_steps is None else checks.count("max_steps", max_steps, 2**28)
    problem = pose(plant, ts, history, x0, controller, u, disturbance, setpoint, loads, max_steps)
    outputs, result = respond(problem, ts, max_steps)
    xs, us = result.raise_if_failed(outputs) if throw else outputs
    # A trajectory refuses NaN and copies its arrays, so the results are filled in afterwards.
    blank = ts[:1], np.zeros((1, xs.shape[1])), np.zeros((1, us.shape[1]))
    data = Trajectory(*blank, _is_held(problem.drive, ts), **_names(plant, controller))
    ys = None if plant.C is None else xs @ on_host(plant.C).T
    measured = None if problem.drive.loads is None else on_host(problem.drive.loads.values(ts, ts[0]))
    return data.filled(ts=ts, xs=xs, us=us, outputs=ys, loads=measured)


def _names(plant: DelaySystem, controller: Any) -> dict[str, Any]:
    """The controller's names for the channels. Those of what it measures belong to the outputs if need be."""
    names, inputs = (getattr(controller, name, None) for name in ("state_names", "input_names"))
    outputs = names is not None and reads_outputs(controller, plant)
    return {"output_names" if outputs else "state_names": names, "input_names": inputs}


def pose(
    plant: DelaySystem,
    ts: Any,
    history: Any,
    x0: Any,
    controller: Any,
    u: Any = None,
    disturbance: Any = None,
    setpoint: Any = None,
    loads: Any = None,
    max_steps: int | None = None,
) -> Problem:
    """The arguments of `simulate`, checked and put in the integrator's terms."""
    plant, controller = on_host((require_plant(plant), controller))
    if controller is None and setpoint is not None:
        raise JaxdelayError("A setpoint needs a controller to follow it. Pass one, or leave setpoint out.")
    if plant.n + plant.m > MOST_CHANNELS:
        raise JaxdelayError(f"simulate takes up to {MOST_CHANNELS} states and inputs. Use solve for more.")
    computer = None
    if isinstance(controller, SampledController):
        computer = Computer.running(controller, sensors(controller, plant), ts)
    if loads is not None and not plant.loads:
        raise JaxdelayError("The plant has no loads. Give it E or Ed, or pass this as a disturbance.")
    law = as_controller(None if computer else controller, plant)
    loop, entries = close_loop(plant, law, tracking=setpoint is not None and not computer)

    rest, absent = plant.u_op if controller is None else np.zeros(plant.m), (None, np.zeros(0))
    read = functools.partial(source, ts=ts, reach=loop.lags.max(), room=max_steps and max_steps // 4)
    past, past_jumps = read("history", history, origin=plant.x_op)
    added, u_jumps = read("u", rest if u is None else u, origin=rest)
    push, push_jumps = (
        absent if disturbance is None else read("disturbance", disturbance, origin=np.zeros(plant.n))
    )
    aim = computer.law.x_op if computer else law.x_op
    target, target_jumps = absent if setpoint is None else read("setpoint", setpoint, origin=aim)
    loads = plant.load_op if loads is None else loads
    load, load_jumps = absent if loads is None else read("loads", loads, origin=plant.load_op)
    x0 = None if x0 is None else checks.shaped("x0", x0, (plant.n,))
    drive = Drive(past, x0, added, push, target, load, entries, computer, plant.u_op, open=controller is None)

    later = [push_jumps, load_jumps, *([computer.ticks] if computer else [u_jumps, target_jumps])]
    xp = checks.namespace(ts, past_jumps, later)
    # A last short step takes in a tick at the very end.
    span = xp.asarray(xp.maximum(ts[-1] - ts[0], 1e-200) + (1e-6 * computer.law.dt if computer else 0.0))
    jumps = [xp.where(past_jumps < 0, past_jumps, np.inf)]
    jumps += [xp.where((t > 0) & (t < span), t, np.inf) for t in later]
    return Problem(loop, drive, ts[0], span, xp.sort(xp.concatenate(jumps)))


def _is_held(drive: Drive, ts: Float[Array, " times"]) -> bool | None:
    """True if the total input changes only at `ts`, False if it never jumps, else None."""
    u = drive.u.function
    if drive.computer:
        jumps = drive.computer.ticks
    elif drive.open and isinstance(u, Signal) and u.hold:
        jumps = changes(u)
    elif drive.open and not callable(u):
        return True
    else:
        parts = [source for source in (drive.u, drive.setpoint) if source]
        return None if any(part.opaque or getattr(part.function, "hold", False) for part in parts) else False
    if is_traced(jumps, ts):
        return None
    times = ts - ts[0]
    return bool(np.isin(jumps[(jumps > 0) & (jumps < times[-1])], times).all()) or None
