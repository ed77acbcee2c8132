"""Other ways from a log of outputs to a controller: a discrete model in innovation form, then LQG on it."""

import contextlib
import io
from typing import NamedTuple

import numpy as np

from .processes import optimal_law


class Innovations(NamedTuple):
    """x[k+1] = A x + B u + K e and y = C x + e, where e has the covariance V."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    K: np.ndarray
    V: np.ndarray

    def law(self, R):
        A, B, C, K, V = self
        return optimal_law(A, B, C, K @ V @ K.T, V, K @ V, R)


def autoregression(y, u, longest=40):
    """Least squares on the past of all channels, over as many samples as Akaike's criterion likes."""
    p, channels = y.shape[1], np.hstack([y, u])
    past = np.hstack([channels[longest - age : -age] for age in range(1, longest + 1)])
    # One factorisation serves every length.
    triangle = np.linalg.qr(np.hstack([past, y[longest:]]), mode="r")

    def covariance(columns):
        return triangle[columns:, -p:].T @ triangle[columns:, -p:] / len(past)

    columns = min(
        channels.shape[1] * np.arange(1, longest + 1),
        key=lambda columns: len(past) * np.linalg.slogdet(covariance(columns))[1] + 2 * p * columns,
    )
    weights = np.linalg.solve(triangle[:columns, :columns], triangle[:columns, -p:])
    K, B = np.hsplit(np.vstack([one.T for one in weights.reshape(-1, channels.shape[1], p)]), [p])
    C = np.eye(p, len(K))
    return Innovations(np.eye(len(K), k=p) + K @ C, B, C, K, covariance(columns))


def parsim_k(y, u, order, horizon=20):
    """SIPPY's subspace method for logs under feedback. Its default horizon is 20 samples."""
    from sippy_unipi import system_identification

    with contextlib.redirect_stdout(io.StringIO()):
        return system_identification(y.T, u.T, "PARSIM-K", SS_fixed_order=order, SS_f=horizon, SS_p=horizon)


def subspace(y, u, order):
    """With a horizon beyond the longest dead time."""
    model = parsim_k(y, u, order, horizon=40)
    A, B, C, K = map(np.asarray, (model.A, model.B, model.C, model.K))
    x, errors = np.zeros(len(A)), np.empty_like(y)
    for k in range(len(y)):
        errors[k] = y[k] - C @ x
        x = A @ x + B @ u[k] + K @ errors[k]
    return Innovations(A, B, C, K, np.atleast_2d(np.cov(errors[len(y) // 20 :].T)))
