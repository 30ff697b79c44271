"""Output files at paths that the user chooses. One is replaced only if its exact contents were written by lit_wm.

The record is an empty file in the cache, named by the hash of the contents. So it covers every format, and a table
that the user has since edited counts as theirs.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import get_cache_directory, open_atomic_file


def _get_record_path(path: Path) -> Path:
    with path.open("rb") as file:
        return get_cache_directory("outputs") / hashlib.file_digest(file, "sha256").hexdigest()


def check_replaceable(path: Path) -> None:
    """Raise LitWMError if something is at `path`, other than an unchanged file from `open_output_file`."""
    with suppress(OSError):
        if not (path.exists() or path.is_symlink()) or (path.is_file() and _get_record_path(path).exists()):
            return
    raise LitWMError(f"{path} exists, and lit_wm did not create it as it is now. Delete it, or choose another name.")


@contextmanager
def open_output_file(path: Path) -> Iterator[BinaryIO]:
    """Yield an atomic file for `path`, and record its contents. Call `check_replaceable` before the work starts."""
    with open_atomic_file(path) as file:
        yield file
    with suppress(LitWMError, OSError):  # Without the record, the file is only protected from being replaced.
        _get_record_path(path).touch()
