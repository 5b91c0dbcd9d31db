"""FLOP counts equal hand counts from the models' equations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rnnbench.analysis.flops import FlopCounter, count_flops_per_token
from rnnbench.data.streams import stream
from rnnbench.report.costs import FLOPS, Cost, fit_exponent
from tests.helpers import build_long_network, read_rows, run_cli, write_spec

TASK = {"name": "reverse", "vocab": 5}
INPUTS, SYMBOLS, HIDDEN, KEY, WIDTH = 6, 5, 7, 4, 3
"""An input has the symbols' channels and the answer flag."""


def count_flops(model, length, task=TASK):
    network = build_long_network(model, task)
    return count_flops_per_token(network, network.task.draw(2, length, stream(0)))


def convert_to_flops_per_token(step_multiply_adds, features):
    """Add the readout of `features`. Half of the steps of `reverse` are answers."""
    return 2 * (step_multiply_adds + features * SYMBOLS / 2)


def count_rnn_by_hand(length):
    return convert_to_flops_per_token(HIDDEN * (INPUTS + HIDDEN), HIDDEN)


def count_attention_by_hand(length):
    step_count = 2 * length
    controller, query = HIDDEN * (INPUTS + HIDDEN), KEY * INPUTS
    state_projections = 2 * KEY * HIDDEN * (step_count + 1) / step_count  # the initial state has one too
    scores_and_mean = (KEY + HIDDEN) * (step_count + 1) / 2  # step t attends to t states
    return convert_to_flops_per_token(controller + query + state_projections + scores_and_mean, HIDDEN)


def count_ntm_by_hand(length):
    slots, heads = {8: 20, 16: 40, 32: 80}[length], 2
    controller = HIDDEN * (INPUTS + WIDTH)
    interface = HIDDEN * (heads * (WIDTH + 6) + 2 * WIDTH)
    key_scale = heads * (1 + WIDTH)
    addressing = heads * (WIDTH + 1 + 1 + 3 + 1)  # dot product, its normalization, gate, shift, sharpening
    erase, add, read = 2 * WIDTH, WIDTH, WIDTH
    step = controller + interface + key_scale + slots * (addressing + erase + add + read)
    return convert_to_flops_per_token(step, HIDDEN + WIDTH)


@pytest.mark.parametrize(
    ("model", "count_by_hand", "exponent"),
    [
        ({"name": "rnn"}, count_rnn_by_hand, 0),
        ({"name": "attention", "controller": "rnn", "key": KEY}, count_attention_by_hand, 1),
        ({"name": "ntm", "width": WIDTH}, count_ntm_by_hand, 1),
    ],
    ids=["rnn", "attention", "ntm"],
)
def test_profile_equals_a_hand_count(monkeypatch, model, count_by_hand, exponent):
    monkeypatch.setattr("rnnbench.analysis.profiling.TIMING_SECONDS", 1e-9)
    monkeypatch.setattr("rnnbench.analysis.profiling.CostMeter.measure_length", lambda *_: None)
    spec = {"model": model | {"hidden": HIDDEN}, "task": TASK, "train": {"batch": 2, "compile": False}}
    assert "FLOPs" in run_cli("profile", write_spec(spec), "--lengths", "8,16,32").stdout
    rows = read_rows("results/exp/profile.csv")
    assert [float(row[FLOPS]) for row in rows] == pytest.approx(list(map(count_by_hand, (8, 16, 32))), abs=0.01)
    assert float(rows[0][f"{FLOPS}_exponent"]) == pytest.approx(exponent, abs=0.03)


@pytest.mark.parametrize("name", ["lstm", "torch.nn:LSTMCell"])
def test_an_lstm_cell_counts_its_matrices_and_three_gate_products(name):
    expected = convert_to_flops_per_token(4 * HIDDEN * (INPUTS + HIDDEN) + 3 * HIDDEN, HIDDEN)
    assert count_flops({"name": name, "hidden": HIDDEN}, 3) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "multiply_adds"),
    [
        ({"name": "torch.nn:LSTM", "hidden_size": 8}, 4 * 8 * (8 + 8) + 3 * 8),
        (
            {"name": "torch.nn:TransformerEncoderLayer", "nhead": 2, "dim_feedforward": 16},
            4 * 8 * 8 + 2 * 8 * 6 + 2 * 8 * 16,
        ),
    ],
    ids=["LSTM", "TransformerEncoderLayer"],
)
def test_fused_layers_do_not_hide_operations(model, multiply_adds):
    expected = convert_to_flops_per_token(INPUTS * 8 + multiply_adds, 8)
    assert count_flops(model | {"hidden": 8, "batch_first": True}, 3) == pytest.approx(expected)
    assert torch.backends.mkldnn.enabled and torch.backends.mha.get_fastpath_enabled()


def test_self_attention_counts_every_query_and_key():
    model = {"name": "self_attention", "hidden": 8, "heads": 2, "positions": "none"}
    expected = convert_to_flops_per_token(3 * 8 * INPUTS + 8 * 8 + 2 * 8 * 10, 8)
    assert count_flops(model, 5) == pytest.approx(expected)


@pytest.mark.parametrize(
    "model",
    [{"name": "gru", "feedback": True}, {"name": "attention"}, {"name": "attention", "window": 6}],
    ids=["feedback", "growing history", "bounded history"],
)
def test_skipping_segments_does_not_change_the_count(monkeypatch, model):
    expected = count_flops(model | {"hidden": 4}, 12)
    monkeypatch.setattr("rnnbench.analysis.flops.SEGMENT_STEPS", 4)
    assert count_flops(model | {"hidden": 4}, 12) == expected


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda a, b: a @ b, 2 * 3 * 4 * 5),
        (lambda a, b: (a.unsqueeze(2) * b).sum(1), 2 * 3 * 4 * 5),
        (lambda a, b: torch.zeros(3, 5).addmm_(a, b), 2 * 3 * 4 * 5),
        (lambda a, b: torch.zeros(3, 5).addbmm(a[None], b[None]), 2 * 3 * 4 * 5),
        (lambda a, b: a.cfloat() @ b.cfloat(), 8 * 3 * 4 * 5),
        (lambda a, b: (a.cfloat() * a.cfloat(), a.cfloat() * a), (8 + 4) * 3 * 4),
        (lambda a, b: (a @ a[0], torch.zeros(3).addmv(a, a[0]), a[0] @ a[0]), 2 * (12 + 12 + 4)),
        (lambda a, b: (a[0].outer(b[0]), b.addr(a[0], b[0])), 2 * 2 * 4 * 5),
        (lambda a, b: nn.functional.bilinear(a, a, torch.ones(2, 4, 4)), 2 * 3 * 2 * (4 * 4 + 4)),
        (lambda a, b: (torch.fft.irfft(torch.fft.rfft(a)), torch.fft.fft(a.cfloat())), 2 * 3 * (5 * 4 * 2)),
        (lambda a, b: ((2 * a + a).tanh().softmax(1), a.long() * a.long()), 0),
    ],
)
def test_operations_have_their_textbook_counts(operation, expected):
    with FlopCounter() as counter:
        operation(torch.ones(3, 4), torch.ones(4, 5))
    assert counter.total == expected


def fit_flops(flops_by_length):
    fields = {"model": "gru", "label": "gru", "task": "copy", "batch": 1, "parameters": 1}
    return fit_exponent([Cost(length=n, flops_per_token=flops, **fields) for n, flops in flops_by_length], FLOPS)


@given(
    constant=st.integers(0, 10_000),
    exponent=st.sampled_from([0.5, 1, 2]),
    shortest=st.integers(1, 100),
    ratio=st.integers(2, 10),
)
def test_the_exponent_does_not_depend_on_the_constant_term(constant, exponent, shortest, ratio):
    lengths = [shortest, shortest + 1, shortest * ratio, shortest * ratio**2]
    assert fit_flops((n, constant + 200 * n**exponent) for n in lengths) == exponent


def test_lengths_that_do_not_determine_the_exponent_give_none():
    assert fit_flops([(10, 100), (20, 150), (30, 150)]) is None
    assert fit_flops([(4, 100), (8, 100), (16, 150)]) is None
    assert fit_flops([(10, 100), (30, 100)]) == 0
