"""The learners in vectorised NumPy, as yardsticks for speed.

They take the safeguards without which the answer is useless on a mechanical plant or a noisy log: a low-pass
filter, smooth windows and principal directions. They are told the widths, the basis size and the form of the
plant, and they check nothing, so they do less than `learn` and `identify`.
"""

import numpy as np
import scipy.linalg
import scipy.ndimage
import scipy.optimize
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


def principal(z, noise):
    """T, which whitens the directions that are 30 times above the noise, and its pseudo-inverse."""
    power, directions = scipy.linalg.eigh(z @ z.T / z.shape[1], noise)
    kept = power > 30**2
    return (directions[:, kept] / power[kept] ** 0.5).T, noise @ directions[:, kept] * power[kept] ** 0.5


def algorithm_1(data, tau, Q, R, initial, size, *, smoothing=0.4, width=0.5, delta=1e-6):
    """The learned gain on z, from evenly spaced samples whose interval divides tau."""
    ts, xs, us = map(np.asarray, (data.ts, data.xs, data.us))
    dt, (m, n) = ts[1] - ts[0], initial.shape
    z, u, noise = lifted(xs, us, dt, tau, size, smoothing)
    T, back = principal(z, noise)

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


def windowed(rows, width, dt):
    """Each row's means over overlapping windows, and those of its derivative."""
    window, slope = bump(width, dt)
    pieces = sliding_window_view(rows, len(window), axis=1)[:, :: max(len(window) // 8, 1)]
    return pieces @ window, -(pieces @ slope)


def paired(data, tau, Q, R, size, *, smoothing=0.4):
    """The gain on z by paired windows: one regression, and SciPy's Riccati solver."""
    dt, n = data.ts[1] - data.ts[0], data.xs.shape[1]
    z, u, noise = lifted(data.xs, data.us, dt, tau, size, max(smoothing, 8 * dt))
    T, back = principal(z, noise)
    means, rates = windowed(np.vstack([T @ z, u]), max(smoothing, 12 * dt), dt)
    F, G = np.hsplit(np.linalg.lstsq(means.T, rates[: len(T)].T)[0].T, [len(T)])
    P = scipy.linalg.solve_continuous_are(F, G, back[:n].T @ Q @ back[:n], R)
    return np.linalg.solve(R, G.T @ P) @ T


def identify(data, tau=None, max_tau=None, *, width=0.5):
    """The delay and [A, Ad, B] by least squares. The delay is scanned for and refined unless it is given."""
    dt, n = data.ts[1] - data.ts[0], data.xs.shape[1]
    rows = np.vstack([data.xs.T, data.us.T])
    smooth, rates = (scipy.signal.oaconvolve(rows, taps[None], "valid", axes=1) for taps in bump(width, dt))
    spline = scipy.ndimage.spline_filter1d(smooth[:n])
    now = np.arange(round((tau or max_tau) / dt) + 4, smooth.shape[1] - 4, max(round(width / dt / 8), 1))

    def fit(tau):
        past = [scipy.ndimage.map_coordinates(row, [now - tau / dt], prefilter=False) for row in spline]
        regressors, targets = np.vstack([smooth[:n, now], past, smooth[n:, now]]).T, rates[:n, now].T
        theta = np.linalg.lstsq(regressors, targets)[0]
        return theta.T, np.square(regressors @ theta - targets).sum()

    if tau is None:
        grid = np.linspace(0.1, 1, 48) * max_tau
        k = np.argmin([fit(lag)[1] for lag in grid[1:-1]])
        tau = scipy.optimize.minimize_scalar(lambda lag: fit(lag)[1], bounds=(grid[k], grid[k + 2])).x
    return tau, fit(tau)[0]


def controller(K, tau, n):
    """The gain on z as a `Controller`, so that it can be costed."""
    weights = K[:, n:].reshape(len(K), -1, n).transpose(1, 0, 2)
    return jd.Controller(K[:, :n], jd.Kernel(jd.Legendre(np.array([tau]), len(weights)), weights))
