"""Scores are stored under the configuration that produced them, and only identical computations are reused."""

import ast
import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.data.metrics import ACCURACY, MAE
from rnnbench.spec.manifest import hash_syntax
from rnnbench.store.checkpoint import Checkpoint
from tests.helpers import ROOT, TINY_SPEC, list_trials, read_rows, run_cli

PARITY = TINY_SPEC | {"task": "parity", "train": TINY_SPEC["train"] | {"steps": 3}}
CHILD = {"train.lengths": "1..2", "train.init_from": "a", "seeds": 3, "eval.lengths": [3, 5]}


def edit_result(trial, change):
    stored = json.loads((trial / "result.json").read_bytes())
    change(stored)
    (trial / "result.json").write_text(json.dumps(stored))


def list_seed_counts_and_exposure(directory):
    return [(row["seeds"], row["exposure"]) for row in rnnbench.compare(directory).summary]


@pytest.mark.parametrize("override", ["task.name=even_pairs", "model.name=gru"])
def test_eval_rejects_different_model_or_task(override):
    rnnbench.run(PARITY, out="a")
    before = Path("a/results.csv").read_bytes()
    result = run_cli("eval", "a", override, "--lengths", 16, "--out", "a")
    assert result.exit_code == 2 and "eval cannot change a trial's" in result.stderr
    assert Path("a/results.csv").read_bytes() == before
    overrides = {"task": "even_pairs", "train.init_from": "a", "train.steps": 0, "train.lengths": "1..8"}
    other = [(row["task"], row["exposure"]) for row in rnnbench.run(PARITY, overrides, out="b").rows]
    assert other == [("even_pairs", "trained"), ("even_pairs", "validated")]


def test_init_from_experiment_pools_seeds_and_inherits_exposure():
    rnnbench.run(PARITY, {"seeds": 3}, out="a")
    outcome = rnnbench.run(PARITY, CHILD, out="b")
    rnnbench.run(PARITY, CHILD | {"train.init_from": "b"}, out="c")
    expected = [(3, "trained"), (3, "unseen")]
    assert [(row["seeds"], row["exposure"]) for row in outcome.summary] == expected
    assert list_seed_counts_and_exposure("b") == list_seed_counts_and_exposure("c") == expected and rnnbench.load("b")

    for trial in list_trials("b"):  # as 0.2.0 stored it
        edit_result(trial, lambda stored: stored.pop("parent"))
    assert list_seed_counts_and_exposure("b") == expected
    shutil.rmtree("a")
    assert (
        set(list_seed_counts_and_exposure("b")) == {(1, "unknown")} and list_seed_counts_and_exposure("c") == expected
    )


def test_seeds_are_pooled_by_parent_configuration():
    rnnbench.run(PARITY, {"seeds": 2}, out="a")
    rnnbench.run(PARITY, {"seeds": 2, "train.lr": 0.1}, out="other")
    for start in ("a", "other"):
        rnnbench.run(PARITY, CHILD | {"seeds": 2, "train.init_from": start}, out="b")
    assert [seeds for seeds, _ in list_seed_counts_and_exposure("b")] == [2] * 4
    for parent in list_trials("a"):
        rnnbench.run(PARITY, CHILD | {"train.init_from": str(parent)}, out="c")
    assert [seeds for seeds, _ in list_seed_counts_and_exposure("c")] == [3] * 4


def test_score_with_more_samples_takes_precedence():
    rnnbench.run(TINY_SPEC, out="a")
    for samples in (64, 2):
        rnnbench.evaluate("a", {"eval.samples": samples}, lengths=[5], out="a")
        assert [(row["length"], row["samples"]) for row in read_rows("a/results.csv")] == [("2", "8"), ("5", "64")]


def test_score_of_unfinished_checkpoint_is_marked_as_retested():
    rnnbench.run(TINY_SPEC, out="a")
    (trial,) = list_trials("a")
    finished = {name: (trial / name).read_bytes() for name in ("checkpoint.pt", "result.json")}
    checkpoint = Checkpoint.load(trial)
    checkpoint.finished, checkpoint.step = False, 3
    checkpoint.save(trial)
    edit_result(trial, lambda stored: stored.update(status="interrupted", steps=3, scores=[]))
    rnnbench.evaluate("a", lengths=[9], out="a")
    assert [result.status for result in rnnbench.compare("a").results] == ["interrupted"]
    for name, data in finished.items():
        (trial / name).write_bytes(data)
    retested = {row["length"]: row["retested"] for row in rnnbench.compare("a").rows}
    assert retested == {2: "", 5: "", 9: "train.steps"}


def test_same_named_trials_with_different_defaults_are_not_merged():
    rnnbench.run(TINY_SPEC, out="a")
    shutil.copytree("a", "b")
    edit_result(list_trials("b")[0], lambda stored: stored["settings"].update({"train.warmup": 5}))
    assert len(rnnbench.compare("a", "b", out="c").results) == 2


def test_model_recipe_overrides_task_recipe_only_for_lr():
    Path("mine.py").write_text(
        "from rnnbench.models.gru import GRU\nclass Mine(GRU):\n    recipe = {'lr': 0.5, 'batch': 7, 'warmup': 9}\n"
    )

    def resolve_train(model, **train_options):
        return (
            plan_run({"model": model, "task": "min", "train": train_options}, local=False)
            .trials[0]
            .planned.spec["train"]
        )

    assert [
        resolve_train("transformer")["lr"],
        resolve_train("gru")["lr"],
        resolve_train("transformer", lr=0.3)["lr"],
    ] == [2e-3, 1e-2, 0.3]
    assert [resolve_train("mine.py:Mine")[key] for key in ("lr", "batch", "warmup")] == [0.5, 64, 9]


@pytest.mark.parametrize(
    ("score", "baseline", "solved"),
    [
        (0.995, 0.5, True),
        (0.98, 0.5, False),
        (0.993, 0.994, False),
        (0.9941, 0.994, False),
        (1, 0.994, True),
        (1, 1, False),
    ],
)
def test_stored_score_at_baseline_is_not_solved(score, baseline, solved):
    shutil.copytree(next(ROOT.glob("tests/stored/release-0.2.0/results/plain-*")), "a/trial")
    as_stored = {"values": {"accuracy": score, "loss": 0.1}, "baseline": baseline, "solved": score >= 0.99}
    edit_result(Path("a/trial"), lambda stored: [item.update(as_stored) for item in stored["scores"]])
    assert {row["solved"] for row in rnnbench.compare("a").rows} == {solved}


def test_new_score_at_baseline_is_not_solved():
    outcome = rnnbench.run(PARITY, {"eval.solved": 0.01, "eval.lengths": [30], "eval.samples": 200}, out="a")
    assert [(row["accuracy"] > 0.01, row["solved"]) for row in outcome.rows] == [(True, False)]


@given(st.sampled_from([ACCURACY, MAE]), *[st.floats(0, 1)] * 4)
def test_solved_score_exceeds_baseline_and_is_monotonic(metric, score, other, goal, baseline):
    if metric.is_solved(score, goal, baseline):
        assert metric.rank(score) > metric.rank(baseline) and metric.rank(score) >= metric.rank(goal)
        assert metric.is_solved(max(score, other, key=metric.rank), goal, baseline)


CELL = """from rnnbench.models.gru import GRU
{top}
class Mine(GRU):
    def __init__(self, inputs, options):
        super().__init__(inputs, options)
        {inside}
        for parameter in self.parameters():
            parameter.data *= {scale}
"""


@pytest.mark.parametrize(
    ("cell", "helper", "statement"),
    [
        ("cell.py", "knobs.py", "import knobs"),
        ("cell.py", "kit/knobs.py", "from kit import knobs"),
        ("cells/cell.py", "knobs.py", "import knobs"),
    ],
)
def test_helper_imported_by_caller_is_in_identity(monkeypatch, cell, helper, statement):
    for path, text in {cell: CELL.format(top=statement, inside="", scale="knobs.SCALE"), helper: "SCALE = 1"}.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    name = helper.removesuffix(".py").replace("/", ".")
    caller_module = importlib.import_module(name)
    try:
        first = rnnbench.run(TINY_SPEC, {"model": f"{cell}:Mine"}, out="out")
        Path(helper).write_text("SCALE = 9")
        second = rnnbench.run(TINY_SPEC, {"model": f"{cell}:Mine"}, out="out")
        assert len(list_trials("out")) == 2 and first.results[0].scores != second.results[0].scores
        assert Path("out", first.results[0].trial, helper).read_text() == "SCALE = 1"
        for outcome in (first, second):
            assert rnnbench.evaluate(Path("out", outcome.results[0].trial)).rows == outcome.rows
        assert sys.modules[name] is caller_module
    finally:
        for item in {name, name.partition(".")[0]}:
            del sys.modules[item]


def test_helper_imported_inside_function_is_in_identity():
    Path("cell.py").write_text(CELL.format(top="def later():\n    import knobs", inside="", scale=1))
    planned = []
    for text in ("SCALE = 1", "SCALE = 9"):
        Path("knobs.py").write_text(text)
        planned += plan_run(TINY_SPEC, {"model": "cell.py:Mine"}).trials
    assert planned[0].planned.trial != planned[1].planned.trial and planned[0].sources["knobs.py"] == b"SCALE = 1"


@pytest.mark.integration
def test_edited_builtin_changes_identity_of_dependent_trials_only():
    for source, target in {"rnnbench": "rnnbench", "tasks": "rnnbench/tasks"}.items():
        shutil.copytree(ROOT / source, target, ignore=shutil.ignore_patterns("__pycache__"))
    Path("mine.py").write_text("from rnnbench.models.gru import GRU\nclass Mine(GRU): pass\n")
    pairs = [("lstm", "reverse"), ("transformer", "reverse"), ("transformer", "text"), ("mine.py:Mine", "reverse")]
    specs = [{"model": model, "task": task} for model, task in pairs]
    before = [plan_run(spec, local=False).trials[0].planned.identity for spec in specs]
    for name, suffix in {
        "models/layers": "X = 1\n",
        "tasks/files": "X = 1\n",
        "models/transformer": "# note\n",
    }.items():
        path = Path(f"rnnbench/{name}.py")
        path.write_bytes((path.read_text("utf-8") + suffix).replace("\n", "\r\n").encode())
    script = f"""
from rnnbench.api.experiments import plan_run
print(*(plan_run(spec, local=False).trials[0].planned.identity for spec in {specs}), flush=True)
with open("rnnbench/models/lstm.py", "a") as file:
    file.write("X = 1")
plan_run({specs[0]}, local=False)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert [old != new for old, new in zip(before, run.stdout.split(), strict=True)] == [True, False, True, True]
    assert "lstm.py has been edited since" in run.stderr


def test_syntax_digest_ignores_comments_docstrings_and_formatting():
    def hash_source(text):
        return hash_syntax(ast.parse(text))

    source = "def f(x):\n    return g(x, 0)\n"
    assert hash_source(source) == hash_source(
        '"""About."""\ndef f(x):  # why\n    """What."""\n\n    return g(\n  x, 0,\n)\n'
    )
    assert (
        len({hash_source(source.replace("0", item)) for item in ("0", "0.0", "False", "None", "''", "-0", "[]")}) == 7
    )
