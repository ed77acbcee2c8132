"""From a continuous controller to the law that a computer runs."""

from typing import Any

import numpy as np
from jaxtyping import Array

from .. import checks
from ..results import JaxdelayError, is_traced
from .basis import Kernel, gauss
from .caution import BOTH, Attempt, best_safe
from .compensation import delay_of, discretised
from .controller import Controller
from .digital import redesign
from .plant import on_host
from .robustness import SampledPlant
from .sampled import MOST_TAPS, SampledController, SampledObserver, response


def sample(controller: Controller, dt: Any, limits: Any, back_off: bool) -> SampledController:
    """Integrate the kernels exactly against states joined by straight lines and inputs that are held.

    The input really is held, so its term is exact. A rule that only samples Ku can destabilise the loop. An
    `lqg` controller is designed again, for the sampled plant.
    """
    dt = checks.real_array("dt", dt)
    if is_traced(dt, controller.K1.basis, controller.Ku.basis):
        raise JaxdelayError(
            "dt and the controller's window set the number of taps, so they cannot be traced."
        )
    if dt.ndim or dt <= 0:
        raise JaxdelayError(f"dt must be one positive number, but is {dt}.")
    if controller.K0.ndim != 2 or not len(controller.K0):
        raise JaxdelayError(
            f"Only one controller with inputs can be sampled, but K0 has shape {controller.K0.shape}."
        )
    controller, xp = on_host(controller), checks.namespace(controller)
    shared = (
        "feedforward",
        "x_op",
        "u_op",
        "load_op",
        "plant",
        "integral",
        "state_names",
        "input_names",
        "load_names",
    )
    fields = {name: getattr(controller, name) for name in shared}
    fields["low"], fields["high"] = _limits(limits, len(controller.u_op))
    if controller.observer is not None and not controller.classical:
        if xp is not np:
            raise JaxdelayError(
                "An lqg controller is designed again for dt, on the host. Sample"
                " it outside jit, vmap and grad."
            )
        _require_few_taps(float(controller.observer.system.tau.max()), float(dt))
        return _redesigned(controller, float(dt), fields, back_off)
    K0 = controller.K0[None]
    recent, old = _integrals(controller.K1, float(dt))
    x_taps = xp.concatenate([recent, 0 * K0]) + xp.concatenate([K0, old])
    u_taps = xp.add(*_integrals(controller.Ku, float(dt)))
    if controller.classical:
        _require_few_taps(float(delay_of(controller)), float(dt))
        x_taps, u_taps, fields["observer"] = discretised(controller, float(dt), x_taps, u_taps)
    return SampledController(x_taps, u_taps, controller.Ki, dt=float(dt), **fields)


def _redesigned(
    controller: Controller, dt: float, fields: dict[str, Any], back_off: bool
) -> SampledController:
    def law(effort: float, noise: float) -> SampledController:
        x_taps, u_taps, Ki, observer = redesign(controller, dt, effort, noise)
        return SampledController(x_taps, u_taps, Ki, observer=SampledObserver(*observer), dt=dt, **fields)

    evidence = None if controller.plant is None else controller.plant.evidence
    if evidence is None or not back_off or evidence.may_hide_a_mode:
        return law(1, 1)
    sampled = SampledPlant(evidence, dt)

    def attempt(effort: float, noise: float) -> Attempt:
        return Attempt(one := law(effort, noise), sampled.robustness(response(one, sampled.omega)))

    return best_safe(attempt, BOTH)[0]


def _require_few_taps(span: float, dt: float) -> None:
    if span / dt > MOST_TAPS:
        raise JaxdelayError(
            f"A window of {span:g} at dt = {dt:g} needs {span / dt:.1e} taps, and the limit is "
            f"{MOST_TAPS:,}. Sample more slowly."
        )


def _integrals(kernel: Kernel, dt: float) -> tuple[Array, Array]:
    """For each interval of lags, the kernel's integrals against the hats at its recent and its old end."""
    basis, xp = kernel.basis, checks.namespace(kernel)
    span = float(basis.span)
    _require_few_taps(span, dt)
    count = int(np.ceil(span / dt * (1 - 1e-12)))
    edges = np.union1d(dt * np.arange(max(count, 1)), np.minimum(basis.ends, span))
    nodes, weights = gauss(basis.size // 2 + 1)
    lags = edges[:-1, None] + np.diff(edges)[:, None] * nodes
    interval = np.searchsorted(dt * np.arange(count), edges[:-1], side="right") - 1
    share = lags / dt - interval[:, None]
    moments = np.zeros((count, 2, basis.dimension))
    for k, weight in enumerate(weights):
        phi = basis(-lags[:, k]) * (weight * np.diff(edges))[:, None]
        np.add.at(moments, interval, np.stack([1 - share[:, k], share[:, k]], 1)[..., None] * phi[:, None])
    recent, old = xp.tensordot(moments.swapaxes(0, 1), kernel.weights, 1)
    return recent, old


def _limits(limits: Any, m: int) -> tuple[Array, Array]:
    sides = (None, None) if limits is None else limits
    if not hasattr(sides, "__len__") or len(sides) != 2:
        raise JaxdelayError(f"limits must be a pair (low, high), but is {limits!r}.")
    low, high = (
        checks.real_array("limits", default if side is None else side, finite=False)
        for side, default in zip(sides, (-np.inf, np.inf), strict=True)
    )
    if not {low.shape, high.shape} <= {(), (1,), (m,)}:
        raise JaxdelayError(
            f"In limits = (low, high), each must be a number or a list of {m}, one for each input."
        )
    if not is_traced(low, high) and not (low < high).all():
        raise JaxdelayError(
            f"In limits = (low, high), low must lie below high, but they are {low} and {high}."
        )
    return low + np.zeros(m), high + np.zeros(m)
