"""Objects own their numbers, and saving respects what is at the path."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest

import jaxdelay as jd

LAW = jd.Controller([[1.5, 2.5]])
posix = pytest.mark.skipif(os.name != "posix", reason="needs pipes and links")


@pytest.mark.parametrize(
    "build",
    [
        lambda a: jd.DelaySystem(
            a, a, tau=a[0, :1], Ad=a, Bd=a, C=a, E=a, x_op=a[0], u_op=a[1], load_op=a[0]
        ),
        lambda a: jd.DelaySystem(a, distributed=jd.Kernel(jd.Legendre(a[0, :1], 1), a)),
        lambda a: jd.Trajectory(a[0], a, a[1], loads=a.T, outputs=pd.DataFrame(a, copy=False)),
        lambda a: jd.Controller(a, jd.Kernel(jd.Legendre(a[0, :1], 1), a), Ki=a, integral=(0, 1), x_op=a[0]),
        lambda a: jd.Signal(a[0], a),
        lambda a: jd.read_log(pd.DataFrame(a, columns=["t", "x"], copy=False), states="x", inputs=None),
    ],
)
def test_an_object_keeps_its_numbers_when_the_array_changes(build):
    array = np.array([[1.0, 2.0], [3.0, 4.0]])
    built, expected = build(array), build(array.copy())
    array += 1
    np.testing.assert_equal(jax.tree.leaves(built), jax.tree.leaves(expected))


@posix
def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    jd.save(pipe, LAW)
    jd.save(tmp_path / "file", LAW)
    with open(reader, "rb") as stream:
        assert stream.read() == (tmp_path / "file").read_bytes()
    assert pipe.is_fifo()


@posix
def test_a_log_may_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        pool.submit(pipe.write_text, "t,x\n0,5\n1,6\n")
        assert jd.read_log(pipe, states="x", inputs=None).xs.tolist() == [[5], [6]]


@posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_still_leads_to_the_file(tmp_path, link):
    (file := tmp_path / "file").write_text("old" * 1000)
    file.chmod(0o640)
    link(file, tmp_path / "link")
    jd.save(tmp_path / "link", LAW)
    assert jd.load(file).K0.tolist() == [[1.5, 2.5]] and file.samefile(tmp_path / "link")
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_a_read_only_file_is_refused_and_kept(tmp_path):
    (file := tmp_path / "file").write_text("old")
    file.chmod(0o444)
    with pytest.raises(jd.JaxdelayError, match="read-only"):
        jd.save(file, LAW)
    assert file.read_text() == "old" and list(tmp_path.iterdir()) == [file]
