"""A distributed delay. With an exponential kernel, the integral obeys an equation with one point delay."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd
from benchmarks.truth import true_excess

# x' = -0.2 x + u - 3 w with w = ∫ exp(θ) x(t + θ) dθ over 1.2, so w' = x - w - exp(-1.2) x(t - 1.2).
SPREAD = jd.DelaySystem(-0.2, 1, distributed=jd.Kernel.of(lambda theta: -3 * np.exp(theta), 1.2))
POINT = jd.DelaySystem([[-0.2, -3], [1, -1]], [1, 0], tau=1.2, Ad=[[0, 0], [-np.exp(-1.2), 0]])
W0 = 1 - np.exp(-1.2)


def test_simulation_equals_that_of_the_point_delay():
    ts = np.linspace(0, 6, 61)
    runs = jd.simulate(SPREAD, ts, 1, controller=0.5), jd.simulate(POINT, ts, [1, W0], controller=[0.5, 0])
    assert_allclose(runs[0].xs[:, 0], runs[1].xs[:, 0], atol=1e-8)


def test_the_optimum_and_its_cost_equal_those_of_the_point_delay():
    spread, point = jd.lqr(SPREAD, 2, 1), jd.lqr(POINT, [2, 0], 1)
    assert_allclose(spread.controller.K0[0, 0], point.controller.K0[0, 0], rtol=1e-7)
    assert_allclose(spread.value(1.0), point.value([1, W0]), rtol=1e-7)
    expected = true_excess(SPREAD, jd.Controller(0.5), 2 * np.eye(1), np.eye(1), 16)
    assert max(jd.excess(SPREAD, 0.5, 2, 1)) == pytest.approx(expected, rel=1e-6)


def test_roots_solve_the_characteristic_equation_and_the_sampled_loop_tends_to_them():
    s = np.asarray(jd.roots(SPREAD, 0.5, count=4))
    assert_allclose(s + 0.7 + 3 * (1 - np.exp(-1.2 * (s + 1))) / (s + 1), 0, atol=1e-7)
    assert jd.Controller(0.5).sample(0.002).decay_rate(SPREAD) == pytest.approx(-s[0].real, rel=0.01)


def test_it_is_saved_with_a_controller_and_holds_a_set_point(tmp_path):
    jd.save(tmp_path / "law.json", jd.Controller(0.5, plant=SPREAD))
    assert_allclose(jd.load(tmp_path / "law.json").feedforward, 0.2 + 3 * W0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: jd.Kernel.of(lambda theta: float(theta < -0.3), 1), "jumps"),
        (lambda: jd.DelaySystem(np.eye(2), distributed=SPREAD.distributed), "shape"),
        (lambda: jd.lqg(SPREAD, 1, 1), "distributed"),
        (lambda: jd.critical_delay(SPREAD), "point delays"),
    ],
)
def test_what_is_not_covered_is_named(call, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        call()
