import sys
from pathlib import Path

import pytest

import rnnbench
from rnnbench.analysis.profiling import CostMeter
from rnnbench.api.experiments import plan_run
from rnnbench.execution.devices import use_torch_settings
from rnnbench.plugins import registry
from rnnbench.runner.watch import SILENT
from tests.helpers import TINY_SPEC, read_manual_example, run_cli, run_command, write_spec

MEMORY_LIMIT = 2 * 10**9
BASE_SPEC = "model: lstm\ntask: copy\n"
NESTED_ALIASES = "".join(f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 12))


@pytest.fixture
def limited_memory(monkeypatch):
    monkeypatch.setattr(
        "psutil.virtual_memory", lambda: type("Memory", (), {"total": MEMORY_LIMIT, "available": MEMORY_LIMIT})
    )
    monkeypatch.setattr("psutil.swap_memory", lambda: type("Memory", (), {"total": 0}))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BASE_SPEC + "#" * 1_000_000, "1,000,000 bytes"),
        (BASE_SPEC + "seeds: " + "[" * 30 + "]" * 30, "nesting depth 20"),
        (BASE_SPEC + "seeds: " + "[" * 5000, "depth exceeds the maximum, 20"),
        (BASE_SPEC + "a." * 5000 + "a: 1", "not valid YAML"),
        (BASE_SPEC + "a." * 100 + "a: 1", "100 dots; the maximum is 20"),
        (BASE_SPEC + "a0: &a0 x\n" + NESTED_ALIASES, "100,000 expanded values"),
        (BASE_SPEC + "seeds: 10001", "10,000"),
        (BASE_SPEC + "seeds: 0..9000000000000000000", "1,000,000 integers"),
        (BASE_SPEC + "seeds: 5001\nsweep: {train.batch: [1, 2]}", "10,002 trials"),
        (
            BASE_SPEC + "sweep:\n" + "".join(f"  train.{k}: {[*range(1, 99)]}\n" for k in ("lr", "batch", "steps")),
            "points",
        ),
    ],
    ids=range(10),
)
def test_spec_that_exceeds_a_limit_is_refused(text, expected):
    Path("exp.yaml").write_text(text)
    result = run_cli("run", "exp.yaml")
    assert result.exit_code == 2 and expected in result.stderr


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model.hidden=1000000", "model: its weights"),
        ("model.hidden=1e18", "model: its weights"),
        ("model.hidden=6000", "model: its weights"),
        ("model.hidden=4000", "training its weights needs at least 2.6 GB"),
        ("model.layers=1e6", "1000"),
        ("model.parameters=1e9", "exceeds the maximum for this machine"),
        ("model=memory model.key=40000", "its weights"),
        ("task.bits=1e9", "its weights"),
        ("train.lengths=1..1000000000", "out of range"),
        ("train.batch=1e9", "training on batches of 1,000,000,000"),
        ("train.lengths=1..1000000", "at length 1,000,000 needs at least"),
        ("model=ntm model.slots=1e9", "train: training"),
        ("model=ntm train.lengths=1000 train.compile=false", "train: training"),
        ("model=ntm eval.slots=[1000000] eval.lengths=8", "eval.slots"),
        ("model=dnc eval.lengths=10000", "eval.lengths: testing at length 10,000"),
        ("model=dnc train.validate.lengths=10000", "validating at length 10,000"),
        ("task=associative_recall task.vectors=1e9", "train: training"),
        ("task=repeat_copy task.repeats=1000000", "lower task.repeats"),
    ],
)
@pytest.mark.integration
def test_a_trial_that_cannot_fit_is_refused_before_it_starts(limited_memory, overrides, expected):
    result = run_cli("run", write_spec({"model": "lstm", "task": "copy"}), *overrides.split())
    assert result.exit_code == 2 and expected in result.stderr and not Path("results").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_the_command_reads_the_process_rlimit():
    import resource

    result = run_command(
        "run",
        write_spec(),
        "train.batch=1e7",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT)),
    )
    assert result.returncode == 2 and result.stderr.startswith("Error: ")
    assert "2.0 GB" in result.stderr


def test_memory_check_applies_to_eval_profile_and_plugins(limited_memory):
    rnnbench.run(TINY_SPEC, ["model=dnc"], out="out")
    for arguments in (("eval", "out"), ("profile", write_spec(model="dnc"))):
        result = run_cli(*arguments, "--lengths", 100_000)
        assert result.exit_code == 2 and "of memory" in result.stderr
    Path("cell.py").write_text(read_manual_example("min_gru.py"))
    result = run_cli("run", write_spec(model="cell.py:MinGRU"), "train.batch=1e7")
    assert result.exit_code == 1 and "of memory" in result.stderr and not list(Path().rglob("exp/*/checkpoint.pt"))


MIN_FRACTIONS = {"rnn": 0.25, "feedforward": 0.25, "lstm": 0.2, "bidirectional": 0.2, "growing": 0.25}
"""The estimate counts what is saved for the backward pass, which is the smaller part of these kernels' peak."""


@pytest.mark.parametrize("model", registry.MODELS)
@pytest.mark.integration
def test_memory_estimate_is_a_close_lower_bound_on_the_measured_peak(model):
    train = {"lengths": 48, "batch": 40, "compile": False}
    spec = {"model": {"name": model, "hidden": 16}, "task": "min", "train": train, "eval": {"lengths": 1, "samples": 1}}
    (trial,) = plan_run(spec).trials
    setup = trial.load_setup()
    with use_torch_settings():
        meter = CostMeter(setup.build_network(), setup.train, SILENT)
        meter.run_update(2)  # creates the optimiser's state
        peak_bytes = meter.measure_train_bytes(48)
    assert MIN_FRACTIONS.get(model, 0.5) * peak_bytes < trial.footprint < peak_bytes


def test_trial_that_fits_only_with_recomputation_is_accepted(monkeypatch):
    monkeypatch.setattr(
        "rnnbench.training.memory_estimate.get_memory_limit", lambda: 2.6e9
    )  # the measured peak of this update
    assert plan_run({"model": "ntm", "task": "copy"}, ["train.lengths=1000", "train.batch=16"]).trials
