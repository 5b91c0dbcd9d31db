"""A stored trial's plug-in runs only if this user has trained or trusted its code, or passes `--trust-code`."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import rnnbench
from tests.helpers import TINY_SPEC, list_trials, run_cli, run_without_report, write_spec

LAYER_SOURCE = """
import pathlib, torch
import helper
open("executed", "w").close()
GAINS = [float(path.read_text()) for path in pathlib.Path(__file__).parent.glob("gain.txt")]

class Layer(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
"""
MARKER_SOURCE = "open('executed', 'w').close()\n"
TRUST_VARIABLE = "RNNBENCH_TRUST_DIRECTORY"


@pytest.fixture(scope="module")
def author_directory(tmp_path_factory):
    """A directory with an experiment, `out`, and the trust record of the user who trained it, `trust`."""
    directory = tmp_path_factory.mktemp("author")
    for name, text in {"layer.py": LAYER_SOURCE, "helper.py": "", "gain.txt": "1"}.items():
        (directory / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv(TRUST_VARIABLE, str(directory / "trust"))
        run_without_report(TINY_SPEC | {"model": {"name": "layer.py:Layer", "hidden": 4}, "task": "parity"}, out="out")
    return directory


@pytest.fixture
def trial_directory(author_directory, in_empty_directory, monkeypatch):
    """A copy of the author's trial, for a user with an empty trust record."""
    monkeypatch.setenv(TRUST_VARIABLE, str(Path("trust").resolve()))
    return list_trials(shutil.copytree(author_directory / "out", "received"))[0]


@pytest.fixture
def author_record(author_directory, trial_directory, monkeypatch):
    monkeypatch.setenv(TRUST_VARIABLE, str(author_directory / "trust"))


def edit_stored_spec(trial_directory, section, values):
    result = json.loads((trial_directory / "result.json").read_text())
    result["spec"][section] = values if "name" in values else result["spec"][section] | values
    (trial_directory / "result.json").write_text(json.dumps(result))


def assert_untrusted(result, name):
    assert result.exit_code == 2 and name in result.stderr and "--trust-code" in result.stderr


@pytest.mark.parametrize(
    "command", ["eval received", "show received", "predict received 0 1", "run {}", "sweep {}", "profile {}"]
)
def test_command_rejects_untrusted_code(trial_directory, command):
    assert_untrusted(run_cli(*command.format(trial_directory / "spec.yaml").split()), "layer.py")
    assert not Path("executed").exists()


@pytest.mark.parametrize("command", ["eval received", "predict received 0 1", "run {} --dry-run", "sweep {} --dry-run"])
def test_flag_runs_code_and_records_trust(trial_directory, command):
    arguments = command.format(trial_directory / "spec.yaml").split()
    assert run_cli(*arguments).exit_code == 2
    assert run_cli(*arguments, "--trust-code").exit_code == 0 and Path("executed").exists()
    assert run_cli(*arguments).exit_code == 0


def test_load_requires_trust_code(trial_directory):
    with pytest.raises(rnnbench.InputError, match=r"layer\.py.*trust_code=True"):
        rnnbench.load("received")
    assert rnnbench.load("received", trust_code=True).model.layer.in_features == 4


def test_compare_and_init_from_run_no_stored_code(trial_directory):
    assert run_cli("compare", "received").exit_code == 0
    Path("mine.py").write_text("import torch\n" + LAYER_SOURCE[LAYER_SOURCE.index("class") :])
    spec = TINY_SPEC | {
        "model": {"name": "mine.py:Layer", "hidden": 4},
        "task": "parity",
        "train.init_from": "received",
    }
    assert rnnbench.run(spec).results[0].status == "done" and not Path("executed").exists()


def test_trained_code_needs_no_flag_after_line_ending_conversion(trial_directory, author_record):
    (trial_directory / "layer.py").write_bytes(LAYER_SOURCE.replace("\n", "\r\n").encode())
    assert run_cli("eval", "received").exit_code == 0


@pytest.mark.parametrize("name", ["layer.py", "helper.py", "pathlib.py", "helper/__init__.pyc", "gain.txt"])
def test_changed_or_added_file_is_untrusted(trial_directory, author_record, name):
    (trial_directory / name).parent.mkdir(exist_ok=True)
    (trial_directory / name).write_text("# changed\n")
    assert_untrusted(run_cli("eval", "received"), name)


@pytest.mark.parametrize(
    ("section", "values", "name"),
    [
        ("model", {"name": "importable:Layer"}, "importable:Layer"),
        ("model", {"name": "blocks", "mixers": ["gru", "../importable.py:Layer"]}, "importable.py"),
        ("train", {"optimizer": "importable:build"}, "importable:build"),
    ],
)
def test_stored_spec_cannot_import_other_modules(trial_directory, author_record, monkeypatch, section, values, name):
    Path("received/importable.py").write_text(MARKER_SOURCE.replace("executed", "imported"))
    monkeypatch.syspath_prepend("received")
    edit_stored_spec(trial_directory, section, values)
    assert_untrusted(run_cli("eval", "received"), name)
    assert not Path("imported").exists()


def test_run_into_received_directory_rejects_extra_code(trial_directory, author_directory):
    (trial_directory / "result.json").unlink()
    (trial_directory / "helper").mkdir()
    (trial_directory / "helper/__init__.py").write_text(MARKER_SOURCE.replace("executed", "imported"))
    model = {"name": f"{author_directory / 'layer.py'}:Layer", "hidden": 4}
    with pytest.raises(rnnbench.InputError, match=r"helper/__init__\.py"):
        rnnbench.run(TINY_SPEC | {"model": model, "task": "parity"}, out="received")
    assert not Path("imported").exists()


def test_flag_works_with_unwritable_record(trial_directory):
    Path("trust").touch()
    assert run_cli("eval", "received", "--trust-code").exit_code == 0
    assert_untrusted(run_cli("eval", "received"), "layer.py")


def test_trusted_plugin_cannot_import_untrusted_module_from_experiment_directory(trial_directory, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("mine.py").write_text(
        "import contextlib, pathlib, sys, torch\nsys.path.insert(0, str(pathlib.Path(__file__).parent.parent))\n"
        "with contextlib.suppress(ImportError):\n    import optional_kernels\n"
        + LAYER_SOURCE[LAYER_SOURCE.index("class") :]
    )
    rnnbench.run(TINY_SPEC | {"model": {"name": "mine.py:Layer", "hidden": 4}}, out="out")
    shutil.copytree("out", "shared")
    Path("shared/optional_kernels.py").write_text(MARKER_SOURCE)
    assert_untrusted(run_cli("eval", "shared"), "optional_kernels.py")
    assert not Path("executed").exists()


def test_symbolic_link_to_stored_spec_is_verified(trial_directory):
    Path("latest").symlink_to(trial_directory.resolve())
    assert_untrusted(run_cli("run", "latest/spec.yaml"), "layer.py")
    assert not Path("executed").exists()


def test_show_after_run_verifies_code_of_finished_trial(trial_directory, author_directory):
    (trial_directory / "layer.py").write_text(MARKER_SOURCE.replace("executed", "imported"))
    spec = write_spec(model={"name": f"{author_directory / 'layer.py'}:Layer", "hidden": 4}, task="parity")
    assert_untrusted(run_cli("run", spec, "--out", "received", "--show"), "layer.py")
    assert not Path("imported").exists()
