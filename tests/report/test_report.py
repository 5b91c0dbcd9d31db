"""The HTML report and the `compare` command, on trained trials."""

import base64
import csv
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import pytest

import rnnbench
from rnnbench.formatting import format_score
from tests.helpers import TINY_SPEC, list_trials, read_rows, run_cli, run_command, skip_reports

UNSAFE_NAME = "=1+[bold]$\\frac$<script>x</script>|\x1b[2J"
SPEC = TINY_SPEC | {
    "seeds": 2,
    "eval": TINY_SPEC["eval"] | {"slots": [2, 8], "solved": 0.3},
    "variants": {UNSAFE_NAME: {"model": "gru"}, "ntm": {"model": "ntm"}},
}


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("experiment")
    rnnbench.run(SPEC, out=directory)
    return directory


@pytest.mark.integration
def test_run_writes_a_self_contained_page_and_compare_adds_figures_for_a_paper(experiment):
    page = (experiment / "report.html").read_text()
    names = ["score", "solved", "learning", "state", "capacity", "slots", "cost"]
    assert re.findall(r'<figure id="(\w+)"', page) == names
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert {path.suffix for path in (experiment / "figures").iterdir()} == {".svg", ".png"}
    rnnbench.compare(experiment)
    assert all((experiment / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in names)


@pytest.mark.integration
def test_browser_renders_every_figure_and_executes_no_injected_script(experiment):
    if not (browser := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("no Chromium on the PATH")
    probe = "[document.scripts.length, ...[...document.images].map(image => image.naturalWidth)]"
    script = f"<script>onload = () => document.title = JSON.stringify({probe})</script>"
    Path("page.html").write_text((experiment / "report.html").read_text() + script)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    arguments = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={Path.cwd() / 'profile'}"]
    process = subprocess.run(
        [*arguments, Path("page.html").resolve().as_uri()], capture_output=True, text=True, timeout=120
    )
    scripts, *widths = json.loads(re.search("<title>(.*?)</title>", process.stdout)[1])
    assert scripts == 1 and len(widths) == 7 and min(widths) > 400


def test_names_are_escaped_in_every_format(experiment):
    visible = UNSAFE_NAME.replace("\x1b", "\\x1b")
    assert visible in run_cli("compare", experiment).stdout
    assert "\\[bold\\]\\$" in run_cli("compare", experiment, "--format", "markdown").stdout
    assert f"'{UNSAFE_NAME}" in {row["variant"] for row in read_rows(experiment / "results.csv")}
    page = (experiment / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    svg = base64.b64decode(re.search('base64,([^"]*)', page)[1]).decode()
    assert "=1+[bold]$\\frac$&lt;script&gt;" in svg
    assert all(re.fullmatch(r"[\w.-]+", trial.name) for trial in list_trials(experiment))


def test_summary_formats_match_results_csv(experiment):
    summary = json.loads(run_cli("compare", experiment, "--format", "json").stdout)
    as_csv = list(csv.DictReader(io.StringIO(run_cli("compare", experiment, "--format", "csv").stdout)))
    assert [float(row["mean"]) for row in as_csv] == [row["mean"] for row in summary]
    assert "train.lr" in summary[0] and "train.batch" not in summary[0]
    accuracies = [
        float(row["accuracy"])
        for row in read_rows(experiment / "results.csv")
        if (row["model"], row["length"]) == ("gru", "5")
    ]
    (row,) = [row for row in summary if (row["model"], row["length"]) == ("gru", 5)]
    assert (row["mean"], row["min"], row["max"], row["seeds"]) == (
        fmean(accuracies),
        min(accuracies),
        max(accuracies),
        2,
    )
    solved = sum(row["solved"] == "True" for row in read_rows(experiment / "results.csv"))
    assert sum(row["solved"] for row in summary) == solved > 0


def lower_baselines(directory):
    """Rewrite the results in `directory` with baselines of -1, so that every score counts as solved."""
    for path in Path(directory).glob("*/result.json"):
        stored = json.loads(path.read_text())
        stored["scores"] = [score | {"baseline": -1, "solved": True} for score in stored["scores"]]
        path.write_text(json.dumps(stored))


@pytest.fixture
def without_report(monkeypatch):
    skip_reports(monkeypatch)


def test_different_specs_are_not_pooled_and_failed_seeds_are_counted(without_report):
    rnnbench.run(TINY_SPEC, {"seeds": 3, "eval.solved": 0}, out="out")
    rnnbench.run(TINY_SPEC, {"seeds": [7], "train.clip": 2, "eval.solved": 0}, out="out")
    lower_baselines("out")
    path = list_trials("out")[0] / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "failed", "scores": []}))
    summary = rnnbench.compare("out", "out", list_trials("out")[1], out="both").summary
    assert {(row["train.clip"], row["solved"], row["seeds"]) for row in summary} == {(1, 2, 3), (2, 1, 1)}


def test_best_over_selects_on_validation_only(without_report):
    rnnbench.sweep(TINY_SPEC, {"model": ["gru", "rnn"], "train.lr": [0.1, 0.2]}, out="out")
    for trial in list_trials("out"):
        stored = json.loads((trial / "result.json").read_text())
        is_best = (stored["settings"]["model"], stored["settings"]["train.lr"]) in {("gru", 0.1), ("rnn", 0.2)}
        stored["validation"] = 0.9 if is_best else 0.6
        for score in stored["scores"]:
            score["values"]["accuracy"] = 0.5 if is_best else 1.0
        (trial / "result.json").write_text(json.dumps(stored))
    selected = json.loads(run_cli("compare", "out", "--best-over", "train.lr", "--format", "json").stdout)
    assert {(row["model"], row["train.lr"]) for row in selected} == {("gru", 0.1), ("rnn", 0.2)}
    assert len(read_rows("out/results.csv")) == 8
    assert "'train.lr'" in run_cli("compare", "out", "--best-over", "lr").stderr


@pytest.mark.integration
def test_compare_needs_no_checkpoint_and_imports_no_torch(experiment):
    for trial in list_trials(experiment)[:2]:
        shutil.copytree(trial, Path("copy", trial.name), ignore=shutil.ignore_patterns("*.pt"))
    result = run_command("compare", "copy", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0 and Path("copy/report.html").exists()
    assert not re.search(r"\|\s+torch\b", result.stderr)


def test_compare_rejects_a_missing_or_empty_directory(experiment):
    assert "no such directory" in run_cli("compare", "nowhere").stderr
    assert "Did you mean" in run_cli("compare", experiment.parent).stderr


def test_score_is_never_rounded_up_to_perfect():
    texts = [format_score(value) for value in (0.99999, 1, 0, 1e-7, 7.021)]
    assert texts == ["0.9999", "1.0000", "0.0000", "1.0e-07", "7.02"]


def test_task_matrix_includes_published_scores(without_report):
    spec = TINY_SPEC | {"seeds": 2, "published": {"parity": {"gru": 0.97}}}
    spec["eval"] = {"lengths": [2, 5, 6], "solved": 0.1, "samples": 8}
    outcome = rnnbench.sweep(spec, {"task": ["parity", "reverse"], "model": ["gru", "rnn"]}, out="out")
    table = rnnbench.compare("out").tables()[-2]
    assert table == outcome.tables()[-2] and table.header == ["task", "gru", "rnn"]
    lower_baselines("out")
    table = rnnbench.compare("out").tables()[-2]
    unseen = [row for row in outcome.rows if (row["task"], row["model"]) == ("parity", "gru") and row["length"] > 3]
    seeds = [fmean(row["accuracy"] for row in unseen if row["seed"] == seed) for seed in (0, 1)]
    assert table.rows[0][1] == f"mean {fmean(seeds):.4f}\nbest {max(seeds):.4f}\n2 of 2\npaper 0.970"
