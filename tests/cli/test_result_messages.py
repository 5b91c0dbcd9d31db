"""Notes and labels that distinguish one result from another."""

import re
from pathlib import Path

import pytest

import rnnbench
from rnnbench.report import figures, html_page, memory_figures
from rnnbench.report.costs import build_cost_table, collect_test_costs
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.style import LineStyles
from tests.helpers import TINY_SPEC, list_trials, read_rows, run_cli, update_stored_result, write_spec


def edit_cell(old, new):
    Path("cell.py").write_text(Path("cell.py").read_text().replace(old, new))


@pytest.fixture
def cell_spec():
    assert "rnnbench check cell.py:MyCell" in run_cli("new", "cell.py").stderr
    return write_spec(model={"name": "cell.py:MyCell", "hidden": 4})


def test_cell_template_passes_check(cell_spec):
    assert run_cli("check", "cell.py:MyCell").exit_code == 0
    assert "rnnbench new memory-scaling" in run_cli("new", "memory-scalin").stderr


def test_plugin_versions_are_numbered_in_run_order_and_traceback_names_user_file(cell_spec):
    run_order = []
    for old, new in [("", ""), ("tanh()", "sin()"), ("sin()", "sine()"), ("sine()", "cos()")]:
        edit_cell(old, new)
        result = run_cli("run", cell_spec, "--out", "out")
        run_order += set(list_trials("out")) - set(run_order)
        if new == "sine()":
            assert 'File "cell.py"' in result.stderr
    assert "also holds 3 other trials, with another code" in result.stderr
    outcome = rnnbench.compare("out")
    assert [(g.label, g.first.trial) for g in pool_seeds(outcome.results)] == [
        (f"cell.py:MyCell code=v{number}", trial.name) for number, trial in enumerate(run_order, 1)
    ]
    settings_table, scores, *_ = outcome.tables()
    assert settings_table.rows[-1] == ["seeds", "1 done", "1 done", "1 failed", "1 done"]
    assert scores.rows[0][scores.header.index("cell.py:MyCell code=v3")] == "failed"
    assert f"{run_order[3].name}  (cell.py:MyCell code=v4)" in run_cli("predict", "out", "01").stderr


def test_profile_notes_execution_method_and_is_outdated_by_code_edit(cell_spec):
    costs = rnnbench.profile(
        cell_spec, {"model": ["lstm", "cell.py:MyCell"], "train.compile": False}, lengths=2, out="out"
    )
    assert "Trained in a fused kernel, which is faster than the eager loop: lstm." in build_cost_table(costs).notes
    assert not html_page.list_stale_profiles(costs, rnnbench.run(cell_spec).results)
    edit_cell("tanh()", "sin()")
    rnnbench.run(cell_spec)
    assert html_page.list_stale_profiles(costs, rnnbench.compare("results/exp").results) == ["cell.py:MyCell"]


def test_override_that_drops_an_option_prints_a_note():
    spec = write_spec()
    assert "add model.hidden=8" in run_cli("sweep", spec, "model=gru,rnn", "--dry-run").stdout
    for overrides in (["model=gru", "model.hidden=4"], ["model={name: gru, hidden: 4}"], ["model.hidden=4"]):
        assert "not used" not in run_cli("run", spec, *overrides, "--dry-run").stdout


def test_rerun_with_more_steps_suggests_init_from():
    assert "also holds" not in run_cli("run", write_spec()).stderr
    assert "train.init_from" in run_cli("run", "exp.yaml", "train.steps=7", "train.compile=false").stderr


def test_exposure_distinguishes_shorter_from_trained_lengths():
    lengths = {"train.lengths": "4..5", "train.validate.lengths": [3, 6], "eval.lengths": "2..7"}
    exposures = [row["exposure"] for row in rnnbench.run(TINY_SPEC, lengths).rows]
    assert exposures == ["shorter", "validated", "trained", "trained", "validated", "unseen"]


def test_panels_are_sorted_by_length_with_consistent_labels():
    rnnbench.sweep(TINY_SPEC, lengths=[2, 10], out="out")
    rnnbench.sweep(TINY_SPEC, {"model.hidden": 4}, lengths=[3], out="out")
    panels = figures.build_panels(pool_seeds(rnnbench.compare("out").results))
    assert [(panel.title.rpartition(" ")[2], panel.lines[0][0]) for panel in panels] == [
        ("1..2", "lstm hidden=8"),
        ("1..3", "lstm hidden=4"),
        ("1..10", "lstm hidden=8"),
    ]
    costs = collect_test_costs([line for panel in panels for line in panel.lines])
    assert [cost.label for cost in costs] == ["lstm hidden=8"] * 2 + ["lstm hidden=4"] * 2


def test_no_empty_figure_is_drawn_when_nothing_is_solved():
    outcome = rnnbench.sweep(TINY_SPEC, {"model": ["gru", "rnn"], "eval.lengths": [20]})
    groups = pool_seeds(outcome.results)
    assert figures.plot_success_rate(groups, LineStyles()) is None
    assert memory_figures.plot_capacity(groups, LineStyles()) is None
    assert "model.activation (rnn)" in html_page.find_shared_settings(groups)


def test_report_marks_unfinished_trial_and_omits_stale_plots(monkeypatch):
    monkeypatch.setattr("rnnbench.report.figures.build_panels", lambda groups: [])
    rnnbench.run(TINY_SPEC, out="out")
    (trial,) = list_trials("out")
    update_stored_result(trial, status="interrupted", scores=[])
    assert "1 unfinished" in run_cli("compare", "out").stdout
    assert "did not finish" in run_cli("predict", "out", "01").stderr
    assert "did not finish" in run_cli("show", "out", "--length", 2).stderr
    assert "seed 0, which did not finish" in Path("out/report.html").read_text()
    update_stored_result(trial, best_step=7)
    run_cli("compare", "out")
    assert "image/png" not in Path("out/report.html").read_text() and not read_rows("out/results.csv")


def test_unknown_keys_are_listed_in_file_order():
    Path("exp.yaml").write_text("train: {learning_rate: 1}\nmodel: {name: lstm, units: 3}\ntask: copy\nepochs: 3\n")
    message = run_cli("run", "exp.yaml").stderr
    assert re.findall(r"exp.yaml:(\d): (\S+):", message) == [
        ("1", "train.learning_rate"),
        ("2", "model.units"),
        ("4", "epochs"),
    ]


def test_misplaced_name_or_option_gets_a_hint():
    assert "my_file.py:Name" in run_cli("run", write_spec(model="MGU")).stderr
    assert "option of: sweep, eval, profile" in run_cli("run", "copy", "--lengths", 3).stderr
