"""Run a trained network on user-supplied input."""

from typing import Any

import torch
from torch import Tensor

from rnnbench.data.spaces import Symbols
from rnnbench.data.streams import gumbel, seed_global_generators, stream
from rnnbench.data.task import Batch, Task
from rnnbench.errors import InputError
from rnnbench.network import Network

TOP_K = 10


def _add_blank_targets(task: Task, inputs: Tensor) -> Batch:
    """Return a batch of `inputs` with as many zero targets as `task`'s examples of the same step count."""
    step_count = inputs.shape[1]
    answer_count = {"one": 1, "steps": step_count}.get(task.answers)
    if answer_count is None:
        batches = (task.draw(1, length, stream(0)) for length in range(step_count, 0, -1) if not task.refusal(length))
        if not (example := next((batch for batch in batches if batch.inputs.shape[1] == step_count), None)):
            raise InputError(f"no example of this task has {step_count} steps. 'rnnbench sample' prints valid inputs.")
        answer_count = example.targets.shape[1]
    return Batch(inputs, torch.zeros(1, answer_count, *task.targets.shape, dtype=torch.long))


def _sample_text(network: Network, inputs: Tensor, count: int, temperature: float, seed: int, window: int) -> str:
    """Return `count` symbols, each sampled given the previous `window` symbols, or the prompt length if greater."""
    generator, window = stream("generate", seed), max(window, inputs.shape[1])
    for _ in range(count):
        context = inputs[:, -window:]
        logits = network(Batch(context, context.roll(-1, 1)), stream("predict")).outputs[:, -1]
        noise = gumbel(logits.shape, generator)
        inputs = torch.cat([inputs, (logits + temperature * noise).argmax(1, keepdim=True)], dim=1)
    return network.task.write(network.task.inputs.spell(inputs[0, -count:]))


@torch.no_grad()
def predict_from_text(
    network: Network, text: str, window: int, generate: int, temperature: float, seed: int
) -> dict[str, Any]:
    task = network.task
    seed_global_generators(network.device, "predict", seed)
    if generate and not task.forecast:
        raise InputError("--generate needs a model that predicts the next symbol (task next_word or text).")
    try:
        parsed = task.read(text)
    except ValueError as error:
        raise InputError(f"cannot parse the input: {error}. 'rnnbench sample' shows the notation.") from None
    batch = parsed if isinstance(parsed, Batch) else _add_blank_targets(task, parsed)
    is_discrete = isinstance(task.targets, Symbols) or not batch.targets.is_floating_point()
    is_blank = is_discrete and (batch.targets == -1).all()
    has_targets = isinstance(parsed, Batch) and not is_blank
    if task.forecast and not has_targets:
        batch = batch._replace(targets=batch.inputs.roll(-1, 1))  # the last target is never fed back
    outputs = network(batch._replace(targets=batch.targets.clamp(min=0)), stream("predict")).outputs
    decoded = task.trim(task.targets.decode(outputs)[0], batch)
    prediction: dict[str, Any] = {
        "output": task.targets.spell(decoded),
        "target": task.spell(batch)[0]["target"] if has_targets else None,
    }
    if isinstance(task.targets, Symbols) and (task.forecast or task.answers == "one"):
        probabilities, symbols = outputs[0, -1].softmax(-1).topk(min(TOP_K, task.targets.size))
        prediction["likeliest"] = dict(zip(task.targets.spell(symbols), probabilities.tolist(), strict=True))
    if generate:
        prediction["generated"] = _sample_text(network, batch.inputs, generate, temperature, seed, window)
    return prediction
