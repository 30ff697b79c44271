"""Selection of the observation or recording keys that a run uses."""

from collections.abc import Collection
from typing import NamedTuple

from lit_wm.common.errors import LitWMError

CAMERA, RENDER, STATE = "image", "render", "state"
"""The keys of a built-in task's camera, of an environment's rendered view, and of all its vectors."""


class KeySelectionError(LitWMError):
    """A key must be selected, or the selected key does not exist."""


class Keys(NamedTuple):
    """Full key names, in the order in which the user listed them."""

    images: list[str]
    vectors: list[str]
    unused: list[str]

    @property
    def notes(self) -> list[str]:
        unused = f" Unused keys: {', '.join(self.unused)}. --data.observation_key adds them." * bool(self.unused)
        is_notable = unused or RENDER in self.images or not self.images
        return [f"Observing {', '.join(self.images + self.vectors)}.{unused}"] if is_notable else []


def split_keys(text: str | None) -> list[str]:
    return [key.strip() for key in (text or "").split(",") if key.strip()]


def _list_matches(name: str, available: Collection[str]) -> list[str]:
    # `Record` saves a key such as reward as observation/reward.
    exact = [key for key in (name.strip("/"), f"observation/{name}") if key in available]
    return exact[:1] or [key for key in available if key.endswith((f".{name}", f"/{name}"))]


def choose_key(setting: str, requested: str | None, available: Collection[str], owner: str) -> str:
    """Return the key in `available` whose full name or suffix is `requested`. With None, return the only key."""
    matches = list(available) if requested is None else _list_matches(requested, available)
    if len(matches) == 1:
        return matches[0]
    setting = f"--{setting}" if "." in setting else setting
    mismatch = f"{setting} {requested} must match exactly one key of {owner}"
    problem = f"{owner} needs {setting}" if requested is None else mismatch
    raise KeySelectionError(f"{problem}. Available keys: {', '.join(available) or 'none'}.")


def choose_observation(requested: str | None, images: Collection[str], vectors: Collection[str], owner: str) -> Keys:
    """Return the keys in the comma-separated `requested`. The default is the only image or, if none, all vectors."""
    setting, available, keys = "data.observation_key", [*images, *vectors], list[str]()
    for name in split_keys(requested):
        is_all_vectors = name == STATE and vectors and not _list_matches(name, available)
        keys += vectors if is_all_vectors else [choose_key(setting, name, available, owner)]
    keys = keys or (list(vectors) if vectors and not images else [choose_key(setting, None, images, owner)])
    if len(set(keys)) < len(keys):
        raise KeySelectionError(f"--{setting} {requested} names a key twice.")
    used = [key for key in keys if key in images], [key for key in keys if key not in images]
    return Keys(*used, [key for key in available if key not in keys])
