"""Writing a file whole, or not at all."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from ..results import JaxdelayError


def write_text(path: str | os.PathLike, text: str) -> None:
    """Replace the file at `path`, keeping its permissions. A failure leaves it as it was."""
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxdelay") as folder:
            draft = Path(folder, "draft")
            with draft.open("w", encoding="utf-8", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise JaxdelayError(
            f"Cannot write {path}: {error.strerror}. Name a file in a folder that exists and is writable."
        ) from error
