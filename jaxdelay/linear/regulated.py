"""A plant with the states of its disturbances, which is what an output-feedback controller regulates."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from .. import checks
from .plant import DelaySystem, Disturbance


def with_loads_as_inputs(plant: DelaySystem) -> DelaySystem:
    if plant.E is None:
        return plant
    xp = checks.namespace(plant)
    B, Bd, u_op = (
        xp.hstack([plant.B, plant.E]),
        xp.dstack([plant.Bd, plant.Ed]),
        xp.append(plant.u_op, plant.load_op),
    )
    return DelaySystem(
        plant.A,
        B,
        tau=plant.tau,
        Ad=plant.Ad,
        Bd=Bd,
        distributed=plant.distributed,
        C=plant.C,
        x_op=plant.x_op,
        u_op=u_op,
    )


def with_disturbance(plant: DelaySystem, disturbance: Disturbance) -> DelaySystem:
    """The plant followed by its shaping filter, with the loads as further inputs."""
    xp, n, k = checks.namespace(plant, disturbance), plant.n, len(disturbance.A)
    plant, into = with_loads_as_inputs(plant), np.eye(n + k, n)
    A = xp.block([[plant.A, disturbance.B], [np.zeros((k, n)), disturbance.A]])
    Ad, Bd = into @ plant.Ad @ into.T, into @ plant.Bd if plant.delayed_input else None
    return DelaySystem(
        A, into @ plant.B, tau=plant.tau, Ad=Ad, Bd=Bd, C=xp.hstack([plant.output_matrix, disturbance.C])
    )


def head_start(P: Float[Any, "d d"], target: Float[Any, "d-integrators p"]) -> Float[Array, "integrators p"]:
    """Where the integrators, which come last in the value P, should settle as the state moves to `target`.

    It is the offset that makes the cost of a step in the set point least.
    """
    k = len(target)
    return -checks.namespace(P, target).linalg.solve(P[k:, k:], P[k:, :k] @ target)
