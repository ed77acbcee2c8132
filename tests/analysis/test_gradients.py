import jax
import numpy as np
import pytest

import jaxdelay as jd
from jaxdelay.examples import chatter, turning

# Entries of A, Ad, B and Bd, two delays, two weights and a gain.
POINT = np.array([-0.5, 0.4, -0.3, 1.0, 0.3, 0.4, 1.1, 2.0, 0.7, 0.9])


def problem(p):
    return jd.DelaySystem(p[0], p[3], tau=p[5:7], Ad=p[1:3], Bd=[p[4], 0]), p[7], p[8]


def assert_matches_differences(function, point, step=1e-4):
    function = jax.jit(jax.value_and_grad(function))

    def slope(e):
        return np.dot([1, -8, 8, -1], [function(point + k * step * e)[0] for k in (-2, -1, 1, 2)]) / (
            12 * step
        )

    expected = [slope(e) for e in np.eye(len(point))]
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(function(point)[1], expected, rtol=1e-6, atol=1e-9)


def test_the_cost_is_differentiable_in_matrices_delays_weights_and_gains():
    def cost(p):
        plant, Q, R = problem(p)
        return jd.cost(plant, p[9], Q, R, 1.0, basis_size=10)

    assert_matches_differences(cost, POINT)


@pytest.mark.parametrize("initial", [None, 1.0])
def test_lqr_is_differentiable_in_matrices_delays_and_weights(initial):
    def gains(p):
        c = jd.lqr(*problem(p), initial=initial, basis_size=8).controller
        return c.K0.sum() + c.K1(-0.6).sum() + c.Ku(-0.2).sum()

    assert_matches_differences(gains, POINT)


def test_lqr_has_second_derivatives():
    # Without delayed terms P = a + sqrt(a² + 1).
    second = jax.jit(jax.hessian(lambda a: jd.lqr(jd.DelaySystem(a, 1, tau=1), 1, 1).value.P0[0, 0]))
    assert second(0.5) == pytest.approx(1.25**-1.5, rel=1e-10)


def test_the_delay_that_a_controller_was_designed_for_has_a_derivative():
    plant, Q, R, _ = chatter()
    controller = jd.lqr(plant, Q, R).controller
    # By the envelope theorem the fixed optimal controller's cost changes as the optimum does.
    optimum = [jd.lqr(turning(8.0, tau), Q, R).value([1, 1]) for tau in (1.3 - 1e-5, 1.3 + 1e-5)]
    slope = jax.grad(lambda tau: jd.cost(turning(8.0, tau), controller, Q, R, [1, 1]))(1.3)
    assert slope == pytest.approx(float(optimum[1] - optimum[0]) / 2e-5, rel=1e-7)


def test_the_abscissa_is_differentiable():
    assert_matches_differences(lambda p: jd.spectral_abscissa(problem(p)[0], p[9], basis_size=10), POINT)


@pytest.mark.slow
def test_the_critical_delay_and_the_margins_are_differentiable():
    def both(k):
        plant = jd.DelaySystem(0, tau=0.5, Bd=1)
        return jd.critical_delay(plant, k), jd.margins(plant, k)

    critical, margins = jax.jit(jax.jacfwd(both))(2.0)
    assert critical == pytest.approx(-np.pi / 8, rel=1e-8)
    assert margins == pytest.approx((0, -np.pi / 4, -np.degrees(0.5), -np.pi / 8, 1), rel=1e-8)
    above, below = (jd.margins(jd.DelaySystem(0, tau=0.5, Bd=1), 2 + step) for step in (1e-6, -1e-6))
    for name in "sensitivity", "complementary", "disk":
        difference = (getattr(above, name) - getattr(below, name)) / 2e-6
        assert getattr(margins, name) == pytest.approx(difference, rel=1e-6)


def test_the_peak_gain_is_differentiable_in_a_pids_gains_and_the_delay():
    def peak(p):
        return jd.peak_gain(jd.DelaySystem(-1, tau=p[3], Bd=1), jd.pid(*p[:3]), basis_size=10)

    point = np.array([1.2, 1.5, 0.1, 0.5])
    expected = [(peak(point + 1e-6 * e) - peak(point - 1e-6 * e)) / 2e-6 for e in np.eye(4)]
    np.testing.assert_allclose(jax.jit(jax.grad(peak))(point), expected, rtol=1e-5)


def test_the_tuned_gain_is_differentiable():
    # Without delayed terms it is a + sqrt(a² + 1).
    slope = jax.jit(
        jax.grad(lambda a: jd.tune(jd.DelaySystem(a, 1, tau=1), 1, 1, initial=0).controller.K0[0, 0])
    )
    assert slope(0.5) == pytest.approx(1 + 0.5 / np.sqrt(1.25), rel=1e-7)
