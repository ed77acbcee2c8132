"""Forward derivatives, and second ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from tests.solver.problems import decay, impulse_response


def test_the_derivatives_in_gain_and_delay_are_the_known_ones():
    slopes = jax.jacfwd(lambda a, tau: jd.solve(decay, 1, [0, 0.9], tau, a).xs[-1, 0], (0, 1))(1.0, 0.3)
    assert slopes == pytest.approx((-0.5535, -0.51), abs=1e-12)


@pytest.mark.slow
def test_forward_and_reverse_mode_are_transposes_even_at_a_loose_tolerance():
    def outputs(p):
        def f(t, x, lagged, args):
            return jnp.array([lagged[1, 1], -p[0] * jnp.sin(lagged[0, 0]) - 0.2 * x[1]])

        history = jd.Signal([-2, -0.3, 0], p[3:].reshape(3, 2))
        return jd.solve(f, history, np.linspace(0, 8, 5), p[1:3], x0=[1, 0], rtol=1e-4).xs

    p = np.array([1.2, 0.9, 0.01, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    np.testing.assert_allclose(jax.jacfwd(outputs)(p), jax.jacrev(outputs)(p), atol=1e-11)


def test_the_derivative_follows_a_breakpoint_that_depends_on_the_state():
    def solved(x0):
        return jd.solve(lambda t, x, z, _: 1 - z[0], 0, [0, 1.3], lambda t, x, _: x / 2, x0=x0).xs[-1, 0]

    def exact(x0):
        # From t = x0 on, x' = 1 - x0 - t + x/2.
        return 2 * 1.3 + 2 + 2 * x0 - (2 + 2 * x0) * jnp.exp((1.3 - x0) / 2)

    np.testing.assert_allclose(jax.jvp(solved, (1.0,), (1.0,)), jax.jvp(exact, (1.0,), (1.0,)), atol=1e-7)


@pytest.mark.slow
def test_the_hessian_holds_the_motion_of_the_breakpoints():
    p = np.array([0.8, 0.7])
    hessian = jax.hessian(lambda p: jd.solve(decay, 0, [0, 3], p[1], p[0], x0=1).xs[-1, 0])(p)
    np.testing.assert_allclose(hessian, jax.hessian(lambda p: impulse_response(3, *p))(p), atol=1e-6)


def test_reverse_over_reverse_is_refused():
    with pytest.raises(jd.JaxdelayError, match="forward mode on the outside"):
        jax.eval_shape(jax.grad(jax.grad(lambda a: jd.solve(decay, 1, [0, 1], 1, a).xs[-1, 0])), 1.0)
