"""Choose `hidden` to meet a budget of parameters or of state, by building the network and measuring it."""

import math
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch
from pydantic import ValidationError

from rnnbench.data.computation import count_steps
from rnnbench.data.padding import compute_total_lengths, extract_example
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch, Task
from rnnbench.errors import Refused
from rnnbench.execution.memory import MIN_WEIGHT_COPIES, MemoryLimit, get_memory_limit, is_out_of_memory
from rnnbench.model import measure_state_bytes
from rnnbench.network import Network
from rnnbench.parts import Part
from rnnbench.plugins.layers import PlainModel
from rnnbench.plugins.user_code import format_user_traceback
from rnnbench.spec.setup import Setup

MAX_BUDGET = 10**9
TOLERANCE = 0.5
MAX_SIZE_GAP = 1024
"""The search for the next allowed size ends this far beyond twice the last."""
MAX_PLATEAU = 32
"""A measure that is unchanged this far beyond twice the size is taken to be independent of `hidden`."""
SAMPLED_STEPS = 2**14
MAX_REJECTED_SIZES = 256
"""If a constructor fails at this many consecutive sizes, its error is raised."""
HEAD_OPTIONS = ("heads", "num_heads", "n_heads", "n_head", "nhead", "nheads", "head_dim", "headdim", "head_size")


def _find_size_error(part: Part, hidden: int) -> str | None:
    """Return the validation error of `part`, or of a nested part that inherits `hidden`, for `hidden`, or None."""
    values = {key: getattr(part.options, name) for key, name in part.options.key_names().items()}
    try:
        validated = part.kind.Options.model_validate({**(part.arguments if part.sources else values), "hidden": hidden})
    except ValidationError as error:
        return f"for {part.name}, {error.errors()[0]['msg'].removeprefix('Value error, ').rstrip('.')}."
    if validated.hidden != hidden:
        return f"{part.name} would make it {validated.hidden}."
    return find_inherited_size_error(part.changed(hidden=hidden))


def find_inherited_size_error(part: Part) -> str | None:
    """Return the validation error of a part nested in `part` for its inherited `hidden`, or None."""
    hidden = getattr(part.options, "hidden", None)
    for _, inner in part.inner():
        inherited = hidden if hidden and inner.inherits_hidden() else None
        if message := _find_size_error(inner, inherited) if inherited else find_inherited_size_error(inner):
            return message
    return None


def _get_head_multiple(model: Part) -> int:
    """Return the least common multiple of the head counts of the plain layers in `model`, which have no validator."""
    layers = [part.write() for part in model.walk() if issubclass(part.kind, PlainModel)]
    counts = [value for options in layers for key, value in options.items() if key in HEAD_OPTIONS]
    return math.lcm(*(count for count in counts if isinstance(count, int) and count > 0))


def fit_budget(setup: Setup) -> Part:
    """Return the model of `setup` with the `hidden` nearest its budget. Raise ValueError if outside the tolerance."""
    options, task = setup.network_options, setup.task.build()
    if "hidden" not in setup.model.kind.Options.model_fields:
        raise ValueError(f"a size budget requires the option 'hidden', which {setup.model.name} lacks.")
    with suppress(Refused):  # the planner reports it
        if options.state_bytes:
            return _fit_state(setup, task, options.state_bytes)
        if options.parameters:
            return _fit_parameters(setup, task, options.parameters)
    return setup.model


def _fit_parameters(setup: Setup, task: Task, budget: int) -> Part:
    if budget > (max_budget := min(MAX_BUDGET, get_memory_limit() // (4 * MIN_WEIGHT_COPIES))):
        raise ValueError(f"the budget {budget:,} exceeds the maximum for this machine, {max_budget:,}.")

    def count_parameters(model: Part) -> int:
        return replace(setup, model=model).build_network(task=task).count_parameters()

    try:
        return _find_nearest_size(setup.model, count_parameters, budget, "size", "parameters")
    except MemoryError:
        return setup.model  # the planner reports it


def _fit_state(setup: Setup, task: Task, budget: int) -> Part:
    if task.refusal(setup.train.lengths[-1]):
        return setup.model  # the planner reports it
    example, name = sample_longest_example(setup, task), setup.model.name

    def measure_state(model: Part) -> int:
        network = replace(setup, model=model).build_network(task=task, copies=MIN_WEIGHT_COPIES)
        if (byte_count := measure_final_state(network, example)) is None:
            raise ValueError(f"cannot measure {name}'s state_bytes: its state has no tensors. Set 'hidden'.")
        return byte_count

    try:
        return _find_nearest_size(setup.model, measure_state, budget, "state", "bytes of state")
    except Exception as error:
        if is_out_of_memory(error):
            raise ValueError(f"{name} does not fit in memory at this state size. Lower model.state_bytes.") from None
        raise


def find_nearest_width(setup: Setup, width: int) -> int | None:
    """Return the `hidden` nearest to `width` that the model of `setup` accepts, or None if it is far from `width`."""
    task = setup.task.build()

    def measure_width(model: Part) -> int:
        replace(setup, model=model).build_network(task=task)
        return int(model.write()["hidden"])

    with suppress(Refused, ValueError):
        return measure_width(_find_nearest_size(setup.model, measure_width, width, "width", "units"))
    return None


def sample_longest_example(setup: Setup, task: Task) -> Batch:
    """Return the longest of several examples of `task` at the longest training length of `setup`."""
    length = setup.train.lengths[-1]
    batch = task.draw(min(max(SAMPLED_STEPS // length, 16), 256), length, stream("state budget"))
    computation_steps = count_steps(setup.network_options.computation_steps, task.input_lengths(batch))
    return extract_example(task, batch, int((compute_total_lengths(task, batch) + computation_steps).argmax()))


@torch.no_grad()
def measure_final_state(network: Network, example: Batch) -> int | None:
    with MemoryLimit(get_memory_limit()):
        return measure_state_bytes(network.eval()(example, stream("state"))[1])


def _find_nearest_size(model: Part, measure: Callable[[Part], int], budget: int, quantity: str, unit: str) -> Part:
    """Return `model` with the `hidden` whose `measure` is nearest to `budget`, by doubling and bisection."""
    multiple = _get_head_multiple(model)
    rejected_sizes: list[int] = []

    @cache
    def is_allowed(hidden: int) -> bool:
        if hidden % multiple or _find_size_error(model, hidden):
            return False
        try:
            measure_size(hidden)
        except Exception as error:  # a user's constructor may reject a width, as nn.MultiheadAttention does
            if is_out_of_memory(error) or not format_user_traceback(error):
                raise
            rejected_sizes.append(hidden)
            if len(rejected_sizes) == MAX_REJECTED_SIZES:
                raise
            return False
        rejected_sizes.clear()
        return True

    def find_next_allowed(hidden: int) -> int | None:
        return next(filter(is_allowed, range(hidden, 2 * hidden + MAX_SIZE_GAP)), None)

    @cache
    def measure_size(hidden: int | None) -> float:
        return math.inf if hidden is None else measure(model.changed(hidden=hidden))

    def require_growth(hidden: int) -> None:
        if measure_size(hidden) == measure_size(find_next_allowed(2 * hidden + MAX_PLATEAU)):
            raise ValueError(
                f"a budget sets 'hidden', which does not change the {quantity} of this {model.name}: "
                f"it has {measure_size(hidden):,} {unit}."
            )

    low, high = 0, find_next_allowed(1)
    if high and measure_size(high) >= budget:
        require_growth(high)
    while high and measure_size(high) < budget:
        low, high = high, find_next_allowed(2 * high)
        if measure_size(high) == measure_size(low):
            require_growth(low)
    boundary = bisect_left(
        range(high or 2 * low), True, lo=low + 1, key=lambda size: measure_size(find_next_allowed(size)) >= budget
    )
    below, above = next(filter(is_allowed, range(boundary - 1, 0, -1)), None), find_next_allowed(boundary)
    if not (sizes := {size for size in (below, above) if size}):
        raise ValueError(f"a budget sets 'hidden', but no value of it is valid with these {model.name} options.")
    nearest = min(sizes, key=lambda hidden: abs(measure_size(hidden) - budget))
    if abs(measure_size(nearest) - budget) > TOLERANCE * budget:
        change = "Raise" if measure_size(nearest) > budget else "Lower"
        raise ValueError(f"the nearest {model.name} has {measure_size(nearest):,} {unit}. {change} the budget.")
    return model.changed(hidden=nearest)
