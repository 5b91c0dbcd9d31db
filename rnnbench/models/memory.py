"""Section 3.1.2 of Solberg's "Extensions to Recurrent Neural Network". Equation numbers are that note's."""

from typing import Any, Literal, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.data.streams import gumbel
from rnnbench.models.controlled import Slotted, SlottedOptions, head_traces
from rnnbench.options import Count

INITIAL_CONTENT_SCALE = 0.2
"""The scale of the random initial content, which is small relative to written content."""


class State(NamedTuple):
    controller: Any
    memory: Tensor  # (batch, width, slots)
    codes: Tensor  # (batch, code, slots): part of each slot's key, which writes leave alone
    weights: Tensor  # (batch, heads, slots), read heads first
    read: Tensor  # (batch, read_heads * width)
    log_prob: Tensor  # (batch,) of the slots that this step sampled


class Memory(Slotted):
    """A memory addressed by content alone: each head's weights are softmax_j <Q s, K M_j>.

    To break the symmetry between slots, each is initialized with random content, as in the note, or a random
    address code. Capacity then grows with the slot count, with the same weights.
    """

    class Options(SlottedOptions):
        width: PositiveInt = 16
        """The width of each slot."""
        key: PositiveInt = 16
        """The width of queries, of keys and of slot codes."""
        read_heads: Count = 1
        """The number of read heads. Their results are concatenated."""
        write_heads: Count = 1
        """The number of write heads. Their updates are averaged."""
        addressing: Literal["soft", "hard"] = "soft"
        """`soft` takes the expectation over slots. `hard` samples one in training, and takes the best in evaluation."""
        estimator: Literal["straight_through", "reinforce"] = "straight_through"
        """How `hard` addressing learns: by the gradient of the softened sample, or from the loss as a reward."""
        write: Literal["overwrite", "add"] = "overwrite"
        """Whether a write replaces a slot's content, or is added to it."""
        slot_codes: bool = True
        """Start with empty slots that each have a random code. `false` is the note's form: random content."""

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(inputs, options, reads=options.read_heads * options.width)
        self.options = options
        self.heads = options.read_heads + options.write_heads
        self.code = options.key if options.slot_codes else 0
        hidden = self.controller.outputs
        self.query = nn.Linear(hidden, self.heads * options.key)  # each head's Q
        key = torch.randn(self.heads, options.key, options.width + self.code) / options.key**0.5
        key[..., options.width :] *= 1.5  # writes must start out fairly sharp, or some seeds never find the memory
        self.key = nn.Parameter(key)  # each head's K
        self.content = nn.Linear(hidden, options.write_heads * options.width)  # each write head's W

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        template, slots, width = self.key, self.slots_for(length), self.options.width
        gaussian = torch.randn(batch, self.code or width, slots, generator=generator).to(template)
        return State(
            self.controller.initial_state(batch, length, generator),
            template.new_zeros(batch, width, slots) if self.code else INITIAL_CONTENT_SCALE * gaussian,
            gaussian[:, : self.code],
            template.new_zeros(batch, self.heads, slots),
            template.new_zeros(batch, self.options.read_heads * width),
            template.new_zeros(batch),
        )

    @property
    def is_sampling(self) -> bool:
        return self.training and self.options.addressing == "hard"

    def defines(self, hook: str) -> bool:
        """Soft addressing samples nothing, so that `blocks` can compile it with the other layers."""
        is_unused = self.options.addressing == "soft" and getattr(type(self), hook) in (Memory.noise, Memory.log_prob)
        return self.controller.defines(hook) if is_unused else super().defines(hook)

    def noise(self, state: State, generator: torch.Generator) -> Tensor | None:
        inner = super().noise(state, generator)
        if not self.is_sampling:
            return inner
        slot_noise = gumbel(state.weights.shape, generator).flatten(1)
        return slot_noise if inner is None else torch.cat([inner, slot_noise], dim=1)

    def log_prob(self, state: State) -> Tensor | None:
        inner = super().log_prob(state)
        if not self.is_sampling or self.options.estimator != "reinforce":
            return inner
        return state.log_prob if inner is None else state.log_prob + inner

    def choose(self, scores: Tensor, noise: Tensor | None) -> Tensor:
        """Return the (batch, heads, slots) addressing weights for `scores`, with optional Gumbel `noise`."""
        if self.options.addressing == "soft":
            return scores.softmax(-1)  # equation 3
        noisy = scores if noise is None else scores + noise
        hard = F.one_hot(noisy.argmax(-1), scores.shape[-1]).to(scores)  # equation 2
        if noise is None or self.options.estimator == "reinforce":
            return hard
        soft = noisy.softmax(-1)
        return hard + (soft - soft.detach())

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        options, noise = self.options, None
        if self.is_sampling:
            noise_width = state.weights[0].numel()
            x, noise = x[:, :-noise_width], x[:, -noise_width:].reshape(state.weights.shape)
        hidden, controller = self.controller(torch.cat([state.read, x], dim=-1), state.controller)  # equation 12

        # Equations 4 to 6. <q, K M_j> is <Kᵀ q, M_j>, which needs no key to be computed for each slot.
        probe = torch.einsum("bhk,hkw->bhw", self.query(hidden).unflatten(1, (self.heads, -1)), self.key)
        scores = torch.bmm(probe[..., : options.width], state.memory)
        if self.code:
            scores = scores.baddbmm(probe[..., options.width :], state.codes)
        weights = self.choose(scores, noise)
        log_prob = (weights * scores.log_softmax(-1)).sum((1, 2)) if self.is_sampling else state.log_prob
        reading, writing = weights.split([options.read_heads, options.write_heads], dim=1)
        read = torch.bmm(reading, state.memory.mT).flatten(1)

        content = self.content(hidden).tanh().unflatten(1, (options.width, -1))  # equation 7, bounded
        retained = state.memory * (1 - writing.mean(1, keepdim=True)) if options.write == "overwrite" else state.memory
        memory = retained.baddbmm(content, writing, alpha=1 / options.write_heads)  # equations 8 to 11
        output = torch.cat([hidden, read], dim=-1)  # equation 13
        return output, State(controller, memory, state.codes, weights, read, log_prob)

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        reads = self.options.read_heads
        return head_traces(after.weights[:, :reads], after.weights[:, reads:], after.memory)
