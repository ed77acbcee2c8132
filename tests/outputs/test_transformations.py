"""The outputs route under jit, vmap and grad, beside plain calls and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd

from .logs import logged, process

PLANT = process([[(1.5, (40, 8), 11.4)]])
LOG, OTHER = (logged(PLANT, seed, 1500) for seed in (0, 1))
OMEGA = np.array([0.01, 0.1])


def fitted(xs, us):
    plant = jd.identify(jd.Trajectory(LOG.ts, xs + 5, us), max_tau=30, order=2).plant
    return jnp.r_[abs(jd.frequency_response(plant, OMEGA)).ravel(), plant.tau.max(), plant.y_op]


def loop(xs, R=0.05):
    """The learned controller's effect on a load, on a fixed plant."""
    design = jd.learn(jd.Trajectory(LOG.ts, xs, LOG.us), 30, 1, R, order=2, basis_size=10)
    plant = jd.DelaySystem([[0, 1], [-1 / 320, -48 / 320]], tau=11.4, Bd=[0, 1.5 / 320], C=[1, 0])
    return abs(jd.frequency_response(plant, OMEGA, design.controller)).ravel()


def difference(function, x, direction, step):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def test_jit_and_vmap_give_the_plain_fit():
    plain = [fitted(log.xs, log.us) for log in (LOG, OTHER)]
    xs, us = np.stack([LOG.xs, OTHER.xs]), np.stack([LOG.us, OTHER.us])
    assert_allclose(jax.jit(jax.vmap(fitted))(xs, us), plain, rtol=1e-8)


@pytest.mark.parametrize("argument", [0, 1])
def test_a_fits_gradient_in_the_log(argument):
    data = [LOG.xs, LOG.us]

    def function(x):
        return fitted(*data[:argument], x, *data[argument + 1 :])[:3]

    direction = np.roll(data[argument], 7, axis=0)
    slopes = np.tensordot(jax.jacrev(function)(data[argument]), direction, 2)
    assert_allclose(slopes, difference(function, data[argument], direction, 1e-3), rtol=0.02, atol=2e-3)


@pytest.mark.slow
def test_a_controller_under_jit_and_its_gradients():
    value, (in_log, in_weight) = jax.jit(jax.value_and_grad(lambda *a: loop(*a)[0], (0, 1)))(LOG.xs, 0.05)
    assert value == pytest.approx(float(loop(LOG.xs)[0]), rel=1e-5)
    direction = np.roll(LOG.xs, 7, axis=0)
    assert_allclose(np.vdot(in_log, direction), difference(loop, LOG.xs, direction, 1e-3)[0], rtol=0.02)
    assert_allclose(in_weight, difference(lambda R: loop(LOG.xs, R), 0.05, 1, 1e-4)[0], rtol=1e-3)


def test_a_closed_over_log_needs_no_order():
    def gain(R):
        controller = jd.learn(LOG, None, 1, R, method="outputs", basis_size=4).controller
        return controller.Ku(np.array([-3.0])).ravel()

    assert_allclose(jax.jit(jax.vmap(gain))(jnp.array([0.05, 0.5])), [gain(0.05), gain(0.5)], rtol=1e-3)


def test_a_refusal_shows_for_its_own_member():
    def code(us):
        return jd.identify(jd.Trajectory(LOG.ts, LOG.xs, us), order=2, throw=False).result.code

    assert jax.vmap(code)(np.stack([LOG.us, 0 * LOG.us])).tolist() == [0, jd.LearnStatus.CONSTANT_INPUT]
