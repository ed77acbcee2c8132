import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jaxdelay as jd
from jaxdelay.files import formats
from tests.reference import shared

ROWS = 40
DATA = np.round(np.random.default_rng(0).normal(size=(ROWS, 4)) * [0, 900, 2, 30], 2)
DATA[:, 0] = np.arange(ROWS) / 50


def body(separator=",", cell="{:.2f}".format, data=DATA):
    return "".join(separator.join(map(cell, row)) + "\n" for row in data)


def commas(value):
    return f"{value:,.2f}".translate(str.maketrans(".,", ",."))


def with_line(number, line, text=None):
    """The clean file with the line of this number replaced."""
    lines = (text or CLEAN).splitlines()
    lines[number - 1] = line
    return "\n".join(lines) + "\n"


HEADER = "t,x1,x2,u\n"
CLEAN = HEADER + body()
EUROPEAN = "t;x1;x2;u\n" + body(";", lambda value: commas(value).replace(".", ""))
SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "spaces around commas": CLEAN.replace(",", " , "),
    "aligned": "    t (s)  x1 (mm)  x2 [mm / s]   u\n" + body(" ", "{:9.2f}".format),
    "numpy comment": "# a rig\n# t x1 x2 u\n" + body(" ", "{:.18e}".format),
    "comma names over spaces": "# t, x1, x2, u\n" + body(" "),
    "MATLAB comment": "% t,x1,x2,u\n" + body(),
    "decimal commas": EUROPEAN,
    "decimal commas and tabs": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": HEADER + body(",", lambda value: f'"{commas(value)}"'),
    "thousands points": "t;x1;x2;u\n" + body(";", commas),
    "thousands commas": HEADER + body(",", '"{:,.2f}"'.format),
    "typographic minus": CLEAN.replace("-", "−"),
    "Windows": CLEAN.replace("\n", "\r\n"),
    "Windows twice": CLEAN.replace("\n", "\r\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "old Mac with titles": ("Rig 7\n\n" + CLEAN).replace("\n", "\r"),
    "capitals": " T , X1 , X2 , U \n" + body(),
    "name on two lines": 't,"x1\n(mm)",x2,u\n' + body(),
    "empty rows": "\n\n" + CLEAN.replace("\n0.10,", "\n\n,,,\n  \n0.10,") + ",,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on data": HEADER + body().replace("\n", ",\n"),
    "titles": "Rig 7, run 2\nDate,2024-03-04\nRate,50\nGain,1,1,1\n\n" + CLEAN,
    "padded titles": "Rig 7,,,\nSample time (ms),20,,\n" + CLEAN,
    "long preamble": "".join(f"setting {k}: {k}\n" for k in range(300)) + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "units row": HEADER + "s,mm,mm/s,N\n" + body(),
    "groups and units": "Clock,Sensors,,Drive\n" + HEADER + "[s],[mm],[mm/s],[N]\n" + body(),
    "rule under the names": HEADER + "---,---,---,---\n" + body(),
    "footer": CLEAN + "\nTotal,1.5,2.5,3.5\nRows,40\nEnd of log, 0 errors, 0 warnings, 1 run, 2 s, ok\n",
    "cut off": CLEAN + "0.80,1",
    "notes between rows": CLEAN.replace("\n0.10,", "\n# valve opened\nt,x1,x2,u\n0.10,"),
    "text columns": "mode,t,x1,x2,u,note\n"
    + "".join(f"auto,{r},all is well so far\n" for r in body().split()),
    "index column": ",t,x1,x2,u\n" + "".join(f"{k},{row}\n" for k, row in enumerate(body().split())),
    "time last": "u,x2,x1,t\n" + body(data=DATA[:, ::-1]),
    "newest first": HEADER + body(data=DATA[::-1]),
}


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", **options):
        (tmp_path / "log.csv").write_bytes(text.encode(saved_as))
        return jd.read_log(tmp_path / "log.csv", **{"states": ["x1", "x2"], "inputs": "u", **options})

    return read


def table(log):
    return np.column_stack([log.ts, log.xs, log.us])


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    np.testing.assert_array_equal(table(read(SAVED[form])), DATA)


@pytest.mark.parametrize("form", ["titles", "units row", "groups and units", "footer", "notes between rows"])
def test_positions_and_dt_skip_the_same_rows_as_names(read, form):
    log = read(SAVED[form], states=[1, "2"], inputs=-1, dt=0.02)
    np.testing.assert_allclose(table(log), DATA, atol=1e-15)
    assert (log.state_names, log.input_names, log.hold) == (("x1", "x2"), ("u",), None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_the_encoding_is_found(read, encoding):
    log = read("t,Température (°C),x2,u\n" + body(), encoding, states=["température", "x2"])
    np.testing.assert_array_equal(table(log), DATA)
    assert log.state_names[0] == "Température (°C)"


def test_another_code_page_and_separator_can_be_named(read):
    text = "Время Ток x2 u\n" + body(" ", lambda value: commas(value).replace(".", ""))
    log = read(text, "cp1251", states=["ток", "x2"], encoding="cp1251", separator=" ")
    np.testing.assert_array_equal(table(log), DATA)


@pytest.mark.parametrize("title", ["", "Run 3\n", "0,1,2,3\n"])
def test_a_file_without_names_is_read_by_position(read, title):
    log = read(title + body(), states=["1", "2"], inputs="3", time=0 if title[:1] == "0" else None)
    np.testing.assert_array_equal(table(log), DATA)


def test_a_name_made_of_digits_comes_before_a_position(read):
    log = read("t,2,1,3\n" + body(), states="1", inputs="3")
    np.testing.assert_array_equal(table(log), DATA[:, [0, 2, 3]])


def test_an_exact_name_comes_before_another_letter_case(read):
    log = read("t,T,x,U\n" + body(), states="T")
    np.testing.assert_array_equal(table(log), DATA[:, [0, 1, 3]])


def test_switches_and_percentages_are_numbers(read):
    log = read("t,x1,x2,u\n0,5%,21 °C,ON\n1,6%,22 °C,off\n")
    np.testing.assert_array_equal(table(log), [[0, 5, 21, 1], [1, 6, 22, 0]])


@pytest.mark.parametrize("blank", ["", " ", "NaN", "n/a", "#DIV/0!", "inf", "-"])
@pytest.mark.parametrize("clock", [{}, {"dt": 0.02}])
def test_a_row_with_a_blank_cell_is_dropped_and_leaves_a_gap(read, blank, clock):
    log = read(with_line(7, f"0.10,1,{blank},3"), **clock)
    np.testing.assert_allclose(table(log), np.delete(DATA, 5, axis=0), atol=1e-15)


@pytest.mark.parametrize("form", ["clean", "spaces", "trailing separators"])
@pytest.mark.parametrize("clock", [{}, {"dt": 0.02}])
def test_a_line_that_lacks_a_cell_is_dropped_and_not_shifted(read, form, clock):
    line = SAVED[form].splitlines()[6].replace(f"{DATA[5, 1]:.2f}{' ' if form == 'spaces' else ','}", "")
    log = read(with_line(7, line, SAVED[form]), states="x1", inputs="x2", **clock)
    np.testing.assert_allclose(table(log), np.delete(DATA, 5, axis=0)[:, :3], atol=1e-15)


@pytest.mark.parametrize(
    ("line", "rows"),
    [("auto,0.10,1,2,3", ROWS), ("auto,0.10,1,2,,fine", ROWS), ("auto,0.10,2,3,fine", ROWS - 1)],
)
def test_a_line_may_lack_its_last_note_or_leave_an_unused_cell_empty(read, line, rows):
    assert len(read(with_line(7, line, SAVED["text columns"]), states="x1", inputs="x2").ts) == rows


def test_one_name_may_stand_over_a_date_and_a_time_between_spaces(read):
    log = read("stamp x1 x2 u\n2024-03-04 10:00:00 1 2 3\n2024-03-04 10:00:02 4 5 6\n")
    np.testing.assert_array_equal(table(log), [[0, 1, 2, 3], [2, 4, 5, 6]])


def test_an_unused_column_that_stops_costs_no_rows(read):
    rows = "".join(f"{k if k < 5 else ''},1,2,3\n" for k in range(100))
    assert len(read(HEADER + rows, dt=1).ts) == 100


def sparse(column, values):
    """The clean file with only `values[k]` written in row k of one column."""
    rows = [line.split(",") for line in body().split()]
    for k, row in enumerate(rows):
        row[column] = str(values.get(k, ""))
    return HEADER + "".join(",".join(row) + "\n" for row in rows)


def test_an_input_written_only_when_it_changes_is_held(read):
    log = read(sparse(3, {0: 5, 7: 9, 30: 5}))
    np.testing.assert_array_equal(log.us[:, 0], [5] * 7 + [9] * 23 + [5] * 10)


def test_frequent_switching_is_held_but_frequent_dropouts_are_not(read):
    written = [k for k in range(ROWS) if k % 3 != 2]
    assert len(read(sparse(3, {k: i % 2 for i, k in enumerate(written)})).ts) == ROWS
    assert len(read(sparse(3, {k: np.sin(k / 5) for k in written})).ts) == len(written)


def test_a_sparse_state_asks_whether_to_hold_or_drop(read):
    text = sparse(1, {0: 5, 10: 9, 20: 5})
    with pytest.raises(jd.JaxdelayError, match=r"3 of the 40 rows.*'x1' is blank in 37.*blanks='hold'"):
        read(text)
    np.testing.assert_array_equal(read(text, blanks="hold").xs[:, 0], [5] * 10 + [9] * 10 + [5] * 20)
    np.testing.assert_array_equal(read(text, blanks="drop").ts, [0, 0.2, 0.4])


def test_an_input_whose_channel_died_is_not_held(read):
    with pytest.raises(jd.JaxdelayError, match="'u' is blank in 30"):
        read(sparse(3, {k: k for k in range(10)}))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"states": "x3"}, r"no column 'x3'.*0: 't', 1: 'x1', 2: 'x2', 3: 'u'"),
        (CLEAN, {"states": 4}, "no column 4"),
        (CLEAN, {"states": 1.5}, "name or its position"),
        (CLEAN, {"states": []}, "a column or more"),
        (CLEAN, {"states": "u"}, "'u' is chosen twice"),
        (CLEAN, {"dt": -1}, "positive `dt`"),
        (CLEAN, {"dt": 1, "time": "t"}, "either `time` or"),
        (CLEAN, {"blanks": "zero"}, "'drop' or 'hold'"),
        ("t,x (a),x (b),u\n" + body(), {"states": "x"}, r"fits the columns \[1, 2\]"),
        (body(), {}, "no header.*positions"),
        (with_line(9, "0.14,1,about 2,3"), {}, "line 9: 'about 2' in 'x2'"),
        (with_line(2, "0,1,about 2,3"), {}, "line 2: 'about 2' in 'x2'"),
        (with_line(9, "0.14,1,2,0.16,1,2,3"), {}, "line 9, has more than the 4 values"),
        (CLEAN + "".join(f"{t},1,2\n" for t in range(1, 9)), {}, "8 lines with fewer than 4 values.*line 42"),
        (with_line(9, '0.14,"1,2,3'), {}, "unclosed quote"),
        (with_line(9, "0,1,2,3"), {}, "line 9: the time turns back, from 0.12 to 0"),
        (EUROPEAN.replace(";", ","), {"states": 1, "inputs": 3}, "line 2, has 8 values.*semicolons"),
        ('t,x1,x2,u\n0,"1,234",2,3\n1,"1,235",2,3\n', {}, "line 2: '1,234'.*decimal mark in doubt"),
        (sparse(3, {}), {}, "'u' of log.csv is empty"),
        (HEADER, {}, "no rows of numbers"),
        ("", {}, "no rows of numbers"),
    ],
)
def test_a_refusal_names_the_cause(read, text, options, message):
    with pytest.raises(jd.JaxdelayError, match=message):
        read(text, **options)


def test_a_missing_or_oversized_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(jd.JaxdelayError, match="no file at"):
        jd.read_log(tmp_path / "absent.csv", states=1, inputs=2)
    monkeypatch.setattr(formats, "MAX_BYTES", 100)
    with pytest.raises(jd.JaxdelayError, match="more than the limit"):
        read(CLEAN)


def test_faults_far_below_the_lines_that_give_the_layout_are_found(read):
    data = np.column_stack([np.arange(3500), np.tile(DATA[:35, 1:], (100, 1))])
    text = "A title\n" + HEADER + body(data=data) + "Total,1,2,3\n"
    np.testing.assert_array_equal(table(read(text)), data)
    with pytest.raises(jd.JaxdelayError, match="line 2002: 'x'"):
        read(with_line(2002, "1999,x,2,3", text))
    for line in "2000,2,3,4,5", "2000,2,3,4,5,6,7":
        with pytest.raises(jd.JaxdelayError, match="line 2003,"):
            read(with_line(2003, line, text))
    assert len(read(with_line(2003, "2000,2,3", text), states="x1", inputs="x2").ts) == 3499


@hypothesis.given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 3), min_size=2, max_size=20),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", ".")]),
)
def test_any_doubles_come_back(tmp_path_factory, rows, dialect):
    separator, mark = dialect
    data = np.column_stack([np.arange(len(rows)) / 8, rows])
    path = tmp_path_factory.mktemp("logs") / "log.txt"
    path.write_text(
        HEADER.replace(",", separator) + body(separator, lambda v: str(v).replace(".", mark), data)
    )
    np.testing.assert_allclose(table(jd.read_log(path, states=["x1", "x2"], inputs="u")), data, rtol=1e-15)


def test_measured_logs_match_numpy():
    path = shared("measured/two_heaters_steps.txt")
    log = jd.read_log(path, states=["Temperature 1", "Temperature 2"], inputs=["Heater 1", "heater_2"])
    np.testing.assert_allclose(
        table(log), np.loadtxt(path, delimiter=",", skiprows=1)[:, [0, 3, 4, 1, 2]], 1e-15
    )
    assert jd.read_log(shared("measured/heater_constant.csv"), states="T1", inputs="Q1").ts.shape == (901,)
