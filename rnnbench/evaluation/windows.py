"""Run a long batch in time windows with a carried state, so that only one window's features are in memory."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from rnnbench.data.task import Batch
from rnnbench.model import Output, Window
from rnnbench.network import Network

WINDOW_ELEMENTS = 2**22
"""The approximate total size of a window's inputs, features and logits."""
MIN_WINDOW_STEPS = 512
"""A window of half this length still amortizes compilation."""


def get_window_steps(network: Network, batch_size: int) -> int:
    """Return the maximum number of steps in a window of `batch_size` examples."""
    elements_per_step = network.channels + network.model.outputs + network.task.targets.size
    return max(MIN_WINDOW_STEPS, WINDOW_ELEMENTS // (batch_size * elements_per_step))


def runs_in_windows(network: Network, lengths: list[int]) -> bool:
    """Return whether a batch with the step counts `lengths` is split into windows. A stream is already split."""
    is_long = max(lengths) > get_window_steps(network, len(lengths))
    return is_long and not network.task.streams and network.model.resumes(lengths)


class Inference:
    """One batch's forward pass, without gradients."""

    output: Output
    """The model's output for the latest window, which holds the final state once all logits are consumed."""

    def __init__(
        self, network: Network, batch: Batch, generator: torch.Generator, carried: list[Tensor] | None = None
    ) -> None:
        self.network, self.batch, self.generator, self.carried = network, batch, generator, carried
        self.seconds = 0.0
        """The time of the forward pass, excluding compilation and the consumer of the logits."""
        self.serial_steps: int | None = None

    def iter_logits(self) -> Iterator[Tensor]:
        """Yield the (batch, answers, size) logits in consecutive chunks along the answer axis."""
        clock = self.network.executor.read_clock
        start_time = clock()
        for chunk in self._iter_logit_chunks():
            if not chunk.is_cpu:
                torch.accelerator.synchronize(chunk.device)
            self.seconds += clock() - start_time
            yield chunk
            start_time = clock()

    def finish(self) -> "Inference":
        """Run the remaining windows, discard the logits, and return `self`."""
        for _ in self.iter_logits():
            pass
        return self

    def _iter_logit_chunks(self) -> Iterator[Tensor]:
        network, batch = self.network, self.batch
        if not runs_in_windows(network, network.count_example_steps(batch)):
            logits, self.output = network(batch, self.generator, self.carried)
            self.serial_steps = self.output.serial_steps
            yield logits
        elif network.is_aligned(batch):
            first_answer = int(network.get_first_answer_step(batch))
            for start, stop in self._iter_windows():
                if stop > first_answer:
                    yield network.read_out(self.output, slice(max(0, first_answer - start), None))
        else:
            yield self._gather_logits()

    def _gather_logits(self) -> Tensor:
        """Return all logits of a batch whose examples' answers begin at different steps."""
        network, (batch_size, answer_count) = self.network, self.batch.targets.shape[:2]
        logits = network.readout.weight.new_zeros(batch_size, answer_count, network.task.targets.size)
        for start, stop in self._iter_windows():
            window_steps = torch.arange(start, stop, device=logits.device)
            answer_indices = (window_steps - network.get_first_answer_step(self.batch)).expand(batch_size, -1)
            rows, steps = ((answer_indices >= 0) & (answer_indices < answer_count)).nonzero(as_tuple=True)
            logits[rows, answer_indices[rows, steps]] = network.read_out(self.output, None)[rows, steps]
        return logits

    def _iter_windows(self) -> Iterator[tuple[int, int]]:
        """Run each window into `output` and yield its bounds. Windows are of equal length, to use one method."""
        network, batch = self.network, self.batch
        window, step_count = Window(max(network.count_example_steps(batch))), network.count_padded_steps(batch)
        window_count = math.ceil(step_count / get_window_steps(network, len(batch.inputs)))
        for start, stop in pairwise(step_count * index // window_count for index in range(window_count + 1)):
            steps = network.build_step_range(batch, self.generator, start, stop)
            if steps.feed and start:  # a loop feeds back only from its second step on
                steps.x[:, 0] = steps.feed(steps.x[:, 0], self.output.features[:, -1])
            self.output = network.model(steps._replace(window=window))
            if self.output.serial_steps is not None:
                self.serial_steps = (self.serial_steps or 0) + self.output.serial_steps
            yield start, stop
