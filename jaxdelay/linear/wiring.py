"""A plant and its controller as one equation, which is how outputs and observers reach the other tools."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from .basis import Kernel
from .controller import Controller, as_controller, count_loads, sensors
from .plant import DelaySystem, on_host


class Wiring(NamedTuple):
    """Σ_k A[k] y(t - [0, *tau][k]), for y = [x; own; e; w; u], without the controller's kernels.

    It is the derivative of the plant's states x, the controller's own and its integrators e, and the
    value of u. The rows of the loads w are zero. The plant's delays come first in `tau`.

    Attributes:
        own, e, w, u: The rows of the identity that pick these from y.
        estimates: `own` for an observer. It is zero for a compensator, whose states follow the errors.
        measured: From y to the columns of the controller's K0.
        shift: The plant's operating point less the controller's, for those columns and then for u.
    """

    tau: Float[Array, " delays"]
    A: Float[Array, "1+delays d d"]
    own: np.ndarray
    estimates: np.ndarray
    e: np.ndarray
    w: np.ndarray
    u: np.ndarray
    measured: Float[Array, "columns d"]
    shift: Float[Array, " columns+m"]

    @classmethod
    def of(cls, plant: DelaySystem, law: Controller) -> Wiring:
        xp, C, read = checks.namespace(plant, law), sensors(law, plant), count_loads(law)
        observer = law.observer and law.observer.system
        sizes = [plant.n, observer.n if observer else 0, len(law.integral), max(plant.loads, read), plant.m]
        x, own, e, w, u = np.split(np.eye(sum(sizes)), np.cumsum(sizes[:-1]))
        measured, tau = xp.vstack([C @ x, w[:read]]), plant.tau
        now, late = x.T @ (plant.A @ x + plant.B @ u), x.T @ (plant.Ad @ x + plant.Bd @ u)
        if plant.E is not None and plant.Ed is not None:
            now, late = now + x.T @ plant.E @ w, late + x.T @ plant.Ed @ w
        now = now + e.T @ measured[np.array(law.integral, int)] - u.T @ (law.K0 @ measured + law.Ki @ e)
        if observer and observer.C is not None:
            signals = xp.vstack([measured, u])
            now += own.T @ (observer.A @ own + observer.B @ signals) - u.T @ observer.C @ own
            if observer.delayed_input or not law.classical:
                tau = xp.concatenate([tau, observer.tau])
                late = xp.concatenate([late, own.T @ (observer.Ad @ own + observer.Bd @ signals)])
        loads = (
            np.zeros(read) if plant.load_op is None or law.load_op is None else plant.load_op - law.load_op
        )
        estimates = own * (not law.classical)
        shift = xp.concatenate([C @ plant.x_op - law.x_op, loads, plant.u_op - law.u_op])
        return cls(tau, xp.concatenate([now[None], late]), own, estimates, e, w, u, measured, shift)

    def steady(self, law: Controller) -> Float[Array, "d columns+m"]:
        """What constant values of the measured columns and of u add to the controller's equations."""
        xp, (m, columns) = checks.namespace(self, law), law.K0.shape
        on_x, on_u = (xp.tensordot(kernel.basis.integrals, kernel.weights, 1) for kernel in (law.K1, law.Ku))
        steady = self.e.T @ np.eye(columns + m)[list(law.integral)]
        steady = steady - self.u.T @ xp.hstack([law.K0 + on_x, np.eye(m) + on_u])
        if law.observer is None:
            return steady
        return steady + self.own.T @ (law.observer.system.B + law.observer.system.Bd.sum(0))


class Augmented(DelaySystem):
    """A plant followed by its controller's states. The first `own` states and delays are the plant's."""

    own: tuple[int, int] = eqx.field(static=True)

    def __init__(self, own: tuple[int, int], *arguments: Any, **options: Any):
        super().__init__(*arguments, **options)
        self.own = own


def own_part(plant: DelaySystem) -> tuple[int, int]:
    """How many of its states and delays are not a controller's."""
    return plant.own if isinstance(plant, Augmented) else (plant.n, len(plant.tau))


def reads_state(plant: DelaySystem, law: Controller) -> bool:
    return law.observer is None and not law.classical and law.K0.shape[-1] == len(law.x_op) == plant.n


def state_feedback(plant: DelaySystem, controller: Any) -> tuple[DelaySystem, Controller]:
    """The same loop, as a plant under feedback of its whole state. The loads stay at rest."""
    law = as_controller(controller, plant)
    if reads_state(plant, law):
        return plant, law
    plant, law = on_host((plant, law))
    wiring, xp = Wiring.of(plant, law), checks.namespace(plant, law)
    (m, d), A = wiring.u.shape, wiring.A
    x, u = slice(d - m - len(wiring.w)), slice(d - m, d)
    into, own = np.eye(x.stop, plant.n), plant.distributed
    augmented = Augmented(
        (plant.n, len(plant.tau)),
        A[0, x, x],
        A[0, x, u],
        tau=wiring.tau,
        Ad=A[1:, x, x],
        Bd=A[1:, x, u] if plant.delayed_input or len(wiring.tau) > len(plant.tau) else None,
        distributed=None if own is None else Kernel(own.basis, into @ own.weights @ into.T),
        C=plant.output_matrix @ into.T,
        x_op=xp.pad(plant.x_op, (0, x.stop - plant.n)),
        u_op=plant.u_op,
    )
    # An observer holds the history of the state itself, so its K1 reads only the loads.
    K1 = None if law.observer is not None else Kernel(law.K1.basis, law.K1.weights @ wiring.measured[:, x])
    return augmented, Controller(-A[0, u, x], K1, law.Ku)
