"""PyTorch's own CUDA operators, as trials use them: their precision, and the memory of attention masks."""

import copy

import pytest
import torch

from rnnbench.execution.devices import use_torch_settings
from rnnbench.models.self_attention import attend


def compute_relative_error(actual, expected):
    return float((actual.detach().cpu() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize("module_class", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_cudnn_computes_in_float32(module_class):
    """TF32 would give an error near 3e-4."""
    torch.manual_seed(0)
    module, x = module_class(256, 256), torch.randn(16, 64, 256)
    expected = copy.deepcopy(module).double()(x.double())[0]
    with use_torch_settings():
        assert compute_relative_error(module.cuda()(x.cuda())[0], expected) < 2e-5


@pytest.mark.parametrize("step_count", [2048, 2047])
def test_alibi_stores_no_square_mask(step_count):
    def compute_results(inputs):
        output = attend(*(tensor.requires_grad_() for tensor in inputs), "alibi")
        return output, *torch.autograd.grad(output.sin().sum(), inputs)

    torch.manual_seed(0)
    inputs = [torch.randn(1, 4, step_count, 16) for _ in range(3)]
    torch.cuda.reset_peak_memory_stats()
    start_bytes = torch.cuda.memory_allocated()
    with use_torch_settings():
        results = compute_results([tensor.cuda() for tensor in inputs])
    assert torch.cuda.max_memory_allocated() - start_bytes < step_count**2 * 4  # the mask of one head
    for actual, expected in zip(results, compute_results([tensor.double() for tensor in inputs]), strict=True):
        assert compute_relative_error(actual, expected) < 1e-4
