"""The training loop. It is independent of the model and the task, and keeps all its state in the checkpoint."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from rnnbench.data.streams import derive_seed
from rnnbench.errors import Diverged, InputError
from rnnbench.evaluation.accumulator import MetricAccumulator
from rnnbench.evaluation.scoring import score_validation_set
from rnnbench.network import Network
from rnnbench.plugins.loading import Function
from rnnbench.spec.schema import Train
from rnnbench.store.checkpoint import Checkpoint, Weights, list_unstorable_types
from rnnbench.store.log import PLOT_EVERY, Log, is_logged
from rnnbench.training.background import run_interruptibly
from rnnbench.training.monitor import Monitor, Progress, Stopped
from rnnbench.training.schedule import get_admitted_length
from rnnbench.training.update import Updater
from rnnbench.training.weights import copy_weights, find_changed_weights, load_weights

CHECKPOINT_INTERVAL_SECONDS = 60
REPORT_INTERVAL_SECONDS = 0.2
EARLY_AUDIT_STEPS, AUDIT_INTERVAL = (1, 8, 51, 346), 997
"""Compiled code is audited at these updates, at each multiple of the interval, and at the last."""
VALIDATION_FIELDS = ("best_weights", "best_step", "best_score", "best_loss", "held", "stale", "seconds")
"""The fields of a checkpoint that a validation changes, in addition to the curve and any buffers."""


class AuditFailed(Exception):
    """Compiled code has differed from the eager loop, so the updates since the start cannot be trusted."""


def has_converged(state: Checkpoint, train: Train) -> bool:
    """Return whether the checkpoint `state` meets an early-stopping criterion of `train`."""
    options = train.validation
    return train.early_stop and (state.held >= options.hold or state.stale >= (options.patience or math.inf))


def extend_checkpoint(shorter: Checkpoint, train: Train) -> Checkpoint:
    """Convert the final checkpoint `shorter` into that of a run with the budget of `train`, at the same step."""
    state = replace(shorter, before_validation={}, continued_from=shorter.step)
    if before := shorter.before_validation:
        state = replace(state, **before | {"weights": shorter.weights | before["weights"]}, curve=shorter.curve[:-1])
    state.finished = has_converged(state, train)
    return state


class Trainer:
    def __init__(
        self,
        network: Network,
        train: Train,
        seed: int,
        state: Checkpoint,
        trial_directory: Path,
        log: Log,
        monitor: Monitor,
        parent: str | None = None,
    ) -> None:
        """`parent` is a digest of the weights of `init_from`. It seeds the batches, so that none is repeated."""
        self.network, self.train, self.seed = network, train, seed
        self.state, self.trial_directory, self.log, self.monitor = state, trial_directory, log, monitor
        batch_seed = seed if parent is None else derive_seed(seed, "init_from", parent)
        self.updater = Updater(network, train, batch_seed, state=state)
        self.schedule = self.updater.schedule
        self.is_audited = True
        """Whether the latest compiled update has been compared with the eager loop."""
        if state.weights:
            load_weights(network, state.weights, trial_directory)
            self.updater.optimizer.load_state_dict(state.optimizer)
            self.updater.carried = state.carried and [tensor.to(network.device) for tensor in state.carried]

    def run(self) -> None:
        """Train until `state.finished`. Raises AuditFailed, Diverged or Stopped."""
        try:
            self.run_updates()
        except Diverged:
            self.audit_last_update()  # the eager loop may not diverge
            raise

    def run_updates(self) -> None:
        state, monitor = self.state, self.monitor
        if not state.weights:
            state.best_weights, state.vocabulary = copy_weights(self.network), self.network.hash_vocabulary()
            state.space_digests = self.network.hash_spaces()
            self.save()
        if self.is_validation_due():  # there are no updates to make, or the last run stopped in a validation
            self.validate()
            self.save()
        last_save_seconds, last_report_seconds = state.seconds, -math.inf
        while not state.finished:
            if monitor.stopping():
                self.save()
                raise Stopped
            start_time = self.network.executor.read_clock()
            save_due = state.seconds - last_save_seconds > CHECKPOINT_INTERVAL_SECONDS
            loss = self.run_update(audit=save_due or self.is_audit_step(state.step + 1))
            state.seconds += self.network.executor.read_clock() - start_time
            if validates := self.is_validation_due():
                self.validate()
            if save_due or state.finished or (self.is_audited if state.compiled else validates):
                self.save()
                last_save_seconds = state.seconds
            if state.finished or state.seconds - last_report_seconds > REPORT_INTERVAL_SECONDS:
                last_score = state.curve[-1][2] if state.curve else None
                monitor.report(Progress("training", state.step, self.schedule.estimate_step_count(), loss, last_score))
                last_report_seconds = state.seconds

    def is_validation_due(self) -> bool:
        step, curve = self.state.step, self.state.curve
        is_scheduled = self.schedule.is_exhausted(step) or (step > 0 and step % self.train.validation.every == 0)
        return is_scheduled and not (curve and curve[-1][0] == step)

    def is_audit_step(self, step: int) -> bool:
        return step in EARLY_AUDIT_STEPS or step % AUDIT_INTERVAL == 0

    def audit_last_update(self) -> None:
        """Audit the compiled code on the next batch, without an update, unless the latest update was audited.

        Call it only when this network stops training, since the extra passes may change its buffers.
        """
        network, step = self.network, self.state.step + (not self.schedule.is_exhausted(self.state.step))
        if not self.is_audited:
            network.executor.request_audit()
            for training in (False, True):
                with suppress(Exception), torch.set_grad_enabled(training):  # an error belongs to the next update
                    network.train(training)
                    batch = self.updater.draw_batch(step, self.schedule.sample_length(step))
                    (self.updater.compute_gradients if training else self.updater.compute_objective)(step, batch)
            self.is_audited = True
        self.require_no_mismatch()

    def require_no_mismatch(self) -> None:
        if self.network.executor.mismatch:
            raise AuditFailed

    def run_update(self, audit: bool) -> float:
        step, task = self.state.step + 1, self.network.task
        length, batch, layout = self.updater.fetch_batch(step)
        token_count = self.network.count_tokens(batch)
        is_last = self.schedule.is_exhausted(step, token_count)
        start_time = self.network.executor.read_clock()
        self.network.executor.used_methods.clear()
        if audit := audit or is_last:
            self.network.executor.request_audit()
        self.is_audited = False
        update = self.updater.train_on_batch(step, batch, layout)
        self.require_no_mismatch()
        seconds = self.network.executor.read_clock() - start_time
        self.state.compiled |= "compiled" in self.network.executor.used_methods
        self.is_audited = audit or not self.state.compiled
        self.state.update_seconds += seconds
        self.state.tokens += token_count

        def get_metric(name: str) -> float:
            if name == "loss":
                return update.loss
            return MetricAccumulator(task).add(update.get_logits(), update.batch).compute_means()[name]

        self.schedule.record_update(step, length, get_metric)
        values = {
            "loss": update.loss,
            "gradient_norm": update.gradient_norm,
            "lr": update.lr,
            "length": length,
            "steps_per_second": 1 / seconds,
        }
        if is_plotted := step % PLOT_EVERY == 0 or step == 1 or is_last:
            values[task.metric.name] = get_metric(task.metric.name)
        if is_logged(step) or is_last:
            values |= (
                {"admitted_length": get_admitted_length(self.train, self.state, step)} if self.train.curriculum else {}
            )
            values |= {"tokens": self.state.tokens} if self.train.tokens else {}
            values = {f"train/{name}": value for name, value in values.items()}
            self.log.write(step, values | update.scalars, is_plotted)
        self.state.step = step
        return update.loss

    def validate(self) -> None:
        """Score the validation set, keep the best weights, and set `state.finished`."""
        state, options, metric = self.state, self.train.validation, self.network.task.metric
        start_time = self.network.executor.read_clock()
        weights = copy_weights(self.network)
        progress = Progress("validating", state.step, self.schedule.estimate_step_count())
        try:
            with self.updater.use_evaluation_weights():
                scores = run_interruptibly(
                    lambda _: score_validation_set(self.network, self.train, self.seed), self.monitor, progress
                )
                validated_weights = copy_weights(self.network)
        except Stopped:  # the next run begins with this validation
            self.save(weights)  # a model may change its buffers as it is scored
            raise
        self.require_no_mismatch()
        state.before_validation = self.snapshot_before_validation(weights) if state.step % options.every else {}
        means = {name: fmean(values[name] for values in scores.values()) for name in next(iter(scores.values()))}
        main_score, loss = means[metric.name], means["loss"]
        if not (math.isfinite(loss) and math.isfinite(main_score)):
            name = metric.name if math.isfinite(loss) else "loss"
            raise Diverged(f"the validation {name} is NaN or infinite at step {state.step}")
        if len(scores) > 1:
            means |= {f"{metric.name}_at_{length}": values[metric.name] for length, values in scores.items()}
        self.log.write(state.step, {f"validate/{name}": value for name, value in means.items()})
        state.seconds += self.network.executor.read_clock() - start_time
        state.curve.append((state.step, state.seconds, main_score))

        state.stale += 1
        rank = metric.rank(main_score), -loss
        if state.best_score is None or rank > (metric.rank(state.best_score), -state.best_loss):
            state.best_weights, state.best_step = validated_weights, state.step
            state.best_score, state.best_loss, state.stale = main_score, loss, 0
        goal = metric.perfect if options.goal is None else options.goal
        at_goal = goal is not None and all(
            metric.reaches_score(values[metric.name], goal) for values in scores.values()
        )
        state.held = state.held + 1 if at_goal else 0
        state.finished = self.schedule.is_exhausted(state.step) or has_converged(state, self.train)

    def snapshot_before_validation(self, previous_weights: Weights) -> dict[str, object]:
        """Return the fields that undo a validation, which a longer run would not make at this step."""
        changed = find_changed_weights(previous_weights, copy_weights(self.network))
        return {name: getattr(self.state, name) for name in VALIDATION_FIELDS} | {"weights": changed}

    def save(self, weights: Weights | None = None) -> None:
        """Write a checkpoint of audited updates only: a resumed trial traces again, which would hide a stale trace."""
        state = self.state
        dense_parameters = (parameter for parameter in self.network.parameters() if parameter.layout == torch.strided)
        if not all(parameter.isfinite().all() for parameter in dense_parameters):
            raise Diverged(f"a weight, and so the loss, is NaN or infinite at step {state.step}")
        state.weights, state.optimizer = weights or copy_weights(self.network), self.updater.optimizer.state_dict()
        if isinstance(self.train.optimizer, Function) and (type_names := list_unstorable_types(state.optimizer)):
            raise InputError(
                f"The state_dict of {self.train.optimizer.name} holds a {type_names[0]}, and a checkpoint holds only "
                "tensors, numbers and text. Keep it as an attribute of the optimiser, or as a tensor."
            )
        state.carried = self.updater.carried
        self.audit_last_update()
        if self.network.reads_progress:
            state.reads_progress = True
        state.log_bytes = self.log.flush()
        state.save(self.trial_directory)
