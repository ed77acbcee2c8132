"""The PID controller and the Smith predictor."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from .. import checks
from ..results import JaxdelayError, is_traced
from .basis import Kernel, Legendre
from .controller import Compensator, Controller, as_controller, classical_controller, unwrapped
from .plant import DelaySystem, on_host, require_plant
from .realisation import Parts

# By default the derivative's filter is this many times faster than the derivative time.
FILTER_RATIO = 10


def pid(
    kp: ArrayLike,
    ki: ArrayLike = 0,
    kd: ArrayLike = 0,
    filter: ArrayLike | None = None,
    *,
    plant: DelaySystem | None = None,
) -> Controller:
    """u = (kp + ki / s + kd s / (filter s + 1)) (r - y).

    Args:
        kp, ki, kd: Each a number, a list with one for each loop from output i to input i, or a matrix.
        filter: The time constant of the derivative's filter, or one for each output. By default it is a
            tenth of the derivative time kd / kp.
        plant: A plant or a fit, which gives the operating point, and on which a sampled law is checked.
    """
    kp, ki, kd = _matrices(kp=kp, ki=ki, kd=kd)
    xp, p = checks.namespace(kp, kd, filter), kp.shape[1]
    if filter is None:
        proportional, derivative = abs(kp).sum(0), abs(kd).sum(0)
        if xp is np and (derivative[proportional == 0] > 0).any():
            raise JaxdelayError("With kp = 0 there is no derivative time to set the filter by. Give filter.")
        lags = (
            xp.where(derivative > 0, derivative / xp.where(proportional > 0, proportional, 1), 1)
            / FILTER_RATIO
        )
    else:
        lags = checks.real_array("filter", filter)
        if lags.shape not in ((), (1,), (p,)):
            raise JaxdelayError(f"filter must be a number or a list of {p}, but has shape {lags.shape}.")
        lags = lags + np.zeros(p)
    filtered = np.arange(p) if is_traced(kd) else np.flatnonzero(kd.any(0))
    lags, read = lags[filtered], np.eye(p)[filtered]
    if not is_traced(lags) and (lags <= 0).any():
        raise JaxdelayError(
            f"filter must be a positive time constant, but is {lags.min():g}. No device can run an "
            "unfiltered derivative. Leave filter out for a tenth of the derivative time."
        )
    peak = kd[:, filtered] / lags
    parts = Parts(kp + peak @ read, ki, (-np.eye(len(read)) / lags, read / lags[:, None], -peak))
    return classical_controller(parts, plant)


def _matrices(**gains: ArrayLike) -> list[Float[Any, "m p"]]:
    """Gains of one shape. A number or a list is a diagonal."""
    arrays = {name: checks.real_array(name, gain) for name, gain in gains.items()}
    shapes = {array.shape * (2 if array.ndim == 1 else 1) for array in arrays.values()} - {()}
    shape = max(shapes, default=(1, 1))
    if len(shapes) > 1 or len(shape) != 2 or 0 in shape:
        found = ", ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise JaxdelayError(
            f"The gains must be numbers, lists of one length or matrices of one shape, but {found}."
        )
    return [array if array.ndim == 2 else array * np.eye(*shape) for array in arrays.values()]


def smith_predictor(plant: DelaySystem, controller: Any) -> Controller:
    """`controller` acting on the outputs as they will be once the plant's dead times have passed.

    With an exact model, the response to a set point is that of the loop without dead time, delayed.

    Args:
        plant: The model, or a fit. It must be stable, and have its delays at the inputs.
        controller: Tuned for the plant without dead time: a `pid`, a python-control system or a static gain.
    """
    plant = _predictable(on_host(require_plant(getattr(plant, "plant", plant))))
    if not isinstance(controller := unwrapped(controller), Controller):
        controller = pid(checks.shaped("The gain", controller, (plant.m, plant.p)))
    primary = on_host(as_controller(controller, plant))
    own = primary.observer and primary.observer.system
    if not primary.classical or (own is not None and own.delayed_input):
        raise JaxdelayError("A Smith predictor goes round a pid, a python-control system or a static gain.")
    primary = replace(primary, plant=plant)
    late = (plant.tau > 0) & plant.Bd.any((1, 2))
    if not late.any():
        return primary
    xp, (m, p), tau, Bd = checks.namespace(primary), primary.K0.shape, plant.tau[late], plant.Bd[late]
    # z' = A z + Σ Bd (u - u(t - tau)) is what the state has yet to gain, so the primary reads y + C z.
    A, C = plant.static[0], plant.output_matrix
    # The integral of C z is a sum of z and of the inputs under way, which leaves the integrators with y
    # alone. They then stop at a limit like any others.
    integrated = primary.Ki @ np.linalg.solve(A.T, C.T).T[list(primary.integral)]
    into = np.eye(plant.n + (own.n if own else 0), plant.n)
    F, out = into @ A @ into.T, (primary.K0 @ C + integrated) @ into.T
    B = np.hstack([np.zeros((len(into), p)), into @ Bd.sum(0)])
    if own is not None:
        rest = np.eye(len(into), own.n, -plant.n)
        F = F + rest @ (own.A @ rest.T + own.B[:, :p] @ C @ into.T)
        B, out = B + rest @ own.B, out + own.C @ rest.T
    system = DelaySystem(F, B, tau=tau, Bd=np.pad(-into @ Bd, ((0, 0), (0, 0), (p, 0))), C=out)
    basis = Legendre(np.unique(tau), 1)
    under_way = np.tensordot((tau >= basis.ends[:, None]) * basis.integrals[:, None], Bd, 1)
    Ku = Kernel(basis, xp.matmul(-integrated, under_way)) if primary.integral else Kernel.zero(m, m)
    return replace(primary, Ku=Ku, observer=Compensator(system, len(primary.integral)))


def _predictable(plant: DelaySystem) -> DelaySystem:
    if is_traced(plant):
        raise JaxdelayError("A Smith predictor's model cannot be traced. Its controller's gains can.")
    if plant.distributed is not None or plant.Ad[plant.tau > 0].any():
        raise JaxdelayError(
            "A Smith predictor removes dead time at the inputs, but this plant's state is delayed. Use lqg."
        )
    poles = np.linalg.eigvals(plant.static[0])
    if poles.real.max() >= -1e-12 * abs(poles).max():
        raise JaxdelayError(
            "A Smith predictor needs a stable plant, since the plant's poles stay in the loop. For an "
            "integrating or unstable plant use lqg, whose predictor has no such fault."
        )
    return plant
