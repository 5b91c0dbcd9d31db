import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT


@pytest.mark.integration
def test_wheel_runs_bundled_experiment_and_writes_report():
    for name in ("rnnbench", "tasks", "experiments"):
        shutil.copytree(ROOT / name, Path("source", name))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", "site", "./source"], check=True, capture_output=True)
    assert not Path("site/tasks").exists() and Path("site/rnnbench/api/template.yaml").exists()
    bundled = Path("site/rnnbench/experiments")
    (bundled / "copy.yaml").rename(bundled / "renamed.yaml")  # a name that only the installed copy has
    arguments = ["site/bin/rnnbench", "run", "renamed", "train.steps=2", "eval.lengths=2"]
    process = subprocess.run(arguments, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True)
    assert process.returncode == 0 and Path("results/renamed/report.html").exists(), process.stderr
