import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.plugins import registry
from tests.helpers import COMMAND, ROOT, run_cli

BASE_SPEC = "model: lstm\ntask: copy\n"


@pytest.fixture(scope="module")
def validator():
    Draft7Validator.check_schema(schema := json.loads(run_cli("schema").stdout))
    return Draft7Validator(schema)


@pytest.mark.integration
def test_bundled_documented_and_stored_specs_match_schema(validator):
    texts = [path.read_text("utf-8") for path in (*registry.list_experiments().values(), rnnbench.new())]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        texts += re.findall("```yaml\n(.*?)```", page.read_text("utf-8"), re.S)
    for model in registry.MODELS:
        texts.append(yaml.safe_dump(plan_run({"model": model, "task": "min"}).trials[0].planned.spec))
    for task in registry.TASKS.keys() - {"trees", "sequences"}:
        texts.append(yaml.safe_dump(plan_run({"model": "lstm", "task": task}).trials[0].planned.spec))
    for text in texts:
        assert [error.message for error in validator.iter_errors(yaml.safe_load(text))] == [], text


@pytest.mark.parametrize(
    "text",
    [
        "model: ltsm\ntask: copy",
        "model: {name: lstm, slots: 8}\ntask: copy",
        "model: {name: ntm, controller: {name: rnn, activation: step}}\ntask: copy",
        "model: lstm\ntask: {name: copy, bits: 0}",
        BASE_SPEC + "lr: 0.1",
        BASE_SPEC + "train: {stpes: 5}",
        BASE_SPEC + "train.lr: fast",
        BASE_SPEC + "train: {lengths: 1-8}",
        BASE_SPEC + "train: {validate: {every: -1}}",
        BASE_SPEC + "sweep: {train.lr: 0.1}",
        BASE_SPEC + "sweep: {train.optimizer: [adam, lion]}",
        BASE_SPEC + "sweep: {eval.samples: [1, 2]}",
        BASE_SPEC + "variants: {a: {train.lrr: 1}}",
    ],
)
def test_schema_and_command_reject_same_invalid_specs(validator, text):
    Path("exp.yaml").write_text(text)
    assert not validator.is_valid(yaml.safe_load(text)) and run_cli("run", "exp.yaml", "--dry-run").exit_code == 2


def test_new_spec_references_schema_without_overwriting_it():
    spec = rnnbench.new("sub/first")
    schema_path = spec.with_name(re.match(r"# yaml-language-server: \$schema=(.*)", spec.read_text())[1])
    assert json.loads(schema_path.read_bytes()) == json.loads(json.dumps(rnnbench.schema()))
    schema_path.write_text("user content")
    assert rnnbench.new("sub/second").exists() and schema_path.read_text() == "user content"


@pytest.mark.skipif(not shutil.which("bash"), reason="no bash")
@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("sw", ["sweep"]),
        ("run cop", ["copy", "copy-long", "cop.yaml"]),
        ("run copy train.validate.e", ["train.validate.every"]),
        ("sweep copy --le", ["--lengths"]),
        ("sample binary_", ["binary_addition", "binary_multiplication"]),
        ("list nt", ["ntm"]),
    ],
)
def test_bash_completes_without_importing_torch(command_line, expected):
    Path("cop.yaml").touch()
    script = f"""
        eval "$(_RNNBENCH_COMPLETE=source_bash rnnbench)"
        COMP_WORDS=(rnnbench {command_line}); COMP_CWORD={len(command_line.split())}
        _rnnbench_completion rnnbench; echo "${{COMPREPLY[@]}}"
    """
    env = os.environ | {"PATH": f"{Path(COMMAND[0]).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(["bash", "-c", script], env=env | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True)
    assert process.stdout.decode().split() == expected and b"torch" not in process.stderr
