"""The response of a linear time-delay plant, open loop or under feedback."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, Result, Status, is_traced
from ..signals import Multisine, Signal
from ..trajectory import Trajectory
from .controller import Controller, as_controller
from .plant import DelaySystem
from .stepping.loop import Drive, Source, close_loop
from .stepping.march import Schedule, march
from .stepping.past import evaluate
from .stepping.replay import differentiable

MOST_STEPS = 2**22


class SimulationStatus(Status):
    OK = 0
    OUT_OF_STEPS = 1, "The simulation ran out of steps. Pass a larger max_steps."
    NOT_FINITE = (
        2,
        "The simulation reached NaN or infinity. Check that the history, u and the disturbance are finite, "
        "and shorten ts if the loop is unstable.",
    )


class Constant(eqx.Module):
    value: Float[Array, " channels"]

    def __call__(self, t: Any) -> Float[Array, " channels"]:
        return self.value


def _source(name: str, value: Any, ts: Any, origin: Any) -> Source:
    channels = len(origin)
    if not callable(value):
        value = checks.real_array(name, value)
        if name == "history" or value.size in (1, channels):
            value = value.reshape(-1) if value.size == 1 else checks.shaped(name, value, (channels,))
            return Source(Constant(value + np.zeros(channels)), ts[0], origin)
        value = Signal(ts, checks.shaped(name, value, (len(ts), channels)))
    if isinstance(value, Signal):
        return Source(eqx.tree_at(lambda signal: signal.ts, value, value.ts - ts[0]), np.zeros(()), origin)
    return Source(value, ts[0], origin)


def _schedule(ts: Any, drive: Drive) -> Schedule:
    functions = [source.function for source in (drive.history, drive.u, drive.disturbance)]
    xp = checks.namespace(ts, [f.ts for f in functions if isinstance(f, Signal)])
    jumps = [
        xp.where((f.ts < 0) == (k == 0), f.ts, np.inf)
        for k, f in enumerate(functions)
        if isinstance(f, Signal)
    ]
    span = xp.maximum(ts[-1] - ts[0], 1e-200)
    opaque = not all(isinstance(f, Constant | Signal | Multisine) for f in functions)
    clocked = not all(isinstance(f, Constant | Signal) for f in functions)
    jumps = xp.sort(xp.concatenate([np.zeros(0), *jumps]))
    return Schedule(
        xp.asarray(span), jumps, xp.asarray(span / 64 if opaque else np.inf), xp.asarray(clocked * abs(ts[0]))
    )


def _one_at_a_time(function: Any) -> Any:
    closed = eqx.filter_closure_convert(function)
    arrays, rest = eqx.partition(closed, eqx.is_array)
    return jax.custom_batching.sequential_vmap(lambda arrays: eqx.combine(arrays, rest)())(
        jax.lax.stop_gradient(arrays)
    )


@eqx.filter_jit
def _march(
    plant: DelaySystem, controller: Controller, drive: Drive, schedule: Schedule, capacity: int, terms: int
) -> Any:
    def run() -> Any:
        state = march(close_loop(plant, controller), drive, schedule, capacity, terms)
        mesh = jnp.where(jnp.arange(capacity + 1) <= state.count, state.past.mesh, jnp.inf)
        reached = mesh[state.count]
        result = Result.first(
            (~state.finite, SimulationStatus.NOT_FINITE),
            (reached < schedule.span, SimulationStatus.OUT_OF_STEPS),
        )
        return mesh, state.past.series, state.count, result

    return _one_at_a_time(run)


@eqx.filter_jit
def _outputs(
    plant: DelaySystem,
    controller: Controller,
    drive: Drive,
    schedule: Schedule,
    times: Array,
    mesh: Array,
    series: Array,
    count: Array,
    traced: bool,
) -> Any:
    if traced:
        series = differentiable(
            close_loop(plant, controller), drive, jax.lax.stop_gradient(schedule), mesh, series, count
        )
    y = evaluate(mesh, series, times, count)
    xs = jnp.where(times[:, None] == 0, drive.x0, y[:, : plant.n]) + plant.x_op
    return xs, y[:, y.shape[1] - plant.m :] + plant.u_op


def simulate(
    plant: DelaySystem,
    ts: Any,
    history: Any,
    *,
    x0: Any = None,
    controller: Any = None,
    u: Any = None,
    disturbance: Any = None,
    max_steps: int | None = None,
) -> Trajectory:
    """The plant's states and inputs at the times `ts`, starting from `history` at `ts[0]`."""
    checks.require_doubles("simulate")
    ts = checks.times(ts)
    n, m = plant.n, plant.m
    past = _source("history", history, ts, plant.x_op)
    drive = Drive(
        past,
        past(np.zeros(1))[0] if x0 is None else checks.shaped("x0", x0, (n,)) - plant.x_op,
        _source(
            "u",
            0.0 if u is None else u,
            ts,
            plant.u_op if controller is None and u is not None else np.zeros(m),
        ),
        _source("disturbance", 0.0 if disturbance is None else disturbance, ts, np.zeros(n)),
    )
    controller = as_controller(controller, plant)
    schedule = _schedule(ts, drive)
    terms = 16 if len(schedule.jumps) < 200 else 8
    capacity = 2 ** math.ceil(math.log2(max_steps or 2048 + 8 * len(schedule.jumps)))
    while True:
        mesh, series, count, result = _march(plant, controller, drive, schedule, capacity, terms)
        if is_traced(result) or result.code != SimulationStatus.OUT_OF_STEPS or capacity >= MOST_STEPS:
            break
        capacity *= 8
    series = result.raise_if_failed(series)
    traced = is_traced(plant, controller, drive, jax.eval_shape(lambda: 0)) or is_traced(result)
    xs, us = _outputs(plant, controller, drive, schedule, ts - ts[0], mesh, series, count, traced)
    return Trajectory(ts, xs, us)
