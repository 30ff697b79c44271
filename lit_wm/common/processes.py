"""Process liveness."""

import psutil


def is_process_alive(process: psutil.Process) -> bool:
    """Return False also for a zombie, which has exited but which its parent has not reaped."""
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
