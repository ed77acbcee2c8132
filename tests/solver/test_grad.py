"""Reverse gradients against closed forms and finite differences."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from tests.solver.problems import decay, impulse_response


def central_differences(function, p, h=1e-5):
    return np.array([(function(p + h * e) - function(p - h * e)) / (2 * h) for e in np.eye(len(p))])


def test_gradients_in_gain_delay_start_and_times_match_the_closed_form():
    def solved(p):
        a, tau, history, x0, t0, t1, t2 = p
        return jd.solve(decay, history, jnp.array([t0, t1, t2]), tau, a, x0=x0).xs[1:, 0] @ np.array([2, 1])

    def exact(p):
        a, tau, history, x0, t0, *ts = p
        t = jnp.array(ts) - t0
        x = history * (1 - a * impulse_response(t, a, tau, 1)) + (x0 - history) * impulse_response(t, a, tau)
        return x @ np.array([2, 1])

    gradient = jax.jit(jax.grad(solved))
    for p in np.array(
        [[1.3, 0.7, 0.4, 1.1, 0.2, 1.9, 4.6], [1, 1, 0, 1, 0, 0.5, 1.5], [1, 0.3, 1, 1, 0, 0.1, 0.8]]
    ):
        np.testing.assert_allclose(gradient(p), jax.grad(exact)(p), atol=1e-6)
    # With no delay, x = x0 exp(-a t), and a short one acts as the gain a (1 + a tau).
    np.testing.assert_allclose(gradient(np.array([1.0, 0, 1, 1, 0, 0, 1]))[:2], [-1 / np.e] * 2, atol=1e-6)


def test_the_delay_gradient_holds_the_jump_that_plain_autodiff_misses():
    assert jax.grad(lambda tau: jd.solve(decay, 0, [0, 1.5], tau, 1.0, x0=1).xs[-1, 0])(1.0) == pytest.approx(
        1
    )


@pytest.mark.slow
def test_a_state_dependent_delay_with_a_jump_matches_finite_differences():
    def last(p, rtol=None):
        f, tau = (lambda t, x, z, _: jnp.sin(t) - p[0] * z[0]), (lambda t, x, _: p[1] + p[2] * jnp.sin(x))
        return jd.solve(f, lambda t: p[3] * jnp.cos(t), [0, 6], tau, x0=p[4], rtol=rtol).xs[-1, 0]

    p = np.array([0.8, 1.0, 0.3, 0.5, 1.2])
    expected = central_differences(jax.jit(lambda p: last(p, 1e-13)), p)
    np.testing.assert_allclose(jax.grad(last)(p), expected, atol=1e-6)


@pytest.mark.slow
def test_jumps_that_coincide_keep_their_own_gradients():
    values = np.array([0.0, 1.0, -2.0, 0.5])

    def solved(p):
        u = jd.Signal(np.arange(4.0), p[2:], hold=True)

        def f(t, x, lagged, args):
            return u(t) + 2 * u(t - p[0]) + 3 * (t > p[1]) - lagged[0]

        return jd.solve(f, 0, [0, 4.5], 1, jumps=p[1]).xs[-1, 0]

    def exact(p):
        def response(start):
            return impulse_response(4.5 - start, 1, 1, integrals=1)

        steps, ts = jnp.diff(p[2:]), np.arange(1.0, 4.0)
        return 3 * (p[2] * response(0) + response(p[1])) + steps @ (response(ts) + 2 * response(ts + p[0]))

    p = np.array([1.0, 2.0, *values])
    np.testing.assert_allclose(jax.grad(solved)(p), jax.grad(exact)(p), atol=1e-6)


@pytest.mark.slow
def test_gradients_are_right_where_the_solution_is_at_rest():
    def last(b):
        return jd.solve(lambda t, x, z, _: b * jnp.sin(20 * t) - z[0], 0, [0, 30], 1).xs[-1, 0]

    # The equation is linear, so its slope in b is its solution for b = 1.
    assert jax.grad(last)(0.0) == pytest.approx(float(last(1.0)), abs=1e-6)


@pytest.mark.slow
def test_a_network_in_args_gets_its_gradient_through_dense_output():
    network = eqx.nn.MLP(4, 2, 8, 1, jnp.tanh, key=jax.random.key(0))
    direction = eqx.filter(eqx.nn.MLP(4, 2, 8, 1, jnp.tanh, key=jax.random.key(1)), eqx.is_array)

    def loss(network):
        def f(t, x, lagged, network):
            return network(jnp.concatenate([x, lagged[0]])) - x

        sol = jd.solve(f, [1, -1], [0, 5], 0.8, network, dense=True, rtol=1e-11)
        return (sol.evaluate(np.array([1.3, 4.1])) ** 2).sum() + sol.xs[-1, 0]

    def along(step):
        return loss(eqx.apply_updates(network, jax.tree.map(lambda d: step[0] * d, direction)))

    slopes = jax.tree.leaves(jax.tree.map(jnp.vdot, eqx.filter_grad(loss)(network), direction))
    assert sum(slopes) == pytest.approx(central_differences(along, np.zeros(1))[0], abs=1e-6)


@pytest.mark.slow
def test_a_plain_gradient_grows_its_limit_and_one_under_jit_names_it():
    def last(history):
        sol = jd.solve(decay, lambda t: history * jnp.cos(t), [0, 4000], np.pi / 2, 1.0, throw=False)
        return sol.xs[-1, 0], sol.result

    limited = jax.jit(lambda h: jax.jvp(last, (h,), (1.0,), has_aux=True)[2])
    assert limited(1.0).name == "MAX_STEPS"
    assert jax.grad(last, has_aux=True)(1.0)[0] == pytest.approx(np.cos(4000), abs=1e-4)


def test_f_may_have_a_reverse_rule_only():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    slope = jax.grad(lambda a: jd.solve(lambda t, x, z, _: -a * identity(z[0]), 1, [0, 0.9], 0.3).xs[-1, 0])
    assert slope(1.0) == pytest.approx(-0.5535)
