"""The precision of the forget gate's gradient on long sequences."""

import torch
from torch.nn import functional as F

from rnnbench.models.self_attention import attend_with_forget_gate


def test_gate_bias_gradient_matches_float64_at_length_1024():
    queries, keys, values, upstream = torch.randn(4, 1, 4, 1024, 16, generator=torch.Generator().manual_seed(0))

    def compute_bias_gradient(dtype):
        bias = torch.zeros(1, 4, 1, 1, dtype=dtype, requires_grad=True)
        gated_keys = torch.cat([keys.to(dtype), F.logsigmoid(bias).expand(1, 4, 1024, 1)], -1)
        output = attend_with_forget_gate(queries.to(dtype), gated_keys, values.to(dtype), "none", None)
        return torch.autograd.grad(output, bias, upstream.to(dtype))[0]

    actual, expected = map(compute_bias_gradient, (torch.float32, torch.float64))
    assert (actual - expected).norm() < 1e-3 * expected.norm()
