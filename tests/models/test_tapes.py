"""Multiple tapes, and the `blur_penalty` and `test_sharpening` options."""

import pytest
import torch

from rnnbench.data.streams import stream
from tests.helpers import (
    assert_compiled_equals_eager,
    assert_matches_equations,
    build_double_cell,
    build_perturbed_network,
    draw_inputs,
    run_cell,
    run_controller,
)

SLOTS, WIDTH, TAPES = 9, 2, 3
OPTIONS = {"name": "tape", "controller": "feedforward", "hidden": 5, "slots": SLOTS, "width": WIDTH, "tapes": TAPES}


@pytest.mark.parametrize(("training", "power"), [(True, 1), (False, 2)])
def test_tapes_move_independently_and_sharpen_only_in_evaluation(training, power):
    cell = build_double_cell(**OPTIONS, test_sharpening=2).train(training)

    def run_reference(_, xs):
        tapes = [[torch.zeros(WIDTH).double()] * SLOTS] * TAPES
        for x in xs:
            h = run_controller(cell, read := torch.cat([tape[0] for tape in tapes]), x)
            for k in range(TAPES):
                tape = [cell.write(h).tanh().view(TAPES, WIDTH)[k], *tapes[k][1:]]
                probabilities = cell.move(h).view(TAPES, 5)[k].softmax(0) ** power
                moves = list(zip(probabilities / probabilities.sum(), (0, 1, -1, 4, -4), strict=True))
                tapes[k] = [sum(p * tape[(j + d) % SLOTS] for p, d in moves) for j in range(SLOTS)]
            yield torch.cat([h, read])

    assert_matches_equations(cell, run_reference)


def test_blur_penalty_equals_gini_impurity_of_moves():
    cell = build_double_cell(**OPTIONS, blur_penalty=0.1)
    with torch.no_grad():
        cell.move.weight.zero_()
        cell.move.bias.copy_(torch.tensor([1, 0, 0, 0, 0, 1, 1, 0, 0, 0, 1, 1, 1, 1, 1]).log())
    assert run_cell(cell, draw_inputs()).auxiliary_losses["blur"].item() == pytest.approx(0.1 * (0 + 1 / 2 + 4 / 5) / 3)
    assert not run_cell(build_double_cell(**OPTIONS), draw_inputs()).auxiliary_losses


def test_multiple_tapes_compile():
    model = {"name": "tape", "tapes": 2, "width": 3, "blur_penalty": 0.1, "test_sharpening": 2}
    network = build_perturbed_network(model, "duplicate", computation_steps="n")
    assert_compiled_equals_eager(network)
    with torch.no_grad():
        assert_compiled_equals_eager(network.eval(), [(3, 5)])


def test_each_tape_has_separate_traces():
    cell = build_double_cell(**OPTIONS)
    before = cell.initial_state(2, 7, stream(0))
    after = cell(x := draw_inputs()[:, 0], before)[1]
    traces = cell.traces(x, before, after)
    assert traces["moves 3, by stay/+1/-1/+n/-n"].equal(after.actions[:, 10:])
    assert traces["tape 2, by slot from the head"].equal(after.memory[..., 2:4])
