"""Data that training or validation read is never reported as held out."""

import json
import random
import shutil
import textwrap
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.parts import TASKS
from tests.helpers import TINY_SPEC, list_trials, read_rows, run_cli, write_spec


def build_task(name, **options):
    return TASKS.read_part({"name": name} | options).build()


def generate_lines(name, line_count, seed):
    generator = random.Random(seed)
    lines = [" ".join(f"w{generator.randrange(30)}" for _ in range(10)) for _ in range(line_count)]
    return [f"({index % 2} {line})" for index, line in enumerate(lines)] if name == "trees" else lines


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))
    return path


def write_corpus(name, file_names=("train.txt", "valid.txt", "test.txt")):
    return [
        write_lines(f"corpus/{file_name}", generate_lines(name, 20 if seed else 60, seed))
        for seed, file_name in enumerate(file_names)
    ]


def run_task(name, **options):
    return rnnbench.run(TINY_SPEC, {"task": {"name": name} | options, "train.lengths": 8, "train.steps": 1}, out="out")


def list_splits(task):
    if hasattr(task, "parts"):
        return {name: task.inputs.spell(torch.tensor(part.astype(int))) for name, part in task.parts.items()}
    return {name: [(example.tokens, example.label) for example in split] for name, split in task.sets.items()}


@pytest.mark.parametrize("name", ["text", "trees"])
@pytest.mark.parametrize(
    "file_names",
    [
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("en-ud-train.txt", "en-ud-dev.txt", "en-ud-test.txt"),
        ("Train/test_cases.txt", "Val/a.txt", "Test/a.txt"),
        ("novel.txt", "validation.txt", "test.txt"),
    ],
    ids=lambda file_names: file_names[0],
)
def test_file_names_define_splits(name, file_names):
    train, validate, test = write_corpus(name, file_names)
    expected = build_task(name, path=train, validate_file=validate, test_file=test)
    assert list_splits(build_task(name, path="corpus")) == list_splits(expected)


def test_title_containing_test_is_not_a_split():
    write_corpus("text", ("essays.txt", "the-turing-test.txt"))
    assert len(build_task("text", path="corpus").parts["test"]) == 80 * 11 // 20
    overrides = {"task": {"name": "text", "path": "corpus"}, "train.lengths": 8}
    assert plan_run(TINY_SPEC, overrides).trials[0].planned.settings["task.revision"] == 2


def test_named_test_file_is_excluded_when_test_file_is_set():
    write_corpus("text")
    task = build_task("text", path="corpus", test_file=write_lines("other.txt", generate_lines("text", 5, seed=7)))
    assert {name: len(part) // 11 for name, part in task.parts.items()} == {"train": 60, "validate": 20, "test": 5}


def test_exposure_is_determined_by_file_contents():
    train, validate, test = (Path(path).read_text().splitlines() for path in write_corpus("text"))
    unseen = generate_lines("text", 20, seed=9)
    run_task("text", path="corpus")
    for lines, expected in [
        (test, "held out"),
        (unseen, "held out"),
        (train, "trained"),
        (validate, "validated"),
        (sorted(train), "trained"),
        (train[:10] + unseen[:10], "trained"),
    ]:
        outcome = rnnbench.evaluate("out", {"task.test_file": write_lines("renamed.txt", lines)})
        assert outcome.rows[0]["exposure"] == outcome.summary[0]["exposure"] == expected
    assert outcome.rows[0]["trained_fraction"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("name", "options"), [("text", {}), ("text", {"unit": "char"}), ("trees", {})])
def test_validation_file_as_test_file_has_validated_exposure(name, options):
    train, validate, _ = write_corpus(name)
    (row,) = run_task(name, path=train, validate_file=validate, test_file=validate, **options).rows
    assert (row["exposure"], row["validated_fraction"]) == ("validated", 1)


def test_treebank_dev_file_has_validated_exposure():
    _, validate, _ = write_corpus("trees", ("train.txt", "dev.txt", "test.txt"))
    assert run_task("trees", path="corpus").rows[0]["exposure"] == "held out"
    assert rnnbench.evaluate("out", {"task.test_file": validate}).rows[0]["exposure"] == "validated"


def test_duplicate_file_gives_trained_exposure():
    shutil.copy(write_corpus("text", ["novel.txt"])[0], "corpus/novel_copy.txt")
    (row,) = run_task("text", path="corpus").rows
    assert (row["exposure"], row["trained_fraction"]) == ("trained", 1)


def test_stored_trial_without_named_splits_keeps_scores():
    *_, test = write_corpus("text")
    (stored_row,) = run_task("text", path="corpus", named_splits=False).rows
    path = list_trials("out")[0] / "result.json"
    stored = json.loads(path.read_text())
    del stored["spec"]["task"]["named_splits"], stored["settings"]["task.named_splits"]
    path.write_text(json.dumps(stored))
    assert rnnbench.evaluate("out").rows[0]["loss"] == stored_row["loss"]
    assert rnnbench.evaluate("out", {"task.test_file": test}).rows[0]["exposure"] == "trained"
    overrides = {"task": {"name": "text", "path": "corpus"}, "train.lengths": 8}
    assert plan_run(TINY_SPEC, overrides).trials[0].planned.settings["task.revision"] == 3


@pytest.mark.parametrize("unit", ["word", "char"])
def test_rewrapped_training_text_has_trained_exposure(unit):
    train, validate, _ = write_corpus("text")
    wrapped = write_lines("wrapped.txt", textwrap.wrap(Path(train).read_text(), 25))
    (row,) = run_task("text", path=train, validate_file=validate, test_file=wrapped, unit=unit).rows
    assert (row["exposure"], row["trained_fraction"]) == ("trained", 1)


@given(*[st.lists(st.sampled_from([0, 1, 2, 2, 3, 3]), max_size=60)] * 2)
def test_repeated_tokens_equal_a_naive_search(test, source):
    from rnnbench.tasks import overlap

    def list_passages(tokens):
        content = [token for token in tokens if token > 1]
        line_starts = [0, *(sum(t > 1 for t in tokens[:index]) for index, token in enumerate(tokens) if token == 0)]
        spans = [(start, stop) for start, stop in pairwise(line_starts) if 3 <= stop - start < 6]
        spans += [(start, start + 6) for start in range(len(content) - 5)]
        return {(start, stop): content[start:stop] for start, stop in spans}

    test = [*test, 2, 2, 3, 2, 3, 3]
    source_passages = list(list_passages(source).values())
    expected = {i for span, tokens in list_passages(test).items() if tokens in source_passages for i in range(*span)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "CHUNK_TOKENS", 7)
        mask = overlap.find_repeated_tokens(np.array(test), np.array(source, dtype=int), 6, [0, 1])
        assert set(np.flatnonzero(mask)) == expected
        assert overlap.find_repeated_tokens(np.array(test), np.array(source + test), 6, [0, 1]).all()


@pytest.mark.parametrize("arguments", [[], ["--out", "runs/first"], ["--out", "."]], ids=str)
def test_a_data_directory_may_contain_the_results(arguments):
    write_lines("novel.txt", generate_lines("text", 60, seed=0))
    spec = write_spec(TINY_SPEC | {"task": {"name": "text", "path": "."}, "train": {"lengths": 8, "steps": 1}})
    expected = list_splits(build_task("text", path="."))
    for _ in range(2):
        result = run_cli("run", spec, *arguments)
        assert result.exit_code == 0, result.stderr
    output_directory = arguments[1] if arguments else "results/exp"
    assert len(read_rows(f"{output_directory}/results.csv")) == 1 and run_cli("eval", output_directory).exit_code == 0
    assert list_splits(build_task("text", path=".")) == expected


def test_report_files_are_excluded_from_data():
    from rnnbench.tasks.files import list_data_files

    user_files = [Path(write_lines(name, ["some text"])) for name in ("data/notes.txt", "data/results/chapter.txt")]
    rnnbench.run(TINY_SPEC, {"eval.lengths": 2, "train.steps": 0}, out="data")
    assert Path("data/report.html").exists() and list_data_files(Path("data")) == user_files
