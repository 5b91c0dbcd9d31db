"""Per-example lengths and contents of a padded batch."""

from torch import Tensor

from rnnbench.data.task import Batch, Task


def compute_total_lengths(task: Task, batch: Batch) -> Tensor:
    """Return the (batch,) count of each example's input steps plus any answer steps after them."""
    inputs = task.input_lengths(batch)
    return inputs if task.answers == "steps" else inputs + task.answer_lengths(batch)


def extract_example(task: Task, batch: Batch, row: int) -> Batch:
    example = batch.select(slice(row, row + 1))
    input_length, answer_count = int(task.input_lengths(example)), int(task.answer_lengths(example))
    return example._replace(
        inputs=example.inputs[:, :input_length],
        targets=example.targets[:, :answer_count],
        scored=task.scored(example)[:, :answer_count],
        lengths=None,
        target_lengths=None,
    )
