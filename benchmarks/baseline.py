"""Algorithm 1 in vectorised NumPy, as the yardstick for the learners' speed.

It takes the safeguards without which the answer is useless on a mechanical plant or a noisy log: a low-pass
filter, smooth windows and principal directions. It is told the filter's and the windows' widths and the first
gain, and it checks nothing, so it does less than `learn`. Its Riemann sums run over every sample.
"""

import numpy as np
import scipy.linalg
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.legendre import legvander

import jaxdelay as jd


def legendre(theta, tau, size):
    """Orthonormal Legendre functions on [-tau, 0]."""
    return legvander(2 * theta / tau + 1, size - 1) * np.sqrt((2 * np.arange(size) + 1) / tau)


def bump(width, dt):
    """The quadrature weights of the window (1 - s²)⁴, and of its derivative in time."""
    s = np.linspace(-1, 1, round(width / dt) + 1)
    window = (1 - s * s) ** 4
    return window / window.sum(), -8 * s * (1 - s * s) ** 3 * 2 / (dt * (len(s) - 1)) / window.sum()


def lifted(xs, us, dt, tau, size, smoothing):
    """The filtered z = [x; c_0; ...] and u, one row per channel, and the covariance of z's sensor noise."""
    theta = -dt * np.arange(round(tau / dt) + 1)
    trapezoid = np.r_[dt / 2, np.full(len(theta) - 2, dt), dt / 2]
    taps = np.vstack([theta == 0, trapezoid * legendre(theta, tau, size).T])
    taps = scipy.signal.fftconvolve(taps, bump(smoothing, dt)[0][None], axes=1)
    z = scipy.signal.fftconvolve(xs.T[None], taps[:, None], "valid", axes=2)
    u = scipy.signal.fftconvolve(us.T, taps[:1], "valid", axes=1)
    variance = np.diff(xs.T, 6).var(axis=1) / 924 + 1e-11 * xs.T.var(axis=1)
    return z.reshape(-1, u.shape[1]), u, np.kron(taps @ taps.T, np.diag(variance))


def algorithm_1(data, tau, Q, R, initial, size, *, smoothing=0.4, width=0.5, delta=1e-6):
    """The learned gain on z, from evenly spaced samples whose interval divides tau."""
    ts, xs, us = map(np.asarray, (data.ts, data.xs, data.us))
    dt, (m, n) = ts[1] - ts[0], initial.shape
    z, u, noise = lifted(xs, us, dt, tau, size, smoothing)
    power, directions = scipy.linalg.eigh(z @ z.T / z.shape[1], noise)
    kept = power > 30**2
    T, back = (directions[:, kept] / power[kept] ** 0.5).T, noise @ directions[:, kept] * power[kept] ** 0.5

    # The integrals of ξ⊗ξ, u⊗ξ and d(ξ⊗ξ)/dt over each window, where ξ = T z, as batched products.
    window, slope = bump(width, dt)
    pieces = sliding_window_view(np.vstack([T @ z, u]), len(window), axis=1)[:, :: len(window) // 8]
    pieces, r = pieces.transpose(1, 0, 2), len(T)
    sums = (pieces * window) @ pieces[:, :r].mT
    xx, ux = sums[:, :r], sums[:, r:]
    changes = -((pieces[:, :r] * slope) @ pieces[:, :r].mT)[:, *np.triu_indices(r)]
    span = np.linalg.qr(changes)[0]

    W, K = back[:n].T @ Q @ back[:n], initial @ back[:n]
    for _ in range(50):
        columns = 2 * (R @ (ux + K @ xx)).reshape(len(xx), -1)
        system = np.c_[columns, xx.reshape(len(xx), -1) @ (W + K.T @ R @ K).ravel()]
        system -= span @ (span.T @ system)  # P's columns are the same in every iteration
        K, old = np.linalg.lstsq(system[:, :-1], system[:, -1])[0].reshape(m, r), K
        if np.linalg.norm(K - old) < delta * np.linalg.norm(K):
            break
    return K @ T


def controller(K, tau, n):
    """The gain on z as a `Controller`, so that it can be costed."""
    weights = K[:, n:].reshape(len(K), -1, n).transpose(1, 0, 2)
    return jd.Controller(K[:, :n], jd.Kernel(jd.Legendre(np.array([tau]), len(weights)), weights))
