"""Compilation, memory, long runs and dense output."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from tests.solver.problems import decay, decay_from_one

ONES = jd.Signal(np.linspace(0, 1, 9000), np.ones(9000))


def test_other_outputs_and_signals_of_other_lengths_share_the_compiled_loop(compiled):
    def error(samples):
        ts = np.linspace(0, 1, samples)
        u, history = jd.Signal(ts, 2 * ts), jd.Signal(ts - 1, 3 * ts)
        xs = jd.solve(lambda t, x, z, _: u(t) - z[0], history, ts, 1).xs[:, 0]
        return np.abs(xs - (3 - ts**2 / 2)).max()

    assert error(200) < 1e-12
    compiled.clear()
    assert error(333) < 1e-12
    assert "jit(run)" not in compiled and "jit(pose)" in compiled


def test_an_array_hidden_in_an_inner_program_is_not_ignored():
    for gain in np.ones(1), np.full(1, 2.0):
        inner = jax.jit(lambda z, gain=gain: gain * z)
        x = jd.solve(lambda t, x, z, _, inner=inner: -inner(z[0]), 1, [0, 0.5], 1).xs[-1]
        assert x == pytest.approx(1 - gain / 2)


def test_a_plain_call_grows_its_window_over_half_a_million_steps():
    sol = jd.solve(decay, 1, [0, 10], 1, 1.0, dt=2e-5)
    assert sol.stats["num_steps"] == 500_000
    assert sol.xs[-1, 0] == pytest.approx(decay_from_one(10), abs=1e-11)


def test_memory_follows_the_window_and_not_the_steps():
    def last(a):
        return jd.solve(decay, jnp.cos, [0, 20_000.5], np.pi / 2, a, max_steps=10**6, window=256).xs[-1, 0]

    for function, exact in (last, np.cos(20_000.5)), (lambda a: jax.jvp(last, (a,), (1.0,))[1], None):
        compiled = jax.jit(function).lower(1.0).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 200_000
        assert exact is None or compiled(1.0) == pytest.approx(exact, abs=1e-3)


def test_dense_output_covers_the_history_and_grows_as_needed():
    sol = jd.solve(decay, jnp.cos, [0, 4000], np.pi / 2, 1.0, dense=True)
    assert sol.stats["num_steps"] > 2**14
    t = np.array([[-1, 0, 0.3], [7.7, 1234.5, 4000]])
    np.testing.assert_allclose(sol.evaluate(t)[..., 0], np.cos(t), atol=2e-5)
    assert sol.evaluate(0.3).shape == (1,)
    assert np.isnan(jax.jit(lambda t: sol.evaluate(t))(4001.0))
    with pytest.raises(jd.JaxdelayError, match="ends at 4000"):
        sol.evaluate(4001)


def test_evaluate_needs_dense_output():
    with pytest.raises(jd.JaxdelayError, match="dense=True"):
        jd.solve(decay, 1, [0, 10], 1, 1.0).evaluate(1.0)


def test_a_run_may_have_no_length_or_repeated_outputs():
    assert jd.solve(decay, 1, [2, 2], 1, 1.0).xs.tolist() == [[1], [1]]
    np.testing.assert_allclose(jd.solve(decay, 1, [0, 0, 0.5, 0.5], 1, 1.0).xs[:, 0], [1, 1, 0.5, 0.5])


@pytest.mark.parametrize(
    ("states", "identity"),
    [
        (3, lambda z: jnp.linalg.solve(2 * jnp.eye(3) + 0 * jnp.outer(z, z), 2 * z)),
        (3, lambda z: jax.pure_callback(np.asarray, jax.ShapeDtypeStruct(z.shape, z.dtype), z)),
        (3, lambda z: jnp.sort(z).at[np.array([2, 0])].set(z[:2])),
        (49, lambda z: z.reshape(7, 7) @ z.reshape(7, 7) / 7 / z.reshape(7, 7)),
        (64, lambda z: z.reshape(8, 8) @ z.reshape(8, 8) / 8 / z.reshape(8, 8)),
        (5000, lambda z: z.mean() + 0 * z),
        (1, lambda z: z * ONES(0.5)),
    ],
    ids=["LAPACK", "callback", "sort and scatter", "small product", "product", "long sum", "long constant"],
)
def test_f_may_use_what_cannot_be_compiled_into_one_loop(states, identity):
    xs = jd.solve(lambda t, x, z, _: -identity(z[0]).ravel(), np.ones(states), [0, 1.5], 0.3).xs
    np.testing.assert_allclose(xs[-1], decay_from_one(1.5, tau=0.3), atol=1e-8)


def test_a_first_call_under_jit_is_compiled_once():
    """Loading the solver's modules inside the trace must not void the program that is being built."""
    script = """
import jax, jaxdelay as jd
decay = jax.jit(lambda p: jd.solve(lambda t, x, lagged, p: -p * lagged[0], 1.0, [0, 1], 1, p, throw=False).xs)
decay(0.2)
with jax.log_compiles():
    decay(0.3)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Compiling" not in run.stderr
