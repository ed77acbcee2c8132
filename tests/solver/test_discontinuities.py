"""Jumps are found and stepped to, wherever they come from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdelay as jd
from tests.solver.problems import decay, forced, impulse_response

# So short that a solver which did not know of it would step over it.
PULSE = jd.Signal([0, 2, 2.001], [0, 1000, 0], hold=True)


def response_to_pulse(t):
    return 1000 * (
        impulse_response(t - 2, 1, 1, integrals=1) - impulse_response(t - 2.001, 1, 1, integrals=1)
    )


@pytest.mark.parametrize(
    ("f", "args", "lag"),
    [
        (forced, PULSE, 0),
        (lambda t, x, z, _: PULSE(t - 0.37) - z[0], None, 0.37),
        (jax.jit(lambda t, x, z, _: PULSE(t - 0.37) - z[0]), None, 0.37),
        (lambda t, x, z, v: jd.Signal(PULSE.ts, v, hold=True)(t) - z[0], PULSE.values, 0),
        (lambda t, x, z, u: jax.vmap(u)(t[None]) - z[0], PULSE, 0),
        (lambda t, x, z, _: jax.lax.cond(t > 0, lambda t: PULSE(t), jnp.zeros_like, t) - z[0], None, 0),
    ],
    ids=["in args", "closed over and delayed", "jitted", "made inside", "under vmap", "in a branch"],
)
def test_the_jumps_of_a_signal_need_no_declaring(f, args, lag):
    x = jd.solve(f, 0, [0, 5], 1, args).xs[-1, 0]
    assert x == pytest.approx(response_to_pulse(5 - lag), abs=1e-10)


def test_a_signal_may_be_read_at_a_time_that_turns_back():
    u = jd.Signal([-2, 0.5], [0, 1], hold=True)
    x = jd.solve(lambda t, x, z, _: u(jnp.sin(t)), 0, [0, 6 * np.pi], 1).xs[-1, 0]
    assert x == pytest.approx(2 * np.pi, abs=1e-10)


def test_a_signal_may_be_a_table_of_the_state():
    saturate = jd.Signal([-1, 1], [-1, 1])
    x = jd.solve(lambda t, x, z, table: -table(x), 3, [0, 4], 1, saturate).xs[-1, 0]
    assert x == pytest.approx(np.exp(-2), rel=1e-6)


@given(st.lists(st.floats(-2, 2), min_size=6, max_size=6), st.floats(0.7, 3), st.floats(0.05, 0.6))
def test_a_held_input_is_a_sum_of_step_responses(values, tau, period):
    u = jd.Signal(period * np.arange(6), values, hold=True)
    exact = np.diff(values, prepend=0) @ impulse_response(4 - u.ts, 1, tau, integrals=1)
    assert jd.solve(forced, 0, [0, 4], tau, u).xs[-1, 0] == pytest.approx(exact, abs=1e-7)


def test_declared_jumps_are_exact_whichever_side_holds_the_value():
    def f(t, x, lagged, args):
        return jnp.where((t > 2) & (t <= 2.001), 1000.0, 0.0) - lagged[0]

    sol = jd.solve(f, 0, [0, 5], 1, jumps=[2.001, 2, 7])
    assert sol.xs[-1, 0] == pytest.approx(response_to_pulse(5), abs=1e-10)
    assert sol.stats["num_rejected_steps"] == 0


def test_a_jump_that_is_hidden_from_the_solver_costs_steps_but_not_accuracy():
    step = jax.custom_jvp(lambda t: 1.0 * (t > 1.234))
    step.defjvps(lambda change, *_: 0 * change)
    x = jd.solve(lambda t, x, z, _: step(t) - z[0], 0, [0, 5], 1).xs[-1, 0]
    assert x == pytest.approx(impulse_response(5 - 1.234, 1, 1, integrals=1), abs=1e-6)


@pytest.mark.parametrize(
    ("history", "jumps"),
    [
        (jd.Signal([-1, -0.5, -0.499], [0, -1000, 0], hold=True), ()),
        (jd.Signal([-0.5, -0.5, -0.499, -0.499], [0, -1000, -1000, 0]), ()),
        (lambda t: -PULSE(t + 2.5), [-0.5, -0.499]),
    ],
    ids=["held", "straight with repeated times", "declared"],
)
def test_jumps_in_the_history_are_tracked(history, jumps):
    x = jd.solve(decay, history, [0, 3.5], 1, 1.0, jumps=jumps).xs[-1, 0]
    assert x == pytest.approx(response_to_pulse(5), abs=1e-10)


def test_a_jump_is_found_under_a_delay_that_depends_on_the_state():
    # x = 1 + t until t - x/2 reaches the start, at t = 1. Then x' = 1 - x(t - x/2) = x/2 - t, up to t = 1.3.
    sol = jd.solve(lambda t, x, z, _: 1 - z[0], 0, [0, 1.3], lambda t, x, _: x / 2, x0=1)
    assert sol.xs[-1, 0] == pytest.approx(2 * 1.3 + 4 - 4 * np.exp(0.15), abs=1e-8)


def test_a_delay_may_sweep_back_and_forth_over_a_jump():
    # The delayed time is sin(t)/2 - 1, which is past the jump while sin t > 1/2.
    history = jd.Signal([-2, -0.75], [0, 1], hold=True)
    x = jd.solve(decay, history, [0, 6 * np.pi], lambda t, x, _: t + 1 - jnp.sin(t) / 2, -1.0).xs[-1, 0]
    assert x == pytest.approx(1 + 2 * np.pi, abs=1e-7)


@pytest.mark.parametrize(
    "tau", [jd.Signal([0, 0.6], [1, 0.4], hold=True), lambda t, x, _: jnp.where(t < 0.6, 1, 0.4)]
)
def test_a_delay_may_itself_jump_over_a_jump(tau):
    x = jd.solve(decay, 0, [0, 0.95], tau, 1.0, x0=1).xs[-1, 0]
    assert x == pytest.approx(0.65, abs=1e-7)
