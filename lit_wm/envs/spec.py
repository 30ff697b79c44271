"""The properties of an environment that checkpoints and exports store."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from lit_wm.common.errors import LitWMError
from lit_wm.envs.action_codec import ActionCodec, make_flat_space
from lit_wm.envs.config import RECORDINGS, EnvConfig, is_custom_task
from lit_wm.envs.frames import ImageSize, to_height_width
from lit_wm.envs.keys import CAMERA, Keys
from lit_wm.envs.observation_codec import ObservationCodec


@dataclass(frozen=True)
class EnvSpec:
    """The properties of an environment that a module depends on."""

    image_size: ImageSize
    """The size of each camera's image."""
    action_size: int
    """The size of an action: its continuous values and its one-hots."""
    terminates: bool = False
    """Whether an episode can end before `time_limit`."""
    time_limit: int = 1000
    """The maximum simulator steps in an episode."""
    action_repeat: int = 2
    """The simulator steps for which each action is held."""
    task: str = ""
    """The value of `data.task`."""
    discrete: bool = False
    """Whether actions consist of one-hots alone."""
    has_rewards: bool = True
    """False for recordings without rewards."""
    action_range: list[list[float]] | None = None
    """The lower and upper bounds, in the environment's units, that map to -1 and 1. None if actions are not scaled."""
    image_keys: list[str] = field(default_factory=list)
    """The keys of the cameras, which are concatenated along the width. Built-in tasks have one unnamed camera."""
    vector_keys: list[str] = field(default_factory=list)
    """The keys of the vector observations, which are concatenated."""
    vector_size: int = 0
    """The total size of all vector observations."""
    recorded_repeat: int | None = None
    """The action repeat in the recordings' metadata, if any."""

    action_classes: list[int] = field(default_factory=list)
    """The size of each one-hot, which follow the continuous values of an action."""
    action_format: dict[str, Any] | None = None
    """The stored form of the action codec, if the environment's spaces are known."""
    observation_format: dict[str, Any] | None = None
    """The stored form of the observation codec, if the environment's spaces are known."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "action_classes", self.action_classes or [self.action_size] * self.discrete)

    @classmethod
    def from_codecs(
        cls, observations: ObservationCodec, actions: ActionCodec, vector_size: int, time_limit: int, config: EnvConfig
    ) -> Self:
        """Return the spec of a user-defined environment."""
        return cls(
            image_size=config.image_size,
            action_size=actions.size,
            terminates=True,
            time_limit=time_limit,
            action_repeat=config.action_repeat,
            task=config.task,
            discrete=actions.range is None,
            action_range=actions.range,
            image_keys=list(observations.images),
            vector_keys=list(observations.vectors),
            vector_size=vector_size,
            action_classes=actions.classes,
            action_format=actions.to_dict(),
            observation_format=observations.to_dict(),
        )

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        """Return the spec in `metadata`, the parsed lit_wm.json of an export."""
        return cls(**{entry.name: metadata[entry.name] for entry in fields(cls) if entry.name in metadata})

    @cached_property
    def action_codec(self) -> ActionCodec:
        if self.action_format:
            return ActionCodec.from_dict(self.action_format, self.action_limits)
        return ActionCodec(make_flat_space(self.action_size, self.action_classes), self.action_limits)

    @cached_property
    def observation_codec(self) -> ObservationCodec:
        keys = Keys(self.image_keys or [CAMERA] * self.cameras, self.vector_keys, [])
        return ObservationCodec.from_dict(self.observation_format, keys, self.image_size)

    @property
    def cameras(self) -> int:
        """The number of cameras. With 0, only vectors are observed, and frames have a width of 0."""
        return len(self.image_keys) or int(not self.vector_keys)

    @property
    def camera_shape(self) -> tuple[int, int]:
        return to_height_width(self.image_size)

    @property
    def frame_shape(self) -> tuple[int, int]:
        return self.camera_shape[0], self.cameras * self.camera_shape[1]

    @property
    def action_limits(self) -> list[list[float]]:
        return self.action_range or [[-1.0] * self.action_size, [1.0] * self.action_size]

    def check_matches(self, trained_on: EnvSpec, owner: str, *names: str) -> None:
        for name in names or ("image_size", "cameras", "vector_size", "action_size", "discrete", "action_classes"):
            expected, actual = getattr(trained_on, name), getattr(self, name)
            if expected != actual:
                raise LitWMError(f"{owner} has {name} {expected}, but this run has {actual}.")
        for expected, actual in [(trained_on.image_keys, self.image_keys), (trained_on.vector_keys, self.vector_keys)]:
            if expected != actual and sorted(expected) == sorted(actual):
                raise LitWMError(f"{owner} observes {', '.join(expected)} in that order, not {', '.join(actual)}.")

    def check_action_scale(self, trained_on: EnvSpec) -> None:
        """Raise LitWMError if `trained_on` scaled recorded actions from bounds other than this simulator's."""
        from_recordings = trained_on.task == RECORDINGS != self.task and trained_on.action_range is not None
        unit_range = [[-1.0] * self.action_size, [1.0] * self.action_size]  # As `make_env` takes built-in tasks'.
        valid_ranges = [self.action_limits] if is_custom_task(self.task) else [self.action_limits, unit_range]
        if from_recordings and trained_on.action_limits not in valid_ranges:
            raise LitWMError(
                f"The earlier run scaled its recordings' actions from {trained_on.action_range}, but those of "
                f'{self.task} have other bounds. Train it with --data.action_range "{self.action_limits}".'
            )

    def check_has_camera(self, owner: str) -> None:
        if not self.cameras:
            keys = ",".join(self.vector_keys)
            raise LitWMError(f"{owner} needs a camera, but data.observation_key selects only the vectors {keys}.")

    def check_policy_trained(self) -> None:
        if not self.has_rewards:
            raise LitWMError("The agent's recordings have no rewards, so its policy was never trained.")
