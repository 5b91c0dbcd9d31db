"""A change to what a trial computes changes its name, and the trials of earlier releases still load."""

import json
import shutil
from pathlib import Path

import pytest
from rnnbench.tasks.reverse import Reverse

import rnnbench
from rnnbench.api.experiments import plan_run, run_plan
from rnnbench.models.gru import GRU
from rnnbench.models.lstm import LSTM
from rnnbench.spec.manifest import MANIFEST, render_manifest
from rnnbench.spec.migrations import find_corrections
from scripts import losses
from tests.helpers import ROOT, TINY_SPEC, list_trials, read_rows, run_cli

UNCHANGED = {"plain", "plugin", "ntm", "grammar"}
pytestmark = pytest.mark.usefixtures("ignore_source_edits")


def test_manifest_is_current():
    assert MANIFEST.read_text() == render_manifest(), "Run: make refresh"


@pytest.mark.parametrize("name", losses.list_cases())
def test_trial_name_and_losses_match_recorded_values(name):
    before, current = (
        json.loads(losses.LOSSES_FILE.read_bytes()).get(name),
        losses.measure_trial(losses.list_cases()[name]),
    )
    assert before and current["trial"] == before["trial"], "Run: make refresh"
    assert not losses.list_differences(before, current), "Raise the revision, and then run: make refresh"


def test_changed_losses_without_new_revision_are_not_recorded(monkeypatch):
    monkeypatch.setattr(losses, "LOSSES_FILE", Path("losses.json"))
    monkeypatch.setattr(losses, "list_cases", lambda: {"gru": {}})
    assert not losses.record_losses()
    recorded, draw = losses.LOSSES_FILE.read_text(), Reverse.draw
    monkeypatch.setattr(Reverse, "draw", lambda self, count, length, source: draw(self, count, length + 1, source))
    assert "Raise its revision" in losses.record_losses()[0] and losses.LOSSES_FILE.read_text() == recorded
    monkeypatch.setattr(Reverse, "revision", 2)
    assert not losses.record_losses() and losses.LOSSES_FILE.read_text() != recorded


def copy_release_trials(release):
    """Copy the stored trials of `release`, update their data paths, and return their directories by variant."""
    directory = shutil.copytree(ROOT / "tests" / "stored" / f"release-{release}", Path("old").resolve())
    for path in directory.glob("results/*/result.json"):
        path.write_text(path.read_text().replace("/data/", f"{directory.as_posix()}/"))
    return {
        json.loads((path / "result.json").read_bytes())["variant"]: path for path in list_trials(directory / "results")
    }


@pytest.fixture
def trials_0_2_0():
    return copy_release_trials("0.2.0")


@pytest.mark.parametrize(
    ("release", "variant", "text"),
    [
        *(("0.2.0", name, "0 1 1") for name in ("plain", "plugin", "ntm", "decay", "nested")),
        *(("0.2.0", name, "cat sees") for name in ("words", "chars", "carried", "subclass", "trees", "wrapped")),
        ("0.2.0", "grammar", "boy"),
        ("0.2.0", "listops", "[MAX 1 2 ]"),
        ("0.2.0", "min", "0.5 0.2"),
        *(("0.3.0", name, "0 1 1") for name in ("hybrid", "tuned", "searched", "tapes", "layer")),
        ("0.3.0", "growing", "set:a:3 get:a"),
        ("0.3.0", "beam", "[MAX 1 2 ]"),
        ("0.3.0", "nodes", "( cat ( sees dog ) )"),
    ],
)
def test_stored_trial_reproduces_its_scores(release, variant, text):
    trial = copy_release_trials(release)[variant]
    stored = json.loads((trial / "result.json").read_bytes())["scores"]
    for outcome in (rnnbench.compare(trial, out="compared"), rnnbench.evaluate(trial, trust_code=True)):
        for score, before in zip(outcome.results[0].scores, stored, strict=True):
            assert {name: score.values[name] for name in before["values"]} == pytest.approx(before["values"], rel=1e-5)
            assert score.changes == {}
            # A new test scores the baseline on more generated examples than the stored one did.
            if score.length == "file" or outcome.report:
                assert score.baseline == pytest.approx(before["baseline"])
    assert rnnbench.predict(trial, text)["output"] and not rnnbench.load(trial).training


def test_muon_trial_of_0_3_0_is_not_reused():
    copy_release_trials("0.3.0")
    plan = plan_run("old/exp.yaml", out="old/results", local=False)
    reused = {trial.planned.variant: trial.directory.exists() for trial in plan.trials}
    assert reused["hybrid"] and not reused["stopped"]


def test_experiment_of_0_3_0_reuses_trials_and_tuning_and_resumes(monkeypatch):
    """Muon's correction and DeltaNet's revision are undone here, so that the stopped trial resumes."""

    def find_other_corrections(setup, task):
        return {key: value for key, value in find_corrections(setup, task).items() if key != "train.optimizer.revision"}

    def find_all_matrices(network):
        named = network.model.named_parameters()
        return {parameter for name, parameter in named if parameter.dim() == 2 and ".conv." not in name}

    monkeypatch.setattr("rnnbench.training.optimizers.find_hidden_matrices", find_all_matrices)
    monkeypatch.setattr("rnnbench.spec.revisions.find_corrections", find_other_corrections)
    monkeypatch.setattr("rnnbench.models.deltanet.DeltaNet.revision", 1)
    for module in ("blocks", "convolution"):
        monkeypatch.setattr(f"rnnbench.models.{module}.ConvOptions", type("UnusedOptions", (), {}))
    before = copy_release_trials("0.3.0")
    written = {path: path.read_bytes() for path in Path("old/results").glob("tuning/*/rung.json")}
    result = run_cli("run", "old/exp.yaml", "--out", "old/results")
    assert result.exit_code == 0 and "Already done: 8 of 9" in result.stderr, result.stderr
    assert list_trials("old/results") == sorted(path.relative_to(Path.cwd()) for path in before.values())
    assert {path: path.read_bytes() for path in Path("old/results").glob("tuning/*/rung.json")} == written
    for row, expected_row in zip(read_rows("old/results/results.csv"), read_rows("old/unbroken.csv"), strict=True):
        for key in ("trial", "length", "steps", "train.lr", "state_bytes"):
            assert row[key] == expected_row[key], (row["trial"], key)
        assert float(row["loss"]) == pytest.approx(float(expected_row["loss"]), rel=1e-3)  # Muon of 0.3.0 used bfloat16


def test_deltanet_of_0_3_0_opens_with_convolution_before_projections():
    (block,) = rnnbench.load(copy_release_trials("0.3.0")["stopped"]).model.layers
    assert block.conv.weight.shape == (4, 4) and block.mixer.cell.conv.span == 0


@pytest.mark.parametrize(("heads", "expected"), [("none", 2), (2, None)])
def test_gla_has_new_revision_only_with_default_heads(heads, expected):
    (trial,) = plan_run({"model": {"name": "gla", "heads": heads}, "task": "parity"}, out="out").trials
    assert trial.planned.settings.get("model.revision") == expected


def test_show_supports_trial_of_earlier_revision(trials_0_2_0):
    ((_, pictures),) = rnnbench.show(trials_0_2_0["words"])
    assert pictures and all(picture.is_file() for picture in pictures)


def test_only_unchanged_trials_of_0_2_0_are_reused(trials_0_2_0):
    plan = plan_run("old/exp.yaml", out="old/results", local=False)
    assert {trial.planned.variant for trial in plan.trials if trial.directory.exists()} == UNCHANGED
    assert {trial.planned.variant for trial in plan.trials if trial.read_trained_result()} == UNCHANGED


def test_new_seeds_pool_with_stored_seeds_only_if_computation_is_unchanged(trials_0_2_0):
    spec = {"model": {"name": "gru", "hidden": 3}, "task": "reverse", "seeds": [1]}
    spec |= {"train": {"lengths": 4, "steps": 4, "batch": 4, "validate": {"every": 2, "samples": 8}}}
    spec |= {"eval": {"lengths": [4], "samples": 16}}
    ntm = {"model": {"name": "ntm", "hidden": 3, "width": 2, "controller": "lstm"}}  # it has gained an option since
    for variant, overrides, seeds in [("ntm", ntm, [2]), ("decay", {"train.weight_decay": 0.1}, [1, 1])]:
        rnnbench.run(spec, overrides, out=variant)
        summary = [
            row for row in rnnbench.compare(trials_0_2_0[variant], variant, out="both").summary if row["length"] == 4
        ]
        assert [row["seeds"] for row in summary] == seeds


def test_irreproducible_stored_trial_warns(trials_0_2_0):
    result = run_cli("eval", trials_0_2_0["hooked"], "--trust-code", "--out", "again")
    assert result.exit_code == 0 and "other built-in code" in result.stderr
    assert all(
        row["retested"] == "model.controller.nested_revision" for row in rnnbench.evaluate(trials_0_2_0["hooked"]).rows
    )
    with pytest.warns(UserWarning, match="other built-in code"):
        rnnbench.load(trials_0_2_0["hooked"])


def test_eval_rejects_irreproducible_task_revision(monkeypatch):
    rows = rnnbench.run(TINY_SPEC, out="out").rows
    monkeypatch.setattr(Reverse, "revision", 2)
    result = run_cli("eval", "out")
    assert result.exit_code == 2 and "another revision of reverse" in result.stderr
    monkeypatch.setattr(Reverse, "earlier_options", {1: {}})
    assert rnnbench.evaluate("out").rows == rows


def test_overridden_option_of_earlier_revision_is_marked_as_retested(trials_0_2_0):
    rows = rnnbench.evaluate(trials_0_2_0["listops"], {"task.exact_length": "test"}).rows
    assert {row["retested"] for row in rows} == {"task.exact_length"}


@pytest.mark.parametrize(
    ("model", "is_affected"),
    [("lstm", True), ("mine.py:Mine", True), ({"name": "ntm", "controller": "lstm"}, True), ("gru", False)],
)
def test_revision_affects_nested_parts_and_subclasses(monkeypatch, model, is_affected):
    Path("mine.py").write_text("from rnnbench.models.lstm import LSTM\nclass Mine(LSTM):\n    revision = 1\n")
    before = plan_run(TINY_SPEC | {"model": model}).trials[0].planned.identity
    monkeypatch.setattr(LSTM, "revision", LSTM.revision + 1)
    assert (plan_run(TINY_SPEC | {"model": model}).trials[0].planned.identity != before) == is_affected


def test_revisions_get_distinct_labels(monkeypatch):
    rnnbench.run(TINY_SPEC, {"model": "gru"}, out="out")
    monkeypatch.setattr(GRU, "revision", 2)
    rnnbench.run(TINY_SPEC, {"model": "gru", "seeds": [1]}, out="out")
    assert {row["label"] for row in rnnbench.compare("out").summary} == {"gru", "gru revision=2"}


def test_worker_rejects_code_that_differs_from_plan(monkeypatch):
    plan = plan_run(TINY_SPEC, out="out")
    monkeypatch.setattr(LSTM, "revision", LSTM.revision + 1)
    (result,) = run_plan(plan).results
    assert (result.status, result.steps) == ("failed", 0) and "differs on this worker" in result.error
