"""Every built-in model and task on a GPU against the CPU, and the commands on a trial that was trained there."""

import os

import pytest

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.plugins import registry
from rnnbench.training.monitor import Monitor
from tests.helpers import REQUIRED_TASK_OPTIONS, ROOT, TINY_SPEC, assert_same_runs, run_cli, run_command, write_spec

ON_GPU = {"train.device": "cuda"}
COMPILED = {"model": "ntm", "task": "parity", "train.compile": True}
SHORT = {
    "model": {"name": "gru", "hidden": 8},
    "task": "parity",
    "train": {"steps": 3, "batch": 4, "optimizer": "sgd", "lr": 0.1, "validate": {"samples": 4}},
    "eval": {"samples": 4},
}
TASK_FILES = REQUIRED_TASK_OPTIONS | {"text": {"path": str(ROOT / "README.md")}}


def list_losses(outcome):
    assert [result.error for result in outcome.results] == [None]
    return [row["loss"] for row in outcome.rows]


@pytest.mark.parametrize(
    "overrides",
    [
        *({"model": name} for name in registry.MODELS),
        *({"task": {"name": name} | TASK_FILES.get(name, {})} for name in registry.TASKS),
        COMPILED,
    ],
    ids=[*registry.MODELS, *registry.TASKS, "compiled"],
)
def test_losses_match_those_of_the_cpu(overrides):
    actual = list_losses(rnnbench.run(SHORT, overrides | ON_GPU, out="gpu"))
    assert actual == pytest.approx(
        list_losses(rnnbench.run(SHORT, overrides | {"train.device": "cpu"}, out="cpu")), 1e-2
    )


def test_a_trial_opens_with_and_without_a_gpu():
    assert rnnbench.run(TINY_SPEC, COMPILED | ON_GPU, out="gpu").results[0].compiled
    assert rnnbench.profile(TINY_SPEC, COMPILED | ON_GPU, lengths=4)[0].compiled
    for arguments in (["eval", "gpu"], ["show", "gpu"], ["predict", "gpu", "1 0 1"]):
        assert run_cli(*arguments).exit_code == 0
    process = run_command("predict", "gpu", "1 0 1", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert process.returncode == 0, process.stderr


def test_a_run_resumes_exactly():
    rnnbench.run(TINY_SPEC, COMPILED | ON_GPU, out="uninterrupted")
    should_stop = iter([False] * 3)
    plan_run(TINY_SPEC, COMPILED | ON_GPU, out="resumed").trials[0].run(
        Monitor(stopping=lambda: next(should_stop, True))
    )
    rnnbench.run(TINY_SPEC, COMPILED | ON_GPU, out="resumed")
    assert_same_runs("uninterrupted", "resumed")


def test_parallel_jobs_change_no_result():
    overrides = ["model=gru", "train.compile=true", "train.device=cuda", "seeds=4"]
    rnnbench.run(TINY_SPEC, overrides, out="serial")
    process = run_command("run", write_spec(), *overrides, "--jobs", 4, "--out", "parallel")
    assert process.returncode == 0, process.stderr
    assert_same_runs("serial", "parallel")
