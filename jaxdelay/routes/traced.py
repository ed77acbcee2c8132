"""The outputs route under jit, vmap and grad.

The search decides as it goes, so it runs on the host, as a callback whose results have fixed shapes: spare
delays and spare states of the disturbance have no effect. It gives the numbers of a plain call. Their
derivatives in the log's samples come from the host too, for the structure that was chosen.
"""

import dataclasses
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
from ..identification.selection import MOST_SAMPLES
from ..identification.sensitivity import sensitivity
from ..linear.caution import Caution
from ..linear.evidence import Evidence, from_lists, shapes
from ..linear.plant import with_evidence
from ..refusals import Finding, LearnStatus, Outcome
from ..results import JaxdelayError
from ..trajectory import Trajectory
from ..validation.fit import Fit
from ..validation.terms import MOST_CHANGES
from .fitted import Fitted, as_fit, blank
from .outputs import Identification, one_thread
from .request import Log, Request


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
    empty = blank(order, p, log.m, log.loads, delays, MOST_FILTER_STATES * p)
    empty |= {"held": np.zeros(log.m + log.loads), "outcome": np.zeros(len(Outcome._fields))}
    no_evidence = _blank_evidence(order, p, log.m, 1 + delays + log.m + log.loads)
    empty |= _named("evidence", no_evidence) | _named("caution", Caution())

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
            if judge and not values["outcome"][0]:
                values |= _named("caution", judge(found, numbers))
        return _flat(values), jacobian

    def call(slopes: bool, stretches: Any, *rest: Any) -> Any:
        sizes = (
            (len(_flat(empty)),),
            (len(_flat(empty)), slopes * log.numbers),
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
    result = Finding.first(LearnStatus.UNEVEN_TRACED.when(uneven), Outcome(*values["outcome"]))
    fit = as_fit(values, log.m, order == p, request.delayed_input is not False, result, runs)
    evidence, caution = (
        jax.tree.unflatten(jax.tree.structure(tree), [values[key] for key in _named(name, tree)])
        for name, tree in (("evidence", no_evidence), ("caution", Caution()))
    )
    return dataclasses.replace(fit, plant=with_evidence(fit.plant, evidence)), caution


def _named(name: str, tree: Any) -> Arrays:
    return {f"{name} {k}": np.asarray(leaf, float) for k, leaf in enumerate(jax.tree.leaves(tree))}


def _blank_evidence(n: int, p: int, m: int, delays: int) -> Evidence:
    """For a plant that does nothing."""
    lists = jax.tree.map(
        np.zeros, shapes(n, p, m, delays, MOST_CHANGES), is_leaf=lambda node: isinstance(node, tuple)
    )
    return from_lists(lists | dict.fromkeys(("tick", "duration", "step"), 1.0), p, m)


def _flat(values: Arrays) -> np.ndarray:
    """In the order of `ravel_pytree`."""
    return np.concatenate([np.ravel(values[name]) for name in sorted(values)]).astype(float)


def _results(found: Identification, empty: Arrays, slopes: bool) -> tuple[Arrays, np.ndarray]:
    """The results at their fixed shapes, and their Jacobian, which has no columns without `slopes`."""
    results = {name: value.copy() for name, value in empty.items()}
    jacobians = {name: np.zeros((slopes * found.log.numbers, *value.shape)) for name, value in empty.items()}
    results["outcome"] += np.array(found.finding.outcome)
    if (fitted := found.fitted) is not None and len(fitted.values["tau"]) > len(empty["tau"]):
        results["outcome"] = np.array(LearnStatus.DELAY_NOT_FOUND.when(True))
    elif fitted is not None:
        results["A_d"] /= found.samples.time_unit
        results["tau"] += fitted.values["tau"][-1]
        _fill(
            results,
            fitted.values | {"held": np.array(found.samples.held)} | _named("evidence", found.evidence),
        )
        if slopes:
            _fill(jacobians, _jacobians(found, fitted))
            last = len(fitted.values["tau"]) - 1
            jacobians["tau"][:, last:] = jacobians["tau"][:, [last]]
    return results, np.hstack(
        [one.reshape(len(one), empty[name].size) for name, one in sorted(jacobians.items())]
    ).T


def _fill(tables: Arrays, parts: Arrays) -> None:
    for name, part in parts.items():
        corner: Any = (*map(slice, np.shape(part)), ...)
        tables[name][corner] = part


def _jacobians(found: Identification, fitted: Fitted) -> Arrays:
    """Each of the plant's numbers, with the data along a new first axis."""
    values, stretches, p = fitted.values, found.log.stretches, found.samples.p
    moved = sensitivity(fitted.estimate, found.problem, stretches).T
    jacobians = {name: np.tensordot(moved[:, :-1], slope, 1) for name, slope in fitted.slopes.items()}
    for name in "W_d", "V_d":
        jacobians[name] += np.multiply.outer(moved[:, -1], values[name])
    # The operating point follows the channels' means.
    eye, count = np.eye(len(fitted.point.value)), sum(len(one.xs) for one in stretches)
    means = np.vstack([np.tile(part, (len(one.xs), 1)) for one in stretches for part in (eye[:p], eye[p:])])
    point = means @ fitted.point.follows_mean.T / count
    return jacobians | {"x_op": point[:, :p] @ np.linalg.pinv(values["C"]).T, "u_op": point[:, p:]}
