import json
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.training.monitor import Monitor
from tests.helpers import (
    CALL_COUNTER_PLUGIN,
    TINY_SPEC,
    assert_same_runs,
    list_trials,
    read_metrics_log,
    start_command,
    wait_until,
    write_spec,
)

# While the file `hold` exists, scoring a batch of five never ends: in Python, or in one call that no signal interrupts.
SLOW = f"""{CALL_COUNTER_PLUGIN}
import hashlib
import time
from pathlib import Path


class Slow(Counts):
    def forward(self, steps):
        self.calls += 1
        is_preflight = not Path(__file__).is_relative_to(Path.cwd())  # that check runs a temporary copy
        if not self.training and len(steps.x) == 5 and Path("hold").exists() and not is_preflight:
            Path("inside").touch()
            if Path("hold").read_text() == "kernel":
                hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
            while Path("hold").exists():
                try:
                    time.sleep(0.01)
                    self.linear(steps.x)
                except Exception:
                    pass
        return rnnbench.Output(torch.dropout(self.linear(steps.x), 0.5, self.training))
"""


@pytest.fixture
def spec():
    Path("slow.py").write_text(SLOW)
    return write_spec(model="slow.py:Slow")


@pytest.mark.parametrize(
    ("key", "phase", "steps"),
    [
        ("train.validate.samples", "validating", 6),
        ("train.validate.samples", "validating", 3),
        ("train.validate.samples", "validating", 0),
        ("eval.samples", "testing at 2", 6),
    ],
)
def test_scoring_reports_and_stops_inside_a_batch_and_resumes_exactly(spec, key, phase, steps, monkeypatch):
    monkeypatch.setattr("rnnbench.training.background.GRACE_SECONDS", 0.1)
    overrides, reports = {key: 5, "train.steps": steps}, []
    rnnbench.run(spec, overrides, out="uninterrupted")
    trial = plan_run(spec, overrides, out="interrupted").trials[0]
    Path("hold").touch()
    release = threading.Timer(20, Path("hold").absolute().unlink)
    release.start()
    result = trial.run(Monitor(reports.append, lambda: [report.phase for report in reports].count(phase) > 2))
    release.cancel()
    assert result.status == "interrupted" and not result.scores and Path("inside").exists(), result.error
    wait_until(lambda: not any(thread.name.startswith("rnnbench") for thread in threading.enumerate()), timeout=10)
    assert not torch.nn.modules.module._global_forward_pre_hooks
    Path("hold").unlink()
    rnnbench.run(spec, overrides, out="interrupted")
    assert_same_runs("uninterrupted", "interrupted")


def test_testing_progress_reports_example_counts():
    reports = []
    plan_run(TINY_SPEC, {"eval.samples": 300}).trials[0].run(Monitor(reports.append))
    counts = {(report.step, report.steps) for report in reports if report.phase == "testing at 5"}
    assert counts == {(0, 300), (256, 300), (300, 300)}


@pytest.mark.parametrize(
    ("arguments", "signal_number"),
    [
        (["run", "exp.yaml", "eval.samples=5"], signal.SIGTERM),
        (["run", "exp.yaml", "eval.samples=5", "--jobs", 1], signal.SIGINT),
        (["profile", "exp.yaml", "train.batch=5"], signal.SIGTERM),
    ],
    ids=["run", "worker", "profile"],
)
@pytest.mark.integration
def test_a_command_stops_inside_a_kernel(spec, arguments, signal_number):
    Path("hold").write_text("kernel")
    process = start_command(*arguments)
    try:
        wait_until(Path("inside").exists)
        time.sleep(0.1)
        process.send_signal(signal_number)
        error = process.communicate(timeout=20)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and "Interrupted" in error and "Traceback" not in error
    if arguments[0] == "run":
        assert json.loads((list_trials("results/exp")[0] / "result.json").read_text())["status"] == "interrupted"


def test_long_run_subsamples_its_log_and_resumes_exactly(monkeypatch):
    from rnnbench.store import log

    assert sum(map(log.is_logged, range(1, 10**5 + 1))) == 10_900 and log.is_logged(10**6)
    assert sum(map(log.is_logged, range(10**5 + 100, 10**6 + 1, 100))) == 900
    monkeypatch.setattr("rnnbench.training.trainer.is_logged", lambda step: log.is_logged(9996 + step))
    overrides = {"train.steps": 9, "train.early_stop": False}
    rnnbench.run(TINY_SPEC, overrides, out="uninterrupted")
    lines = read_metrics_log(list_trials("uninterrupted")[0])
    assert [line["step"] for line in lines if "train/loss" in line] == [1, 2, 3, 4, 9]
    assert [line["step"] for line in lines if "validate/loss" in line] == [3, 6, 9]
    answers = iter([False] * 8)
    stopped = (
        plan_run(TINY_SPEC, overrides, out="interrupted").trials[0].run(Monitor(stopping=lambda: next(answers, True)))
    )
    assert stopped.status == "interrupted"
    rnnbench.run(TINY_SPEC, overrides, out="interrupted")
    assert_same_runs("uninterrupted", "interrupted")
