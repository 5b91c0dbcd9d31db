"""Multi-head attention (Vaswani et al. 2017), for `self_attention` and `transformer`.

Queries, keys and values are (batch, heads, time, width). Where there are more keys than queries, the first keys are
the past, so the last query and the last key belong to the same step. Keys that are one channel wider than the queries
hold the logarithm of a forget gate in that channel, so that it is cached and chunked with them.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, Self

import torch
from pydantic import PositiveInt, TypeAdapter, ValidationError, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench import options
from rnnbench.model import Model, Output, Steps
from rnnbench.models.heads import normal_linear
from rnnbench.options import OptionError

MIN_CHUNK_SIZE = 32
MASK_ALIGNMENT = 8
"""On CUDA, `scaled_dot_product_attention` copies a mask unless all strides but the last are multiples of this."""


class AttentionOptions(options.Options):
    hidden: PositiveInt = 64
    """The width of each step's vector: a multiple of twice the heads."""
    heads: PositiveInt = 4
    """Attention heads in each block."""

    @model_validator(mode="after")
    def _validate_head_width(self) -> Self:
        if self.hidden % (2 * self.heads):
            raise OptionError("hidden", f"must be a multiple of {2 * self.heads}, twice the number of heads.")
        return self


class SelfAttention(Model):
    """One layer of causal multi-head attention, as a mixer for `blocks`. Its state is its keys and values."""

    class Options(AttentionOptions):
        positions: Literal["rotary", "alibi", "none"] = "rotary"
        """How it knows the order of the steps. With `none` it has only the causal mask."""
        window: PositiveInt | None = None
        """Attend to only this many of the latest steps. On `text`, by default, the last window's and this one's."""
        forget_gate: bool = False
        """The Forgetting Transformer (Lin et al. 2025): each score gains the sum of log f over the steps after its key,
        with a gate f for each head. `positions` then defaults to `none`."""

        @model_validator(mode="before")
        @classmethod
        def _set_default_positions(cls, arguments: Any) -> Any:
            with suppress(ValidationError):  # the field's validator reports it
                if isinstance(arguments, dict) and TypeAdapter(bool).validate_python(arguments.get("forget_gate")):
                    return {"positions": "none"} | arguments
            return arguments

    recipe = {"lr": 2e-3}

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(outputs=options.hidden)
        self.heads, self.positions, self.window = options.heads, options.positions, options.window
        self.project = nn.Linear(inputs, 3 * options.hidden)
        self.join = nn.Linear(options.hidden, options.hidden)
        self.to_forget = normal_linear(inputs, options.heads, std=0.02, bias=True) if options.forget_gate else None

    def _project(self, steps: Steps) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = split_heads(self.project(steps.x), self.heads)
        if self.to_forget:
            keys = torch.cat([keys, F.logsigmoid(self.to_forget(steps.x)).mT.unsqueeze(-1)], dim=-1)
        if past := steps.window.states.get(self, steps.carried) if steps.window else steps.carried:
            keys, values = (torch.cat(pair, dim=2) for pair in zip(past, (keys, values), strict=True))
        return queries, keys, values

    def resumes(self, lengths: Sequence[int]) -> bool:
        return self.window is not None

    def forward(self, steps: Steps) -> Output:
        queries, keys, values = self._project(steps)
        if self.window:
            attended = attend_in_chunks(queries, keys, values, self.positions, self.window)
        else:
            attended = attend(queries, keys, values, self.positions)
        state = [_slice_last_steps(cache, self.window - 1) if self.window else cache for cache in (keys, values)]
        if steps.window:
            steps.window.states[self] = state

        def carry() -> list[Tensor]:
            step_count = self.window or steps.x.shape[1]
            caches = (_slice_last_steps(cache, step_count) for cache in state)
            return [cache.detach().clone(memory_format=torch.contiguous_format) for cache in caches]

        return Output(self.join(join_heads(attended)), state, carry=carry, serial_steps=1)

    def traces(self, steps: Steps) -> dict[str, Tensor]:
        """Return each head's attention weights for `show`, computed as its output for one-hot values."""
        queries, keys, _ = self._project(steps)
        time = torch.arange(keys.shape[2], device=keys.device)
        span = min(self.window or len(time), len(time))
        one_hot = F.one_hot(time % span).to(keys).expand(*keys.shape[:3], -1)
        weights, rows = attend_in_chunks(queries, keys, one_hot, self.positions, span), "step attended to"
        if self.window:
            columns = (time[-queries.shape[2] :, None] - time[:span]) % span
            weights, rows = weights.gather(3, columns.expand_as(weights)), "steps back"
        return {f"attention head {head}, by {rows}": matrix for head, matrix in enumerate(weights.unbind(1))}


def _slice_last_steps(x: Tensor, steps: int) -> Tensor:
    return x[:, :, max(0, x.shape[2] - steps) :]


def split_heads(projected: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Split `projected`, (batch, time, 3 * heads * width), into queries, keys and values."""
    return torch.unflatten(projected, 2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def join_heads(attended: Tensor) -> Tensor:
    return attended.transpose(1, 2).flatten(2)


def angles(time: int, width: int, like: Tensor) -> Tensor:
    """Return the angles t / 10000^(2i / width), (time, width / 2), with the dtype and device of `like`."""
    positions = torch.arange(time, dtype=like.dtype, device=like.device)
    pairs = torch.arange(0, width, 2, dtype=like.dtype, device=like.device)
    return positions.unsqueeze(1) * 10_000 ** (-pairs / width)


def apply_rotary(x: Tensor, past: int = 0) -> Tensor:
    """Apply the rotary position embedding of Su et al. (2021) to `x`, whose first step has the position `past`."""
    angle = angles(past + x.shape[-2], x.shape[-1], x)[past:]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * angle.cos() - second * angle.sin(), first * angle.sin() + second * angle.cos()], dim=-1)


def alibi_slopes(heads: int) -> list[float]:
    """Return the ALiBi slopes (Press et al. 2022). Heads beyond a power of two interleave the next power's slopes."""
    power = 2 ** (heads.bit_length() - 1)
    exponents = [*range(1, power + 1), *(extra + 0.5 for extra in range(heads - power))]
    return [2 ** (-8 * exponent / power) for exponent in exponents]


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: str,
    window: int | None = None,
    visible: Tensor | None = None,
) -> Tensor:
    """Return causal attention. The mask `visible` replaces the causal mask if there is no cache, `window` or ALiBi."""
    (_, heads, time, _), length = queries.shape, keys.shape[2]
    if keys.shape[3] > queries.shape[3]:
        return attend_with_forget_gate(queries, keys, values, positions, window)
    if positions == "rotary":
        queries, keys = apply_rotary(queries, past=length - time), apply_rotary(keys)
    if positions != "alibi" and length == time <= (window or time):
        return F.scaled_dot_product_attention(queries, keys, values, visible, is_causal=visible is None)
    distance = torch.arange(length - 1, -time, -1, device=keys.device)
    slopes = keys.new_tensor(alibi_slopes(heads) if positions == "alibi" else [0])
    bias = (-slopes[:, None] * distance).masked_fill((distance < 0) | (distance >= (window or length)), -torch.inf)
    # With the queries reversed, each mask row is the previous row shifted by one, so all are views of one vector.
    if keys.is_cpu:
        return F.scaled_dot_product_attention(queries.flip(2), keys, values, bias.unfold(1, length, 1)[None]).flip(2)
    return attend_with_aligned_masks(queries.flip(2), keys, values, bias).flip(2)


def attend_with_forget_gate(
    queries: Tensor, keys: Tensor, values: Tensor, positions: str, window: int | None
) -> Tensor:
    """Return causal attention with c_i - c_j added to each score, where c is the cumulative sum of log f.

    Softmax ignores c_i, and -c_j is the product of an extra channel of queries and keys. So no time × time mask exists.
    A second channel adds zero with c_i's gradient, which cancels the rounding error that c_j's accumulates over time.
    """
    keys, log_forget = keys[..., :-1], keys[..., -1:]
    if positions == "rotary":
        queries, keys = apply_rotary(queries, past=keys.shape[2] - queries.shape[2]), apply_rotary(keys)
    width = queries.shape[3]
    extra = 2 + -(width + 2) % MASK_ALIGNMENT  # the fused kernels need equal, aligned widths
    sums = log_forget.cumsum(2)
    query_sums = sums[:, :, -queries.shape[2] :]
    query_channels = F.pad(query_sums - query_sums.detach(), (1, extra - 2), value=1)
    queries = (
        torch.cat([queries * width**-0.5, query_channels], -1) * (width + extra) ** 0.5
    )  # undoes the default scale
    keys = torch.cat([keys, -sums, F.pad(torch.ones_like(sums), (0, extra - 2))], dim=-1)
    attended = attend(queries, keys, F.pad(values, (0, extra)), "alibi" if positions == "alibi" else "none", window)
    return attended[..., :-extra]


def attend_with_aligned_masks(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Attend with the additive mask `mask[head, i, j] = bias[head, i + j]`, in memory that is linear in the length.

    A view of `bias` for all queries has a row stride of 1, which PyTorch would copy to (heads, time, length). Each call
    takes every `MASK_ALIGNMENT`-th query instead, so its mask is a view with that row stride.
    """
    attended = values.new_empty(*queries.shape[:3], values.shape[3])
    for offset in range(min(MASK_ALIGNMENT, queries.shape[2])):
        query_group = queries[:, :, offset::MASK_ALIGNMENT]
        padded = F.pad(bias[:, offset:], (0, MASK_ALIGNMENT - (bias.shape[1] - offset) % MASK_ALIGNMENT))
        shape = (1, len(bias), query_group.shape[2], keys.shape[2])
        mask = padded.as_strided(shape, (padded.numel(), padded.shape[1], MASK_ALIGNMENT, 1))
        attended[:, :, offset::MASK_ALIGNMENT] = F.scaled_dot_product_attention(query_group, keys, values, mask)
    return attended


def attend_in_chunks(queries: Tensor, keys: Tensor, values: Tensor, positions: str, window: int) -> Tensor:
    """Compute `attend` in linear time: each query chunk attends to its keys and the previous `window - 1`."""
    time, length, size = queries.shape[2], keys.shape[2], max(window, MIN_CHUNK_SIZE)
    if time <= 2 * size:
        return attend(queries, keys, values, positions, window)
    past = length - time
    first = attend(queries[:, :, :size], keys[:, :, : past + size], values[:, :, : past + size], positions, window)

    def split_chunks(x: Tensor, overlap: int) -> Tensor:
        """Return all chunks of `x` but the first, stacked along the batch dimension."""
        rest = F.pad(x[:, :, -(time - size + overlap) :], (0, 0, 0, -time % size))
        return rest.unfold(2, overlap + size, size).permute(0, 2, 1, 4, 3).flatten(0, 1).contiguous()

    chunks = split_chunks(queries, 0), split_chunks(keys, window - 1), split_chunks(values, window - 1)
    remaining = attend(*chunks, positions, window)
    remaining = torch.unflatten(remaining, 0, (len(queries), -1)).transpose(1, 2).flatten(2, 3)
    return torch.cat([first, remaining[:, :, : time - size]], dim=2)
