"""A classical controller's own states, from one tick to the next."""

import jax.scipy.linalg
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError
from .controller import Controller
from .held import held
from .plant import DelaySystem
from .sampled import SampledObserver


def delay_of(controller: Controller) -> Float[Array, ""] | float:
    """How far its states look back."""
    return 0.0 if controller.observer is None else controller.observer.system.tau.max()


def discretised(
    controller: Controller, dt: float, x_taps: Float[Array, "x_taps m p"], u_taps: Float[Array, "u_taps m m"]
) -> tuple[Float[Array, "_ m p"], Float[Array, "_ m m"], SampledObserver]:
    """The taps with the states' direct term, and the states followed by the last set point.

    It is exact for errors joined by straight lines and inputs that are held, so a filter that is faster than
    the tick becomes a plain difference and never rings.
    """
    xp, (m, p) = checks.namespace(controller), controller.K0.shape
    F, entry, direct, C = np.zeros((0, 0)), np.zeros((0, p)), np.zeros((m, p)), np.zeros((m, 0))
    G, ages, channels = np.zeros((0, 0)), np.zeros(0, int), np.zeros(0, int)
    if controller.observer is not None:
        system = controller.observer.system
        n, C, G = system.n, system.output_matrix, np.zeros((system.n, 0))
        # The errors and their change over the tick as further states (the first-order hold).
        rates = xp.pad(dt * xp.hstack([system.A, system.B[:, :p]]), ((0, 2 * p), (0, p)))
        rates = rates + np.eye(n + 2 * p, k=p) * (np.arange(n + 2 * p) >= n)[:, None]
        flow = (scipy if xp is np else jax.scipy).linalg.expm(rates)[:n]
        F, level, ramp = xp.split(flow, [n, n + p], axis=1)
        # The states are kept less the part that the present error adds, which goes into the taps.
        entry, direct = F @ ramp + level - ramp, C @ ramp
        if system.delayed_input:
            if xp is not np:
                raise JaxdelayError(
                    "A Smith predictor is sampled on the host. Do so outside jit, vmap and grad."
                )
            inputs = DelaySystem(system.A, system.B[:, p:], tau=system.tau, Bd=system.Bd[..., p:])
            _, G, ages, channels, _ = held(inputs, dt, 1)
    n, last = len(F), np.eye(p, len(F) + p, len(F))
    # A past spent at x under u was one without error, in which the integrators supplied that u.
    supplied = controller.Ki @ xp.linalg.pinv(controller.Ki) if controller.integral else np.zeros((m, m))
    bias = xp.hstack([np.zeros((m, p)), -supplied @ (np.eye(m) + u_taps.sum(0))])
    observer = SampledObserver(
        A=xp.pad(xp.hstack([F, -entry]), ((0, p), (0, 0))),
        B=xp.pad(xp.hstack([entry, G]), ((0, p), (0, 0))),
        C=C @ np.eye(n, n + p),
        reference=np.zeros((m, p)),
        steer=last.T,
        rest=xp.vstack([last.T @ np.eye(p, p + m), bias]),
        ages=(0,) * p + tuple(ages.tolist()),
        channels=(*range(p), *(p + channels).tolist()),
    )
    x_taps = xp.pad(
        xp.concatenate([x_taps[:1] + direct, x_taps[1:]]), ((0, int(len(x_taps) < 2)), (0, 0), (0, 0))
    )
    missing = max(ages.max(initial=0) + 1 - len(u_taps), 0)
    return x_taps, xp.pad(u_taps, ((0, missing), (0, 0), (0, 0))), observer
