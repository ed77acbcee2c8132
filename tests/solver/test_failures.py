"""Bad input is refused, and a failed solve says why and gives NaN from where it stopped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from tests.solver.problems import decay

TS = [0, 0.5, 4]


def stiff(t, x, lagged, rate):
    return rate * (jnp.cos(t) - x)


@pytest.mark.parametrize(
    ("arguments", "options", "name", "words"),
    [
        ((decay, 1, TS, 1, np.nan), {}, "NON_FINITE", "non-finite"),
        ((decay, np.nan, TS, 1, 1.0), {}, "NON_FINITE", "non-finite"),
        ((decay, 1, TS, np.nan, 1.0), {}, "NON_FINITE", "non-finite"),
        ((lambda t, x, z, _: jnp.sqrt(1 - t), 1, TS, 1), {}, "NON_FINITE", "non-finite"),
        ((decay, 1, TS, lambda t, x, _: jnp.sqrt(1 - t), 1.0), {}, "NON_FINITE", "non-finite"),
        ((decay, 1, TS, -1e-9, 1.0), {}, "NEGATIVE_DELAY", "negative"),
        ((decay, 1, TS, lambda t, x, _: 1 - t, 1.0), {}, "NEGATIVE_DELAY", "negative"),
        ((lambda t, x, z, _: x**2, 1, TS, 1), {}, "STEP_COLLAPSED", "blow up"),
        ((stiff, 0, TS, 1, 1e22), {"method": "explicit"}, "STEP_COLLAPSED", "stiff"),
        ((stiff, 0, TS, 1, 1e12), {"method": "explicit", "max_steps": 2000}, "MAX_STEPS", "stiff"),
        ((decay, 1, TS, 1, 1.0), {"max_steps": 10}, "MAX_STEPS", "max_steps"),
        ((decay, 1, TS, 0, 20.0), {"dt": 0.5}, "STEP_COLLAPSED", "lower dt"),
    ],
)
def test_a_failure_is_named_and_explained(arguments, options, name, words):
    sol = jd.solve(*arguments, **options, throw=False)
    assert sol.result.name == name
    assert np.isnan(sol.xs[-1]).all()
    with pytest.raises(jd.JaxdelayError, match=words):
        jd.solve(*arguments, **options)


def test_outputs_before_a_failure_are_kept():
    xs = jd.solve(lambda t, x, z, _: x**2, 1, TS, 1, throw=False).xs
    assert xs[1, 0] == pytest.approx(2)


def test_under_jit_an_overflow_is_named_and_bad_times_are_caught():
    solve = jax.jit(lambda ts, dt: jd.solve(decay, 1, ts, 1, 1.0, dt=dt, window=64, throw=False))
    assert solve(jnp.array([0.0, 2.0]), 0.02).result.ok
    assert solve(jnp.array([0.0, 2.0]), 0.01).result.name == "WINDOW_OVERFLOW"
    assert solve(jnp.array([2.0, 0.0]), 0.02).result.name == "INVALID_INPUT"
    assert solve(jnp.array([0.0, 2.0]), 0.0).result.name == "INVALID_INPUT"


def test_under_jit_a_failure_raises_by_default():
    with pytest.raises(Exception, match="A delay is negative"):
        jax.jit(lambda tau: jd.solve(decay, 1, TS, tau, 1.0).xs)(-1.0).block_until_ready()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"f": 3}, "f must be a function"),
        ({"f": lambda t, x, z, _: jnp.zeros(3)}, r"f must give shape \(1,\)"),
        ({"f": lambda t, x, z, _: None}, "f must give real numbers"),
        ({"f": lambda t, x, z, _: 1j * x}, "complex"),
        ({"f": lambda t, x, z, _: np.sin(x)}, "jax.numpy"),
        ({"f": lambda t, x, z, _: x if t > 1 else -x}, "jnp.where"),
        ({"history": np.sin}, "history could not be traced"),
        ({"history": np.ones((2, 2))}, "a number or a vector"),
        ({"history": "one"}, "real numbers"),
        ({"ts": [0, 2, 1]}, "must not decrease"),
        ({"ts": []}, "vector of times"),
        ({"tau": []}, "list of delays"),
        ({"x0": [1, 2]}, "x0 must give shape"),
        ({"rtol": -1}, "rtol must be zero or more"),
        ({"atol": [1e-6, 1e-6]}, "atol must be a number or have shape"),
        ({"dt": 0}, "dt must be positive"),
        ({"jumps": [np.nan]}, "NaN"),
        ({"max_steps": 1.5}, "whole number"),
        ({"method": "radau"}, "method must be"),
        ({"events": decay}, "must be an Event"),
        ({"events": jd.Event(lambda t, x, z, _: jnp.ones(2))}, "one number"),
        ({"events": jd.Event(decay, lambda t, x, z, _: jnp.ones(2))}, "reset must give shape"),
        ({"events": jd.Event(decay, decay), "neutral": True}, "cannot be reset"),
        ({"tau": np.ones((2, 2))}, "a column for each"),
        ({"tau": [1, 2], "sources": [0]}, "shaped like tau"),
        ({"tau": [1, 2], "sources": [0, 1]}, "from 0 to 0"),
        ({"diffusion": decay, "dt": 0.1}, "needs a key"),
        ({"diffusion": decay, "key": 0}, "needs a fixed step"),
        ({"key": 0}, "Pass diffusion"),
        ({"diffusion": lambda t, x, z, _: jnp.ones(3), "key": 0, "dt": 0.1}, "diffusion must give shape"),
        ({"diffusion": decay, "key": 0, "dt": 0.1, "events": jd.Event(decay)}, "does not go with events"),
        ({"dense": True, "max_steps": 10**9}, "limit is 8 GB"),
        ({"history": np.ones(10**4), "ts": np.arange(10**6)}, "outputs would take 75 GB"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, words):
    with pytest.raises(jd.JaxdelayError, match=words):
        jd.solve(**{"f": decay, "history": 1, "ts": TS, "tau": 1, "args": 1.0} | change)
