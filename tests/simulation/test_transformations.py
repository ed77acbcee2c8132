import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxdelay as jd
from jaxdelay.linear.basis import Kernel


def end_of(tau, a, history, x0, end):
    return jd.simulate(jd.DelaySystem(0, tau=tau, Ad=-a), jnp.stack([0, end]), history, x0=x0).xs[-1, 0]


@pytest.fixture(scope="module")
def gradient():
    return jax.jit(jax.grad(end_of, (0, 1, 2, 3)))


def differences(function, point, h=1e-4):
    flat, unravel = ravel_pytree(point)
    flat, weights = np.asarray(flat), {-2: 1, -1: -8, 1: 8, 2: -1}
    rows = [
        sum(w * function(unravel(flat + k * h * e)) for k, w in weights.items()) for e in np.eye(len(flat))
    ]
    return np.array(rows) / (12 * h)


def test_gradients_match_the_closed_form(gradient):
    assert_allclose(gradient(0.3, 1.0, 1.0, 1.0, 0.9)[:2], [-0.51, -0.5535], rtol=1e-9)


def test_a_jump_at_the_start_moves_with_the_delay(gradient):
    assert_allclose(gradient(1.0, 1.0, 0.0, 1.0, 1.5), [1, -0.5, -0.875, 0.5], rtol=1e-9)


def test_a_zero_delay_has_its_one_sided_derivative(gradient):
    assert_allclose(gradient(0.0, 1.0, 1.0, 1.0, 2.0)[0], -2 * np.exp(-2), rtol=1e-8)
    assert_allclose(gradient(0.0, 1.0, 0.0, 1.0, 2.0)[0], -np.exp(-2), rtol=1e-8)


def test_gradients_are_right_where_the_solution_is_zero(gradient):
    expected = [end_of(1.0, 1.4, *start, 30.0) for start in [(1.0, 0.0), (0.0, 1.0)]]
    assert_allclose(gradient(1.0, 1.4, 0.0, 0.0, 30.0)[2:], expected, rtol=1e-8)


@pytest.mark.slow
def test_forward_mode_batches_and_second_derivatives_agree_with_the_closed_form():
    def end(a):
        return end_of(0.3, a, 1.0, None, 0.9)

    a = np.array([1.0, 2.0])
    assert_allclose(jax.vmap(jax.hessian(end))(a), 0.36 - 0.027 * a, rtol=1e-9)
    assert_allclose(jax.jacfwd(end_of)(1.0, 1.0, 0.0, 1.0, 1.5), 1, rtol=1e-9)


@pytest.mark.slow
def test_every_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    ts, times = np.linspace(0, 3, 16), np.array([0, 0.31, 0.72, 1.63])
    shapes = {"A": (2, 2), "B": 2, "Ad": (2, 2, 2), "Bd": (2, 2), "K0": 2, "K1": (3, 1, 2), "Ku": (2, 1, 1)}
    point = {name: 0.4 * rng.normal(size=shape) for name, shape in (shapes | {"x": (3, 2), "u": 4}).items()}
    point |= {"tau": np.array([0.537, 0.813]), "ends": np.array([0.659, 0.443])}
    directions = {name: 0.5 * rng.normal(size=value.shape) for name, value in point.items()}

    def loss(steps):
        p = {name: point[name] + step * directions[name] for name, step in zip(point, steps, strict=True)}
        plant = jd.DelaySystem(p["A"], p["B"], tau=p["tau"], Ad=p["Ad"], Bd=p["Bd"])
        K1, Ku = (
            Kernel(jd.Legendre(p["ends"][k : k + 1], 3 - k), p[name]) for k, name in enumerate(["K1", "Ku"])
        )
        data = jd.simulate(
            plant,
            ts,
            p["x"][0],
            x0=p["x"][1],
            controller=jd.Controller(p["K0"], K1, Ku),
            u=jd.Signal(times, p["u"], hold=True),
            disturbance=p["x"][2],
        )
        return (data.xs**2).sum() + (data.us**2).sum()

    steps = np.zeros(len(point))
    assert_allclose(jax.grad(loss)(steps), differences(loss, steps), rtol=1e-6, atol=1e-7)


def test_the_gradient_of_a_stiff_plant_of_several_states_matches_the_exponential():
    A = np.triu(np.ones((5, 5))) - np.diag([2, 5, 30, 1e3, 1e4])
    slopes = jax.grad(lambda x0: jd.simulate(jd.DelaySystem(A, tau=9), [0, 2], x0).xs[-1].sum())(np.ones(5))
    assert_allclose(slopes, scipy.linalg.expm(2 * A).sum(0), rtol=0, atol=1e-11)


def test_gradients_reach_what_a_function_closes_over_and_its_undeclared_jumps():
    def end(p):
        plant = jd.DelaySystem(-0.5, tau=p[0], Bd=0.5)
        return jd.simulate(plant, [0, 5], 0, u=lambda t: p[1] * (t >= 1)).xs[-1, 0]

    fade = np.exp(-3.5 / 2)
    assert_allclose(jax.grad(end)(np.array([0.5, 2.0])), [-fade, 1 - fade], rtol=1e-8)


@pytest.mark.slow
def test_gradients_pass_through_a_sampled_controller():
    ts = np.linspace(0, 3, 7)

    def loss(p):
        kernel = Kernel(jd.Legendre(np.array([0.3]), 1), p[3].reshape(1, 1, 1))
        law = jd.Controller(p[0], kernel, kernel, Ki=p[1], integral=(0,)).sample(0.125, (-0.6, 1))
        return (jd.simulate(jd.DelaySystem(0.2, tau=p[2], Bd=1), ts, p[4], controller=law).xs ** 2).sum()

    point = np.array([1.0, 0.3, 0.31, 0.5, 0.9])
    assert_allclose(jax.grad(loss)(point), differences(loss, point), rtol=1e-6)


def test_a_batch_of_seeds_needs_no_shape_option_and_equals_single_calls():
    plant, _, _, gain = jd.examples.cutting()
    ts = np.linspace(0, 20, 201)

    def run(seed):
        return jd.simulate(plant, ts, [1, 1], controller=gain, u=jd.multisine(seed))

    batch = jax.jit(jax.vmap(run))(jnp.arange(3))
    for seed in range(3):
        assert_allclose(batch.xs[seed], run(seed).xs, rtol=0, atol=1e-9)
        assert_allclose(batch.us[seed], run(seed).us, rtol=0, atol=1e-8)


def test_a_failed_member_of_a_batch_is_nan_and_spares_the_rest():
    def end(a):
        return jd.simulate(jd.DelaySystem(a, tau=1), [0, 1], 1, throw=False).xs[-1, 0]

    assert_allclose(jax.vmap(end)(np.array([-1.0, 1e4])), [1 / np.e, np.nan], rtol=1e-10)
