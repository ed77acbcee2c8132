import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
STRICT = ["cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror", "-O2"]
STRICT += ["-Wdouble-promotion"]


def compiled(sampled, folder, **options):
    (folder / "law.c").write_text(jd.to_c(sampled, "law", **options), "ascii")
    subprocess.run([*STRICT, "-shared", "-fPIC", "law.c", "-o", "law.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "law.so"))


def call(function, *arrays):
    return function(*(None if array is None else array.ctypes for array in arrays))


@pytest.mark.parametrize("static", [False, True])
def test_c_gives_the_outputs_of_the_python_step(controller, static, tmp_path):
    sampled = (
        jd.Controller(controller.K0).sample(0.07) if static else controller.sample(0.07, ([-3, -2], 2.5))
    )
    library, rng = compiled(sampled, tmp_path), np.random.default_rng(1)
    memory, u, start = np.empty(1000), np.empty(2), rng.normal(size=3)
    call(library.law_init, memory, start, None)
    state, clipped = sampled.init(start), 0
    for k in range(500):
        x, setpoint, applied = rng.normal(size=3), rng.normal(size=3), rng.normal(size=2)
        setpoint, applied = setpoint if k % 3 else None, None if k % 7 else applied
        expected, state = sampled.step(state, x, setpoint, applied=applied)
        assert call(library.law_step, memory, x, setpoint, applied, u) == 0
        assert_allclose(u, expected, rtol=0, atol=1e-12)
        clipped += (u == 2.5).any()
    assert static or 20 < clipped < 480


def test_a_nan_measurement_holds_the_input_and_changes_nothing(controller, tmp_path):
    library, memory, u = compiled(controller.sample(0.1), tmp_path), np.zeros(1000), np.empty(2)
    call(library.law_init, memory, None, None)
    call(library.law_step, memory, np.ones(3), None, None, u)
    before, again = memory.tobytes(), np.empty(2)
    assert call(library.law_step, memory, np.array([1, np.nan, 1]), None, None, again) == -1
    assert (again == u).all()
    assert memory.tobytes() == before


def test_names_stay_text_and_the_file_is_its_own_header(controller, tmp_path):
    (tmp_path / "law.c").write_text(jd.to_c(controller.sample(0.1), "law"))
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#define law_DECLARATIONS_ONLY\n#include "law.c"\n'
        "int main(void) { for (int i = 0; i < law_STATES; i++) fputs(law_state_names[i], stdout); }\n"
    )
    subprocess.run([*STRICT, "main.c", "law.c", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "main"]).decode() == "".join(controller.state_names)


@pytest.mark.parametrize("precision", ["double", "float"])
def test_a_pair_links_and_states_its_size(controller, precision, tmp_path):
    code = jd.to_c(controller.sample(0.1), "law", precision=precision, header="my law.h")
    (tmp_path / "law.c").write_text(code)
    (tmp_path / "my law.h").write_text(code.header)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "my law.h"\n#include "my law.h"\n'
        'int main(void) { law_state state; law_init(&state, 0, 0); printf("%zu", sizeof state); }\n'
    )
    subprocess.run([*STRICT, "main.c", "law.c", "-o", "main"], cwd=tmp_path, check=True)
    assert int(subprocess.check_output([tmp_path / "main"])) == code.ram


@pytest.mark.parametrize(
    ("gain", "options", "message"),
    [
        (1, {"precision": "half"}, "'double' or 'float'"),
        (1, {"header": 'a"\n#error'}, "file's name"),
        (1, {"order": 3}, "no plant"),
        (1e40, {"precision": "float"}, "overflow a float"),
    ],
)
def test_a_bad_option_is_refused(gain, options, message):
    with pytest.raises(jd.JaxdelayError, match=message):
        jd.to_c(jd.Controller(gain).sample(1), **options)


def test_a_bad_name_or_an_unsampled_controller_is_refused(controller):
    with pytest.raises(jd.JaxdelayError, match="C identifier"):
        jd.to_c(controller.sample(0.1), "a; b")
    with pytest.raises(jd.JaxdelayError, match=r"sample\(dt\)"):
        jd.to_c(controller)
