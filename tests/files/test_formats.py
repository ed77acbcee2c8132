"""Compressed text, Parquet, HDF5, JSON and MATLAB's containers, and formats that are not read."""

import bz2
import gzip
import json
import lzma
import sys
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io

import jaxdelay as jd
from jaxdelay.files import formats

from .test_binary_logs import FRAME, START, T, U, X, check

TEXT = ("A title\n" + FRAME.to_csv(index=False, sep=";", decimal=",")).encode("utf-16")
DATED = FRAME.drop(columns="t").set_index(START + pd.to_timedelta(T, "s"))


def zipped(path, **files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("suffix", "module"), [("gz", "gzip"), ("BZ2", "bz2"), ("xz", "lzma"), ("zst", "compression.zstd")]
)
def test_a_compressed_file_reads_like_a_plain_one(tmp_path, suffix, module):
    for name, content in {"log.csv": TEXT, "log.json": FRAME.to_json().encode()}.items():
        (path := tmp_path / f"{name}.{suffix}").write_bytes(pytest.importorskip(module).compress(content))
        check(path)


def test_the_log_in_an_archive_is_its_only_file_or_the_one_named(tmp_path):
    check(zipped(tmp_path / "log.zip", **{"a/": "", "a/log.csv": TEXT, "__MACOSX/a/._log.csv": "x"}))
    path = zipped(tmp_path / "two.zip", **{"first.csv": "t,x\n0,1\n", "../second.csv": TEXT})
    with pytest.raises(jd.JaxdelayError, match=r"first.csv.*sheet="):
        check(path)
    check(path, sheet="../second.csv")


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_file_that_expands_past_the_limit_is_refused_after_a_trial(tmp_path, monkeypatch, suffix, module):
    monkeypatch.setattr(formats, "TRIAL_BYTES", 2**22)
    # 9 GiB, as streams that follow each other.
    (path := tmp_path / f"log.csv.{suffix}").write_bytes(module.compress(b"0" * 2**20) * 9216)
    with pytest.raises(jd.JaxdelayError, match="more than the limit"):
        check(path)


def test_a_container_is_refused_by_the_size_that_it_declares(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 10**5)
    zeros = np.zeros(10**5)
    np.savez_compressed(tmp_path / "log.npz", x=zeros)
    scipy.io.savemat(tmp_path / "log.mat", {"x": zeros}, do_compression=True)
    zipped(tmp_path / "log.zip", log=zeros.tobytes())
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.create_dataset("x", (10**12,), float, chunks=True)
    for path in tmp_path.iterdir():
        with pytest.raises(jd.JaxdelayError, match="more than the limit"):
            check(path)


@pytest.mark.parametrize("frame", [FRAME, DATED])
def test_parquet_and_feather(tmp_path, frame):
    pytest.importorskip("pyarrow")
    frame.to_parquet(tmp_path / "log.parquet")
    frame.to_feather(tmp_path / "log.feather")
    check(tmp_path / "log.parquet")
    check(tmp_path / "log.feather")


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.dataset", None)
    (tmp_path / "log.parquet").touch()
    with pytest.raises(jd.JaxdelayError, match="pip install pyarrow"):
        check(tmp_path / "log.parquet")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("frame", [FRAME, DATED])
def test_json_from_pandas(tmp_path, orient, frame):
    frame = frame.reset_index() if orient == "records" else frame
    frame.to_json(tmp_path / "log.json", orient=orient, date_format="iso")
    check(tmp_path / "log.json")


@pytest.mark.parametrize(
    "document",
    [
        FRAME.to_dict("list"),
        [list(FRAME), *FRAME.to_numpy().tolist()],
        {
            "rig": "seven",
            "samples": [{"t": t, "read": {"x1": a, "x2": b}, "u": u} for t, a, b, u in FRAME.to_numpy()],
        },
    ],
)
def test_json_from_other_programs(tmp_path, document):
    (tmp_path / "log.json").write_text(json.dumps(document), "utf-8-sig")
    check(tmp_path / "log.json")


def test_json_lines(tmp_path):
    FRAME.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    check(tmp_path / "log.jsonl")


@pytest.mark.parametrize(
    "sets",
    [
        {f"run/{name}": cells for name, cells in FRAME.items()},
        {"table": FRAME.to_records(index=False), "gain": 2.0},
        {**FRAME, "t": [stamp.isoformat() for stamp in DATED.index]},
    ],
)
def test_hdf5(tmp_path, sets):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(sets)
    check(tmp_path / "log.h5")


def cell(*items):
    return np.fromiter(items, object)


def signals(*labels):
    return np.array(
        list(zip((X, U[:, None]), labels, (2, 1), strict=True)),
        [(f, object) for f in ("values", "label", "dimensions")],
    )


@pytest.mark.parametrize(
    ("variables", "states", "inputs"),
    [
        ({"out": {"time": T, "signals": signals("x", "<u>")}}, "x", "u"),
        ({"out": {"time": T, "signals": signals("", "")}}, "out.signals[0].values", "signals[1]"),
        ({"d": {"time": T, "x": X, "u": U}}, "x", "u"),
        ({"run": {"name": "rig", "t": T, "data": X, "u": U}}, "run.data", "u"),
        ({"t": T, "c": cell(X, U)}, "c[0]", "c[1]"),
        ({"t": T, "c": cell(*X.T, U)}, ["c[0]", "c[1]"], "c[2]"),
        ({"c": np.array([list(FRAME), *FRAME.to_numpy().tolist()], object)}, ["x1", "x2"], "u"),
        ({"s": np.array(list(zip(T, X, U, strict=True)), [(f, object) for f in "txu"])}, "x", "u"),
    ],
)
def test_matlabs_struct_and_cell_arrays(tmp_path, variables, states, inputs):
    scipy.io.savemat(tmp_path / "log.mat", variables)
    check(tmp_path / "log.mat", states, inputs)


@pytest.mark.parametrize(
    ("name", "kind"), [("log.rda", "R data"), ("log.tar.gz", "archive"), ("log.csv", "gzip")]
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, kind):
    (tmp_path / name).write_bytes(gzip.compress(TEXT))
    with pytest.raises(jd.JaxdelayError, match=kind):
        check(tmp_path / name)


def test_the_zeros_after_a_power_cut_do_not_hide_the_text(tmp_path):
    (tmp_path / "log.csv").write_bytes(FRAME.to_csv(index=False).encode() + bytes(509))
    check(tmp_path / "log.csv")
