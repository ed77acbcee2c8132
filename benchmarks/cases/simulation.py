"""`simulate`, and controllers in a loop. Errors are against `solve` at 1e-13, as shares of the peak."""

import functools

import equinox as eqx
import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.signal

import jaxdelay as jd

from ..solver_peers import Problem, compiled_when_called, installed, jitcdde
from . import Case, scored, transformed

PROBE = functools.cache(lambda: jd.multisine(0))


def cutting():
    """The cutting plant under its first gain."""
    plant, _, _, gain = jd.examples.cutting()
    return jd.DelaySystem(plant.A - plant.B @ gain, plant.B, tau=plant.tau, Ad=plant.Ad)


def random_plant(n, tau=1.3):
    rng = np.random.default_rng(n)
    A, Ad = rng.normal(size=(2, n, n)) / np.sqrt(n)
    return jd.DelaySystem(A - 1.5 * np.eye(n), rng.normal(size=n), tau=tau, Ad=0.3 * Ad)


def rod(n):
    """Heat flows along n cells. The fastest mode is 4,000 times as fast as the delayed loss."""
    A = 1000 * (np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n))
    return jd.DelaySystem(A, np.eye(n)[0], tau=1.3, Ad=-np.eye(n))


def by_jitcdde(plant, ts):
    def f(x, lagged, _):
        import symengine
        from jitcdde import t

        u = sum(20 * symengine.sin(w * t) for w in PROBE().frequencies[0].tolist())
        return list(plant.A @ x + plant.Ad[0] @ lagged[0] + plant.B[:, 0] * u)

    return compiled_when_called(jitcdde, Problem(f, np.ones(plant.n), ts, list(plant.tau), 0), 1e-9)


def by_scipy(plant, ts, method):
    """The method of steps, one delay at a time."""
    A, Ad, b, frequencies = plant.A, plant.Ad[0], plant.B[:, 0], np.asarray(PROBE().frequencies[0])
    tau, x = plant.tau[0], np.ones(plant.n)
    options = {"method": method, "rtol": 1e-10, "atol": 1e-10, "dense_output": True}
    options |= {"jac": lambda t, x, past: A} if method == "LSODA" else {}

    def f(t, x, past):
        return A @ x + Ad @ past(t - tau) + b * (20 * np.sin(frequencies * t).sum())

    past, xs, starts = (lambda t: np.ones(plant.n)), [], np.arange(0, ts[-1], tau)
    for start, times in zip(starts, np.split(ts, np.searchsorted(ts, starts[1:])), strict=True):
        done = scipy.integrate.solve_ivp(f, (start, min(start + tau, ts[-1])), x, args=(past,), **options)
        past, x = done.sol, done.y[:, -1]
        xs.append(past(times).T)
    return np.vstack(xs)


def by_recursion(plant, us, dt):
    """For a delay of whole samples: exact steps, with the past as Hermite's cubics, one delay at a time."""
    A, Ad, B, n, lag = plant.A, plant.Ad[0], plant.B, plant.n, round(plant.tau[0] / dt)
    flow = scipy.linalg.expm(np.eye(5 * n, k=n) + scipy.linalg.block_diag(A * dt, np.zeros((4 * n, 4 * n))))
    powers = dt * flow[:n, n:].reshape(n, 4, n)
    hermite = np.array([[1, 0, 0, 0], [0, 0, dt, 0], [-6, 6, -4 * dt, -2 * dt], [12, -12, 6 * dt, 6 * dt]])
    poles, modes = np.linalg.eig(flow[:n, :n])
    inverse = np.linalg.inv(modes)
    from_past, from_u = (
        np.einsum("mi,ipj,pq,jk->qkm", inverse, powers, hermite, Ad),
        inverse @ powers[:, 0] @ B,
    )
    # For each interval, the states and the slopes at both its ends.
    past, xs = np.repeat([[[1.0]], [[1.0]], [[0.0]], [[0.0]]], lag, 1) * np.ones(n), [np.ones((1, n))]
    for u in np.split(us[:-1], np.arange(lag, len(us) - 1, lag)):
        past = past[:, : len(u)]
        forcing = np.vstack([inverse @ xs[-1][-1], (past @ from_past).sum(0) + u @ from_u.T])
        x = (
            modes @ [scipy.signal.lfilter([1], [1, -p], g) for p, g in zip(poles, forcing.T, strict=True)]
        ).real.T
        ends = np.stack([x[:-1], x[1:]])
        past = np.concatenate([ends, ends @ A.T + past[:2] @ Ad.T + u @ B.T])
        xs.append(x[1:])
    return np.vstack(xs)


def compared(plant, ts, u, others, only=()):
    def run(A):
        return jd.simulate(eqx.tree_at(lambda plant: plant.A, plant, A), ts, np.ones(plant.n), u=u).xs

    def error(xs):
        def f(t, x, lagged, _):
            return plant.A @ x + plant.Ad[0] @ lagged[0] + plant.B @ u(t)

        exact = jd.solve(f, np.ones(plant.n), ts, plant.tau, rtol=1e-13).xs
        return np.abs(xs - exact).max() / np.abs(exact).max()

    calls = {"plain": lambda: jd.simulate(plant, ts, np.ones(plant.n), u=u).xs, **others}
    return {name: scored(call, error) for name, call in calls.items()} | transformed(run, plant.A, only)


def probed(plant, outputs, peer, only=()):
    ts = np.linspace(0, 20, outputs)
    others = {f"SciPy's {peer}": lambda: by_scipy(plant, ts, peer)}
    if peer is jitcdde:
        others = {"jitcdde": by_jitcdde(plant, ts)} if installed(jitcdde) else {}
    return compared(plant, ts, PROBE(), others, only)


def held(samples, delay, only=()):
    """A held input at 100 Hz, and a delay of so many samples."""
    ts, us = np.arange(samples) / 100, np.random.default_rng(0).normal(size=(samples, 1))
    plant = random_plant(2, delay / 100)
    others = {"SciPy's lfilter": lambda: by_recursion(plant, us, 0.01)}
    return compared(plant, ts, jd.Signal(ts, us, hold=True), others, only)


def after_another_length():
    held(1100, 3)["plain"]()
    return {"plain": held(1500, 3)["plain"]}


def controlled(what):
    plant, Q, R, _ = jd.examples.chatter()
    controller, ts = jd.lqr(plant, Q, R, basis_size=12).controller, np.linspace(0, 20, 2001)
    sampled, law = controller.sample(0.01), jd.feedback(controller)
    state, x = sampled.init(), np.ones(2)

    def f(t, x, lagged, law):
        return plant.A @ x + plant.Ad[0] @ lagged[0] + plant.B @ law(x, lagged)

    calls = {
        "optimal": lambda: jd.simulate(plant, ts, x, controller=controller, u=PROBE()).xs,
        "sampled": lambda: jd.simulate(plant, ts, x, controller=sampled, u=PROBE()).xs,
        "feedback": lambda: jd.solve(f, x, ts, [*plant.tau, *law.tau], law).xs,
        "sample": lambda: controller.sample(1.3e-4),
        "step": lambda: sampled.step(state, x),
        "decay_rate": sampled.decay_rate,
        "cost": lambda: sampled.cost(Q, R, x),
    }
    return {"plain": calls[what]}


ALL = "jit", "vmap", "grad"
CASES = [
    Case("simulate", "cutting, probed, 20,001 outputs", lambda: probed(cutting(), 20_001, jitcdde, ALL)),
    Case("simulate", "cutting, probed, 1 million outputs", lambda: probed(cutting(), 10**6, "DOP853")),
    Case("simulate", "cutting, probed, 10 million outputs", lambda: probed(cutting(), 10**7, "DOP853")),
    Case("simulate", "20 states, probed", lambda: probed(random_plant(20), 2001, jitcdde, ["grad"])),
    Case("simulate", "200 states, probed", lambda: probed(random_plant(200), 2001, "DOP853")),
    Case("simulate", "40 stiff states, probed", lambda: probed(rod(40), 2001, "LSODA")),
    Case("simulate", "1,000 held samples, a delay of 3", lambda: held(1000, 3, ["jit", "grad"])),
    Case("simulate", "1,500 held samples, after a call with 1,100", after_another_length),
    Case("simulate", "100,000 held samples, a delay of 10,000", lambda: held(10**5, 10_000)),
    Case("simulate", "chatter under its optimal controller", lambda: controlled("optimal")),
    Case("simulate", "chatter under that controller at 100 Hz", lambda: controlled("sampled")),
    Case("feedback", "chatter under that controller, in solve", lambda: controlled("feedback")),
    Case("Controller.sample", "10,000 taps", lambda: controlled("sample")),
    *(
        Case(f"SampledController.{method}", "130 taps", functools.partial(controlled, method))
        for method in ("step", "decay_rate", "cost")
    ),
]
