"""Design from a model, and the analysis of a loop. Each peer's error is its distance from jaxdelay."""

import dataclasses
from functools import cache, partial

import jax.numpy as jnp
import numpy as np

import jaxdelay as jd
from jaxdelay.linear.model import closed_loop
from jaxdelay.linear.resolution import lifting_for

from .. import design_peers as peers
from .. import loops
from . import Case, jobs, scored, transformed

ALL = "jit", "vmap", "grad"
LAGS = loops.Process("balanced", 1.0, np.array([10.0, 3.0]), 2.0)


@dataclasses.dataclass
class Dense:
    """A random stable plant with up to two inputs, Q = I and R = I. `size` is enough for its basis."""

    n: int
    delays: int = 1
    input_delay: bool = False
    size: int = 16
    interfaces: tuple = ()

    def __str__(self):
        delays = f", {self.delays} delays" * (self.delays > 1) + ", input delay" * self.input_delay
        return f"{self.n} state{'s' * (self.n > 1)}{delays}"

    def __post_init__(self):
        rng = np.random.default_rng([self.n, self.delays])
        A, *Ad = rng.normal(size=(1 + self.delays, self.n, self.n)) / self.n**0.5
        B, *Bd = rng.normal(size=(1 + self.delays, self.n, min(self.n, 2))) / self.n**0.5
        tau, Ad = np.append(rng.uniform(0.2, 0.9, self.delays - 1), 1), np.array(Ad) / self.delays
        self.parts = {"B": B, "tau": tau, "Ad": Ad, "Bd": np.array(Bd) / 2 if self.input_delay else None}
        self.A = A - np.eye(self.n) * (np.linalg.eigvals(A).real.max() + np.linalg.norm(Ad, 2, (1, 2)).sum())
        self.K = (0.2 if self.input_delay else 4) * np.linalg.pinv(B)

    def plant(self, A=None):
        return jd.DelaySystem(self.A if A is None else A, **self.parts)

    def calls(self, function, baselines, plant=None, **plain):
        """`function(plant, basis_size)` with no size given, transformed at `size`, and its baselines."""
        plant = plant or self.plant()
        ours = partial(function, plant, **{"basis_size": None} | plain)

        def traced(A):
            changed = jd.DelaySystem(A, **self.parts | {"tau": plant.tau, "Ad": plant.Ad})
            return function(changed, basis_size=self.size)

        checked = {name: agreeing(call, ours) for name, call in baselines.items()}
        return {"plain": ours, **transformed(traced, plant.A, self.interfaces), **checked}


@cache
def agreeing(theirs, ours):
    def error(answer):
        expected = np.asarray(ours())
        distance = abs(answer - expected).max() / abs(expected).max()
        assert distance < 1e-5, (answer, expected)
        return distance

    return scored(theirs, error)


def lqr(case, **plain):
    def ours(plant, basis_size):
        return jd.lqr(plant, 1, 1, basis_size=basis_size).controller.K0

    # SciPy is handed the finished model.
    F, G, W, _ = peers.lifted(case.plant(), case.size)
    return case.calls(ours, {"SciPy": lambda: G.T @ peers.riccati(F, G, W)[:, : case.n]}, **plain)


def cost(case):
    def ours(plant, basis_size):
        return jd.cost(plant, case.K, 1, 1, 1.0, basis_size=basis_size)

    return case.calls(ours, {"SciPy": partial(peers.cost, case.plant(), case.K, case.size)})


def excess(case):
    def ours(plant, basis_size):
        return jd.excess(plant, case.K, 1, 1, basis_size=basis_size).kick

    return case.calls(ours, {"SciPy": partial(peers.kick_excess, case.plant(), case.K, case.size)})


def tune(case):
    def ours(plant, basis_size):
        return jd.tune(plant, 1, 1, history=1.0, basis_size=basis_size).report.cost

    return case.calls(ours, {"SciPy": partial(peers.tune, case.plant(), case.size)})


def roots(case, names=("tdscontrol",), count=10):
    """The peers search a given region, and are told one that just holds the answer."""
    plant = case.plant()
    s = np.linalg.eigvals(closed_loop(plant, None, lifting_for(plant, None, case.size, ())))
    s = s[abs(s.imag) < 1.5 * case.size]
    s = s[np.argsort(-s.real)[:count]]
    problem = plant.A, plant.Ad, plant.tau, s[-1].real - 1e-2, abs(s.imag).max() + 1

    def real_parts(finder):
        found = np.unique(np.round(finder(*problem), 8))
        return np.sort(found.real)[::-1][:count]

    def ours(plant, basis_size):
        if count == 1:
            return jd.spectral_abscissa(plant, basis_size=basis_size)
        return jd.roots(plant, count=count, basis_size=basis_size).real

    return case.calls(ours, {name: partial(real_parts, f) for name, f in peers.root_finders(*names).items()})


def critical_delay(case):
    # Strong delayed damping, which is stable for a short delay alone.
    A, Ad = case.A, case.parts["Ad"][0] - 2 * np.linalg.norm(case.A, 2) * np.eye(case.n)
    plant = jd.DelaySystem(A, case.parts["B"], tau=0.02, Ad=Ad)
    return case.calls(jd.critical_delay, {"SciPy": partial(peers.critical_delay, A, Ad)}, plant)


def margins(case):
    def ours(plant, basis_size):
        return jd.margins(plant, case.K, basis_size=basis_size).phase

    return case.calls(ours, {"SciPy": partial(peers.phase_margin, case.plant(), case.K)})


def frequency_response(case, count):
    omega = np.geomspace(1e-2, 1e2, count)
    baseline = {"NumPy": partial(peers.response, case.plant(), omega)}
    return case.calls(lambda plant, basis_size: jd.frequency_response(plant, omega), baseline)


def resonance(damping=1e-4):
    """The grid spans two decades, and is just fine enough to be sure of four digits."""

    def ours(A):
        return jd.peak_gain(jd.DelaySystem(A, tau=2, Bd=[0, 49], C=[1, 0]))

    def grid():
        s = 1j * np.geomspace(0.5, 50, int(np.log(100) / (damping * 8e-4**0.5)))
        return abs(49 * np.exp(-2 * s) / (s * s + 14 * damping * s + 49)).max()

    def error(peak):
        return abs(peak * 2 * damping * np.sqrt(1 - damping**2) - 1)

    A = np.array([[0, 1], [-49, -14 * damping]])
    return {"plain": scored(partial(ours, A), error), **transformed(ours, A), "NumPy": scored(grid, error)}


def classical():
    plant = LAGS.plant
    return {"plain": lambda: jd.smith_predictor(plant, jd.pid(3, 0.3, 5))}


def best_pid():
    plant = LAGS.plant
    return {"plain": lambda: jd.tune_pid(plant).report.cost, "SciPy": partial(loops.brute_force, LAGS)}


def value(case):
    best, theta = jd.lqr(case.plant(), 1, 1).value, np.linspace(-1, 0, 50)

    def history(t):
        return jnp.cos(t * np.arange(case.n))

    return {"plain": lambda: (best(history), best.P1(theta), best.P2(theta[:, None], theta))}


def constructors(case):
    return {"plain": lambda: jd.Controller(case.K, plant=case.plant())}


def turning(tau, w):
    return jd.DelaySystem([[0, 1], [-1 - w, -0.1]], tau=tau, Ad=[[0, 0], [w, 0]])


def chart():
    """Times are for one cell. The peer runs on every 13th, and is told where the rightmost root lies."""
    axes = {"tau": np.linspace(0.5, 13, 200), "w": np.linspace(0, 0.6, 200)}
    calls = {"plain": jobs(200 * 200, lambda: jd.stability_chart(turning, axes).values)}
    plants = [turning(tau, w) for tau in axes["tau"] for w in axes["w"]][::13]
    for name, finder in peers.root_finders("tdscontrol").items():
        models = (closed_loop(plant, None, lifting_for(plant, None, 16, ())) for plant in plants)
        edges = [s.real[abs(s) < 2].max() - 0.02 for s in map(np.linalg.eigvals, models)]

        def loop(finder=finder, edges=edges):
            found = (finder(p.A, p.Ad, p.tau, edge, 2.0) for p, edge in zip(plants, edges, strict=True))
            return np.array([max((s.real for s in roots), default=np.nan) for roots in found])

        # Its error is the share of cells where it differs.
        calls[name] = scored(
            jobs(len(plants), loop),
            lambda theirs: 1 - np.mean(abs(calls["plain"]().flat[::13] - theirs) < 1e-6),
        )
    return calls


def listed(function, build, *cases, note="", **options):
    return [Case(function, f"{case}{note}", partial(build, case, **options)) for case in cases]


CASES = [
    *listed("lqr", lqr, Dense(2, size=8, interfaces=ALL), note=", basis size 8", basis_size=8),
    *listed("lqr", lqr, Dense(1, input_delay=True), Dense(4, 3, size=16), Dense(20, size=12)),
    *listed("cost", cost, Dense(2, interfaces=ALL), Dense(20, size=12)),
    *listed("excess", excess, Dense(2, input_delay=True, interfaces=("vmap",))),
    *listed("tune", tune, Dense(2, interfaces=("grad",)), Dense(8, size=12)),
    *listed("Value", value, Dense(4), note=", a history's cost, P1 and P2 on 50 × 50 points"),
    *listed("DelaySystem, Controller", constructors, Dense(20, 3)),
    *listed("roots", roots, Dense(2, interfaces=("jit", "vmap")), names=("tdscontrol", "tdcpy", "qpmr")),
    *listed("roots", roots, Dense(10), Dense(50, size=6), names=("tdscontrol", "tdcpy")),
    *listed("spectral_abscissa", roots, Dense(4, 3, size=6, interfaces=("grad",)), count=1),
    *listed("critical_delay", critical_delay, Dense(2, size=6, interfaces=("grad",)), Dense(20, size=6)),
    *listed("margins", margins, Dense(2, interfaces=("grad",)), Dense(20)),
    *listed(
        "frequency_response", frequency_response, Dense(2, interfaces=ALL), note=", 1,000 points", count=1000
    ),
    *listed("frequency_response", frequency_response, Dense(20, 3), note=", 10,000 points", count=10_000),
    Case("peak_gain", "a resonance of damping 1e-4", resonance),
    Case("pid, smith_predictor", "two lags and a dead time", classical),
    Case("tune_pid", "two lags and a dead time", best_pid),
    Case("stability_chart", "turning, 200 × 200 cells", chart),
]
