import re
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.api.experiments import plan_run, plan_sweep
from rnnbench.plugins import registry
from rnnbench.spec.lengths import read_lengths, write_lengths
from scripts.reproduce import CLUSTER_ONLY
from tests.helpers import TINY_SPEC, list_trials, run_cli, write_spec

SPEC_HEADER = "model: lstm\ntask: copy\n"


def list_settings(plan, *keys):
    return [tuple(trial.planned.settings.get(key) for key in keys) for trial in plan.trials]


def list_identities(plan):
    return [trial.planned.identity for trial in plan.trials]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SPEC_HEADER + "train:\n  stpes: 5\n", ["exp.yaml:4", "train.stpes", "'steps'"]),
        (SPEC_HEADER + "train:\n  learning_rate: 1\n", ["exp.yaml:4", "'lr'"]),
        (SPEC_HEADER + "lr: 0.1\n", ["exp.yaml:3", "misplaced", "train.lr"]),
        (SPEC_HEADER + "train:\n  hidden: 4\n", ["exp.yaml:4", "misplaced", "model.hidden"]),
        (SPEC_HEADER + "train:\n  seeds: 4\n", ["exp.yaml:4", "top level"]),
        (SPEC_HEADER + "train:\n  lr: 1\n  lr: 2\n", ["exp.yaml:5", "lr", "repeated", "exp.yaml:4"]),
        (SPEC_HEADER + "train: {lr: 1}\ntrain.lr: 2\n", ["exp.yaml:4", "repeated"]),
        (SPEC_HEADER + "train:\n  steps: many\n", ["exp.yaml:4", "train.steps", "integer", "'many'"]),
        (SPEC_HEADER + "train:\n  steps: 1.5\n", ["exp.yaml:4", "integer"]),
        (SPEC_HEADER + "train:\n  lr: -1\n", ["exp.yaml:4", "train.lr", "greater than 0"]),
        (SPEC_HEADER + "train:\n  lr: nan\n", ["exp.yaml:4", "finite"]),
        (SPEC_HEADER + "train:\n  lr: [1, 2]\n", ["exp.yaml:4", "sweep"]),
        (SPEC_HEADER + "train:\n  lr:\n", ["exp.yaml:4", "no value"]),
        (SPEC_HEADER + "train:\n  lengths: 8..1\n", ["exp.yaml:4", "1..8"]),
        (SPEC_HEADER + "train:\n  lengths: 1:20\n", ["exp.yaml:4", "1..8"]),
        (SPEC_HEADER + "train:\n  lengths: 1,024\n", ["exp.yaml:4", "ambiguous", "1024"]),
        (SPEC_HEADER + "train:\n  lengths: 1..1000000000\n", ["exp.yaml:4", "out of range"]),
        (SPEC_HEADER + "train:\n  optimizer: lion\n", ["exp.yaml:4", "adam, adamw"]),
        (SPEC_HEADER + "train: {lr:0.1}\n", ["exp.yaml:3", "space after the colon"]),
        (SPEC_HEADER + "train: 5\n", ["exp.yaml:3", "mapping"]),
        (SPEC_HEADER + "train:\n\tlr: 1\n", ["exp.yaml:4", "tabs"]),
        (SPEC_HEADER + "train: {lr: 1\nseeds: 2\n", ["exp.yaml:3", "not valid YAML"]),
        (SPEC_HEADER + "train: {init_from: nowhere}\n", ["exp.yaml:3", "no such directory"]),
        (SPEC_HEADER + "seed: 42\n", ["exp.yaml:3", "[42]"]),
        (SPEC_HEADER + "eval: {solved: 95}\n", ["exp.yaml:3", "0.95"]),
        (SPEC_HEADER + "seeds: 0\n", ["exp.yaml:3", "[0]"]),
        (SPEC_HEADER + "sweep:\n  train.lr: 1\n", ["exp.yaml:4", "list"]),
        (SPEC_HEADER + "sweep:\n  train.lr:\n    - 1\n    - fast\n", ["exp.yaml:6", "'fast'"]),
        (SPEC_HEADER + "sweep:\n  eval.samples: [1, 2]\n", ["exp.yaml:4", "axis"]),
        (SPEC_HEADER + "sweep:\n  model.slots: [1, 2]\n", ["exp.yaml:4", "model.slots", "lstm has no such option"]),
        (SPEC_HEADER + "variants:\n  a: {train.lrr: 1}\n", ["exp.yaml:4", "'lr'"]),
        (SPEC_HEADER + "a: &a [*a]\n", ["nest"]),
        ("model: ltsm\ntask: copy\n", ["exp.yaml:1", "'lstm'"]),
        ("model:\n  name: ntm\n  hiden: 3\ntask: copy\n", ["exp.yaml:3", "model.hiden", "'hidden'"]),
        ("model:\n  name: ntm\n  slots: 0\ntask: copy\n", ["exp.yaml:3", "model.slots", "greater than 0", "auto"]),
        ("model:\n  name: ntm\n  controller: recursive\ntask: copy\n", ["exp.yaml:3", "not a cell"]),
        ("model: {name: transformer, hidden: 30}\ntask: copy\n", ["exp.yaml:1", "model.hidden", "multiple of 8"]),
        ("model: {name: lstm, hidden: 3, parameters: 900}\ntask: copy\n", ["exp.yaml:1", "only one"]),
        ("model: [lstm, gru]\ntask: copy\n", ["exp.yaml:1", "sweep"]),
        ("model: lstm\n", ["exp.yaml", "task", "missing"]),
        ("task: copy\nmodel: recursive\n", ["exp.yaml:2", "recursive cannot do copy", "one vector"]),
        ("task: next_word\nmodel: bidirectional\n", ["exp.yaml:2", "not causal"]),
        ("model: lstm\ntask: recall\neval: {lengths: 17}\n", ["exp.yaml:3", "task.keys"]),
        ("# nothing\n", ["exp.yaml", "empty"]),
        ("- lstm\n", ["exp.yaml", "mapping"]),
    ],
)
def test_invalid_spec_exits_2_with_location_and_hint(text, expected):
    Path("exp.yaml").write_text(text)
    result = run_cli("run", "exp.yaml")
    assert result.exit_code == 2
    assert [part for part in expected if part not in result.stderr] == [], result.stderr
    assert not Path("results").exists()


def test_missing_file_suggests_closest_name():
    write_spec()
    assert "Did you mean 'exp.yaml'?" in run_cli("run", "epx.yaml").stderr


def test_invalid_grid_point_aborts_sweep_before_training():
    assert run_cli("sweep", write_spec(), "model.hidden=4,-4").exit_code == 2
    assert not Path("results").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_identity_ignores_encoding_case_and_number_format(encoding):
    typed = "---\r\nmodel: LSTM \r\ntask: Next-Word\r\ntrain:\r\n  lr: 1e-3\r\n  steps: 1e4\r\n  batch: 010\r\n"
    Path("exp.yaml").write_bytes((typed + "  warmup: 1_000\r\n  optimizer: RMSprop\r\neval:\r\n").encode(encoding))
    train = {"lr": 0.001, "steps": 10000, "batch": 10, "warmup": 1000, "optimizer": "rmsprop"}
    assert list_identities(plan_run("exp.yaml")) == list_identities(
        plan_run({"model": "lstm", "task": "next_word", "train": train})
    )


def test_lr_precedence_is_spec_then_model_then_task():
    def resolve_lr(model, task, *overrides):
        return list_settings(plan_run({"model": model, "task": task}, overrides, local=False), "train.lr")[0][0]

    assert [resolve_lr("lstm", "copy"), resolve_lr("transformer", "copy"), resolve_lr("transformer", "min")] == [
        5e-3,
        2e-3,
        2e-3,
    ]
    assert resolve_lr("transformer", "min", "train.lr=0.5") == 0.5


def test_default_eval_lengths_follow_longest_training_length():
    plan = plan_sweep({"model": "gru", "task": "copy"}, lengths="3,5")
    assert list_settings(plan, "train.lengths", "train.validate.lengths") == [("1..3", 3), ("1..5", 5)]
    assert [trial.planned.spec["eval"]["lengths"] for trial in plan.trials] == [[5, 10, 20, 40]] * 2


@pytest.mark.parametrize("task", sorted(registry.TASKS.keys() - {"trees", "sequences"}))
def test_model_and_task_alone_are_valid_spec(task):
    (trial,) = plan_run({"model": "gru", "task": task}).trials
    assert task != "recall" or trial.planned.spec["eval"]["lengths"] == [6, 12]


SWEPT = {"task": "copy", "sweep": {"model": ["lstm", {"name": "ntm", "hidden": 7}]}}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], [("lstm", 64, None), ("ntm", 7, "auto")]),
        (["model=gru"], [("gru", 64, None)]),
        (["model.hidden=32"], [("lstm", 32, None), ("ntm", 32, "auto")]),
        (["model.slots=16,64"], [("lstm", 64, None), ("ntm", 7, 16), ("ntm", 7, 64)]),
        (["model.hidden=3", "model={name: ntm, slots: 2},rnn"], [("ntm", 3, 2), ("rnn", 3, None)]),
    ],
)
def test_overrides_apply_to_swept_models(overrides, expected):
    assert list_settings(plan_sweep(SWEPT, overrides), "model", "model.hidden", "model.slots") == expected


def test_seeds_and_eval_are_never_axes():
    plan = plan_sweep(TINY_SPEC, ["seeds=1,2,3", "eval.lengths=8,16"])
    assert [(t.planned.seed, t.planned.spec["eval"]["lengths"]) for t in plan.trials] == [
        (s, [8, 16]) for s in (1, 2, 3)
    ]
    assert [trial.planned.seed for trial in plan_run(TINY_SPEC, ["seeds=2"]).trials] == [0, 1]


def test_variants_form_axis_and_are_filtered_by_model_override():
    spec = TINY_SPEC | {"sweep": {"train.batch": [1, 2]}, "variants": {"a": {"model": "gru", "train.lr": 1}, "b": None}}
    actual = list_settings(plan_run(spec), "train.batch", "model", "train.lr")
    assert actual == [(1, "gru", 1), (1, "lstm", 5e-3), (2, "gru", 1), (2, "lstm", 5e-3)]
    assert [trial.planned.variant for trial in plan_run("memory-scaling", ["model=lstm", "seeds=1"]).trials] == ["lstm"]


def test_variant_option_overrides_axis():
    spec = TINY_SPEC | {
        "sweep": {"model.hidden": [1, 2]},
        "variants": {"a": {"model": "gru", "model.hidden": 5}, "b": None},
    }
    assert list_settings(plan_run(spec), "model", "model.hidden") == [("gru", 5), ("lstm", 1), ("lstm", 2)]


def test_inner_part_inherits_hidden_unless_set():
    def count_parameters(*overrides):
        return plan_run({"model": "stack", "task": "copy"}, overrides, local=False).trials[0].planned.parameters

    assert count_parameters("model.hidden=9") == count_parameters("model.controller.hidden=9") < count_parameters()


def test_incompatible_pairs_are_listed_and_skipped():
    result = run_cli("sweep", write_spec(), "model=gru,recursive", "task=min,copy", "--dry-run")
    assert result.exit_code == 0 and "3 trials" in result.stdout
    assert re.search("Skipped: .*recursive cannot do copy", result.stdout)
    assert not Path("results").exists()


@pytest.mark.parametrize("model", registry.MODELS)
def test_budget_selects_nearest_size(model):
    spec = {"model": {"name": model, "hidden": 8}, "task": "min"}
    selected = plan_run(spec, ["model.parameters=20000"], local=False).trials[0].planned

    def iter_valid_plans(sizes):
        for hidden in sizes:
            with suppress(rnnbench.InputError):
                yield plan_run(spec, {"model.hidden": hidden}, local=False).trials[0].planned

    hidden = selected.settings["model.hidden"]
    for sizes in (range(hidden - 1, 0, -1), range(hidden + 1, 2 * hidden)):
        assert abs(selected.parameters - 20000) <= abs(next(iter_valid_plans(sizes)).parameters - 20000)


def test_identity_ignores_execution_and_eval_options():
    neutral_overrides = [
        "eval.samples=3",
        "eval.lengths=9",
        "train.threads=2",
        "train.device=cpu",
        "train.compile=false",
    ]
    assert list_identities(plan_run(TINY_SPEC, neutral_overrides)) == list_identities(plan_run(TINY_SPEC))
    others = [
        "train.lr=1",
        "model.layers=2",
        "task.vocab=3",
        "seeds=[1]",
        "train.validate.every=2",
        "model.feedback=true",
    ]
    assert (
        len({list_identities(plan_run(TINY_SPEC, [override]))[0] for override in [*others, "seeds=1"]})
        == len(others) + 1
    )


def test_identities_are_stable(ignore_source_edits):
    """A change of this digest prevents the reuse of users' stored trials."""
    assert list_identities(plan_run(TINY_SPEC)) == ["1a7b82ced278"]


def test_new_option_allows_reuse_and_changed_default_prevents_it():
    rnnbench.run(TINY_SPEC, out="out")
    path = list_trials("out")[0] / "result.json"
    stored = path.read_text()
    path.write_text(stored.replace('"train.warmup": 0,', ""))
    assert plan_run(TINY_SPEC, out="out").trials[0].read_final_result()
    path.write_text(stored.replace('"train.warmup": 0,', '"train.warmup": 5,'))
    assert not plan_run(TINY_SPEC, out="out").trials[0].directory.exists()


@pytest.mark.parametrize("name", registry.list_experiments())
@pytest.mark.integration
def test_bundled_experiments_are_valid_and_new_copies_them(name):
    assert run_cli("new", name).stdout == f"{name}.yaml\n"
    assert Path(f"{name}.yaml").read_bytes() == registry.list_experiments()[name].read_bytes()
    plan = plan_run(f"{name}.yaml", ["seeds=1"], local=name not in CLUSTER_ONLY)
    assert plan.trials and plan.about.description and not [note for note in plan.notes if "Skipped" in note]


def test_new_writes_valid_spec_without_overwriting():
    assert run_cli("new").exit_code == 0 and run_cli("run", "exp.yaml", "--dry-run").exit_code == 0
    Path("exp.yaml").write_text("mine")
    assert run_cli("new").exit_code == 2 and Path("exp.yaml").read_text() == "mine"


@given(st.sets(st.integers(1, 40), min_size=1))
def test_lengths_round_trip_through_yaml(lengths):
    written = write_lengths(read_lengths(list(lengths)))
    assert read_lengths(yaml.safe_load(yaml.safe_dump(written))) == tuple(sorted(lengths))
