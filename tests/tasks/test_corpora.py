"""Text and treebank formats, and the isolation of their held-out splits."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench import InputError
from rnnbench.data.streams import stream
from rnnbench.parts import TASKS
from rnnbench.plugins import registry
from rnnbench.spec.identity import hash_path
from rnnbench.spec.migrations import hash_with_hidden_files
from tests.helpers import REQUIRED_TASK_OPTIONS, TINY_SPEC, run_cli, write_spec


def build_task(name, **options):
    return TASKS.read_part({"name": name} | options).build()


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))
    return path


def generate_prose(lines, seed=0):
    """Return `lines` lines of words with a heavy-tailed frequency distribution."""
    draw = random.Random(seed)
    return [" ".join(f"w{int(draw.paretovariate(0.4))}" for _ in range(8)) for _ in range(lines)]


def generate_treebank(lines, seed=0):
    return [f"({index % 2} {line})" for index, line in enumerate(generate_prose(lines, seed))]


def decode_splits(task, *splits):
    return [task.inputs.names[number] for split in splits for number in task.parts[split]]


def list_examples(task):
    return sorted((" ".join(example.tokens), example.label) for examples in task.sets.values() for example in examples)


@pytest.mark.parametrize(("unit", "expected"), [("word", ["a", "b", "<eos>", "<eos>", "<eos>"]), ("char", "a b\n\n\n")])
def test_blank_line_yields_end_token(unit, expected):
    task = build_task("text", path=write_lines("a.txt", ["a b", "", " "] * 100), unit=unit)
    assert decode_splits(task, "train", "validate", "test") == list(expected) * 100


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("text", generate_prose(200)),
        ("trees", generate_treebank(200)),
        ("definitions", [f"d{index % 9}\t{line}" for index, line in enumerate(generate_prose(200))]),
    ],
)
def test_rare_words_map_to_unk_in_training_and_typed_input(name, lines):
    task = build_task(name, path=write_lines("a.txt", lines))
    assert any("<unk>" in example["input"] for example in task.spell(task.draw(50, 8, stream(0))))
    all_words = build_task(name, path="a.txt", min_count=1).inputs.names
    typed = task.read(next(word for word in all_words if word not in task.inputs.index))
    assert getattr(typed, "inputs", typed).tolist() == [[0]]
    with pytest.raises(ValueError, match="'never' is not a known symbol"):
        task.read("w1 never")


def test_preprocessed_corpus_keeps_full_vocabulary():
    assert "once" in build_task("text", path=write_lines("a.txt", ["once", *["a <unk> b"] * 100])).inputs.names
    assert "once" not in build_task("text", path=write_lines("b.txt", ["once <unk> only", *["a b"] * 100])).inputs.names


def test_directory_concatenates_files_except_hidden_and_held_out():
    lines = generate_prose(120)
    for name, part in {"b/c.md": lines[80:], "a2.txt": lines[40:80], "a1.txt": lines[:40]}.items():
        write_lines(f"corpus/{name}", part)
    for name in (".DS_Store", ".git/HEAD", "a1.txt~"):
        write_lines(f"corpus/{name}", ["\0"])
    held_out = write_lines("corpus/test.txt", generate_prose(9, seed=1))
    from_directory, file = (
        build_task("text", path=path, test_file=held_out) for path in ("corpus", write_lines("all.txt", lines))
    )
    assert decode_splits(from_directory, "train", "validate", "test") == decode_splits(
        file, "train", "validate", "test"
    )
    assert not rnnbench.run(
        TINY_SPEC, {"task": {"name": "text", "path": "corpus/b"}, "train.lengths": 4}, out="out"
    ).failed
    write_lines("corpus/b/.DS_Store", ["\0"])
    assert not rnnbench.run(
        TINY_SPEC, {"task": {"name": "text", "path": "corpus/b"}, "train.lengths": 4}, out="out"
    ).failed
    (stored,) = Path("out").glob("*/result.json")
    as_in_0_2_0 = hash_with_hidden_files(Path("corpus/b"))
    stored.write_text(stored.read_text().replace(hash_path(Path("corpus/b")), as_in_0_2_0))
    assert as_in_0_2_0 in stored.read_text() and run_cli("eval", "out").exit_code == 0
    write_lines("corpus/b/d.txt", ["more"])
    assert "has changed" in run_cli("eval", "out").stderr
    Path("empty").mkdir()
    assert "contains no data files" in run_cli("sample", "text", "path=empty").stderr


@pytest.mark.parametrize(("name", "lines"), [("text", generate_prose), ("trees", generate_treebank)])
@pytest.mark.parametrize("file_options", [{}, {"test_file": "own.txt"}])
def test_eval_on_new_file_preserves_split_and_vocabulary(name, lines, file_options):
    write_lines("own.txt", lines(20, seed=1))
    write_lines("new.txt", lines(30, seed=2))
    task = {"name": name, "path": write_lines("a.txt", lines(200))} | file_options
    (before,) = rnnbench.run(TINY_SPEC, {"task": task, "train.lengths": 4}, out="out").rows
    (after,) = rnnbench.evaluate("out", {"task.test_file": "new.txt"}).rows
    assert after["loss"] != before["loss"] and Path(after["task.test_file"]).name == "new.txt"
    trained = build_task(**task)
    words = [word for line in generate_prose(30, seed=2) for word in [*line.split(), *["<eos>"] * (name == "text")]]
    assert after["unknown_share"] == pytest.approx(sum(w not in trained.inputs.index for w in words) / len(words))
    assert rnnbench.evaluate("out", {"task.validate_file": "new.txt"}).rows[0]["loss"] == before["loss"]
    if file_options:  # the end of the training file was trained on
        assert "cannot be omitted" in run_cli("eval", "out", "task.test_file=null").stderr


def test_retest_file_excludes_training_trees():
    options = {"path": write_lines("a.txt", generate_treebank(100)), "retest_file": "new.txt"}
    seen = build_task("trees", path="a.txt").sets["train"][0]
    write_lines("new.txt", [f"(0 {' '.join(seen.tokens)})", "(1 fresh words)"])
    assert [example.tokens for example in build_task("trees", **options).sets["test"]] == [["fresh", "words"]]
    write_lines("new.txt", ["(7 fresh words)"])
    with pytest.raises(InputError, match="the label '7'"):
        build_task("trees", **options)


FORMS = {
    "wrapped": "( ({0} (NP (NN {1})) (VP (VBD sat) (. .))) )\n",
    "ROOT": "(ROOT ({0} (NP (NN {1})) (VP (VBD sat) (. .))))\n",
    "TOP, with a stop outside": "(TOP ({0} (NP (NN {1})) (VP (VBD sat))) (. .))\n",
    "several lines": "*x* Copyright (C) 1990 *x*\n\n( ({0}\n    (NP\n (NN {1}))\n\t(VP (VBD sat)\n(. .))))\n",
    "traces and tags": "( ({0}-TPC-1 (NP-SBJ (NN {1})) (VP (VBD sat) (S (NP (-NONE- *T*-1)) (-NONE- 0)) (. .))))\n",
    "SGML": "<S ID=1>\n(({0} (NP (NN {1})) (VP (VBD sat) (. .))))\n</S>\n",
    "one line": "({0} (NP (NN {1})) (VP (VBD sat) (. .)))",
}


@pytest.mark.parametrize("form", FORMS)
def test_treebank_formats_parse_to_equal_examples(form):
    pairs = [("SQ" if index % 2 else "S", f"n{index}") for index in range(40)]
    write_lines("wsj/README", ["Not a tree."])
    write_lines("wsj/00/a.mrg", ["".join(FORMS[form].format(*pair) for pair in pairs[:25])])
    write_lines("wsj/01/b.mrg", ["".join(FORMS[form].format(*pair) for pair in pairs[25:])])
    assert list_examples(build_task("trees", path="wsj")) == sorted((f"{noun} sat .", label) for label, noun in pairs)


def test_hyphenated_label_is_not_stripped():
    lines = [f"({label} w{index})" for index in range(20) for label in ("NOT-SPAM", "-1")]
    assert build_task("trees", path=write_lines("a.txt", lines)).targets.names == ("-1", "NOT-SPAM")


@given(st.lists(st.integers(0, 30), max_size=200), st.booleans())
def test_duplicate_trees_stay_in_one_split(word_ids, has_test_file):
    lines = [f"({index % 2} (0 w{word_id}) (0 v))" for index, word_id in enumerate([*range(12), *word_ids])]
    Path("a.txt").unlink(missing_ok=True)
    files = {"test_file": write_lines("test.txt", ["(0 w0 v)", "(1 w1 v)"])} if has_test_file else {}
    sets = build_task("trees", path=write_lines("a.txt", lines), **files).sets
    train, validate, test = (
        {tuple(example.tokens) for example in sets[name]} for name in ("train", "validate", "test")
    )
    assert validate and test and not train & (validate | test)
    assert len(sets["test"]) == 2 if has_test_file else sum(map(len, sets.values())) == len(lines)


@pytest.mark.parametrize(("name", "form"), [("trees", "(ROOT (S a w{}))"), ("definitions", "S\ta w{}")])
def test_single_class_data_is_rejected(name, form):
    task = {"name": name, "path": write_lines("a.txt", map(form.format, range(40)))}
    result = run_cli("run", write_spec(task=task))
    assert result.exit_code == 2 and "only one class, 'S'" in result.stderr


@pytest.mark.parametrize(
    "name", [name for name, address in registry.TASKS.items() if not registry.load_builtin(address).any_length]
)
def test_ignored_keys_do_not_affect_scores(name):
    task = {"name": name} | ({"path": write_lines("a.txt", generate_treebank(60))} if name == "trees" else {})
    task |= REQUIRED_TASK_OPTIONS[name] if name == "sequences" else {}
    values = {"train.curriculum": 5, "train.lengths": "2..9", "task.encoding": "cp1252"}
    ignored = {key: values.get(key, 3) for key in build_task(**task).ignored()}
    assert {"train.curriculum", "eval.lengths", "eval.samples"} <= set(ignored)
    assert ("train.lengths" in ignored) == (name != "text")
    base = {"task": task, "train.lengths": 64, "train.compile": False}
    expected, changed = (rnnbench.run(TINY_SPEC, base | overrides).rows for overrides in ({}, ignored))
    assert [row["loss"] for row in expected] == [row["loss"] for row in changed]


@pytest.mark.parametrize("task", [{"name": "text"}, {"name": "text", "unit": "char"}, {"name": "definitions"}])
def test_built_in_data_matches_revision_1(task):
    current = build_task(**task)
    first = build_task(**task, **current.earlier_options[1])
    assert current.revision_for(current.options) == 1 and current.inputs.names == first.inputs.names
    assert current.spell(current.draw(50, 20, stream(0))) == first.spell(first.draw(50, 20, stream(0)))
