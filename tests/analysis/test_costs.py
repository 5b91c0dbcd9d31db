"""Costs exclude data generation. No exponent is fitted across a change of execution method, or to fixed overhead."""

import math
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.data.streams import stream
from rnnbench.data.trees import spans
from rnnbench.model import measure_state_bytes
from rnnbench.report import figures, memory_figures
from rnnbench.report.costs import Cost, build_cost_table, collect_test_costs, read_profile
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.style import LineStyles
from tests.helpers import TINY_SPEC, read_rows, run_cli, write_spec

TASKS = """
import time

import torch

import rnnbench


class Parity(rnnbench.Task):
    inputs = targets = rnnbench.Symbols("01")
    answers = "one"

    def draw(self, count, length, generator):
        bits = torch.randint(2, (count, length), generator=generator)
        return rnnbench.Batch(bits, bits.sum(1, keepdim=True) % 2)


class Slow(Parity):
    def draw(self, count, length, generator):
        time.sleep(1000)
        return super().draw(count, length, generator)


class LargeTemporary(Parity):
    def draw(self, count, length, generator):
        torch.empty(10**7)
        return super().draw(count, length, generator)


class ShortInTraining(Parity):
    def training_batch(self, count, length, seed, step):
        return super().training_batch(count, 1, seed, step)


class Stored(Parity):
    any_length = False

    def draw(self, count, length, generator):
        return super().draw(count, 7, generator)
"""
QUADRATIC_CELL = """
import torch

import rnnbench


class Quadratic(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(outputs=1)
        self.gain = torch.nn.Parameter(torch.ones(1))

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, 512 * length)

    def forward(self, x, state):
        state = torch.addcmul(state, x[:, :1], self.gain).tanh()
        return state[:, :1], state
"""


@pytest.fixture(autouse=True)
def prepare_profiling(in_empty_directory, monkeypatch):
    monkeypatch.setattr("rnnbench.analysis.profiling.TIMING_SECONDS", 1e-9)
    Path("parities.py").write_text(TASKS)


@pytest.fixture
def simulated_sleep(monkeypatch):
    """Patch `time.sleep` so that a 1000-second sleep returns immediately and advances the cost clocks."""
    offsets, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: offsets.append(seconds) if seconds == 1000 else sleep(seconds))
    for module in ("analysis.profiling", "execution.eager", "execution.compiled"):
        monkeypatch.setattr(f"rnnbench.{module}.perf_counter", lambda: time.perf_counter() + sum(offsets))


def run_profile(lengths, **sections):
    spec = {"model": {"name": "gru", "hidden": 4}, "train": {"batch": 2, "compile": False}} | sections
    result = run_cli("profile", write_spec(spec), "--lengths", lengths)
    assert result.exit_code == 0, result.output
    return read_rows("results/exp/profile.csv")


def make_costs(values, measure, **fields):
    fields = {"model": "gru", "label": "gru", "task": "copy", "batch": 1, "parameters": 10} | fields
    return [Cost(length=length, **{measure: value}, **fields) for length, value in values.items()]


def get_exponent_cell(costs, title):
    table = build_cost_table(costs)
    return table.rows[-1][table.header.index(title)]


def test_no_memory_exponent_spans_the_start_of_recomputation(monkeypatch):
    monkeypatch.setattr("rnnbench.execution.compiled.MIN_CHECKPOINTED_BYTES", 2**21)
    Path("cells.py").write_text(QUADRATIC_CELL)
    table = run_profile("12,24,48", model="cells.py:Quadratic", task="next_word", train={"batch": 1, "steps": 1})
    peaks = [int(row["train_bytes"]) for row in table]
    expected = math.log(peaks[1] / peaks[0]) / math.log(2)
    assert float(table[0]["train_bytes_exponent"]) == pytest.approx(expected, abs=0.01)
    assert [row["recomputed"] for row in table] == ["False", "False", "True"] and not table[2]["train_bytes_exponent"]
    full_peaks = [int(row["no_recompute_train_bytes"]) for row in table]
    assert full_peaks[:2] == peaks[:2] and full_peaks[2] > 2 * peaks[2]
    assert float(table[2]["no_recompute_train_bytes_exponent"]) == pytest.approx(2, abs=0.3)


def test_no_exponent_spans_the_start_of_compilation():
    costs = make_costs({32: 32.0, 64: 64.0}, "train_ms") + make_costs({256: 16, 512: 64}, "train_ms", compiled=True)
    assert get_exponent_cell(costs, "training update") == "1.00, 2.00"
    assert "Trained compiled, which is faster than the eager loop: gru (at 256, 512)." in build_cost_table(costs).notes


def test_inference_method_is_recorded_separately_from_training(monkeypatch):
    """With feedback, training keeps the fused kernel at every length, while inference starts to compile."""
    monkeypatch.setattr("rnnbench.execution.compiled.MIN_COMPILED_STEPS", 8)
    model = {"name": "lstm", "hidden": 2, "feedback": True}
    table = run_profile("2,4", model=model, task="reverse", train={"batch": 2, "steps": 1})
    assert [row["infer_ms_exponent"] for row in table] == ["", ""]
    assert [(row["compiled"], row["infer_compiled"]) for row in table] == [("False", "False"), ("False", "True")]


def test_a_profile_that_did_not_record_its_methods_has_no_training_exponent():
    """Release 0.3.0 wrote no `recomputed` column."""
    lines = [
        f"ntm,ntm,copy,{length},16,9,{length},{peak}" for length, peak in [(32, 8), (64, 35), (128, 123), (256, 43)]
    ]
    Path("profile.csv").write_text(
        "\n".join(["model,label,task,length,batch,parameters,state_bytes,train_bytes", *lines])
    )
    costs = read_profile(Path())
    assert [get_exponent_cell(costs, title) for title in ("carried state", "training peak")] == ["1.00", "n/a"]


def test_no_exponent_spans_two_profiles_with_one_label():
    costs = make_costs({8: 80, 16: 80}, "state_bytes") + make_costs({32: 800, 64: 800}, "state_bytes", parameters=99)
    assert get_exponent_cell(costs, "carried state") == "0.00, 0.00"


@pytest.mark.parametrize(
    ("measure", "title"), [("train_ms", "training update"), ("infer_ms", "inference"), ("train_bytes", "training peak")]
)
@pytest.mark.parametrize(("overhead", "expected"), [(0, "1.00"), (100, "n/a")])
def test_no_exponent_is_fitted_to_overhead(measure, title, overhead, expected):
    costs = make_costs({length: overhead + length for length in (16, 32, 64)}, measure)
    assert get_exponent_cell(costs, title) == expected


def test_profile_times_data_generation_separately(simulated_sleep):
    (row,) = run_profile("4", task="parities.py:Slow")
    assert 0 < float(row["train_ms"]) < 1e6 <= float(row["data_ms"])


def test_the_training_time_per_token_excludes_the_data(simulated_sleep):
    (result,) = rnnbench.run(TINY_SPEC | {"task": "parities.py:Slow"}).results
    assert 0 < result.train_seconds_per_token < 10


@pytest.mark.parametrize("task", ["LargeTemporary", "ShortInTraining"])
def test_training_peak_excludes_the_task_and_uses_the_profiled_length(task):
    (actual,), (expected,) = (run_profile("16", task=f"parities.py:{name}") for name in (task, "Parity"))
    assert actual["train_bytes"] == expected["train_bytes"]


def test_the_training_peak_includes_the_allocations_of_worker_threads(monkeypatch):
    """PyTorch's profiler records only the thread that started it."""
    monkeypatch.setattr("rnnbench.compiler.cpu.backend.MAX_GROUP_INSTRUCTIONS", 1)
    trains = [{"batch": 64, "compile": True, "threads": threads} for threads in (1, 2)]
    (single,), (threaded,) = (run_profile("32", task="parity", train=train) for train in trains)
    assert threaded["train_bytes"] == single["train_bytes"]


def test_a_recursive_mixer_in_blocks_reports_its_pending_subtrees():
    model = {"name": "blocks", "hidden": 5, "layers": 2, "conv": 0, "mixer": "recursive"}
    (row,) = run_profile("16", model=model, task="parity")
    assert int(row["state_bytes"]) == 2 * 4 * 5 * 4


def test_a_task_of_stored_examples_has_one_row_at_their_length():
    (row,) = run_profile("16,64", task="parities.py:Stored")
    assert (row["length"], row["serial_steps"], row["state_bytes_exponent"]) == ("7", "8", "")


def test_each_summary_row_has_its_own_inference_time():
    outcome = rnnbench.run(TINY_SPEC, {"eval.lengths": [2, 64], "train.compile": False}, out="out")
    expected = [score.seconds_per_token for score in outcome.results[0].scores]
    assert [float(row["infer_seconds_per_token"]) for row in outcome.summary] == expected


def test_the_cost_figure_fits_no_exponent_to_the_times_of_tests():
    groups = pool_seeds(rnnbench.run(TINY_SPEC, {"eval.lengths": [2, 64], "train.compile": False}).results)
    figure = memory_figures.plot_costs(
        collect_test_costs(figures.list_lines(groups)), LineStyles(), groups, False
    ).figure
    state_axes, time_axes = figure.axes
    assert [text.get_text() for text in state_axes.get_legend().texts] == ["k = 0.0"] and not time_axes.get_legend()


@pytest.mark.parametrize(
    ("tree", "expected"),
    [("balanced", [2, 4]), ("left", [1, 1]), ("right", [3, 15]), ("learned", [4, 16]), ("beam", [4, 16])],
)
def test_a_recursive_nets_state_is_its_pending_subtrees(tree, expected):
    table = run_profile("4,16", model={"name": "recursive", "hidden": 5, "tree": tree}, task="parity")
    assert [int(row["state_bytes"]) for row in table] == [count * 5 * 4 for count in expected]


@pytest.fixture(scope="module")
def random_tree_network():
    spec = {"model": {"name": "recursive", "hidden": 5, "tree": "random"}, "task": "parity"}
    return plan_run(spec).trials[0].load_setup().build_network()


@given(length=st.integers(1, 40), seed=st.integers(0, 1000))
def test_the_state_of_a_random_tree_is_that_of_a_shift_reduce_pass(random_tree_network, length, seed):
    _, output = random_tree_network(random_tree_network.task.draw(1, length, stream(seed)), stream(seed))
    # After `position` leaves, the stack holds one subtree for each leaf, less one for each completed merge.
    merge_stops = [stop for _, stop in spans(output.trees[0])[length:]]
    depth = max(position - sum(stop <= position for stop in merge_stops) for position in range(1, length + 1))
    assert measure_state_bytes(output) == depth * 5 * 4
