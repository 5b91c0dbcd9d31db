import inspect
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rnnbench.tasks.reverse import Reverse
from torch import nn

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.models.blocks import Blocks
from rnnbench.models.gru import GRU
from rnnbench.models.lstm import LSTM
from rnnbench.models.ntm import NTM
from rnnbench.plugins import registry
from rnnbench.scorecards.entries import Entry, SeedResult, read_shipped_results
from rnnbench.scorecards.mixers import list_mixers
from rnnbench.scorecards.spec import compute_fingerprint
from scripts import scorecard as script
from tests.helpers import patch_scorecard_spec, read_rows, run_cli


def make_entry(lengths, model="mixer", task="recall", rising_count=0):
    fields = {"model": model, "task": task, "budget": 1, "admitted": 1, "failed": False, "hidden": 8, "parameters": 9}
    return Entry(
        [
            SeedResult(seed=seed, longest_solved=length, still_improving=seed < rising_count, **fields)
            for seed, length in enumerate(lengths)
        ]
    )


def test_new_registry_entry_is_listed(monkeypatch):
    monkeypatch.setitem(registry.MODELS, "new_mixer", registry.MODELS["gru"])
    assert list_mixers()[-1] == "new_mixer" and "blocks" not in list_mixers()


@pytest.mark.parametrize("cls", [NTM, LSTM, Blocks, Reverse])
def test_revision_bump_changes_the_fingerprint(cls, monkeypatch):
    mixer = "ntm controller=lstm"
    before = compute_fingerprint(mixer)
    monkeypatch.setattr(GRU, "revision", 99)
    monkeypatch.setattr("rnnbench.spec.manifest.find_edits", lambda _: {"rnnbench.cell": "tidied"})
    assert compute_fingerprint(mixer) == before
    monkeypatch.setattr(cls, "revision", 99)
    assert compute_fingerprint(mixer) != before


def test_suite_edit_changes_the_fingerprint(monkeypatch):
    before = compute_fingerprint("gru")
    patch_scorecard_spec(monkeypatch, lambda suite: suite.update(description="Reworded."))
    assert compute_fingerprint("gru") == before
    patch_scorecard_spec(monkeypatch, lambda suite: suite["variants"]["copy"]["task"].update(vocab=5))
    assert compute_fingerprint("gru") != before


@given(st.lists(st.integers(0, 64), min_size=1, max_size=6))
def test_entry_is_the_longest_length_of_a_majority(lengths):
    expected = max(length for length in lengths if 2 * sum(other >= length for other in lengths) > len(lengths))
    assert make_entry(lengths).longest_solved == expected


@pytest.mark.parametrize(
    ("lengths", "rising_count", "expected"),
    [([64, 3, 64], 3, "≥64"), ([64, 3, 5], 2, "5+"), ([64, 3, 5], 1, "5")],
)
def test_entry_is_marked_at_the_cap_or_while_rising(lengths, rising_count, expected):
    assert str(make_entry(lengths, rising_count=rising_count)) == expected


def test_rank_correlation_leaves_out_ties_at_the_cap():
    first, second = (
        [make_entry([length], model) for model, length in zip("abcde", lengths, strict=True)]
        for lengths in ([64, 64, 1, 2, 3], [64, 9, 1, 3, 2])
    )
    assert script.compute_rank_correlation(first, second, "recall") == (pytest.approx(1 - 6 * 2 / (4 * 15)), 4)


@pytest.mark.integration
def test_copied_cell_gets_the_built_in_results(tiny_scorecard):
    Path("copied.py").write_text(Path(inspect.getfile(GRU)).read_text())
    built_in, copied = rnnbench.scorecard("gru", quick=True), rnnbench.scorecard("copied.py:GRU", quick=True)
    assert [[score.values for score in result.scores] for result in copied.results] == [
        [score.values for score in result.scores] for result in built_in.results
    ]
    assert [row["source"] for row in built_in.rows if row["model"] == "gru"] == ["this run"] * 2


class Scaled(nn.Module):
    def __init__(self, width, twice=False):
        super().__init__()
        self.linear, self.factor = nn.Linear(width, width), 2 if twice else 1

    def forward(self, x):
        return self.factor * self.linear(x.cumsum(1))


class SixHeads(nn.MultiheadAttention):
    def __init__(self, width):
        super().__init__(width, 6, batch_first=True)


class Unchecked(nn.Linear):
    def __init__(self, width, num_heads=7):
        super().__init__(width, width)


@pytest.mark.parametrize(("layer", "heads"), [(SixHeads, 6), (Unchecked, 7)])
def test_budgeted_width_is_divisible_by_the_head_count(layer, heads):
    (trial,) = plan_run({"model": {"name": "blocks", "mixer": layer, "parameters": 16000}, "task": "copy"}).trials
    assert trial.planned.spec["model"]["hidden"] % heads == 0
    assert trial.planned.parameters == pytest.approx(16000, rel=0.25)


def test_layer_runs_at_the_nearest_widths_that_it_accepts(tiny_scorecard):
    (row, _) = rnnbench.scorecard(Unchecked, quick=True).rows[:2]
    assert (row["task"], row["hidden"], row["hidden_by_size"]) == ("recall", 35, [7, 14, 35])


def test_budget_multiplies_the_limits_and_is_disclosed(tiny_scorecard):
    card = rnnbench.scorecard({"name": Scaled, "twice": True}, quick=True, budget=2)
    assert card.model.endswith(":Scaled twice=true") and {result.steps for result in card.results} == {8}
    assert {result.train.tokens for result in card.results} == {20_000}
    assert "Only the first row had 2 times" in card.markdown()
    assert {(row["source"], row["budget"]) for row in card.rows} == {("this run", 2), ("shipped", 1)}


@pytest.mark.integration
def test_command_writes_a_report_and_resumes(tiny_scorecard):
    command = ["scorecard", "stack", "width=4", "train.threads=1", "--out", "card", "--jobs", "1"]
    first = run_cli(*command)
    assert first.exit_code == 0, first.output
    own_rows = [row for row in read_rows("card/scorecard.csv") if row["source"] == "this run"]
    assert [(row["model"], row["task"]) for row in own_rows] == [("stack width=4", t) for t in ("recall", "parity")]
    assert run_cli("compare", "card/trials").exit_code == 0
    summary = read_rows("card/trials/summary.csv")
    for row in own_rows:
        expected = {other["longest_solved"] for other in summary if other["label"] == row["task"]}
        assert expected == {row["longest_solved"]}
    assert "Scorecard of stack width=4" in Path("card/report.html").read_text()
    assert all(Path(f"card/figures/{name}-column.pdf").stat().st_size for name in ("scorecard", "capacity"))
    second = run_cli(*command)
    assert "Already done: 12 of 12" in second.stderr and second.stdout == first.stdout


def test_command_without_a_model_prints_the_shipped_table():
    stdout = run_cli("scorecard").stdout
    assert all(name in stdout for name in ["mamba2", "deltaproduct", "recall", "selection", "≥512"])
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gru", "train.steps=9999"], "the task suite is fixed"),
        (["gru", "seeds=1"], "the task suite is fixed"),
        (["gru", "model.layers=4"], "the task suite is fixed"),
        (["gru", "haeds=2"], "haeds"),
        (["heads=2"], "name the mixer first"),
        (["gur"], "gru"),
        (["missing.py:Cell"], "missing.py"),
        (["gru", "--budget", "0"], "above 0"),
        (["gru", "--budget", "nan"], "above 0"),
        (["--budget", "3"], "no results are shipped"),
        (["gru", "--out", "."], "scorecard.csv was not written by rnnbench"),
    ],
)
def test_invalid_arguments_exit_before_training(arguments, message):
    Path("scorecard.csv").write_text("user data")
    result = run_cli("scorecard", *arguments)
    assert result.exit_code == 2 and message in result.output
    assert [path.read_text() for path in Path().iterdir()] == ["user data"]


def test_mixer_whose_trials_all_fail_has_no_row(tiny_scorecard):
    source = inspect.getsource(Scaled).replace("self.factor * ", "float('nan') * ")
    Path("broken.py").write_text(f"from torch import nn\n{source}")
    card = rnnbench.scorecard("broken.py:Scaled", quick=True)
    assert len(card.failed) == 4 and not card.user_entries and card.report is None


@pytest.mark.integration
def test_script_trains_only_missing_mixers(tiny_scorecard, monkeypatch, capsys):
    Path("shipped.csv").touch()
    monkeypatch.setattr(script, "SHIPPED", Path("shipped.csv"))
    monkeypatch.setattr(script, "FIGURE_DIRECTORY", Path("figures"))
    script.main(["gru", "--jobs", "0"])
    script.main(["gru", "rnn", "--jobs", "0"])
    assert [line.split(";")[0] for line in capsys.readouterr().out.splitlines() if ";" in line] == ["gru", "rnn"]
    assert Path("figures/scorecard.png").stat().st_size
    stored = [row for row in read_shipped_results(Path("shipped.csv")) if (row.model, row.seed) == ("gru", 0)]
    entries = {entry.task: entry for entry in rnnbench.scorecard("gru", quick=True).user_entries}
    assert [row.model_copy(update={"fingerprint": ""}) for row in stored] == [entries[r.task].median for r in stored]
