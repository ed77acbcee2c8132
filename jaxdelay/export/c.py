"""A sampled controller as C99 that needs no library and allocates nothing."""

import re
import string
from importlib import resources
from typing import Literal

import numpy as np

from ..linear.sampled import SampledController, require_sampled
from ..results import JaxdelayError
from .reduction import reduced

# For each C type: its bytes, and its largest value in <float.h>.
PRECISIONS = {"double": (8, "DBL_MAX"), "float": (4, "FLT_MAX")}
INT_BYTES = 4
# The tables that may be infinite.
LIMITS = "low", "high"


class CSource(str):
    """The text of a C file.

    Attributes:
        header: The text of its header.
        ram: The bytes of its state.
        flash: The bytes of its tables. The code adds a few kB.
        sampled: The law that it runs, which has the filter if `order` was given.
    """

    header: str
    ram: int
    flash: int
    sampled: SampledController


def to_c(
    sampled: SampledController,
    name: str = "controller",
    *,
    precision: Literal["double", "float"] = "double",
    header: str | None = None,
    order: int | Literal["auto"] | None = None,
) -> CSource:
    """The source of `<name>_init` and `<name>_step`, which do what the Python `init` and `step` do.

    Args:
        precision: The C type of every number.
        header: The name of the header that the source includes, whose text is the result's `header`. By
            default the source stands alone, and defining `<name>_DECLARATIONS_ONLY` makes it its own header.
        order: Replace the long taps by a filter with this many states for each signal, and check its loop.
            "auto" is the lowest order that changes the loop's responses by less than 1%.
    """
    law = require_sampled(sampled)
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise JaxdelayError(f"`name` must be a C identifier, such as heater_loop, but is {name!r}.")
    if precision not in tuple(PRECISIONS):
        raise JaxdelayError(f"`precision` must be 'double' or 'float', but is {precision!r}.")
    if header is not None and not (isinstance(header, str) and re.fullmatch(r"\w[\w .+-]*", header, re.A)):
        raise JaxdelayError(
            f"`header` must be a file's name in ASCII, such as 'heater.h', but is {header!r}."
        )
    if not all(np.isfinite(table).all() for key, table in _tables(law).items() if key not in LIMITS):
        raise JaxdelayError(
            "The controller contains NaN or infinity. Check `design.result` before exporting it."
        )
    law = law if order is None else reduced(law, order)
    tables, (m, n), width = _tables(law), law.feedforward.shape, PRECISIONS[precision][0]
    estimates, x_count, u_count = (len(tables.get(key, ())) for key in ("observer_b", "x_taps", "u_taps"))
    numbers = x_count * len(law.origin) + u_count * m + 2 * (m + estimates)
    ram = width * numbers + 2 * INT_BYTES
    flash = sum(table.size * (INT_BYTES if table.dtype.kind == "i" else width) for table in tables.values())
    state_names, input_names = (", ".join(map(_literal, names)) for names in law.names)
    fields = {
        "name": name,
        "real": precision,
        "REAL": precision.upper(),
        "size": size_in_words(ram, flash),
        "numbers": f"{numbers}L",
        "dt": repr(law.dt),
        "n": n,
        "m": m,
        "loads": len(law.origin) - n,
        "estimates": estimates,
        "entries": len(tables.get("observer_ages", ())),
        "x_count": x_count,
        "u_count": u_count,
        "state_names": state_names,
        "input_names": input_names,
        "tables": "\n".join(_definition(name, key, table, precision) for key, table in tables.items()),
    }
    declarations, definitions = (
        string.Template(resources.files(__package__).joinpath(file).read_text("ascii")).substitute(fields)
        for file in ("controller.h.in", "controller.c.in")
    )
    source = CSource(
        f'/* A sampled controller, written by jaxdelay. */\n#include "{header}"\n\n{definitions}'
        if header
        else f"{declarations}\n#ifndef {name}_DECLARATIONS_ONLY\n\n{definitions}\n#endif\n"
    )
    source.header, source.ram, source.flash, source.sampled = declarations, ram, flash, law
    return source


def size_in_words(ram: int, flash: int) -> str:
    return f"The state takes {ram:,} bytes of RAM, and the tables {flash:,} bytes of flash beside the code."


def _tables(law: SampledController) -> dict[str, np.ndarray]:
    m, n = law.feedforward.shape
    tables = {
        "x_taps": law.x_taps,
        # C has no empty arrays.
        "u_taps": law.u_taps if len(law.u_taps) else np.zeros((1, m, m)),
        "dt_ki": law.dt * law.Ki @ np.eye(n)[list(law.integral)],
        "feedforward": law.feedforward,
        "x_op": law.origin,
        "u_op": law.u_op,
        "low": law.low,
        "high": law.high,
    }
    if (observer := law.observer) is not None:
        tables["observer_delta"] = observer.A - np.eye(len(observer.A))
        for key in "B", "C", "reference", "steer", "rest", "ages", "channels":
            tables[f"observer_{key.lower()}"] = np.asarray(getattr(observer, key))
    return tables


def _definition(name: str, key: str, table: np.ndarray, precision: str) -> str:
    kind = "int" if table.dtype.kind == "i" else precision
    body = str((table if kind == "int" else _representable(key, table, precision)).tolist())
    if kind == "float":
        body = re.sub(r"(?<=\d)(?=[],])", "f", body)
    body = body.replace("inf", PRECISIONS[precision][1]).replace("], ", "],\n    ")
    shape, body = "".join(f"[{k}]" for k in table.shape), body.replace("[", "{").replace("]", "}")
    return f"static const {kind} {name}_{key}{shape} {name}_FLASH =\n    {body};"


def _representable(key: str, table: np.ndarray, precision: str) -> np.ndarray:
    """Without constants that a compiler objects to. Even a double may have only 32 bits."""
    single, size = np.finfo(np.float32), np.abs(table)
    if key in LIMITS:
        table = np.where(size > single.max, np.copysign(np.inf, table), table)
    elif precision == "float" and size.max() > single.max:
        raise JaxdelayError(
            f"The controller's {key} overflow a float. Use precision='double', or other units."
        )
    negligible = precision == "float" or size < 1e-20 * size.max()
    table = np.where(negligible & (size < single.tiny), 0.0, table)
    # The way through text leaves the fewest digits that give the same float.
    return table.astype(np.float32).astype(str).astype(float) if precision == "float" else table


def _literal(text: str) -> str:
    """A C string in which all but plain characters are octal escapes, so that no name can become code."""
    plain = (string.ascii_letters + string.digits + " _-.,:()[]%").encode()
    escaped = (chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'"{"".join(escaped)}"'
