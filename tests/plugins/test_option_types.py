"""Options reach a plug-in with the type and value that the user wrote, and equal options give one trial."""

import copy
import json
import math
import re
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.origins import Origin
from rnnbench.runner.configs import resolve_configs
from rnnbench.spec.source import open_spec
from rnnbench.spec.text import parse_yaml
from tests.helpers import TINY_SPEC, list_trials, run_cli, write_spec

PLUGIN_SOURCE = """
import enum
from typing import Any
import pydantic, torch, rnnbench

class Kernel(pydantic.BaseModel):
    bias: bool | str = "auto"

class Mode(enum.Enum):
    FAST = "fast"
    EXACT = "exact"

class Typed(rnnbench.Model):
    class Options(rnnbench.Options):
        hidden: int = 64
        inner: int = pydantic.Field(default_factory=lambda options: 2 * options["hidden"])
        rank: int | None = None
        gate: bool | str = "auto"
        keep: int | float = 1
        kernel: dict[str, Any] = {}
        untyped: dict = {}
        by_layer: dict[int, Any] = {}
        nested: Kernel = Kernel()
        sizes: list[int | str] = []
        gates: frozenset[str] = frozenset()
        lags: dict[str, set[int]] = {}
        mode: Mode = Mode.FAST

        @pydantic.field_validator("rank")
        @classmethod
        def derive_rank(cls, rank, info):
            return rank or info.data["hidden"] // 2

    def __init__(self, inputs, options):
        super().__init__(outputs=options.hidden)
        self.project, self.received = torch.nn.Linear(inputs, options.hidden), dict(options)

    def forward(self, steps):
        return rnnbench.Output(self.project(steps.x))

class Layer(torch.nn.Linear):
    def __init__(self, width, limit=1.0, tag="a", extra=None):
        super().__init__(width, width)
        self.received = {"limit": limit, "tag": tag, "extra": extra}
"""


@pytest.fixture(autouse=True)
def plugin_file(in_empty_directory):
    Path("own.py").write_text(PLUGIN_SOURCE)


def get_received_options(network):
    return next(module.received for module in network.modules() if hasattr(module, "received"))


def build_from_stored_spec(overrides):
    """Return the options that the plug-in receives from the trial's spec after a round trip through strict JSON."""
    (trial,) = plan_run(TINY_SPEC, overrides, local=False).trials
    trial.directory.mkdir(parents=True, exist_ok=True)
    (trial.directory / "own.py").write_text(PLUGIN_SOURCE)
    trial.planned.spec = json.loads(json.dumps(trial.planned.spec, allow_nan=False))
    return get_received_options(trial.load_setup().build_network())


@pytest.mark.parametrize(
    ("class_name", "key", "text", "expected"),
    [
        ("Typed", "gate", "false", False),
        ("Typed", "gate", "'false'", "false"),
        ("Typed", "gate", "3", "3"),
        ("Typed", "keep", "1.0", 1.0),
        ("Typed", "keep", "1e2", 100),
        ("Typed", "kernel", "{bias: false, size: 3, eps: 1e-3}", {"bias": False, "size": 3, "eps": 0.001}),
        (
            "Typed",
            "kernel",
            "{id: '007', range: [-inf, 1], reduce: none}",
            {"id": "007", "range": [-math.inf, 1], "reduce": "none"},
        ),
        ("Typed", "kernel", "{scale: !!float 1, id: !!str 1}", {"scale": 1.0, "id": "1"}),
        ("Typed", "sizes", "[3, '3', all]", [3, "3", "all"]),
        ("Layer", "limit", "inf", math.inf),
        ("Layer", "limit", "-.inf", -math.inf),
        ("Layer", "limit", "'2'", 2.0),
        ("Layer", "tag", "'3e563'", "3e563"),
        ("Layer", "tag", "3e563", "3e563"),
        ("Layer", "tag", "'007'", "007"),
        ("Layer", "extra", "[nan, 'true', none]", (math.nan, "true", None)),
    ],
)
def test_option_keeps_type_and_value(class_name, key, text, expected):
    received = build_from_stored_spec([f"model={{name: own.py:{class_name}, {key}: {text}}}"])
    assert repr(received[key]) == repr(expected)


def test_nested_pydantic_model_receives_boolean():
    assert build_from_stored_spec(["model={name: own.py:Typed, nested: {bias: false}}"])["nested"].bias is False


def test_python_set_and_enum_are_option_values():
    exact = Enum("Mode", {"EXACT": "exact"}).EXACT
    received = build_from_stored_spec({"model": {"name": "own.py:Typed", "gates": {"b", "a"}, "mode": exact}})
    assert received["gates"] == {"a", "b"} and received["mode"].value == "exact"


def test_defaults_follow_inherited_hidden():
    mixer = {"name": "own.py:Typed"}
    received = build_from_stored_spec({"model": {"name": "blocks", "hidden": 16, "mixer": mixer}})
    assert (received["hidden"], received["inner"], received["rank"]) == (16, 32, 8)
    received = build_from_stored_spec({"model": {"name": "blocks", "hidden": 16, "mixer": mixer | {"inner": 128}}})
    assert (received["inner"], received["rank"]) == (128, 8)


def test_defaults_follow_hidden_chosen_by_budget():
    received = build_from_stored_spec({"model": {"name": "own.py:Typed", "parameters": 300}})
    assert received["hidden"] != 64 and received["inner"] == 2 * received["hidden"]


def test_stored_spec_reproduces_trial_and_options():
    options = {"limit": math.inf, "tag": "1e-3", "extra": ["inf", 1e-5, "010"]}
    rnnbench.run(TINY_SPEC | {"model": {"name": "own.py:Layer", "hidden": 4} | options}, out="out")
    (trial_directory,) = list_trials("out")
    assert get_received_options(rnnbench.load("out")) == options | {"extra": ("inf", 1e-5, "010")}
    assert plan_run(trial_directory / "spec.yaml", out="out").trials[0].read_final_result()


def test_sets_are_sorted_in_trial_settings():
    gates = ["input", "forget", "output", "cell", "reset", "update", "peephole", "decay"]
    identities = set()
    for step in (1, -1):
        model = {"name": "own.py:Typed", "gates": gates[::step], "lags": {"short": [16, 8, 0][::step]}}
        planned = plan_run(TINY_SPEC | {"model": model}).trials[0].planned
        assert planned.settings["model.gates"] == sorted(gates) and planned.settings["model.lags.short"] == [0, 8, 16]
        identities.add(planned.identity)
    assert len(identities) == 1


SCALARS = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters(codec="utf-8")),
    st.sampled_from(["1e3", "inf", "true", "null", "0_1", "1:20", "", "!x"]),
)


@given(st.lists(SCALARS, max_size=4))
def test_untyped_values_survive_yaml_round_trip(values):
    from rnnbench.scalars import canonicalize_dump
    from rnnbench.spec.text import dump_spec

    class UntypedOptions(rnnbench.Options):
        values: list

    stored_text = dump_spec({"values": canonicalize_dump(values, values)})
    assert repr(UntypedOptions.model_validate(parse_yaml(stored_text, Origin("test"))).values) == repr(values)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("description: !include b.yaml", "tag !include is not supported"),
        ("labels: !merge {a: b}", "tag !merge is not supported"),
        ("!env description: x", "tag !env is not supported"),
        ("description: !!binary eA==", "tag !!binary is not supported"),
        ("description: ! important", "tag ! is not supported"),
        ("seeds: !!int two", "'two' is not a valid !!int"),
    ],
)
def test_unsupported_yaml_tag_is_rejected(line, message):
    Path("exp.yaml").write_text(f"model: gru\ntask: parity\n{line}\n")
    result = run_cli("run", "exp.yaml", "--dry-run")
    assert result.exit_code == 2 and re.search(f"exp.yaml:3: .*{message}", result.stderr)


def test_standard_yaml_tags_are_accepted():
    overrides = ["train.lr=!!float 1e-2", "eval.lengths=!!python/tuple [2, 3]", "train.clip=!!null null"]
    spec = plan_run(write_spec(), overrides).trials[0].planned.spec
    assert (spec["train"]["lr"], spec["train"]["clip"]) == (0.01, None)


def test_values_that_are_equal_but_differ_in_type_are_separate_trials():
    spec = TINY_SPEC | {"model": "own.py:Typed", "sweep": {"model.keep": [1, 1.0], "model.gate": [True, "true"]}}
    assert len(plan_run(spec).trials) == 4


def test_numpy_scalars_and_nested_name_key_keep_their_types():
    kernel = {"name": "rbf", "width": np.float32(0.5), "order": np.int64(2), "bias": np.bool_(False), "mask": None}
    received = build_from_stored_spec({"model": {"name": "own.py:Typed", "kernel": kernel}})
    assert repr(received["kernel"]) == repr({"name": "rbf", "width": 0.5, "order": 2, "bias": False, "mask": None})


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("model.by_layer={0: false}", "by_layer", {0: False}),
        ("model.kernel={0: false}", "kernel", {"0": False}),
        ("model.untyped={'0': false}", "untyped", {"0": False}),
        ("model.untyped.a.b=1", "untyped", {"a": {"b": 1}}),
        ("model.untyped={a: [{b.c: 1}]}", "untyped", {"a": [{"b.c": 1}]}),
    ],
)
def test_mapping_key_keeps_annotated_or_quoted_type(override, key, expected):
    assert build_from_stored_spec(["model=own.py:Typed", override])[key] == expected


@pytest.mark.parametrize(("class_name", "key"), [("Typed", "untyped"), ("Layer", "extra")])
@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({0: "a"}, "the key 0 has type int"),
        ({"a": [{True: 1}]}, "the key [Tt]rue has type bool"),
        ({"a.b": 1}, r"the key 'a\.b' contains"),
        ({"a": {"c": 1}, "a.b": 1}, r"the key 'a\.b' contains"),
        ({0.5: 1}, r"the key '0\.5' contains"),
    ],
    ids=str,
)
def test_mapping_key_that_json_cannot_store_is_rejected(class_name, key, mapping, message):
    spec = TINY_SPEC | {"model": {"name": f"own.py:{class_name}", key: mapping}}
    with pytest.raises(rnnbench.InputError, match=f"model.{key}: {message}"):
        plan_run(spec)
    result = run_cli("run", write_spec(spec), "--dry-run")
    assert result.exit_code == 2 and re.search(rf"exp.yaml:\d+: model.{key}: {message}", result.stderr)


def test_network_with_inner_part_can_be_deep_copied():
    model = {"name": "blocks", "hidden": 8, "mixer": {"name": "own.py:Typed", "gate": False}}
    (case,) = resolve_configs(open_spec(TINY_SPEC | {"model": model}), [])
    assert get_received_options(copy.deepcopy(case.setup.build_network()))["gate"] is False
