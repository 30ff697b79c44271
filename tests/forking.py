"""Runs the command line in a process forked with PyTorch already imported, which saves seconds per call."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["lit_wm.cli.fit", "lit_wm.cli.test", "torch._dynamo", "torch.utils.tensorboard"])


def _run_child(arguments, environment, cwd, output_directory):
    import torch

    from lit_wm.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    sys.path.insert(0, str(cwd))
    torch.set_num_threads(1)
    for descriptor, name in [(1, "stdout"), (2, "stderr")]:
        os.dup2(os.open(output_directory / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    try:
        sys.exit(main(arguments))
    finally:
        atexit._run_exitfuncs()


def run_forked(arguments, environment, cwd, timeout):
    with tempfile.TemporaryDirectory() as output_directory:
        process = CONTEXT.Process(target=_run_child, args=(arguments, environment, cwd, Path(output_directory)))
        process.start()
        process.join(timeout)
        process.kill()
        output = [(Path(output_directory) / name).read_text() for name in ("stdout", "stderr")]
    return_code = "timed out" if process.exitcode is None else process.exitcode
    return subprocess.CompletedProcess(arguments, return_code, *output)
