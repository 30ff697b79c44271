"""Download of the DMControl Generalization Benchmark's clips, which lit_wm cannot redistribute."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import filelock

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import get_cache_directory, open_atomic_file

REPOSITORY = "nicklashansen/dmcontrol-generalization-benchmark"
COMMIT = "ff9c0aa8d47685ed972414c67f1b7225e37ff85e"
DATA_URL = f"https://github.com/{REPOSITORY}/tree/{COMMIT}/src/env/data"
SOURCE = f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}/src/env/data/video_hard"
CHECKSUMS = Path(__file__).parent / "banks" / "video_hard.sha256"
TIMEOUT_SECONDS = 20


def fetch_video_hard() -> Path:
    """Return the directory of the 100 clips, after downloading any that are missing or fail their checksum."""
    directory = get_cache_directory("video_hard")
    digests = {name: digest for digest, name in map(str.split, CHECKSUMS.read_text("utf-8").splitlines())}
    if not _find_missing_clips(directory, digests):
        return directory
    try:
        with filelock.FileLock(directory / ".lock"), ThreadPoolExecutor(4) as executor:
            if missing := _find_missing_clips(directory, digests):
                logging.getLogger("lit_wm").info("Downloading %d video_hard clips to %s", len(missing), directory)
            list(executor.map(lambda name: _download_clip(directory / name, digests[name]), missing))
    except (HTTPException, OSError) as error:
        raise LitWMError(
            f"Could not download the video_hard clips ({error}).\n"
            f"Copy the files of {DATA_URL}/video_hard into {directory}, or pass --data.videos."
        ) from error
    return directory


def _find_missing_clips(directory: Path, digests: dict[str, str]) -> list[str]:
    return [name for name, digest in digests.items() if _compute_digest(directory / name) != digest]


def _compute_digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _download_clip(path: Path, digest: str) -> None:
    with urlopen(f"{SOURCE}/{path.name}", timeout=TIMEOUT_SECONDS) as response:
        contents = response.read()
    if hashlib.sha256(contents).hexdigest() != digest:
        raise OSError(f"{path.name} arrived with the wrong SHA-256")
    with open_atomic_file(path) as file:
        file.write(contents)
