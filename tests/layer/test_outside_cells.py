from functools import partial
from importlib.util import find_spec

import pytest
import torch

import rnnbench
from benchmarks.layer_cells import OUTSIDE_CELLS
from rnnbench.states import map_tensors, tensors_in
from tests.layer.helpers import assert_same_results, draw_masked_batch, run_rows


@pytest.mark.parametrize("cell", OUTSIDE_CELLS, ids=lambda cell: f"{cell.package}-{cell.name}")
def test_matches_outside_code_in_its_own_loop(cell):
    if not find_spec(cell.package):
        pytest.skip(f"needs {cell.package}: run `make peers`")
    torch.manual_seed(0)
    module, (x, lengths, resets) = cell.build(3, 8), draw_masked_batch()
    state = map_tensors(lambda zeros: torch.rand_like(zeros, requires_grad=True), cell.build_zeros(len(x), 8))
    layer = rnnbench.RNN(module, **cell.keywords)
    for arguments in ({"lengths": lengths}, {"state": state, "lengths": lengths, "resets": resets}):
        expected = run_rows(partial(cell.run_step, module), x, partial(cell.build_zeros, 1, 8), **arguments)
        assert_same_results(layer(x, **arguments), expected, [x, *tensors_in(state), *module.parameters()], 1e-3)
        assert layer.compiled
