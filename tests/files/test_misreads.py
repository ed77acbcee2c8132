"""No time is shifted, no value rescaled and no row dropped without a note."""

import datetime
import re

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdelay as jd

from .test_binary_logs import workbook


@pytest.fixture
def read(tmp_path):
    def read(header, rows, separator=",", **options):
        lines = [header, *(separator.join(map(str, row)) for row in rows)]
        (tmp_path / "log.csv").write_text("\n".join(lines) + "\n", "utf-8")
        return jd.read_log(tmp_path / "log.csv", states="x", inputs="u", **options)

    return read


def notes(log):
    return " ".join(log.notes)


@pytest.mark.parametrize("mark", ["nan", "NA", "#N/A", "null"])
@pytest.mark.parametrize("lost", [range(40, 50), range(3), range(5, 95, 9)])
def test_lost_samples_keep_their_places(read, mark, lost):
    log = read("x,u", [(mark, mark) if k in lost else (k, k % 7) for k in range(100)], dt=1)
    assert log.ts.tolist() == log.xs[:, 0].tolist() == [k for k in range(100) if k not in lost]
    assert f"Skipped lines {lost[0] + 2}," in notes(log)


def test_a_row_of_error_words_is_no_note(read):
    with pytest.raises(jd.JaxdelayError, match="line 6: 'ovf'"):
        read("x,u", [("ovf", "ovf") if k == 4 else (k, 1) for k in range(10)], dt=1)


def test_empty_cells_without_a_time_may_be_spacing_or_a_lost_sample(read, tmp_path):
    rows = [(None, None) if k == 4 else (k, k % 3) for k in range(10)]
    pd.DataFrame(rows, columns=["x", "u"]).to_csv(tmp_path / "frame.csv", index=False)
    for path in tmp_path / "frame.csv", workbook(tmp_path / "log.xlsx", run=[("x", "u"), *rows]):
        with pytest.raises(jd.JaxdelayError, match=r"6 has only empty cells.*blanks='drop'"):
            jd.read_log(path, states="x", inputs="u", dt=1)
        log = jd.read_log(path, states="x", inputs="u", dt=1, blanks="drop")
        assert log.ts.tolist() == log.xs[:, 0].tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert read("x,u", [(1, 2), (), (3, 4), (5, 6)], dt=1).ts.tolist() == [0, 1, 2]


@pytest.mark.parametrize("first", [995, -1500])
@pytest.mark.parametrize(("separator", "mark"), [(";", "."), ("\t", "."), (";", ","), ("\t", ",")])
def test_a_mark_that_may_group_thousands_is_never_guessed(read, first, separator, mark):
    values = [max(k, 0) for k in range(first, 1010)]
    rows = [(k, f"{x:,}".replace(",", mark), k % 2) for k, x in enumerate(values)]
    header = separator.join("txu")
    with pytest.raises(jd.JaxdelayError, match=rf"'1{mark}000' in 'x'.*decimal="):
        read(header, rows, separator)
    assert read(header, rows, separator, decimal=".,".replace(mark, "")).xs[:, 0].tolist() == values
    rows[-1] = (*rows[-1][:2], "0" + ".,".replace(mark, "") + "5")
    assert read(header, rows, separator).xs[:, 0].tolist() == values


@pytest.mark.parametrize(("separator", "cell"), [(";", "21,125"), ("\t", "21.125")])
def test_the_usual_mark_is_taken_for_three_decimals_throughout(read, separator, cell):
    log = read(separator.join("txu"), [(k, cell, 1) for k in range(4)], separator)
    assert (log.xs == 21.125).all() and "decimal mark" in notes(log)


@pytest.mark.parametrize("cell", ["", "manual"])
@pytest.mark.parametrize("tail", [2, 40])
@pytest.mark.parametrize("clock", [{}, {"dt": 1}])
def test_a_first_column_that_is_not_chosen_costs_no_rows(read, cell, tail, clock):
    log = read("spare,t,x,u", [(k % 5 if k < 200 - tail else cell, k, k, 1) for k in range(200)], **clock)
    assert log.ts.tolist() == list(range(200)) and log.notes == ()


@pytest.mark.parametrize("every", [2, 10])
@pytest.mark.parametrize("rate", [0.01, 0.2])
def test_a_smooth_input_that_is_logged_slowly_gives_its_own_samples(read, every, rate):
    log = read("t,x,u", [(k, k % 9, "" if k % every else np.sin(rate * k)) for k in range(400)])
    assert_array_equal(log.ts, np.arange(0, 400, every))
    assert_allclose(log.us[:, 0], np.sin(rate * log.ts))
    assert log.notes


@pytest.mark.parametrize("written", [range(0, 100, 10), np.random.default_rng(0).choice(100, 30)])
def test_too_few_or_uneven_samples_of_a_smooth_input_are_refused(read, written):
    with pytest.raises(jd.JaxdelayError, match="'u' is blank in"):
        read("t,x,u", [(k, k % 9, np.sin(k / 20) if k in written else "") for k in range(100)])


@pytest.mark.parametrize("order", [1, -1])
def test_random_steps_that_are_written_on_change_are_held_forwards_in_time(read, order):
    levels = np.random.default_rng(0).normal(size=40)
    log = read("t,x,u", [(k, k % 9, "" if k % 10 else levels[k // 10]) for k in range(400)][::order])
    assert_array_equal(log.us[:, 0], levels.repeat(10))
    assert "Held each of the 40 entries of 'u'" in notes(log)


def formatted(path, rows, **formats):
    book = openpyxl.load_workbook(workbook(path, run=[("t", "x", "u"), *rows]))
    for column, code in formats.items():
        for cell in book["run"][column]:
            cell.number_format = code
    book.save(path)
    return jd.read_log(path, states="x", inputs="u")


def test_a_percentage_is_the_same_number_in_a_workbook_and_in_text(read, tmp_path):
    sheet = formatted(tmp_path / "log.xlsx", [(0, 7, 0.4), (1, 8, 0.07), (2, 9, 1)], B='0"%"', C="0.0%")
    text = read("t,x,u", [(0, "7%", "40.0%"), (1, "8%", "7.0%"), (2, "9%", "100.0%")])
    assert (
        np.c_[sheet.xs, sheet.us].tolist() == np.c_[text.xs, text.us].tolist() == [[7, 40], [8, 7], [9, 100]]
    )
    assert "percentages in 'u'" in notes(sheet)


@pytest.mark.parametrize("code", ["h:mm:ss", "[h]:mm:ss"])
@pytest.mark.parametrize("start", [0, 22, 30])
def test_a_workbooks_clock_may_pass_a_day(tmp_path, code, start):
    log = formatted(tmp_path / "log.xlsx", [((start + k) / 24, k, 1) for k in range(60)], A=code)
    assert_allclose(log.ts, 3600 * np.arange(60))


def minutes(start, zone):
    return pd.date_range(start, periods=200, freq="min", tz="UTC").tz_convert(zone)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S %Z", "%a %b %d %I:%M:%S %p %Z %Y"])
@pytest.mark.parametrize(
    ("start", "zone"),
    [
        ("2024-03-31 00:00", "Europe/Berlin"),
        ("2024-10-27 00:00", "Europe/London"),
        ("2024-11-03 06:00", "America/Denver"),
        ("2024-04-06 15:00", "Australia/Adelaide"),
    ],
)
def test_summer_time_is_no_jump(read, spelling, start, zone):
    expected = 60 * np.arange(200)
    assert_array_equal(read("t,x,u", [(f"{t:{spelling}}", 1, 2) for t in minutes(start, zone)]).ts, expected)
    local = [(f"{t:%d.%m.%Y %H:%M}", 1, 2) for t in minutes(start, zone)]
    assert_array_equal(read("t,x,u", local, timezone=zone).ts, expected)


def test_a_change_of_the_clocks_that_the_log_does_not_explain_is_pointed_out(read):
    spring, autumn = (minutes(day, "Europe/Dublin") for day in ("2024-03-31", "2024-10-27"))
    assert "timezone=" in notes(read("t,x,u", [(f"{t:%F %T}", 1, 2) for t in spring]))
    with pytest.raises(jd.JaxdelayError, match=r"turns back.*timezone="):
        read("t,x,u", [(f"{t:%F %T}", 1, 2) for t in autumn])
    with pytest.raises(jd.JaxdelayError, match=r"zones \['GMT', 'IST'\]"):
        read("t,x,u", [(f"{t:%F %T %Z}", 1, 2) for t in spring])
    with pytest.raises(jd.JaxdelayError, match="zone 'Mars'"):
        read("t,x,u", [(f"{t:%F %T}", 1, 2) for t in spring], timezone="Mars")


@pytest.mark.parametrize(("start", "step", "unit"), [(2e12, 1e7, "ns"), (5e12, 1e6, "ns"), (2e9, 1e4, "us")])
def test_a_counter_is_not_taken_for_unix_time(read, start, step, unit):
    rows = [(int(start + k * step), k, 1) for k in range(20)]
    with pytest.raises(jd.JaxdelayError, match=r"Unix time or a counter.*time_unit"):
        read("uptime,x,u", rows)
    for log in read("uptime,x,u", rows, time_unit=unit), read(f"uptime_{unit},x,u", rows):
        assert_allclose(np.diff(log.ts), step * {"ns": 1e-9, "us": 1e-6}[unit])


def test_unix_time_may_advance_by_quarters_of_an_hour(read):
    assert read("time,x,u", [(1_700_000_000_000 + 900_000 * k, k, 1) for k in range(3)]).ts.tolist() == [
        0,
        900,
        1800,
    ]


def test_a_tiny_number_keeps_its_digits(read):
    assert read("t,x,u", [(0, "0.00000000000123456789", 1), (1, 0, 1)]).xs[0, 0] == 1.23456789e-12


def test_a_name_keeps_its_spelling(tmp_path):
    (tmp_path / "log.csv").write_text("t,x (µm),u (m³)\n0,1,2\n1,2,3\n", "cp1252")
    log = jd.read_log(tmp_path / "log.csv", states="x (μm)", inputs="u (m3)")
    assert log.state_names + log.input_names == ("x (µm)", "u (m³)")


@hypothesis.given(
    st.dictionaries(st.integers(2, 57), st.sampled_from(["{},,1", "{},5", "valve open", ",1,1"]), max_size=3)
)
def test_every_line_is_read_or_noted(tmp_path_factory, spoilt):
    lines = [spoilt.get(k, "{0},{0},1").format(k) for k in range(60)]
    (path := tmp_path_factory.mktemp("logs") / "log.csv").write_text("t,x,u\n" + "\n".join(lines))
    log = jd.read_log(path, states="x", inputs="u")
    assert log.ts.tolist() == [k for k in range(60) if k not in spoilt]
    noted = {int(line) for note in log.notes for line in re.findall(r"\d+", note.partition(":")[0])}
    assert noted == {k + 2 for k in spoilt}


def test_logs_stack_whatever_their_notes(read):
    start = datetime.datetime(2024, 1, 1)
    plain, dated = (
        read("t,x,u", [(stamp(k), k, 1) for k in range(3)])
        for stamp in (int, lambda k: start.replace(second=k))
    )
    assert plain.notes == () and "count from the first row" in notes(dated)
    assert jax.tree.map(np.subtract, plain, dated).ts.tolist() == [0, 0, 0]
