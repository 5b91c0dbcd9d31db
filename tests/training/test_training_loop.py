"""Optimisers, parameter groups, diagnostics, auxiliary losses, and continuation of a shorter trial."""

from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.data.streams import stream
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.eager import Executor
from rnnbench.model import Output, Steps, reunite
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.update import Updater
from tests.helpers import CALL_COUNTER_PLUGIN, TINY_SPEC, read_metrics_log, run_cli, write_spec
from tests.training_seeds import parametrize_seed

PLUGINS = """
import torch
from torch import nn

import rnnbench


def build_nadam(network, lr):
    groups = [{"params": network.model.parameters()}, {"params": network.readout.parameters(), "lr": 1e-4}]
    return torch.optim.NAdam(groups, lr)


def build_without_lr(network):
    return torch.optim.SGD(network.parameters(), 0.1)


def build_none(network):
    return None


def build_unstorable(network):
    return torch.optim.SGD([{"params": network.parameters(), "extra": object()}], 0.1)


class Gated(rnnbench.Cell):
    class Options(rnnbench.Options):
        hidden: int = 8
        penalty: float = 0.0

    def __init__(self, inputs, options):
        super().__init__(options.hidden)
        self.penalty, self.linear = options.penalty, nn.Linear(inputs + options.hidden, 2 * options.hidden)

    def initial_state(self, batch, length, generator):
        return self.linear.weight.new_zeros(batch, self.outputs), self.linear.weight.new_zeros(batch)

    def forward(self, x, state):
        gate, new = self.linear(torch.cat([x, state[0]], -1)).chunk(2, -1)
        h = torch.lerp(state[0], new.tanh(), gate.sigmoid())
        return h, (h, gate.sigmoid().mean(-1))

    def diagnostics(self, state):
        return {"gate": state[1]}

    def auxiliary_losses(self, state):
        return {"sparsity": self.penalty * state[1]}


class Fused(Gated):
    def fused(self, x, state):
        outputs = []
        for step_input in x.unbind(1):
            output, state = self.forward(step_input, state)
            outputs.append(output)
        return torch.stack(outputs, 1), state


class BatchAveraged(Gated):
    def diagnostics(self, state):
        return {"gate": state[1].mean()}
"""
GROUPS = [{"match": "readout.bias", "weight_decay": 0.5}, {"match": "readout.*", "lr": 0.05}]
EAGER = {"train.compile": False, "train.early_stop": False}


@pytest.fixture(autouse=True)
def plugin_files(in_empty_directory):
    Path("plugins.py").write_text(PLUGINS)
    Path("counts.py").write_text(CALL_COUNTER_PLUGIN.replace("+= 1", "+= self.training"))
    Path("anneals.py").write_text(CALL_COUNTER_PLUGIN.replace("self.calls / 100", "steps.progress"))


def run_trial(overrides, out="out"):
    result = rnnbench.run(TINY_SPEC, EAGER | overrides, out=out).results[0]
    assert result.status == "done", result.error
    return result, Path(out, result.trial)


def build_network(overrides):
    trial = plan_run(TINY_SPEC, overrides).trials[0]
    trial.write_sources()
    return trial.load_setup().build_network()


def assert_matches_reference(overrides, build_optimizers):
    overrides |= {"train.lengths": 3, "train.schedule": "cosine", "train.clip": None}
    network = build_network(overrides)
    optimizers = build_optimizers(network)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6) for optimizer in optimizers]
    for step in range(1, 7):
        batch = network.task.draw(4, 3, stream(0, "train", step))
        network.zero_grad()
        torch.nn.functional.cross_entropy(network(batch, None).outputs.mT, batch.targets).backward()
        for optimizer in (*optimizers, *schedules):
            optimizer.step()
    torch.testing.assert_close(Checkpoint.load(run_trial(overrides)[1]).weights, dict(network.state_dict()))


def test_muon_updates_hidden_matrices_and_adamw_the_other_parameters(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # PyTorch's Muon then iterates in float32 too

    def build_optimizers(network):
        hidden = [weight for weight in network.model.parameters() if weight.dim() == 2]
        rest = [weight for weight in network.parameters() if not any(weight is matrix for matrix in hidden)]
        muon = torch.optim.Muon(hidden, 5e-3, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
        return muon, torch.optim.AdamW(rest, 5e-3, betas=(0.9, 0.99), weight_decay=0)

    assert_matches_reference({"train.optimizer": "muon", "model.embedding": 4}, build_optimizers)


def test_parameter_groups_override_lr_and_weight_decay_under_one_schedule():
    def build_optimizers(network):
        groups = [
            {"params": network.model.parameters()},
            {"params": [network.readout.bias], "weight_decay": 0.5},
            {"params": [network.readout.weight], "lr": 0.05},
        ]
        return [torch.optim.AdamW(groups, 5e-3, betas=(0.9, 0.99), weight_decay=0)]

    assert_matches_reference({"train.optimizer": "adamw", "train.parameter_groups": GROUPS}, build_optimizers)


def test_user_function_builds_the_optimizer():
    exec(PLUGINS, namespace := {"__name__": __name__})
    assert_matches_reference(
        {"train.optimizer": "plugins.py:build_nadam", "train.lr": 0.02},
        lambda net: [namespace["build_nadam"](net, 0.02)],
    )
    Path("plugins.py").unlink()
    assert run_cli("eval", "out", "--lengths", 3).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.parameter_groups=[{match: raedout.*}]"], "matches no parameter"),
        (["train.parameter_groups=[{match: readout.*}, {match: readout.bias}]"], "List this group first"),
        (
            ["train.parameter_groups=[{match: readout.*}]", "train.optimizer=plugins.py:build_without_lr"],
            "must define them",
        ),
        (["train.optimizer=moun"], "muon"),
        (["train.optimizer=plugins.py:build_none"], "must return a torch.optim.Optimizer"),
        (["train.optimizer=plugins.py:build_unstorable"], "holds only tensors"),
        (["train.optimizer=plugins.py:build_without_lr", "train.lr=0.3"], "no parameter for train.lr"),
        (["model=plugins.py:BatchAveraged"], "Do not average over the batch"),
    ],
)
def test_invalid_optimizer_or_hook_raises_a_specific_error(arguments, message):
    assert message in " ".join(run_cli("run", write_spec(), *arguments).output.split())


@pytest.mark.parametrize(
    ("name", "momentum"), [("Adam", 0.9), ("RMSprop", 0.9), ("RMSprop", 0), ("SGD", 0.9), ("SGD", 0)]
)
def test_torch_optim_state_dict_loads(name, momentum):
    """Release 0.2.0 stored the state of these classes."""
    setup = plan_run(TINY_SPEC, {"train.optimizer": name, "train.momentum": momentum}).trials[0].load_setup()
    expected, actual = (Updater(setup.build_network(), setup.train, 0) for _ in range(2))
    options = {"betas": (0.9, 0.99), "fused": True} if name == "Adam" else {"momentum": momentum}
    expected.optimizer = getattr(torch.optim, name)(expected.parameters, **options)
    expected._step_optimizer = expected.optimizer.step
    expected(1, 3)
    torch.save(expected.optimizer.state_dict(), "state.pt")
    actual.optimizer.load_state_dict(torch.load("state.pt"))
    actual.network.load_state_dict(expected.network.state_dict())
    expected(2, 3), actual(2, 3)
    torch.testing.assert_close(actual.parameters, expected.parameters, rtol=0, atol=0)


def read_scalars(trial, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(trial)).Reload().Scalars(tag)]


@pytest.mark.parametrize(
    ("steps", "overrides"),
    [
        (6, {"train.optimizer": "muon"}),
        (5, {"train.optimizer": "plugins.py:build_nadam", "train.warmup": 8}),
        (2, {"train.optimizer": "rmsprop", "train.parameter_groups": GROUPS, "train.curriculum": 9}),
        (4, {"train.schedule": "cosine", "train.warmup": 5}),
        (7, {"model": "counts.py:Counts"}),
        (4, {"train.early_stop": True, "train.validate.goal": 0, "train.validate.hold": 3}),
        (6, {"train.early_stop": True, "train.validate.goal": 0}),
    ],
)
def test_continuation_runs_only_the_new_steps_and_equals_an_uninterrupted_run(steps, overrides, monkeypatch):
    full, uninterrupted = run_trial(overrides | {"train.steps": 14}, "uninterrupted")
    _, shorter = run_trial(overrides | {"train.steps": steps})
    checkpoint_bytes, updated_steps, update = (shorter / "checkpoint.pt").read_bytes(), [], Updater.train_on_batch
    monkeypatch.setattr(Updater, "train_on_batch", lambda *args: updated_steps.append(args[1]) or update(*args))
    result, longer = run_trial(overrides | {"train.steps": 14})

    assert updated_steps == list(range(steps + 1, full.steps + 1)) and result.continued_from == steps
    assert (shorter / "checkpoint.pt").read_bytes() == checkpoint_bytes
    actual, expected = Checkpoint.load(longer), Checkpoint.load(uninterrupted)
    for name in ("weights", "best_weights", "step", "best_step", "best_loss", "held", "stale"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), rtol=0, atol=0)
    assert [score.values for score in result.scores] == [score.values for score in full.scores]
    for tag in ("train/loss", "validate/loss"):
        assert [line.get(tag) for line in read_metrics_log(longer)] == [
            line.get(tag) for line in read_metrics_log(uninterrupted)
        ]
    assert read_scalars(longer, "validate/loss") == read_scalars(uninterrupted, "validate/loss")


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"train.schedule": "linear"}, "linear schedule"),
        ({"model": "anneals.py:Counts"}, "Steps.progress"),
        ({"train.compile": "auto"}, "another loop"),
    ],
)
def test_note_explains_why_a_longer_trial_cannot_continue(overrides, reason):
    run_trial(overrides)
    plan = plan_run(TINY_SPEC, EAGER | overrides | {"train.steps": 500}, out="out")
    (line,) = [note for note in plan.notes if "init_from" in note]
    assert reason in line and plan.trials[0].shorter is None


def test_init_from_trains_on_new_batches_and_counts_the_updates_of_both(monkeypatch):
    batches, update = [], Updater.train_on_batch

    def record_batch(self, step, batch, layout):
        batches.append(str(batch.inputs.tolist()))
        return update(self, step, batch, layout)

    monkeypatch.setattr(Updater, "train_on_batch", record_batch)
    first = run_trial({"train.lengths": 8}, "first")[0]
    second = run_trial({"train.lengths": 8, "train.init_from": "first"}, "second")[0]
    third = run_trial({"train.lengths": 8, "train.init_from": "second"}, "third")[0]
    assert len(set(batches)) == 18 and [result.total_steps for result in (first, second, third)] == [6, 12, 18]
    assert second.settings["train.init_from.revision"] == 2


@pytest.mark.parametrize(
    "model",
    [
        "plugins.py:Gated",
        "plugins.py:Fused",
        {"name": "ntm", "controller": "plugins.py:Gated"},
        {"name": "blocks", "layers": 2, "hidden": 8, "mixer": "plugins.py:Gated"},
    ],
)
def test_diagnostics_exclude_padding_and_match_in_eager_and_compiled_loops(model):
    network = build_network({"model": model}).train()
    gated = [module for module in network.modules() if hasattr(module, "penalty")]
    gates = []
    for cell in gated:
        cell.penalty = 2.0
    x = torch.randn(
        2, 5, network.build_steps(network.task.draw(1, 1, stream(0)), None)[0].x.shape[-1], generator=stream(0)
    )
    hooks = [cell.register_forward_hook(lambda _, __, result: gates.append(result[1][1].item())) for cell in gated]
    expected = 0
    for row, length in enumerate([5, 2]):
        network.model(Steps(x[row : row + 1, :length], torch.tensor([length]), torch.tensor([1]), stream(1)))
        expected += sum(gates) / len(gates) / 2
        gates.clear()
    for hook in hooks:
        hook.remove()

    gradients = []
    for executor, method in [(Executor(), "eager"), (CompilingExecutor(), "compiled")]:
        output = network.model(Steps(x, torch.tensor([5, 2]), torch.tensor([1, 1]), stream(1), executor=executor))
        loss = output.auxiliary_losses["sparsity"]
        assert executor.used_methods == {method}
        assert [output.diagnostics["gate"].item(), loss.item()] == pytest.approx(
            [expected, 2 * len(gated) * expected], 1e-5
        )
        gradients.append(torch.autograd.grad(loss, gated[0].linear.weight)[0])
    assert gradients[0].abs().sum() > 0
    torch.testing.assert_close(*gradients)


def test_merged_outputs_propagate_diagnostics_and_auxiliary_losses():
    one, two = (
        Output(torch.zeros(n, 1, 1), diagnostics={"d": float(n)}, auxiliary_losses={"a": torch.tensor(4.0 * n)})
        for n in (1, 3)
    )
    full = Output.of([one, two], one.features, diagnostics={"own": 7.0})
    assert (full.diagnostics, full.auxiliary_losses) == ({"d": 2, "own": 7}, {"a": 16})
    full = reunite([one, two], [[2], [0, 1, 3]])
    assert (full.diagnostics, full.auxiliary_losses) == ({"d": 2.5}, {"a": 10})


@parametrize_seed
def test_an_auxiliary_loss_closes_the_gate_and_both_are_plotted(seed):
    overrides = {"model": "plugins.py:Gated", "train.steps": 30, "train.lr": 0.05, "train.compile": True}
    overrides["seeds"] = [seed]
    free, penalised = (run_trial(overrides | {"model.penalty": penalty})[1] for penalty in (0, 5))
    assert (
        read_scalars(penalised, "diagnostics/gate")[-1][1] < 0.1 < 0.3 < read_scalars(free, "diagnostics/gate")[-1][1]
    )
    first = read_metrics_log(penalised)[0]
    assert first["auxiliary_losses/sparsity"] == pytest.approx(5 * first["diagnostics/gate"])
    assert first["train/loss"] == read_metrics_log(free)[0]["train/loss"]
