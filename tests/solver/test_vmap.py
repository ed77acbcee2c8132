"""Batches of solves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from tests.solver.problems import decay, decay_from_one, impulse_response


def test_every_argument_may_be_batched():
    def last(history, t, tau, a):
        return jd.solve(decay, history, jnp.array([0, t]), tau, a, x0=history).xs[-1, 0]

    history, t, tau, a = np.random.default_rng(0).uniform(0.2, 2, (4, 41))
    exact = history * [decay_from_one(*member) for member in zip(t, a, tau, strict=True)]
    np.testing.assert_allclose(jax.vmap(last)(history, t, tau, a), exact, atol=1e-7)


def test_batches_nest_and_f_may_close_over_them():
    def last(a, tau):
        return jd.solve(lambda t, x, z, _: -a * z[0], 1, [0, 3], tau, dense=True).evaluate(2.5)[0]

    a, tau = np.array([0.5, 1, 1.5]), np.array([0.4, 1.1])
    xs = jax.jit(jax.vmap(jax.vmap(last, (None, 0)), (0, None)))(a, tau)
    np.testing.assert_allclose(xs, [[decay_from_one(2.5, i, j) for j in tau] for i in a], atol=1e-8)


def test_a_failed_member_spoils_neither_the_others_nor_their_gradient():
    def loss(a):
        sols = jax.vmap(lambda b, tau: jd.solve(decay, 1, [0, 0.9], tau, a + b, throw=False))(
            jnp.array([0, np.nan, 0]), jnp.array([0.3, 0.3, -1])
        )
        return jnp.where(sols.result.ok, sols.xs[:, -1, 0] ** 2, 0).sum(), sols.result

    (value, result), slope = jax.value_and_grad(loss, has_aux=True)(1.0)
    assert result.name.tolist() == ["SUCCESS", "NON_FINITE", "NEGATIVE_DELAY"]
    assert (value, slope) == pytest.approx((0.2755**2, 2 * 0.2755 * -0.5535))


@pytest.mark.slow
def test_gradients_may_be_batched():
    slope = jax.grad(lambda tau: jd.solve(decay, 0, [0, 1.5], tau, 1.0, x0=1).xs[-1, 0])
    np.testing.assert_allclose(jax.vmap(slope)(jnp.array([0.6, 1.0, 2.0])), [0.4, 1, 0], atol=1e-12)


def test_off_the_processor_a_batch_runs_in_step_and_members_that_are_done_stand_still(monkeypatch):
    def last(tau):
        sol = jd.solve(decay, 0, [0, 1, 2, 3, 4], tau, 1.0, x0=1, throw=False)
        return sol.xs[-1, 0], sol

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    tau = np.array([0.55, 0.7, 1.9, -1])
    (xs, sols), slopes = jax.vmap(jax.value_and_grad(last, has_aux=True))(tau)
    exact = jax.vmap(jax.value_and_grad(lambda tau: impulse_response(4, 1, tau)))(tau[:3])
    np.testing.assert_allclose([xs[:3], slopes[:3]], exact, atol=1e-7)
    assert sols.result.name.tolist() == 3 * ["SUCCESS"] + ["NEGATIVE_DELAY"]
    assert sols.stats["num_steps"][0] > sols.stats["num_steps"][2] > sols.stats["num_steps"][3] == 0
