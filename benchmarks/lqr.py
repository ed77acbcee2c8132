"""A plain call of `lqr` beside SciPy's Riccati solver on the same lifted model, which SciPy is handed.

Run with `python -m benchmarks.lqr`.
"""

import jax
import numpy as np
import scipy.linalg

import jaxdelay as jd
from jaxdelay.linear.lifting import lift

from .measure import once, show, warm


def dense(n):
    rng = np.random.default_rng(n)
    A, Ad = rng.normal(size=(2, n, n)) / n**0.5
    return jd.DelaySystem(A - np.eye(n), rng.normal(size=(n, 2)), tau=1.0, Ad=Ad), np.eye(n), np.eye(2)


def row(name, plant, Q, R, size):
    def ours():
        return jd.lqr(plant, Q, R, basis_size=size).value.P

    first = once(ours)
    lifting = jd.lqr(plant, Q, R, basis_size=size).value.lifting
    F, G = map(np.asarray, jax.jit(lift)(plant, lifting))
    W = np.pad(Q, (0, len(F) - len(Q)))

    def scipys():
        return scipy.linalg.solve_continuous_are(F, G, W, R)

    batched = jax.jit(jax.vmap(lambda q: jd.lqr(plant, q * Q, R, basis_size=size, throw=False).controller.K0))
    gradient = jax.jit(
        jax.grad(lambda plant: jd.lqr(plant, Q, R, basis_size=size, throw=False).value.P0[0, 0])
    )
    scales = np.linspace(1, 2, 16)
    plain, peer = warm(ours, 0.3), warm(scipys, 0.3)
    return {
        "plant": name,
        "basis": size,
        "lifted": len(F),
        "lqr ms": 1e3 * plain,
        "SciPy ms": 1e3 * peer,
        "ratio": peer / plain,
        "difference": abs(ours() - scipys()).max() / abs(scipys()).max(),
        "vmap ms each": 1e3 * warm(lambda: batched(scales), 0.1) / len(scales),
        "grad ms": 1e3 * warm(lambda: gradient(plant), 0.1),
        "first call s": first,
    }


if __name__ == "__main__":
    cutting, platoon = jd.examples.cutting()[:3], jd.examples.platoon()[:3]
    cases = [("cutting", *cutting, 8), ("cutting", *cutting, 16), ("platoon", *platoon, 16)]
    cases += [
        ("2 dense states", *dense(2), 8),
        ("2 dense states", *dense(2), 16),
        ("10 dense states", *dense(10), 16),
    ]
    show([row(*case) for case in cases])
