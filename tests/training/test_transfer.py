from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench.origins import Origin
from rnnbench.plugins.registry import MODELS
from rnnbench.spec.resolve import read_setup
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.transfer import find_new_weights, load_parent_weights
from rnnbench.training.weights import copy_weights
from tests.helpers import TINY_SPEC, list_trials, run_cli, write_spec

READOUT = ["readout.weight", "readout.bias"]
PLUGINS = """
import torch
from torch import nn
import rnnbench


class Labels(rnnbench.Task):
    class Options(rnnbench.Options):
        symbols: str = "ab"
        labels: str = "xy"

    answers = "one"

    def __init__(self, options):
        super().__init__(options)
        self.inputs, self.targets = rnnbench.Symbols(options.symbols), rnnbench.Symbols(options.labels)

    def draw(self, count, length, generator):
        inputs = torch.randint(self.inputs.size, (count, length), generator=generator)
        return rnnbench.Batch(inputs, inputs[:, :1] % self.targets.size)


class Plain(rnnbench.Model):
    class Options(rnnbench.Options):
        lazy: bool = False

    def __init__(self, inputs, options):
        super().__init__(outputs=3)
        self.first, self.second = nn.LazyLinear(7) if options.lazy else nn.Linear(inputs, 7), nn.Linear(7, 3)

    def forward(self, steps):
        return rnnbench.Output(self.second(self.first(steps.x)))
"""


@pytest.fixture(autouse=True)
def plugin_file(in_empty_directory):
    Path("plugins.py").write_text(PLUGINS)


def build_network(model, task, seed):
    return read_setup({"model": model, "task": task}, Origin("spec", Path.cwd())).build_network(seed)


def transfer_weights(parent, child, has_digests=True):
    """Return the names of the new weights, after asserting that they are unchanged and that all others are loaded."""
    checkpoint = Checkpoint("cpu", 1, vocabulary=parent.hash_vocabulary(), best_weights=copy_weights(parent))
    checkpoint.space_digests = parent.hash_spaces() if has_digests else {}
    initial, new_names = copy_weights(child), find_new_weights(child, checkpoint)
    load_parent_weights(child, checkpoint, "parent", new_names)
    for name, value in copy_weights(child).items():
        assert torch.equal(value, (initial if name in new_names else checkpoint.best_weights)[name]), name
    return new_names


@pytest.mark.parametrize(
    ("model_options", "task_options", "expected"),
    [
        ({}, {}, []),
        ({}, {"labels": "xyz"}, READOUT),
        ({}, {"labels": "yx"}, READOUT),
        ({}, {"symbols": "abc"}, ["model.first.weight"]),
        ({}, {"symbols": "ba"}, ["model.first.weight"]),
        ({"lazy": True}, {"symbols": "abc"}, ["model.first.weight"]),
        ({"lazy": True}, {"symbols": "ba"}, ["model.first.weight"]),
        ({"embedding": 5}, {"symbols": "ba"}, ["embedding.weight"]),
        ({"embedding": 5}, {"symbols": "abc", "labels": "pq"}, ["embedding.weight", *READOUT]),
    ],
)
def test_only_the_layers_of_a_changed_space_start_anew(model_options, task_options, expected):
    model, task = {"name": "plugins.py:Plain"} | model_options, {"name": "plugins.py:Labels"}
    assert transfer_weights(build_network(model, task, 0), build_network(model, task | task_options, 1)) == expected


def test_parent_without_digests_gets_both_layers_anew():
    model, task = "plugins.py:Plain", {"name": "plugins.py:Labels"}
    parent, child = build_network(model, task, 0), build_network(model, task | {"labels": "yx"}, 1)
    assert transfer_weights(parent, child, has_digests=False) == ["model.first.weight", *READOUT]


def test_transfer_between_one_hot_and_embedded_inputs():
    networks = [build_network({"name": "plugins.py:Plain", "embedding": n}, "parity", n or 0) for n in (None, 2)]
    assert transfer_weights(*networks) == ["embedding.weight", "model.first.weight"]
    assert transfer_weights(*reversed(networks)) == ["model.first.weight"]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_transfers_all_weights_that_fit(model):
    parent, child = build_network(model, "parity", 0), build_network(model, "min", 1)
    resized = [name for name, shape in child.initial_shapes.items() if shape != parent.initial_shapes[name]]
    assert transfer_weights(parent, child) == resized


@pytest.mark.parametrize("model", [{"name": "lstm", "hidden": 9}, {"name": "lstm", "layers": 2}, "gru"])
def test_another_model_is_rejected(model):
    with pytest.raises(rnnbench.InputError, match="do not fit"):
        transfer_weights(build_network("lstm", "parity", 0), build_network(model, "min", 0))


def test_frozen_body_keeps_the_parents_weights_while_the_new_layers_train():
    rnnbench.run(TINY_SPEC, {"seeds": 1}, out="parent")
    parent = rnnbench.load("parent").state_dict()
    (input_name,) = [name for name in parent if name.endswith("from_input.weight")]
    frozen, train = {"match": "model.*", "lr": 0}, TINY_SPEC["train"] | {"init_from": "parent", "weight_decay": 0.1}
    spec = write_spec(task="min", seeds=1, train=train | {"parameter_groups": [frozen]})
    assert f"keep their initial values: {input_name}." in " ".join(run_cli("run", spec, "--dry-run").output.split())
    spec = write_spec(task="min", seeds=1, train=train | {"parameter_groups": [{"match": input_name}, frozen]})
    message = " ".join(run_cli("run", spec, "--out", "child").stderr.split())
    assert f"start anew: {input_name}, readout.weight, readout.bias." in message and "initial values" not in message
    initial = build_network(TINY_SPEC["model"], "min", 0).state_dict()
    for name, value in Checkpoint.load(list_trials("child")[0]).weights.items():
        if name in (input_name, *READOUT):
            assert 0 < (value - initial[name]).abs().max() < 0.1
        else:
            assert torch.equal(value, parent[name])
