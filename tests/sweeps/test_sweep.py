import dataclasses
import threading

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from jaxdelay.results import Status
from jaxdelay.sweeps import blocks, program


class Outcome(Status):
    successful = 0, ""
    too_large = 1, "Use less."


def noisy(seed, scale):
    """Sums and products, whose last bits depend on how XLA lays them out."""
    x = scale * jax.random.normal(jax.random.key(seed), (300, 3))
    return {"mean": x.mean(), "solved": jnp.linalg.solve(x.T @ x, x[0])}


def test_values_have_the_axes_leading_in_the_order_given():
    b, a = [1, 2], np.linspace(0, 1, 37)
    result = jd.sweep(
        lambda a, b: {"sum": a + b, "pair": (jnp.array([a, b]), None, "text")}, {"b": b, "a": a}
    )
    np.testing.assert_array_equal(result.values["sum"], np.add.outer(b, a))
    np.testing.assert_array_equal(result.values["pair"][0][1, :, 0], a)
    assert result.values["pair"][1:] == (None, "text")
    assert result.shape == (2, 37) and result.ok.all() and repr(result) == "SweepResult(2 b × 37 a: 74 ok)"


def test_a_cell_equals_the_single_call():
    result = jd.sweep(noisy, {"seed": range(35), "scale": [1.0, 3.0]})
    np.testing.assert_allclose(result.values["solved"][34, 1], jax.jit(noisy)(34, 3.0)["solved"], rtol=1e-12)


@hypothesis.given(st.integers(1, 100))
def test_no_bit_depends_on_the_batch_size(batch_size):
    axes = {"seed": range(35), "scale": [1.0, 3.0]}
    assert eqx.tree_equal(jd.sweep(noisy, axes, batch_size=batch_size).values, jd.sweep(noisy, axes).values)


def test_one_compilation_serves_each_static_value_and_every_later_call(compiled):
    def power(x, order, data):
        return data["offset"] + x ** jnp.arange(order)

    for offset in (0.0, 10.0):
        axes = {"order": np.array([2, 3]), "x": offset + np.arange(40.0)}
        result = jd.sweep(power, axes, static="order", shared={"data": {"offset": np.array(offset)}})
    assert len(compiled) == 2
    # The shorter output is padded, which is no failure.
    np.testing.assert_array_equal(result.values[:, 0], [[11, 20, np.nan], [11, 20, 110]])
    assert result.ok.all()


def test_axes_may_hold_arrays_keys_text_and_objects():
    keys = jax.random.split(jax.random.key(0), 2)
    plants = [jd.DelaySystem([[a]], [[1.0]], tau=1.0) for a in (2.0, 3.0)]

    def mixed(key, gain, mode, plant):
        return {"add": jnp.add, "times": jnp.multiply}[mode](plant.A[0, 0], gain[1] * jax.random.normal(key))

    axes = {"key": keys, "gain": [[0, 1], [0, 5]], "mode": ["add", "times"], "plant": plants}
    result = jd.sweep(mixed, axes)
    assert result.values[1, 1, 1, 0] == pytest.approx(2 * 5 * jax.random.normal(keys[1]))
    assert result.to_frame()["mode"].tolist()[:4] == ["add", "add", "times", "times"]


@pytest.mark.parametrize("block_size", [1, 8])
def test_a_failed_cell_spoils_nothing_else(block_size):
    def fragile(x):
        x = eqx.error_if(x, (x == 3) | (x == 4), "Three and four are out.")
        return {"root": jnp.sqrt(x - 1) / (x != 9), "result": jd.Result.first((x > 8, Outcome.too_large))}

    result = jd.sweep(fragile, {"x": np.arange(10.0)}, block_size=block_size)
    assert result.status.tolist() == ["nonfinite", "ok", "ok", "error", "error", *["ok"] * 4, "too_large"]
    assert result.message[[1, 3, 9]].tolist() == ["", "Three and four are out.", "Use less."]
    np.testing.assert_array_equal(result.values["root"][result.ok], np.sqrt([0, 1, 4, 5, 6, 7]))
    assert np.isnan(result.values["root"][3])


def test_a_static_value_that_raises_fails_only_its_own_cells():
    result = jd.sweep(lambda x, n: x * (6 // n), {"x": [1.0, 2.0], "n": [0, 2]}, static=["n"])
    assert result.status.tolist() == [["error", "ok"]] * 2 and "by zero" in result.message[0, 0]
    assert result.values[:, 1].tolist() == [3, 6]


def test_a_function_that_never_works_raises_its_own_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        jd.sweep(lambda x: x, {"y": [1]})


on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator has other blocks")


@on_cpu
def test_the_block_shrinks_to_the_memory_that_the_compiled_program_needs(monkeypatch):
    monkeypatch.setattr(blocks, "HOST_BYTES", 40_000)
    traced = program.Program(lambda x: jnp.sort(jnp.sin(x * jnp.arange(1000)))[7], {}, {"x": np.ones(1)})
    block, calls, compiled = traced.plan(100_000, None)
    assert block > 1 and calls * compiled.memory_analysis().temp_size_in_bytes <= 40_000


@on_cpu
@pytest.mark.skipif(blocks.cores() < 2, reason="needs two cores")
def test_blocks_run_at_the_same_time_on_one_device():
    both = threading.Barrier(2, timeout=20)

    def meet(x):
        return x + jax.pure_callback(lambda _: 0.0 * both.wait(), x, x)

    assert jd.sweep(meet, {"x": [1.0, 2.0]}).ok.all()


def test_factorisations_in_several_threads_finish():
    def factorised(seed):
        x = jax.random.normal(jax.random.key(seed), (24, 24))
        return jnp.linalg.eigvalsh(x @ x.T)[-1] / jnp.linalg.svd(x, compute_uv=False)[0] ** 2

    np.testing.assert_allclose(jd.sweep(factorised, {"seed": range(2048)}).values, 1)


def test_a_design_is_judged_by_its_own_result():
    def design(a):
        return jd.lqr(jd.DelaySystem([[a]], [[a - 1]], tau=1.0, Ad=[[0.1]]), 1, 1, basis_size=3, throw=False)

    result = jd.sweep(design, {"a": [2.0, 1.0]})
    assert result.ok.tolist() == [True, False] and result.status[1] == result.values.result.name[1]
    np.testing.assert_allclose(result.values.controller.K0[0], design(2.0).controller.K0)


def test_the_frame_has_a_row_per_cell_and_a_column_per_entry():
    def outputs(a, b):
        return {"a": a * b, "K": jnp.array([[a, b]]), "long": jnp.zeros(100)}

    frame = jd.sweep(outputs, {"a": [1, 2], "b": [3, 4, 5]}).to_frame()
    assert list(frame) == ["a", "b", "K[0,0]", "K[0,1]", "a_", "long", "status"]
    assert frame.drop(columns="long").iloc[4].tolist() == [2, 4, 2, 4, 8, "ok"]
    assert frame["long"][4].shape == (100,)


def test_a_result_can_be_made_from_values():
    result = jd.SweepResult.of({"x": [1, 2]}, jnp.array([1.0, jnp.inf]))
    assert dataclasses.replace(result, values=-result.values).status.tolist() == ["ok", "nonfinite"]


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ([1, 2], {}, "must be a dict"),
        ({"x": []}, {}, "'x' must be a list"),
        ({"x": 3}, {}, "'x' must be a list"),
        ({"x": "abc"}, {}, "'x' must be a list"),
        ({"x": [1]}, {"static": "y"}, r"static names 'y'.*\['x'\]"),
        ({"x": [1]}, {"shared": {"x": 1}}, "both an axis and shared"),
        ({"x": [1]}, {"batch_size": 0}, "batch_size must be a whole number"),
        ({"x": [1]}, {}, "Name that axis in static"),
        ({"x": range(10**12)}, {}, "limit is 10,000,000"),
        ({"x": [2**40]}, {"static": "x"}, "GiB, and the limit is 16"),
    ],
)
def test_bad_input_is_refused(axes, options, message):
    with pytest.raises(jd.JaxdelayError, match=message):
        jd.sweep(lambda x: jnp.zeros(x), axes, **options)


def test_a_cell_too_large_for_memory_is_refused():
    with pytest.raises(jd.JaxdelayError, match="GiB of working memory, and the limit is 64"):
        jd.sweep(
            lambda x: jnp.fft.fft(x * jnp.arange(2.0**20)[:, None] + jnp.arange(2**16)).sum(), {"x": [1.0]}
        )


def test_outputs_of_different_structure_are_refused():
    with pytest.raises(jd.JaxdelayError, match="structure changes"):
        jd.sweep(lambda n: [1.0] * n, {"n": [1, 2]}, static="n")


def test_a_sweep_inside_a_transformation_is_refused():
    with pytest.raises(jd.JaxdelayError, match="outside jit"):
        jax.jit(lambda a: jd.sweep(lambda x: a * x, {"x": [1.0]}).values)(2.0)
