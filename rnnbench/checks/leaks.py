"""Detect features that depend on an earlier batch, on other examples of the batch, or on later steps.

Each test replaces part of the input with noise, and compares the features that must not depend on that part. Shapes,
lengths and random seeds are the same in all passes, so a correct model differs only by floating-point rounding.
"""

import math
import random
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from enum import Enum
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnbench.cell import Cell, Unrolled
from rnnbench.data.streams import seed_global_generators, stream
from rnnbench.data.task import within
from rnnbench.model import Model, Steps

RELATIVE_TOLERANCE = 1e-4
"""The largest difference that always counts as rounding, relative to the feature's largest magnitude."""
INPUT_PERTURBATION = 1e-6
"""A relative change of the input of the order of rounding. Its effect measures how much the model amplifies that."""
AMPLIFICATION_MARGIN = 30
MIN_DETECTIONS, MAX_BATCHES = 3, 6
"""A leak must show on `MIN_DETECTIONS` of `MAX_BATCHES` batches, since rounding can flip an argmax in one."""
MAX_CAUSALITY_PASSES = 4
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Leak(Enum):
    """A forbidden dependency of the features, in order of diagnosis: each leak also fails the later leaks' tests."""

    EARLIER_BATCHES = "earlier batches"
    OTHER_EXAMPLES = "other examples"
    LATER_STEPS = "later steps"


LEAK_MESSAGES = {
    Leak.EARLIER_BATCHES: (
        "state survives between batches: an input's features depend on the batches before it ({context}). "
        "Reset any state at the start of forward, cache nothing that depends on the input, "
        "and draw noise from torch's global generator or Steps.generator"
    ),
    Leak.OTHER_EXAMPLES: (
        "it mixes examples: an example's features depend on the other examples of its batch ({context}). "
        "Time and batch may be swapped: the input is (batch, time, width), so PyTorch's recurrent and attention "
        "layers need batch_first=True. Otherwise look for a statistic over the batch, or a broadcasting error"
    ),
    Leak.LATER_STEPS: "it is not causal: its features depend on later steps, so it reads ahead ({context})",
}


def format_leak(leak: Leak, training: bool, input_description: str, is_forecast: bool = False) -> str:
    """Return the error message for `leak`, which was found on the batch that `input_description` describes."""
    mode = "training" if training else "evaluation"
    message = LEAK_MESSAGES[leak].format(context=f"in {mode} mode, {input_description}")
    remedy = "This task's targets are its next inputs" if is_forecast else "If by design, set causal = False"
    return f"{message}. {remedy}" if leak is Leak.LATER_STEPS else message


class _ForwardPass(NamedTuple):
    features: Tensor
    next_draws: tuple[float, ...]
    """One draw from each generator after the pass. They are equal for passes that drew equally many numbers."""


def is_step_loop(model: Model) -> bool:
    """Return whether `model` is a cell that receives one step per call, and so runs the same code at every length."""
    return isinstance(model, Unrolled) and type(model.cell).fused is Cell.fused and not model.cell.defines("start")


def _list_split_steps(step_count: int) -> list[int]:
    """Return 1 to `step_count - 1`, with the ends and the usual chunk boundaries first, and the rest shuffled."""
    boundaries = [1, step_count - 1, *(2**exponent for exponent in range(step_count.bit_length(), 0, -1))]
    shuffled = torch.randperm(step_count, generator=stream("leaks", "split steps")).tolist()
    return [step for step in dict.fromkeys([*boundaries, *shuffled]) if 0 < step < step_count]


class _BatchProbe:
    """Runs `model`, in its current mode, on variants of one batch."""

    def __init__(self, model: Model, steps: Steps, noise_key: str = "noise") -> None:
        self.model, self.steps, self.x = model, steps, steps.x.detach()
        self.unpadded = within(steps.lengths, self.x.shape[1])
        self.noise_generator = stream("leaks", noise_key)
        self.module_generators = [
            (module, name, deepcopy(value))
            for module in model.modules()
            for name, value in vars(module).items()
            if isinstance(value, GENERATOR_TYPES)
        ]
        # The first pass fills caches and lazy buffers, and gives any surviving state a value that never recurs.
        self.accepts_noise = True
        try:
            self.warm_up_draws = self._run_with_replacement(torch.zeros_like(self.unpadded)).next_draws
        except (RuntimeError, ValueError, IndexError, AssertionError):  # it decodes its one-hot input
            self.accepts_noise = False
            self.warm_up_draws = self._run_with_replacement(torch.zeros_like(self.unpadded)).next_draws
        self.reference = self._run_model(self.x.clone())

    def _draw_noise(self) -> Tensor:
        return torch.randn(self.x.shape, generator=self.noise_generator).to(self.x)

    def _run_model(self, x: Tensor) -> _ForwardPass:
        seed_global_generators(x.device, "leaks")
        for module, name, module_generator in self.module_generators:
            setattr(module, name, deepcopy(module_generator))
        generator = stream("leaks", "model")
        features = self.model(self.steps._replace(x=x, generator=generator)).features
        torch_draws = torch.rand((), generator=generator).item(), torch.rand((), device=x.device).item()
        return _ForwardPass(features.detach().clone(), (*torch_draws, np.random.random(), random.random()))

    def _run_with_replacement(self, unchanged: Tensor) -> _ForwardPass:
        """Replace the steps outside the (batch, time) mask `unchanged`, with noise or else with other symbols."""
        magnitude = float(self.x.square().mean().sqrt()) or 1.0
        replacement = magnitude * self._draw_noise() if self.accepts_noise else self.x.roll(1, dims=-1)
        return self._run_model(self.x.where(unchanged.unsqueeze(-1), replacement))

    def _measure_difference(self, features: Tensor) -> Tensor:
        """Return (batch, time) relative differences from the reference, with 0 for padding and non-finite values."""
        reference, unpadded = self.reference.features, self.unpadded.unsqueeze(-1)
        scale = (torch.maximum(reference.abs(), features.abs()) * unpadded).nan_to_num(0, 0).amax((0, 1))
        scale = scale.clamp(min=1e-3 * float(scale.max()))  # a feature that cancels to zero holds only rounding
        return ((features - reference).abs() * unpadded / scale).nan_to_num(0, 0).amax(-1)

    @cached_property
    def _amplified_rounding(self) -> Tensor:
        """The maximum effect of `INPUT_PERTURBATION` up to each step, of shape (time,)."""
        # Magnitudes only grow, so that a model which truncates its input to integers reads the same ones.
        perturbed = self._run_model(self.x * (1 + self.accepts_noise * INPUT_PERTURBATION * self._draw_noise().abs()))
        return self._measure_difference(perturbed.features).amax(0).cummax(0).values

    def _changes_features(self, unchanged: Tensor) -> bool:
        """Return whether the features inside the mask `unchanged` depend on the input outside it."""
        result = self._run_with_replacement(unchanged)
        if not result.next_draws == self.reference.next_draws == self.warm_up_draws:
            return False  # as in rejection sampling, the input decides how many numbers are drawn, so the noise differs
        excess = self._measure_difference(result.features) * unchanged - RELATIVE_TOLERANCE
        return bool((excess > 0).any() and (excess > AMPLIFICATION_MARGIN * self._amplified_rounding).any())

    def _iter_example_masks(self) -> Iterator[Tensor]:
        """Yield masks of unchanged examples: the first, then the odd indexes, then the remaining even indexes."""
        rows = torch.arange(len(self.x), device=self.x.device).unsqueeze(1)
        for kept_rows in (rows == 0, rows % 2 == 1, (rows % 2 == 0) & (rows > 0)):
            if kept_rows.any() and not kept_rows.all():
                yield kept_rows.expand_as(self.unpadded)

    def _iter_prefix_masks(self) -> Iterator[Tensor]:
        """Yield masks with a different prefix length per example, so that one pass tests many split steps."""
        batch_size, step_count = self.unpadded.shape
        split_steps = torch.tensor(_list_split_steps(step_count), device=self.x.device)
        pass_count = min(math.ceil(len(split_steps) / batch_size), MAX_CAUSALITY_PASSES)
        for indices in torch.arange(pass_count * batch_size).view(pass_count, batch_size):
            last_steps = (split_steps[indices % len(split_steps)] - 1) % (self.steps.lengths - 1).clamp(min=1)
            yield within(last_steps + 1, step_count)

    def differs_from_reference(self, result: _ForwardPass) -> bool:
        return bool((self._measure_difference(result.features) > RELATIVE_TOLERANCE).any())

    def has_leak(self, leak: Leak) -> bool:
        if leak is Leak.EARLIER_BATCHES:
            # The previous batch is the reference's own input, whereas noise preceded the reference.
            return self.differs_from_reference(self._run_model(self.x.clone()))
        masks = self._iter_example_masks() if leak is Leak.OTHER_EXAMPLES else self._iter_prefix_masks()
        return any(map(self._changes_features, masks))


def find_leak(model: Model, draw_steps: Callable[[int], Steps], leaks: Collection[Leak]) -> Leak | None:
    """Return the first of `leaks` that `model` has in its current mode. `draw_steps(index)` returns a test batch."""
    probe = _BatchProbe(model, draw_steps(0))
    for leak in Leak:
        if leak in leaks and probe.has_leak(leak):
            repeats = (_BatchProbe(model, draw_steps(index)).has_leak(leak) for index in range(1, MAX_BATCHES))
            if 1 + sum(islice(filter(None, repeats), MIN_DETECTIONS - 1)) == MIN_DETECTIONS:
                return leak
    return None


@torch.no_grad()
def caches_first_batch(model: Model, steps: Steps) -> bool:
    """Return whether an unused `model` keeps values of its first evaluation batch, as a cache keyed by shape does.

    Such state is written once, so `find_leak` cannot observe it. Two copies of the model get different first batches.
    """
    model.train()(steps.select([0, 1]))  # data-dependent initialisation in training is no leak
    first, second = (_BatchProbe(deepcopy(model.eval()), steps, noise_key) for noise_key in ("first", "second"))
    return first.differs_from_reference(second.reference)


def reads_ahead_in_training(model: Model, draw_steps: Callable[[int], Steps]) -> bool:
    """Return whether training-mode features depend on later steps, other than through batch or running statistics.

    Such statistics, as in batch normalisation, span all steps in training, and are constants in evaluation.
    """
    if not find_leak(model.train(), draw_steps, [Leak.LATER_STEPS]):
        return False
    probes = (_BatchProbe(model, draw_steps(index)) for index in range(MAX_BATCHES))
    return not any(probe.has_leak(Leak.EARLIER_BATCHES) or probe.has_leak(Leak.OTHER_EXAMPLES) for probe in probes)
