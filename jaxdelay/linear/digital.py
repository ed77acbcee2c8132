"""An `lqg` controller designed again for its tick.

Holding the input is half a tick of delay, and a sensor read less often is noisier. So the sampled law solves
the discrete problem: the same plant, weights and disturbances, with the cost taken at the ticks.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from ..results import JaxdelayError
from .basis import legendre
from .controller import Controller, priorities
from .discrete import kalman, riccati
from .held import Held, fastest_turning, held
from .plant import equilibria
from .regulated import head_start, with_disturbance

_LEAST_SIZE = 10


class _Regulator(NamedTuple):
    """z[k+1] = F z[k] + G u[k], where z holds the sampled plant's state, each input's past, and the loads.

    `pasts[j]` takes channel j's past values, newest first, to its part of z.
    """

    F: Float[np.ndarray, "d d"]
    G: Float[np.ndarray, "d m"]
    pasts: list[Float[np.ndarray, "ages size"]]
    parts: list[slice]


def redesign(
    controller: Controller, dt: float, effort: float, caution: float
) -> tuple[Any, Any, Any, tuple[Any, ...]]:
    """x_taps, u_taps, Ki and the sampled observer's fields, with these factors on R and on the noise."""
    if controller.plant is None or controller.plant.disturbance is None:
        raise JaxdelayError(
            "This controller has an observer but no plant with a disturbance. Make it with lqg."
        )
    try:
        with np.errstate(over="raise", invalid="raise"):
            return _redesign(controller, dt, effort, caution)
    except np.linalg.LinAlgError, FloatingPointError:
        raise JaxdelayError(
            f"No controller that runs every {dt:g} stabilises this plant: between two ticks a mode grows too "
            "much, or goes unseen. Sample faster."
        ) from None


def _redesign(
    controller: Controller, dt: float, effort: float, caution: float
) -> tuple[Any, Any, Any, tuple[Any, ...]]:
    plant, weights, integral = controller.plant, controller.observer, list(controller.integral)
    assert plant is not None and plant.disturbance is not None and weights is not None
    disturbed, noise, p, m = with_disturbance(plant, plant.disturbance), plant.disturbance, plant.p, plant.m
    model = held(disturbed, dt, _LEAST_SIZE, np.asarray(noise.W))
    d, loads = len(model.F), plant.loads
    H = disturbed.output_matrix @ np.eye(disturbed.n, d)
    L, _ = kalman(model.F, H, model.W, caution * np.asarray(noise.V) / dt)

    F, G, pasts, parts = _regulator(model, m, np.exp(-dt * noise.load_rates), fastest_turning(plant) * dt)
    k, seen = len(F), H @ np.eye(d, len(F))
    F = np.block([[F, np.zeros((k, len(integral)))], [dt * seen[integral], np.eye(len(integral))]])
    G = np.pad(G, ((0, len(integral)), (0, 0)))
    S = G @ np.linalg.solve(effort * weights.R, G.T)
    W = scipy.linalg.block_diag(seen.T @ weights.Q @ seen, weights.integral_weight)
    # Doubling never damps an unstable mode that has no weight at all.
    faint = 1e-14 * (np.abs(W).max() or 1 / np.abs(S).max()) / np.abs(seen).max() ** 2
    W[:k, :k] += faint * seen.T @ seen
    P = riccati(F, S, W)
    # u = -M E[the next z, had u been zero], given the present reading too.
    M = np.linalg.solve(effort * weights.R + G.T @ P @ G, G.T @ P)
    K, direct = M @ F, M[:, :d] @ L + dt * M[:, k:] @ np.eye(p)[integral]
    C, Ki = K[:, :d] - direct @ H, K[:, k:]

    x_taps = np.zeros((2 + max((len(past) for past in pasts[m:]), default=0), m, p + loads))
    u_taps = np.zeros((1 + max(len(past) for past in pasts[:m]), m, m))
    x_taps[0] = np.hstack([direct, K[:, k - loads : k]])
    for j, (past, part) in enumerate(zip(pasts, parts, strict=True)):
        taps = u_taps[:, :, j] if j < m else x_taps[1:, :, p + j - m]
        taps[: len(past)] = past @ K[:, part].T

    # The observer's signals are the outputs, the loads and then the inputs.
    channels = np.r_[:p, np.where(model.channels < m, model.channels + p + loads, model.channels - m + p)]
    A, B, ages = model.F - L @ H, np.hstack([L, model.G]), np.pad(model.ages, (p, 0))
    rest = np.linalg.solve(np.eye(d) - A, B @ np.eye(p + loads + m)[channels])
    _, inputs = equilibria(plant, priorities(weights.Q, controller.integral))
    estimate = rest @ np.vstack([np.eye(p + loads, p), inputs])
    memory = [
        np.outer(past.sum(0), row)
        for past, row in zip(pasts, np.pad(inputs, ((0, loads), (0, 0))), strict=True)
    ]
    bias = Ki @ head_start(P, np.vstack([estimate, *memory, np.zeros((loads, p))]))
    rest = np.vstack([rest, np.pad(bias, ((0, 0), (0, loads + m)))])
    return (
        x_taps,
        u_taps,
        Ki,
        (
            A,
            B,
            C,
            C @ estimate + bias,
            np.zeros((d, p)),
            rest,
            tuple(ages.tolist()),
            tuple(channels.tolist()),
        ),
    )


def _regulator(model: Held, m: int, persistence: Float[np.ndarray, " loads"], turning: float) -> _Regulator:
    """`turning` is the plant's fastest oscillation, in radians per tick."""
    d, loads = len(model.F), len(persistence)
    pasts = [_past(np.unique(model.ages[model.channels == j]), turning) for j in range(m + loads)]
    ends = np.cumsum([d, *(past.shape[1] for past in pasts)])
    parts, size = [slice(*pair) for pair in itertools.pairwise(ends)], ends[-1] + loads
    # The columns are z and then u.
    table, present = np.zeros((size, size + m)), np.r_[size : size + m, ends[-1] : size]
    table[:d, :d], table[ends[-1] :, ends[-1] : size] = model.F, np.diag(persistence)
    for past, part, now in zip(pasts, parts, present, strict=True):
        table[part, part], table[part, now] = past[1:].T @ past[:-1], past[:1].sum(0)
    for column, age, j in zip(model.G.T, model.ages, model.channels, strict=True):
        if age:
            table[:d, parts[j]] += np.outer(column, pasts[j][age - 1])
        else:
            table[:d, present[j]] += column
    return _Regulator(table[:, :size], table[:, size:], pasts, parts)


def _past(read: np.ndarray, turning: float) -> Float[np.ndarray, "ages size"]:
    """An orthonormal basis of an input's past, in which the ages that the plant reads stand alone.

    Between those the optimal gain is smooth, so over a long stretch a few polynomials serve as well as every
    sample (Galerkin's method). The design then costs the same however short the tick.
    """
    pieces = [np.zeros((0, 0))]
    for length in np.diff(read[read > 0], prepend=0) - 1:
        size = int(24 + 0.7 * turning * length)
        nodes = (np.arange(length) + 0.5) / max(length, 1)
        pieces += [
            np.eye(length) if length <= 2 * size else np.linalg.qr(legendre(nodes, size))[0],
            np.ones((1, 1)),
        ]
    return scipy.linalg.block_diag(*pieces)
