import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.plugins import registry
from scripts import docs, reproduce
from tests.helpers import ROOT, read_manual_example, read_rows, run_cli

PAGES = {page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def test_generated_files_are_current():
    for name, text in docs.generate_files().items():
        assert (docs.DOCS / name).read_text("utf-8") == text, f"docs/{name} is stale. Run: make docs"


def test_every_model_task_and_experiment_is_listed_and_documented():
    listed = run_cli("list").stdout
    for page, names in (
        ("models", registry.MODELS),
        ("tasks", registry.TASKS),
        ("results", registry.list_experiments()),
    ):
        for name in names:
            assert re.search(rf"^{name} ", listed, re.M) and re.search(rf"`{name}\b", PAGES[f"{page}.md"]), name
            assert run_cli("list", name).exit_code == 0


def test_every_command_is_documented():
    for name in re.findall(r"^  (\w+)  ", run_cli("--help").stdout.partition("Commands:")[2], re.M):
        assert f"| `{name}" in PAGES["specs.md"]


@pytest.fixture
def short_runs(monkeypatch):
    """Run commands in this process, with one seed, two updates and one plot."""
    from rnnbench.analysis import show
    from rnnbench.api import experiments

    overrides = ["train.steps=2", "train.validate.samples=2", "train.compile=false", "eval.samples=2", "seeds=1"]
    plan, execute = experiments.build_plan, experiments.execute_jobs
    monkeypatch.setattr(
        experiments,
        "build_plan",
        lambda spec, head, *rest: plan(spec, head + experiments.read_overrides(overrides), *rest),
    )
    for module in ("api.experiments", "runner.lr_search"):
        monkeypatch.setattr(f"rnnbench.{module}.execute_jobs", lambda jobs, _, *rest: execute(jobs, 0, *rest))
    monkeypatch.setattr("rnnbench.analysis.profiling.TIMING_SECONDS", 1e-9)
    pictures = show.iter_plots
    monkeypatch.setattr(show, "iter_plots", lambda *arguments: [next(pictures(*arguments))])
    monkeypatch.setattr("rnnbench.api.trained.MAX_CONFIGS", 1)


# test_tutorial.py runs the tutorial's commands. Those of trials.md need a Dask scheduler.
PAGES_WITH_COMMANDS = sorted(
    {name for name, text in PAGES.items() if re.search("^rnnbench ", text, re.M)} - {"trials.md", "tutorial.md"}
)


@pytest.mark.parametrize("page", PAGES_WITH_COMMANDS)
@pytest.mark.integration
def test_page_commands_succeed(page, short_runs, monkeypatch, request):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    if "rnnbench scorecard" in PAGES[page]:
        request.getfixturevalue("tiny_scorecard")
        if "rnnbench new my_cell.py" not in PAGES[page].partition("rnnbench scorecard")[0]:
            Path("my_cell.py").write_text(read_manual_example("min_gru.py").replace("MinGRU", "MyCell"), "utf-8")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGES[page], re.S):
        if header := re.match(r"# (\S+\.(py|yaml))\n", block):
            Path(header[1]).write_text(block, "utf-8")
        elif language == "python":
            Path("script.py").write_text(block, "utf-8")
            runpy.run_path(str(Path("script.py").resolve()), run_name="__main__")
        for line in re.findall("(?:^|&& )rnnbench ([^&\n]*)", block, re.M) if language == "sh" else []:
            words, _, file = line.partition(" > ")
            for name in set(re.findall(r"results/([\w-]+)", line)) & registry.list_experiments().keys():
                if not Path("results", name).exists():
                    rnnbench.run(name)
            result = run_cli(*shlex.split(words, comments=True))
            assert result.exit_code == 0 and (result.stdout or not file), (line, result.stderr)


def test_link_targets_exist():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


def test_latest_release_in_changelog_is_the_package_version():
    assert re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1] == rnnbench.__version__


STALE_REFERENCES = {"beam-trees", "graves", "growing-memory", "mqar", "recall-vs-state", "state-tracking"}
"""Experiments whose stored results predate a correction. They are rerun for the next release."""
STALE = pytest.mark.xfail(strict=True, raises=AssertionError, reason="the reference predates a correction")
REFERENCES = [
    pytest.param(name, marks=STALE if name in STALE_REFERENCES else ())
    for name in sorted(registry.list_experiments().keys() - reproduce.CLUSTER_ONLY)
]


@pytest.mark.parametrize("name", REFERENCES)
def test_reference_matches_the_current_spec(name, ignore_source_edits):
    directory = reproduce.REFERENCE / name
    assert {path.name for path in directory.iterdir()} == {"results.csv", "figure.png", "run.json"}
    record = json.loads((directory / "run.json").read_bytes())
    assert shlex.split(record["command"])[1:] == reproduce.make_arguments(name) and "dirty" not in record["commit"]
    plan = plan_run(name, reproduce.make_arguments(name)[2:], local=False)
    planned, stored = (
        {trial.planned.trial for trial in plan.trials},
        {row["trial"] for row in read_rows(directory / "results.csv")},
    )
    assert planned == stored | set(record["failed"]), f"Run: make reproduce ONLY={name} SAVE=1"


def test_the_references_are_small():
    assert sum(path.stat().st_size for path in reproduce.REFERENCE.rglob("*.*")) < 5e6


@pytest.mark.integration
def test_reproduce_saves_a_figure_of_the_report_and_lists_differing_rows(monkeypatch):
    monkeypatch.setattr(reproduce, "REFERENCE", Path("reference"))
    short = {"train.steps": 2, "eval.lengths": [2, 3], "eval.slots": [4, 5], "eval.samples": 4}
    rnnbench.run("copy", short, out="out")
    reproduce.save_reference("copy", Path("out"), "abc")
    assert "all 6 rows are identical" in reproduce.compare_with_reference("copy", Path("out")).title

    table, row = Path("out/results.csv"), read_rows("out/results.csv")[3]
    table.write_text(table.read_text().replace(f"{row['loss']},{row['accuracy']}", f"{row['loss']},1.5"))
    differences = reproduce.compare_with_reference("copy", Path("out"))
    assert "1 of 6 rows differ" in differences.title
    assert differences.rows == [
        [f"{row['trial']} 4", "3", f"{float(row['accuracy']):.4f}", "1.5000", differences.rows[0][4]]
    ]
