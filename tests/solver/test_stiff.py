"""Stiff equations. The reference values are RADAR5's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd
from benchmarks.stiff import PROBLEMS
from tests.solver.problems import decay


@pytest.mark.parametrize("name", PROBLEMS)
def test_stiffness_is_noticed_and_the_answer_is_right(name):
    problem = PROBLEMS[name]
    sol = problem.solve()
    assert sol.stats["num_steps"] < 10_000
    assert problem.error(sol.xs[-1]) < problem.resolved


def test_van_der_pol_takes_thousands_of_steps():
    def f(t, x, z, mu):
        return jnp.array([x[1], mu * (1 - x[0] ** 2) * x[1] - z[0, 0]])

    sol = jd.solve(
        f, [2, 0], [0, 3000], 1, 1000.0, events=jd.Event(lambda t, x, z, _: x[0], lambda t, x, z, _: x)
    )
    assert sol.stats["num_steps"] < 3000
    # The half period of the relaxation oscillation tends to (3/2 - ln 2) mu.
    assert_allclose(np.diff(sol.event_times), 1000 * (1.5 - np.log(2)), rtol=3e-3)


def test_the_order_is_that_of_the_interpolant():
    steps = np.pi / 2 / np.array([1.1, 1.5, 2.2, 3.1])
    ts = np.linspace(0, 20, 200)
    errors = [
        np.abs(
            jd.solve(decay, jnp.cos, ts, np.pi / 2, 1.0, dt=dt, method="stiff").xs[:, 0] - np.cos(ts)
        ).max()
        for dt in steps
    ]
    assert np.polyfit(np.log(steps), np.log(errors), 1)[0] > 7


def test_under_jit_outputs_between_long_steps_and_gradients_are_right():
    def f(t, x, z, p):
        return 1e7 * (p[0] * jnp.sin(t) - x + z[0] / 2) + (t > 10)

    def exact(p):
        return (p[0] * jnp.exp(1j * ts) / (1e-7j + 1 - jnp.exp(-1j * p[1]) / 2)).imag + 2e-7

    def last(p):
        return jd.solve(f, 0, np.append(0, ts), p[1], p).xs[1:, 0]

    ts, p = np.linspace(40, 50, 30), jnp.array([2.0, 0.7])
    found, pull = jax.vjp(jax.jit(last), p)
    assert_allclose(found, exact(p), atol=1e-7)
    assert_allclose(pull(ts)[0], ts @ jax.jacfwd(exact)(p), rtol=1e-5)
