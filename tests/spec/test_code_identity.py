"""A trial's identity covers the code and data that its plug-in loads, and every module that is not presentation."""

import shutil
import sys
from pathlib import Path

import pytest

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.spec import manifest
from tests.helpers import ROOT, TINY_SPEC, list_trials, run_cli, write_spec

LAYER_TEMPLATE = """
import sys
from pathlib import Path
import numpy, torch
{module_code}

class Scaled(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        {constructor_code}
        self.gain = float(GAIN)

    def forward(self, x):
        {forward_code}
        return self.gain * super().forward(x)
"""
SPEC = TINY_SPEC | {"model": {"name": "project/cell.py:Scaled", "hidden": 4}, "train.compile": False}
ADD_WORKING_DIRECTORY = "sys.path.insert(0, str(Path.cwd()))\n"


@pytest.fixture(autouse=True)
def isolate_import_state(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "mylib"]:
        del sys.modules[name]


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def write_layer(module_code="", constructor_code="", forward_code=""):
    write_files({"project/cell.py": LAYER_TEMPLATE.format(**locals())})


def load_gain(outcome):
    return rnnbench.load(Path("out", outcome.results[0].trial)).model.layer.gain


def plan_identity(spec=SPEC):
    return plan_run(spec, local=False).trials[0].planned.identity


@pytest.mark.parametrize(
    ("module_code", "constructor_code", "dependency", "template"),
    [
        (ADD_WORKING_DIRECTORY + "from mylib import GAIN", "", "mylib/__init__.py", "GAIN = {}"),
        (ADD_WORKING_DIRECTORY + "from mylib.gains import GAIN", "", "mylib/gains.py", "GAIN = {}"),
        ("GAIN = numpy.loadtxt(Path(__file__).parent / 'data/gain.txt')", "", "project/data/gain.txt", "{}"),
        ("", "from beside import GAIN", "project/beside.py", "GAIN = {}"),
    ],
    ids=["package", "namespace-package", "data-file", "late-import"],
)
def test_edited_dependency_gives_new_trial_and_old_trial_keeps_copy(
    module_code, constructor_code, dependency, template
):
    write_layer(module_code, constructor_code)
    outcomes = []
    for gain in (1, 50):
        write_files({dependency: template.format(gain)})
        outcomes.append(rnnbench.run(SPEC, out="out"))
    assert len(list_trials("out")) == 2
    assert list(map(load_gain, outcomes)) == [1, 50]


@pytest.mark.parametrize(
    ("module_code", "template"),
    [
        ("GAIN = open('gain.py').read()", "{}"),
        ("GAIN = Path('gain.py').resolve().read_text()", "{}"),
        ("import runpy\nGAIN = runpy.run_path('gain.py')['GAIN']", "GAIN = {}"),
    ],
)
def test_identity_follows_contents_of_file_read_from_working_directory(module_code, template):
    write_layer(module_code)
    identities = []
    for gain in (1, 50, 1):
        write_files({"gain.py": template.format(gain)})
        identities.append(plan_identity())
    assert identities[0] == identities[2] != identities[1]


def test_load_warns_if_uncopied_data_file_changed():
    write_layer("GAIN = open('gain.txt').read()")
    write_files({"gain.txt": "1"})
    outcome = rnnbench.run(SPEC, out="out")
    assert load_gain(outcome) == 1
    write_files({"gain.txt": "50"})
    with pytest.warns(UserWarning, match="was trained with other"):
        load_gain(outcome)


def test_hidden_files_are_not_copied_and_written_files_are_ignored():
    write_layer("GAIN = Path(__file__).with_name('.env').read_text()\nopen('log.txt', 'a').write('loaded')")
    write_files({"project/.env": "1"})
    (trial,) = plan_run(SPEC).trials
    assert set(trial.sources) == {"cell.py", "inputs-cell.txt"} and trial.sources["inputs-cell.txt"].count(b"\n") == 1


def test_package_imported_by_caller_is_tracked():
    write_layer(ADD_WORKING_DIRECTORY + "from mylib import GAIN")
    write_files({"mylib/__init__.py": "GAIN = 1"})
    sys.path.insert(0, str(Path.cwd()))
    caller_module = __import__("mylib")
    sys.path.pop(0)
    assert plan_run(SPEC).trials[0].sources["mylib/__init__.py"] == b"GAIN = 1"
    assert sys.modules["mylib"] is caller_module


def test_compiled_package_is_pinned_by_digest():
    write_layer(ADD_WORKING_DIRECTORY + "from mylib import GAIN")
    write_files({"mylib/__init__.py": "GAIN = 1", "mylib/kernel.so": "first"})
    assert set(plan_run(SPEC).trials[0].sources) == {"cell.py", "requirements-mylib.txt"}


def test_late_imports_are_transitive_and_share_module_objects():
    write_layer(
        "import state", "from kit.gains import GAIN", "from kit import gains; assert gains.get_state() is state"
    )
    write_files(
        {
            "project/state.py": "",
            "project/kit/__init__.py": "",
            "project/kit/base.py": "GAIN = 3",
            "project/kit/gains.py": "from .base import GAIN\ndef get_state():\n    import state\n    return state",
        }
    )
    outcome = rnnbench.run(SPEC, out="out")
    shutil.rmtree("project")
    assert outcome.results[0].status == "done" and load_gain(outcome) == 3
    assert not {"state", "kit"} & sys.modules.keys()


def test_late_import_of_untracked_module_is_rejected():
    write_layer(constructor_code=ADD_WORKING_DIRECTORY.strip() + "; from mylib import GAIN")
    write_files({"mylib/__init__.py": "GAIN = 1"})
    result = run_cli("run", write_spec(SPEC))
    assert result.exit_code == 2 and "Import mylib at the top" in result.stderr


def test_every_module_except_presentation_is_in_identity(monkeypatch):
    entries = {module: [manifest._read_module(module).digest] for module in manifest.list_modules()}
    monkeypatch.setattr(manifest, "_read_manifest", lambda: entries)
    released_identity = plan_identity(TINY_SPEC)
    for module in ("parts", "options", "spec.setup", "training.trial", "compiler.scan", "store.checkpoint"):
        with monkeypatch.context() as patch:
            patch.setitem(entries, module, ["edited"])
            assert plan_identity(TINY_SPEC) != released_identity, module
    assert not [module for module in manifest.list_modules() if module.startswith(("report", "cli"))]


def test_module_names_in_manifest_rules_exist():
    top_level_names = {path.stem for path in [*(ROOT / "rnnbench").iterdir(), *ROOT.iterdir()]}
    assert top_level_names >= manifest.PRESENTATION | manifest.COMPONENTS
    assert manifest.list_modules() >= manifest.TUNING


def test_identity_follows_contents_of_list_of_paths():
    task_source = (
        "from pathlib import Path\nfrom rnnbench.tasks.reverse import Reverse\n"
        "class Sharded(Reverse):\n    class Options(Reverse.Options):\n        shards: list[Path] = []\n"
    )
    identities = []
    for text in ("first", "second", "first"):
        write_files({"task.py": task_source, "a.txt": "", "b.txt": text})
        identities.append(
            plan_identity(TINY_SPEC | {"task": {"name": "task.py:Sharded", "shards": ["a.txt", "b.txt"]}})
        )
    assert identities[0] == identities[2] != identities[1]


def test_data_file_of_helper_package_is_copied():
    write_layer(ADD_WORKING_DIRECTORY + "from mylib import GAIN")
    package_source = "from importlib.resources import files\nGAIN = files(__name__).joinpath('gain.txt').read_text()"
    write_files({"mylib/__init__.py": package_source, "mylib/gain.txt": "7"})
    outcome = rnnbench.run(SPEC, out="out")
    shutil.rmtree("mylib")
    assert load_gain(outcome) == 7


def test_identity_follows_module_loaded_by_path():
    write_layer(
        "import importlib.util as util\nspec = util.spec_from_file_location('gains', 'shared/gains.py')\n"
        "spec.loader.exec_module(gains := util.module_from_spec(spec))\nGAIN = gains.GAIN"
    )
    identities = []
    for gain in (1, 50, 1):
        write_files({"shared/gains.py": f"GAIN = {gain}"})
        identities.append(plan_identity())
    assert identities[0] == identities[2] != identities[1]


@pytest.mark.parametrize("directory", ["other/site-packages", "target"])
def test_module_installed_in_another_environment_is_not_copied(directory):
    write_layer("from mylib import GAIN")
    write_files({f"{directory}/mylib.py": "GAIN = 1"})
    if directory == "target":
        metadata = {"RECORD": "mylib.py,,\n", "METADATA": "Name: mylib\nVersion: 1\n"}
        write_files({f"target/mylib-1.dist-info/{name}": text for name, text in metadata.items()})
    sys.path.append(str(Path(directory).resolve()))
    assert set(plan_run(SPEC).trials[0].sources) == {"cell.py"}
