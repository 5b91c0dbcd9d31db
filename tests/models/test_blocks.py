"""`blocks` and `self_attention`, against naive forms of their equations."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rnnbench
from rnnbench import InputError, Refused, Steps
from rnnbench.data.streams import stream
from rnnbench.model import measure_state_bytes
from rnnbench.models.self_attention import alibi_slopes
from rnnbench.network import Network
from rnnbench.network_options import NetworkOptions
from rnnbench.parts import MODELS, TASKS
from tests.helpers import TINY_SPEC, list_trials, run_cli, write_spec


def build_model(name, inputs=3, **options):
    torch.manual_seed(0)
    return MODELS.read_part({"name": name, "hidden": 8} | options).build(inputs).double()


def make_steps(x, carried=None):
    lengths = torch.full((len(x),), x.shape[1])
    return Steps(x, lengths, lengths, stream(0), carried=carried)


def sample_inputs(time, width=3):
    return torch.randn(2, time, width, dtype=torch.float64, generator=stream(time))


def compute_naive_attention(model, x, positions, window):
    """Return attention over `x` with two 4-channel heads, one query at a time, with complex rotary positions."""
    queries, keys, values = model.project(x).view(*x.shape[:2], 3, 2, 4).unbind(2)
    time = torch.arange(x.shape[1], dtype=x.dtype)
    if positions == "rotary":
        rotation = torch.exp(1j * time[:, None, None] * x.new_tensor([1, 0.01]))
        queries, keys = (
            torch.view_as_real(torch.complex(tensor[..., :2], tensor[..., 2:]) * rotation).flatten(3)
            for tensor in (queries, keys)
        )
    rows = []
    for t in range(x.shape[1]):
        visible = slice(max(0, t + 1 - window) if window else 0, t + 1)
        scores = torch.einsum("bhd,bshd->bhs", queries[:, t], keys[:, visible]) / 2
        if positions == "alibi":
            scores = scores - x.new_tensor([[2**-4], [2**-8]]) * (t - time[visible])
        rows.append(torch.einsum("bhs,bshd->bhd", scores.softmax(-1), values[:, visible]).flatten(1))
    return model.join(torch.stack(rows, 1))


@given(
    positions=st.sampled_from(["rotary", "alibi", "none"]),
    window=st.sampled_from([None, 1, 2, 7, 32, 33, 40]),
    time=st.sampled_from([1, 5, 64, 65, 96, 131]),
    fraction=st.floats(0, 1),
)
def test_attention_matches_naive_loop_in_one_and_two_windows(positions, window, time, fraction):
    model, x = (
        build_model("self_attention", heads=2, positions=positions, window=window),
        sample_inputs(time).requires_grad_(),
    )
    actual, expected = model(make_steps(x)).features, compute_naive_attention(model, x, positions, window)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(tensor.square().sum(), x) for tensor in (actual, expected)))
    if 0 < (cut := int(fraction * time)) < time:
        second_window = model(make_steps(x[:, cut:], model(make_steps(x[:, :cut])).carry()))
        torch.testing.assert_close(second_window.features, expected[:, cut:])


def test_alibi_slopes_match_paper():
    assert alibi_slopes(8) == [2**-power for power in range(1, 9)]
    assert alibi_slopes(6) == [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]


def test_sliding_window_has_bounded_state_and_linear_cost(monkeypatch):
    pairs, attention = [], nn.functional.scaled_dot_product_attention

    def count_pairs(queries, keys, *args, **kwargs):
        pairs.append(len(queries) * queries.shape[2] * keys.shape[2])
        return attention(queries, keys, *args, **kwargs)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", count_pairs)
    output = build_model("self_attention", window=16)(make_steps(sample_inputs(5000)))
    assert measure_state_bytes(output) == 15 * 2 * 8 * 8
    assert 2 * 5000 * 16 < sum(pairs) < 2 * 5000 * 48


def test_streaming_attention_caches_one_previous_window():
    model, carried = build_model("self_attention"), None
    for _ in range(4):
        output = model(make_steps(sample_inputs(6), carried))
        carried = output.carry()
    assert measure_state_bytes(output) == 12 * 2 * 8 * 8


def test_blocks_match_their_equations():
    model, x = build_model("blocks", mixer="gru", conv=3), sample_inputs(7)

    def rms_norm(h):
        return h / (h.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    h = model.embed(x)
    for layer in model.layers:
        u, weight = rms_norm(h), layer.conv.weight
        u = torch.stack([sum(weight[2 - lag] * u[:, t - lag] for lag in range(min(3, t + 1))) for t in range(7)], 1)
        h = h + layer.mixer(make_steps(u)).features
        h = h + layer.mlp[3](nn.functional.gelu(layer.mlp[1](rms_norm(h))))
    torch.testing.assert_close(model(make_steps(x)).features, rms_norm(h))


@pytest.mark.parametrize("conv", [0, 1, 4])
def test_state_includes_convolution_buffer(conv):
    output = build_model("blocks", mixer={"name": "deltanet", "heads": 2}, layers=3, conv=conv)(
        make_steps(sample_inputs(2))
    )
    assert measure_state_bytes(output) == 3 * (2 * 4 * 4 + max(conv - 1, 0) * 3 * 8) * 8  # q, k and v are convolved


@given(conv=st.integers(0, 5), cuts=st.sets(st.integers(1, 11), max_size=4))
def test_windowed_hybrid_matches_full_sequence(conv, cuts):
    mixers = ["mamba2", {"name": "self_attention", "window": 4}, "feedforward", {"name": "lstm", "hidden": 5}]
    model, x, carried, parts = build_model("blocks", mixers=mixers, conv=conv), sample_inputs(12), None, []
    for part in x.tensor_split(sorted(cuts), dim=1):
        output = model(make_steps(part, carried))
        carried, parts = output.carry(), [*parts, output.features]
    torch.testing.assert_close(torch.cat(parts, 1), model(make_steps(x)).features)


@pytest.mark.parametrize("mixer", ["bidirectional", "bag", "encoder_decoder", {"name": "recursive", "tree": "given"}])
@pytest.mark.parametrize("task_name", ["next_word", "copy", "lookahead", "parity", "listops"])
def test_blocks_inherit_task_compatibility_of_mixers(mixer, task_name):
    task = TASKS.read_part(task_name).build()

    def get_shape_or_error(model):
        try:
            return Network(MODELS.read_part(model), task)(task.draw(2, 8, stream(0)), stream(1)).outputs.shape
        except Refused as error:
            return str(error)

    assert get_shape_or_error({"name": "blocks", "hidden": 8, "mixers": ["gru", mixer]}) == get_shape_or_error(mixer)


def test_blocks_propagate_log_prob_and_bonus():
    model = build_model("blocks", mixer={"name": "recursive", "tree": "learned"})
    output = model(make_steps(sample_inputs(5)))
    assert model.samples == 4 and output.log_prob.requires_grad and output.bonus is not None


@pytest.mark.parametrize("window", [None, 3])
def test_feedback_equals_teacher_forcing_with_predictions(window):
    task = TASKS.read_part("reverse").build()
    model = {"name": "blocks", "hidden": 8, "mixers": ["mamba2", {"name": "self_attention", "window": window}]}
    network, batch = Network(MODELS.read_part(model), task, NetworkOptions(feedback=True)), task.draw(3, 5, stream(0))
    free_running = network.eval()(batch, stream(1))
    forced = network.train()(batch._replace(targets=task.targets.decode(free_running.outputs)), stream(1))
    torch.testing.assert_close(free_running.outputs, forced.outputs)
    assert measure_state_bytes(free_running.model) == measure_state_bytes(forced.model)
    with pytest.raises(Refused, match="feedback"):
        Network(MODELS.read_part({"name": "blocks", "mixer": "ntm"}), task, NetworkOptions(feedback=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixer": "gru", "mixers": ["gru"]}, "model.mixers.*only one of the two"),
        ({"mixers": "gru"}, "model.mixers.*needs a list"),
        ({"mixers": []}, "model.mixers.*needs a list"),
        ({"mixers": ["gru", "lstm"], "layers": 3}, "model.layers.*multiple of 2"),
        ({"mixers": ["gru", "mamab2"]}, "unknown model 'mamab2'"),
        ({"mixer": "none"}, "model.mixer.*needs a cell"),
        ({"mixer": "self_attention", "hidden": 12}, "multiple of 8"),
        ({"mixers": ["gru", "self_attention"], "hidden": 12}, "multiple of 8"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        rnnbench.run(TINY_SPEC | {"model": {"name": "blocks"} | options})


def load_results(directory):
    return [json.loads((trial / "result.json").read_text()) for trial in list_trials(directory)]


PLUGIN_SOURCE = """
import rnnbench
from rnnbench.models.gru import GRU

class Mine(GRU):
    pass
"""


def test_mixer_sweep_meets_parameter_budget_and_labels_mixers():
    Path("mine.py").write_text(PLUGIN_SOURCE)
    mixers = [{"name": "deltanet", "reflections": 2}, "deltanet", "mine.py:Mine"]
    spec = write_spec(model={"name": "blocks", "parameters": 20_000}, sweep={"model.mixer": mixers})
    outcome = run_cli("run", spec, "train.compile=false", "--out", "out", "--jobs", 1)
    assert outcome.exit_code == 0, outcome.output
    assert all(name in outcome.output for name in ("deltanet", "reflections=2", "Mine"))
    assert [abs(outcome["parameters"] / 20_000 - 1) < 0.25 for outcome in load_results("out")] == [True] * 3


def test_hybrid_with_plugin_trains_and_loads_without_source_file():
    Path("mine.py").write_text(PLUGIN_SOURCE)
    model = {"name": "blocks", "parameters": 9000, "mixers": ["mine.py:Mine", "self_attention"]}
    Path("text.txt").write_text("one two three four five\n" * 60)
    task, train = {"name": "text", "path": "text.txt"}, TINY_SPEC["train"] | {"lengths": 8}
    result = run_cli("run", write_spec(model=model, task=task, train=train), "--out", "out")
    assert result.exit_code == 0, result.output
    Path("mine.py").unlink()
    assert type(rnnbench.load("out").model.layers[0].mixer.cell).__name__ == "Mine"
