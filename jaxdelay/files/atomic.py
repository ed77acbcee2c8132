"""Writing a file whole, or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..results import JaxdelayError


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """A file that replaces the one at `path` and keeps its permissions. A failure leaves that as it was."""
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxdelay") as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise JaxdelayError(
            f"Cannot write {path}: {error.strerror}. Name a file in a folder that exists and is writable."
        ) from error
