"""Runs the code blocks of docs/python.md as one script with no `__main__` guard."""

import json
import re
import sys

from helpers import ROOT, read_final_scalars, run_cli

REPLACEMENTS = {
    "env_steps=1_000_000": "env_steps=80, time_limit=40, prefill_steps=40, batch_size=2, sequence_length=3",
    "Evaluation(every=20_000)": "Evaluation(20_000, 2), L_W.Relabelling(updates=1, batch_size=2, sequence_length=2)",
    "import lightning as L\n": "import lightning as L\nimport lit_wm.callbacks as L_W\n",
}


def extract_page_script():
    script = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL))
    for original, replacement in REPLACEMENTS.items():
        assert script.count(original) == 1
        script = script.replace(original, replacement)
    return script


def test_python_page_runs_beside_user_callbacks_module(tmp_path):
    (tmp_path / "page.py").write_text(extract_page_script())
    (tmp_path / "callbacks.py").write_text("raise ImportError('imported the user file')")
    log = run_cli("page.py", launcher=[sys.executable], cwd=tmp_path).stderr
    run_dir = tmp_path / "lightning_logs" / "version_0"
    assert len(json.loads((run_dir / "test.json").read_text())["returns"]) == 2
    assert read_final_scalars(tmp_path / "runs" / "effort")["train/effort_loss"] > 0
    assert read_final_scalars(tmp_path / "runs" / "transformer")["train/kl_task"] > 0
    assert "Layers not loaded: task.decoder" in log
    assert "denoising/error" in read_final_scalars(tmp_path / "runs" / "adapted")
    assert "Continuing from 80 steps" in run_cli("fit", "--run_dir", run_dir, "--env_steps", 100).stderr
    assert "encoder=..." in run_cli("test", "--run_dir", tmp_path / "runs" / "dense", ok=False).stderr
