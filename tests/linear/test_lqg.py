"""`lqg`, against SciPy's Riccati solvers and a discrete solution that shares no code with it."""

import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxdelay as jd

SPRING = jd.DelaySystem(
    [[0, 1], [-4, -0.3]],
    tau=[0.6, 0.4],
    Ad=[[[0, 0], [1.5, 0]], np.zeros((2, 2))],
    Bd=[[[0], [0]], [[0], [1]]],
    C=[1, 0],
)
LAGS = jd.DelaySystem([[-0.1, 0.1], [0, -0.5]], tau=3.3, Bd=[0, 1], C=[1, 0], x_op=[20, 20], u_op=5)
NOISES = {"disturbance": [0.01, 1.0], "noise": 0.01}


def discrete_optimum(plant, Q, R, dt, disturbance, noise):
    """The mean cost and the law's response at 1 rad, by Euler's rule with each past sample as a state."""
    n, m, ages = plant.n, plant.m, np.rint(plant.tau / dt).astype(int)
    states, inputs = (1 + ages[term.any((1, 2))].max(initial=0) for term in (plant.Ad, plant.Bd))
    size = n * states + m * inputs
    A, B = (
        scipy.linalg.block_diag(np.eye(n * states, k=-n), np.eye(m * inputs, k=-m)),
        np.eye(size, m, -n * states),
    )
    A[:n, :n], B[:n] = scipy.linalg.expm(dt * plant.A), dt * plant.B
    for age, Ad, Bd in zip(ages, plant.Ad, plant.Bd, strict=True):
        A[:n] += dt * Ad @ np.eye(n, size, n * age) + dt * Bd @ np.eye(m, size, n * states + m * (age - 1))
    C, W = plant.C @ np.eye(n, size), np.diag(np.pad(disturbance, (0, size - n))) * dt
    P = scipy.linalg.solve_discrete_are(A, B, Q * C.T @ C, R * np.eye(m))
    X = scipy.linalg.solve_discrete_are(A.T, C.T, W, noise / dt * np.eye(len(C)))
    K = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
    L = A @ X @ C.T @ np.linalg.inv(noise / dt + C @ X @ C.T)
    cost = np.trace(P @ W) + np.trace(X @ K.T @ (R + B.T @ P @ B) @ K)
    return cost, (-K @ np.linalg.solve(np.exp(1j * dt) * np.eye(size) - A + B @ K + L @ C, L)).item()


def test_it_is_the_limit_of_the_discrete_optimum():
    design = jd.lqg(SPRING, 10, 1, **NOISES)
    law = -(
        jd.frequency_response(SPRING, 1.0, design.controller, loop=True) / jd.frequency_response(SPRING, 1.0)
    )
    exact = np.array([design.report.mean_cost, law.item()])
    coarse, middle, fine = (
        np.array(discrete_optimum(SPRING, 10, 1, dt, **NOISES)) for dt in (0.02, 0.01, 0.005)
    )
    assert (abs(fine - exact) < 0.6 * abs(middle - exact)).all()
    assert_allclose((8 * fine - 6 * middle + coarse) / 3, exact, rtol=1e-3)
    sampled = [jd.to_control(design.controller.sample(dt))(np.exp(1j * dt)) for dt in (0.02, 0.01)]
    assert 2 * sampled[1] - sampled[0] == pytest.approx(law.item(), rel=1e-3)


@settings(max_examples=8)
@given(st.integers(0, 10**6))
def test_without_a_delay_it_is_the_textbooks(seed):
    rng = np.random.default_rng(seed)
    A, B, C = rng.normal(size=(3, 3)), rng.normal(size=(3, 2)), rng.normal(size=(2, 3))
    P = scipy.linalg.solve_continuous_are(A, B, C.T @ C, np.eye(2))
    X = scipy.linalg.solve_continuous_are(A.T, C.T, np.eye(3), 0.1 * np.eye(2))
    design = jd.lqg(jd.DelaySystem(A, B, tau=0, C=C), 1, 1, disturbance=1, noise=0.1)
    assert design.report.mean_cost == pytest.approx(np.trace(P) + np.trace(X @ P @ B @ B.T @ P), rel=1e-6)


@pytest.mark.slow
def test_the_loops_roots_are_the_regulators_and_the_filters():
    design = jd.lqg(SPRING, 10, 1, **NOISES)
    found = jd.roots(SPRING, design.controller, count=12)
    whole = SPRING.replaced(C=None)
    for root in jd.roots(whole, jd.lqr(whole, [10, 0], 1).controller, count=2):
        assert abs(found - root).min() < 1e-6


@pytest.mark.slow
def test_the_margins_are_where_the_loop_turns_unstable():
    controller = jd.lqg(LAGS, 1, 0.1, integral=[0]).controller
    margins, limit = jd.margins(LAGS, controller), jd.critical_delay(LAGS, controller)
    assert abs(jd.spectral_abscissa(LAGS.replaced(Bd=margins.gain_up * LAGS.Bd), controller)) < 1e-6
    assert abs(jd.spectral_abscissa(LAGS.replaced(tau=limit), controller)) < 1e-6
    assert limit == pytest.approx(3.3 + margins.delay, rel=1e-5)


@pytest.mark.slow
def test_the_cost_is_the_integral_along_a_simulation():
    controller, ts = jd.lqg(SPRING, 10, 1, **NOISES).controller, np.linspace(0, 80, 16_001)
    run = jd.simulate(SPRING, ts, [0, 0], x0=[0, 1], controller=controller)
    assert_allclose(run.ys, run.xs[:, :1])
    integral = np.trapezoid(10 * run.ys[:, 0] ** 2 + run.us[:, 0] ** 2, ts)
    assert jd.cost(SPRING, controller, 10, 1, [0, 0], x0=[0, 1]) == pytest.approx(integral, rel=1e-4)
    assert controller.sample(0.005).cost(10, 1, [0, 0], x0=[0, 1]) == pytest.approx(integral, rel=0.02)


@pytest.mark.parametrize("sampled", [False, True])
def test_integral_action_removes_a_load_and_a_wrong_gain(sampled):
    controller = jd.lqg(LAGS, 1, 0.1, integral=[0]).controller
    true, law = LAGS.replaced(Bd=1.2 * LAGS.Bd), controller.sample(0.5) if sampled else controller
    run = jd.simulate(true, np.arange(600.0), [20, 20], controller=law, setpoint=23, disturbance=[0.1, 0])
    assert run.ys[-1] == pytest.approx(23, abs=1e-4)


def test_a_long_saturation_leaves_no_windup():
    law, ts = jd.lqg(LAGS, 1, 0.1, integral=[0]).controller.sample(0.5, (0, 6)), np.arange(0, 700, 0.5)
    run = jd.simulate(LAGS, ts, [20, 20], controller=law, setpoint=lambda t: 21 + 9.0 * (t < 500))
    assert (run.us[(ts > 20) & (ts < 499)] == 6).all()
    assert (run.us[ts >= 500][:3] < 6).all() and abs(run.ys[ts > 540] - 21).max() < 0.15


def test_the_gradient_in_a_dead_time():
    def cost(tau):
        return jd.lqg(LAGS.replaced(tau=tau), 1, 0.1, basis_size=10, **NOISES).report.mean_cost

    assert jax.jit(jax.grad(cost))(3.3) == pytest.approx((cost(3.301) - cost(3.299)) / 0.002, rel=1e-5)


@pytest.mark.parametrize("Q", [[1, 0], 0])
def test_an_unstable_mode_that_costs_nothing_is_stabilised_all_the_same(Q):
    plant = jd.DelaySystem(np.diag([-1, 0.5, -3]), tau=0.3, Bd=[1, 1, 1], C=[[1, 0, 1], [0, 1, 0]])
    assert jd.lqg(plant, Q, 1).controller.sample(0.05).is_stable()


@given(st.integers(0, 10**6))
def test_rounding_brings_no_mode_within_reach_or_sight(seed):
    rng = np.random.default_rng(seed)
    T, R = rng.normal(size=(3, 3)), 10 ** rng.uniform(-5, 2)
    A = T @ np.diag([rng.uniform(0.1, 2), -1, -2]) @ np.linalg.inv(T)
    for B, C in ([0, 1, 1], [1, 1, 1]), ([1, 1, 1], [0, 1, 1]):
        plant = jd.DelaySystem(A, tau=0.3, Bd=T @ B, C=C @ np.linalg.inv(T))
        assert not jd.lqg(plant, 1, R, throw=False).result.ok


def test_an_unseen_unstable_mode_and_a_slow_tick_are_refused():
    hidden = jd.DelaySystem(np.diag([1.0, -1]), tau=0.2, Bd=[1, 1], C=[0, 1])
    with pytest.raises(jd.JaxdelayError, match="outputs do not show"):
        jd.lqg(hidden, 1, 1)
    with pytest.raises(jd.JaxdelayError, match="cannot be stabilised"):
        jd.lqg(hidden.replaced(Bd=[0, 1], C=[1, 1]), 1, 1)
    with pytest.raises(jd.JaxdelayError, match="Sample faster"):
        jd.lqg(hidden.replaced(C=[1, 1]), 1, 1).controller.sample(1000.0)
    with pytest.raises(jd.JaxdelayError, match="noise"):
        jd.lqg(LAGS, 1, 1, noise=0)
