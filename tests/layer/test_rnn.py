import copy
import io
import json
import pickle
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rnnbench
from rnnbench.states import map_tensors, tensors_in
from tests.layer.helpers import as_step, assert_same_results, draw_masked_batch, run_rows

pytestmark = pytest.mark.filterwarnings("error:rnnbench.RNN")


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


class Elman(nn.Module):
    """It requires a state, and has no attribute that gives its size."""

    def __init__(self, input_size=3, hidden_size=4):
        super().__init__()
        self.linear = nn.Linear(input_size + hidden_size, hidden_size)

    def forward(self, x, state):
        return self.linear(torch.cat([x, state], 1)).tanh()


class LearnedStart(Elman):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.zeros(4))

    def forward(self, x, state=None):
        state = super().forward(x, self.start.expand(len(x), 4) if state is None else state)
        return 2 * state[:, :2], state


class StateMethod(Elman):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.rand(4))

    def init_hidden(self, batch_size):
        return {"hidden": self.start.expand(batch_size, 4), "total": torch.ones(batch_size, 4)}

    def forward(self, x, state, gain):
        hidden = super().forward(x, state["hidden"])
        return gain * state["total"], {"total": state["total"] + hidden, "hidden": hidden}


def run_loop(module, x):
    return run_rows(as_step(module), x, lambda: x.new_zeros(1, 4))


def assert_equals_loop(layer, x, is_compiled=True, tolerance=1e-4):
    assert_same_results(layer(x), run_loop(layer.cell, x), [x, *layer.parameters()], tolerance)
    assert layer.compiled == is_compiled


@pytest.fixture(scope="module")
def shared_layer():
    return rnnbench.RNN(Elman())


@pytest.fixture
def x():
    return torch.randn(3, 5, 3, requires_grad=True)


def test_lstm_cell_with_masks_and_a_state_equals_its_loop():
    cell, (x, lengths, resets) = nn.LSTMCell(3, 4), draw_masked_batch()
    state, layer = tuple(torch.randn(5, 4, requires_grad=True) for _ in range(2)), rnnbench.RNN(cell)
    expected = run_rows(as_step(cell), x, lambda: None, state, lengths, resets)
    assert_same_results(layer(x, state, lengths=lengths, resets=resets), expected, [x, *state, *cell.parameters()])
    assert layer.compiled


@pytest.mark.parametrize("cls", [LearnedStart, StateMethod])
def test_reset_restores_a_learned_initial_state(cls):
    cell, (x, lengths, resets) = cls(), draw_masked_batch()
    keywords, initial = ({"gain": 3}, partial(cell.init_hidden, 1)) if cls is StateMethod else ({}, lambda: None)
    layer = rnnbench.RNN(cell, **keywords)
    y, state = layer(x, lengths=lengths, resets=resets)
    expected = run_rows(partial(cell, **keywords), x, initial, None, lengths, resets)
    state = [state["total"], state["hidden"]] if cls is StateMethod else state
    assert_same_results((y, state), expected, [x, *cell.parameters()])
    assert layer.compiled


def test_builtin_by_name_continues_from_its_state():
    layer, (x, lengths, resets) = rnnbench.RNN("mingru", input_size=3, hidden=6), draw_masked_batch()
    initial = partial(layer.cell.initial_state, length=7, generator=None)
    state = map_tensors(torch.rand_like, initial(5))
    expected = run_rows(layer.cell, x, partial(initial, 1), state, lengths, resets)
    assert_same_results(layer(x, state, lengths, resets), expected, [x, *layer.parameters()])
    assert layer.compiled


def test_growing_state_gives_outputs_and_no_state():
    class RunningMean(rnnbench.Cell):
        gains_by_compiling = False

        def initial_state(self, batch, length, generator):
            return torch.zeros(batch, 0, 3)

        def forward(self, x, history):
            history = torch.cat([history, x[:, None]], 1)
            return history.mean(1), history

    cell, (x, lengths, resets) = RunningMean(3), draw_masked_batch()
    with pytest.warns(UserWarning, match="returns None as its state"):
        y, state = rnnbench.RNN(cell)(x, lengths=lengths, resets=resets)
    initial = partial(cell.initial_state, 1, 7, None)
    rows = [run_rows(cell, x[[row]], initial, None, lengths[[row]], resets[[row]])[0] for row in range(5)]
    assert_same_results(y, torch.cat(rows), [x])
    assert state is None


def test_zero_length_sequence_preserves_state(shared_layer):
    state = torch.rand(2, 4)
    y, last_state = shared_layer(torch.randn(2, 1, 3), state, lengths=[0, 1])
    assert y[0].count_nonzero() == 0 and torch.equal(last_state[0], state[0])


def test_ambiguous_pair_needs_returns(x):
    class Ambiguous(nn.Module):
        def forward(self, x, state=None):
            total = x + sum(tensors_in(state))
            return total.tanh(), total

    with pytest.raises(rnnbench.InputError, match="Set returns"):
        rnnbench.RNN(Ambiguous())(x)
    torch.testing.assert_close(rnnbench.RNN(Ambiguous(), returns="output_and_state")(x)[0], x.cumsum(1).tanh())


def test_copies_and_pickles_have_their_own_weights(shared_layer, x):
    assert_equals_loop(shared_layer, x)
    assert list(shared_layer.state_dict()) == ["cell.linear.weight", "cell.linear.bias"]
    torch.save(shared_layer, buffer := io.BytesIO())
    for clone in (copy.deepcopy(shared_layer), torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)):
        clone.load_state_dict(rnnbench.RNN(Elman()).state_dict())
        assert_equals_loop(clone, x)


def test_gradients_accumulate_and_outputs_change_in_place(shared_layer, x):
    shared_layer.zero_grad()
    for _ in range(2):
        shared_layer(x)[0].relu_().sum().backward()
    (expected,) = torch.autograd.grad(run_loop(shared_layer.cell, x)[0].relu().sum(), shared_layer.cell.linear.weight)
    torch.testing.assert_close(shared_layer.cell.linear.weight.grad, 2 * expected)


def test_frozen_replaced_and_parametrized_weights(x):
    layer = rnnbench.RNN(Elman())
    layer.cell.linear.weight.requires_grad_(False)
    assert_equals_loop(layer, x)
    layer.cell.linear.weight = nn.Parameter(torch.randn(4, 7))
    nn.utils.parametrizations.weight_norm(layer.cell.linear)
    assert_equals_loop(layer, x)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_runs_compiled_without_autograd(shared_layer, x, context):
    with context():
        y = shared_layer(2 * x)[0]
    torch.testing.assert_close(y, run_loop(shared_layer.cell, 2 * x)[0])
    assert shared_layer.compiled and not y.requires_grad


def test_runs_under_activation_checkpointing(x):
    layer = rnnbench.RNN(Elman())
    actual = checkpoint(lambda x: layer(x.sin())[0].cos(), x, use_reentrant=False)
    assert_same_results(actual, run_loop(layer.cell, x.sin())[0].cos(), [x, *layer.parameters()])
    assert layer.compiled


def test_float64_warns_once(x):
    layer = rnnbench.RNN(Elman()).to(torch.float64)
    with pytest.warns(UserWarning, match="float64") as records:
        for _ in range(2):
            assert_equals_loop(layer, x.double(), is_compiled=False, tolerance=1e-12)
    assert len(records) == 1


def test_autocast_runs_eagerly(x):
    layer = rnnbench.RNN(Elman())
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast"):
        assert_equals_loop(layer, x, is_compiled=False, tolerance=0.03)


def test_higher_derivatives_through_two_calls(x):
    layer = rnnbench.RNN(Elman())

    def differentiate_twice(y):
        for _ in range(2):
            gradients = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()], create_graph=True)
            y = torch.cat([gradient.flatten() for gradient in gradients]).tanh()
        return y

    first, state = layer(x[:, :2])
    with pytest.warns(UserWarning, match="create_graph") as records:
        actual = differentiate_twice(torch.cat([first, layer(x[:, 2:], state)[0]], 1) / 9)
    expected = differentiate_twice(run_loop(layer.cell, x)[0] / 9)
    assert_same_results(actual, expected, [x, *layer.parameters()], 1e-3)
    assert len(records) == 1


def test_transforms_and_functional_calls_run_eagerly(x):
    layer = rnnbench.RNN(Elman())
    weights = {name: weight * 1 for name, weight in layer.named_parameters()}
    with pytest.warns(UserWarning, match="torch.func"):
        gradient = torch.func.grad(lambda x: layer(x)[0].sum())(x)
        actual = torch.func.functional_call(layer, weights, x)
    expected = run_loop(layer.cell, x)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected[0].sum(), x, retain_graph=True)[0])
    assert_same_results(actual, expected, [x, *layer.parameters()])


def test_vmap_over_stacked_weights_gives_each_member_its_result(x):
    layers = [rnnbench.RNN(LearnedStart()) for _ in range(2)]
    weights = torch.func.stack_module_state(layers)[0]
    with pytest.warns(UserWarning, match="torch.func"):
        actual = torch.func.vmap(lambda weights: torch.func.functional_call(layers[0], weights, x)[0])(weights)
    torch.testing.assert_close(actual, torch.stack([run_rows(layer.cell, x, lambda: None)[0] for layer in layers]))


def test_lazy_module_is_initialized_by_the_first_call(x):
    cell = Elman()
    cell.linear, cell.hidden_size = nn.LazyLinear(4), 4
    assert_equals_loop(rnnbench.RNN(cell), x)


def test_hook_that_is_added_later_runs_at_each_step(shared_layer, x):
    shared_layer(x)
    calls = []
    with shared_layer.cell.register_forward_hook(lambda *_: calls.append(1)), pytest.warns(UserWarning, match="hook"):
        shared_layer(x)
    assert len(calls) == x.shape[1]
    assert_equals_loop(shared_layer, x)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random], ids=["torch", "python"])
def test_random_step_draws_what_its_loop_draws(x, draw):
    class Noisy(Elman):
        def forward(self, x, state):
            return super().forward(x, state) * draw()

    layer, results = rnnbench.RNN(Noisy()), []
    with pytest.warns(UserWarning, match="random numbers"):
        for run in (layer, partial(run_loop, layer.cell)):
            torch.manual_seed(1)
            random.seed(1)
            results.append(run(x[:1])[0])
    torch.testing.assert_close(*results)


GLOBAL_VALUES = {"gain": 1.0, "gradient_gain": 1.0, "start": 0.0}


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * GLOBAL_VALUES["gradient_gain"]


def test_changed_python_values_take_effect_at_the_next_call(x, monkeypatch):
    closure_gain, array = 1.0, np.ones(4, dtype=np.float32)

    class Reader(Elman):
        activation = staticmethod(torch.tanh)

        def forward(self, x, state=None):
            state = torch.full((len(x), 4), GLOBAL_VALUES["start"]) if state is None else state
            gain = GLOBAL_VALUES["gain"] * closure_gain * torch.tensor(array)
            return self.activation(gain * ScaleGradient.apply(super().forward(x, state)))

    def assert_current():
        expected = run_rows(as_step(layer.cell), x, lambda: None)
        assert_same_results(layer(x), expected, [x, *layer.parameters()])
        assert layer.compiled

    layer = rnnbench.RNN(Reader())
    assert_current()
    closure_gain = 1.5
    assert_current()
    array[1] = 2
    assert_current()
    Reader.activation = staticmethod(torch.sin)
    assert_current()
    for name in GLOBAL_VALUES:
        monkeypatch.setitem(GLOBAL_VALUES, name, 0.5)
        assert_current()


def test_changing_value_runs_eagerly_until_it_repeats(x, monkeypatch):
    class Annealed(Elman):
        def forward(self, x, state):
            return super().forward(x, state) * GLOBAL_VALUES["gain"]

    monkeypatch.setattr("rnnbench.layer.dispatch.MAX_IMMEDIATE_VARIANTS", 1)
    monkeypatch.setattr("rnnbench.layer.dispatch.MIN_RECURRENCES", 2)
    layer = rnnbench.RNN(Annealed())
    with pytest.warns(UserWarning, match="keeps changing") as records:
        for gain, is_compiled in ((1.0, True), (0.9, False), (0.8, False), (0.8, True), (1.0, True)):
            monkeypatch.setitem(GLOBAL_VALUES, "gain", gain)
            assert_equals_loop(layer, x, is_compiled)
    assert len(records) == 1
    y = layer(x)[0]
    monkeypatch.setitem(GLOBAL_VALUES, "gain", 0.7)
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x: layer(x[0]), r"\(batch, time, features\)"),
        (lambda layer, x: layer(x[:, :0]), "at least one step"),
        (lambda layer, x: layer(x, lengths=[1, 2, 6]), "between 0 and the 5 steps of x, not 6"),
        (lambda layer, x: layer(x, lengths=[1.0, 2.0, 3.0]), "lengths must be 3 integers"),
        (lambda layer, x: layer(x, resets=torch.ones(5, 3)), r"resets must have the shape"),
        (lambda layer, x: layer(x, resets=x[..., 0]), "resets must hold booleans"),
        (lambda layer, x: layer(x, torch.zeros(1, 3, 4)), r"state has tensors of shapes \[\(1, 3, 4\)\]"),
        (lambda layer, x: layer(x, torch.tensor([1, 2, 3])), "Pass lengths by keyword"),
        (lambda layer, x: layer(x.transpose(0, 1), lengths=[1, 2, 3]), r"\(batch, time, features\) = \(5, 3"),
        (lambda layer, x: rnnbench.RNN(Elman(), batch_first=True), "batch_first is not an argument"),
        (lambda layer, x: rnnbench.RNN(nn.GRUCell(2, 4))(x), "inconsistent input_size"),
        (lambda layer, x: rnnbench.RNN(nn.GRU(3, 4)), "computes one step"),
        (lambda layer, x: rnnbench.RNN(nn.GRUCell), "not the class GRUCell"),
        (lambda layer, x: rnnbench.RNN(Elman(), returns="output"), "returns must be"),
        (lambda layer, x: rnnbench.RNN("gru"), "input_size must be"),
        (lambda layer, x: rnnbench.RNN("gruu", 3), "Did you mean 'gru'"),
        (lambda layer, x: rnnbench.RNN("gru", 3, hiden=4), "hiden: unknown key. Did you mean 'hidden'"),
        (lambda layer, x: rnnbench.RNN("gru", 3, hidden=0), "hidden: .*greater than 0"),
    ],
)
def test_invalid_argument_is_named(shared_layer, x, call, message):
    with pytest.raises(rnnbench.InputError, match=message):
        call(shared_layer, x)


FRESH_PROCESS = """
import json, pickle, random, sys, threading
import numpy, torch

def read_settings():
    generators = pickle.dumps([torch.get_rng_state().numpy(), random.getstate(), numpy.random.get_state()])
    return torch.get_num_threads(), threading.active_count(), sys.float_info.min / 2 == 0, generators

torch.set_num_threads(2)
layer_bytes, x = sys.stdin.buffer.read(), torch.ones(40, 5, 3)
settings = read_settings()
layer = pickle.loads(layer_bytes)
layer(x)[0].sum().backward()
from rnnbench.execution.devices import disable_malloc_trimming
is_unchanged = read_settings() == settings and not disable_malloc_trimming.cache_info().misses
print(json.dumps([layer.compiled, is_unchanged, layer(x)[0][0].tolist(), list(sys.modules)]))
"""


@pytest.mark.integration
def test_new_process_loads_a_layer_and_keeps_its_settings():
    layer = rnnbench.RNN(nn.RNNCell(3, 4))
    command = [sys.executable, "-c", f"import rnnbench; rnnbench.RNN{FRESH_PROCESS}"]
    stdout = subprocess.run(command, input=pickle.dumps(layer), capture_output=True, check=True).stdout
    is_compiled, is_unchanged, y, modules = json.loads(stdout)
    assert is_compiled and is_unchanged
    torch.testing.assert_close(torch.tensor(y), run_loop(layer.cell, torch.ones(1, 5, 3))[0][0])
    assert not {"matplotlib", "tensorboard", "typer", "rich", "rnnbench.cli", "rnnbench.report"} & set(modules)


def test_runs_inside_torch_compile(shared_layer, x):
    def run_model(x):
        return shared_layer(x.sin())[0].cos()

    expected = run_loop(shared_layer.cell, x.sin())[0].cos()
    assert_same_results(torch.compile(run_model, backend="eager")(x), expected, [x, *shared_layer.parameters()])
    assert shared_layer.compiled


def test_runs_inside_distributed_data_parallel(x, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        layer = rnnbench.RNN(Elman())
        model = nn.parallel.DistributedDataParallel(layer)
        for _ in range(2):
            model(x)[0].sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    (expected,) = torch.autograd.grad(run_loop(layer.cell, x)[0].sum(), layer.cell.linear.weight)
    torch.testing.assert_close(layer.cell.linear.weight.grad, 2 * expected)
    assert layer.compiled
