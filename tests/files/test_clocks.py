"""Channels with their own clocks, sheets or rates."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal

import jaxdelay as jd

from .test_binary_logs import workbook

START = pd.Timestamp("2024-03-04 23:59:30")
RNG = np.random.default_rng(0)
SWITCHES, LEVELS = np.r_[-3, np.sort(RNG.uniform(0, 50, 9)).round(2)], RNG.normal(size=10).round(3)


def temperature(t):
    return np.sin(0.3 * t)


def smooth(t):
    return np.cos(0.05 * t)


def steps(t):
    return LEVELS[np.searchsorted(SWITCHES, t, "right") - 1]


SLOW, FAST = np.arange(60.0), np.arange(600) / 10
# The times of the state, the times and the signal of the input, and the times that the log should have.
CASES = {
    "one clock": (SLOW, SLOW, smooth, SLOW),
    "staggered": (SLOW, SLOW + 0.3, smooth, SLOW[1:]),
    "fast input": (SLOW, FAST, smooth, SLOW),
    "slow input": (FAST, SLOW, smooth, SLOW),
    "on change": (SLOW, SWITCHES, steps, SLOW),
}


def long_rows(channels):
    parts = [pd.DataFrame({"TagName": tag, "Time": t, "Value": v}) for tag, (t, v) in channels.items()]
    return pd.concat(parts, ignore_index=True)


def historian(folder, channels):
    rows = long_rows(channels).sort_values("Time")
    rows["Time"] = (START + pd.to_timedelta(rows["Time"], "s").dt.round("ms")).dt.strftime("%d.%m.%Y %T,%f")
    rows.assign(Quality="Good").to_csv(folder / "log.csv", sep=";", decimal=",", index=False)
    return folder / "log.csv"


def no_header(folder, channels):
    long_rows(channels).to_csv(folder / "log.csv", header=False, index=False)
    return folder / "log.csv"


def records(folder, channels):
    long_rows(channels).to_json(folder / "log.json", orient="records", double_precision=15)
    return folder / "log.json"


def pairs(folder, channels):
    parts = [pd.DataFrame({f"{name} Time": t, name: v}) for name, (t, v) in channels.items()]
    pd.concat(parts, axis=1).to_csv(folder / "log.csv", index=False)
    return folder / "log.csv"


def wide(folder, channels):
    long_rows(channels).pivot(index="Time", columns="TagName", values="Value").to_csv(folder / "log.csv")
    return folder / "log.csv"


def sheets(folder, channels):
    rows = {name: [("Time", "Value"), *np.transpose(one).tolist()] for name, one in channels.items()}
    return workbook(folder / "log.xlsx", **rows)


def groups(folder, channels):
    with h5py.File(folder / "log.h5", "w") as file:
        for name, (t, v) in channels.items():
            file[f"run/{name}/time"], file[f"run/{name}/data"] = t, v
    return folder / "log.h5"


def struct_array(folder, channels):
    array = np.array(
        [(name, *one) for name, one in channels.items()], [(f, object) for f in ("name", "time", "values")]
    )
    scipy.io.savemat(folder / "log.mat", {"signals": array})
    return folder / "log.mat"


def series(folder, channels):
    document = [{"name": name, "time": t.tolist(), "values": v.tolist()} for name, (t, v) in channels.items()]
    (folder / "log.json").write_text(json.dumps(document))
    return folder / "log.json"


def vectors(folder, channels):
    times = {f"t_{name}": t for name, (t, _) in channels.items()}
    np.savez(folder / "log.npz", **times, **{name: v for name, (_, v) in channels.items()})
    return folder / "log.npz"


@pytest.mark.parametrize(
    "save", [historian, no_header, records, pairs, wide, sheets, groups, struct_array, series, vectors]
)
@pytest.mark.parametrize("case", CASES)
def test_each_channel_is_read_at_its_own_times(tmp_path, save, case):
    state_times, input_times, signal, expected = CASES[case]
    channels = {"temp": (state_times, temperature(state_times)), "valve": (input_times, signal(input_times))}
    log = jd.read_log(save(tmp_path, channels), states="temp", inputs="valve")
    assert_allclose(log.ts, expected - expected[0] * (save is historian), atol=1e-9)
    assert_allclose(log.xs[:, 0], temperature(expected), atol=1e-9)
    # A straight line errs by at most h² / 8 of the second derivative.
    assert_allclose(log.us[:, 0], signal(expected), atol=0.05**2 / 8)
    assert log.notes or case == "one clock"


def test_a_gap_in_one_channel_is_not_bridged():
    times = np.delete(SLOW, range(20, 30)) + 0.5
    rows = long_rows({"x": (SLOW, temperature(SLOW)), "u": (times, smooth(times))})
    assert_array_equal(jd.read_log(rows, states="x", inputs="u").ts, np.delete(SLOW, [0, *range(20, 31)]))


@pytest.mark.parametrize(("good", "bad"), [("Good", "Bad"), (192, 24)])
def test_readings_of_bad_quality_are_left_out(good, bad):
    rows = long_rows({"x": (SLOW, SLOW), "u": (SLOW, smooth(SLOW))}).astype(object).assign(Quality=good)
    rows.loc[5, ["Value", "Quality"]], rows.loc[69, "Value"] = (0, bad), "I/O Timeout"
    log = jd.read_log(rows, states="x", inputs="u")
    assert_array_equal(log.ts, np.delete(SLOW, [5, 9]))
    assert any("row 5" in note for note in log.notes)


def test_a_state_that_is_written_on_change_can_be_held():
    rows = long_rows({"x": (SWITCHES, LEVELS), "u": (SLOW, smooth(SLOW))})
    assert_array_equal(jd.read_log(rows, states="x", inputs="u", blanks="hold").xs[:, 0], steps(SLOW))


def test_a_second_clock_for_the_same_rows_is_no_channels_own():
    frame = pd.DataFrame({"t": SLOW, "x": SLOW, "runtime": 3 * SLOW // 2, "u": smooth(SLOW)})
    log = jd.read_log(frame, states="x", inputs="u")
    assert_array_equal(log.us[:, 0], smooth(SLOW))
    assert "not ['runtime']" in log.notes[0]


@pytest.mark.parametrize("names", [["t", "T_1", "x", "u"], ["t", "t1", "x", "u"], ["t", "u", "t1", "x"]])
def test_a_rising_temperature_is_no_channels_clock(names):
    frame = pd.DataFrame({name: SLOW if name == "t" else SLOW**1.1 for name in names})
    log = jd.read_log(frame, states="x", inputs="u")
    assert_array_equal(np.c_[log.ts, log.xs], np.c_[SLOW, SLOW**1.1])


def test_clocks_or_rates_can_be_named(tmp_path):
    np.savez(tmp_path / "log.npz", x=np.c_[SLOW, temperature(SLOW)], u=np.c_[FAST, smooth(FAST)])
    for clocks in {"time": ["x[0]", "u[0]"]}, {"dt": [1, 0.1]}:
        log = jd.read_log(tmp_path / "log.npz", states="x[1]", inputs="u[1]", **clocks)
        assert_allclose(np.c_[log.ts, log.us], np.c_[SLOW, smooth(SLOW)])
    with pytest.raises(jd.JaxdelayError, match=r"different lengths.*`dt` for each"):
        jd.read_log(tmp_path / "log.npz", states="x[1]", inputs="u[1]", dt=1)


def test_a_name_in_two_sheets_must_say_which(tmp_path):
    rows = [(k, k % 3) for k in range(9)]
    path = workbook(
        tmp_path / "log.xlsx", a=[("t", "x"), *rows], b=[("t", "x"), *rows], c=[("t", "u"), *rows]
    )
    with pytest.raises(jd.JaxdelayError, match=r"\['a.x', 'b.x'\]"):
        jd.read_log(path, states="x", inputs="u")
    assert jd.read_log(path, states=["a.x", "b!x"], inputs="u").xs.shape == (9, 2)
    assert "and not ['b']" in jd.read_log(path, states="x", inputs=None).notes[0]


@pytest.mark.parametrize(
    ("times", "key", "message"),
    [
        (SLOW - 100, "u", "do not overlap"),
        (SLOW[:20], "u", "Only 20 of the 60 rows"),
        (SLOW, "uu", r"Did you mean 'u'.*tags include \['x', 'u'\]"),
    ],
)
def test_a_refusal_names_the_cause(times, key, message):
    with pytest.raises(jd.JaxdelayError, match=message):
        jd.read_log(long_rows({"x": (SLOW, SLOW), "u": (times, smooth(times))}), states="x", inputs=key)
