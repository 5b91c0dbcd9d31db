"""Resets and padding: inside the step if the state has a fixed layout, and otherwise by splitting into episodes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnnbench.cell import Cell
from rnnbench.plugins.step_modules import select_rows
from rnnbench.states import map_tensors


class MaskedCell(Cell):
    """`cell`, whose input ends in a reset flag if `has_resets`, and then in a validity flag if `has_lengths`.

    Its state is a pair: that of `cell`, and the one that a reset restores, where None stands for zeros. It has no
    log-probability, diagnostics or auxiliary losses, since a layer does not return them.
    """

    def __init__(self, cell: Cell, has_resets: bool, has_lengths: bool) -> None:
        super().__init__(cell.outputs)
        self.cell, self.has_resets, self.has_lengths = cell, has_resets, has_lengths
        self.flag_count = has_resets + has_lengths
        self.gains_by_compiling = cell.gains_by_compiling

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> tuple[Any, Any]:
        state = self.cell.initial_state(batch, length, generator)
        return state, state if self.has_resets else None

    def noise(self, state: tuple[Any, Any], generator: torch.Generator) -> Tensor | None:
        noise = self.cell.noise(state[0], generator)
        return noise if noise is None else torch.nn.functional.pad(noise, (0, self.flag_count))

    def forward(self, x: Tensor, state: tuple[Any, Any]) -> tuple[Tensor, tuple[Any, Any]]:
        previous, initial = state
        current, width = previous, x.shape[1] - self.flag_count
        if self.has_resets:
            restored = map_tensors(lambda tensor: tensor.new_zeros(()), previous) if initial is None else initial
            current = select_rows(x[:, width] > 0.5, restored, previous)
        output, next_state = self.cell(x[:, :width] if self.flag_count else x, current)
        if self.has_lengths:
            output, next_state = select_rows(x[:, -1] < 0.5, (output.new_zeros(()), previous), (output, next_state))
        return output, (next_state, initial)

    def fused(self, x: Tensor, state: tuple[Any, Any]) -> tuple[Tensor, Any] | None:
        fused_output = None if self.flag_count else self.cell.fused(x, state[0])
        return fused_output and (fused_output[0], (fused_output[1], None))

    def fused_is_faster(self, batch: int) -> bool:
        return not self.flag_count and self.cell.fused_is_faster(batch)

    def defines(self, hook: str) -> bool:
        return hook == "fused" and not self.flag_count and self.cell.defines(hook)

    def log_prob(self, state: Any) -> None:
        return None


def fill_padding(x: Tensor, is_valid: Tensor) -> Tensor:
    """Return `x` with a valid step's input in its padding, where a NaN or a zero could make the gradients NaN."""
    longest_row = is_valid.sum(1).argmax()
    return torch.where(is_valid.unsqueeze(-1), x, x.detach()[longest_row, 0])


def run_later_episodes(run_from_start: Callable[[Tensor], Tensor], x: Tensor, resets: Tensor, y: Tensor) -> Tensor:
    """Return `y` with the steps from each row's first reset on replaced: each episode runs as a padded row."""
    rows, steps = (resets.cumsum(1) > 0).nonzero(as_tuple=True)
    if not len(rows):
        return y
    is_start = resets[rows, steps]
    episodes = is_start.cumsum(0) - 1
    offsets = steps - steps[is_start][episodes]
    padded = x.detach()[rows[0], steps[0]].repeat(int(episodes[-1]) + 1, int(offsets.max()) + 1, 1)
    features = run_from_start(padded.index_put((episodes, offsets), x[rows, steps]))
    return y.index_put((rows, steps), features[episodes, offsets])
