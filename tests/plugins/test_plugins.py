import ast
import inspect
import re
import shutil
from pathlib import Path

import pytest

import rnnbench
from rnnbench.plugins import registry
from tests.helpers import (
    ROOT,
    TINY_SPEC,
    list_trials,
    read_manual_example,
    read_metrics_log,
    read_rows,
    run_cli,
    write_spec,
)
from tests.training_seeds import parametrize_seed


@pytest.fixture
def plugin_directory():
    Path("mine").mkdir()
    for name in ("min_gru.py", "majority.py", "exp.yaml"):
        Path("mine", name).write_text(read_manual_example(name))
    return Path("mine")


@parametrize_seed
@pytest.mark.integration
def test_guide_cell_and_task_pass_check_and_learn(plugin_directory, seed):
    assert len(read_manual_example("min_gru.py").splitlines()) < 30
    assert run_cli("check", "mine/min_gru.py:MinGRU", "hidden=5").exit_code == 0
    assert run_cli("check", "mine/majority.py:Majority").exit_code == 0
    validation = {"every": 50, "samples": 1024, "goal": 0.985, "hold": 1}
    overrides = {"train.steps": 5000, "train.lr": 0.03, "train.validate": validation, "train.compile": False}
    outcome = rnnbench.run("mine/exp.yaml", overrides | {"eval.samples": 1024, "seeds": [seed]})
    assert {row["model"] for row in outcome.rows} == {"min_gru.py:MinGRU", "gru"}
    assert all(row["accuracy"] > 0.95 for row in outcome.rows if row["exposure"] == "trained")


def test_plugin_cell_supports_every_command_and_controller_role(plugin_directory):
    spec = write_spec(name="mine/tiny.yaml", model={"name": "min_gru.py:MinGRU", "hidden": "1e1"})
    assert run_cli("sweep", spec, "model.hidden=3,4", "--jobs", 2, "--out", "out").exit_code == 0
    assert run_cli("profile", spec, "--lengths", 2, "--out", "out").exit_code == 0
    assert read_rows("out/profile.csv")[0]["state_bytes"] == "40"
    assert (
        run_cli("run", spec, "model=ntm", "model.controller=mine/min_gru.py:MinGRU", "model.parameters=2000").exit_code
        == 0
    )
    assert "hidden" in run_cli("list", "mine/min_gru.py:MinGRU").stdout
    assert "target" in run_cli("sample", "mine/majority.py:Majority").stdout
    assert re.search(r"model.hiden: .*'hidden'", run_cli("run", spec, "model.hiden=3").stderr)
    assert "Did you mean 'MinGRU'?" in run_cli("run", spec, "model=mine/min_gru.py:MinGru").stderr


def test_edited_helper_gives_new_trial_and_old_trial_loads(plugin_directory):
    (plugin_directory / "squash.py").write_text("from torch import sigmoid as squash\n")
    cell = plugin_directory / "min_gru.py"
    cell.write_text("from squash import squash\n" + cell.read_text().replace("gate.sigmoid()", "squash(gate)"))
    spec = write_spec(name="mine/tiny.yaml", model="min_gru.py:MinGRU")
    first = rnnbench.run(spec, out="out")
    (plugin_directory / "squash.py").write_text("from torch import tanh as squash\n")
    second = rnnbench.run(spec, out="out")
    assert len(list_trials("out")) == 2 and first.results[0].scores != second.results[0].scores
    shutil.rmtree(plugin_directory)
    evaluated, untimed = rnnbench.evaluate(Path("out", first.results[0].trial)), {"infer_seconds_per_token": None}
    assert [row | untimed for row in evaluated.rows] == [row | untimed for row in first.rows]
    for copy in Path("out").glob("*/min_gru.py"):
        copy.write_text("raise SystemExit('plug-in code ran')")
    assert {row["seeds"] for row in rnnbench.compare("out").summary} == {1}


def test_step_returning_only_state_is_rejected():
    Path("cell.py").write_text(read_manual_example("min_gru.py").replace("return state, state", "return state"))
    assert "must return a pair" in run_cli("check", "cell.py:MinGRU").stdout
    assert "must return a pair" in run_cli("run", write_spec(model="cell.py:MinGRU"), "train.batch=2").stderr


def test_data_file_contents_are_in_identity(plugin_directory):
    task = (
        plugin_directory / "majority.py"
    ).read_text() + "\n    class Options(rnnbench.Options):\n        path: Path\n"
    (plugin_directory / "majority.py").write_text("from pathlib import Path\n" + task)
    spec = write_spec(name="mine/tiny.yaml", task={"name": "majority.py:Majority", "path": "data.txt"})
    assert "data.txt" in run_cli("run", spec).stderr
    for text in ("one", "two", "one"):
        (plugin_directory / "data.txt").write_text(text)
        rnnbench.run(spec, out="out")
    assert len(list_trials("out")) == 2


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("import torch", "import torch; 1 / 0", 2),
        ("super().__init__(outputs=options.hidden)", "1 / 0", 2),
        ("return state, state", "return state, 1 / 0", 1),
    ],
)
def test_plugin_error_shows_only_plugin_frames(plugin_directory, old, new, status):
    Path("cell.py").write_text(read_manual_example("min_gru.py").replace(old, new, 1))
    result = run_cli("run", write_spec(TINY_SPEC, model="cell.py:MinGRU"))
    assert result.exit_code == status and "ZeroDivisionError" in result.stderr and "1 / 0" in result.stderr
    assert [Path(name).name for name in re.findall('File "(.*?)"', result.stderr)] == ["cell.py"]


def test_cli_helper_fails_on_internal_traceback(monkeypatch):
    monkeypatch.setattr("rnnbench.training.update.compute_objective", None)
    with pytest.raises(AssertionError, match="Traceback"):
        run_cli("run", write_spec())


def copy_as_plugin(name):
    cls = registry.load_builtin(registry.MODELS[name])
    shutil.copy(inspect.getfile(cls), "mine.py")
    return f"mine.py:{cls.__name__}"


@pytest.mark.parametrize("name", registry.MODELS)
@pytest.mark.integration
def test_copied_builtin_model_file_gives_same_losses(name):
    models = [name, copy_as_plugin(name)]
    spec = TINY_SPEC | {"task": "parity", "train.compile": False, "sweep": {"model": models}}
    built_in, copied = rnnbench.run(spec, ["train.steps=3"], out="out").results
    assert built_in.status == copied.status == "done" and copied.model == models[1]
    assert [score.values for score in copied.scores] == [score.values for score in built_in.scores]
    assert read_metrics_log(Path("out", copied.trial)) == read_metrics_log(Path("out", built_in.trial))


def test_guide_documents_all_imports_of_builtin_models():
    guide = (ROOT / "docs" / "your-own.md").read_text("utf-8")
    section = guide.partition("## Starting from a built-in model")[2]
    for path in ROOT.glob("rnnbench/models/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"a copy of {path.name} could not resolve its relative import"
                names = [alias.name for alias in node.names] if node.module.startswith("rnnbench.") else []
                unknown = [n for n in names if n not in rnnbench.__all__ and not re.search(rf"`[\w.]*\b{n}\b", section)]
                assert not unknown, f"{path.name} imports {unknown}. Describe them in docs/your-own.md"


PAD = """
from typing import Annotated
import torch, rnnbench
from rnnbench.options import SlotCount

class Pad(rnnbench.Cell):
    class Options(rnnbench.Options):
        OPTION = 2
    def __init__(self, inputs, options):
        super().__init__(outputs=inputs)
        (self.size,) = dict(options).values()
    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, self.size)
    def forward(self, x, state):
        return x, state
"""


@pytest.mark.parametrize(
    ("option", "state_bytes"),
    [("rows: Annotated[int, SlotCount()]", {8, 28}), ("slots: int", {8, 28}), ("rows: int", {8})],
)
def test_eval_slots_varies_slot_count_option(option, state_bytes):
    Path("pad.py").write_text(PAD.replace("OPTION", option))
    outcome = rnnbench.run(TINY_SPEC | {"model": "pad.py:Pad"}, {"eval.slots": [7]})
    assert {row["state_bytes"] for row in outcome.rows} == state_bytes


HINTED = """
import torch, rnnbench

class Hinted(rnnbench.Task):
    inputs = targets = rnnbench.Symbols("abc")
    extra_inputs = {"hint": targets}
    answers = "one"
    def draw(self, count, length, generator):
        hint = torch.randint(3, (count,), generator=generator)
        return rnnbench.Batch(torch.zeros(count, length).long(), hint[:, None], extra_inputs={"hint": hint})

class Cued(Hinted):
    answer_cue = "hint"

class Reader(rnnbench.Model):
    samples = 2
    def __init__(self, inputs, options):
        super().__init__(outputs=8)
    def build_for(self, extra_inputs):
        self.embed = torch.nn.Embedding(extra_inputs["hint"].size, 8)
    def forward(self, steps):
        return rnnbench.Output(self.embed(steps.extra_inputs["hint"])[:, None].expand(-1, steps.x.shape[1], -1))

class Wrapper(rnnbench.Model):
    def __init__(self, inputs, options):
        super().__init__(outputs=8)
        self.inner = Reader(inputs, options)
    def forward(self, steps):
        return self.inner(steps)
"""


@parametrize_seed
@pytest.mark.parametrize(
    ("model", "task", "learns"),
    [("own.py:Reader", "Hinted", 1), ("own.py:Wrapper", "Hinted", 1), ("lstm", "Cued", 1), ("lstm", "Hinted", 0)],
)
def test_extra_input_is_opt_in_and_answer_cue_is_passed_to_all_models(model, task, learns, seed):
    Path("own.py").write_text(HINTED)
    overrides = {"train.steps": 30, "train.batch": 16, "train.lr": 0.05, "train.validate.every": 30, "eval.samples": 64}
    row = rnnbench.run(TINY_SPEC | {"model": model, "task": f"own.py:{task}", "seeds": [seed]}, overrides).rows[0]
    assert row["accuracy"] == 1 if learns else row["accuracy"] < 0.6
