"""The training objective: the task's loss, the REINFORCE term, auxiliary losses and the bonus."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rnnbench.data.task import Batch, Task
from rnnbench.network import Network, Prediction


class Objective(NamedTuple):
    total: Tensor
    """The scalar that is differentiated."""
    loss: Tensor
    """The task's loss, in nats per target."""
    prediction: Prediction


class PassResult(NamedTuple):
    """What a forward and backward pass returns, beside the gradients."""

    loss: float
    get_logits: Callable[[], Tensor]
    """Returns (batch, answers, size), which is valid at the scored answers and until the next pass."""
    carried: list[Tensor] | None
    scalars: dict[str, float] = {}
    """The model's diagnostics and auxiliary losses, by log key."""


def compute_example_losses(task: Task, logits: Tensor, batch: Batch) -> Tensor:
    """Return each example's part of the mean loss of `logits` over the scored answers of `batch`."""
    scored = task.scored(batch)
    return task.targets.loss(logits, batch.targets).where(scored, 0).sum(1) / scored.sum().clamp(min=1)


def compute_objective(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    carried: list[Tensor] | None = None,
    progress: float = 1.0,
) -> Objective:
    samples = network.model.samples
    batch = batch.repeated(samples) if samples > 1 else batch
    outputs, model_output = prediction = network(batch, generator, carried, progress)
    outputs, batch = network.read_out_nodes(model_output, batch) or (outputs, batch)
    losses = compute_example_losses(network.task, outputs, batch)
    total = loss = losses.sum()
    if model_output.log_prob is not None:
        total = total + (compute_advantages(losses.detach(), samples) * model_output.log_prob).sum()
    for auxiliary_loss in model_output.auxiliary_losses.values():
        total = total + auxiliary_loss
    return Objective(total if model_output.bonus is None else total - model_output.bonus, loss, prediction)


def compute_advantages(losses: Tensor, samples: int) -> Tensor:
    """Return `losses` minus a REINFORCE baseline. The batch holds `samples` rollouts of each example."""
    if samples == 1:
        return losses - (losses.sum() - losses) / max(1, len(losses) - 1)  # the other examples' mean
    # The same example's other samples. Normalised, so that the policy keeps learning as the losses shrink.
    centered_losses = (losses.view(samples, -1) - losses.view(samples, -1).mean(0)).flatten()
    return centered_losses / (centered_losses.std() + 1e-12) / len(losses)
