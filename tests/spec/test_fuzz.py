"""Fuzz tests: any input gives a result or an error message. Most inputs are valid ones with one mutation."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from rnnbench.tasks.treebank import read_tree

from rnnbench import InputError
from rnnbench.analysis.predict import predict_from_text
from rnnbench.api.experiments import plan_sweep
from rnnbench.cli.complete import list_override_keys
from rnnbench.data.streams import stream
from rnnbench.formatting import format_values
from rnnbench.network import Network
from rnnbench.parts import MODELS, TASKS
from rnnbench.plugins import registry
from rnnbench.spec.lengths import read_lengths
from tests.helpers import REQUIRED_TASK_OPTIONS, TINY_SPEC

FRAGMENTS = [
    *"[]{}(),:*&!|'\"#-. 01>?=\n\t\0é٣²\udce9",
    "..",
    "e9",
    "nan",
    "ntm",
    "null",
    "name: ",
    "a.py:",
    "9" * 5000,
]
NOISE = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
KEYS = [
    *list_override_keys(),
    "sweep",
    "train",
    "model.name",
    "model.controller.name",
    "task.test_file",
    "task.encoding",
    ".",
]
FUZZ_SETTINGS = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


@st.composite
def draw_mutation(draw, text):
    start = draw(st.integers(0, len(text)))
    return text[:start] + draw(st.sampled_from(["", *FRAGMENTS])) + text[start + draw(st.integers(0, 3)) :]


@FUZZ_SETTINGS
@given(st.sampled_from(["reverse", "listops"]), st.sampled_from(KEYS), NOISE)
@example("reverse", "seeds", '"\\U99999999"')
@example("reverse", "seeds", '"\\U00999999"')
@example("listops", "task.test_file", "9" * 5000)
def test_fuzzed_override_gives_plan_or_input_error(task, key, value):
    with suppress(InputError):
        assert json.loads(plan_sweep(TINY_SPEC, [f"task={task}", f"{key}={value}"]).trials[0].planned.model_dump_json())


@FUZZ_SETTINGS
@given(draw_mutation("1..8,12,3e1") | NOISE)
def test_fuzzed_range_parses_or_raises_value_error(text):
    try:
        lengths = read_lengths(text)
    except ValueError as error:
        assert type(error) is ValueError and str(error)
    else:
        bounds = [[int(float(end)) for end in item.split("..")] for item in text.split(",")]
        assert lengths == tuple(sorted({n for pair in bounds for n in range(pair[0], pair[-1] + 1)}))


@FUZZ_SETTINGS
@given(
    draw_mutation(
        "task: min\ntrain: {lengths: 2..4}\nsweep:\n  model: [gru, &m {name: rnn}]\nvariants:\n  a: {model: *m}\n"
    )
)
def test_fuzzed_spec_file_gives_plan_or_input_error(text):
    Path("exp.yaml").write_bytes(text.encode(errors="surrogateescape"))
    with suppress(InputError):
        assert plan_sweep("exp.yaml", local=False).trials


@FUZZ_SETTINGS
@given(draw_mutation("(3 (2 It) (4 (2 works) (2 .)))") | NOISE)
def test_fuzzed_tree_parses_or_raises_value_error(line):
    try:
        parsed = read_tree(line)
    except ValueError as error:
        assert type(error) is ValueError and str(error)
    else:
        assert len(parsed.tree.heights) == 2 * len(parsed.tokens) - 1 and line.count("(") == line.count(")")


@cache
def build_network(name):
    Path("trees.txt").write_text("".join(f"({i % 2} (0 a) (1 b{i}))\n" for i in range(40)))
    options = {"path": "trees.txt"} if name == "trees" else REQUIRED_TASK_OPTIONS.get(name, {})
    task = TASKS.read_part({"name": name} | options).build()
    return Network(MODELS.read_part({"name": "rnn", "hidden": 2}), task).eval()


@pytest.mark.parametrize("name", registry.TASKS)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_fuzzed_predict_input_gives_output_or_input_error(name, data):
    task = build_network(name).task
    valid_input = format_values(task.spell(task.draw(1, 5, stream(0)))[0]["input"])
    with suppress(InputError):
        assert "output" in predict_from_text(build_network(name), data.draw(draw_mutation(valid_input)), 8, 0, 1, 0)
