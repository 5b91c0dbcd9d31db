"""Every cell nested in every wrapper keeps the behaviour of its hooks."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnbench import Cell, InputError, Refused, Steps, as_model
from rnnbench.data.streams import stream
from rnnbench.model import refill, tensors_in
from rnnbench.network import Network
from rnnbench.parts import MODELS, TASKS
from rnnbench.plugins import registry
from rnnbench.training.objective import compute_objective

MODEL_CLASSES = {name: MODELS.read_part(name).kind for name in registry.MODELS}
CELLS = [name for name, cls in MODEL_CLASSES.items() if issubclass(cls, Cell)]
HARD = {"name": "memory", "addressing": "hard", "estimator": "reinforce"}
WRAPPERS = [
    {"name": name, "key": key}
    for name, cls in MODEL_CLASSES.items()
    for key in ("controller", "cell", "encoder", "decoder")
    if key in cls.Options.model_fields
] + [{"name": "encoder_decoder", "key": "decoder", "context": "attention"}]
WRAPPERS += [{"name": f"own.py:{name}", "key": "inner"} for name in ("InTuple", "InDict")]
PLUGIN_SOURCE = """
import pydantic, torch, rnnbench

class InTuple(rnnbench.Cell):
    class Options(rnnbench.Options):
        inner: rnnbench.CellPart = pydantic.Field("gru")
        hidden: int = 4
    def __init__(self, inputs, options):
        inner = options.inner.build(inputs, hidden=options.hidden)
        super().__init__(inner.outputs)
        self.inner = inner
    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, 2), self.inner.initial_state(batch, length, generator)
    def forward(self, x, state):
        output, inner = self.inner(x, state[1])
        return output, (state[0] + 1, inner)

class InDict(InTuple):
    def initial_state(self, batch, length, generator):
        return {"inner": self.inner.initial_state(batch, length, generator)}
    def forward(self, x, state):
        output, inner = self.inner(x, state["inner"])
        return output, {"inner": inner}

class Hides(InTuple):
    def initial_state(self, batch, length, generator):
        return list(self.inner.initial_state(batch, length, generator))

class Counts(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(1)
    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, 1)
    def start(self, steps):
        return steps.given[:, None].float()
    def carry(self, state, window):
        return 0 * state - 7
    def forward(self, x, state):
        return state, state
"""


@pytest.fixture(autouse=True)
def plugin_file():
    Path("own.py").write_text(PLUGIN_SOURCE)


def build_nested_model(wrapper, cell):
    options = {key: value for key, value in wrapper.items() if key != "key"}
    return as_model(MODELS.read_part(options | {"hidden": 4, wrapper["key"]: cell}).build(3))


def make_steps(carried=None):
    x = torch.randn(2, 6, 3, generator=stream(0))
    return Steps(x, torch.tensor([6, 6]), torch.tensor([4, 3]), stream(1), carried=carried)


def capture_initial_state(model, cls, *arguments):
    """Return the output of `model`, and the state passed to the first step of its innermost `cls` cell."""
    calls = []
    cells = [module for module in model.modules() if type(module).__name__ == cls.__name__]
    hooks = [cell.register_forward_pre_hook(lambda cell, args: calls.append((cell, args[1]))) for cell in cells]
    output = model(make_steps(*arguments))
    for hook in hooks:
        hook.remove()
    return output, next(state for cell, state in calls if cell is cells[-1])


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=lambda wrapper: "-".join(wrapper.values()))
@pytest.mark.integration
def test_every_wrapper_delegates_hooks_of_every_cell(wrapper):
    for cell in [*CELLS, HARD, "own.py:Counts"]:
        try:
            model = build_nested_model(wrapper, cell)
        except Refused:
            assert wrapper["name"] == "attention"
            continue
        if wrapper["name"] == "growing":  # its own slots would make more to carry with each window
            model.gates.bias.data[0] = -100
        cls = MODELS.read_part(cell).kind
        output, state = capture_initial_state(model, cls)
        assert output.features.isfinite().all()
        assert (output.log_prob is not None) == (cell is HARD)
        if cell == "tape":
            assert state.jump.tolist() == [4, 3]
        if cell == "own.py:Counts":
            assert state.flatten().tolist() == [4, 3]
        if output.carry:
            next_output, state = capture_initial_state(model, cls, output.carry())
            if cell == "own.py:Counts":
                torch.testing.assert_close(state, torch.full((2, 1), -7.0))
            assert [tensor.shape for tensor in next_output.carry()] == [tensor.shape for tensor in output.carry()]


def test_hooks_propagate_through_two_wrappers():
    model = build_nested_model({"name": "ntm", "key": "controller"}, {"name": "stack", "controller": "tape"})
    assert capture_initial_state(model, MODEL_CLASSES["tape"])[1].jump.tolist() == [4, 3]


def test_plugin_wrapper_sizes_nested_memory_per_example():
    model, x = build_nested_model(WRAPPERS[-1], "ntm"), torch.randn(2, 30, 3, generator=stream(0))
    lengths = torch.tensor([30, 5])
    output = model(Steps(x, lengths, lengths, stream(1)))
    assert [state["inner"].memory.shape[-1] for state in output.state] == [40, 20]


def test_unlocatable_nested_state_raises_input_error():
    with pytest.raises(InputError, match="field called 'inner'"):
        build_nested_model({"name": "own.py:Hides", "key": "inner"}, "tape")(make_steps())


def test_multilingual_encoder_propagates_bonus_and_trees():
    task = TASKS.read_part("translation").build()
    encoder = {"name": "recursive", "tree": "learned"}
    network = Network(MODELS.read_part({"name": "encoder_decoder", "hidden": 8, "encoder": encoder}), task)
    entropies = []
    for encoder_model in network.model.encoders:
        encoder_model.parser.register_forward_hook(lambda module, args, parse: entropies.append(parse.entropy))
    length = next(length for length in range(5, 50) if not task.refusal(length))
    batch = task.draw(8, length, stream(0))
    output = compute_objective(network, batch, stream(1), progress=0).prediction.model
    assert len(entropies) > 1
    torch.testing.assert_close(output.bonus, 0.06 * torch.cat(entropies).mean())
    assert [(len(tree.heights) + 1) // 2 for tree in output.trees] == task.input_lengths(batch).tolist() * 4


@dataclass(frozen=True, slots=True)
class Pair:
    left: object
    right: object


def build_state_strategy(leaf):
    return st.recursive(
        leaf,
        lambda part: (
            st.tuples(part, part)
            | st.lists(part, max_size=2)
            | st.builds(Pair, part, part)
            | st.dictionaries(st.sampled_from("ab"), part)
        ),
    )


@given(build_state_strategy(st.none() | st.integers(1, 9).map(torch.tensor)))
def test_refill_inverts_flattening(state):
    negated = refill(state, (-tensor for tensor in tensors_in(state)))
    assert repr(negated) == repr(state).replace("tensor(", "tensor(-")
