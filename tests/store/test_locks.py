"""File systems without `flock`."""

import errno
import os
from pathlib import Path

import pytest

from rnnbench.api.experiments import plan_run
from rnnbench.store.files import LOCK
from rnnbench.training.monitor import Monitor
from tests.helpers import TINY_SPEC, list_trials, run_cli, write_spec

fcntl = pytest.importorskip("fcntl")


def disable_flock(monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", raise_enosys)


def test_a_trial_does_not_wait_for_the_marker_of_a_killed_process(monkeypatch):
    (trial,) = plan_run(TINY_SPEC, [], out="out").trials
    trial.directory.mkdir(parents=True)
    (trial.directory / LOCK).write_text("12345\nanother-host\n")
    disable_flock(monkeypatch)
    reports = []
    result = trial.run(Monitor(reports.append, stopping=lambda: bool(reports)))
    assert (result.status, reports) == ("failed", [])
    assert "does not support flock" in result.error


def test_run_reports_unsupported_flock_before_training(monkeypatch):
    disable_flock(monkeypatch)
    outcome = run_cli("run", write_spec(), "--out", "out")
    assert outcome.exit_code != 0 and "does not support flock" in " ".join(outcome.output.split())
    assert not list_trials("out") and not list(Path("out").rglob("checkpoint.pt"))
