"""Stored scores, names and labels are consistent with the current spec and data."""

import json
import os
import shutil
from pathlib import Path

import pytest

import rnnbench
from rnnbench.api.experiments import plan_run, run_plan
from rnnbench.training.monitor import Monitor
from tests.helpers import TINY_SPEC, list_trials, read_rows, read_scores, run_cli, write_spec

BASE = {key: value for key, value in TINY_SPEC.items() if key != "model"}
GRU, RNN, LSTM = ({"model": {"name": name, "hidden": 4}} for name in ("gru", "rnn", "lstm"))
TEXT = GRU | {"task": {"name": "text", "path": "corpus"}, "train": TINY_SPEC["train"] | {"lengths": 4}}


def get_variants(directory="out"):
    return {(row["model"], row.get("variant", "")) for row in read_rows(f"{directory}/results.csv")}


def get_checkpoint_times(directory="out"):
    return sorted(path.stat().st_mtime_ns for path in Path(directory).glob("*/checkpoint.pt"))


def get_retested_rows(directory):
    return [(row["seed"], row["loss"]) for row in read_rows(f"{directory}/results.csv") if row["retested"]]


@pytest.fixture
def corpus_file():
    Path("corpus").mkdir()
    Path("corpus/z.txt").write_text("the dog sat on the cat\n" * 20)
    (path := Path("corpus/a.txt")).write_text("the cat sat on the mat\n" * 50)
    return path


def test_swapped_variant_names_are_updated_without_training():
    rnnbench.run(BASE | {"variants": {"proposed": RNN, "baseline": GRU}, "seeds": 2}, out="out")
    checkpoint_times = get_checkpoint_times()
    outcome = rnnbench.run(BASE | {"variants": {"baseline": RNN, "proposed": GRU}, "seeds": [1]}, out="out")
    assert get_variants() == {("gru", "proposed"), ("rnn", "baseline")}
    assert {(row["model"], row["variant"]) for row in outcome.rows} == get_variants()
    assert {(row["model"], row["label"]) for row in rnnbench.compare("out").summary} == get_variants()
    assert get_checkpoint_times() == checkpoint_times


def test_removed_labels_and_description_are_removed():
    rnnbench.run(TINY_SPEC | {"description": "draft", "labels": {"lstm": "Proposed"}}, out="out")
    rnnbench.evaluate("out", out="ev")
    assert {row["label"] for row in read_rows("ev/summary.csv")} == {"Proposed"}
    rnnbench.run(TINY_SPEC, out="out")
    assert rnnbench.compare("out").about.description == ""
    assert {row["label"] for row in read_rows("out/summary.csv")} == {"lstm"}
    rnnbench.evaluate("out", out="ev")
    assert {row["label"] for row in read_rows("ev/summary.csv")} == {"lstm"}


def test_a_redefined_variant_name_is_removed_from_the_stored_trial():
    rnnbench.run(BASE | {"variants": {"proposed": RNN, "baseline": GRU}}, out="out")
    rnnbench.run(BASE | {"variants": {"proposed": LSTM, "baseline": GRU}}, out="out")
    assert get_variants() == {("lstm", "proposed"), ("gru", "baseline"), ("rnn", "")}


def test_an_override_keeps_the_variant_names_of_earlier_trials():
    for rate in (0.01, 0.02):
        rnnbench.run(BASE | {"variants": {"proposed": RNN}}, {"train.lr": rate}, out="out")
    assert len(list_trials("out")) == 2 and get_variants() == {("rnn", "proposed")}


def test_a_parameter_budget_is_updated_from_the_spec():
    (result,) = rnnbench.run(TINY_SPEC | {"model": {"name": "gru", "parameters": 500}}, out="out").results
    assert {row["budget"] for row in read_rows("out/results.csv")} == {"500"}
    rnnbench.run(TINY_SPEC | {"model": {"name": "gru", "hidden": result.spec["model"]["hidden"]}}, out="out")
    assert len(list_trials("out")) == 1 and "budget" not in read_rows("out/results.csv")[0]


@pytest.mark.parametrize("output_directory", ["ev", "out"])
def test_a_retest_on_an_edited_file_replaces_the_scores_of_every_seed(corpus_file, output_directory):
    rnnbench.run(TEXT | {"seeds": 2}, out="out")
    arguments = "task.test_file=other.txt", "--out"
    Path("other.txt").write_text("mat on cat the sat\n" * 40)
    assert run_cli("eval", "out", *arguments, output_directory).exit_code == 0
    Path("other.txt").write_text("cat cat mat mat\n" * 10)
    for directory in (output_directory, "expected"):
        assert run_cli("eval", list_trials("out")[1], *arguments, directory).exit_code == 0
    assert get_retested_rows(output_directory) == get_retested_rows("expected") != []


def test_trials_fail_and_name_the_data_file_that_changed_after_planning(corpus_file):
    plan, original = plan_run(TEXT | {"seeds": 3}, out="out"), corpus_file.read_text()
    plan.trials[0].run(Monitor())
    corpus_file.write_text("the mat sat on the cat\n" * 50)
    results = run_plan(plan).results
    assert [result.status for result in results] == ["done", "failed", "failed"]
    assert all(str(corpus_file) in result.error and not result.scores for result in results[1:])
    corpus_file.write_text(original)
    assert not rnnbench.run(TEXT | {"seeds": 3}, out="out").failed and len(list_trials("out")) == 3


def test_a_trial_is_not_tested_on_data_that_changed_while_it_trained(corpus_file):
    def edit_corpus(progress):
        if any(Path("out").glob("*/metrics.jsonl")):
            corpus_file.write_text("the mat sat on the cat\n" * 50)

    result = plan_run(TEXT, out="out").trials[0].run(Monitor(edit_corpus))
    assert (result.status, result.steps, result.scores) == ("failed", 6, []) and str(corpus_file) in result.error


def test_a_trial_fails_if_its_initial_weights_changed_after_planning():
    rnnbench.run(TINY_SPEC | {"seeds": 2}, out="parents")
    first, second = list_trials("parents")
    plan = plan_run(TINY_SPEC, {"train.init_from": str(first)}, out="out")
    shutil.copyfile(second / "checkpoint.pt", first / "checkpoint.pt")
    (result,) = run_plan(plan).results
    assert result.status == "failed" and "train.init_from" in result.error


@pytest.mark.parametrize("stored_by_earlier_release", [False, True])
def test_a_deleted_seed_is_excluded_from_evaluations_in_its_directory(stored_by_earlier_release):
    rnnbench.run(TINY_SPEC | {"seeds": 2}, out="out")
    assert run_cli("eval", "out", "--lengths", 16, "--out", "out").exit_code == 0
    for path in Path("out/evaluations").iterdir() if stored_by_earlier_release else ():
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "source_directory"}))
    shutil.rmtree(list_trials("out")[1])
    assert run_cli("compare", "out").exit_code == 0
    assert [(row["seed"], row["length"]) for row in read_scores("out")] == [("0", "2"), ("0", "5"), ("0", "16")]


def test_a_separate_evaluation_drops_a_deleted_seed_when_it_is_repeated():
    rnnbench.run(TINY_SPEC | {"seeds": 2}, out="out")
    rnnbench.evaluate("out", lengths=[7], out="ev")
    shutil.rmtree(list_trials("out")[1])
    assert {row["seed"] for row in rnnbench.compare("ev").rows} == {0, 1}
    rnnbench.evaluate("out", lengths=[7], out="ev")
    assert {row["seed"] for row in read_scores("ev")} == {"0"}


def test_an_evaluation_of_other_weights_is_not_merged_into_a_trial():
    rnnbench.run(TINY_SPEC, out="out")
    rnnbench.evaluate("out", lengths=[7], out="out")
    path = list_trials("out")[0] / "result.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"validation": stored["validation"] + 0.01}))  # as after training on a GPU
    assert [row["length"] for row in rnnbench.compare("out").rows] == [2, 5]


@pytest.mark.parametrize("name", ["best", "best-run", "best-0123456789ab"])
def test_a_renamed_trial_is_recognised_by_its_stored_identity(name):
    rnnbench.run(write_spec(), out="out")
    renamed, checkpoint_times = list_trials("out")[0].rename(Path("out", name)), get_checkpoint_times()
    result = run_cli("run", "exp.yaml", "--out", "out")
    assert result.exit_code == 0 and "Already done: 1 of 1" in result.output
    assert list_trials("out") == [renamed] and get_checkpoint_times() == checkpoint_times


def test_a_renamed_trial_replaces_its_own_evaluation():
    rnnbench.run(TINY_SPEC, out="out")
    rnnbench.evaluate("out", {"eval.solved": 1.0}, lengths=[7], out="ev")
    list_trials("out")[0].rename("out/z")
    rnnbench.evaluate("out", {"eval.solved": 0.5}, lengths=[7], out="ev")
    (result,) = rnnbench.compare("ev").results
    assert (result.trial, [score.goal for score in result.scores]) == ("z", [0.5])


def test_a_data_edit_with_equal_size_and_mtime_is_detected(corpus_file):
    rnnbench.run(TEXT, out="before")
    status = corpus_file.stat()
    corpus_file.write_text("mat mat mat on the cat\n" * 50)
    os.utime(corpus_file, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `rsync -t` and `cp -p` do
    (edited,) = rnnbench.run(TEXT, out="edited").results
    shutil.copytree("corpus", "copy")
    (expected,) = rnnbench.run(TEXT, {"task.path": "copy"}, out="expected").results
    assert (edited.identity, edited.validation) == (expected.identity, expected.validation)


def test_seeds_that_were_tested_on_two_versions_of_a_file_are_not_averaged(corpus_file):
    rnnbench.run(TEXT | {"seeds": 2}, out="out")
    for seed, text in enumerate(["mat on cat the sat\n", "cat cat mat mat on\n"]):
        Path("other.txt").write_text(text * 10)
        rnnbench.evaluate(list_trials("out")[seed], {"task.test_file": "other.txt"}, out=f"ev{seed}")
    result = run_cli("compare", "ev0", "ev1")
    assert result.exit_code == 2 and "other.txt" in result.stderr


def test_tables_are_removed_when_no_trial_remains():
    rnnbench.run(TINY_SPEC, out="out")
    shutil.rmtree(list_trials("out")[0])
    rnnbench.profile(TINY_SPEC, out="out")
    assert [path.name for path in Path("out").glob("*.csv")] == ["profile.csv"]
