"""The `fit` command."""

import sys

from lit_wm.cli.app import App
from lit_wm.common.errors import LitWMError
from lit_wm.engine.lightning_internals import get_callbacks
from lit_wm.runs.packed import find_run
from lit_wm.runs.run_directory import has_checkpoint


def run_command(argv: list[str]) -> int:
    app = App("fit", argv)
    trainer, data = app.build_trainer(), app.datamodule
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    has_launcher = cluster is not None and cluster.creates_processes_externally
    has_independent_ranks = trainer.num_nodes > 1 or (has_launcher and trainer.num_devices > 1)
    if has_independent_ranks and (not app.config.run_dir or app.is_seed_random):
        raise LitWMError("Multi-node, torchrun and srun jobs need a shared --run_dir and an integer --seed_everything.")
    resolved_flags = [f"--run_dir={app.run_dir}", f"--seed_everything={data.seed}"]
    trainer.rank_command = [sys.executable, "-m", "lit_wm", "fit", *argv, *resolved_flags]
    try:
        model = app.build_module()
        get_callbacks(trainer).extend(app.get_relabelling_callbacks(model))
        if app.config.init_from and not has_checkpoint(app.run_dir):
            model.init_from(find_run(app.config.init_from, "--init_from"))
        model.initialised_from = app.get_run_reference("init_from")
        trainer.fit(model, data)
    finally:
        data.teardown("fit")
    return 0
