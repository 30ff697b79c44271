"""File utilities: content hashes, cache directories, natural sorting and atomic writes."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lit_wm.common.errors import LitWMError

SAMPLED_BYTES = 2**20
REPLACE_RETRY_COUNT, REPLACE_RETRY_SECONDS = 100, 0.1
LFS_POINTER, LFS_POINTER_BYTES = b"version https://git-lfs", 1024


def compute_content_id(paths: Iterable[Path]) -> str:
    """Return a hash of each file's size and first and last `SAMPLED_BYTES`. The names in `paths` do not affect it."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(file.read(SAMPLED_BYTES))
            file.seek(max(file.tell(), (size := path.stat().st_size) - SAMPLED_BYTES))
            digest.update(file.read() + str(size).encode())
    return digest.hexdigest()[:16]


def check_not_lfs_pointer(path: Path) -> None:
    if path.is_file() and path.stat().st_size < LFS_POINTER_BYTES and path.read_bytes().startswith(LFS_POINTER):
        raise LitWMError(f"{path} is a Git LFS pointer without the file's contents. Run `git lfs pull` in its clone.")


def get_cache_directory(name: str) -> Path:
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lit_wm" / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LitWMError(f"Could not create {directory}: {error.strerror}. Set XDG_CACHE_HOME.") from error
    return directory


def to_local_path(path: str | os.PathLike, setting: str) -> Path:
    """Return `path` with `~` expanded. Raise LitWMError, naming `setting`, if it is a URL."""
    if re.match(r"[a-z][\w+.-]+://", text := os.fspath(path)):
        raise LitWMError(f"{setting} is the URL {text}, but a run needs a local or mounted directory. Set run_dir.")
    return Path(path).expanduser()


def to_natural_sort_key(path: Path) -> list[str | int]:
    """Return a key for `path` that sorts `clip2` before `clip10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]


@contextmanager
def open_atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success. A crash or a full disk leaves `path` unchanged."""
    # Use the same directory, because a rename is atomic only within one file system.
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace_file(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise LitWMError(f"Could not write {path}: {error.strerror}. Earlier files are intact.") from error


def _replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, with retries, because Windows refuses while another process has either open."""
    for _ in range(REPLACE_RETRY_COUNT):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(REPLACE_RETRY_SECONDS)
    source.replace(target)


def has_run_layout(directory: Path) -> bool:
    """Return whether `directory` contains config.yaml and checkpoints/, as a trained run does."""
    return (directory / "config.yaml").is_file() and (directory / "checkpoints").is_dir()
