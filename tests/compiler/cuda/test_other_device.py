"""Cells whose weights are not on the CPU, on a simulated device, and launches through a mock of the CUDA driver."""

import ctypes
import re
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rnnbench.compiler.cuda import driver
from rnnbench.compiler.cuda.backend import get_device_backend
from rnnbench.compiler.cuda.codegen import DeviceModule
from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.scan import Scan
from tests.compiler.cuda.checks import SMALL_BLOCK, run_kernels
from tests.compiler.test_operations import make_random, run_eager

DEVICE = torch.device("meta")
"""It stands for a GPU, since a build of PyTorch without CUDA cannot differentiate tensors that claim to be there."""


class DeviceTensor(torch.Tensor):
    """Its elements are in `host`, but like a CUDA tensor it cannot be combined with a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        options = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = cls._make_wrapper_subclass(cls, host.shape, device=DEVICE, **options)
        tensor.host = host
        return tensor

    def data_ptr(self):
        return self.host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run_on_device(op, args, kwargs or {})


def run_on_device(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    has_device_operand = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    if has_device_operand and any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{op} has operands on two devices")
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    result = op(*host_args, **host_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    if kwargs.get("device", DEVICE if has_device_operand else None) != DEVICE:
        return result
    return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, DeviceTensor, result))


class SimulatedDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run_on_device(op, args, kwargs or {})


def make_step(cell, table):
    def step(inputs, state):
        (x,), (hidden, memory, history) = inputs, state
        hidden, memory = cell(x * torch.arange(3, device=x.device) + table[x.argmax(1)], (hidden, memory))
        history = torch.cat([history, hidden[:, None] * torch.ones(4).to(table.device)], 1)
        return [(history.mean(1) @ table.T.repeat(2, 1)[:4]).relu()], [hidden, memory, history]

    return step


def test_a_step_with_weights_on_another_device_is_traced_verified_and_run():
    def compute_results(device, run):
        torch.manual_seed(0)
        cell = torch.nn.LSTMCell(3, 4)
        for name, weight in list(cell.named_parameters()):
            setattr(cell, name, torch.nn.Parameter(weight.detach().to(device)))
        shapes = [(3, 3), (2, 5, 3), (2, 4), (2, 4), (2, 1, 4)]
        table, x, *state = (make_random(*shape).detach().to(device).requires_grad_() for shape in shapes)
        results = run(make_step(cell, table), [x], state)
        gradients = torch.autograd.grad(sum(result.sum() for result in results), [table, x, *state, *cell.parameters()])
        assert {tensor.device for tensor in (*results, *gradients)} == {torch.device(device)}
        return tree_map(torch.Tensor.cpu, (results, gradients))

    with SimulatedDevice():
        actual = compute_results(DEVICE, lambda step, inputs, state: run_kernels(Scan(step), inputs, state))
    torch.testing.assert_close(actual, compute_results("cpu", run_eager))


class MockDriver:
    def __init__(self, failing_function=None):
        self.calls, self.failing_function = {}, failing_function

    def __getattr__(self, name):
        def record_call(*arguments):
            self.calls[name] = arguments
            if name == "cuLaunchKernel":
                parameter_count = len(re.findall(rb"\.param \.[ub]64", self.calls["cuModuleLoadData"][1]))
                pointers = ctypes.cast(arguments[9], ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
                self.launch_arguments = [pointers[index][0] for index in range(parameter_count)]
            return 701 if name == self.failing_function else 0

        return record_call


def test_a_launch_passes_its_sizes_stream_and_arguments_to_the_driver(monkeypatch):
    monkeypatch.setattr(driver, "_load_library", lambda: library)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=2**40))
    for name in ("_get_primary_context", "_load_function"):  # so that no handle of the mock is cached
        monkeypatch.setattr(driver, name, getattr(driver, name).__wrapped__)
    scan, library = Scan(lambda inputs, state: ([inputs[0] + state[0]], [inputs[0]])), MockDriver()
    segment = scan.prepare_segment([make_random(2, 3, 5)], [make_random(2, 5)], SMALL_BLOCK)
    kernel = segment.compiled.executable.program.kernels[0]
    loaded, arguments = (
        driver.DeviceKernel(kernel, 0, 90),
        [2**40 + index for index in range(len(DeviceModule(kernel, 90).parameters))],
    )
    loaded.launch(arguments, 5, 3, 640)
    assert [value.value for value in library.calls["cuLaunchKernel"][1:9]] == [5, 1, 1, 37, 1, 1, 640, 2**40]
    assert library.launch_arguments == arguments and library.calls["cuFuncSetAttribute"][1:] == (8, 48 * 1024)
    library = MockDriver(failing_function="cuCtxPushCurrent_v2")
    with pytest.raises(RuntimeError, match="cuCtxPushCurrent_v2 failed with CUDA error 701"):
        loaded.launch(arguments, 5, 3, 640)


def test_an_old_gpu_is_unsupported(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: SimpleNamespace(major=7, minor=0, name="V100")
    )
    with pytest.raises(Unsupported, match=r"capability 7\.5, and V100 has 7\.0"):
        get_device_backend.__wrapped__(0)
