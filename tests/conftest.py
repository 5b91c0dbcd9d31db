import gc
import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from rnnbench.store.result import Score
from tests.helpers import TINY_SPEC, patch_scorecard_spec, run_without_report, skip_reports

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collection_finish():
    """Exclude PyTorch's long-lived objects from garbage collection, as the command does."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_figures(request, monkeypatch):
    """Skip reports in this process, which take seconds, unless the test's id contains `_report`."""
    if not re.search("_report(?![a-z])", request.node.nodeid):
        skip_reports(monkeypatch)


@pytest.fixture(autouse=True)
def allow_source_edits(monkeypatch):
    """Disable the check that the source is unchanged since import, so that it can be edited during a test run."""
    monkeypatch.setattr("rnnbench.spec.manifest._require_unchanged", lambda _: None)


@pytest.fixture
def ignore_source_edits(monkeypatch):
    """Ignore source edits in trial identities, so that a stale manifest fails only its own test."""
    monkeypatch.setattr("rnnbench.spec.manifest.find_edits", lambda _: {})


@pytest.fixture
def test_data():
    if not (directory := os.environ.get("RNNBENCH_TEST_DATA")):
        pytest.skip("RNNBENCH_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="module")
def make_result(tmp_path_factory):
    """Return a factory of results with given accuracies by length, based on one real trial."""
    real_result = run_without_report(TINY_SPEC, out=tmp_path_factory.mktemp("real")).results[0]

    def build_result(accuracies, seed=0, samples=8, baseline=0.5, settings=None, **fields):
        scores = [
            Score(
                length=length,
                values={"accuracy": value, "loss": 1},
                baseline=baseline,
                goal=0.99,
                solved=value >= 0.99 and value > baseline,
                samples=samples,
                state_bytes=64,
            )
            for length, value in accuracies.items()
        ]
        updates = {"seed": seed, "scores": scores, "settings": real_result.settings | (settings or {})}
        return real_result.model_copy(update=updates | fields)

    return build_result


@pytest.fixture
def tiny_scorecard(monkeypatch, request):
    """Reduce the scorecard to two tasks and four updates."""

    def shrink_spec(scorecard_spec):
        scorecard_spec["variants"] = {name: scorecard_spec["variants"][name] for name in ("recall", "parity")}
        scorecard_spec["train"] |= {"warmup": 0, "batch": 8, "validate": {"samples": 8}}
        scorecard_spec["eval"]["samples"] = 8
        for variant in scorecard_spec["variants"].values():
            variant["train"] = {"lengths": "2..3", "tokens": 10_000, "steps": 4}
            variant["eval"] |= {"up_to": 3}

    patch_scorecard_spec(monkeypatch, shrink_spec)
    if "report" not in request.node.name:
        monkeypatch.setattr("rnnbench.scorecards.page.write_files", lambda card, directory: directory / "report.html")
