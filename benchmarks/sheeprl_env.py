"""A lit_wm environment for sheeprl, so that it gets the same frames at the same cost.

sheeprl's interpreter is too old to import lit_wm, so the environment runs in a child process under lit_wm's.
"""

import json
import subprocess
import sys
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np


class RemoteEnv(gym.Env):
    """Runs `EnvConfig(**settings)` under the interpreter `python`, and appends each episode's return to `log`."""

    def __init__(self, python: str, log: str, **settings: Any) -> None:
        self._connection, child_connection = Pipe()
        command = [python, __file__, str(child_connection.fileno()), json.dumps(settings)]
        self._process = subprocess.Popen(command, pass_fds=[child_connection.fileno()], stdin=subprocess.DEVNULL)
        child_connection.close()
        frame_shape, action_shape = self._connection.recv()
        self.observation_space = gym.spaces.Box(0, 255, frame_shape, np.uint8)
        self.action_space = gym.spaces.Box(-1, 1, action_shape, np.float32)
        self._log_path, self._return = Path(log), 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._connection.send(("reset", {"seed": seed}))
        return *self._connection.recv(), {}

    def step(self, action: Any) -> Any:
        self._connection.send(("step", {"action": action}))
        image, reward, terminated, truncated = self._connection.recv()
        self._return += float(reward)
        if terminated or truncated:
            with self._log_path.open("a") as file:
                print(json.dumps([time.time(), self._return]), file=file)
            self._return = 0.0
        return image, reward, terminated, truncated, {}

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()


def serve_env(connection: Connection, settings: dict[str, Any]) -> None:
    """Answer the calls of a `RemoteEnv` on `connection`, without their `info`, until sheeprl exits."""
    from lit_wm.envs import EnvConfig, make_env

    env = make_env(EnvConfig(**settings))
    connection.send((env.observation_space.shape, env.action_space.shape))
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return env.close()
        connection.send(getattr(env, method)(**arguments)[:-1])


if __name__ == "__main__":
    serve_env(Connection(int(sys.argv[1])), json.loads(sys.argv[2]))
