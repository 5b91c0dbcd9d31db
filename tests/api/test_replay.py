"""A results directory records its commands, and `run DIR` repeats them."""

import html
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.origins import Origin
from rnnbench.report import drawing, figures
from rnnbench.report.style import LineStyles
from rnnbench.scalars import infer_scalar
from rnnbench.spec.text import build_tree, dump_spec, dump_values, parse_yaml
from rnnbench.store.commands import read_commands
from tests.helpers import TINY_SPEC, TREE_FILE, list_trials, read_rows, read_scores, run_cli, write_spec

SPEC = TINY_SPEC | {"train": TINY_SPEC["train"] | {"steps": 1}}
PLUGIN = """
import torch
from sizes import WIDTH

import rnnbench


class Linear(rnnbench.Model):
    def __init__(self, inputs, options):
        super().__init__(WIDTH)
        self.linear = torch.nn.Linear(inputs, WIDTH)

    def forward(self, steps):
        return rnnbench.Output(self.linear(steps.x))
"""


def run_successfully(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result


def delete_trials(directory):
    for trial in list_trials(directory):
        shutil.rmtree(trial)


@given(st.text("a1e.-:,' #[~", max_size=5) | st.sampled_from(["null", "true", "1e-3", "010", "1:20", ".inf"]))
def test_recorded_value_keeps_its_type(text):
    origin = Origin("test")
    (value,) = parse_yaml(dump_values([tree := build_tree(text, origin)]), origin)
    assert (value, infer_scalar(value)) == (text, infer_scalar(tree))


def test_recorded_spec_keeps_unquoted_scalars():
    text = "a: 1e-3\nb: '1e-3'\nc: 010\nd: true\ne: null\nf: 1..8\n"
    assert dump_spec(parse_yaml(text, Origin("test"))) == text


def test_moved_directory_repeats_its_commands_without_the_spec():
    write_spec(SPEC, variants={"small": {"model.hidden": 2}, "budget": {"model": {"name": "gru", "parameters": 200}}})
    rnnbench.sweep("exp.yaml", lengths=[2], out="out")
    rnnbench.run("exp.yaml", ["model=rnn", "train.lr=1e-2"], out="out")
    rnnbench.evaluate("out", lengths=[7], where={"model": "rnn"}, out="out")
    rnnbench.run("exp.yaml", ["model=rnn", "train.lr=1e-2"], out="out")
    expected_lines = [
        "rnnbench sweep exp.yaml train.lengths=1..2 --out out",
        "rnnbench run exp.yaml model=rnn train.lr=1e-2 --out out",
        "rnnbench eval out 'eval.lengths=[7]' --where model=rnn --out out",
    ]
    expected_scores = read_scores("out")
    Path("exp.yaml").unlink()
    shutil.move("out", "moved")
    assert expected_lines[1] in run_successfully("run", "moved", "--dry-run").stdout
    rnnbench.run("moved", out="again")
    delete_trials("moved")
    rnnbench.run("moved")
    for directory in ("again", "moved"):
        assert read_scores(directory) == expected_scores
        assert [command.line for command in read_commands(Path(directory))][:2] == expected_lines[:2]
    assert [command.line for command in read_commands(Path("moved"))] == expected_lines


def test_plugin_runs_from_its_copy_and_only_if_trusted(monkeypatch):
    Path("project").mkdir()
    Path("project/linear.py").write_text(PLUGIN)
    Path("project/sizes.py").write_text("WIDTH = 3\n")
    run_successfully("run", write_spec(SPEC), "model=project/linear.py:Linear", "--out", "out")
    assert "model=project/linear.py:Linear --out" in read_commands(Path("out"))[0].line
    expected = read_scores("out")
    shutil.rmtree("project")
    shutil.move("out", "moved")
    delete_trials("moved")
    run_successfully("run", "moved", "--dry-run")
    monkeypatch.setenv("RNNBENCH_TRUST_DIRECTORY", str(Path("other-user").resolve()))
    assert "--trust-code" in run_cli("run", "moved").stderr and not list_trials("moved")
    run_successfully("run", "moved", "--trust-code")
    assert read_scores("moved") == expected and len(read_commands(Path("moved"))) == 1


@pytest.mark.parametrize("key", ["model", "train.optimizer"])
def test_code_that_an_edited_record_names_is_not_run(key):
    rnnbench.run(SPEC, out="out")
    (code := Path("other.py").resolve()).write_text("open('ran', 'w')")
    log = json.loads(Path("out/commands.json").read_text())
    log["rnnbench_commands"][0]["overrides"] = {key: f"[{code}:Name]"}
    Path("out/commands.json").write_text(json.dumps(log))
    assert "--trust-code" in run_cli("run", "out").stderr and not Path("ran").exists()


def test_data_file_is_found_beside_the_moved_directory_and_verified():
    Path("project").mkdir()
    shutil.copy(TREE_FILE, "project/trees.txt")
    spec = write_spec(SPEC, "project/exp.yaml", task={"name": "trees", "path": "trees.txt"}, eval={"samples": 8})
    run_successfully("run", spec, "--out", "project/out")
    expected = read_scores("project/out")
    shutil.move("project", "moved")
    delete_trials("moved/out")
    run_successfully("run", "moved/out")
    assert read_scores("moved/out") == expected

    Path("moved/trees.txt").write_text("(0 a)\n")
    assert "Skipped" in run_successfully("run", "moved/out").stderr
    delete_trials("moved/out")
    assert "task.path=trees.txt has changed" in run_cli("run", "moved/out").stderr
    run_successfully("run", "moved/out", f"task.path={TREE_FILE}")
    assert read_scores("moved/out") == expected


def test_initial_weights_come_from_the_repeated_parent():
    parent = rnnbench.run(SPEC, out="out").results[0].trial
    rnnbench.run(SPEC, {"train.init_from": f"out/{parent}"}, out="out")
    child = next(r for r in rnnbench.run("out", out="again").results if r.parent)
    assert Path(child.spec["train"]["init_from"]) == Path("again", parent).resolve()
    assert read_scores("again") == read_scores("out")


def test_repeated_eval_skips_the_trials_of_later_commands():
    rnnbench.run(SPEC, out="out")
    rnnbench.evaluate("out", lengths=[7], out="out")
    rnnbench.run(SPEC, {"seeds": [1]}, out="out")
    expected = read_scores("out"), read_commands(Path("out"))
    rnnbench.run("out")
    assert read_scores("out") == expected[0]
    assert [command.line for command in read_commands(Path("out"))] == [command.line for command in expected[1]]


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject the name")
def test_path_that_is_not_utf8_is_recorded():
    rnnbench.run(SPEC, out=(directory := "caf\udce9/out"))
    rnnbench.compare(directory, out="paper")
    assert len(rnnbench.run("paper").results) == 1


def test_directory_without_a_record_and_a_users_file_are_rejected():
    Path("out").mkdir()
    assert "without recorded commands" in run_cli("run", "out").stderr
    Path("out/commands.json").write_text('{"commands": []}')
    assert "not written by rnnbench" in run_cli("run", write_spec(SPEC), "--out", "out").stderr


@pytest.mark.integration
def test_copy_redraws_the_same_figure_from_the_command_in_its_report(monkeypatch):
    monkeypatch.setattr(
        drawing, "create_plots", lambda groups, *_: {"score": figures.plot_scores(groups, LineStyles(groups))}
    )
    rnnbench.sweep(SPEC, {"model": ["lstm", "gru"]}, out="out")
    rnnbench.run(SPEC, {"model": "lstm", "train.steps": 2}, out="out")
    run_successfully("compare", "out", "--where", "train.steps=2", "--label", "lstm=Our model's")
    expected = {path.name: path.read_bytes() for path in Path("out/figures").iterdir()}
    line = html.unescape(re.search('id="redraw">(.*?)<', Path("out/report.html").read_text())[1])
    shutil.copytree("out", "copy")
    monkeypatch.chdir("copy")
    for arguments in (shlex.split(line)[1:], ["run", "."]):
        shutil.rmtree("figures")
        run_successfully(*arguments)
        assert {path.name: path.read_bytes() for path in Path("figures").iterdir()} == expected
        assert {row["label"] for row in read_rows("summary.csv")} == {"Our model's steps=2"}


@pytest.mark.integration
def test_profile_and_comparison_in_another_directory_are_repeated(monkeypatch):
    monkeypatch.setattr("rnnbench.analysis.profiling.TIMING_SECONDS", 1e-9)
    rnnbench.sweep(SPEC, {"model": ["lstm", "gru"], "train.compile": False}, out="project/out")
    rnnbench.profile(SPEC, {"model": "gru", "train.compile": False}, lengths=[2, 3], out="project/out")
    rnnbench.compare("project/out", where={"model": "gru"}, out="project/paper")
    shutil.move("project", "moved")
    for name in ("out/profile.csv", "paper/results.csv"):
        Path("moved", name).unlink()
        rnnbench.run(Path("moved", name).parent)
        assert {row["model"] for row in read_rows(Path("moved", name))} == {"gru"}
    assert [row["length"] for row in read_rows("moved/out/profile.csv")] == ["2", "3"]
    assert [command.name for command in read_commands(Path("moved/out"))] == ["run", "profile"]
