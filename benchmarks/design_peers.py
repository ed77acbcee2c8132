"""What design and analysis are timed against: other packages, and else NumPy and SciPy.

The baselines that need a finite model use jaxdelay's, which NumPy builds. They are told the basis size.
"""

import importlib.util
import logging
import warnings

import numpy as np
import scipy.linalg
import scipy.optimize

from jaxdelay.linear.lifting import lift
from jaxdelay.linear.resolution import lifting_for


def lifted(plant, size):
    """(F, G, W) for Q = I, and z for the history of ones."""
    lifting = lifting_for(plant, None, size, ())
    F, G = lift(plant, lifting)
    z = np.append(1.0, lifting.x_basis.integrals).repeat(plant.n)
    return F, G, np.diag(np.arange(len(F)) < plant.n) * 1.0, np.append(z, np.zeros(len(F) - len(z)))


def riccati(F, G, W):
    return scipy.linalg.solve_continuous_are(F, G, W, np.eye(G.shape[1]))


def value(F, G, W, K):
    """The closed loop and the value of a static gain."""
    K = K @ np.eye(K.shape[1], len(F))
    loop = F - G @ K
    return loop, scipy.linalg.solve_continuous_lyapunov(loop.T, -W - K.T @ K)


def cost(plant, K, size):
    F, G, W, z = lifted(plant, size)
    loop, P = value(F, G, W, K)
    return z @ P @ z if np.linalg.eigvals(loop).real.max() < 0 else np.inf


def kick_excess(plant, K, size):
    F, G, W, _ = lifted(plant, size)
    kicks = np.eye(len(F), plant.n) @ (plant.B + plant.Bd.sum(0))
    ours, best = (np.vdot(kicks, P @ kicks) for P in (value(F, G, W, K)[1], riccati(F, G, W)))
    return ours / best - 1


def tune(plant, size):
    """BFGS with the exact gradient, from the optimum's K0, for the history of ones."""
    F, G, W, z = lifted(plant, size)

    def objective(gain):
        K = gain.reshape(plant.m, plant.n)
        loop, P = value(F, G, W, K)
        seen = scipy.linalg.solve_continuous_lyapunov(loop, -np.outer(z, z))
        slope = 2 * (K @ seen[: plant.n] - G.T @ P @ seen)[:, : plant.n]
        return (z @ P @ z, slope.ravel()) if np.linalg.eigvals(loop).real.max() < 0 else (np.inf, 0 * gain)

    first = (G.T @ riccati(F, G, W))[:, : plant.n]
    return scipy.optimize.minimize(objective, first.ravel(), jac=True, method="BFGS", tol=1e-8).fun


def response(plant, omega):
    s = 1j * np.atleast_1d(omega)
    lags = np.exp(-s[:, None] * plant.tau)
    A, B = plant.A + np.tensordot(lags, plant.Ad, 1), plant.B + np.tensordot(lags, plant.Bd, 1)
    return np.linalg.solve(s[:, None, None] * np.eye(plant.n) - A, B)


def phase_margin(plant, K):
    """A grid of the loop gain's eigenvalues, and Brent's method at each crossover of gain or of phase."""
    grid = np.geomspace(1e-3, 1e2, 2000)
    on_grid = np.linalg.eigvals(K @ response(plant, grid))

    def crossovers(part):
        def locus(omega, branch):
            gains = np.linalg.eigvals(K @ response(plant, omega))[0]
            return gains[part(gains).argsort()[branch]]

        for cell, branch in np.argwhere(np.diff(np.sort(part(on_grid)) > 0, axis=0))[:16]:
            omega = scipy.optimize.brentq(lambda w, b=branch: part(locus(w, b)), *grid[cell : cell + 2])
            yield locus(omega, branch)

    phases, _ = np.angle(-np.array([*crossovers(lambda L: abs(L) - 1)])), [*crossovers(np.imag)]
    return np.degrees(abs(phases)).min(initial=np.inf)


def critical_delay(A, Ad):
    """For one delay: where a root crosses, z = exp(-s tau) solves a quadratic eigenproblem of size n²."""
    eye, big = np.eye(len(A)), np.eye(A.size)
    constant, linear, quadratic = np.kron(eye, Ad), np.kron(A, eye) + np.kron(eye, A), np.kron(Ad, eye)
    pencil = (
        np.block([[0 * big, big], [-constant, -linear]]),
        np.block([[big, 0 * big], [0 * big, quadratic]]),
    )
    delays = [
        -np.angle(z) % (2 * np.pi) / s.imag
        for z in scipy.linalg.eigvals(*pencil)
        if abs(abs(z) - 1) < 1e-8
        for s in np.linalg.eigvals(A + z * Ad)
        if abs(s.real) < 1e-7 < s.imag
    ]
    return min(delays, default=np.inf)


def _tdscontrol(A, Ad, tau, left, _):
    import tdscontrol

    return tdscontrol.roots(tdscontrol.tds([np.asfortranarray(M) for M in (A, *Ad)], [0, *tau]), left)


def _tdcpy(A, Ad, tau, left, _):
    import tdcpy

    return tdcpy.roots(tdcpy.RDDE(np.stack([A, *Ad], -1), np.append(0, tau)), left)[0]


def _qpmr(A, Ad, tau, left, reach):
    """qpmr takes the determinant's coefficients, which are interpolated here from roots of unity."""
    import qpmr

    n = len(A)
    samples = [np.poly(A + z * Ad[0])[::-1] for z in np.exp(2j * np.pi * np.arange(n + 1) / (n + 1))]
    coefficients = np.fft.fft(samples, axis=0).real / (n + 1)
    coefficients[abs(coefficients) < 1e-14] = 0
    upper = qpmr.qpmr(coefficients, tau * np.arange(n + 1), region=(left, 1, -0.01, reach))[0]
    return np.append(upper, np.conj(upper))


def root_finders(*names):
    """Those that are installed, as (A, Ad, tau, left, reach) -> the roots in that region."""
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    finders = {"tdscontrol": _tdscontrol, "tdcpy": _tdcpy, "qpmr": _qpmr}
    return {name: finders[name] for name in names if importlib.util.find_spec(name)}
