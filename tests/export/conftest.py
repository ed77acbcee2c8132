import numpy as np
import pytest

import jaxdelay as jd
from tests.simulation.independent import random_kernel, random_plant


@pytest.fixture
def controller():
    """Every field in use, with names that would be code if they were not kept as text."""
    rng = np.random.default_rng(0)
    point = {"x_op": rng.normal(size=3), "u_op": rng.normal(size=2)}
    return jd.Controller(
        rng.normal(size=(2, 3)),
        random_kernel(rng, [0.4, 1.3], 4, 2, 3),
        random_kernel(rng, [0.75], 3, 2, 2),
        Ki=rng.normal(size=(2, 2)),
        integral=(2, 0),
        plant=random_plant(rng, [0.4, 1.3], 3, 2, **point),
        state_names=('T "1" */ °C\n#error $name ??/', "=1+1", "a.b\\"),
        input_names=("Q1, %", "-7"),
        **point,
    )
