"""The benchmark problems for `solve`, and the same problems in other Python solvers.

Each solver is a function that compiles a problem and returns `run`, where `run(*setting)` gives the outputs.
The peers come with the optional dependency group `peers`, which needs a C compiler.
"""

import contextlib
import functools
import importlib.util
import tempfile
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxdelay as jd


class Problem(NamedTuple):
    """`f(x, z, p)` and `tau(x)` work on sequences of numbers or symbols, where z[k][i] = x_i(t - tau[k])."""

    f: Callable
    history: np.ndarray
    ts: np.ndarray
    tau: list | Callable
    p: float
    # The same on whole arrays, where that is how one would write it.
    vectorised: Callable | None = None


def mackey_glass(x, z, beta):
    return [beta * z[0][0] / (1 + z[0][0] ** 10) - 0.1 * x[0]]


def epidemic(x, z, rate):
    """Kermack and McKendrick's model with periodic outbreaks."""
    infections, cures = rate * x[0] * z[0][1], x[1]
    return [z[1][1] - infections, infections - cures, cures - z[1][1]]


def ring(x, z, beta):
    """Mackey-Glass units, each coupled to the one before."""
    return [
        beta * z[0][i] / (1 + z[0][i] ** 10) - 0.1 * x[i] + 0.05 * (x[i - 1] - x[i]) for i in range(len(x))
    ]


def ring_on_arrays(x, z, beta):
    before = x[np.arange(len(x)) - 1]
    return beta * z[0] / (1 + z[0] ** 10) - 0.1 * x + 0.05 * (before - x)


def ring_of(states):
    history = np.linspace(0.5, 1.3, states)
    return Problem(ring, history, np.linspace(0, 300, 300), [17.0], 0.2, ring_on_arrays)


PROBLEMS = {
    "Mackey-Glass": Problem(mackey_glass, np.array([1.2]), np.linspace(0, 500, 1000), [17.0], 0.2),
    "3 states, 2 delays": Problem(
        epidemic, np.array([5, 0.1, 1]), np.linspace(0, 100, 1000), [1.0, 10.0], 1.0
    ),
    "100 states": ring_of(100),
    "state-dependent": Problem(
        mackey_glass, np.array([1.2]), np.linspace(0, 500, 1000), lambda x: [15 + x[0]], 0.2
    ),
}


def installed(peer):
    return importlib.util.find_spec(peer.__name__) is not None


def solution(problem, p, tolerance):
    def f(t, x, lagged, p):
        return jnp.asarray((problem.vectorised or problem.f)(x, lagged, p))

    tau = (lambda t, x, _: jnp.array(problem.tau(x))) if callable(problem.tau) else problem.tau
    return jd.solve(f, problem.history, problem.ts, tau, p, rtol=tolerance, atol=tolerance).xs


def error(problem, xs):
    """The largest over all outputs, against `solve` at 1e-14. The peers converge to that run."""
    return np.abs(xs - solution(problem, problem.p, 1e-14)).max()


def tsdynamics(problem):
    """It steps to every output, so its error also depends on how finely those are asked for."""
    from tsdynamics.families.delay import DelaySystem

    n, names = len(problem.history), tuple(f"tau{k}" for k in range(len(problem.tau)))

    class System(DelaySystem):
        params = {"p": problem.p} | dict(zip(names, problem.tau, strict=True))
        dim = n
        _delay_params = names

        @staticmethod
        def _equations(y, t, **params):
            z = [[y(i, t - params[name]) for i in range(n)] for name in names]
            return problem.f([y(i) for i in range(n)], z, params["p"])

    system = System()

    def run(tolerance, finer):
        options = {"dt": problem.ts[1] / finer, "ic": problem.history, "rtol": tolerance, "atol": tolerance}
        return system.run(final_time=problem.ts[-1], **options).y[::finer]

    return run


def jitcdde(problem):
    import jitcdde as library

    y, t, n = library.y, library.t, len(problem.history)
    x = [y(i) for i in range(n)]
    delays = problem.tau(x) if callable(problem.tau) else problem.tau
    z = [[y(i, t - tau) for i in range(n)] for tau in delays]
    known = {"max_delay": 20.0} if callable(problem.tau) else {"delays": delays}
    system = library.jitcdde(problem.f(x, z, problem.p), n=n, verbose=False, **known)
    # It builds with setuptools, which would read this project's pyproject.toml.
    with warnings.catch_warnings(action="ignore"), contextlib.chdir(tempfile.gettempdir()):
        system.compile_C(simplify=False)

    def run(tolerance):
        system.purge_past()
        system.constant_past(problem.history)
        system.set_integration_parameters(rtol=tolerance, atol=tolerance, first_step=1e-3, min_step=1e-14)
        # Its cheapest way to put the kink at the start into the history.
        system.adjust_diff(1e-9)
        with warnings.catch_warnings(action="ignore"):
            return np.array([problem.history, *map(system.integrate, problem.ts[1:])])

    return run


def ddeint(problem):
    """It has no tolerance, and joins its outputs by straight lines."""
    import ddeint as library

    def model(past, t):
        x = np.atleast_1d(past(t))
        delays = problem.tau(x) if callable(problem.tau) else problem.tau
        z = [np.atleast_1d(past(t - tau)) for tau in delays]
        return np.asarray((problem.vectorised or problem.f)(x, z, problem.p))

    def run(finer):
        ts = np.linspace(0, problem.ts[-1], finer * (len(problem.ts) - 1) + 1)
        return np.vstack(library.ddeint(model, lambda t: problem.history.squeeze()[()], ts))[::finer]

    return run


def compiled_when_called(peer, problem, *setting):
    """A call whose first run includes the peer's compilation, as ours does."""
    compiled = functools.cache(lambda: peer(problem))
    return lambda: compiled()(*setting)
