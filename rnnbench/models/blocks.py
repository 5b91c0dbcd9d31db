"""The residual network in which sequence models are compared. Only the mixer differs between them."""

import sys
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench import options
from rnnbench.cell import HOOKS, Cell, Stages, Unrolled, as_model, carry_state
from rnnbench.execution.eager import Inputs, run_checked_step
from rnnbench.model import Model, Output, Steps, Window
from rnnbench.models.convolution import ConvOptions
from rnnbench.models.self_attention import SelfAttention
from rnnbench.options import Count, OptionError
from rnnbench.parts import ModelPart, Part

EPS = 1e-5
MAX_FUSED_WEIGHTS = 2**18
"""Up to this weight count, inference runs all layers in one compiled loop. Beyond it, matrix products over time win."""
CarriedState = list[tuple[Tensor | None, list[Tensor] | None]]
"""For each layer, its convolution's buffer and the tensors that its mixer carries."""
LayerResults = tuple[Tensor, list[Tensor], list[Output]]
"""The features, each layer's convolution buffer, and each mixer's output."""


class Blocks(Model):
    """Pre-norm residual blocks around any cell or model, between an input projection and a last norm.

    x' = x + mixer(convolution(RMSNorm(x)))
    x'' = x' + MLP(RMSNorm(x'))
    """

    class Options(options.Options):
        mixer: ModelPart | None = Field(default="deltanet")  # type: ignore[assignment]
        """The layer that mixes over time in each block: any cell or model."""
        mixers: tuple[ModelPart, ...] | None = None
        """In place of `mixer`, one for each layer, as in `[mamba2, self_attention]`. More layers repeat the list."""
        layers: Count = 2
        """The number of blocks. With `mixers`, by default one for each."""
        hidden: PositiveInt = 64
        """The width of the residual stream, and of each mixer unless that sets its own."""
        conv: NonNegativeInt = 4
        """The kernel size of the depthwise causal convolution before each mixer, or inside one that has `conv`. 0 omits
        it."""
        mlp: NonNegativeInt = 2
        """The width of each block's MLP, as a multiple of `hidden`. 0 omits it."""

        @model_validator(mode="before")
        @classmethod
        def _set_mixer_defaults(cls, values: Any) -> Any:
            if not isinstance(values, dict) or (mixers := values.get("mixers")) is None:
                return values
            if not isinstance(mixers, list | tuple) or not mixers:
                raise OptionError(
                    "mixers", "needs a list, as in [mamba2, self_attention]. For a single mixer, use 'mixer'."
                )
            return {"mixer": None, "layers": len(mixers)} | values

        @model_validator(mode="after")
        def _validate_mixer_count(self) -> Self:
            if self.mixer and self.mixers:
                raise OptionError("mixers", "replaces 'mixer', so give only one of the two.")
            if not self.mixer and not self.mixers:
                raise OptionError("mixer", "needs a cell's or a model's name, as in 'deltanet'.")
            if self.mixers and self.layers % len(self.mixers):
                raise OptionError("layers", f"must be a multiple of {len(self.mixers)}, the number of mixers.")
            return self

    recipe = {"lr": 3e-3}

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(outputs=options.hidden)
        parts: Any = options.mixers or (options.mixer,)
        self.embed = nn.Linear(inputs, options.hidden)
        self.layers: Any = nn.ModuleList(Block(part, options) for part in parts * (options.layers // len(parts)))
        self.norm = nn.RMSNorm(options.hidden, eps=EPS)
        mixers: list[Any] = [layer.mixer for layer in self.layers]
        self.causal = all(mixer.causal for mixer in mixers)
        self.one_vector = any(mixer.one_vector for mixer in mixers)
        self.answers_after = any(mixer.answers_after for mixer in mixers)
        self.needs_trees = any(mixer.needs_trees for mixer in mixers)
        self.feeds_back = all(map(_takes_single_steps, mixers))
        self.samples = max(mixer.samples for mixer in mixers)

    def resumes(self, lengths: Sequence[int]) -> bool:
        return all(layer.mixer.resumes(lengths) for layer in self.layers)

    @cached_property
    def _stack(self) -> "BlockStack | None":
        """All layers as one cell, if each mixer is a cell that needs nothing but its input and its state."""
        cells = [layer.mixer.cell for layer in self.layers if type(layer.mixer) is Unrolled]
        is_simple = all(cell.gains_by_compiling and not _needs_hooks(cell) for cell in cells)
        return BlockStack(self.layers, self.outputs) if is_simple and len(cells) == len(self.layers) else None

    def get_stages(self) -> Stages | None:
        if not (stack := self._stack):
            return None

        def carry(state: Any, window: int) -> list[Tensor]:
            return _pack_carried(*stack.split_state(state, window))

        return Stages(self.embed, stack, self._finish_features, carry)

    def _finish_features(self, x: Tensor) -> Tensor:
        features: Tensor = self.norm(self.layers[-1].add_mlp(x))
        return features

    def forward(self, steps: Steps) -> Output:
        carried: CarriedState = _unpack_carried(steps.carried) if steps.carried else [(None, None)] * len(self.layers)
        run_layers = self._run_with_feedback if steps.feed else self._run_layers
        features, buffers, outputs = self._run_stack(steps) or run_layers(steps, carried)
        last_outputs = outputs[-len(self.layers) :]
        states = [output.state for output in last_outputs]
        # The buffers alone would understate a state that a mixer does not report.
        state = None if any(mixer_state is None for mixer_state in states) else (buffers, states)
        carry = partial(_pack_carried, buffers, last_outputs) if any(output.carry for output in last_outputs) else None
        return Output.of(outputs, features, state, carry=carry)

    def _run_stack(self, steps: Steps) -> LayerResults | None:
        """Return the results of one compiled loop over all layers, or None where they must run one after another."""
        if torch.is_grad_enabled() or steps.feed or steps.window or steps.carried or not (stack := self._stack):
            return None
        batch_size, step_count, _ = steps.x.shape
        state_sizes = set(map(stack.state_size, {step_count, *steps.lengths.tolist()}))
        if not steps.executor or stack.weight_count > MAX_FUSED_WEIGHTS or len(state_sizes) > 1:
            return None
        stack.training, generator_state = self.training, steps.generator.get_state()
        state = stack.initial_state(batch_size, step_count, steps.generator)
        if run := steps.executor.run_if_compiled(stack, Inputs(self.embed(steps.x)), state):
            return self._finish_features(run.features), *stack.split_state(run.state, step_count)
        steps.generator.set_state(generator_state)
        return None

    def _run_layers(self, steps: Steps, carried: CarriedState) -> LayerResults:
        x, buffers, outputs = self.embed(steps.x), [], []
        for layer, (buffer, mixer_carried) in zip(self.layers, carried, strict=True):
            x, buffer, output = layer(steps._replace(x=x, carried=mixer_carried), buffer)
            buffers.append(buffer)
            outputs.append(output)
        return self.norm(x), buffers, outputs

    def _run_with_feedback(self, steps: Steps, carried: CarriedState) -> LayerResults:
        """Run one step at a time, feeding each answer back into the next step."""
        assert steps.feed
        features: list[Tensor] = []
        outputs: list[Output] = []
        window = steps.window or Window(steps.x.shape[1])  # each step is a window of its own
        one_step = steps._replace(lengths=torch.ones_like(steps.lengths), feed=None, window=window)
        for x in steps.x.unbind(1):
            x = steps.feed(x, features[-1]) if features else x
            step_features, buffers, step_outputs = self._run_layers(one_step._replace(x=x.unsqueeze(1)), carried)
            features.append(step_features.squeeze(1))
            outputs += [output._replace(state=None, carry=None) for output in step_outputs]
        return torch.stack(features, 1), buffers, outputs[: -len(step_outputs)] + step_outputs


def _needs_hooks(cell: Cell) -> bool:
    return any(cell.defines(hook) for hook in HOOKS if hook != "carry")


def _takes_single_steps(mixer: Model) -> bool:
    """Return whether `mixer` resumes at any length. Attention does, although its key cache saves no memory."""
    return isinstance(mixer, SelfAttention) or mixer.resumes([1, sys.maxsize])


def _pack_carried(buffers: list[Tensor], outputs: list[Output]) -> list[Tensor]:
    """Return each layer's tensor count as one tensor, followed by each layer's buffer and its mixer's tensors."""
    layers = [
        [buffer.detach().clone(), *(output.carry() if output.carry else [])]
        for buffer, output in zip(buffers, outputs, strict=True)
    ]
    return [torch.tensor([len(layer) for layer in layers]), *(tensor for layer in layers for tensor in layer)]


def _unpack_carried(carried: list[Tensor]) -> CarriedState:
    tensors = iter(carried[1:])
    return [(next(tensors), [next(tensors) for _ in range(count - 1)] or None) for count in carried[0].tolist()]


class Block(nn.Module):
    def __init__(self, mixer: Part, options: Blocks.Options) -> None:
        super().__init__()
        hidden, mlp_width = options.hidden, options.mlp * options.hidden
        self.norm = nn.RMSNorm(hidden, eps=EPS)
        if isinstance(mixer.options, ConvOptions) and mixer.options.conv is None:
            mixer = mixer.changed(conv=options.conv)
        has_inner_conv = isinstance(mixer.options, ConvOptions) and mixer.options.conv
        self.conv = ShortConvolution(hidden, options.conv) if options.conv and not has_inner_conv else None
        self.mixer = as_model(mixer.build(hidden, hidden=hidden))
        self.project = nn.Identity() if self.mixer.outputs == hidden else nn.Linear(self.mixer.outputs, hidden)
        self.mlp: nn.Module | None = None
        if mlp_width:
            self.mlp = nn.Sequential(
                nn.RMSNorm(hidden, eps=EPS), nn.Linear(hidden, mlp_width), nn.GELU(), nn.Linear(mlp_width, hidden)
            )

    def compute_mixer_input(self, x: Tensor, buffer: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the mixer's input for the residual stream `x`, and the convolution's next `buffer`."""
        x = self.norm(x)
        return self.conv(x, buffer) if self.conv else (x, x[:, :0])

    def add_mlp(self, x: Tensor) -> Tensor:
        return x + self.mlp(x) if self.mlp else x

    def forward(self, steps: Steps, buffer: Tensor | None) -> tuple[Tensor, Tensor, Output]:
        """Return the residual stream, the convolution's buffer, and the mixer's output."""
        x, next_buffer = self.compute_mixer_input(
            steps.x, steps.window.states.get(self, buffer) if steps.window else buffer
        )
        if steps.window:
            steps.window.states[self] = next_buffer.clone()
        output = self.mixer(steps._replace(x=x))
        return self.add_mlp(steps.x + self.project(output.features)), next_buffer, output


class BlockStack(Cell):
    """One step of all `layers`, up to the last mixer. Its state has a buffer and a mixer state per layer."""

    def __init__(self, layers: Any, width: int) -> None:
        super().__init__(width)
        self.layers = layers
        self.weight_count = sum(parameter.numel() for parameter in layers.parameters())

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> Any:
        return tuple(
            (
                layer.norm.weight.new_zeros(batch, len(layer.conv.weight) - 1 if layer.conv else 0, self.outputs),
                layer.mixer.cell.initial_state(batch, length, generator),
            )
            for layer in self.layers
        )

    def state_size(self, length: int) -> int:
        return sum(layer.mixer.cell.state_size(length) for layer in self.layers)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        next_state = []
        for index, (layer, (buffer, mixer_state)) in enumerate(zip(self.layers, state, strict=True), 1):
            mixer_input, next_buffer = layer.compute_mixer_input(x.unsqueeze(1), buffer)
            features, mixer_state = run_checked_step(layer.mixer.cell, mixer_input.squeeze(1), mixer_state)
            x = x + layer.project(features)
            x = layer.add_mlp(x) if index < len(self.layers) else x
            next_state.append((next_buffer if buffer.numel() else buffer, mixer_state))
        return x, tuple(next_state)

    def split_state(self, state: Any, step_count: int) -> tuple[list[Tensor], list[Output]]:
        """Return the buffers in `state`, and for each mixer an output without features."""
        outputs = [
            Output(
                buffer[:, :0],
                mixer_state,
                carry=partial(carry_state, layer.mixer.cell, mixer_state, mixer_state, step_count),
                serial_steps=step_count,
            )
            for layer, (buffer, mixer_state) in zip(self.layers, state, strict=True)
        ]
        return [buffer for buffer, _ in state], outputs


class ShortConvolution(nn.Module):
    """A causal filter for each channel. Its buffer holds the previous inputs that the next step needs."""

    def __init__(self, channels: int, span: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(span, channels).uniform_(-(span**-0.5), span**-0.5))  # as nn.Conv1d
        self.weight._no_muon = True  # type: ignore[attr-defined]

    def forward(self, x: Tensor, buffer: Tensor | None) -> tuple[Tensor, Tensor]:
        time, span = x.shape[1], len(self.weight)
        x = F.pad(x, (0, 0, span - 1, 0)) if buffer is None else torch.cat([buffer, x], dim=1)
        if time == 1:
            return (x * self.weight).sum(1, keepdim=True), x[:, 1:]
        # An image of one row in channels-last format, which is the memory layout of `x`.
        filtered = F.conv2d(x.mT.unsqueeze(2), self.weight.T[:, None, None], groups=x.shape[2])
        return filtered.squeeze(2).mT, x[:, time:]
