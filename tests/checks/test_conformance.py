"""Conformance of every model and task in the registry, and detection of injected bugs."""

import ast
import math
from importlib import import_module
from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench import Batch, Refused
from rnnbench.data.streams import stream
from rnnbench.evaluation.scoring import score_network
from rnnbench.network import Network
from rnnbench.network_options import NetworkOptions
from rnnbench.parts import MODELS, TASKS
from rnnbench.plugins import registry
from rnnbench.training.objective import compute_objective
from tests.helpers import REQUIRED_TASK_OPTIONS, ROOT, run_cli

VARIANTS = [
    "recursive tree=given composite=tree_lstm",
    "recursive tree=learned composite=gated",
    "recursive tree=beam composite=gated",
    "encoder_decoder encoder={name:_recursive,tree:_beam}",
    "rnn layers=2 activation=sigmoid",
    "ntm controller=lstm read_heads=2 write_heads=2",
    "ntm addressing=content",
    "ntm addressing=location",
    "attention score=additive window=3 controller=gru",
    "recursive tree=random",
    "recursive tree=right",
    "memory addressing=hard",
    "memory addressing=hard estimator=reinforce slot_codes=false",
    "stack controller={name:_memory,addressing:_hard,estimator:_reinforce}",
    "bidirectional layers=2 cell=ntm",
    "encoder_decoder context=attention encoder=bidirectional",
    "encoder_decoder encoder=recursive decoder=stack",
    "transformer positions=sinusoidal",
    "transformer causal=false",
    "self_attention positions=alibi window=3",
    "blocks mixers=[mamba2,self_attention,stack,bidirectional] layers=4 hidden=16 conv=2 mlp=0",
]


@pytest.mark.parametrize("line", [*registry.MODELS, *VARIANTS, *registry.TASKS])
@pytest.mark.integration
def test_passes_check(line):
    name, *options = line.split()
    options += [f"{key}={value}" for key, value in REQUIRED_TASK_OPTIONS.get(name, {}).items()]
    findings = rnnbench.check(name, [option.replace(":_", ": ") for option in options])
    assert len(findings) >= 3
    assert [finding for finding in findings if finding.fault] == []


def test_every_model_and_task_class_is_registered():
    """Base classes, and classes that other built-in code constructs as components, are exempt."""
    registered = [registry.load_builtin(address) for address in (registry.MODELS | registry.TASKS).values()]
    paths = [*ROOT.glob("rnnbench/models/[!_]*.py"), *ROOT.glob("tasks/[!_]*.py")]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    built = {ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)}
    classes = {
        cls
        for module in (import_module(f"rnnbench.{path.parent.name}.{path.stem}") for path in paths)
        for cls in vars(module).values()
        if isinstance(cls, type) and issubclass(cls, rnnbench.Model | rnnbench.Cell | rnnbench.Task)
        if cls.__module__ == module.__name__
    }
    bases = {base for cls in classes for base in cls.__mro__[1:]}
    assert {cls for cls in classes - bases - set(registered) if cls.__name__ not in built} == set()
    assert {cls for cls in classes - set(registered) if "Options" in vars(cls)} <= bases


def is_refusal_expected(model, task):
    return (
        (model in ("recursive", "bag") and task.answers != "one")
        or (model == "encoder_decoder" and task.answers == "steps")
        or (model == "bidirectional" and task.forecast)
    )


@pytest.mark.parametrize("task_name", registry.TASKS)
@pytest.mark.integration
def test_every_model_runs_on_the_task_or_is_refused_with_a_reason(task_name):
    task = TASKS.read_part({"name": task_name} | REQUIRED_TASK_OPTIONS.get(task_name, {})).build()
    length = next(length for length in range(3, 50) if not task.refusal(length))
    for model in registry.MODELS:
        part = MODELS.read_part({"name": model, "hidden": 8})
        if is_refusal_expected(model, task):
            with pytest.raises(Refused, match=r"^(the model|model\.\w+) \w+"):
                Network(part, task)
            continue
        network = Network(part, task)
        compute_objective(network, task.draw(3, length, stream(0)), stream(1)).total.backward()
        assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.grad is not None)
        values, carried, *_ = score_network(network, [task.draw(3, length, stream(2))], (0,))
        assert carried is not None and math.isfinite(values[task.metric.name]) and 0 <= values["exact"] <= 1


@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize("model", ["lstm", "ntm", "tape", "attention", "encoder_decoder"])
def test_an_example_scores_the_same_in_a_padded_batch(model, feedback):
    task = TASKS.read_part("copy").build()
    network = Network(MODELS.read_part({"name": model, "hidden": 8}), task, NetworkOptions(feedback=feedback)).eval()
    long, lengths = task.draw(2, 12, stream(0)), torch.tensor([12, 3])
    padded = network(Batch(long.inputs, long.targets, lengths, lengths), stream(1)).outputs
    unpadded = network(Batch(long.inputs[1:, :3], long.targets[1:, :3]), stream(1)).outputs
    torch.testing.assert_close(padded[1:, :3], unpadded)


@pytest.mark.parametrize("model", ["lstm", "memory", "encoder_decoder"])
def test_feedback_is_the_target_in_training_and_the_models_own_answer_in_evaluation(model):
    task = TASKS.read_part({"name": "reverse", "vocab": 5}).build()
    network = Network(MODELS.read_part(model), task, NetworkOptions(feedback=True))
    batch = task.draw(8, 6, stream(0))
    other = batch._replace(targets=(batch.targets + 1) % 5)
    free_running, with_other = (network.eval()(variant, stream(1)).outputs for variant in (batch, other))
    assert torch.equal(free_running, with_other)
    forced, with_other = (network.train()(variant, stream(1)).outputs for variant in (batch, other))
    assert torch.equal(forced[:, 0], with_other[:, 0]) and not torch.allclose(forced[:, 1], with_other[:, 1])
    torch.testing.assert_close(
        network(batch._replace(targets=free_running.argmax(-1)), stream(1)).outputs, free_running
    )


MODEL_TEMPLATE = """
import torch, rnnbench
class Bad(rnnbench.Model):
    def __init__(self, inputs, options):
        super().__init__(outputs=4)
        self.layer, self.calls = torch.nn.Linear(inputs, 4), 0
        {init}
    def forward(self, steps):
        h = self.layer(steps.x).tanh()
        self.calls += 1
        return rnnbench.Output({features})
"""


@pytest.mark.parametrize(
    ("check", "features", "init"),
    [
        ("shapes", "h[..., :3]", ""),
        ("repeatable", "h + self.calls", ""),
        ("gradients", "h + h.cumsum(1).detach()", ""),
        ("gradients", "h", "self.unused = torch.nn.Linear(1, 1)"),
        ("gradients", "h + (h - h).sqrt()", ""),
        ("causality", "h + h.roll(-1, 1)", ""),
        ("no effect of padding", "h + h.mean(1, keepdim=True)", "self.causal = False"),
        ("no effect of padding", "h / h.shape[1]", ""),
        ("no leak between examples", "h - h.mean(0)", ""),
        ("no leak between examples", "h - h.mean(0) * self.training", ""),
    ],
)
def test_check_detects_an_injected_model_bug(check, features, init):
    Path("bad.py").write_text(MODEL_TEMPLATE.format(features=features, init=init))
    result = run_cli("check", "bad.py:Bad")
    assert result.exit_code == 1
    assert f"FAIL  {check}:" in result.stdout
    assert "FAIL  shapes" not in result.stdout or check == "shapes"


def test_check_reports_skipped_checks_and_compilation():
    source = rnnbench.new("mine.py").read_text()
    stdout = run_cli("check", "mine.py:MyCell", "hidden=4").stdout
    assert "note  it uses no fused kernel" in stdout and "ok    the step compiles" in stdout
    assert "ok    fused agrees" in run_cli("check", "lstm", "hidden=4").stdout
    Path("branches.py").write_text(source.replace("candidate.tanh()", "candidate.tanh() if x.sum() < 1e9 else state"))
    checked = run_cli("check", "branches.py:MyCell", "hidden=4")
    assert checked.exit_code == 0 and "note  MyCell runs in the eager loop, not compiled" in checked.stdout


def test_check_passes_the_model_without_an_injected_bug():
    Path("good.py").write_text(MODEL_TEMPLATE.format(features="h.cumsum(1)", init=""))
    assert run_cli("check", "good.py:Bad").exit_code == 0


@pytest.mark.parametrize(
    ("check", "draw"),
    [
        ("shapes", "torch.randint(3, (count, length), generator=generator)"),
        ("shapes", "torch.randint(2, (length, count), generator=generator)"),
        ("repeatable", "torch.randint(2, (count, length))"),
    ],
)
def test_check_detects_an_injected_task_bug(check, draw):
    Path("task.py").write_text(
        "import torch, rnnbench\n"
        "class Bad(rnnbench.Task):\n"
        "    inputs = targets = rnnbench.Symbols('ab')\n"
        "    def draw(self, count, length, generator):\n"
        f"        return rnnbench.Batch(x := {draw}, x)\n"
    )
    assert f"FAIL  {check}:" in run_cli("check", "task.py:Bad").stdout
