import datetime

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io

import jaxdelay as jd

T = np.arange(12) / 4
X = np.random.default_rng(0).normal(size=(12, 2)).round(6)
U = np.arange(12) % 3
FRAME = pd.DataFrame({"t": T, "x1": X[:, 0], "x2": X[:, 1], "u": U})
START = datetime.datetime(2024, 3, 4, 23, 59, 59)


def save_v73(path, variables):
    """MATLAB's HDF5 layout: transposed matrices with their class, after a header of 512 bytes."""

    def store(group, fields):
        for name, value in fields.items():
            if isinstance(value, dict):
                kind = "struct"
                store(group.create_group(name), value)
            elif isinstance(value, str):
                kind, group[name] = "char", np.array([[ord(letter)] for letter in value], np.uint16)
            else:
                kind, group[name] = "double", np.atleast_2d(value).T.astype(float)
            group[name].attrs["MATLAB_class"] = np.bytes_(kind)

    with h5py.File(path, "w", userblock_size=512) as file:
        store(file, variables)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


WRITERS = {
    "log.npz": lambda path, variables: np.savez(path, **variables),
    "log.mat": scipy.io.savemat,
    "v73.mat": save_v73,
}


def check(source, states=("x1", "x2"), inputs="u", **options):
    log = jd.read_log(source, states=states, inputs=inputs, **options)
    np.testing.assert_array_equal(np.column_stack([log.ts, log.xs, log.us]), FRAME)
    return log


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("matrix", [X, X.T])
def test_a_matrix_gives_its_columns_whichever_way_it_lies(tmp_path, name, matrix):
    WRITERS[name](tmp_path / name, {"t": T, "x": matrix, "u": U[:, None], "gain": 2.0, "other": np.ones(30)})
    assert check(tmp_path / name, states="x").state_names == ("x[0]", "x[1]")
    check(tmp_path / name, states=["x[0]", "x[1]"])


@pytest.mark.parametrize("name", ["log.mat", "v73.mat"])
def test_the_fields_of_a_structure_go_by_either_name(tmp_path, name):
    WRITERS[name](tmp_path / name, {"run": {"time": T, "x": X, "u": U, "note": "a rig"}})
    check(tmp_path / name, states="x", inputs="run.u")


@pytest.mark.parametrize("name", WRITERS)
def test_a_lone_matrix_is_read_by_position(tmp_path, name):
    WRITERS[name](tmp_path / name, {"data": FRAME.to_numpy()})
    check(tmp_path / name, states=[1, 2], inputs=3, time=0)


def test_a_record_array_is_read_by_name(tmp_path):
    np.save(tmp_path / "log.npy", FRAME.to_records(index=False))
    check(tmp_path / "log.npy")


@pytest.mark.parametrize(
    "stamp",
    [
        float,
        lambda t: START + datetime.timedelta(seconds=t),
        lambda t: (START + datetime.timedelta(seconds=t)).time(),
        lambda t: datetime.timedelta(seconds=t),
    ],
)
def test_a_sheet_may_have_titles_margins_and_totals(tmp_path, stamp):
    rows = [[None, stamp(t), x1, str(x2), u] for t, x1, x2, u in FRAME.itertuples(index=False)]
    rows = [
        ["Run 7"],
        [],
        [None, "Time", "X1 (mm)", "x2", "u"],
        *rows[:5],
        [],
        *rows[5:],
        [None, "Sum", 1, 2, 3],
    ]
    check(workbook(tmp_path / "log.XLSX", about=[["rate", "gain"], [4, 1]], run=rows))


def test_a_sheet_can_be_named_and_faults_give_its_row(tmp_path):
    good = [list(FRAME), *FRAME.to_numpy().tolist()]
    path = workbook(tmp_path / "log.xlsx", first=[*good[:4], [0.75, 1, "low", 2], *good[5:]], second=good)
    check(path, sheet="second")
    with pytest.raises(jd.JaxdelayError, match="sheet 'first', row 5: 'low' in 'x2'"):
        check(path)
    with pytest.raises(jd.JaxdelayError, match=r"no sheet 'third'.*'second'"):
        check(path, sheet="third")


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_index("t"),
        FRAME.convert_dtypes(),
        FRAME.astype(str),
        FRAME.assign(t=1_700_000_000_000_000_001 + (T * 1e9).astype(int)),
        FRAME.drop(columns="t").set_index(pd.to_timedelta(T, "s")),
        FRAME.drop(columns="t").set_index(pd.date_range(START, periods=12, freq="250ms", tz="Asia/Tokyo")),
        FRAME.set_axis(pd.MultiIndex.from_arrays([list(FRAME), ["s", "mm", "mm", "N"]]), axis=1),
    ],
)
def test_a_dataframe_is_read_and_left_unchanged(frame):
    before = frame.copy()
    check(frame)
    pd.testing.assert_frame_equal(frame, before)


def test_integer_labels_of_a_dataframe_come_before_positions():
    check(FRAME.set_axis([1, 2, 3, 4], axis=1), states=[2, 3], inputs=4, time=1)


@pytest.mark.parametrize("name", ["log.xlsx", "log.mat", "log.npz"])
def test_a_damaged_file_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK not what its name says" * 9)
    with pytest.raises(jd.JaxdelayError, match=f"{name} cannot be read"):
        check(tmp_path / name)


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.savez(tmp_path / "log.npz", x=np.array([{}, {}]))
    with pytest.raises(jd.JaxdelayError, match="cannot be read"):
        check(tmp_path / "log.npz")
