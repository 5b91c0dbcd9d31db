"""Classes as values, plain layers, and classes of packages."""

import base64
import dataclasses
import importlib
import math
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nbclient import NotebookClient
from torch import nn
from torch.nn import functional as F

import rnnbench
from rnnbench.plugins.capture import capture_address
from rnnbench.plugins.loading import load_object
from tests.helpers import ROOT, TINY_SPEC, run_cli

SCALE = 0.5


@dataclasses.dataclass
class Settings:
    floor: float = -math.inf


SETTINGS = Settings(-0.25)


def squash(x):
    return (SCALE * x).tanh().clamp(min=SETTINGS.floor)


class Base(rnnbench.Cell):
    class Options(rnnbench.Options):
        hidden: int = 4

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, self.outputs)


class Squashed(Base):
    def __init__(self, inputs, options):
        super().__init__(options.hidden)
        self.into = nn.Linear(inputs, options.hidden)

    def forward(self, x, state):
        state = squash(state + self.into(x))
        return state, state


class Convolution(nn.Module):
    def __init__(self, width, size=3, centred=False, activation=F.relu):
        super().__init__()
        self.conv, self.activation = nn.Conv1d(width, width, size), activation
        self.padding = (size // 2, size // 2) if centred else (size - 1, 0)

    def forward(self, x):
        return self.activation(self.conv(F.pad(x.mT, self.padding)).mT), "ignored"


def run_trial(model, **changes):
    (result,) = rnnbench.run(TINY_SPEC | {"model": model} | changes, out="out").results
    assert result.status == "done", result.error
    return result


def run_one_step(cell):
    return cell(torch.ones(1, cell.into.in_features), torch.zeros(1, cell.outputs))[0]


def test_captured_class_includes_referenced_constants_in_identity(monkeypatch):
    first = run_trial(Squashed)
    assert run_trial({"name": Squashed, "hidden": 4}).identity == first.identity
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    second = run_trial(Squashed)
    assert second.identity != first.identity
    for result, scale in ((first, 0.5), (second, 2.0)):
        (cell,) = rnnbench.load(Path("out", result.trial)).list_cells()
        expected = (scale * cell.into(torch.ones(1, cell.into.in_features))).tanh().clamp(min=-0.25)
        assert torch.equal(run_one_step(cell), expected)


def test_classes_are_accepted_wherever_names_are():
    ones = rnnbench.Symbols("01")

    class First(rnnbench.Task):
        inputs = targets = ones
        answers = "one"

        def draw(self, count, length, generator):
            bits = torch.randint(2, (count, length), generator=generator)
            return rnnbench.Batch(bits, bits[:, :1])

    assert all(example["target"] == example["input"][:1] for example in rnnbench.sample(First))
    assert not any(
        finding.fault for part in (First, {"name": Squashed, "hidden": 3}) for finding in rnnbench.check(part)
    )
    result = run_trial({"name": "stack", "hidden": 4, "controller": Squashed}, task=First)
    assert {file.name for file in Path("out", result.trial).glob("*.py")} == {"Squashed.py", "First.py"}
    assert run_trial(type(rnnbench.load(Path("out", run_trial("gru").trial)).list_cells()[0])).model == "gru"


def test_optimizer_factory_is_captured_as_source():
    def build_frozen_optimizer(network):
        return torch.optim.SGD(network.parameters(), lr=0 * SCALE)

    trials = [
        run_trial("gru", train=TINY_SPEC["train"] | overrides).trial
        for overrides in ({"optimizer": build_frozen_optimizer}, {"steps": 0})
    ]
    assert "SCALE = 0.5" in Path("out", trials[0], "build_frozen_optimizer.py").read_text()
    assert torch.equal(*(rnnbench.load(Path("out", trial)).readout.weight for trial in trials))


def test_profile_accepts_class(monkeypatch):
    monkeypatch.setattr("rnnbench.analysis.profiling.TIMING_SECONDS", 1e-9)
    (cost,) = rnnbench.profile(TINY_SPEC | {"model": Squashed}, {"train.compile": False}, lengths=[4])
    assert cost.state_bytes == 16


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(st.recursive(SCALARS, lambda x: st.lists(x) | st.tuples(x) | st.dictionaries(st.text(), x), max_leaves=6))
def test_captured_constants_round_trip(constant):
    assert repr(load_object(capture_address(lambda: constant))[1]()) == repr(constant)


def test_uncapturable_value_is_rejected_before_training(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SCALE", torch.Generator())
        with pytest.raises(rnnbench.InputError, match=r"Squashed cannot be stored.*'SCALE', which holds a Generator"):
            run_trial(Squashed)
    with monkeypatch.context() as patch:
        patch.setattr(Base, "exact_gradients", False, raising=False)
        with pytest.raises(rnnbench.InputError, match=r"Base.exact_gradients .* assigned afterwards"):
            run_trial(Squashed)
    with pytest.raises(rnnbench.InputError, match="no source of Made"):
        run_trial(type("Made", (Squashed,), {}))
    with pytest.raises(rnnbench.InputError, match="not an instance"):
        run_trial(Convolution(4))
    assert not Path("out").exists()


def test_plain_layer_receives_keywords_and_has_unknown_state_size():
    result = run_trial({"name": Convolution, "hidden": 6, "size": 5})
    model = rnnbench.load(Path("out", result.trial)).model
    assert model.layer.conv.weight.shape == (6, 6, 5) and model.layer.activation is F.relu
    assert [score.state_bytes for score in result.scores] == [None, None]
    with pytest.raises(rnnbench.InputError, match=r"sise: unknown key.*size"):
        run_trial({"name": Convolution, "sise": 5})
    with pytest.raises(rnnbench.InputError, match="activation: an option cannot be a class"):
        run_trial({"name": Convolution, "activation": torch.tanh})


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: {"name": "blocks", "mixers": ["gru", layer]}])
def test_non_causal_plain_layer_is_rejected(wrap):
    with pytest.raises(rnnbench.InputError, match="not causal"):
        run_trial(wrap({"name": Convolution, "centred": True}), task="next_word")


def test_plain_mixer_has_no_projection_and_unknown_state_size():
    result = run_trial({"name": "blocks", "hidden": 8, "mixers": ["gru", Convolution]})
    assert [score.state_bytes for score in result.scores] == [None, None]
    (mixer,) = [item for item in rnnbench.load(Path("out", result.trial)).modules() if hasattr(item, "layer_class")]
    assert sum(weight.numel() for weight in mixer.parameters()) == 8 * 8 * 3 + 8


def test_library_layer_runs_unmodified():
    gru = {"name": "torch.nn:GRU", "hidden": 4, "hidden_size": 4}
    assert run_trial(gru | {"batch_first": True}).model == "torch.nn:GRU"
    with pytest.raises(rnnbench.InputError, match="batch_first"):
        run_trial(gru)
    assert "there is no package 'no_such'" in run_cli("check", "no_such.layers:Layer").stderr


@pytest.fixture
def package(tmp_path, monkeypatch):
    package_directory = tmp_path / "elsewhere" / "shelf"
    package_directory.mkdir(parents=True)
    (package_directory / "__init__.py").touch()
    (package_directory / "sizes.py").write_text("BIAS = True\n")
    (package_directory / "layers.py").write_text(
        "import torch\nfrom .sizes import BIAS\n"
        "class Layer(torch.nn.Linear):\n    def __init__(self, width):\n        super().__init__(width, width, BIAS)\n"
    )
    monkeypatch.syspath_prepend(package_directory.parent)
    yield package_directory
    for name in [name for name in sys.modules if name.partition(".")[0] == "shelf"]:
        del sys.modules[name]


@pytest.mark.parametrize("as_value", [False, True])
def test_editable_package_source_is_copied_into_trial(package, as_value):
    def get_layer():
        if not as_value:
            return "shelf.layers:Layer"
        importlib.reload(importlib.import_module("shelf.sizes"))
        return importlib.reload(importlib.import_module("shelf.layers")).Layer

    first = run_trial(get_layer())
    (package / "sizes.py").write_text("BIAS = False\n")
    second = run_trial(get_layer())
    biases = [rnnbench.load(Path("out", item.trial)).model.layer.bias is not None for item in (first, second)]
    assert biases == [True, False]


def test_installed_package_version_is_in_identity(package, monkeypatch):
    monkeypatch.setattr(
        "rnnbench.plugins.packages._find_distribution", rnnbench.plugins.packages._find_distribution.__wrapped__
    )
    (info := package.parent / "shelf-1.dist-info").mkdir()
    (info / "RECORD").write_text("shelf/layers.py,,\n")
    results = []
    for version in (1, 2):
        (info / "METADATA").write_text(f"Name: shelf\nVersion: {version}\n")
        results.append(run_trial("shelf.layers:Layer"))
    assert Path("out", results[0].trial, "requirements-shelf.txt").read_text() == "shelf==1\n"
    with pytest.warns(UserWarning, match="another version of a package"):
        rnnbench.load(Path("out", results[0].trial))


@pytest.mark.integration
def test_script_starts_workers_without_main_guard():
    Path("script.py").write_text(
        "import rnnbench.api.experiments, torch\nrnnbench.api.experiments.refresh = lambda *_, **__: None\n"
        "class Layer(torch.nn.Linear):\n    def __init__(self, width):\n        super().__init__(width, width)\n"
        f"print([r.status for r in rnnbench.run({TINY_SPEC} | dict(model=Layer, seeds=2), jobs=2).results])\n"
    )
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=240)
    assert process.stdout == "['done', 'done']\n", process.stderr


@pytest.mark.integration
def test_example_notebook_trains_cell_and_displays_figure(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples" / "new_cell.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    for cell in notebook.cells:
        cell.source = re.sub(r'"steps": \d+', '"steps": 4, "compile": False', cell.source)
        cell.source = re.sub(r'"seeds": \d+', '"seeds": 1', cell.source)
    NotebookClient(notebook, timeout=240).execute()
    outputs = [output.data for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    assert any("3 of 3 trials" in item.get("text/html", "") for item in outputs)
    outcome = [item["text/markdown"] for item in outputs if "text/markdown" in item][-1]
    assert all(name in outcome for name in ("LeakyCell", "gru", "mingru"))
    assert base64.b64decode(re.search(r"base64,([^)]+)", outcome)[1]).startswith(b"\x89PNG")
    trials = list(Path("results").glob("*/LeakyCell-*"))
    assert len(trials) == 2 and len({(trial / "LeakyCell.py").read_text() for trial in trials}) == 2
    for trial in trials:
        assert rnnbench.evaluate(trial, lengths=[4]).results[0].status == "done"
