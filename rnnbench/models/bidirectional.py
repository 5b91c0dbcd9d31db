"""Schuster and Paliwal (1997), "Bidirectional recurrent neural networks"."""

import torch
from pydantic import Field
from torch import nn

from rnnbench.cell import as_model
from rnnbench.model import Model, Output, Steps, at_steps, serial_steps
from rnnbench.models.layers import LayeredOptions
from rnnbench.parts import CellPart


class Bidirectional(Model):
    """A forward and a backward cell. Their concatenated outputs are the next layer's input."""

    class Options(LayeredOptions):
        cell: CellPart = Field(default="lstm")  # type: ignore[assignment]
        """The cell that each direction of each layer has a copy of."""

    causal = False

    def __init__(self, inputs: int, options: Options) -> None:
        forwards, backwards = nn.ModuleList(), nn.ModuleList()
        for _ in range(options.layers):
            for direction in (forwards, backwards):
                direction.append(model := as_model(options.cell.build(inputs, hidden=options.hidden)))
            inputs = 2 * model.outputs
        super().__init__(outputs=inputs)
        self.forwards, self.backwards = forwards, backwards

    def forward(self, steps: Steps) -> Output:
        # Each example is reversed within its own length, so that padding comes last for the backward cell too.
        reverse_index = steps.lengths.unsqueeze(1) - 1 - torch.arange(steps.x.shape[1], device=steps.x.device)
        x, outputs = steps.x, []
        for forwards, backwards in zip(self.forwards, self.backwards, strict=True):
            left_to_right = forwards(steps._replace(x=x))
            right_to_left = backwards(steps._replace(x=at_steps(x, reverse_index)))
            x = torch.cat([left_to_right.features, at_steps(right_to_left.features, reverse_index)], dim=-1)
            outputs += [left_to_right, right_to_left]
        summary = torch.cat([left_to_right.last(steps.lengths), right_to_left.last(steps.lengths)], dim=-1)
        # Another step would rerun the backward cells on the whole input, so the input is part of the state.
        state = (steps.x, [output.state for output in outputs])
        return Output.of(outputs, x, state, summary=summary, serial_steps=serial_steps(outputs[::2]))
