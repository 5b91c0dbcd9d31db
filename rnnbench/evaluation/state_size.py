"""Measure the size of the recurrent state of the longest scored example."""

import torch

from rnnbench.data.padding import extract_example
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch
from rnnbench.evaluation.windows import Inference
from rnnbench.model import Output, measure_state_bytes
from rnnbench.network import Network


class StateSize:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.bytes: int | None = None
        """None if the model's state is not made of tensors."""
        self._max_step_count = 0

    def add(self, batch: Batch, output: Output) -> "StateSize":
        task = self.network.task
        inputs, answers = task.input_lengths(batch), task.answer_lengths(batch)
        step_counts = torch.tensor(self.network.count_example_steps(batch))
        row = int(step_counts.argmax())
        if (inputs == batch.inputs.shape[1]).all() and (answers == batch.targets.shape[1]).all():
            byte_count = measure_state_bytes(output)
        elif step_counts[row] > self._max_step_count:  # the batch's state includes padding and other examples
            byte_count = self._measure_unpadded(batch, row)
        else:
            return self
        self._max_step_count = max(self._max_step_count, int(step_counts[row]))
        self.bytes = None if byte_count is None else max(byte_count, self.bytes or 0)
        return self

    @torch.no_grad()
    def _measure_unpadded(self, batch: Batch, row: int) -> int | None:
        example = extract_example(self.network.task, batch, row)
        return measure_state_bytes(Inference(self.network, example, stream("state")).finish().output)
