"""One update: the batch for a step, the learning rate at that step, and the optimiser."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import torch

from rnnbench.compiler import torch_internals
from rnnbench.data.streams import seed_global_generators, stream
from rnnbench.data.task import Batch
from rnnbench.errors import Diverged, InputError
from rnnbench.execution.eager import METRIC_HOOKS
from rnnbench.model import Output
from rnnbench.network import Network
from rnnbench.spec.schema import Train
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.executors import find_compilable_stages
from rnnbench.training.flat_parameters import FlatAdam, FlatParameters
from rnnbench.training.objective import Objective, PassResult, compute_objective
from rnnbench.training.optimizers import make_optimizer
from rnnbench.training.schedule import Schedule

if TYPE_CHECKING:
    from rnnbench.training.compiled_update import BatchLayout, CompiledUpdate

MAX_PREFETCHED_BATCHES, MAX_PREFETCHED_ELEMENTS = 32, 2**16


class Update(NamedTuple):
    batch: Batch
    get_logits: Callable[[], torch.Tensor]
    loss: float
    gradient_norm: float
    """The norm before clipping."""
    lr: float
    """The learning rate of the first parameter group."""
    scalars: dict[str, float]
    """The model's diagnostics and auxiliary losses, by log key."""


def _collect_scalars(output: Output) -> dict[str, float]:
    scalars = {f"{hook}/{name}": value for hook in METRIC_HOOKS for name, value in getattr(output, hook).items()}
    for name, value in scalars.items():
        if not (isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)):
            raise InputError(
                f"{name} must be one number. Use steps.mean(values), which averages over the unpadded steps."
            )
    return {name: float(value.detach() if torch.is_tensor(value) else value) for name, value in scalars.items()}


@runtime_checkable
class HasModes(Protocol):
    """An optimiser that evaluates other parameter values than it trains, as the schedule-free ones do."""

    def train(self) -> object: ...

    def eval(self) -> object: ...


class Updater:
    def __init__(
        self, network: Network, train: Train, seed: int, lr_scale: float = 1.0, state: Checkpoint | None = None
    ) -> None:
        self.network, self.train, self.seed, self.device = network, train, seed, network.device
        self.schedule = Schedule(train, network.task, seed, state)
        self.carried: list[torch.Tensor] | None = None
        self.parameters: list[torch.Tensor] = list(network.parameters())
        self.optimizer = make_optimizer(network, train)
        self.peak_lrs = [float(group["lr"]) * lr_scale for group in self.optimizer.param_groups]
        if isinstance(self.optimizer, HasModes):
            self.optimizer.train()
        self._step_optimizer: Callable[[], object] = self.optimizer.step
        self._prefetched: dict[int, tuple[int, Batch, BatchLayout | None]] = {}
        # A built-in task draws only from its own generator, so the order of its draws does not matter.
        self._may_prefetch = type(network.task).__module__.startswith("rnnbench.tasks.")
        self.flat: FlatParameters | None = None
        self.compiled: CompiledUpdate | None = None
        if stages := find_compilable_stages(network, train.batch):
            from rnnbench.training import compiled_update  # it loads LLVM

            grouped = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
            flat = self.flat = FlatParameters(dict.fromkeys([*grouped, *self.parameters]))
            if FlatAdam.supports_optimizer(self.optimizer):
                self._step_optimizer = FlatAdam(self.optimizer, flat).step
            self.compiled = compiled_update.CompiledUpdate(network, stages, flat)

    @contextmanager
    def use_evaluation_weights(self) -> Iterator[None]:
        """Context manager that calls the optimiser's `eval()` on entry and its `train()` on exit, if it has both."""
        if not isinstance(self.optimizer, HasModes):
            yield
            return
        training_values = [parameter.detach().clone() for parameter in self.parameters]
        self.optimizer.eval()
        try:
            yield
        finally:
            self.optimizer.train()
            # The round trip has rounding error, which would make training depend on when it is validated.
            with torch.no_grad():
                torch_internals.foreach_copy_(self.parameters, training_values)

    def draw_batch(self, step: int, length: int) -> Batch:
        """Return the batch of update `step`, at `length`, on the network's device."""
        seed_global_generators(self.device, self.seed, "train", step)  # the task may draw from them too
        batch = self.network.task.training_batch(self.train.batch, length, self.seed, step)
        return batch if self.device.type == "cpu" else batch.to(self.device)

    def fetch_batch(self, step: int) -> tuple[int, Batch, "BatchLayout | None"]:
        """Return the length, batch and layout of update `step`, and seed the global generators as `draw_batch` does.

        A compiled pass evicts the task's code from the cache, so the next steps' batches are drawn at the same time.
        """
        length = self.schedule.sample_length(step)
        if not self.compiled or not self._may_prefetch:
            return length, self.draw_batch(step, length), None
        if step not in self._prefetched or self._prefetched[step][0] != length:  # lengths may have been admitted
            self._prefetched, element_count = {}, 0
            for next_step in range(step, step + MAX_PREFETCHED_BATCHES):
                length = self.schedule.sample_length(next_step)
                batch = self.network.task.training_batch(self.train.batch, length, self.seed, next_step)
                self._prefetched[next_step] = length, batch, self.compiled.lay_out_batch(batch)
                element_count += batch.inputs.numel()
                if element_count > MAX_PREFETCHED_ELEMENTS or next_step == self.train.steps:
                    break
        seed_global_generators(self.device, self.seed, "train", step)
        return self._prefetched.pop(step)

    def compute_objective(self, step: int, batch: Batch) -> Objective:
        generator, progress = stream(self.seed, "train", step, "model"), self.schedule.get_progress(step)
        return compute_objective(self.network, batch, generator, self.carried, progress)

    def __call__(self, step: int, length: int) -> Update:
        return self.train_on_batch(step, self.draw_batch(step, length))

    def compute_gradients(self, step: int, batch: Batch, layout: "BatchLayout | None" = None) -> PassResult:
        """Set each parameter's `grad` for `batch`, the batch of update `step`."""
        if self.compiled and (layout := layout or self.compiled.lay_out_batch(batch)):
            make_generator = partial(stream, self.seed, "train", step, "model")
            if result := self.compiled.compute_gradients(layout, make_generator, self.carried):
                return result
        self.zero_gradients()
        total, task_loss, (logits, output) = self.compute_objective(step, batch)
        total.backward()
        carried = output.carry() if output.carry and self.network.task.streams else None
        return PassResult(task_loss.item(), logits[: len(batch.inputs)].detach, carried, _collect_scalars(output))

    def zero_gradients(self) -> None:
        for parameter in self.parameters:  # a user's optimiser may omit some
            parameter.grad = None
        if self.flat:
            self.flat.is_assigned = self.flat.has_all_gradients = False

    def train_on_batch(self, step: int, batch: Batch, layout: "BatchLayout | None" = None) -> Update:
        loss, get_logits, carried, scalars = self.compute_gradients(step, batch, layout)
        if not math.isfinite(loss):
            raise Diverged(f"the loss is NaN or infinite at step {step}")
        for name, value in scalars.items():
            if name.startswith("auxiliary_losses/") and not math.isfinite(value):
                raise Diverged(f"the auxiliary loss '{name.partition('/')[2]}' is NaN or infinite at step {step}")
        norm = self._clip_gradients(step)
        for group, peak_lr in zip(self.optimizer.param_groups, self.peak_lrs, strict=True):
            group["lr"] = self.schedule.scale_lr(peak_lr, step)
        self._step_optimizer()
        self.carried = carried
        return Update(batch, get_logits, loss, norm, self.schedule.scale_lr(self.peak_lrs[0], step), scalars)

    def _clip_gradients(self, step: int) -> float:
        """Clip the gradients and return their norm. `clip_grad_norm_` also groups them by device, which is slower."""
        if self.flat and self.flat.is_assigned:
            total = torch.linalg.vector_norm(*(grads := [self.flat.gradient]))
        else:
            grads = [grad for parameter in self.parameters if (grad := parameter.grad) is not None]
            total = torch.linalg.vector_norm(torch.stack(torch_internals.foreach_norm(grads)))
        if not math.isfinite(norm := total.item()):
            raise Diverged(f"the loss's gradient is NaN or infinite at step {step}")
        if self.train.clip and norm > self.train.clip:
            torch_internals.foreach_mul_(grads, self.train.clip / (total + 1e-6))
        return float(norm)
