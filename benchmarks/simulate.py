"""`simulate` against jitcdde on the probed cutting plant, and its other interfaces.

Needs `pip install jitcdde sympy setuptools` and a C compiler. Pass --all to time more than the plain call.
"""

import contextlib
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp
import jitcdde
import numpy as np
import symengine

import jaxdelay as jd

from .measure import once, show, warm

PLANT, Q, R, GAIN = jd.examples.cutting()
TS = np.linspace(0, 20, 20_001)
HISTORY = np.ones(2)
PROBE = jd.multisine(0)


def compile_peer():
    t, y = jitcdde.t, jitcdde.y
    u = sum(float(PROBE.amplitudes[0]) * symengine.sin(float(w) * t) for w in PROBE.frequencies[0])
    now, lagged = [y(0), y(1)], [y(0, t - PLANT.tau[0]), y(1, t - PLANT.tau[0])]
    slopes = (PLANT.A - PLANT.B @ GAIN) @ now + PLANT.Ad[0] @ lagged + PLANT.B[:, 0] * u
    peer = jitcdde.jitcdde(list(slopes), max_delay=PLANT.tau[0], verbose=False)
    # Its build would read the pyproject.toml of the current folder.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        peer.compile_C(simplify=False)
    return peer


def run_peer(peer, tolerance):
    peer.purge_past()
    peer.constant_past(HISTORY)
    peer.set_integration_parameters(rtol=tolerance, atol=tolerance, first_step=1e-6, min_step=1e-14)
    peer.adjust_diff(1e-10)
    return np.array([HISTORY, *(peer.integrate(t) for t in TS[1:])])


def simulate(plant=PLANT, controller=GAIN, u=PROBE):
    return jd.simulate(plant, TS, HISTORY, controller=controller, u=u).xs


def plain_call():
    first = once(simulate)
    peer = compile_peer()
    exact = run_peer(peer, 1e-13)
    # The peer gets the loosest tolerance that meets the target.
    for tolerance in 10 ** -np.arange(6, 12, 0.5):
        if (error := np.abs(run_peer(peer, tolerance) - exact).max()) <= 1e-7:
            break
    ours, theirs = warm(simulate), warm(lambda: run_peer(peer, tolerance))
    show(
        [
            {"solver": "jitcdde", "error": error, "first_s": once(compile_peer), "warm_ms": 1e3 * theirs},
            {
                "solver": "jaxdelay",
                "error": np.abs(simulate() - exact).max(),
                "first_s": first,
                "warm_ms": 1e3 * ours,
            },
        ]
    )
    print(f"jaxdelay is {theirs / ours:.0f} times as fast.")


def interfaces():
    def energy(force, tau):
        return (simulate(jd.examples.turning(force, tau)) ** 2).sum()

    optimal = jd.lqr(PLANT, Q, R).controller
    sampled = optimal.sample(0.01)
    held = jd.Signal(TS[::20], np.random.default_rng(0).normal(size=1001), hold=True)
    jitted = jax.jit(lambda u: simulate(u=u))
    batched = jax.vmap(lambda seed: simulate(u=jd.multisine(seed)))
    gradient = jax.jit(jax.grad(energy, (0, 1)))
    cases = {
        "jit": lambda: jitted(PROBE),
        "vmap, 100 seeds": lambda: batched(jnp.arange(100)),
        "jit(grad), force and delay": lambda: gradient(1.0, 1.3),
        "held input, 1,000 jumps": lambda: simulate(u=held),
        "optimal controller": lambda: simulate(controller=optimal),
        "optimal controller, held input": lambda: simulate(controller=optimal, u=held),
        "sampled controller, 2,000 ticks": lambda: simulate(controller=sampled),
    }
    show([{"case": name, "first_s": once(case), "warm_ms": 1e3 * warm(case)} for name, case in cases.items()])


if __name__ == "__main__":
    # jitcdde warns whenever one of its steps covers several outputs.
    warnings.simplefilter("ignore")
    plain_call()
    if "--all" in sys.argv:
        interfaces()
