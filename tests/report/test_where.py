"""`--where`, in every command that selects trials."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.report.filtering import Condition, filter_trials, parse_conditions
from tests.helpers import TINY_SPEC, make_blocks_result, read_rows, run_cli, run_without_report


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    axes = {"model": ["lstm", "gru"], "train.lr": [0.001, 0.01]}
    run_without_report(TINY_SPEC | {"sweep": axes}, {"model.hidden": 4, "train.steps": 1}, out=directory)
    return directory


@pytest.fixture(scope="module")
def results(make_result):
    return [
        make_result({5: 1}, 0, settings={"train.lr": 0.001, "train.lengths": [4, 8], "train.clip": None}),
        make_result({5: 1}, 1, settings={"train.lengths": 4}, variant="a, b", budget=2000),
        make_blocks_result(make_result, "deltanet", {5: 1}, {"train.early_stop": False}, seed=2),
        make_blocks_result(make_result, "cell.py:MyCell", {5: 1}, {"task.path": "/data/a.txt"}, seed=3),
    ]


@pytest.mark.parametrize(
    ("where", "expected_seeds"),
    [
        ("train.lr=1e-3", [0]),
        ({"train.lr": 1e-3}, [0]),
        ("train.clip=null", [0]),
        ("train.early_stop=false", [2]),
        ("train.lengths=[4,8]", [0, 1]),
        ("train.lengths=[[4,8]]", [0]),
        ("model=lstm,deltanet", [0, 1, 2]),
        ("model=blocks", [2, 3]),
        ("model=MyCell", [3]),
        ("model.mixer=cell.py:MyCell", [3]),
        ("task.path=a.txt", [3]),
        ("model.parameters=2e3", [1]),
        ("variant='a, b'", [1]),
        (["model=blocks", "seed=[0, 3]"], [3]),
        ({"seed": range(2), "eval.samples": 8}, [0, 1]),
    ],
)
def test_conditions_select_the_expected_trials(results, where, expected_seeds):
    assert [result.seed for result in filter_trials(results, where).results] == expected_seeds


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("steps=6", "Did you mean 'train.steps'"),
        ("model=gru", "values of model are: .*lstm"),
        ("model", "KEY=VALUE"),
        ("model=[lstm", "KEY=VALUE"),
        (["model=lstm", "model=deltanet"], "KEY=A,B"),
    ],
)
def test_invalid_condition_is_rejected(results, where, expected):
    with pytest.raises(rnnbench.InputError, match=expected):
        filter_trials(results, where)


def test_unmatched_alternative_is_noted(results):
    assert "No trial has model=grru" in filter_trials(results, "model=lstm,grru").notes[1]


@given(st.lists(st.text("ab1 ,:'\"[]{}#=-.", min_size=1), min_size=1, max_size=3))
def test_formatted_condition_parses_to_itself(values):
    assert parse_conditions(str(Condition("variant", values))) == [Condition("variant", values)]


def test_compare_keeps_only_matching_trials(sweep_directory):
    arguments = ["--where", "train.lr=1e-2", "--where", "model=gru,lstm", "--out", "selected", "--format", "json"]
    rows = json.loads(run_cli("compare", sweep_directory, *arguments).stdout)
    assert sorted({row["model"] for row in rows}) == ["gru", "lstm"] and len(rows) == 4
    assert all("lr_0.01-" in row["trial"] for row in read_rows("selected/results.csv"))


def test_eval_predict_load_and_show_open_only_matching_trials(sweep_directory, monkeypatch):
    where = ["--where", "model=gru", "--where", "train.lr=0.01"]
    (trial,) = sweep_directory.glob("gru-*lr_0.01-*")
    run_cli("eval", sweep_directory, *where, "--lengths", 3, "--out", "tested")
    assert [row["trial"] for row in read_rows("tested/results.csv")] == [trial.name]
    assert "--where" in run_cli("predict", sweep_directory, "01").stderr
    assert run_cli("predict", sweep_directory, "01", *where).stdout == run_cli("predict", trial, "01").stdout != ""
    assert rnnbench.load(sweep_directory, where={"model": "gru", "train.lr": 0.01}).part.name == "gru"

    def reject_trial(job, *_):
        raise rnnbench.InputError(f"opened {Path(job.directory).name}")

    monkeypatch.setattr("rnnbench.analysis.show.show_trial", reject_trial)
    assert f"opened {trial.name}" in run_cli("show", sweep_directory, *where).stderr
