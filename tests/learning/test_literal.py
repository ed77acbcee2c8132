"""Algorithm 1 to the letter, beside a transcription in plain NumPy."""

import ast
import functools
import importlib.util
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.integrate
from numpy.testing import assert_allclose

import jaxdelay as jd
from tests.learning.logs import probe, rows

PLANT = jd.DelaySystem([[-1, 0.8], [-0.5, -1.5]], [[1, 0.2], [0, 1]], tau=0.5, Ad=[[0.3, -0.4], [0.5, 0.2]])
Q, R, FIRST, DT, SIZE = np.diag([3.0, 1.0]), np.diag([1.0, 0.5]), 0.2 * np.eye(2), 0.005, 2
RULES = {
    "trapezoid": lambda f, *signals: np.trapezoid(f(*signals), dx=DT, axis=0),
    "simpson": lambda f, *signals: scipy.integrate.simpson(f(*signals), dx=DT, axis=0),
    "midpoint": lambda f, *signals: DT * f(*((one[1:] + one[:-1]) / 2 for one in signals)).sum(0),
}


@functools.cache
def log():
    return probe(PLANT, dt=DT, duration=12)


def built(data=None, method="paper", **options):
    options = {"basis_size": SIZE, "window": "box", "width": 0.1} | options
    return jd.integrals(log() if data is None else data, 0.5, method=method, safeguards=None, **options)


def transcription(rule, steps, iterations):
    """On the basis 1, θ: each gain's K0, its kernel at θ = -0.2, and its Y."""
    integrate, xs, us, theta = RULES[rule], log().xs, log().us[100:], np.linspace(-0.5, 0, 101)[:, None]
    pasts = (integrate(lambda t, x: np.c_[x, t * x], theta, xs[k - 100 : k + 1]) for k in range(100, len(xs)))
    z, (i, j) = np.c_[xs[100:], list(pasts)], np.triu_indices(6)
    K, found = np.pad(FIRST, ((0, 0), (0, 4))), []
    for _ in range(iterations):
        M, Y = [], []
        for k in range(0, len(z) - steps, steps):
            window = z[k : k + steps + 1], us[k : k + steps + 1]
            zz = integrate(lambda z, _: z[:, :, None] * z[:, None], *window)
            uz = integrate(lambda z, u: u[:, :, None] * z[:, None], *window)
            M.append(
                np.r_[z[k + steps, i] * z[k + steps, j] - z[k, i] * z[k, j], -2 * (R @ (uz + K @ zz)).ravel()]
            )
            Y.append(-np.vdot(np.pad(Q, (0, 4)) + K.T @ R @ K, zz))
        found.append((K[:, :2], K[:, 2:4] - 0.2 * K[:, 4:], Y))
        K = np.linalg.lstsq(np.array(M), Y)[0][-12:].reshape(2, 6)
    return found


@pytest.mark.parametrize(
    ("rule", "steps"), [("trapezoid", 20), ("simpson", 21), ("midpoint", 20), ("trapezoid", 1)]
)
def test_the_iterates_equal_a_plain_transcription(rule, steps):
    integrals = built(rule=rule, width=steps * DT)
    iterates = jd.policy_iteration(integrals, Q, R, initial=FIRST, delta=1e-10).iterates
    for law, (K0, K1, Y) in zip(iterates, transcription(rule, steps, 4), strict=False):
        assert_allclose([law.K0, law.K1(-0.2)], [K0, K1], atol=1e-8)
        assert_allclose(integrals.regression(Q, R, law)[1], Y, rtol=1e-7)


def test_the_regression_gives_the_next_iterate_and_the_report_its_singular_values():
    M, Y = built().regression(Q, R, FIRST)
    design = jd.policy_iteration(built(), Q, R, initial=FIRST)
    assert M.shape == ((2400 - 100) // 20, 21 + 12)
    assert_allclose(np.linalg.lstsq(M, Y)[0][-12:].reshape(2, 6)[:, :2], design.iterates[1].K0, rtol=1e-8)
    last = built().regression(Q, R, design.controller)[0]
    assert_allclose(design.report.singular_values, np.linalg.svd(last, compute_uv=False), rtol=1e-6)
    assert "rank 33 of 33" in str(design.report)


def test_data_is_added_until_the_rank_condition_holds():
    rounds = [rows(log(), slice(k, k + 401)) for k in range(0, 1600, 400)]
    integrals, ranks = built(rounds[0]), []
    with pytest.raises(jd.JaxdelayError, match="rank 15 at most, where 33"):
        jd.policy_iteration(integrals, Q, R, initial=FIRST)
    while not (condition := integrals.rank_condition(Q, R, FIRST)).holds:
        ranks.append(condition.rank)
        integrals = integrals.extended(rounds[len(ranks)])
    assert ranks == [15, 30]
    assert_allclose(integrals.regression(Q, R, FIRST)[0], built(rounds[:3]).regression(Q, R, FIRST)[0])


@pytest.mark.parametrize("method", ["paper", "value"])
def test_neither_method_needs_a_first_gain_and_both_have_gradients(method):
    def gain(scale):
        return jd.policy_iteration(built(method=method), Q, scale * R, delta=1e-9).controller.K0

    assert_allclose(gain(1.0), jd.lqr(PLANT, Q, R, basis_size=8).controller.K0, atol=5e-3)
    assert_allclose(jax.jvp(gain, (1.0,), (1.0,))[1], (gain(1.001) - gain(0.999)) / 0.002, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 0.001}, "one sample"),
        ({"rule": "gauss"}, "midpoint"),
        ({"method": "paired"}, "to the letter"),
        ({"window": "hat"}, "box"),
    ],
)
def test_what_the_letter_does_not_cover_is_named(options, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        built(**options)


def test_the_model_free_modules_import_no_model():
    seen, waiting = (
        set(),
        [f"jaxdelay.learning.{name}" for name in ("algorithm", "literal", "products", "reading")],
    )
    while waiting:
        seen.add(name := waiting.pop())
        spec = importlib.util.find_spec(name)
        for node in ast.walk(ast.parse(Path(spec.origin).read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level and node.module:
                waiting += {importlib.util.resolve_name("." * node.level + node.module, spec.parent)} - seen
    assert len(seen) > 20 and not [name for name in seen if "identification" in name or ".models" in name]
