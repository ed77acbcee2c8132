import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from jaxdelay.examples import chatter, turning
from jaxdelay.linear.cost import excess
from tests.reference import reference

ONES = np.ones(2)


def scalar(a, h):
    return jd.DelaySystem(0, tau=h, Ad=-a)


def lyapunov_function(t):
    """U(t) = ∫ k(s) k(s + t) ds for the impulse response k of x' = -x(t - 1), for |t| <= 1."""
    return np.cos(1) / (2 * (1 - np.sin(1))) * np.cos(t) - np.sin(abs(t)) / 2


@hypothesis.given(st.floats(-6, 6), st.floats(1e-6, 1.5707))
def test_the_scalar_cost_has_its_closed_form_in_any_unit_of_time(exponent, ah):
    a = 10**exponent
    expected = np.cos(ah) / (2 * a * (1 - np.sin(ah)))
    assert jd.cost(scalar(a, ah / a), None, 1, 1, 0, x0=1) == pytest.approx(expected, rel=1e-7)


def test_the_cost_is_infinite_exactly_for_an_unstable_loop():
    assert np.isfinite(jd.cost(scalar(1, np.pi / 2 - 1e-8), None, 1, 1, 1))
    assert jd.cost(scalar(1, np.pi / 2 + 1e-8), None, 1, 1, 1) == np.inf
    assert jd.cost(scalar(1, 2), None, 0, 1, 0) == np.inf
    for a in 0.1, 1, 3.7:
        assert jd.cost(jd.DelaySystem(-a, tau=1, Ad=a), None, 1, 1, 1) == np.inf


def test_a_mode_too_fast_for_the_first_basis_gets_the_right_verdict():
    # The delayed term takes 0.5 sin(40 tau) from the damping of a mode at 40 rad/s.
    for tau in np.array([13.5, 14.5, 15.5, 16.5]) * np.pi / 40:
        plant = jd.DelaySystem([[0, 1], [-1600, -0.1]], [0, 1], tau=tau, Ad=[[0, 0], [-20, 0]])
        assert np.isfinite(jd.cost(plant, None, 1, 1, ONES)) == (0.1 - 0.5 * np.sin(40 * tau) > 0)


@pytest.mark.parametrize("name", ["cutting", "chatter"])
def test_a_static_gains_cost_matches_an_independent_one(name):
    plant, case = reference(name)
    cost = jd.cost(plant, case["initial"], case["Q"], case["R"], ONES)
    assert cost == pytest.approx(case["initial_cost"], rel=1e-9)


def test_a_history_with_a_jump_has_its_closed_form():
    # From a pulse of ones on [-1, -0.37], V = ∫∫ U(ξ - θ), which is a single integral over the difference.
    nodes, weights = np.polynomial.legendre.leggauss(20)
    gap = 0.63 * (nodes + 1) / 2
    expected = 0.63 * weights @ ((0.63 - gap) * lyapunov_function(gap))
    for history in jd.Signal([-5, -0.37], [1, 0], hold=True), lambda t: jnp.where(t < -0.37, 1, 0):
        assert jd.cost(scalar(1, 1), None, 1, 1, history) == pytest.approx(expected, rel=2e-7)


def test_the_kernels_of_a_plant_without_inputs_have_their_closed_form():
    value, theta = jd.lqr(scalar(1, 1), 1, 1).value, np.linspace(-1, 0, 6)
    np.testing.assert_allclose(value.P1(theta)[:, 0, 0], -lyapunov_function(theta + 1), atol=1e-11)
    P2 = value.P2(theta[:, None], theta)[..., 0, 0]
    np.testing.assert_allclose(P2, lyapunov_function(theta[:, None] - theta), atol=1e-11)
    assert not value.P2(theta[:, None] - 1.01, theta).any()


def test_p2_solves_its_equations_with_two_delays_and_a_delayed_input():
    Ad = np.array([[[0, 0], [0.8, 0]], [[0.2, 0], [0, -0.5]]])
    plant = jd.DelaySystem([[0, 1], [-2, -0.3]], [0, 1], tau=[0.4, 1.1], Ad=Ad, Bd=[[0, 0.3], [0.2, 0]])
    design, h = jd.lqr(plant, 1, 2), 1e-5
    xi, theta = np.array([-0.2, -0.9, -0.5, -1.0]), np.array([-0.75, -0.15, -0.5, -0.05])
    P2, P1, K1 = design.value.P2, design.value.P1, design.controller.K1
    slope = (P2(xi + h, theta + h) - P2(xi - h, theta - h)) / (2 * h)
    np.testing.assert_allclose(slope, -2 * K1(xi).mT @ K1(theta), atol=1e-8)
    np.testing.assert_allclose(P2(xi, theta), P2(theta, xi).mT, atol=1e-9)
    np.testing.assert_allclose(P2(0 * xi - 1.1, theta), Ad[1].T @ P1(theta), atol=1e-9)
    jump = P2(0 * xi - 0.4 + 1e-11, theta) - P2(0 * xi - 0.4 - 1e-11, theta)
    np.testing.assert_allclose(jump, Ad[0].T @ P1(theta), atol=1e-9)


def test_the_cost_of_a_mismatched_controller_is_that_of_its_simulation():
    plant, Q, R, _ = chatter()
    controller = jd.lqr(turning(8.0, 1.5), Q, R).controller

    def history(t):
        return jnp.array([jnp.cos(5 * t), jnp.sin(9 * t)])

    ts = np.linspace(0, 40, 160_001)
    run = jd.simulate(plant, ts, history, x0=[2, 1], controller=controller)
    expected = np.trapezoid(100 * (np.asarray(run.xs) ** 2).sum(1) + np.asarray(run.us)[:, 0] ** 2, ts)
    assert jd.cost(plant, controller, Q, R, history, x0=[2, 1]) == pytest.approx(expected, rel=1e-6)


def test_excess_is_the_ratio_of_costs_and_stays_quadratic_far_below_rounding():
    plant, Q, R, first = chatter()
    best = jd.lqr(plant, Q, R)
    kick = jd.cost(plant, first, Q, R, 0, x0=plant.B[:, 0]) / best.value(0, x0=plant.B[:, 0])
    constant = sum(jd.cost(plant, first, Q, R, e) for e in np.eye(2)) / sum(map(best.value, np.eye(2)))
    np.testing.assert_allclose(excess(plant, first, Q, R, basis_size=16), [kick - 1, constant - 1], rtol=1e-9)
    c = best.controller
    small, tiny = (
        excess(plant, jd.Controller(c.K0 + step, c.K1), Q, R, basis_size=16).kick for step in (1e-5, 1e-8)
    )
    assert tiny == pytest.approx(1e-6 * float(small), rel=1e-4, abs=0)
    assert excess(plant, None, Q, R, basis_size=16) == (np.inf, np.inf)


def test_a_changed_variable_changes_the_history_that_reads_it():
    levels = [1.0]
    first = jd.cost(scalar(1, 1), None, 1, 1, lambda t: levels[0] + 0 * t)
    levels[0] = 2.0
    assert jd.cost(scalar(1, 1), None, 1, 1, lambda t: levels[0] + 0 * t) == pytest.approx(4 * first)


@pytest.mark.parametrize(("history", "cause"), [([1, 2, 3], "shape"), (np.nan, "NaN"), (np.sin, "jax.numpy")])
def test_a_bad_history_is_refused(history, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.cost(scalar(1, 1), None, 1, 1, history)
