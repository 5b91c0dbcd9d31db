"""Sutskever et al. (2014) with one vector between the two networks, and Bahdanau et al. (2015) with attention."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench import options
from rnnbench.cell import Cell, as_model
from rnnbench.data.spaces import Space
from rnnbench.data.task import within
from rnnbench.errors import Refused
from rnnbench.model import Model, Output, Steps, at_steps, reunite
from rnnbench.models.controlled import Controlled, round_up
from rnnbench.parts import CellPart, ModelPart

SOURCE, TARGET = "source_language", "target_language"
"""The extra inputs that choose each example's encoder and decoder."""


class EncoderDecoder(Model):
    """An encoder reads the input, and a decoder produces the answers.

    At every step the decoder receives one context vector: the encoder's summary or, with attention, a weighted mean of
    the encoder's states.
    """

    class Options(options.Options):
        encoder: ModelPart = Field(default="lstm")  # type: ignore[assignment]
        """Any model, `recursive` and `bidirectional` included."""
        decoder: CellPart = Field(default="lstm")  # type: ignore[assignment]
        """Any cell."""
        hidden: PositiveInt = 64
        """Units in each of the two, unless one is given its own."""
        context: Literal["vector", "attention"] = "vector"
        """The context vector that the decoder receives from the encoder."""

    causal = False
    answers_after = True
    feeds_back = True

    def __init__(self, inputs: int, options: Options) -> None:
        encoder, decoder = _build_encoder_decoder(inputs, options)
        super().__init__(outputs=decoder.outputs)
        self.inputs, self.options = inputs, options
        self.encoders, self.decoders = nn.ModuleList([encoder]), nn.ModuleList([decoder])
        self.needs_trees, self.samples = encoder.needs_trees, encoder.samples

    def build_for(self, extra_inputs: Mapping[str, Space]) -> None:
        """Add an encoder and a decoder per language in `extra_inputs`: 2N networks serve N (N - 1) directions."""
        languages = [extra_inputs[name].size for name in (SOURCE, TARGET) if name in extra_inputs]
        for _ in range(max(languages, default=1) - 1):
            encoder, decoder = _build_encoder_decoder(self.inputs, self.options)
            self.encoders.append(encoder)
            self.decoders.append(decoder)

    def forward(self, steps: Steps) -> Output:
        input_lengths, time = steps.given, torch.arange(steps.x.shape[1], device=steps.x.device)
        source = steps._replace(x=steps.x[:, : int(input_lengths.max())], lengths=input_lengths, feed=None)
        encoded = _run_by_language(self.encoders, source, SOURCE)
        summary, attends = encoded.last(input_lengths), self.options.context == "attention"

        lengths = steps.lengths - input_lengths
        x = at_steps(steps.x, input_lengths.unsqueeze(1) + time[: int(lengths.max())])
        if not attends:
            x = torch.cat([summary.unsqueeze(1).expand(-1, x.shape[1], -1), x], dim=-1)
        target = steps._replace(x=x, lengths=lengths, context=(summary, encoded.features))
        decoded = _run_by_language(self.decoders, target, TARGET)
        features = at_steps(decoded.features, time - input_lengths.unsqueeze(1))
        return Output.of([encoded, decoded], features, decoded.state if attends else (summary, decoded.state))


def _build_encoder_decoder(inputs: int, options: EncoderDecoder.Options) -> tuple[Model, Model]:
    encoder = as_model(options.encoder.build(inputs, hidden=options.hidden))
    decoder = options.decoder.build(encoder.outputs + inputs, hidden=options.hidden)
    attends = options.context == "attention"
    if encoder.answers_after:
        raise Refused(f"{options.encoder.name} cannot be an encoder: it has no output at input steps")
    if attends and encoder.one_vector:
        raise Refused(f"{options.encoder.name} returns one vector; attention requires one per step")
    return encoder, as_model(Attending(decoder, encoder.outputs) if attends else decoder)


def _run_by_language(models: nn.ModuleList, steps: Steps, input_name: str) -> Output:
    """Return the output of running each example through the model that its extra input `input_name` selects."""
    if input_name not in steps.extra_inputs:
        output: Output = models[0](steps)
        return output
    languages = steps.extra_inputs[input_name]
    rows = {language: (languages == language).nonzero()[:, 0].tolist() for language in languages.unique().tolist()}
    return reunite([models[language](steps.select(rows[language])) for language in rows], list(rows.values()))


class State(NamedTuple):
    controller: Any
    states: Tensor  # (batch, source, width): the encoder's
    attention_mask: Tensor  # (batch, 1, source): -inf at padding
    weights: Tensor  # (batch, 1, source)
    read: Tensor  # (batch, width)


class Attending(Controlled):
    """A decoder that reads a weighted mean of the encoder's states e_i, with weights softmax_i <Q s, e_i>."""

    def __init__(self, decoder: Cell, width: int) -> None:
        super().__init__(decoder, outputs=decoder.outputs + width)
        self.query = nn.Linear(decoder.outputs, width)

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        """Return a state with zero encoder states. `start` supplies the real ones."""
        states = self.query.weight.new_zeros(batch, length, self.query.out_features)
        controller = self.controller.initial_state(batch, length, generator)
        weights = states.new_zeros(batch, 1, length)
        return State(controller, states, weights, weights, states[:, 0])

    def start(self, steps: Steps) -> State:
        summary, states = steps.context
        # Pad to few sizes, because the compiled loop is verified against the eager loop at each.
        source = round_up(int(steps.given.max()))
        states = F.pad(states, (0, 0, 0, source - states.shape[1]))
        attention_mask = within(steps.given, source).unsqueeze(1).to(states).log()
        return State(self.controller.start(steps), states, attention_mask, torch.zeros_like(attention_mask), summary)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, controller = self.controller(torch.cat([state.read, x], dim=-1), state.controller)
        weights = (torch.bmm(self.query(hidden).unsqueeze(1), state.states.mT) + state.attention_mask).softmax(-1)
        read = torch.bmm(weights, state.states).squeeze(1)
        return torch.cat([hidden, read], dim=-1), state._replace(controller=controller, weights=weights, read=read)

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        return {"alignment, by input step": after.weights[:, 0, after.attention_mask[0, 0] == 0]}
