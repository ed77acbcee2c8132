"""A sampled controller as C99 that needs no library and allocates nothing."""

import re
import string
from importlib import resources
from typing import Any

import numpy as np

from ..linear.sampled import SampledController, require_sampled
from ..results import JaxdelayError


def to_c(sampled: SampledController, name: str = "controller") -> str:
    """The source of `<name>_init` and `<name>_step`, which do what the Python `init` and `step` do.

    Compile it by itself, or include it. Defining `<name>_DECLARATIONS_ONLY` first makes it its own header.
    """
    law = require_sampled(sampled)
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise JaxdelayError(f"name must be a C identifier, such as heater_loop, but is {name!r}.")
    (m, n), observer = law.feedforward.shape, law.observer
    largest = np.finfo(float).max
    arrays = {
        "x_taps": law.x_taps,
        # C has no empty arrays.
        "u_taps": law.u_taps if len(law.u_taps) else np.zeros((1, m, m)),
        "dt_ki": law.dt * law.Ki @ np.eye(n)[list(law.integral)],
        "feedforward": law.feedforward,
        "x_op": law.origin,
        "u_op": law.u_op,
        "low": np.maximum(law.low, -largest),
        "high": np.minimum(law.high, largest),
    }
    if observer is not None:
        arrays |= {
            f"observer_{key.lower()}": getattr(observer, key) for key in ("A", "B", "C", "reference", "rest")
        }
        arrays |= {"observer_ages": np.array(observer.ages), "observer_channels": np.array(observer.channels)}
    state_names, input_names = (", ".join(map(_literal, names)) for names in law.names)
    template = string.Template(resources.files(__package__).joinpath("controller.c.in").read_text("ascii"))
    return template.substitute(
        name=name,
        dt=repr(law.dt),
        n=n,
        m=m,
        loads=len(law.origin) - n,
        estimates=0 if observer is None else len(observer.A),
        entries=0 if observer is None else len(observer.ages),
        x_count=len(arrays["x_taps"]),
        u_count=len(arrays["u_taps"]),
        state_names=state_names,
        input_names=input_names,
        tables="\n".join(_table(f"{name}_{key}", array) for key, array in arrays.items()),
    )


def _table(name: str, array: Any) -> str:
    if not np.isfinite(array).all():
        raise JaxdelayError(
            "The controller contains NaN or infinity. Check `design.result` before exporting it."
        )
    body = str(array.tolist()).replace("], ", "],\n    ").replace("[", "{").replace("]", "}")
    kind = "long" if array.dtype.kind == "i" else "double"
    return f"static const {kind} {name}{''.join(f'[{k}]' for k in array.shape)} =\n    {body};"


def _literal(text: str) -> str:
    """A C string in which all but plain characters are octal escapes, so that no name can become code."""
    plain = (string.ascii_letters + string.digits + " _-.,:()[]%").encode()
    escaped = (chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'"{"".join(escaped)}"'
