from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench.parts import CELLS, MODELS
from tests.helpers import list_trials, run_cli, skip_reports, write_spec

SOURCE = """
import torch
from torch import nn

class Leaky(nn.Module):
    def __init__(self, width, leak=0.5):
        super().__init__()
        self.linear, self.leak = nn.Linear(width, width), leak

    def forward(self, x, state):
        state = self.leak * state + self.linear(x)
        return state.tanh(), state

class Cumulative(nn.Module):
    def __init__(self, width, hidden_size=8):
        super().__init__()

    def forward(self, x, state=None):
        return x.cumsum(1)
"""


def test_torch_cell_trains_within_a_budget_and_loads(monkeypatch):
    skip_reports(monkeypatch)
    assert (
        run_cli("run", write_spec(model={"name": "torch.nn:LSTMCell", "parameters": 3000}), "--out", "out").exit_code
        == 0
    )
    network = rnnbench.load(*list_trials("out"))
    (cell,) = [module for module in network.modules() if isinstance(module, torch.nn.LSTMCell)]
    assert cell.hidden_size != 64 and sum(map(torch.numel, network.parameters())) == pytest.approx(3000, rel=0.1)


def test_torch_cell_computes_the_builtin_equations():
    wrapped, builtin = (MODELS.read_part({"name": name, "hidden": 4}).build(3) for name in ("torch.nn:GRUCell", "gru"))
    weights = [*builtin.parameters()]
    torch.nn.utils.vector_to_parameters(
        torch.cat([weights[index].flatten() for index in (0, 2, 1, 3)]), wrapped.parameters()
    )
    x = torch.randn(2, 3, dtype=torch.float64)
    torch.testing.assert_close(*(cell.double()(x, cell.initial_state(2, 1, None))[0] for cell in (wrapped, builtin)))


@pytest.mark.parametrize(
    "model",
    [
        {"name": "ntm", "hidden": 8, "controller": "torch.nn:GRUCell"},
        {"name": "blocks", "hidden": 8, "mixer": {"name": "cells.py:Leaky", "leak": 0.25}},
    ],
    ids=["controller", "mixer"],
)
def test_step_module_nests_and_inherits_hidden(model):
    Path("cells.py").write_text(SOURCE)
    cells = [module for module in MODELS.read_part(model).build(8).modules() if hasattr(module, "convention")]
    assert cells and all(cell.outputs == 8 and getattr(cell.module, "leak", 0.25) == 0.25 for cell in cells)


def test_module_of_one_width_passes_check():
    Path("cells.py").write_text(SOURCE)
    assert run_cli("check", "cells.py:Leaky").exit_code == 0


@pytest.mark.parametrize("model", ["cells.py:Cumulative", {"name": "torch.nn:GRU", "hidden_size": 64}])
def test_sequence_layer_with_an_optional_state_stays_a_model(model):
    Path("cells.py").write_text(SOURCE)
    assert issubclass(MODELS.read_part(model).kind, rnnbench.Model)


def test_module_without_a_state_is_not_a_cell():
    with pytest.raises(ValueError, match=r"forward\(x, state\)"):
        CELLS.read_part("torch.nn:Linear")
