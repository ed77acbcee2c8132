import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxdelay as jd
from jaxdelay.sweeps import ledger


def nested(x, mode):
    return {"pair": (jnp.log(x), None, x > 1), "by_number": {3: 1j * x}, "log": jd.Trajectory([0], x[None])}


def test_a_saved_sweep_reopens_with_its_values_and_statuses(tmp_path):
    result = jd.sweep(nested, {"x": [0.0, 2.0], "mode": ["a", "b"]})
    result.save(tmp_path / "sweep")
    reopened = jd.SweepResult.load(tmp_path / "sweep")
    assert eqx.tree_equal(reopened.values["pair"], result.values["pair"])
    np.testing.assert_array_equal(reopened.values["by_number"][3], [[0, 0], [2j, 2j]])
    np.testing.assert_array_equal(reopened.values["log"]["xs"], result.values["log"].xs)
    np.testing.assert_array_equal(reopened.message, result.message)
    pd.testing.assert_frame_equal(reopened.to_frame(), result.to_frame(), check_like=True)
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]


def test_a_file_of_release_0_1_0_opens_whole():
    result = jd.SweepResult.load(Path(__file__).with_name("sweep_v1.npz"))
    assert {name: points.tolist() for name, points in result.axes.items()} == {
        "x": [0, 2],
        "mode": ["a", "b"],
    }
    logarithm, nothing, large = result.values["pair"]
    np.testing.assert_allclose(logarithm, [[-np.inf] * 2, [np.log(2)] * 2])
    assert nothing is None and large.tolist() == [[False] * 2, [True] * 2]
    assert result.values["by_number"][3][1].tolist() == [[2, -2]] * 2
    assert result.status.tolist() == [["nonfinite"] * 2, ["ok"] * 2] and "NaN" in result.message[0, 0]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    jd.SweepResult.of({"x": [1]}, np.array([5.0])).save(tmp_path / "sweep.npz")

    def full_disk(file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(jd.JaxdelayError, match="No space left"):
        jd.SweepResult.of({"x": [1]}, np.array([6.0])).save(tmp_path / "sweep.npz")
    assert jd.SweepResult.load(tmp_path / "sweep.npz").values == 5 and len(list(tmp_path.iterdir())) == 1


def test_an_interrupted_sweep_computes_only_what_is_left(tmp_path, monkeypatch):
    seen, path, record = [], tmp_path / "sweep.npz", ledger.Ledger.record

    def run():
        def square(x):
            jax.debug.callback(lambda x: seen.append(float(x)), x)
            return x**2

        return jd.sweep(square, {"x": np.arange(20.0)}, path=path, block_size=1)

    def interrupted(self, cells, outcome):
        if cells[0] == 7:
            # What a killed process would leave behind.
            assert jd.SweepResult.load(path).ok.sum() > 0
            raise KeyboardInterrupt
        record(self, cells, outcome)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ledger.Ledger, "record", interrupted)
        patch.setattr(ledger, "SAVE_SECONDS", 0)
        patch.setattr(ledger, "SAVE_SHARE", np.inf)
        run()
    assert jd.SweepResult.load(path).status.tolist() == ["ok"] * 7 + ["pending"] * 13
    jax.effects_barrier()
    seen.clear()
    np.testing.assert_array_equal(run().values, np.arange(20) ** 2)
    jax.effects_barrier()
    assert sorted(seen) == list(range(7, 20)) and jd.SweepResult.load(path).ok.all()


@pytest.mark.parametrize(
    "change", [{"factor": 3.0}, {"last": 1.0}, {"xs": [1.0, 3.0]}, {"data": np.zeros(2)}]
)
def test_the_file_of_another_sweep_is_refused_and_kept(tmp_path, change):
    def run(factor=2.0, last=0.0, xs=(1.0, 2.0), data=(1.0, 1.0)):
        table = np.append(np.arange(5000.0), last)

        def function(x, data):
            return factor * x + jax.jit(lambda x: jnp.sum(x * table))(x) + data.sum()

        return jd.sweep(function, {"x": xs}, shared={"data": np.array(data)}, path=tmp_path / "sweep.npz")

    first = run()
    with pytest.raises(jd.JaxdelayError, match="from another sweep"):
        run(**change)
    np.testing.assert_array_equal(run().values, first.values)


def test_other_files_and_newer_formats_are_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jd.JaxdelayError, match="not a saved sweep"):
        jd.sweep(lambda x: x, {"x": [1]}, path=tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    np.savez(tmp_path / "new.npz", header=json.dumps({"format": "jaxdelay sweep", "version": 2}))
    with pytest.raises(jd.JaxdelayError, match="version 2"):
        jd.SweepResult.load(tmp_path / "new.npz")
