"""A model connected to a task: input encoding, the layout of the answer steps, and the readout."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parameter import is_lazy

from rnnbench.cell import Cell, Unrolled, as_model
from rnnbench.data.computation import count_steps
from rnnbench.data.spaces import Fields, Space, Symbols
from rnnbench.data.streams import derive_seed, stream
from rnnbench.data.task import Batch, Task, within
from rnnbench.data.word_vectors import WordVectors, read_vectors
from rnnbench.errors import InputError, Refused
from rnnbench.execution.eager import Executor
from rnnbench.model import Model, Output, Steps, at_steps
from rnnbench.network_options import NetworkOptions, find_incompatibility
from rnnbench.parts import Part

MAX_ONE_HOT_SIZE = 256
DEFAULT_EMBEDDING_WIDTH = 128


class Prediction(NamedTuple):
    outputs: Tensor
    """(batch, answers, size) logits, or the predicted values if the targets are real numbers."""
    model: Output


def _count_extra_channels(task: Task, options: NetworkOptions) -> int:
    """Return the number of channels that `task` and `options` append to each encoded input step."""
    channels = 0
    if task.answers != "steps":
        channels += task.delimiter + bool(options.computation_steps)
        channels += task.extra_inputs[task.answer_cue].size if task.answer_cue else 1
    if options.feedback:
        channels += 1 + task.targets.size
    return channels


def _hash_space(space: Space) -> int:
    if isinstance(space, Fields):
        return derive_seed(*map(_hash_space, space.fields))
    return derive_seed(*space.names) if isinstance(space, Symbols) else derive_seed(type(space).__name__, space.size)


class Network(nn.Module):
    """The channels of a step are: input; delimiter, computation and answer flags; feedback flag; previous answer."""

    reads_progress = False
    """Whether the model has read `Steps.progress` in a forward pass, which makes it depend on `train.steps`."""

    def __init__(self, model: Part, task: Task, options: NetworkOptions | None = None) -> None:
        super().__init__()
        options = options or NetworkOptions()
        self.part, self.task, self.options = model, task, options
        self.executor = Executor()
        has_large_vocabulary = isinstance(task.inputs, Symbols) and task.inputs.size > MAX_ONE_HOT_SIZE
        width = options.get_embedding_width() or (
            DEFAULT_EMBEDDING_WIDTH if has_large_vocabulary or options.tied else None
        )
        self.embedding = nn.Embedding(task.inputs.size, width) if width else None
        self._extra_channel_count = _count_extra_channels(task, options)
        self.channels = (width or task.inputs.size) + self._extra_channel_count
        self.model = as_model(model.build(self.channels))
        if reason := find_incompatibility(self.model, task, options):
            raise Refused(reason)
        for module in list(self.model.modules()):
            if isinstance(module, Model):
                module.build_for(task.extra_inputs)
        self.dropout = nn.Dropout(options.dropout) if options.dropout else nn.Identity()
        self.narrow: nn.Module = nn.Identity()
        if options.tied and self.embedding and width:
            if width != self.model.outputs:
                self.narrow = nn.Linear(self.model.outputs, width, bias=False)
            self.readout = nn.Linear(width, task.targets.size)
            self.readout.weight = self.embedding.weight
            nn.init.normal_(self.embedding.weight, std=width**-0.5)  # keeps the initial logits small
        else:
            self.readout = nn.Linear(self.model.outputs, task.targets.size)
        self.initial_shapes = self.get_shapes()
        """Parameter and buffer shapes at construction. A model may create or resize buffers as it runs."""

    def get_shapes(self) -> dict[str, torch.Size]:
        """Return the shape of each parameter and buffer by name, except those that a lazy module has yet to create."""
        tensors = [*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False)]
        return {name: tensor.shape for name, tensor in tensors if not is_lazy(tensor)}

    @torch.no_grad()
    def initialize_lazy_modules(self, length: int) -> None:
        """If the model has lazy modules, such as `nn.LazyLinear`, run it once at `length` to create their weights."""
        if any(map(is_lazy, [*self.parameters(), *self.buffers()])):
            self.eval()(self.task.draw(2, length, stream("lazy modules")), stream("lazy modules", "model"))
            self.initial_shapes = self.train().get_shapes()

    @property
    def device(self) -> torch.device:
        return self.readout.weight.device

    def hash_vocabulary(self) -> int:
        """Return a digest of the names of the task's input and target symbols."""
        spaces = (self.task.inputs, self.task.targets)
        return derive_seed(*("\0".join(space.names) for space in spaces if isinstance(space, Symbols)))

    def hash_spaces(self) -> dict[str, int]:
        """Return a digest of the encoding of the task's `inputs`, and one of that of its `targets`."""
        return {"inputs": _hash_space(self.task.inputs), "targets": _hash_space(self.task.targets)}

    def load_word_vectors(self) -> WordVectors | None:
        """Return the vectors that the `embedding` file has for the task's input symbols, or None without a file."""
        path, symbols = self.options.vector_file, self.task.inputs
        if not (path and isinstance(symbols, Symbols)):
            return None
        word_vectors = read_vectors(path, symbols.names)
        if (width := word_vectors.vectors.shape[1]) != self.options.get_embedding_width():
            raise InputError(f"{path} has vectors of width {width}. Remove model.embedding_width.")
        return word_vectors

    @torch.no_grad()
    def initialize_embedding(self, seed: int) -> None:
        if self.embedding and (word_vectors := self.load_word_vectors()):
            self.embedding.weight.copy_(word_vectors.build_table(stream(seed, "word vectors")))

    def list_cells(self) -> list[Cell]:
        """Return the unrolled cells, excluding the cells nested in them."""
        return [module.cell for module in self.modules() if isinstance(module, Unrolled)]

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def forward(
        self, batch: Batch, generator: torch.Generator, carried: list[Tensor] | None = None, progress: float = 1.0
    ) -> Prediction:
        """Run the model on `batch`. `carried` is the previous batch's final state, used if `batch.continues`."""

        def get_progress() -> float:
            self.reads_progress = True
            return progress

        steps = self.build_step_range(batch, generator, 0, self.count_padded_steps(batch))
        output = self.model(steps._replace(carried=carried if batch.continues else None, get_progress=get_progress))
        return Prediction(self.read_out_answers(output, batch), output)

    def read_out_answers(self, output: Output, batch: Batch) -> Tensor:
        indices = (
            slice(self.get_first_answer_step(batch), None) if self.is_aligned(batch) else self.get_answer_steps(batch)
        )
        return self.read_out(output, indices)

    def read_out(self, output: Output, indices: Tensor | slice | None) -> Tensor:
        features = output.features
        if indices is not None:
            features = features[:, indices].contiguous() if isinstance(indices, slice) else at_steps(features, indices)
        if self.options.dropout or self.options.tied:
            features = self.narrow(self.dropout(features))
        outputs: Tensor = self.readout(features)
        return outputs

    def read_out_nodes(self, output: Output, batch: Batch) -> tuple[Tensor, Batch] | None:
        """Return the (batch, nodes, size) logits and `batch` with its node targets as targets, or None without them."""
        if (targets := batch.node_targets) is None:
            return None
        if output.nodes is None:
            raise InputError(f"{self.part.name} sets gives_nodes, but its Output has no nodes. Set Output.nodes.")
        logits = self.read_out(Output(output.nodes), None)
        padded = logits.new_zeros(*targets.shape, logits.shape[1])
        padded[within(2 * self.task.input_lengths(batch) - 1, targets.shape[1])] = logits
        return padded, batch._replace(targets=targets.clamp(min=0), target_lengths=None, scored=targets >= 0)

    def get_first_answer_step(self, batch: Batch) -> Tensor | int:
        """Return the step index of each example's first answer: (batch, 1), or an int if all are equal."""
        if self.task.answers == "steps":
            return 0
        return self._get_input_length(batch) + self.task.delimiter + self._count_computation_steps(batch)

    def _get_input_length(self, batch: Batch) -> Tensor | int:
        return batch.inputs.shape[1] if batch.lengths is None else batch.lengths.unsqueeze(1)

    def _count_computation_steps(self, batch: Batch) -> Tensor | int:
        """Return the computation step count for `batch`: 0 for a `one_vector` model, which reads only the input."""
        length = self._get_input_length(batch)
        return 0 if self.model.one_vector else count_steps(self.options.computation_steps, length)

    def count_example_steps(self, batch: Batch) -> list[int]:
        """Return the number of model steps for each example of `batch`, excluding padding."""
        first_answer_step = self.get_first_answer_step(batch)
        if batch.lengths is None and batch.target_lengths is None:
            return [int(first_answer_step) + batch.targets.shape[1]] * len(batch.inputs)
        return (first_answer_step + self.task.answer_lengths(batch).unsqueeze(1)).flatten().tolist()

    def count_tokens(self, batch: Batch) -> int:
        return sum(self.count_example_steps(batch))

    def count_padded_steps(self, batch: Batch) -> int:
        return batch.inputs.shape[1] if self.task.answers == "steps" else max(self.count_example_steps(batch))

    def is_aligned(self, batch: Batch) -> bool:
        """Return whether the answers of every example of `batch` occupy the same final steps."""
        return self.task.answers == "steps" or (batch.lengths is None and batch.target_lengths is None)

    def get_answer_steps(self, batch: Batch) -> Tensor | None:
        """Return the (batch, answers) step indices of the answers, or None if every step has an answer."""
        if self.task.answers == "steps":
            return None
        steps = self.get_first_answer_step(batch) + torch.arange(batch.targets.shape[1], device=batch.targets.device)
        return steps.expand(len(batch.inputs), -1)

    def build_steps(self, batch: Batch, generator: torch.Generator) -> tuple[Steps, Tensor | None]:
        """Return the model's input steps for `batch`, and the step indices of the answers."""
        return self.build_step_range(batch, generator, 0, self.count_padded_steps(batch)), self.get_answer_steps(batch)

    def build_step_range(self, batch: Batch, generator: torch.Generator, start: int, stop: int) -> Steps:
        """Return the model's input for steps `start` to `stop` of `batch`, with lengths relative to `start`."""
        task, device = self.task, batch.inputs.device
        lengths = torch.tensor(
            [min(max(n, start), stop) - start for n in self.count_example_steps(batch)], device=device
        )
        input_lengths = task.input_lengths(batch)
        if start or stop < batch.inputs.shape[1]:
            input_lengths = input_lengths.clamp(start, stop) - start
        values = batch.inputs[:, start:stop]
        inputs = self.dropout(self.embedding(values)) if self.embedding else task.inputs.encode(values)
        if batch.lengths is not None and task.answers != "steps":
            inputs = inputs * within(input_lengths, inputs.shape[1]).unsqueeze(-1)
        _, time, width = inputs.shape
        padding = (0, self._extra_channel_count, 0, stop - start - time)
        x = F.pad(inputs.to(self.readout.weight.dtype), padding).contiguous()
        if self._extra_channel_count:
            # Negative before the first answer.
            answer_index = torch.arange(start, stop, device=device) - self.get_first_answer_step(batch)
            self._fill_extra_channels(x[..., width:], batch, answer_index)
        feed = self._feed_back_answer if self.options.feedback and not self._uses_teacher_forcing else None
        return Steps(
            x,
            lengths,
            input_lengths,
            generator,
            feed,
            trees=batch.trees,
            extra_inputs=batch.extra_inputs,
            executor=self.executor,
            wants_nodes=batch.node_targets is not None,
        )

    @property
    def _uses_teacher_forcing(self) -> bool:
        return self.training or self.task.forecast

    def _fill_extra_channels(self, channels: Tensor, batch: Batch, answer_index: Tensor) -> None:
        """Write the flags and feedback into the zeroed `channels`. `answer_index` is each step's answer number."""
        task = self.task
        if task.answers != "steps":
            computation_steps = self._count_computation_steps(batch)
            offset = task.delimiter + bool(self.options.computation_steps)
            if task.delimiter:
                channels[..., 0] = answer_index + computation_steps == -1
            if self.options.computation_steps:
                channels[..., offset - 1] = (answer_index < 0) & (answer_index + computation_steps >= 0)
            if cue := task.answer_cue:
                encoded = task.extra_inputs[cue].encode(batch.extra_inputs[cue].unsqueeze(1))
                channels[..., offset : offset + encoded.shape[-1]] = (answer_index >= 0).unsqueeze(-1) * encoded
            else:
                channels[..., offset] = answer_index >= 0
        if self.options.feedback:
            rows = torch.arange(len(channels), device=answer_index.device).unsqueeze(1)
            previous_index = (answer_index - 1).clamp(0, batch.targets.shape[1] - 1)
            is_fed = (answer_index > 0) & (previous_index < task.answer_lengths(batch).unsqueeze(1))
            is_fed = is_fed if batch.scored is None else is_fed & batch.scored[rows, previous_index]
            channels[..., -task.targets.size - 1] = is_fed
            if self._uses_teacher_forcing:
                previous_targets = task.targets.encode(batch.targets[rows, previous_index])
                channels[..., -task.targets.size :] = previous_targets * is_fed.unsqueeze(-1)

    def _feed_back_answer(self, x: Tensor, features: Tensor) -> Tensor:
        space = self.task.targets
        answer = space.encode(space.decode(self.readout(self.narrow(features)).unsqueeze(1))).squeeze(1)
        other_channels = x[:, : -space.size]
        return torch.cat([other_channels, other_channels[:, -1:] * answer], dim=-1)
