"""A plant's simulated logs and a controller's true cost, in SciPy alone, to judge the learners."""

import functools
import pickle
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.polynomial import legendre


def _functions(s, size):
    return legendre.legvander(2 * np.asarray(s) - 1, size - 1) * np.sqrt(2 * np.arange(size) + 1)


class Model(NamedTuple):
    """z' = F z + G u, where z holds x and then Legendre series of the past of `channels` of [x, u]."""

    F: np.ndarray
    G: np.ndarray
    ends: np.ndarray
    size: int
    channels: int
    outflows: np.ndarray  # the rows over [z, u] that give [x, u] now and at each of `ends`

    @classmethod
    def of(cls, plant, size, cuts=(), past_inputs=False):
        n, m = plant.B.shape
        spread = plant.distributed
        ends = np.unique(np.round(np.r_[plant.tau, cuts, spread.basis.ends if spread else ()], 6))
        ends, channels = ends[ends > 0], n + m * bool(past_inputs or plant.Bd.any())
        d = n + len(ends) * size * channels
        rows = np.eye(d + m)
        inflow = rows[np.r_[:n, d : d + channels - n]]
        outflows = [rows[np.r_[:n, d : d + m]]]
        model = np.vstack([plant.A @ rows[:n] + plant.B @ rows[d:], np.zeros((d - n, d + m))])
        recent, old = _functions([1.0, 0.0], size + 1)
        norms = np.sqrt(2 * np.arange(size + 1) + 1)
        slope = 2 * legendre.legder(np.diag(norms)) / norms[:-1, None]
        for k, width in enumerate(np.diff(ends, prepend=0)):
            block = slice(n + k * size * channels, n + (k + 1) * size * channels)
            series = rows[block].reshape(size, channels, -1)
            series = np.vstack([series, [(inflow - np.tensordot(recent[:-1], series, 1)) / recent[-1]]])
            model[block] = np.tensordot(slope / width, series, 1).reshape(-1, d + m)
            if spread:
                s, weights = legendre.leggauss(size + 16)
                past = np.tensordot(_functions((s + 1) / 2, size + 1), series[:, :n], 1)
                model[:n] += np.tensordot(
                    weights * width / 2, spread((s + 1) / 2 * width - ends[k]) @ past, 1
                )
            inflow = np.tensordot(old, series, 1)
            outflows.append(np.pad(inflow, ((0, n + m - channels), (0, 0))))
            for tau, Ad, Bd in zip(plant.tau, plant.Ad, plant.Bd, strict=True):
                model[:n] += (abs(tau - ends[k]) < 1e-6) * np.hstack([Ad, Bd])[:, :channels] @ inflow
        return cls(model[:, :d], model[:, d:], ends, size, channels, np.array(outflows))

    def past(self, lag):
        return self.outflows[abs(np.append(0, self.ends) - lag).argmin()]

    def optimum(self, Q, R, decay=0.0):
        W = np.pad(Q, (0, len(self.F) - len(Q)))
        P = scipy.linalg.solve_continuous_are(self.F + decay * np.eye(len(W)), self.G, W, R)
        return np.linalg.solve(R, self.G.T @ P), P

    def gain(self, controller, n):
        """The controller as a gain on z. It may see only the first few of the n states."""
        m, seen = controller.K0.shape
        s, weights = legendre.leggauss(self.size + 16)
        rows = [np.pad(controller.K0, ((0, 0), (0, n - seen)))]
        for end, width in zip(self.ends, np.diff(self.ends, prepend=0), strict=True):
            theta = (s + 1) / 2 * width - end
            kernel = np.dstack([controller.K1(theta), np.zeros((len(s), m, n - seen)), controller.Ku(theta)])
            moments = np.einsum(
                "q,qa,qic->iac", weights * width / 2, _functions((s + 1) / 2, self.size), kernel
            )
            rows.append(moments[..., : self.channels].reshape(m, -1))
        return np.hstack(rows)


@functools.lru_cache(8)
def _optimum(problem):
    model, Q, R = pickle.loads(problem)
    return model.optimum(Q, R)


def true_excess(plant, controller, Q, R, size=10):
    """J/J* - 1, the larger after a kick and from constant histories; inf if the loop is unstable."""
    kernels = [kernel.basis for kernel in (controller.K1, controller.Ku) if kernel.weights.any()]
    observer = controller.observer and controller.observer.system
    cuts = [end for basis in kernels for end in basis.ends] + (list(observer.tau) if observer else [])
    past_inputs = controller.Ku.weights.any() or bool(observer and observer.Bd.any())
    model, n = Model.of(plant, size, cuts, past_inputs), plant.n
    F, G, K, d = model.F, model.G, model.gain(controller, n), len(model.F)
    if observer:
        # The observer reads the first states and the inputs, and starts at zero.
        seen = controller.K0.shape[1]
        B, Bd = (np.insert(part, [seen] * (n - seen), 0, -1) for part in (observer.B, observer.Bd))
        reads = B @ model.past(0) + sum(
            part @ model.past(tau) for part, tau in zip(Bd, observer.tau, strict=True)
        )
        F = np.block([[F, np.zeros((d, observer.n))], [reads[:, :d], observer.A]])
        G, K = np.vstack([G, reads[:, d:]]), np.hstack([K, observer.C])
    if np.linalg.eigvals(F - G @ K).real.max() >= 0:
        # An observer may act at frequencies that so few terms misplace.
        return true_excess(plant, controller, Q, R, 60) if observer and size < 60 else np.inf
    best, P = _optimum(pickle.dumps((model, Q, R)))
    gap = K - best @ np.eye(d, len(F))
    extra = scipy.linalg.solve_continuous_lyapunov((F - G @ K).T, -gap.T @ R @ gap)[:d, :d]
    kicks = np.eye(len(P), n) @ (plant.B + plant.Bd.sum(0))
    piece = np.eye(model.size * model.channels, n)
    constants = np.vstack([np.eye(n), *[piece] * len(model.ends)])
    return max(np.trace(z.T @ extra @ z) / np.trace(z.T @ P @ z) for z in (kicks, constants))


def probed(plant, ts, frequencies, *, gain=None, steps=None, hold=False, disturbance=None):
    """(xs, us) from rest, on even `ts`, under feedback plus sinusoids of these frequencies or held `steps`.

    Without a static `gain`, a gentle controller holds a plant that needs one. `disturbance` has a row for
    each sample, and enters as the inputs would without their delay.
    """
    n, m = plant.B.shape
    model = Model.of(plant, 22)
    F, G, d = model.F, model.G, len(model.F)
    K = np.zeros((m, d)) if gain is None else np.asarray(gain) @ np.eye(n, d)
    if gain is None and np.linalg.eigvals(F).real.max() > -0.05:
        K = model.optimum(0.1 * np.eye(n), np.eye(m), decay=0.1)[0]
    probe = np.sin(ts[:, None, None] * frequencies).sum(-1) if steps is None else steps
    hold, entry = hold or steps is not None, np.eye(d, n) @ (plant.B + plant.Bd.sum(0))
    joint = np.pad(np.hstack([F if hold else F - G @ K, G, entry]), ((0, 2 * m), (0, 0)))
    A, B, E = np.split(scipy.linalg.expm(joint * (ts[1] - ts[0]))[:d], [d, d + m], axis=1)
    pushes = np.zeros((len(ts), d)) if disturbance is None else disturbance @ E.T
    outputs, steady, z = np.vstack([np.eye(n, d), -K]), 0.0, np.zeros(d)
    if hold:
        A, pushes = A - B @ K, pushes + probe @ B.T
    else:
        T, U = scipy.linalg.schur(F - G @ K, output="complex")
        for column, omegas in zip((U.conj().T @ G).T, frequencies, strict=True):
            H = U @ np.stack(
                [scipy.linalg.solve_triangular(1j * w * np.eye(d) - T, column) for w in omegas], 1
            )
            steady, z = steady + (np.exp(1j * ts[:, None] * omegas) @ (outputs @ H).T).imag, z - H.sum(1).imag
    zs = np.empty((len(ts), d))
    for k, push in enumerate(pushes):
        zs[k], z = z, A @ z + push
    ys = steady + zs @ outputs.T
    return ys[:, :n], ys[:, n:] + probe
