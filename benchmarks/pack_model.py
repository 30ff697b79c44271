"""Packs a run directory as a shipped model, with the return that the packed weights score.

python benchmarks/pack_model.py runs/walker dreamer_walker_walk
"""

import argparse
import re
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lit_wm.cli.test import run_test
from lit_wm.common.errors import LitWMError
from lit_wm.runs import packed
from lit_wm.runs.packing import pack_run, write_metadata
from lit_wm.settings.files import read_config

SCORE_KEYS = ("mean", "std", "returns", "seed", "returns_warm_start", "returns_unadapted", "returns_clean", "launch")


def pack_model(run_dir: Path, name: str, checkpoint: str = "last", episode_count: int = 30) -> dict[str, Any]:
    """Create or replace the shipped model `name`, and return its score. A failure leaves the package unchanged."""
    if not re.fullmatch(r"[a-z0-9_]+", name):
        raise LitWMError(f"name must consist of lower-case letters, digits and underscores, not {name!r}.")
    run_dir, output_directory = run_dir.expanduser().resolve(), packed.SHIPPED_DIRECTORY / name
    with TemporaryDirectory() as temporary_directory:
        pack_run(run_dir, staging_directory := Path(temporary_directory, name), checkpoint)
        flags = [f"--run_dir={staging_directory}", f"--evaluation.episodes={episode_count}"]
        if videos := read_config(run_dir / "config.yaml")["data"].get("videos"):
            flags.append(f"--data.videos={videos}")
        with chdir(temporary_directory):
            result = run_test(flags)
        score = {key: result[key] for key in SCORE_KEYS if key in result}
        write_metadata(staging_directory, packed.read_metadata(staging_directory) | {"score": score})
        shutil.copytree(staging_directory, output_directory, dirs_exist_ok=True)
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("name", help="The model's name, such as dreamer_walker_walk.")
    parser.add_argument("--checkpoint", choices=["last", "best"], default="last")
    parser.add_argument("--episodes", type=int, default=30, help="The number of episodes that measure the return.")
    options = parser.parse_args()
    try:
        score = pack_model(options.run_dir, options.name, options.checkpoint, options.episodes)
    except LitWMError as error:
        sys.exit(f"error: {error}")
    total_bytes = sum(path.stat().st_size for path in packed.SHIPPED_DIRECTORY.glob("*/*"))
    print(
        f"{options.name} scores {score['mean']:.1f} ± {score['std']:.1f}. All models take {total_bytes / 1e6:.1f} MB."
    )


if __name__ == "__main__":
    main()
