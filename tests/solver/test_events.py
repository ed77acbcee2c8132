"""Events that stop a solve or reset its state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd
from tests.solver.problems import decay


def test_an_event_stops_the_solve_and_its_time_has_a_gradient():
    def solve(a):
        event = jd.Event(lambda t, x, z, _: x[0] - 0.4)
        return jd.solve(decay, 1, [0, 0.1, 2], 1, a, events=event, method="explicit")

    sol = solve(1.0)
    assert sol.result.ok and sol.event_indices.tolist() == [0]
    assert_allclose([*sol.xs[:, 0], *sol.event_times, *sol.event_states[0]], [1, 0.9, np.nan, 0.6, 0.4])
    a = jnp.array([0.8, 2.0])
    found = jax.jit(jax.vmap(jax.value_and_grad(lambda a: solve(a).event_times[0])))(a)
    assert_allclose(found, [0.6 / a, -0.6 / a**2], rtol=1e-10)


def sawtooth(level, end):
    event = jd.Event(lambda t, x, z, _: x[0] - level, lambda t, x, z, _: x.at[0].set(0))
    return jd.solve(lambda t, x, z, _: jnp.array([1, z[0, 0]]), [0, 0], [0, end], 0.5, events=event)


def test_resets_come_round_through_the_delay_any_number_of_times():
    assert sawtooth(1.0, 3.5).xs[-1, 1] == pytest.approx(1.5, abs=1e-12)
    sol = sawtooth(1.0, 6000.5)
    assert sol.xs[-1, 1] == pytest.approx(3000, abs=1e-4)
    assert_allclose(sol.event_times, np.arange(1, 6001), rtol=1e-10)


@pytest.mark.slow
def test_the_gradient_passes_through_resets():
    # Two teeth of height c, and a third of 3.2 - 0.5 - 2c.
    slope = jax.grad(lambda level: sawtooth(level, 3.2).xs[-1, 1])(1.0)
    assert slope == pytest.approx(2 - 2 * 0.7, abs=1e-9)


def ball(end, floor=0.0):
    bounce = jd.Event(lambda t, x, z, _: x[0] - floor, lambda t, x, z, _: x * np.array([1, -0.5]))
    apex = jd.Event(lambda t, x, z, _: x[1], lambda t, x, z, _: x, direction=-1)
    return jd.solve(
        lambda t, x, z, _: jnp.array([x[1], -2]), [floor + 1, 0], [0, end], 1, events=[bounce, apex]
    )


@pytest.mark.parametrize("floor", [0.0, 7.3])
def test_a_ball_bounces_once_at_each_contact(floor):
    sol = ball(2.7, floor)
    assert_allclose(sol.event_times, [1, 1.5, 2, 2.25, 2.5, 2.625])
    assert sol.event_indices.tolist() == [0, 1] * 3


@pytest.mark.parametrize("floor", [0.0, 7.3])
def test_a_ball_does_not_fall_through_the_floor(floor):
    with pytest.raises(jd.JaxdelayError, match="Zeno"):
        ball(4, floor)
