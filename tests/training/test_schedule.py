import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.parts import TASKS
from rnnbench.report.compare import Outcome
from rnnbench.report.drawing import create_plots
from rnnbench.spec.schema import Train
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.monitor import Monitor
from rnnbench.training.schedule import Schedule, get_admitted_length
from tests.helpers import TINY_SPEC, assert_same_runs, list_trials, read_metrics_log, read_rows, run_cli, write_spec

ADAPTIVE_SPEC = {
    "model": {"name": "blocks", "mixer": "feedforward", "layers": 1, "hidden": 16, "conv": 4},
    "task": {"name": "word_problem", "group": "Z2"},
    "train": {"lengths": "1..12", "curriculum": "adaptive", "tokens": 20_000, "batch": 16, "lr": 0.02, "compile": True},
    "eval": {"lengths": [2, 12], "samples": 16},
}


def read_update_log(directory):
    (trial,) = list_trials(directory)
    return [entry for entry in read_metrics_log(trial) if "train/length" in entry]


def build_schedule(task="reverse", **options):
    train = Train.model_validate({"curriculum": "adaptive", "steps": 1000} | options)
    return Schedule(train, TASKS.read_part(task).build(), 0, Checkpoint("cpu", 1))


def list_admitted_lengths(schedule, get_metric):
    for step in range(1, schedule.train.steps + 1):
        length = schedule.sample_length(step)
        assert length <= get_admitted_length(schedule.train, schedule.state, step)
        schedule.record_update(step, length, lambda name, length=length: get_metric(length))
    return [length for _, _, length in schedule.state.admissions]


def test_token_budget_ends_training_and_drives_the_schedule():
    overrides = ["train.tokens=400", "train.schedule=linear", "train.lr=0.01", "train.early_stop=false"]
    assert run_cli("run", write_spec(), *overrides, "--out", "out").exit_code == 0
    spent_tokens = 0
    for entry in read_update_log("out"):
        assert spent_tokens < 400 and entry["train/lr"] == pytest.approx(0.01 * (1 - spent_tokens / 400))
        spent_tokens += 4 * 2 * entry["train/length"]  # an input step and an answer step for each symbol
    assert spent_tokens >= 400 and {row["tokens"] for row in read_rows("out/results.csv")} == {str(spent_tokens)}


@pytest.mark.parametrize(("tokens", "expected_steps"), [(48, 3), (4800, 6)])
def test_nearer_of_two_limits_ends_training(tokens, expected_steps):
    train = TINY_SPEC["train"] | {"lengths": 2, "tokens": tokens, "schedule": "linear", "lr": 0.01, "early_stop": False}
    rnnbench.run(TINY_SPEC | {"train": train}, out="out")
    expected_lrs = [0.01 * (1 - step / expected_steps) for step in range(expected_steps)]
    assert [entry["train/lr"] for entry in read_update_log("out")] == pytest.approx(expected_lrs)


def test_token_budget_excludes_padding():
    spec = TINY_SPEC | {"task": "listops", "train": {"lengths": 20, "tokens": 300, "batch": 4}}
    (result,) = rnnbench.run(spec, ["eval.lengths=20"]).results
    task = TASKS.read_part("listops").build()
    batches = [task.training_batch(4, 20, 0, step) for step in range(1, result.steps + 1)]
    assert result.tokens == sum(int(batch.lengths.sum()) + 4 for batch in batches)
    assert result.tokens < sum(batch.inputs.numel() for batch in batches)


@pytest.mark.parametrize(
    ("train", "overrides", "expected"),
    [
        ({"steps": 5}, ["train.tokens=2e3"], (None, 2000)),
        ({"tokens": 2000}, ["train.steps=5"], (5, None)),
        ({"tokens": 2000}, [], (None, 2000)),
        ({"steps": 5, "tokens": 2000}, [], (5, 2000)),
        ({}, ["train.tokens=2000", "train.steps=5"], (5, 2000)),
    ],
)
def test_override_replaces_the_budget_of_the_spec(train, overrides, expected):
    (trial,) = plan_run(TINY_SPEC | {"task": "min", "train": train}, overrides).trials
    assert (trial.planned.train.steps, trial.planned.train.tokens) == expected


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"steps": None}, "train.steps"),
        ({"tokens": 0}, "train.tokens"),
        ({"curriculum": "adaptiv"}, "adaptive"),
    ],
)
def test_invalid_budget_is_rejected(train, message):
    result = run_cli("run", write_spec(train=train))
    assert result.exit_code == 2 and message in result.output


def test_larger_token_budget_continues_the_smaller():
    overrides = ["train.early_stop=false", "train.compile=false"]
    rnnbench.run(TINY_SPEC, [*overrides, "train.tokens=200"], out="continued")
    (continued,) = rnnbench.run(TINY_SPEC, [*overrides, "train.tokens=400"], out="continued").results
    (direct,) = rnnbench.run(TINY_SPEC, [*overrides, "train.tokens=400"], out="direct").results
    assert continued.continued_from and continued.steps == direct.steps
    assert [score.values for score in continued.scores] == [score.values for score in direct.scores]


@given(limit=st.integers(1, 40))
def test_curriculum_stops_one_admission_beyond_the_learned_lengths(limit):
    admitted = list_admitted_lengths(build_schedule(lengths="1..64"), lambda length: math.log(2) * (length > limit))
    assert all(before < after <= max(before + 1, round(1.4 * before)) for before, after in pairwise([1, *admitted]))
    assert admitted[-1] > limit and all(length <= 1.4 * limit for length in admitted[:-1])


def test_nothing_is_admitted_in_the_last_fifth():
    schedule = build_schedule(lengths="1..100000", steps=100)
    assert len(list_admitted_lengths(schedule, lambda length: 0.0)) > 2
    assert max(step for step, _, _ in schedule.state.admissions) <= 80


def test_task_with_a_floor_is_learned_at_that_floor():
    at_floor, at_chance = (build_schedule("next_word", lengths="4..8", steps=200) for _ in range(2))
    assert list_admitted_lengths(at_floor, at_floor.task.floor) == [6, 8]
    assert list_admitted_lengths(at_chance, lambda length: at_chance.task.targets.size) == []


@pytest.mark.integration
def test_adaptive_curriculum_is_logged_and_resumes_exactly():
    (result,) = rnnbench.run(ADAPTIVE_SPEC, out="uninterrupted").results
    # The convolution sees four steps, and at length 8 parity is at chance in half of the positions.
    assert 2 <= result.admitted <= 8 and result.spec["train"]["validate"]["lengths"] == [1, 3, 6, 12]
    log = read_update_log("uninterrupted")
    assert all(entry["train/length"] <= entry["train/admitted_length"] for entry in log)
    events = EventAccumulator(str(list_trials("uninterrupted")[0])).Reload()
    assert events.Scalars("train/admitted_length")[-1].value == result.admissions[-1][2]

    (trial,) = plan_run(ADAPTIVE_SPEC, out="interrupted").trials
    first_admission = result.admissions[0][0]
    for update_count in (first_admission - 1, 1, 1, 20):
        answers = iter([False] * (update_count + 1))
        assert trial.run(Monitor(stopping=lambda answers=answers: next(answers, True))).status == "interrupted"
    rnnbench.run(ADAPTIVE_SPEC, out="interrupted")
    assert_same_runs("uninterrupted", "interrupted")


@pytest.mark.parametrize(
    ("scores", "fields", "expected"),
    [
        ([0.5, 0.6, 0.7, 0.8], {}, True),
        ([0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.9], {}, True),
        ([0.5, 0.8, 0.8, 0.805], {}, False),
        ([0.5, 0.9, 0.6, 0.8], {}, False),
        ([0.5, 0.6, 0.7, 1.0], {}, False),
        ([0.5, 0.6, 0.7, 0.8], {"steps": 3}, False),
        ([0.5], {}, None),
        ([0.5], {"admissions": [(5, 0.7, 3)]}, True),
    ],
    ids=["rising", "late", "plateau", "noise", "perfect", "stopped_early", "unknown", "admitted_late"],
)
def test_still_improving(make_result, scores, fields, expected):
    curve = [(step, 0.0, score) for step, score in enumerate(scores)]
    assert make_result({2: 0.5}, curve=curve, validation=max(scores), **fields).still_improving is expected


def test_rows_have_the_validation_score_of_the_chosen_weights():
    outcome = rnnbench.run(TINY_SPEC, out="out")
    scores = [
        entry["validate/accuracy"] for entry in read_metrics_log(list_trials("out")[0]) if "validate/loss" in entry
    ]
    assert [row["validation_score"] for row in outcome.rows] == [pytest.approx(max(scores))] * 2
    assert "still_improving" in read_rows("out/results.csv")[0]


def test_admitted_lengths_are_drawn_in_the_report(make_result):
    result = make_result({2: 0.5}, admissions=[(2, 0.25, 2), (4, 0.5, 3)])
    result.spec = result.spec | {"train": result.spec["train"] | {"curriculum": "adaptive"}}
    (line,) = create_plots(Outcome([result], None).groups)["curriculum"].figure.axes[0].lines
    assert line.get_xydata().tolist() == [[0, 1], [0.25, 2], [0.5, 3], [1, 3]]
