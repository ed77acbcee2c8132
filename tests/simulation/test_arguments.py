import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd
from jaxdelay.linear.basis import Kernel

PLANT = jd.DelaySystem(-1, 1, tau=0.5, Ad=-0.2, x_op=20, u_op=5)
TS = np.array([0, 1, 2, 3.0])
STEPS = jd.Signal(TS, [1, 2, 2, 3], hold=True)


def test_a_plant_left_alone_rests_at_its_operating_point():
    data = jd.simulate(PLANT, TS, 20)
    assert (data.xs == 20).all()
    assert (data.us == 5).all()


def test_an_open_loop_takes_its_input_in_the_plants_own_units():
    data = jd.simulate(PLANT, 100 * TS, 20, u=6.2)
    assert (data.us == 6.2).all()
    assert_allclose(data.xs[-1], 21, rtol=1e-10)


def test_rows_of_an_array_are_joined_by_straight_lines():
    rows = jd.simulate(PLANT, TS, 20, u=TS)
    assert_allclose(rows.xs, jd.simulate(PLANT, TS, 20, u=lambda t: t).xs, rtol=1e-11)
    assert rows.hold is False


def test_hold_is_set_only_where_the_total_input_is_held_between_outputs():
    assert jd.simulate(PLANT, TS, 20, u=STEPS).hold is True
    assert jd.simulate(PLANT, [0, 1, 1.5, 3], 20, u=STEPS).hold is True
    assert jd.simulate(PLANT, [0, 0.5, 2, 3], 20, u=STEPS).hold is None
    closed = jd.simulate(PLANT, TS, 20, u=STEPS, controller=2)
    assert closed.hold is None
    assert_allclose(closed.us, 5 - 2 * (closed.xs - 20) + STEPS.values[:, None], rtol=1e-11)


def test_logs_of_other_lengths_share_the_compiled_steps(compiled):
    def error(samples):
        ts = np.linspace(0, 0.5, samples)
        return np.abs(jd.simulate(PLANT, ts, 20, u=5 + ts).xs[:, 0] - (19 + ts + np.exp(-ts))).max()

    assert error(20) < 1e-11
    compiled.clear()
    assert error(33) < 1e-11
    assert "jit(_march)" not in compiled


def test_a_call_with_constant_arguments_works_under_jit():
    assert (jax.jit(lambda k: k * jd.simulate(PLANT, TS, 20).xs)(2) == 40).all()


def test_a_change_in_what_a_function_closes_over_is_noticed():
    level = 1.0

    def u(t):
        return level + 0 * t

    before = jd.simulate(PLANT, TS, 20, u=u)
    level = 2.0
    assert (jd.simulate(PLANT, TS, 20, u=u).us == 2 * before.us).all()


def test_a_function_is_read_at_the_very_times_given():
    ts = 0.3 + 0.1 * np.arange(40)
    steps = jd.Signal(ts, np.arange(40), hold=True)
    assert (jd.simulate(PLANT, ts, 20, u=lambda t: steps(t)).us[:, 0] == np.arange(40)).all()


def test_a_signal_inside_a_function_declares_its_jumps():
    wrapped = jd.simulate(PLANT, TS, 20, u=lambda t: STEPS(t), max_steps=128)
    assert_allclose(wrapped.xs, jd.simulate(PLANT, TS, 20, u=STEPS).xs, rtol=1e-11)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"plant": jd.examples.cutting()}, "must be a DelaySystem"),
        ({"ts": [0, 2, 1]}, "must not decrease"),
        ({"history": [1, 2]}, "history must give 1 values"),
        ({"history": np.nan}, "history contains NaN"),
        ({"history": None}, "history must be"),
        ({"x0": [1, 2]}, "x0 must have shape"),
        ({"u": np.ones(3)}, "u must have shape"),
        ({"u": jd.multisine(0, 2)}, "u must give 1 values"),
        ({"u": lambda t: np.sin(t)}, "jax.numpy"),
        ({"u": lambda t: 1.0 if t > 1 else 0.0}, "jax.numpy"),
        ({"u": lambda t: jnp.sqrt(2 - t)}, "NaN or infinity"),
        ({"disturbance": lambda t: [t, t]}, "disturbance must give 1 values"),
        ({"controller": [1, 2]}, "gain must have shape"),
        ({"controller": jd.Controller([1, 2]).sample(1)}, "1 inputs and 1 states"),
        ({"controller": jd.Controller(1).sample(1e-9)}, "Shorten ts"),
        ({"controller": -1000}, "unstable"),
        ({"setpoint": 1}, "needs a controller"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"max_steps": 2}, "larger max_steps"),
        ({"max_steps": 2**28}, "limit for this loop is 4,194,304"),
        ({"plant": jd.DelaySystem(np.eye(401), tau=1)}, "up to 400 states"),
        ({"plant": jd.DelaySystem(np.eye(400), tau=1), "ts": np.arange(3e6)}, "fewer times"),
        ({"u": jd.multisine(0, count=1, max_frequency=1e10)}, "very fast"),
    ],
)
def test_a_bad_simulation_names_its_cause(change, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.simulate(**{"plant": PLANT, "ts": TS, "history": 21} | change)


def test_a_plant_fills_in_what_is_left_out():
    plant = jd.DelaySystem([[0, 1], [-1, 0]], tau=[1, 2], Bd=[[0, 1], [1, 0]])
    assert (plant.n, plant.m, plant.Ad.shape, plant.Bd.shape) == (2, 1, (2, 2, 2), (2, 2, 1))
    assert plant.delayed_input
    assert not plant.B.any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"A": [[1, 2]]}, "square"),
        ({"A": [[1, 2], [3]]}, "rectangular"),
        ({"A": [[np.nan, 0], [0, 0]]}, "A contains NaN"),
        ({"B": [1, 2, 3]}, "B must have shape"),
        ({"tau": -1}, "negative delay"),
        ({"tau": [1, 2], "Ad": np.eye(2)}, "Ad must have shape"),
        ({"Bd": np.eye(2)}, "Bd must have shape"),
        ({"x_op": [1, 2, 3]}, "x_op must have shape"),
    ],
)
def test_a_bad_plant_names_its_cause(change, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.DelaySystem(**{"A": np.eye(2), "B": [0, 1], "tau": 1} | change)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"K0": [1, np.inf]}, "K0 contains NaN or infinity"),
        ({"K1": np.sin}, "K1 must be a Kernel"),
        ({"K1": Kernel(jd.Legendre([2, 1], 1), np.ones((2, 1, 2)))}, "increasing"),
        ({"Ku": Kernel(jd.Legendre([1], 2), np.ones((2, 1, 2)))}, "weights of Ku"),
        ({"integral": (2,)}, "from 0 to 1"),
        ({"integral": (0,), "Ki": [1, 2]}, "Ki must have shape"),
        ({"plant": PLANT}, "1 inputs and 1 states"),
        ({"state_names": ["a"]}, "2 names"),
    ],
)
def test_a_bad_controller_names_its_cause(change, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.Controller(**{"K0": [1, 2]} | change)
