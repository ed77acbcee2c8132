"""A second integrator to check `simulate` against: SciPy's DOP853 between every pair of breakpoints.

A controller's kernels are expanded in powers of θ, whose moments are integrated as extra states. That drifts,
so it suits low degrees and a few windows only.
"""

import bisect
import itertools

import numpy as np
from scipy.integrate import solve_ivp

import jaxdelay as jd
from jaxdelay.linear.basis import Kernel

NUDGE = 1e-12


def random_plant(rng, tau, n=2, m=1, **point):
    A = rng.normal(size=(n, n)) - np.eye(n)
    Ad, Bd = 0.4 * rng.normal(size=(len(tau), n, n)), rng.normal(size=(len(tau), n, m))
    return jd.DelaySystem(A, rng.normal(size=(n, m)), tau=tau, Ad=Ad, Bd=Bd, **point)


def random_kernel(rng, ends, size, rows, columns):
    return Kernel(jd.Legendre(np.array(ends), size), 0.3 * rng.normal(size=(len(ends) * size, rows, columns)))


def _pieces(controller):
    """(reads u, near, far, the coefficients of (lag - near)**k) for each piece of each kernel."""
    for reads_u, kernel in enumerate((controller.K1, controller.Ku)):
        size, ends = kernel.basis.size, np.append(0, kernel.basis.ends)
        for near, far in itertools.pairwise(ends if size else []):
            lags = np.linspace(0, far - near, size + 2)[1:-1]
            inverse = np.linalg.inv(np.vander(lags, increasing=True))
            yield reads_u, near, far, np.tensordot(inverse, kernel(-near - lags), 1)


def reference(plant, ts, history, *, x0=None, controller=None, u=None, disturbance=None, jumps=()):
    """(xs, us) from ts[0] = 0. All signals are NumPy functions, which may be rough at `jumps`."""
    n, m = plant.n, plant.m
    law = controller or jd.Controller(np.zeros((m, n)), x_op=plant.x_op)
    pieces = list(_pieces(law))
    sizes = [n, len(law.integral), *(len(c) * c.shape[2] for *_, c in pieces)]
    starts, solutions = [], []

    def signals(t, y):
        x, e, *moments = np.split(y, np.cumsum(sizes)[:-1])
        total = law.u_op - law.K0 @ (x - law.x_op) - law.Ki @ e + (u(t) if u else 0)
        for (*_, c), moment in zip(pieces, moments, strict=True):
            total = total - np.einsum("kij,kj->i", c, moment.reshape(len(c), -1))
        return x, total

    def past(t):
        if t < 0:
            return np.asarray(history(t), float), plant.u_op
        return signals(t, solutions[bisect.bisect(starts, t) - 1](t))

    def slope(t, y, lo, hi):
        t = min(max(t, lo + NUDGE), hi - NUDGE)
        now = x, total = signals(t, y)
        dx = (
            plant.A @ (x - plant.x_op)
            + plant.B @ (total - plant.u_op)
            + (disturbance(t) if disturbance else 0)
        )
        for tau, Ad, Bd in zip(plant.tau, plant.Ad, plant.Bd, strict=True):
            old = past(t - tau) if tau else now
            dx = dx + Ad @ (old[0] - plant.x_op) + Bd @ (old[1] - plant.u_op)
        parts = [dx, (x - law.x_op)[list(law.integral)]]
        for (reads_u, near, far, c), moment in zip(pieces, np.split(y, np.cumsum(sizes))[2:], strict=False):
            k, origin = np.arange(len(c))[:, None], (law.x_op, law.u_op)[reads_u]
            enters, leaves = (
                (past(t - near) if near else now)[reads_u] - origin,
                past(t - far)[reads_u] - origin,
            )
            lower = np.roll(moment.reshape(len(c), -1), 1, axis=0)
            parts.append((k * lower + (k == 0) * enters - (far - near) ** k * leaves).ravel())
        return np.concatenate(parts)

    y = [np.asarray(history(0.0) if x0 is None else x0, float), np.zeros(len(law.integral))]
    nodes, weights = np.polynomial.legendre.leggauss(30)
    for reads_u, near, far, c in pieces:
        lags = (far - near) * (nodes + 1) / 2
        values = np.array([past(-near - lag)[reads_u] for lag in lags]) - (law.x_op, law.u_op)[reads_u]
        y.append(((far - near) / 2 * weights * np.vander(lags, len(c), True).T @ values).ravel())
    y = np.concatenate(y)

    lags = {*plant.tau, *(far for _, _, far, _ in pieces)} - {0.0}
    points = {0.0, *jumps}
    for _ in range(int((ts[-1] - min(points)) / min(lags))):
        points |= {round(t + lag, 13) for t in points for lag in lags if t + lag < ts[-1]}
    for lo, hi in itertools.pairwise([*sorted(t for t in points if 0 <= t < ts[-1]), ts[-1]]):
        if hi - lo > 4 * NUDGE:
            done = solve_ivp(
                slope, (lo, hi), y, "DOP853", args=(lo, hi), rtol=1e-12, atol=1e-13, dense_output=True
            )
            starts.append(lo)
            solutions.append(done.sol)
            y = done.y[:, -1]
    xs, us = zip(*map(past, ts), strict=True)
    return np.array(xs), np.array(us)
