"""Figures that subcommands write to files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..results import JaxdelayError


@contextlib.contextmanager
def figure(path: Path, rows: int, columns: int) -> Iterator[Any]:
    """Yield a grid's axes, then save it. No window opens."""
    sheet = Figure(figsize=(2 + 4.2 * columns, 0.6 + 3.2 * rows), layout="constrained")
    if path.suffix[1:].lower() not in sheet.canvas.get_supported_filetypes():
        raise JaxdelayError(f"Cannot draw into {path}: end its name in .png, .pdf or .svg.")
    yield sheet.subplots(rows, columns, squeeze=False).flat
    sheet.savefig(path, dpi=100)
    print(f"Wrote {path}.")
