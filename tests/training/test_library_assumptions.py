"""Assumptions about PyTorch: its Muon, the strides of attention masks, and the text of its memory errors."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from rnnbench.api.experiments import plan_run
from rnnbench.execution.memory import is_out_of_memory
from rnnbench.models import self_attention
from rnnbench.training.optimizers import make_optimizer
from tests.helpers import TINY_SPEC, run_cli, write_spec

PLUGINS = """
import torch
from torch import nn

import rnnbench


class Recurrent(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(outputs=6)
        self.input_weight = nn.Parameter(torch.randn(inputs, 6))
        self.recurrent = nn.Linear(6, 6)
        self.first_state = nn.Parameter(torch.randn(1, 6))
        self.table = nn.EmbeddingBag(5, 6)
        self.convolution = nn.Conv1d(6, 6, 2)

    def initial_state(self, batch, length, generator):
        return self.first_state.expand(batch, -1)

    def forward(self, x, state):
        state = (x @ self.input_weight + self.recurrent(state)).tanh()
        return state, state


class FixedWidth(Recurrent):
    def __init__(self, inputs, options):
        assert inputs == 3, "this cell is for parity"
        super().__init__(inputs, options)


class Layer(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.lstm = nn.LSTM(d_model, d_model, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Masked(Recurrent):
    def forward(self, x, state):
        return super().forward(x.masked_fill(x < 0, -1e40), state)
"""


@pytest.fixture(autouse=True)
def write_plugins(in_empty_directory):
    Path("plugins.py").write_text(PLUGINS)


def build_network_and_optimizer(model, task="reverse"):
    (trial,) = plan_run(TINY_SPEC | {"model": model, "task": task}, {"train.optimizer": "muon", "train.lr": 0.1}).trials
    trial.write_sources()
    setup = trial.load_setup()
    network = setup.build_network()
    return network, make_optimizer(network, setup.train)


def list_muon_parameters(model, task="reverse"):
    network, optimizer = build_network_and_optimizer(model, task)
    parameters = {parameter for group in optimizer.parts["muon"].param_groups for parameter in group["params"]}
    return [name for name, parameter in network.model.named_parameters() if parameter in parameters]


def compute_muon_step(gradient, lr):
    """Muon's first update in float64, from the Newton-Schulz polynomial applied to each singular value."""
    u, s, vh = torch.linalg.svd(gradient.double(), full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (-lr * 0.2 * max(gradient.shape[-2:]) ** 0.5 * (u * s.unsqueeze(-2)) @ vh).float()


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ({"name": "lstm", "hidden": 8}, "cell.layers.0.from_state.weight"),
        ({"name": "slstm", "hidden": 8, "heads": 2}, "cell.from_state"),
        ({"name": "memory", "hidden": 8}, "cell.key"),
    ],
    ids=["lstm", "slstm", "memory"],
)
def test_muon_orthogonalizes_each_head_in_float32(model, name):
    network, optimizer = build_network_and_optimizer(model)
    weight = network.model.get_parameter(name)
    initial_weight = weight.detach().clone()
    gradient = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    weight.grad = gradient.clone()
    optimizer.step()
    torch.testing.assert_close(weight - initial_weight, compute_muon_step(gradient, lr=0.1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("model", "task", "expected"),
    [
        ({"name": "lstm", "hidden": 8}, "reverse", ["from_state"]),
        ({"name": "lstm", "hidden": 8, "embedding": 4}, "reverse", ["from_input", "from_state"]),
        ({"name": "lstm", "hidden": 8}, "min", ["from_input", "from_state"]),
        # With 3 input channels, all four matrices have the same shape.
        ({"name": "rnn", "hidden": 3, "layers": 2}, "parity", ["from_state", "from_input", "from_state"]),
        ({"name": "bidirectional", "hidden": 4}, "parity", ["from_state", "from_state"]),
        ({"name": "feedforward"}, "parity", []),
    ],
)
def test_muon_leaves_only_the_projection_of_one_hot_symbols_to_adamw(model, task, expected):
    assert [name.split(".")[-2] for name in list_muon_parameters(model, task)] == expected


def test_muon_skips_a_plugins_embedding_bag_row_vector_and_convolution():
    assert list_muon_parameters("plugins.py:Recurrent") == ["cell.recurrent.weight"]


def test_muon_accepts_a_cell_that_is_built_for_only_one_input_width():
    assert list_muon_parameters("plugins.py:FixedWidth", "parity") == ["cell.recurrent.weight"]


def test_muon_takes_both_matrices_of_a_plain_layer_behind_its_input_projection():
    names = list_muon_parameters({"name": "plugins.py:Layer", "hidden": 4})
    assert [name.rpartition(".")[2] for name in names] == ["weight_ih_l0", "weight_hh_l0"]


def test_muon_has_its_own_revision_in_the_trial_identity():
    muon, adamw = (plan_run(TINY_SPEC, {"train.optimizer": name}).trials[0].planned for name in ("muon", "adamw"))
    assert muon.settings["train.optimizer.revision"] == 2 and "train.optimizer.revision" not in adamw.settings


class MaskRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.masks = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            self.masks.append(args[3])
            return args[0]
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("positions", "window", "time", "past"),
    [("alibi", None, 1001, 0), ("alibi", None, 1, 1000), ("none", 600, 1001, 0), ("rotary", None, 500, 501)],
)
def test_masks_off_the_cpu_are_aligned_and_linear_in_size(positions, window, time, past):
    """The condition is that of `aligned_tensor` in PyTorch's aten/src/ATen/native/transformers/attention.cpp."""
    queries, keys = (torch.empty(2, 3, count, 8, device="meta") for count in (time, past + time))
    with MaskRecorder() as recorder:
        self_attention.attend(queries, keys, keys, positions, window)
    assert sum(mask.shape[2] for mask in recorder.masks) == time
    for mask in recorder.masks:
        assert all(stride % 8 == 0 for stride in mask.stride()[:-1]) and mask.stride(-1) == 1
        assert mask.storage_offset() == 0 and mask.untyped_storage().nbytes() <= 3 * (2 * time + past + 8) * 4


@given(time=st.integers(1, 20), past=st.integers(0, 9), bias_heads=st.sampled_from([1, 3]))
def test_aligned_masks_give_the_outputs_and_gradients_of_a_dense_mask(time, past, bias_heads):
    generator, length = torch.Generator().manual_seed(time), past + time
    tensors = [torch.randn(2, 3, count, 4, generator=generator, requires_grad=True) for count in (time, length, length)]
    queries, keys, values = tensors
    bias = torch.randn(bias_heads, time + length - 1, generator=generator)
    mask = bias[:, torch.arange(time)[:, None] + torch.arange(length)]
    expected = (queries @ keys.mT / 2 + mask).softmax(-1) @ values
    actual = self_attention.attend_with_aligned_masks(queries, keys, values, bias)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), tensors) for output in (actual, expected)))


def test_a_scalar_overflow_in_a_cell_is_reported_with_its_own_message():
    result = run_cli("run", write_spec(model="plugins.py:Masked"))
    assert result.exit_code != 0 and "without overflow" in result.output and "memory" not in result.output


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda: torch.empty(2**40, 2**40), True),
        (lambda: torch.empty(0, 2**40, 2**40, 2**40), True),
        (lambda: torch.empty(2**60, dtype=torch.uint8), True),
        (lambda: torch.zeros(3, 2**70), True),
        (lambda: torch.zeros(1).expand(2**40, 2**40), True),
        (lambda: torch.zeros(1).repeat(2**70), True),
        (lambda: torch.arange(1e30), True),
        (lambda: torch.full((2,), 300, dtype=torch.int8), False),
        (lambda: torch.zeros(2).half().masked_fill(torch.ones(2).bool(), -1e9), False),
    ],
)
def test_only_an_overflowing_tensor_size_is_a_memory_error(operation, expected):
    with pytest.raises((RuntimeError, TypeError)) as raised:
        operation()
    assert is_out_of_memory(raised.value) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("the read head moved out of memory", False),
        ("stack overflow: push at depth 16", False),
    ],
)
def test_a_cells_error_about_its_external_memory_is_not_a_memory_error(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected
