"""Dispatches to a command, and reports expected errors without a traceback."""

import importlib
import io
import logging
import os
import sys
import threading
import traceback
import warnings

from lit_wm.cli.options import COMMANDS, FULL_HELP_FLAG, make_parser
from lit_wm.common.errors import LitWMError, make_unknown_name_error

OPENMP_SPIN_COUNT = 3000
"""Spins before an idle PyTorch thread sleeps. The default of 300,000 starves the awaited thread on a shared core."""
IGNORED_WARNINGS = (
    "Checkpoint directory .* exists",
    "It is recommended to use `self.log",
    "Found .* in eval mode",
    "The number of training batches",
    "You're resuming from a checkpoint that ended before",
    "This instance was constructed with capturable=True",
    "GPU available but not used",
    "The `srun` command is available",
    r"`isinstance\(treespec, LeafSpec\)`",
)


def main(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: python -m lit_wm COMMAND [--help]\n")
        print("\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items()))
        return 0 if argv else 2
    _configure_output()
    os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))  # OpenMP reads it when PyTorch is imported.
    try:
        if argv[0] not in COMMANDS:
            raise make_unknown_name_error("command", argv[0], COMMANDS)
        command, *command_argv = argv
        if {"-h", "--help"} & set(command_argv):
            make_parser(command).print_help()
            return 0
        command_argv = ["--help" if argument == FULL_HELP_FLAG else argument for argument in command_argv]
        return importlib.import_module(f"lit_wm.cli.{command}").run_command(command_argv)
    except LitWMError as error:
        print(f"error: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            print("error: Out of memory. Lower the model sizes, batch_size or replay_capacity.", file=sys.stderr)
        else:
            traceback.print_exc()
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        # Skip Lightning's exit handler: under NCCL, destroying the process group deadlocks with the other ranks.
        sys.stdout.flush()
        os._exit(1)
    return 1


def _configure_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding, such as cp1252, may lack a printed character.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("lit_wm")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    for message in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    threading.excepthook = _report_thread_failure


def _report_thread_failure(failure: threading.ExceptHookArgs) -> None:
    # On a full disk, TensorBoard's writer thread raises OSError, which the main thread then raises again.
    if not isinstance(failure.exc_value, OSError):
        threading.__excepthook__(failure)
