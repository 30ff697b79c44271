"""Runs batches of episodes on simulators in worker processes."""

import math
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Listener
from typing import IO, Any, cast

import gymnasium as gym
import numpy as np

from lit_wm.common.errors import LitWMError, SimulationDiverged
from lit_wm.envs.config import EnvConfig, Split
from lit_wm.envs.episode import Episode
from lit_wm.envs.policies import Policy, RawObservationPolicy
from lit_wm.envs.worker import CLOSE_SECONDS, EnvDescription, Observation, Outcome

DEFAULT_TIMEOUT_SECONDS, POLL_SECONDS = 300.0, 0.5
WORKER_SCRIPT = """
import signal, sys
from multiprocessing.connection import Client
signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles it.
pipe, sys.path[:] = Client(sys.argv[1], authkey=sys.stdin.buffer.read()), sys.argv[2:]
from lit_wm.envs.worker import serve_requests
serve_requests(pipe)
"""


def _compute_actions(policy: Policy | RawObservationPolicy, observations: list[Observation]) -> np.ndarray:
    images, vectors, raw_observations = zip(*observations, strict=True)
    if isinstance(policy, RawObservationPolicy):
        return policy.act(list(raw_observations))
    return policy(np.stack(images)) if vectors[0] is None else policy(np.stack(images), np.stack(vectors))


class SimulatorPool:
    """Up to `workers` processes, each started on first use and hosting any number of simulators."""

    def __init__(
        self,
        config: EnvConfig,
        workers: int,
        seed: int = 0,
        cuda_index: int | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._timeout = timeout
        self._worker_arguments, self._max_workers = (config, seed, cuda_index), workers
        self._workers: list[tuple[subprocess.Popen, Connection]] = []

    def describe_env(self) -> EnvDescription:
        """Return the environment's description. Raise LitWMError if its settings are invalid."""
        return self._call_workers({0: ("describe_env",)})[0]

    def get_raw_spaces(self) -> tuple[gym.Space, gym.Space]:
        """Return the observation space and action space of the environment, before conversion."""
        return self._call_workers({0: ("get_raw_spaces",)})[0]

    def run_episodes(
        self,
        seeds: Sequence[int],
        policy: Policy | RawObservationPolicy,
        split: Split = "training",
        on_step: Callable[[int], object] = lambda active_count: None,
    ) -> list[Episode | SimulationDiverged]:
        """Run one episode per seed in lockstep. Outside the training `split`, they include their ground truth.

        `on_step` gets the number of episodes that stepped. While a worker is slow it gets 0, so that it can cancel.
        """
        send_raw, on_wait = isinstance(policy, RawObservationPolicy), partial(on_step, 0)
        outcomes = self._scatter_calls("reset", dict(enumerate(seeds)), split, send_raw, on_wait=on_wait)
        observations: list[Any] = [outcomes[slot] for slot in range(len(seeds))]
        finished: dict[int, Episode | SimulationDiverged] = {}
        while len(finished) < len(seeds):
            all_actions = _compute_actions(policy, observations)
            actions = {slot: action for slot, action in enumerate(all_actions) if slot not in finished}
            for slot, outcome in self._scatter_calls("step", actions, on_wait=on_wait).items():
                if isinstance(outcome, Observation):
                    observations[slot] = outcome
                else:
                    finished[slot] = outcome
            on_step(len(actions))
        return [finished[slot] for slot in range(len(seeds))]

    def close(self) -> None:
        for _, pipe in self._workers:
            pipe.close()
        for process, _ in self._workers:
            with suppress(subprocess.TimeoutExpired):
                process.wait(CLOSE_SECONDS)
            process.kill()
            process.wait()
        self._workers.clear()

    def _scatter_calls(
        self, method: str, values_by_slot: dict[int, Any], *arguments: Any, on_wait: Callable[[], object]
    ) -> dict[int, Outcome]:
        values_by_worker: dict[int, dict[int, Any]] = {}
        for slot, value in values_by_slot.items():
            values_by_worker.setdefault(slot % self._max_workers, {})[slot] = value
        requests = {worker: (method, values, *arguments) for worker, values in values_by_worker.items()}
        return {
            slot: outcome for response in self._call_workers(requests, on_wait) for slot, outcome in response.items()
        }

    def _call_workers(
        self, requests: dict[int, tuple[Any, ...]], on_wait: Callable[[], object] = lambda: None
    ) -> list[Any]:
        while len(self._workers) <= max(requests):
            self._start_worker()
        responses = []
        try:
            for worker, request in requests.items():
                self._workers[worker][1].send(request)
            for worker in requests:
                responses.append(self._receive_response(worker, requests[worker][0], on_wait))
        except (EOFError, ConnectionError) as error:
            process = self._workers[worker][0]
            with suppress(subprocess.TimeoutExpired):
                process.wait(CLOSE_SECONDS)
            raise LitWMError(f"Simulator process {process.pid} died with exit code {process.returncode}.") from error
        for response in responses:
            if isinstance(response, LitWMError):
                raise response
        return responses

    def _receive_response(self, worker: int, method: str, on_wait: Callable[[], object]) -> Any:
        process, pipe = self._workers[worker]
        for _ in range(math.ceil(self._timeout / POLL_SECONDS)):  # Polls are counted, so a suspension adds no time.
            if pipe.poll(POLL_SECONDS):
                return pipe.recv()
            on_wait()
        process.kill()
        raise LitWMError(
            f"Simulator worker {worker} (process {process.pid}) did not finish {method} within "
            f"data.simulator_timeout={self._timeout:g} seconds, and was killed."
        )

    def _start_worker(self) -> None:
        """Start a new interpreter: CUDA and OpenGL are not fork-safe, and `spawn` would rerun the user's script."""
        with Listener(authkey=(key := secrets.token_bytes())) as listener:  # A Unix socket, or a named pipe.
            command = [sys.executable, "-c", WORKER_SCRIPT, str(listener.address), *sys.path]
            process = subprocess.Popen(command, stdin=subprocess.PIPE)
            with cast(IO[bytes], process.stdin) as stdin:
                stdin.write(key)
            pipe = listener.accept()
        pipe.send((*self._worker_arguments, os.getpid()))
        self._workers.append((process, pipe))
