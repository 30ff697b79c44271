"""Saves the run and exits on a signal, even if the main thread is blocked."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import psutil
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_wm.common.processes import is_process_alive

STOP_SIGNALS = [signum for signum in signal.Signals if signum.name in ("SIGTERM", "SIGINT", "SIGUSR1")]
STOP_THREAD, POLL_SECONDS = 0, 0.5
SUPERVISOR_VARIABLE = "LIT_WM_SUPERVISOR"


class Shutdown(Callback):
    """A thread waits for a signal or the supervisor's exit, then calls `save_run`, prints its result and exits.

    A Python signal handler would not run while the main thread is blocked on a rank that has already exited.
    """

    def __init__(self, save_run: Callable[[], str | None]) -> None:
        self._save_run = save_run
        self._signal_received = threading.Event()

    def __enter__(self) -> Self:
        self._receiver, self._sender = socket.socketpair()
        self._receiver.settimeout(POLL_SECONDS)
        self._sender.setblocking(False)
        self._previous_fd = signal.set_wakeup_fd(self._sender.fileno())
        self._previous_handlers = {signum: signal.getsignal(signum) for signum in STOP_SIGNALS}
        self._install_handlers()
        self._thread = threading.Thread(target=self._watch_signals, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """Stop the thread. After an `error`, first wait for a signal that may have caused it, as by killing a peer."""
        if error is not None:
            self._signal_received.wait(0.5)
        self._sender.send(bytes([STOP_THREAD]))
        self._thread.join()
        signal.set_wakeup_fd(self._previous_fd)
        for signum, handler in self._previous_handlers.items():
            signal.signal(signum, handler)
        self._receiver.close()
        self._sender.close()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install_handlers()  # Lightning has installed its own handlers by now.

    def _install_handlers(self) -> None:
        for signum in STOP_SIGNALS:
            signal.signal(signum, lambda signum, frame: None)

    def _watch_signals(self) -> None:
        if (signum := self._wait_for_signal()) == STOP_THREAD:
            return
        self._signal_received.set()
        try:
            if message := self._save_run():
                print(f"\nStopped by {signal.Signals(signum).name}. {message}", file=sys.stderr, flush=True)
        finally:
            os._exit(128 + signum)  # Simulator processes exit when their pipes close.

    def _wait_for_signal(self) -> int:
        """Return the next of `STOP_SIGNALS` or `STOP_THREAD`. The supervisor's exit counts as SIGTERM."""
        with suppress(psutil.NoSuchProcess):
            supervisor = psutil.Process(int(pid)) if (pid := os.environ.get(SUPERVISOR_VARIABLE)) else None
            while supervisor is None or is_process_alive(supervisor):
                with suppress(TimeoutError):
                    if (signum := self._receiver.recv(1)[0]) in (*STOP_SIGNALS, STOP_THREAD):
                        return signum
        return signal.SIGTERM


def send_stop_signal(process: subprocess.Popen, signum: int) -> None:
    """Send `signum` to `process`, except on Windows, where that would kill it before it saves its run.

    There, the console itself delivers Ctrl+C to every process.
    """
    if sys.platform != "win32":
        process.send_signal(signum)
