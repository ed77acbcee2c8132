"""The outputs route under jit, vmap and grad.

The search decides as it goes, so it runs on the host, as a callback whose results have fixed shapes: spare
delays and spare states of the disturbance have no effect. It gives the numbers of a plain call. Their
derivatives in the log's samples come from the host too, for the structure that was chosen.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ..identification.neighbours import MOST_FILTER_STATES
from ..identification.plants import Arrays
from ..identification.selection import MOST_SAMPLES, one_thread
from ..identification.sensitivity import sensitivity
from ..refusals import LearnStatus
from ..results import JaxdelayError, Result
from ..trajectory import Trajectory
from ..validation.caution import Caution
from ..validation.fit import Fit
from .outputs import Identification, Log, Request, as_fit


def identify(
    runs: list[Trajectory], request: Request, judge: Callable[..., Caution] | None = None, numbers: Any = ()
) -> tuple[Fit, Caution]:
    """The fit, and what `judge` makes of its `Identification` and `numbers` on the host."""
    log, uneven = Log.of(runs)
    p, order = runs[0].xs.shape[1], request.order or runs[0].xs.shape[1]
    if sum(len(one.xs) for one in log.stretches) > MOST_SAMPLES:
        raise JaxdelayError(
            f"A traced log of outputs may have up to {MOST_SAMPLES:,} samples. Average it first."
        )
    delays = p * (log.m + log.loads) + 1 if request.given is None else len(request.given)
    empty = _empty(order, p, log.m, log.loads, delays)

    def on_host(slopes: bool, stretches: Any, fixed: Any, bound: Any, numbers: Any) -> Any:
        stretches, (dt, given, setpoint), bound, numbers = jax.tree.map(
            np.asarray, (stretches, fixed, bound, numbers)
        )
        found = Identification(
            log._replace(stretches=stretches, dt=dt),
            request._replace(longest=bound, given=given, order=order, setpoint=setpoint),
        )
        with one_thread():
            values, jacobian = _results(found, empty, slopes)
            if judge and not values["code"]:
                values["caution"] = np.array(judge(found, *numbers), float)
        return _flat(values), jacobian

    def call(slopes: bool, stretches: Any, *rest: Any) -> Any:
        sizes = (
            (len(_flat(empty)),),
            (len(_flat(empty)), slopes * sum(one.xs.size + one.us.size for one in stretches)),
        )
        shapes = tuple(jax.ShapeDtypeStruct(size, float) for size in sizes)
        return jax.pure_callback(
            functools.partial(on_host, slopes), shapes, stretches, *rest, vmap_method="sequential"
        )

    @jax.custom_jvp
    def results(*arguments: Any) -> Any:
        return call(False, *arguments)[0]

    @results.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        values, jacobian = call(True, *primals)
        # The inputs are read as held or as smooth, and the host says which.
        held = unflatten(values)["held"]
        change = [(one.xs, jnp.where(held, one.held, one.us)) for one in tangents[0]]
        return values, jacobian @ ravel_pytree(change)[0]

    unflatten = ravel_pytree(empty)[1]
    fixed = eqxi.nondifferentiable(
        (log.dt, request.given, request.setpoint), name="A fit from outputs, in ts, tau and setpoint,"
    )
    values = unflatten(results(log.stretches, fixed, *jax.lax.stop_gradient((request.longest, numbers))))
    code = jnp.where(uneven, int(LearnStatus.UNEVEN_TRACED), values["code"].astype(np.int32))
    values |= {name: values[name] > 0 for name in ("hold", "disturbed")}
    fit = as_fit(
        values, log.m, order == p, request.delayed_input is not False, Result(code, LearnStatus), runs
    )
    return fit, Caution(*values["caution"])


def _flat(values: Arrays) -> np.ndarray:
    """In the order of `ravel_pytree`."""
    return np.concatenate([np.ravel(values[name]) for name in sorted(values)]).astype(float)


def _empty(n: int, p: int, m: int, loads: int, delays: int) -> Arrays:
    """Each result at its fixed shape. Where the log is refused, these make a plant that does nothing."""
    k, inputs = MOST_FILTER_STATES * p, m + loads
    shapes = {
        "A": (n, n),
        "B": (n, inputs),
        "Ad": (delays, n, n),
        "Bd": (delays, n, inputs),
        "tau": (delays,),
    }
    shapes |= {
        "C": (p, n),
        "A_d": (k, k),
        "B_d": (n, k),
        "C_d": (p, k),
        "W_d": (n + k, n + k),
        "V_d": (p, p),
        "u_op": (inputs,),
    }
    shapes |= {f"±{name}": shape for name, shape in shapes.items()} | {
        "±y_op": (p,),
        "x_op": (n,),
        "residual": (p,),
    }
    shapes |= {"load_rates": (loads,), "held": (inputs,), "caution": (len(Caution._fields),)}
    shapes |= dict.fromkeys(["band", "hold", "disturbed", "misfit", "code"], ())
    return {name: np.zeros(shape) for name, shape in shapes.items()}


def _results(found: Identification, empty: Arrays, slopes: bool) -> tuple[Arrays, np.ndarray]:
    data = slopes * sum(one.xs.size + one.us.size for one in found.log.stretches)
    results, jacobians = (
        {name: value.copy() for name, value in empty.items()},
        {name: np.zeros((data, *value.shape)) for name, value in empty.items()},
    )
    results["code"] += found.status
    if found.estimate is not None and len(found.arrays[0]["tau"]) > len(empty["tau"]):
        results["code"] = np.array(LearnStatus.DELAY_NOT_FOUND)
    elif found.estimate is not None:
        values = found.arrays[0] | found.summary() | {"held": np.array(found.samples.held)}
        # A spare state of the disturbance decays.
        np.fill_diagonal(results["A_d"], -1 / found.samples.time_unit)
        _fill(results, values)
        results["tau"][len(values["tau"]) :] = values["tau"][-1]
        if slopes:
            _fill(jacobians, _jacobians(found))
    return results, np.hstack([jacobians[name].reshape(data, empty[name].size) for name in sorted(empty)]).T


def _fill(tables: Arrays, parts: Arrays) -> None:
    for name, part in parts.items():
        tables[name][(*map(slice, np.shape(part)), ...)] = part


def _jacobians(found: Identification) -> Arrays:
    """Each of the plant's numbers, with the data along a new first axis."""
    assert found.estimate is not None
    (values, slopes), stretches, p = found.arrays, found.log.stretches, found.samples.p
    moved = sensitivity(found.estimate, found.problem, stretches).T
    jacobians = {name: np.tensordot(moved[:, :-1], slope, 1) for name, slope in slopes.items()}
    for name in "W_d", "V_d":
        jacobians[name] += np.multiply.outer(moved[:, -1], values[name])
    # The operating point follows the channels' means.
    eye, count = np.eye(len(found.point.value)), sum(len(one.xs) for one in stretches)
    means = (
        np.vstack([np.tile(part, (len(one.xs), 1)) for one in stretches for part in (eye[:p], eye[p:])])
        / count
    )
    point = means @ found.point.follows_mean.T
    return jacobians | {"x_op": point[:, :p] @ np.linalg.pinv(values["C"]).T, "u_op": point[:, p:]}
