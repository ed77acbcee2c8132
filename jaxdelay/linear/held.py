"""A continuous plant between the ticks of a controller that holds its inputs."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .discrete import sample_exactly
from .model import LiftedModel
from .plant import DelaySystem
from .resolution import LARGEST_DIMENSION, given_lifting


class Held(NamedTuple):
    """z[k+1] = F z[k] + Σ_j G[:, j] u[k - ages[j], channels[j]] + noise of covariance W.

    z is x and then its lifted history. The inputs' delays are exact: each splits a tick between two values.
    """

    F: Float[np.ndarray, "d d"]
    G: Float[np.ndarray, "d entries"]
    ages: Int[np.ndarray, " entries"]
    channels: Int[np.ndarray, " entries"]
    W: Float[np.ndarray, "d d"]


def fastest_turning(plant: DelaySystem) -> float:
    """An angular frequency above that of any mode which oscillates, or which a delayed state can unsettle."""
    delayed = np.abs(np.linalg.eigvals(np.abs(plant.Ad).sum(0))).max()
    coupled = np.abs(
        np.linalg.eigvals(plant.A[None] + np.array([-1, 0, 1])[:, None, None] * plant.Ad.sum(0)).imag
    )
    spread = (
        0
        if (kernel := plant.distributed) is None
        else np.linalg.norm(kernel.weights) * kernel.basis.span**0.5
    )
    return float(coupled.max() + delayed + spread)


def held(plant: DelaySystem, dt: float, least_size: int, noise: np.ndarray | None = None) -> Held:
    """With at least this many Legendre functions on each piece of history, and this `noise` on x'."""
    free, n = DelaySystem(plant.A, tau=plant.tau, Ad=plant.Ad, distributed=plant.distributed), plant.n
    unit, terms = (
        given_lifting(free, None, (), 1),
        0 if plant.distributed is None else plant.distributed.basis.size,
    )
    wanted = float(max(least_size, terms) + fastest_turning(plant) * unit.widest)
    size = min(wanted, 256, (LARGEST_DIMENSION / n - 1) / unit.x_basis.pieces)
    F = np.asarray(LiftedModel.of(free, given_lifting(free, None, (), max(int(size), 1))).F)
    into = np.eye(len(F), n)
    matrices, lags = np.concatenate([plant.B[None], plant.Bd]), np.append(0, plant.tau) / dt
    delays, channels = np.nonzero(matrices.any(1))
    ages, columns = (lags[delays] + 1e-9).astype(int), into @ matrices[delays, :, channels].T
    intensity = np.zeros_like(F) if noise is None else into @ noise @ into.T
    F, whole, late, W = sample_exactly(F, columns, intensity, dt, 1 + ages - lags[delays])
    return Held(F, np.hstack([late, whole - late]), np.r_[ages, ages + 1], np.tile(channels, 2), W)
