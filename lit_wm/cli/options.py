"""The help text and argparse options of each command. It does not import PyTorch, so that `--help` is fast."""

from argparse import ArgumentParser
from pathlib import Path

from lit_wm.common.names import DENOISERS
from lit_wm.reporting.options import add_report_options, add_sweep_options

COMMANDS = {
    "fit": "train, or continue the run in --run_dir",
    "test": "evaluate the run in --run_dir; writes test.json",
    "sweep": "run a paper's table, or any configs and methods, over seeds",
    "report": "make a table and a plot over the seeds of some runs",
    "export": "write a run's policy or denoiser, for use without lit_wm",
    "denoise": "apply an SCMA run's denoiser to a video or a directory of frames",
    "doctor": "check the device and the renderer",
}
FULL_HELP_FLAG = "--help_all"
COMMON_FLAGS = {
    "fit": {
        "--config": "A file, or a shipped config such as ad3_cheetah_as, cpu or smoke. Later ones take precedence.",
        "--module": "AD3, Dreamer, R2Dreamer, TIA, SCMA, IAG, InverseDynamics, or a custom module's class path.",
        "--run_dir": "The directory of a new run, or of one to resume. By default a new one under runs/.",
        "--env_steps": "The budget, in simulator steps.",
        "--seed_everything": "The root seed of all random streams.",
        "--init_from": "Initialise the weights from another run, or from a pretrained model.",
        "--data.task": "A suite task such as walker_run, gym:ID, or the class path of a gym.Env.",
        "--data.observation_key": "The task's camera and vector keys, as in front,wrist,joints.",
        "--data.distractors": "For example shifted_agent,natural_video.",
        "--data.videos": "The clips for the video distractors.",
        "--data.episodes": "Train on these recordings, with no simulator.",
        "--model.pretrained": "The run whose agent SCMA adapts, or a pretrained model such as dreamer_walker_walk.",
        "--model.policy": "For SCMA, a function that returns an external policy, as in my_file.make_policy.",
        "--evaluation.every": "Simulator steps between evaluations.",
        "--trainer.devices": "The number of GPUs.",
        "--trainer.max_time": "Stop after the cycle in which this time (DD:HH:MM:SS) has passed.",
    },
    "test": {
        "--run_dir": "The run to test, or a pretrained model such as dreamer_walker_walk.",
        "--checkpoint": "last or best.",
        "--config": "A file with settings that change the environment.",
        "--data.distractors": 'Other distractors than in training, or "[]" for none.',
        "--data.episodes": "Other recordings than in training.",
        "--denoiser": "An SCMA run that denoises the recordings.",
        "--evaluation.episodes": "The number of test episodes.",
    },
}


def _add_common_flags(command: str, parser: ArgumentParser) -> None:
    for flag, text in COMMON_FLAGS[command].items():
        parser.add_argument(flag, help=text, metavar="X")
    parser.add_argument(FULL_HELP_FLAG, action="store_true", help="List every setting (of --module NAME, if given).")
    parser.usage = "%(prog)s [--SETTING VALUE ...]"


def _add_export_options(parser: ArgumentParser) -> None:
    parser.add_argument("--run_dir", required=True, type=Path, help="A run, or the name of a pretrained model.")
    parser.add_argument("--out", required=True, type=Path, help="NAME.pt2 for torch.export.load, or NAME.onnx.")
    parts = ["denoiser", "recurrent_denoiser", "policy"]
    parser.add_argument("--part", choices=parts, help="By default the denoiser without memory, if the run has one.")
    parser.add_argument("--checkpoint", choices=["last", "best"], default="last")
    parser.add_argument("--denoiser", choices=DENOISERS, help="By default the one that the run chose.")
    parser.add_argument("--size", help="The HEIGHTxWIDTH of your frames, for a denoiser. By default that of training.")


def _add_denoise_options(parser: ArgumentParser) -> None:
    parser.add_argument("--run_dir", required=True, type=Path, help="An SCMA run, pretrained model or export.")
    parser.add_argument("source", metavar="IN", type=Path, help="A video, or a directory of frames.")
    parser.add_argument("out", metavar="OUT", type=Path, help="NAME.mp4, or a new directory for PNG frames.")
    parser.add_argument("--denoiser", choices=DENOISERS, help="By default the one that the run chose.")


OPTION_BUILDERS = {
    "sweep": add_sweep_options,
    "report": add_report_options,
    "export": _add_export_options,
    "denoise": _add_denoise_options,
}


def make_parser(command: str) -> ArgumentParser:
    """Return the parser of `command`. For `fit` and `test` it provides only the short help; `App` does the parsing."""
    parser = ArgumentParser(f"python -m lit_wm {command}", description=f"{COMMANDS[command].capitalize()}.")
    if command in COMMON_FLAGS:
        _add_common_flags(command, parser)
    elif command in OPTION_BUILDERS:
        OPTION_BUILDERS[command](parser)
    return parser
