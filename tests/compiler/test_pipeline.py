"""The stages that the pipeline prints, and the checks on what reaches native code."""

import llvmlite.binding as llvm
import pytest
import torch

from rnnbench.compiler.backend import RunOptions
from rnnbench.compiler.cpu.backend import CpuBackend
from rnnbench.compiler.errors import Miscompiled
from rnnbench.compiler.frontend.verification import require_equal_results
from rnnbench.compiler.scan import Scan

INPUTS, STATE = [torch.ones(2, 3, 5)], [torch.zeros(2, 5)]


def make_scan(weight):
    return Scan(lambda inputs, state: ([state[0] * 2], [(state[0] @ weight + inputs[0]).tanh()]))


@pytest.mark.parametrize(("stage", "expected"), [("graph", "[1, 5] = tanh(v"), ("loops", "forward nest 1: ")])
def test_dump_variable_prints_stage(stage, expected, monkeypatch, capsys):
    monkeypatch.setenv("RNNBENCH_DUMP", stage)
    make_scan(torch.eye(5)).prepare_segment(INPUTS, STATE, CpuBackend())
    output = capsys.readouterr().err
    assert expected in output and output.count("== ") == 1


def test_the_printed_ir_is_valid(monkeypatch, capsys):
    monkeypatch.setenv("RNNBENCH_DUMP", "ir")
    make_scan(torch.eye(5)).prepare_segment(INPUTS, STATE, CpuBackend())
    forward_module = capsys.readouterr().err.removeprefix("== ir").partition("\n}\n")[0] + "}"
    assert llvm.parse_assembly(forward_module).get_function("run").name == "run"


@pytest.mark.parametrize("replacement", [torch.eye(2), torch.eye(5).half()])
def test_weight_with_changed_shape_or_dtype_is_rejected(replacement):
    scan = make_scan(weight := torch.eye(5))
    segment = scan.prepare_segment(INPUTS, STATE, CpuBackend())
    weight.data = replacement
    with pytest.raises(ValueError, match=r"expects torch.float32 \(5, 5\) on cpu for a weight"):
        scan.run_segment(segment, INPUTS, STATE, RunOptions())


def make_iterated_step(iteration_count, factor):
    """The iteration is chaotic for most of [0, 1), and converges near zero."""

    def step(inputs, state):
        x = state[0]
        for _ in range(iteration_count):
            x = (factor * x * x).sin()
        return [inputs[0] + x], [x]

    return step


def test_verification_accepts_amplified_rounding_errors_and_rejects_a_wrong_step():
    arguments = [torch.ones(2, 50)], [torch.linspace(0, 1, 100).view(50, 2).T.requires_grad_()], [], [True]
    require_equal_results(make_iterated_step(20, 30), make_iterated_step(20, 30.00001), *arguments)

    def clamp_state(inputs, state):  # it differs only for a large state
        return make_iterated_step(1, 1)(inputs, [state[0].clamp(max=0.5)])

    with pytest.raises(Miscompiled):
        require_equal_results(make_iterated_step(1, 1), clamp_state, *arguments)
