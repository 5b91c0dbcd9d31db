"""Windows of time, accuracy by position, and the search for the longest solved length."""

import mmap
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rnnbench
from rnnbench.analysis.profiling import measure_peak_bytes
from rnnbench.api.experiments import plan_run
from rnnbench.data.streams import stream
from rnnbench.evaluation.accumulator import MAX_SPANS
from rnnbench.evaluation.length_search import search_longest_solved
from rnnbench.evaluation.scoring import score_baseline, score_network
from rnnbench.evaluation.windows import runs_in_windows
from rnnbench.training.memory_estimate import PeakRecorder
from tests.helpers import build_long_network, read_rows, run_cli, use_small_windows, write_spec
from tests.training_seeds import parametrize_seed


@pytest.mark.parametrize(
    ("model", "task"),
    [
        *(("lstm", task) for task in ("copy", "parity", "min", "reverse", "next_word", "repeat_copy", "listops")),
        *(("gru", task) for task in ("unsegmented", "word_problem", "flip_flop", "translation")),
        *((model, "reverse") for model in ("ntm", "dnc", "memory", "stack", "feedforward", "deltanet", "blocks")),
        *(({"name": model, "feedback": True}, "reverse") for model in ("gru", "blocks")),
        ({"name": "gru", "feedback": True}, "repeat_copy"),
        ("growing", "key_value"),
    ],
    ids=str,
)
def test_windowed_scores_equal_full_sequence_scores(model, task, monkeypatch):
    network = build_long_network(model, task)
    batch = network.task.draw(3, 13, stream(1))
    expected, expected_baseline = score_network(network, [batch], (0,)), score_baseline(network.task, 0, 13, [batch])
    assert not runs_in_windows(network, network.count_example_steps(batch))
    use_small_windows(monkeypatch)
    assert runs_in_windows(network, network.count_example_steps(batch))
    actual = score_network(network, [batch], (0,))
    assert actual.values == pytest.approx(expected.values, rel=1e-5) and list(actual.values) == list(expected.values)
    assert actual[1:4] == expected[1:4]
    assert score_baseline(network.task, 0, 13, [batch]) == pytest.approx(expected_baseline, rel=1e-6)


def test_windows_bound_the_peak_memory_and_its_estimate(monkeypatch):
    use_small_windows(monkeypatch, steps=100)
    network, peaks = build_long_network("lstm", "reverse"), []
    for length in (500, 4000):
        batch = network.task.draw(16, length, stream(1))
        peaks.append(measure_peak_bytes(lambda: score_network(network, [batch], (0,)), torch.device("cpu")))  # noqa: B023
    assert peaks[1] < 1.5 * peaks[0]
    monkeypatch.setattr("rnnbench.training.memory_estimate.get_memory_limit", lambda: 1e9)
    (trial,) = plan_run({"model": "lstm", "task": "copy", "eval": {"lengths": 1_000_000, "samples": 16}}).trials
    assert trial.footprint == pytest.approx(16 * 1e6 * 8 * (1 + 4), rel=0.1)  # the bits, and their logits


@pytest.mark.parametrize(("task", "length"), [("next_word", 9), ("next_word", 300), ("flip_flop", 20)])
def test_accuracy_by_position_averages_the_scored_targets_of_each_span(task, length):
    network = build_long_network("gru", task)
    batch = network.task.draw(6, length, stream(1))
    is_correct, scored = network(batch, stream(0)).outputs.argmax(-1) == batch.targets, network.task.scored(batch)
    spans = score_network(network, [batch.select(slice(0, 2)), batch.select(slice(2, 6))], (0,)).by_position
    assert len(spans) <= MAX_SPANS and all(one[1] < other[0] for one, other in pairwise(spans))
    assert sum(scored[:, first - 1 : last].sum() for first, last, _ in spans) == scored.sum()
    for first, last, accuracy in spans:
        assert accuracy == pytest.approx(is_correct[:, first - 1 : last][scored[:, first - 1 : last]].double().mean())


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 3000), st.integers(1, 50), st.integers(1, 2000), st.integers(1, 7), st.integers(10, 4000))
def test_length_search_is_within_ten_percent_in_at_most_twenty_tests(true_limit, start, up_to, multiple, longest):
    task, tried = SimpleNamespace(refusal=lambda length: length % multiple or length > longest), []
    solved_length, limit = search_longest_solved(
        task, lambda length: tried.append(length) or length <= true_limit, start, up_to
    )
    allowed = range(multiple, min(longest, up_to) + 1, multiple)
    best = max((length for length in allowed if length <= true_limit), default=0)
    assert solved_length <= best <= 1.1 * solved_length and (solved_length in tried or not solved_length)
    assert set(tried) <= set(allowed) and len(set(tried)) == len(tried) <= 20
    assert (limit == "model") == any(length > true_limit for length in allowed)
    assert limit == "model" or limit == ("cap" if up_to <= 1.1 * solved_length else "task")


def test_peak_recorder_extrapolates_measured_peaks(monkeypatch):
    monkeypatch.setattr("rnnbench.training.memory_estimate.get_free_memory", lambda: 3e9)
    recorder = PeakRecorder()
    recorder.peaks = {100: 5e8, 200: 1e9}
    assert recorder.can_fit(400) and not recorder.can_fit(800)
    recorder.peaks = {100: 2.5e8, 200: 1e9}
    assert recorder.can_fit(150) and not recorder.can_fit(400)
    with recorder.record_peak(300):
        # New pages: malloc might give it some that earlier tests freed, which are resident already.
        tensor = torch.frombuffer(mmap.mmap(-1, 10**8), dtype=torch.float32).fill_(1)
        time.sleep(0.1)
    assert recorder.peaks[300] > 0.9 * tensor.nbytes


UNTIL = """
import torch, rnnbench

class Until(rnnbench.Cell):
    '''Knows the parity for 50 steps.'''
    def __init__(self, inputs, options):
        super().__init__(outputs=1)
    def initial_state(self, batch, length, generator):
        return torch.ones(batch, 1), torch.zeros(batch, 1)
    def forward(self, x, state):
        sign = state[0] * (1 - 2 * x[:, 1:2])
        return sign * (state[1] <= 50), (sign, state[1] + 1)
"""


@parametrize_seed
def test_up_to_finds_the_longest_solved_length_and_records_the_limit(tmp_path, monkeypatch, seed):
    (tmp_path / "until.py").write_text(UNTIL)
    train = {"lengths": 4, "steps": 30, "lr": 0.3, "compile": False}
    spec = {"model": f"{tmp_path}/until.py:Until", "task": "parity", "train": train, "eval": {"lengths": [4, 16]}}
    spec["seeds"] = [seed]
    (unsearched,) = rnnbench.run(spec, out="out").results
    assert (
        not unsearched.searches
        and unsearched.train_seconds_per_token > 0
        and unsearched.scores[0].seconds_per_token > 0
    )

    assert run_cli("run", write_spec(spec), "eval.up_to=1000", "--out", "out").exit_code == 0
    assert [int(row["length"]) for row in read_rows("out/results.csv")] == [4, 8, 16, 32, 48, 52, 56, 64]
    assert float(read_rows("out/summary.csv")[0]["longest_solved"]) == 48

    assert run_cli("eval", "out", "--up-to", 20, "--out", "capped").exit_code == 0
    assert [int(row["length"]) for row in read_rows("capped/results.csv")] == [4, 8, 16, 20]

    def list_searches(up_to):
        (result,) = rnnbench.evaluate("out", up_to=up_to).results
        return [(search.longest_solved, search.limit) for search in result.searches]

    assert list_searches(1000) == [(48, "model")] and list_searches(20) == [(20, "cap")]
    monkeypatch.setattr(PeakRecorder, "can_fit", lambda self, length: length <= 20)
    assert list_searches(1000) == [(16, "memory")]
