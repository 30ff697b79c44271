"""Starts a process for each local rank, and terminates all of them on a failure or a signal.

Lightning's launcher would SIGKILL the other ranks immediately, possibly before rank 0 has saved its checkpoint.
"""

import os
import signal
import subprocess
import time

from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lit_wm.callbacks.shutdown import STOP_SIGNALS, SUPERVISOR_VARIABLE, send_stop_signal
from lit_wm.common.errors import LitWMError

TERMINATE_TIMEOUT_SECONDS = 25


def supervise_ranks(command: list[str], rank_count: int) -> int:
    """Run `command` in `rank_count` processes, and return the exit status."""
    received_signals: list[int] = []
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda signal_number, frame: received_signals.append(signal_number))
    defaults = {
        "MASTER_PORT": str(find_free_network_port()),
        "OMP_NUM_THREADS": str(max(1, (os.process_cpu_count() or 1) // rank_count)),
    }
    env = defaults | dict(os.environ) | {SUPERVISOR_VARIABLE: str(os.getpid())}
    processes = [subprocess.Popen(command, env=env | {"LOCAL_RANK": str(rank)}) for rank in range(rank_count)]
    while not received_signals and not any(statuses := [process.poll() for process in processes]) and None in statuses:
        time.sleep(0.05)
    _stop_ranks(processes)
    if received_signals:
        return 128 + received_signals[0]
    for rank, status in enumerate(statuses):
        if status and status < 0:
            signal_name = signal.Signals(-status).name
            raise LitWMError(f"Rank {rank} was killed by {signal_name}. The same command resumes the run.")
    return next((status for status in statuses if status), 0)


def _stop_ranks(processes: list[subprocess.Popen]) -> None:
    for process in processes:
        send_stop_signal(process, signal.SIGTERM)
    deadline = time.monotonic() + TERMINATE_TIMEOUT_SECONDS
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
