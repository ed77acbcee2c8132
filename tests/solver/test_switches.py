"""Jumps that are written into the functions are located, carried along the delays and differentiated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose

import jaxdelay as jd
from jaxdelay.compiled.switches import Switched
from jaxdelay.compiled.traced import trace
from jaxdelay.solver.timed_jumps import find_changes
from tests.solver.problems import decay

# Each is one on (5, 5.001) and otherwise zero, from 0 to 8.
PULSES = [
    lambda t: (t > 5) & (t < 5.001),
    lambda t: jnp.abs(t - 5.0005) < 5e-4,
    lambda t: (t - 5.0005) ** 2 <= 25e-8,
    lambda t: (jnp.sign(t - 5) - jnp.sign(t - 5.001)) / 2,
    lambda t: (t + 5) % 10 < 1e-3,
    lambda t: t // 5 - jnp.ceil(t / 5.001 - 1 - 1e-300) * (t > 1),
    lambda t: jnp.round(t / 10) - (t / 5.001).astype(int),
    lambda t: jnp.heaviside(t - 5, 0) - (1 + jnp.copysign(1, t - 5.001)) / 2,
    lambda t: jnp.array([0, 1, 0])[jnp.searchsorted(np.array([5, 5.001]), t)],
    lambda t: lax.cond(t > 5, lambda t: 1.0 * (t < 5.001), jnp.zeros_like, t),
    lambda t: lax.scan(
        lambda y, edge: (y + edge[1] * (t > edge[0]), None), 0.0, np.array([[5, 1], [5.001, -1]])
    )[0],
    lambda t: jnp.argmax(jnp.array([5 - t, 0, t - 5.001])) == 1,
]


@pytest.mark.parametrize("pulse", PULSES)
def test_a_pulse_in_an_input_is_found_however_it_is_written(pulse):
    function = Switched.of(trace(lambda t: 1.0 * pulse(t), 0.0))
    times = np.asarray(find_changes(function, 0.0, 8.0, room=16).times)
    assert_allclose([np.abs(times - edge).min() for edge in (5, 5.001)], 0, atol=1e-11)


@pytest.mark.parametrize("start", [0, -240, 24e6])
def test_every_dose_is_given(start):
    sol = jd.solve(lambda t, c, z, _: 1200 * (t % 24 < 1 / 12) - 0.1 * c, 0, [start, start + 240], 1)
    exact = 12000 * np.expm1(1 / 120) * np.exp(-2.4 * np.arange(1, 11)).sum()
    assert sol.xs[-1, 0] == pytest.approx(exact, rel=1e-5 if start > 0 else 1e-7)


@pytest.mark.parametrize(
    ("lag", "exact"), [(0, 0.9**30), (0.1, np.linalg.matrix_power([[1, -0.1], [1, 0]], 30)[0].sum())]
)
def test_a_sawtooth_delay_is_a_sample_and_hold(lag, exact):
    x = jd.solve(decay, 1, [0, 3], lambda t, x, _: t % 0.1 + lag, 1.0).xs[-1, 0]
    assert x == pytest.approx(exact, abs=1e-10)


def test_a_fast_square_wave_is_not_aliased():
    x = jd.solve(lambda t, x, z, _: 1.0 * (jnp.sin(1000 * t) > 0.99), 0, [0, 4 * np.pi], 1).xs[-1, 0]
    assert x == pytest.approx(4 * np.arccos(0.99), rel=1e-8)


def test_a_switch_sees_a_narrow_smooth_spike_in_the_past():
    def f(t, x, z, _):
        return jnp.array([-2e6 * (t - 5) / (1 + 1e6 * (t - 5) ** 2) ** 2, z[0, 0] > 0.5])

    assert jd.solve(f, [4e-8, 0], [0, 200], 30.3, atol=1e-6).xs[-1, 1] == pytest.approx(0.002, rel=1e-3)


def test_the_gradient_follows_a_switch_on_a_delayed_state():
    def last(p):
        return jd.solve(lambda t, x, z, level: (z[0] < level) - x, 0, [0, 2.5], p[1], p[0]).xs[-1, 0]

    def exact(p):
        off = p[1] - jnp.log(1 - p[0])
        return (1 - jnp.exp(-off)) * jnp.exp(off - 2.5)

    p = jnp.array([0.5, 1.0])
    assert_allclose(jax.grad(last)(p), jax.grad(exact)(p), rtol=1e-7)
    assert_allclose(jax.grad(exact)(p), [0.893, 0.446], atol=5e-4)


def switched(t, x, z, p):
    pulse = jnp.where((t > p[0]) & (t < p[0] + p[1]), p[2], 0)
    return pulse + jnp.floor(t / p[3]) / 4 - z[0]


@jax.jit
def found_and_given(p):
    def found(p):
        return jd.solve(switched, 1, [0, 4], p[4], p, method="explicit").xs[-1, 0]

    def given(p):
        jumps = jnp.concatenate([p[:1], p[:1] + p[1], p[3] * np.arange(1, 5)])
        # A function with a rule of its own is not looked into.
        hidden = jax.custom_jvp(lambda t, p: jnp.stack([(t > p[0]) & (t < p[0] + p[1]), t // p[3]]))
        hidden.defjvp(lambda point, _: (hidden(*point), jnp.zeros(2)))

        def f(t, x, z, p):
            return hidden(t, p) @ jnp.stack([p[2], 0.25]) - z[0]

        return jd.solve(f, 1, [0, 4], p[4], p, jumps=jumps, method="explicit").xs[-1, 0]

    return [jax.value_and_grad(last)(p) for last in (found, given)]


@given(st.integers(0, 10**6))
def test_random_switched_equations_agree_with_their_exact_jumps(seed):
    p = np.random.default_rng(seed).uniform([0.1, 1e-4, -9, 0.9, 0.05], [3, 0.9, 9, 3, 2])
    (value, gradient), (exact, slopes) = found_and_given(p)
    assert_allclose(value, exact, atol=1e-7)
    assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_jumps_in_the_history_and_in_the_delay_are_followed():
    def last(p):
        def history(t):
            return jnp.where(t < p[0], 0.0, 1.0)

        return jd.solve(decay, history, [0, 0.35], lambda t, x, _: jnp.where(t < p[1], 1, 0.4), 1.0).xs[-1, 0]

    # The delayed state is one from 1 + p[0] on, or else from where the delay falls.
    assert_allclose(jax.jvp(last, [jnp.array([-0.9, 0.2])], [jnp.array([1.0, 2.0])]), [0.75, 1], atol=1e-9)
    assert_allclose(jax.jvp(last, [jnp.array([-0.7, 0.2])], [jnp.array([1.0, 2.0])]), [0.85, 2], atol=1e-9)


def test_a_branch_need_not_be_defined_beyond_its_switch():
    xs = jd.solve(lambda t, x, z, _: jnp.where(x > 0, -jnp.sqrt(x), 0), 1, [0, 1, 3], 1).xs[:, 0]
    assert_allclose(xs, [1, 0.25, 0], atol=1e-7)


def test_a_sliding_mode_is_named_but_a_continuous_switch_may_come_to_rest():
    def f(t, x, z, jump):
        return jnp.where(x > 1, -jump - 2 * (x - 1), jump + 3 * (1 - x))

    with pytest.raises(jd.JaxdelayError, match="sliding mode"):
        jd.solve(f, 0, [0, 200], 1, 0.5)
    assert jd.solve(f, 0, [0, 200], 1, 0.0).xs[-1, 0] == pytest.approx(1, abs=1e-7)


def test_a_thousand_switches_cost_about_a_step_each():
    starts = np.linspace(-1, 0, 1000, endpoint=False)
    sol = jd.solve(lambda t, x, z, _: jnp.where(x > 0, 2.0, 1.0), starts, [0, 2], 5)
    assert_allclose(sol.xs[-1], 2 * (2 + starts), atol=1e-11)
    assert sol.stats["num_steps"] < 1100


def test_simulate_finds_the_jumps_of_its_inputs_and_moves_them():
    plant = jd.DelaySystem(-1.0, 1.0, tau=0.3, Bd=2.0)

    def last(tau):
        return jd.simulate(plant, [0, 3], 0, u=lambda t: (t - tau > 1) + 1e3 * (jnp.abs(t - 0.5) < 5e-5)).xs[
            -1, 0
        ]

    step, pulse = (1 + 2 * np.exp(0.3)) * np.exp(-1.5), 2e3 * np.sinh(5e-5) * np.exp(-1)
    assert_allclose(jax.value_and_grad(last)(0.5), [3 - step + pulse * step, -step], rtol=1e-6)
