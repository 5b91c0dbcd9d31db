"""Blank steps between input and answer."""

import pytest
import torch

from rnnbench.data.padding import extract_example
from rnnbench.data.streams import stream
from rnnbench.evaluation.scoring import score_network
from rnnbench.evaluation.windows import runs_in_windows
from rnnbench.network_options import NetworkOptions
from tests.helpers import TINY_SPEC, build_long_network, list_trials, read_rows, run_cli, use_small_windows, write_spec


def draw_mixed_length_batch(task):
    lengths = torch.tensor([2, 13, 7])
    batch = task.draw(3, 13, stream(1))
    return batch._replace(lengths=lengths, target_lengths=None if task.answers == "one" else lengths)


@pytest.mark.parametrize(("amount", "count"), [(3, 3), ("n", 4), ("2n", 8)])
def test_computation_steps_follow_delimiter_and_have_own_flag(amount, count):
    network = build_long_network({"name": "gru", "computation_steps": amount}, "copy")
    batch = network.task.draw(2, 4, stream(1))
    steps, answer_steps = network.build_steps(batch, stream(0))
    marks = [[0, 0, 0]] * 4 + [[1, 0, 0]] + [[0, 1, 0]] * count + [[0, 0, 1]] * 4
    assert steps.x[..., -3:].tolist() == [marks] * 2 and not steps.x[:, 4:, :-3].any()
    assert answer_steps.tolist() == [list(range(5 + count, 9 + count))] * 2
    assert steps.given.tolist() == [4, 4] and network.count_tokens(batch) == 2 * len(marks)


@pytest.mark.parametrize(
    ("model", "task"),
    [
        *(({"name": name}, "reverse") for name in ("tape", "transformer", "bidirectional")),
        *(({"name": name, "feedback": True}, "reverse") for name in ("gru", "encoder_decoder")),
        ({"name": "recursive"}, "parity"),
    ],
    ids=str,
)
@torch.no_grad()
def test_outputs_are_independent_of_batch_padding(model, task):
    network = build_long_network(model | {"computation_steps": "2n"}, task)
    batch = draw_mixed_length_batch(network.task)
    batched = network(batch, stream(0)).outputs
    for row in range(3):
        (single,) = network(extract_example(network.task, batch, row), stream(0)).outputs
        torch.testing.assert_close(batched[row, : len(single)], single)


@pytest.mark.parametrize("task", ["copy", "reverse"])
def test_windowed_evaluation_preserves_scores(task, monkeypatch):
    network = build_long_network({"name": "gru", "feedback": True, "computation_steps": "n"}, task)
    batch = draw_mixed_length_batch(network.task) if task == "reverse" else network.task.draw(3, 13, stream(1))
    expected = score_network(network, [batch], (0,))
    use_small_windows(monkeypatch)
    assert runs_in_windows(network, network.count_example_steps(batch))
    assert score_network(network, [batch], (0,)).values == pytest.approx(expected.values, rel=1e-5)


def test_amounts_are_canonicalized():
    written = ["1n", "N", "2 n", "0n", "1e2", 8]
    parsed = [NetworkOptions(computation_steps=amount).computation_steps for amount in written]
    assert parsed == ["n", "n", "2n", 0, 100, 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *((f"model.computation_steps={value}", "a length multiple") for value in (-1, "1.5n", "true", 1e9)),
        ("task=next_word", "needs an answer at every step"),
    ],
)
def test_invalid_computation_steps_are_reported(change, message):
    result = run_cli("run", write_spec(model={"name": "gru", "computation_steps": "n"}), change)
    assert result.exit_code and message in " ".join(result.output.split())


def test_computation_steps_increase_slots_and_persist_in_stored_trial():
    model = {"name": "tape", "hidden": 4, "width": 2, "tapes": 2}
    spec = write_spec(TINY_SPEC, model=model, sweep={"model.computation_steps": [0, "2n"]}, eval={"lengths": 10})
    assert run_cli("run", spec, "--out", "out").exit_code == 0
    without, with_steps = sorted(
        {int(row["state_bytes"]) for row in read_rows("out/results.csv") if row["length"] == "10"}
    )
    assert with_steps - without == (40 - 20) * 2 * 2 * 4
    for trial in list_trials("out"):
        assert run_cli("predict", trial, "0 1 1").exit_code == 0
