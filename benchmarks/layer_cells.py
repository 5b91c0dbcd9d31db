"""Step modules of the libraries in `layer_peers.txt`, each with the Python loop that its own users write."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class OutsideCell(NamedTuple):
    module: str
    name: str
    state_count: int = 1
    returns_output: bool = False
    keywords: dict[str, Any] = {}

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def build(self, input_size: int, hidden: int) -> nn.Module:
        # EdgeML imports its CUDA extension wherever it finds a CUDA directory. These cells do not use it.
        sys.modules.setdefault("fastgrnn_cuda", ModuleType("fastgrnn_cuda"))
        cls = getattr(import_module(self.module), self.name)
        if self.name == "LTCCell":
            return cls(import_module("ncps.wirings").FullyConnected(hidden), input_size)
        return cls(input_size, hidden)

    def build_zeros(self, batch_size: int, hidden: int) -> Any:
        tensors = [torch.zeros(batch_size, hidden) for _ in range(self.state_count)]
        return tensors if self.package == "brc_pytorch" else tensors[0] if len(tensors) == 1 else tuple(tensors)

    def run_step(self, step: Any, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        result = step(x, state, **self.keywords)
        return result if self.returns_output else (result if self.state_count == 1 else result[0], result)

    def run_loop(self, step: Any, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        outputs = []
        for step_input in x.unbind(1):
            output, state = self.run_step(step, step_input, state)
            outputs.append(output)
        return torch.stack(outputs, 1), state


OUTSIDE_CELLS = [
    OutsideCell("torchrecurrent", "MGUCell"),
    OutsideCell("edgeml_pytorch.graph.rnn", "FastGRNNCell"),
    OutsideCell("ncps.torch", "CfCCell", returns_output=True, keywords={"ts": 1.0}),
    OutsideCell("comfi_fast_grnn_torch.ComfiFastGRNN", "ComfiFastGRNNCell"),
    OutsideCell("brc_pytorch.modules", "BRC", returns_output=True),
    OutsideCell("torchrecurrent", "LEMCell", state_count=2),
    OutsideCell("edgeml_pytorch.graph.rnn", "LSTMLRCell", state_count=2),
    OutsideCell("ncps.torch.lstm", "LSTMCell", state_count=2),
    OutsideCell("torchrecurrent", "IndRNNCell"),
    OutsideCell("torchrecurrent", "coRNNCell", state_count=2),
    OutsideCell("torchrecurrent", "PeepholeLSTMCell", state_count=2),
    OutsideCell("edgeml_pytorch.graph.rnn", "UGRNNLRCell"),
    OutsideCell("brc_pytorch.modules", "NBRC", returns_output=True),
    OutsideCell("ncps.torch", "LTCCell", returns_output=True),
]
