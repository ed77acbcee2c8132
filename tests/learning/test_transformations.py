import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from tests.learning.logs import cutting, noisy, rows

LOG = noisy(rows(cutting(), slice(None, None, 2)), 0.02)


def learn(log, tau=1.3, R=1.0, **options):
    return jd.learn(log, tau, 100, R, basis_size=4, delayed_input=False, throw=False, **options)


@pytest.mark.slow
def test_a_batch_of_traced_logs_equals_the_plain_calls_and_fails_by_member():
    idle = dataclasses.replace(LOG, us=0 * LOG.us)
    jittered = dataclasses.replace(LOG, ts=LOG.ts + 1e-3 * np.sin(LOG.ts))
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), LOG, idle, jittered)
    designs = jax.jit(jax.vmap(learn))(batch, np.full(3, 1.3))
    assert list(designs.result.name) == ["SUCCESS", "CONSTANT_INPUT", "UNEVEN_TRACED"]
    np.testing.assert_allclose(designs.controller.K0[0], learn(LOG).controller.K0, rtol=1e-8)


@pytest.mark.parametrize(
    ("method", "compiled"),
    [("paired", jax.jit), pytest.param("paper", lambda function: function, marks=pytest.mark.slow)],
)
def test_gradients_in_the_data_and_the_weights_match_finite_differences(method, compiled):
    def gain(xs, R):
        law = learn(dataclasses.replace(LOG, xs=xs), R=R, method=method).controller
        return law.K0.sum() + law.K1(-0.5).sum()

    direction, h = np.c_[np.sin(3 * LOG.ts), 0.1 * LOG.xs[:, 0]] / 100, 1e-3
    in_data, in_weight = compiled(jax.grad(gain, (0, 1)))(LOG.xs, 1.0)
    difference = (gain(LOG.xs + h * direction, 1.0) - gain(LOG.xs - h * direction, 1.0)) / (2 * h)
    assert np.vdot(in_data, direction) == pytest.approx(float(difference), rel=1e-5)
    assert in_weight == pytest.approx(float(gain(LOG.xs, 1 + 1e-4) - gain(LOG.xs, 1 - 1e-4)) / 2e-4, rel=1e-5)


def test_the_gradient_of_a_found_delay_matches_finite_differences():
    def delay(xs):
        found = jd.integrals(dataclasses.replace(LOG, xs=xs), 1.5, basis_size=4, delayed_input=False)
        model = found.summary.found.model
        return jnp.array([model.lags[-1], model.regression.theta[1, -1, 0]])

    direction, h = np.c_[np.sin(3 * LOG.ts), 0.1 * LOG.xs[:, 0]] / 100, 1e-2
    difference = (delay(LOG.xs + h * direction) - delay(LOG.xs - h * direction)) / (2 * h)
    np.testing.assert_allclose(jax.jvp(delay, (LOG.xs,), (direction,))[1], difference, rtol=2e-3)
