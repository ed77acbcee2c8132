"""`solve` and the signals. The settings are the fastest that `benchmarks.work_precision` finds for 1e-7."""

import functools

import jax
import numpy as np
import scipy.special

import jaxdelay as jd

from ..solver_peers import (
    PROBLEMS,
    compiled_when_called,
    error,
    installed,
    jitcdde,
    ring_of,
    solution,
    tsdynamics,
)
from . import Case, scored, transformed

ALL = "jit", "vmap", "grad"


def solved(problem, tolerance, peers, only=()):
    calls = {"plain": lambda: solution(problem, problem.p, tolerance)}
    for peer, setting in peers.items():
        if installed(peer):
            calls[peer.__name__] = compiled_when_called(peer, problem, *setting)
    calls = {name: scored(call, functools.partial(error, problem)) for name, call in calls.items()}
    return calls | transformed(lambda p: solution(problem, p, tolerance), problem.p, only)


def with_outputs(count):
    return PROBLEMS["Mackey-Glass"]._replace(ts=np.linspace(0, 500, count))


def driven(samples, delay):
    """A held input at 100 Hz, and a delay of so many samples."""
    ts = np.arange(samples) / 100
    u = jd.Signal(ts, np.random.default_rng(samples).normal(size=samples), hold=True)
    return lambda: jd.solve(lambda t, x, lagged, _: u(t) - x - lagged[0] ** 3 / 2, 0, ts, delay / 100).xs


def after_another_length():
    driven(1000, 3.7)()
    return {"plain": driven(1500, 3.7)}


def doses(hidden):
    """A hundred short doses, found in the trace or listed in `jumps`."""
    jumps = np.add.outer(24.0 * np.arange(100), [0, 1 / 12]).ravel() if hidden else None
    pulse = jax.custom_jvp(lambda t: 1.0 * (t % 24 < 1 / 12))
    pulse.defjvps(lambda change, *_: 0 * change)

    def f(t, c, lagged, rate):
        return 1200 * (pulse(t) if hidden else t % 24 < 1 / 12) - rate * (c + lagged[0])

    return lambda rate: jd.solve(f, 0, [0, 2400], 1.7, rate, jumps=jumps, method="explicit", throw=False).xs


def switched():
    found, listed = doses(False), jax.jit(doses(True))
    return {
        "plain": lambda: found(0.05),
        **transformed(found, 0.05),
        "jit with the jumps listed": lambda: listed(0.05),
    }


def mackey_glass(t, x, lagged, beta):
    return beta * lagged[0] / (1 + lagged[0] ** 10) - 0.1 * x


def linearised():
    def gain(beta):
        return jd.linearise(mackey_glass, 1.3, 17, beta).Ad

    return {"plain": lambda: gain(0.2), **transformed(gain, 0.2)}


def exponents():
    def largest(beta):
        return jd.lyapunov_exponents(mackey_glass, 1.2, 17, beta, duration=20_000, count=2)

    return {"plain": lambda: largest(0.2), **transformed(largest, 0.2, ["vmap"])}


def signal(samples):
    rng = np.random.default_rng(0)
    ts, values = np.sort(rng.uniform(size=samples)), rng.normal(size=samples)
    u, t = jd.Signal(ts, values), np.linspace(0, 1, samples)
    return {"plain": lambda: u(t), "numpy.interp": lambda: np.interp(t, ts, values)}


def multisine(samples):
    u, t = jd.multisine(0), np.arange(samples) / 1000
    frequencies = np.asarray(u.frequencies[0])
    return {"plain": lambda: u(t), "NumPy": lambda: 20 * np.sin(t[:, None] * frequencies).sum(1)}


def distributed():
    return {
        "plain": lambda: jd.distributed_delay(2.0, np.exp, nodes=12),
        "SciPy": lambda: scipy.special.roots_legendre(12),
    }


def case(name, problem, *arguments):
    return Case("solve", name, functools.partial(solved, problem, *arguments))


CASES = [
    case("Mackey-Glass", PROBLEMS["Mackey-Glass"], 1.7e-8, {tsdynamics: (1e-10, 3), jitcdde: (1e-9,)}, ALL),
    case("3 states, 2 delays", PROBLEMS["3 states, 2 delays"], 5.6e-10, {tsdynamics: (1e-10, 3)}, ["jit"]),
    case("a state-dependent delay", PROBLEMS["state-dependent"], 1e-8, {jitcdde: (1e-9,)}, ["grad"]),
    case("100 states", PROBLEMS["100 states"], 1.7e-8, {tsdynamics: (1e-12, 1)}, ["grad"]),
    case("1,000 states", ring_of(1000), 1.7e-8, {tsdynamics: (1e-12, 1)}, ALL),
    Case("solve", "100 doses written with %", switched),
    Case("solve", "1 million outputs", lambda: solved(with_outputs(10**6), 1.7e-8, {tsdynamics: (1e-6, 1)})),
    Case("solve", "10 million outputs", lambda: solved(with_outputs(10**7), 1.7e-8, {})),
    Case("solve", "1,500 held samples, after a call with 1,000", after_another_length),
    Case("solve", "100,000 held samples, a delay of 10,000", lambda: {"plain": driven(10**5, 10_000.3)}),
    Case("solve", "1 million held samples, a delay of 10,000", lambda: {"plain": driven(10**6, 10_000.3)}),
    Case("linearise", "Mackey-Glass", linearised),
    Case("lyapunov_exponents", "Mackey-Glass, two over 20,000", exponents),
    Case("Signal", "1 million samples", lambda: signal(10**6)),
    Case("multisine", "100,000 times", lambda: multisine(10**5)),
    Case("distributed_delay", "12 nodes", distributed),
]
