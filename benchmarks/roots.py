"""Characteristic roots and a lobe chart beside tdscontrol, tdcpy and qpmr.

Run with `python -m benchmarks.roots`, after `pip install tdscontrol tdcpy qpmr`. The peers search a given
region, so they are told one that holds just the ten rightmost roots.
"""

import logging
import warnings

import numpy as np
import qpmr
import tdcpy
import tdscontrol

import jaxdelay as jd

from .measure import once, show, warm

AXES = {"tau": np.linspace(0.5, 13, 200), "w": np.linspace(0, 0.6, 200)}


def by_tdscontrol(A, Ad, tau, left, _):
    return tdscontrol.roots(tdscontrol.tds([np.asfortranarray(A), np.asfortranarray(Ad)], [0, tau]), left)


def by_tdcpy(A, Ad, tau, left, _):
    return tdcpy.roots(tdcpy.RDDE(np.stack([A, Ad], -1), np.array([0, tau])), left)[0]


def by_qpmr(A, Ad, tau, left, reach):
    """qpmr takes the determinant's coefficients, which are interpolated here from roots of unity."""
    n = len(A)
    samples = [np.poly(A + z * Ad)[::-1] for z in np.exp(2j * np.pi * np.arange(n + 1) / (n + 1))]
    coefficients = np.fft.fft(samples, axis=0).real / (n + 1)
    coefficients[abs(coefficients) < 1e-14] = 0
    upper = qpmr.qpmr(coefficients, tau * np.arange(n + 1), region=(left, 1, -0.01, reach))[0]
    return np.append(upper, np.conj(upper))


PEERS = {"tdscontrol": by_tdscontrol, "tdcpy": by_tdcpy, "qpmr": by_qpmr}


def error(A, Ad, roots):
    """The furthest that a root lies from an eigenvalue of A + Ad exp(-s), which every true root is."""
    return max(abs(np.linalg.eigvals(A + Ad * np.exp(-s)) - s).min() for s in roots)


def spectra(n):
    A, Ad = np.random.default_rng(n).normal(size=(2, n, n)) / n**0.5
    A -= np.eye(n)
    plant = jd.DelaySystem(A, tau=1.0, Ad=Ad)
    first = once(lambda: jd.roots(plant))
    ours, seconds = jd.roots(plant), warm(lambda: jd.roots(plant))
    line = {"states": n, "method": "jaxdelay", "ms": 1e3 * seconds, "ratio": 1.0, "found": len(ours)}
    yield line | {"residual": error(A, Ad, ours), "first call s": first}
    problem = A, Ad, 1.0, ours[-1].real - 1e-3, abs(ours.imag).max() + 1
    for name, peer in PEERS.items():
        if name == "qpmr" and n > 10:
            continue  # Coefficients of degree 50 do not determine their roots in double precision.
        theirs, taken = np.array(peer(*problem)), warm(lambda peer=peer: peer(*problem))
        found = int((abs(ours[:, None] - theirs).min(1, initial=np.inf) < 1e-6).sum())
        yield line | {
            "method": name,
            "ms": 1e3 * taken,
            "ratio": taken / seconds,
            "found": found,
            "residual": error(A, Ad, theirs),
        }


def turning(tau, w):
    return [[0, 1], [-1 - w, -0.1]], [[0, 0], [w, 0]]


def lobes(tau, w):
    A, Ad = turning(tau, w)
    return jd.DelaySystem(A, tau=tau, Ad=Ad)


def charts():
    first = once(lambda: jd.stability_chart(lobes, AXES).values)
    ours, seconds = (
        jd.stability_chart(lobes, AXES).values,
        warm(lambda: jd.stability_chart(lobes, AXES).values, 1),
    )
    yield {"method": "jaxdelay", "cells run": ours.size, "s": seconds, "ratio": 1.0, "first call s": first}
    # The slow peers run on a share of the cells, and their time is scaled up.
    for (name, peer), stride in zip(PEERS.items(), (1, 101, 101), strict=True):
        cells, theirs = list(np.ndindex(ours.shape))[::stride], []

        def loop(peer=peer, cells=cells, theirs=theirs):
            for i, j in cells:
                tau, w = AXES["tau"][i], AXES["w"][j]
                roots = peer(*np.array(turning(tau, w), float), tau, ours[i, j] - 0.02, 2.0)
                theirs.append(max((root.real for root in roots), default=np.nan))

        taken = once(loop) * ours.size / len(cells)
        agreeing = np.mean(abs(ours.ravel()[::stride] - theirs) < 1e-6)
        yield {
            "method": name,
            "cells run": len(cells),
            "s": taken,
            "ratio": taken / seconds,
            "share agreeing": agreeing,
        }


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    show([row for n in (2, 10, 50) for row in spectra(n)])
    show(list(charts()))
