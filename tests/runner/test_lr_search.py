"""The learning-rate search (`train.lr: tune`) and state-size budgets (`model.state_bytes`)."""

import math
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.api.experiments import plan_run, run_plan
from rnnbench.data.metrics import ACCURACY, MAE
from rnnbench.errors import Interrupted
from rnnbench.runner.lr_selection import RATES, choose_next_rates
from rnnbench.runner.watch import Watcher
from rnnbench.store.tuning import Candidate, Tuning
from tests.helpers import TINY_SPEC, list_trials, read_rows, read_scores, run_cli, write_spec

TUNED = TINY_SPEC | {"train": TINY_SPEC["train"] | {"lr": "tune"}, "seeds": 2}


def simulate_search(get_scores, metric=ACCURACY, baseline=0.5):
    """Return (rate, stop reason, candidate count). `get_scores` maps a rate to (score, loss), or None if diverged."""
    finished = {}
    while (state := choose_next_rates(finished, metric, seed=0)) and not isinstance(state, Tuning):
        for lr in state:
            score, loss = get_scores(lr) or (None, None)
            finished[lr] = Candidate(lr=lr, score=score, loss=loss, baseline=baseline)
    return (state.lr, state.ending, len(state.rungs)) if state else None


@pytest.mark.parametrize("optimum", RATES)
def test_search_finds_the_optimum_of_a_unimodal_score(optimum):
    ending = "limit" if optimum in (RATES[0], RATES[-1]) else "inside"
    assert simulate_search(lambda lr: (0.99 - 0.02 * abs(math.log(lr / optimum)), lr))[:2] == (optimum, ending)
    assert simulate_search(lambda lr: (0.01 + 0.02 * abs(math.log(lr / optimum)), lr), MAE)[:2] == (optimum, ending)


@pytest.mark.parametrize(
    ("get_scores", "expected"),
    [
        (lambda lr: (1.0, 0.001 / lr), (0.03, "solved", 3)),
        (lambda lr: (1.0 if lr > 5e-3 else 0.9, 0.001 / lr), (0.03, "solved", 3)),
        (lambda lr: (1.0 if lr > 2e-2 else 0.9, 0.001 / lr), (0.1, "solved", 4)),
        (lambda lr: (1.0, 0.0), (0.01, "inside", 3)),
        (lambda lr: (0.9, abs(lr - 0.1)), (0.1, "inside", 5)),
        (lambda lr: (0.5 + lr / 2, 0.693 + lr / 100), (0.01, "chance", 5)),  # noise favours the highest rate
        (lambda lr: (0.5, 0.7 - lr) if lr < 0.2 else (0.9, lr), (0.3, "inside", 7)),
        (lambda lr: (0.6 + 100 * lr, 0.1) if lr < 2e-3 else None, (1e-3, "inside", 5)),
        (lambda lr: None, None),
    ],
)
def test_search_handles_ties_chance_level_and_divergence(get_scores, expected):
    assert simulate_search(get_scores) == expected


@given(st.lists(st.none() | st.tuples(st.sampled_from([0.5, 0.8, 1.0]), st.floats(0, 2)), min_size=11, max_size=11))
def test_search_terminates_and_ignores_unrequested_candidates(outcomes):
    measured = dict(zip(RATES, outcomes, strict=True))
    all_candidates = {
        lr: Candidate(lr=lr, score=x and x[0], loss=x and x[1], baseline=0.5) for lr, x in measured.items()
    }
    if not (tuning := choose_next_rates(all_candidates, ACCURACY, seed=0)):
        assert simulate_search(measured.get) is None and not any(outcomes[:8])
        return
    assert simulate_search(measured.get) == (tuning.lr, tuning.ending, len(tuning.rungs))
    assert measured[tuning.lr][0] == max(candidate.score or 0 for candidate in tuning.rungs)
    assert tuning.rungs[0].lr < tuning.lr < tuning.rungs[-1].lr or tuning.ending in ("solved", "limit")


def test_a_tuned_run_equals_a_run_at_the_chosen_rate_and_its_report_shows_the_search():
    write_spec(TUNED)
    assert "3 candidates or more" in " ".join(run_cli("run", "exp.yaml", "--dry-run").output.split())
    assert not Path("results").exists()
    output = run_cli("run", "exp.yaml", "--jobs", 2, "--out", "tuned")
    assert output.exit_code == 0 and "Tuned learning rates" in output.stdout
    score_rows = read_scores("tuned")
    (rate,) = {row.pop("train.lr") for row in score_rows}
    assert {row["seed"] for row in score_rows} == {"0", "1"} and len(list(Path("tuned").rglob("result.json"))) == 2
    assert {(row["label"], row["train.lr"]) for row in read_rows("tuned/summary.csv")} == {("lstm", rate)}
    page = Path("tuned/report.html").read_text()
    assert 'id="tuning"' in page and "at each learning rate" in page

    fixed = run_plan(plan_run("exp.yaml", {"train.lr": rate}, out="tuned"), report=False).rows
    assert [row["loss"] for row in fixed] == [float(row["loss"]) for row in score_rows]
    assert {row["train.lr"] for row in rnnbench.evaluate("tuned", lengths=[3]).rows} == {float(rate)}


def test_a_candidate_equals_a_trial_on_an_unreported_seed():
    tuning = rnnbench.run(TUNED, {"seeds": 1}, out="tuned").results[0].tuning
    candidate = tuning.rungs[0]
    (fixed,) = rnnbench.run(TINY_SPEC, {"train.lr": candidate.lr, "seeds": [tuning.seed]}, out="fixed").results
    assert (fixed.validation, fixed.validation_loss) == (candidate.score, candidate.loss)
    (other,) = rnnbench.run(TUNED, {"seeds": [tuning.seed]}, out="tuned").results
    assert other.tuning.seed != other.seed
    assert len({row["label"] for row in rnnbench.compare("tuned").summary}) == 2


def test_search_resumes_and_later_seeds_reuse_its_choice():
    class InterruptingWatcher(Watcher):
        def on_finish(self, index, result):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted):
        run_plan(plan_run(TUNED, out="incomplete"), watcher=InterruptingWatcher())
    (first,) = Path("incomplete").glob("tuning/*/rung.json")
    modification_time = first.stat().st_mtime_ns
    assert not list_trials("incomplete")
    rnnbench.run(TUNED, {"seeds": 1}, out="incomplete")
    assert first.stat().st_mtime_ns == modification_time
    shutil.rmtree("incomplete/tuning")
    rnnbench.run(TUNED, out="incomplete")
    assert not Path("incomplete/tuning").exists()
    rnnbench.run(TUNED, out="expected")
    assert read_scores("incomplete") == read_scores("expected")


OPTIMIZERS = """
import torch

def make_diverging(network, lr):
    return torch.optim.SGD(network.parameters(), lr=1e38 if lr > 0.002 else lr, weight_decay=1e3)

def make_failing(network, lr):
    return torch.optim.SGD(network.parameters(), lr=lr if lr < 0.02 else 1 / 0)

def make_fixed_rate(network):
    return torch.optim.SGD(network.parameters(), lr=0.1)
"""


def test_a_diverged_candidate_is_rejected_and_other_errors_fail_the_search():
    Path("plugin.py").write_text(OPTIMIZERS)
    (result,) = rnnbench.run(
        TUNED, {"train.optimizer": "plugin.py:make_diverging", "seeds": 1}, out="diverging"
    ).results
    assert result.status == "done" and result.tuning.lr < 0.002
    assert [candidate.lr for candidate in result.tuning.rungs if candidate.score is None][:3] == [0.003, 0.01, 0.03]
    failed = rnnbench.run(TUNED, {"train.optimizer": "plugin.py:make_failing"}, out="incomplete").failed
    assert len(failed) == 2 and "at train.lr=0.03" in failed[0].error and "ZeroDivisionError" in failed[0].error
    with pytest.raises(rnnbench.InputError, match="needs an `lr` parameter"):
        plan_run(TUNED, {"train.optimizer": "plugin.py:make_fixed_rate"})


def test_the_state_budget_picks_the_nearest_size_and_tables_show_the_deviation():
    write_spec(model={"state_bytes": 150}, sweep={"model": ["lstm", "gru"]})
    output = rnnbench.run("exp.yaml", out="out").markdown()
    # 4 bytes for each number: an LSTM has two vectors, and 148 and 152 are equally near for a GRU.
    sizes = {row["model"]: (row["state_bytes"], row["state_budget"]) for row in read_rows("out/results.csv")}
    assert sizes["lstm"] == ("152", "150") and sizes["gru"][0] in ("148", "152")
    assert "152 (+1.3% from 150)" in output


@pytest.mark.parametrize("task", ["reverse", "listops"])
def test_a_growing_state_is_measured_at_the_longest_training_length(task):
    spec = TINY_SPEC | {"model": {"name": "transformer", "state_bytes": 8000}, "task": task}
    (result,) = rnnbench.run(spec, {"train.lengths": "6..8", "eval.lengths": 8, "eval.samples": 256}).results
    assert result.scores[0].state_bytes == result.budgeted_state_bytes == pytest.approx(8000, rel=0.2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "lstm", "state_bytes": 100, "parameters": 1000}, "Remove one budget"),
        ({"name": "lstm", "state_bytes": 100, "hidden": 8}, "only one of the two"),
        ({"name": "lstm", "state_bytes": 1}, "has 8 bytes of state. Raise the budget"),
        ({"name": "plugin.py:Plain", "state_bytes": 100}, "its state has no tensors"),
        ({"name": "ntm", "controller": "feedforward", "state_bytes": 10}, "does not change the state"),
        ({"name": "ntm", "controller": "feedforward", "state_bytes": 10**6}, "does not change the state"),
    ],
)
def test_an_infeasible_state_budget_is_rejected(model, message):
    Path("plugin.py").write_text(
        "from torch import nn\nclass Plain(nn.Linear):\n    def __init__(self, width): super().__init__(width, width)\n"
    )
    with pytest.raises(rnnbench.InputError, match=f"model.state_bytes: .*{message}"):
        plan_run(TINY_SPEC | {"model": model})
