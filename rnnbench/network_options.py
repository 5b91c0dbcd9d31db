"""The options that every model accepts, and which combinations of model, task and options are supported."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt, field_validator

from rnnbench.data.computation import ComputationSteps
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Task
from rnnbench.data.word_vectors import read_vector_width
from rnnbench.model import Model
from rnnbench.options import Options


class NetworkOptions(Options):
    """Options that every model accepts in addition to its own."""

    parameters: PositiveInt | None = None
    """Parameter budget, instead of `hidden`: use the `hidden` whose parameter count is closest."""
    state_bytes: PositiveInt | None = None
    """State budget, instead of `hidden`: use the `hidden` whose state, at the longest training length, is closest."""
    feedback: bool = False
    """Feed each answer back in at the next step: teacher forcing in training, the model's own answer in evaluation."""
    embedding: PositiveInt | Path | None = None
    """Learn a vector for each input symbol: a width, or a file of word vectors. By default 128 above 256 symbols."""
    embedding_width: PositiveInt | None = None
    """Width of the vectors in the `embedding` file. Set automatically, so that a stored trial opens without it."""
    tied: bool = False
    """Tie the readout's weights to the input embedding."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout probability for the embedded input and the output features, in training."""
    computation_steps: ComputationSteps = 0
    """Marked blank steps between input and answer: a number, or a multiple of the input's length (`n`, `2n`)."""

    @field_validator("embedding", mode="before")
    @classmethod
    def _validate_embedding(cls, value: object) -> object:
        if value is None or isinstance(value, Path) or (isinstance(value, int) and value > 0):
            return value
        raise ValueError(f"expected a positive integer or a word-vector file, got '{value}'.")

    @property
    def vector_file(self) -> Path | None:
        return self.embedding if isinstance(self.embedding, Path) else None

    def get_embedding_width(self) -> int | None:
        if isinstance(self.embedding, Path):
            return self.embedding_width or read_vector_width(self.embedding)
        return self.embedding


def find_incompatibility(model: Model, task: Task, options: NetworkOptions) -> str | None:
    """Return the reason why `model` cannot run `task` with `options`, or None if it can."""
    if model.one_vector and task.answers != "one":
        required = "a sequence of answers" if task.answers == "sequence" else "an answer at every step"
        return f"the model returns one vector per sequence, and the task needs {required}"
    if model.answers_after and task.answers == "steps":
        return "the model answers only after the whole input, and the task needs an answer at every step"
    if options.computation_steps and task.answers == "steps":
        return "model.computation_steps come between input and answer, and the task needs an answer at every step"
    if task.forecast and not model.causal:
        return "the model is not causal, so its input would include the targets that it must predict"
    if model.needs_trees and not task.has_trees:
        return "the model requires each input's parse tree, and the task has none"
    if task.has_node_targets and not model.gives_nodes:
        return (
            "the model returns no features per tree node, unlike recursive with tree=given. "
            "To train it on each labelled phrase as an example of its own, set task.train_on=phrases"
        )
    if options.feedback and not model.feeds_back:
        return "model.feedback requires a model that answers one step at a time"
    if options.tied and task.inputs is not task.targets:
        return "the weights cannot be tied (model.tied), since the task's inputs and targets differ"
    if (options.tied or options.embedding) and not isinstance(task.inputs, Symbols):
        return "model.embedding and model.tied require symbols, and the task's inputs are not symbols"
    return None
