"""Compile the last stage of the weights' gradients, from a group's totals to one flat gradient, as a scalar kernel."""

import operator
from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from rnnbench.compiler.cpu import jit
from rnnbench.compiler.cpu.function import CpuFunction
from rnnbench.compiler.cpu.layout import MemoryPlan
from rnnbench.compiler.cpu.outer_products import pad_to_tiles
from rnnbench.compiler.cpu.program import CpuProgram
from rnnbench.compiler.frontend.graph import Node
from rnnbench.compiler.frontend.sizes import estimate_elements
from rnnbench.compiler.lowering.loops import reduce_value
from rnnbench.compiler.lowering.lowerer import Lowerer, Program
from rnnbench.compiler.lowering.values import Buffer, make_view, read_buffer, reshape_value


class Epilogue:
    """Adds the gradients of the weights of `program` to `gradients`, contiguous tensors keyed by the weight's id."""

    def __init__(self, program: CpuProgram, gradients: Mapping[int, Tensor]) -> None:
        code = self._code = CpuFunction(1)
        self._totals: dict[Buffer, Node] = {}
        values = {}
        for node in program.sums:
            self._totals[buffer := Buffer((estimate_elements(node.shape), program.lanes), torch.float32)] = node
            values[node] = reshape_value(
                code, reduce_value(code, read_buffer(buffer), [1], operator.add, 0), node.shape
            )
        for node in program.factors:
            heads, rows, columns = (estimate_elements([size]) for size in node.shape)
            self._totals[buffer := Buffer((heads, *pad_to_tiles(rows, columns)), torch.float32)] = node
            values[node] = make_view(read_buffer(buffer), node.shape, list)
        lowerer = Lowerer(Program(program.graph, code, code), code, values)
        self._tensors: dict[Hashable, Tensor] = {}
        for index, node in program.graph.get_nodes("grad_weight").items():
            if (gradient := gradients.get(id(program.graph.weights[index]))) is not None:
                lowerer.lower_nodes([node], {})
                self._tensors[buffer := Buffer(node.shape, torch.float32)] = gradient
                lowerer.store_node(node, buffer, accumulate=True)
        self.precomputed = lowerer.program.precomputed
        """The functions of the weights that it reads."""
        external = {*self._totals, *self._tensors, *self.precomputed.values()}
        for key in code.columns:
            if isinstance(key, Buffer) and key not in external:
                self._tensors[key] = torch.empty(estimate_elements(key.shape), dtype=key.dtype)
        self.kernel = jit.compile_module(code.format_module())

    def build_table(self, plan: MemoryPlan, memory: Tensor, precomputed: Mapping[Buffer, Tensor]) -> np.ndarray:
        """Return the kernel's arguments for the totals in `memory`, a group's allocation under `plan`."""
        addresses: dict[Hashable, int] = {
            key: tensor.data_ptr() for key, tensor in (*self._tensors.items(), *precomputed.items())
        }
        addresses |= {buffer: memory.data_ptr() + 4 * plan.totals[node][2] for buffer, node in self._totals.items()}
        return np.array([[addresses[key] if isinstance(key, Buffer) else 0 for key in self._code.columns]], np.int64)
