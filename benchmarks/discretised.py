"""The paper's two baselines, which turn the delay into extra states of a discrete-time plant."""

import dataclasses

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view

import jaxdelay as jd


def semi_discretise(plant, dt):
    """(F, G) with z[k+1] = F z[k] + G u[k], where z stacks the last tau/dt samples of x, the newest first.

    Over a step the delayed state is held at its value at the step's end, which gives the paper's 26 states.
    """
    n, d = plant.n, plant.n * round(plant.tau[0] / dt)
    generator = np.pad(np.hstack([plant.A, plant.Ad[0], plant.B]), ((0, n + plant.m), (0, 0)))
    now, delayed, driven = np.hsplit(scipy.linalg.expm(dt * generator)[:n], [n, 2 * n])
    F = np.eye(d, k=-n)
    F[:n, :n] += now
    F[:n, -n:] += delayed
    return F, np.pad(driven, ((0, d - n), (0, 0)))


def dlqr(F, G, Q, R):
    """The model-based gain on z."""
    P = scipy.linalg.solve_discrete_are(F, G, np.pad(Q, (0, len(F) - len(Q))), R)
    return np.linalg.solve(R + G.T @ P @ G, G.T @ P @ F)


def discrete_adp(xs, us, taps, Q, R, initial, cutoff=None, iterations=20):
    """Off-policy policy iteration on samples under a held input, with a quadratic Q-function.

    Returns the last gain on z, and the regression's rank and unknowns. It takes the solution of least norm,
    without the singular values below `cutoff` times the largest.
    """
    xs, us = np.asarray(xs), np.asarray(us)
    z = sliding_window_view(xs, taps, axis=0)[..., ::-1].mT.reshape(len(xs) - taps + 1, -1)
    x, u, d = xs[taps - 1 : -1], us[taps - 1 : -1], z.shape[1]
    stage = ((x @ Q) * x).sum(1) + ((u @ R) * u).sum(1)
    i, j = np.triu_indices(d + len(R))
    K = np.pad(initial, ((0, 0), (0, d - len(Q))))
    for _ in range(iterations):
        now, later = np.hstack([z[:-1], u]), np.hstack([z[1:], -z[1:] @ K.T])
        weights, _, rank, _ = np.linalg.lstsq(
            now[:, i] * now[:, j] - later[:, i] * later[:, j], stage, cutoff
        )
        H = np.zeros((d + len(R),) * 2)
        H[i, j] = weights
        K = np.linalg.solve((H + H.T)[d:, d:], (H + H.T)[d:, :d])
    return K, rank, len(i)


def held(K, n, dt):
    """The gain on z as a sampled controller, which can be costed on the continuous plant."""
    taps = K.reshape(len(K), -1, n).transpose(1, 0, 2)
    return dataclasses.replace(jd.Controller(taps[0]).sample(dt), x_taps=taps)
