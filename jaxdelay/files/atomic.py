"""Writing a file whole, or not at all."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..results import JaxdelayError


def require_writable(path: Path) -> None:
    if path.is_dir() or not (path.exists() or path.resolve().parent.is_dir()):
        raise JaxdelayError(f"Cannot write {path}: name a file in a folder that exists.")
    # A rename would get past the file's permissions, and so would the superuser.
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise JaxdelayError(f"Cannot write {path}: it is read-only. Make it writable, or name another file.")


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """A draft that becomes the file at `path` once it is complete. A failure leaves that as it was."""
    if not isinstance(path, str | os.PathLike):
        raise JaxdelayError(f"path must be a file's path, but is of type {type(path).__name__}.")
    path = Path(path)
    try:
        require_writable(path)
        target, in_place = path.resolve(), _needs_its_inode(path)
        with tempfile.TemporaryDirectory(
            dir=None if in_place else target.parent, prefix=".jaxdelay"
        ) as folder:
            draft = Path(folder, "draft")
            with draft.open("w+b") as file:
                yield file
                file.seek(0)
                if in_place:
                    with path.open("wb") as stream:
                        shutil.copyfileobj(file, stream)
                    return
                os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            with contextlib.suppress(OSError, AttributeError):  # Windows has no owners of this kind.
                os.chown(draft, target.stat().st_uid, target.stat().st_gid)
            draft.replace(target)
    except OSError as error:
        raise JaxdelayError(
            f"Cannot write {path}: {error.strerror}. Name a file in a folder that exists and is writable."
        ) from error


def _needs_its_inode(path: Path) -> bool:
    """A rename would cut off a pipe's reader, a redirection or a hard link, and needs a writable folder."""
    if not path.exists():
        return False
    status = path.stat()
    return (
        not stat.S_ISREG(status.st_mode)
        or status.st_nlink > 1
        or path.parent in (Path("/dev"), Path("/dev/fd"))
        or not os.access(path.resolve().parent, os.W_OK)
    )
