"""The task `sequences`: file formats, type inference, splits, and scores by length."""

import csv
import json
import random
from pathlib import Path
from statistics import fmean, pstdev

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rnnbench
from rnnbench.data.spaces import Fields
from rnnbench.errors import InputError
from rnnbench.parts import TASKS
from tests.helpers import TINY_SPEC, run_cli
from tests.training_seeds import parametrize_seed

with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
GENERATOR = random.Random(0)
STRINGS = ["".join(GENERATOR.choices("ACGT", k=GENERATOR.randint(4, 12))) for _ in range(40)]
ROWS = [(string, str(index % 2)) for index, string in enumerate(STRINGS)]
EXAMPLES = [(list(string), [label]) for string, label in ROWS]
SERIES = [[index / 4, 0.5, -index / 8, 2.25][: 3 + index % 2] for index in range(20)]


def format_rows(template, rows=ROWS):
    return "".join(template.format(*row) + "\n" for row in rows)


TABLE = "sequence,label\n" + format_rows("{},{}")


def build_task(text=None, path="data.txt", **options):
    if text is not None:
        Path(path).write_text(text, options.get("encoding", "utf-8"), newline="")
    return TASKS.read_part({"name": "sequences", "path": str(path)} | options).build()


def list_examples(task, *splits):
    batches = (batch for split in splits or ("train", "validate", "test") for batch in task.file(split, 1))
    return sorted((example["input"], example["target"]) for batch in batches for example in task.spell(batch))


def list_inputs(task, split):
    return {"".join(source) for source, _ in list_examples(task, split)}


def format_json_lines(examples):
    return "".join(json.dumps({"input": source, "target": target}) + "\n" for source, target in examples)


@with_files
@given(
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from([[], [["Reviews, 2020"]], [["Author", "Zoë"], []]]),
    order=st.permutations(range(3)),
    empty_row=st.integers(0, 12),
    words=st.lists(st.sampled_from(["café", "a,b", "c;d", 'e"f', "|", "x"]), min_size=2, max_size=4),
)
def test_table_gives_the_same_examples_however_it_is_saved(
    separator, quoting, newline, encoding, case, title, order, empty_row, words
):
    examples = [(words + ["z"] * index, ["yes" if index % 2 else "no"]) for index in range(12)]
    rows = [[" ".join(source), label, index] for index, (source, (label,)) in enumerate(examples)]
    rows = [[row[index] for index in order] for row in [[case("text"), case("label"), "id"], *rows]]
    rows.insert(empty_row + 1, ["", "", ""])
    with Path("data.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=newline).writerows(title + rows)
    task = build_task(path="data.csv", encoding=encoding.removesuffix("-sig"))
    assert list_examples(task) == sorted(examples)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (format_rows("{},{}"), {}),
        (format_rows("{1}\t{0}"), {}),
        (format_rows("{} {}"), {}),
        ("Promoters\n" + format_rows("{1}\t{0}"), {}),
        ("Promoters\n\n" + format_rows("{}; {}.0"), {}),
        ("sep=;\n" + format_rows("{};{};"), {}),
        ("window,bound\n" + format_rows("{},{}"), {}),
        ("id,window,label\n" + format_rows("7,{},{}"), {}),
        ("sequence,label\n" + format_rows("{},{}", ROWS[:9]) + "sequence,label\n" + format_rows("{},{}", ROWS[9:]), {}),
        ("a,b,c\n" + format_rows("{1},x,{0}"), {"input_column": "C", "target_column": "a"}),
        (format_rows("x,{1},{0}"), {"input_column": "3", "target_column": "2"}),
        (format_rows("{}:{}"), {"separator": ":"}),
        (format_rows('{{"Label": {1}, "note": null, "text": "{0}"}}'), {}),
        (format_json_lines(EXAMPLES), {}),
        ("input,target\n" + format_rows('"{}",{}', [(list(string), label) for string, label in ROWS]), {}),
        ("input,target\n" + format_rows("{},{}", [(" ".join(string), label) for string, label in ROWS]), {}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_layouts_give_the_same_examples(text, options):
    assert list_examples(build_task(text, **options)) == sorted(EXAMPLES)


def test_first_row_is_an_example_if_its_label_is_also_a_column_name():
    rows = [(string, "yn"[int(label)]) for string, label in ROWS]
    assert len(list_examples(build_task(format_rows("{},{}", rows)))) == len(rows)


@pytest.mark.parametrize("separator", ",\t")
def test_quoted_text_may_span_lines(separator):
    rows = [('a "b" c\n' * 5 + "d " * index, index % 2) for index in range(12)]
    with Path("data.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *rows])
    assert list_examples(build_task(path="data.csv")) == sorted((text.split(), [str(n)]) for text, n in rows)


@pytest.mark.parametrize("template", ["{}\t{}", "{1}\t{0}"])
def test_lone_quotes_between_tabs_are_text(template):
    rows = [((f'"so{" ." * index} good', f'bad{" ." * index} film"')[index % 2], index % 2) for index in range(12)]
    assert list_examples(build_task(format_rows(template, rows))) == sorted((s.split(), [str(n)]) for s, n in rows)


@pytest.mark.parametrize(
    ("header", "format_row", "options"),
    [
        ("", lambda label, values: "\t".join([label, *values, "NaN"][:5]), {}),
        ("Arrows\n", lambda label, values: ",".join([label, *values]), {}),
        ("", lambda label, values: "  ".join(["", f"{int(label):e}", *values]), {}),
        ("", lambda label, values: ";".join([label, *values]).replace(".", ","), {}),
        ("0,1,2,3,4\n", lambda label, values: ",".join([label, *values]), {}),
        ("t1,t2,t3,t4,label\n", lambda label, values: ",".join([*[*values, ""][:4], label]), {}),
        ("", lambda label, values: ",".join([*[*values, ""][:4], label]), {"target_column": "5"}),
        ("x,y\n", lambda label, values: f"{' '.join(values)},{label}", {}),
        ("x,y\n", lambda label, values: f"[{' '.join(values)}],{label}", {}),
        ("x,y\n", lambda label, values: f'"{",".join(values)}",{label}', {}),
        ("x;y\n", lambda label, values: f"{' '.join(values)};{label}".replace(".", ","), {"decimal_comma": True}),
    ],
)
def test_series_of_numbers(header, format_row, options):
    lines = [format_row(str(index % 3), list(map(str, values))) + "\n" for index, values in enumerate(SERIES)]
    task = build_task(header + "".join(lines), **options)
    assert list_examples(task) == sorted((values, [str(index % 3)]) for index, values in enumerate(SERIES))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no examples"),
        (TABLE + "ACGT,\n", ":42: the target beside 'ACGT' is empty"),
        ("Promoters\n" + format_rows("{},{}"), ":1: .*delete it if it is a title"),
        (TABLE + "AC,GT,1\n", ":42: the row has 3 columns; expected 2"),
        (TABLE + '"ACGT,1\nAC,0\n', ":42: the row's quotes are invalid"),
        (TABLE + "ACGT,n/a\n", ":42: the target 'n/a' has a missing or malformed value"),
        (TABLE + "#N/A,1\n", ":42: the input '#N/A' has a missing or malformed value"),
        (TABLE + "1.01E+15,1\n", ":42: the input '1.01E.15'"),
        (TABLE + "Total,20\n", ":42: the class '20' occurs only on this line"),
        (TABLE + "AC GT,1\n", ":42: this input has a space.*task.input_type"),
        ("x,y\n" + format_rows("{},yes{}") + "AC,YES1\nCA,yes0\n", ":42: the classes 'YES1' and 'yes1' differ only"),
        ("text,label,class\n" + format_rows("{0},{1},{1}"), "target column among 'label', 'class'.*task.target_column"),
        ("id,sequence\n" + format_rows("a{0},{0}"), "task.target_column"),
        (format_rows("{0},{0}"), "task.input_column and task.target_column"),
        ("x,y\n" + format_rows("{},{}", zip(STRINGS, range(40), strict=True)), "40 distinct targets.*task.target_type"),
        ("x;y\n" + format_rows("{};{},5"), "the comma in '.,5' is ambiguous. Set task.decimal_comma"),
        ("x,y\n" + "".join(f"{n} {n + 200},{n % 2}\n" for n in range(99)), "128 distinct integers.*task.input_type"),
        ("x,y\n1 2 NaN 1,0\n" + format_rows("1 2 {1},{1}"), ":2: the input '1 2 NaN 1'"),
        ("0\t0.5\tNaN\t1.5\n1\t1.5\t2\t3\n", ":1: 'NaN' in the input is not a finite number"),
        ("0.5\t0.5\t1\n1.5\t2\t0\n", "a series starts with its class.*task.target_column"),
        ("x,y\n" + format_rows("{},1"), "only one class, '1'"),
        ("x,y\nAC,0\nAC,1\nCA,1\n", "too short to train on: 2 different inputs"),
        ("x,y,split\n" + format_rows("{},{},fold1"), ":2: the split is 'fold1'"),
        (format_json_lines(EXAMPLES) + '{"input": ["A"]}\n', ":41: the object has no key 'target'"),
        (format_json_lines(EXAMPLES) + "[1]\n", ":41: expected one JSON object per line"),
        (format_json_lines([([[1, 2], [3]], 0)]), ":1: expected text, a number, a list"),
        (format_json_lines([([[1, 2]], 0), ([[1, 2, 3]], 1)]), ":2: each step of this input needs 2 number"),
        (format_json_lines((list(s), list(s[::-1].lower())) for s in STRINGS), "task.answers=steps.*=sequence"),
    ],
    ids=lambda value: value[-25:],
)
def test_ambiguous_or_malformed_file_names_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        build_task(text)


@with_files
@given(st.lists(st.sampled_from([*'\n\n\n,,\t;" []{}:.-', "0", "1.5", "AC", "NaN", "label", '{"x": ']), max_size=40))
def test_arbitrary_text_gives_examples_or_input_error(fragments):
    try:
        assert list_examples(build_task("".join(fragments)))
    except InputError as error:
        assert "data.txt" in str(error)


@pytest.mark.parametrize(
    ("make_target", "options", "answers", "metric"),
    [
        (lambda string: [string.count("A") + 0.5], {}, "one", "mae"),
        (lambda string: [float(len(string))], {"target_type": "numbers"}, "one", "mae"),
        (lambda string: list(string[::-1]), {}, "sequence", "accuracy"),
        (lambda string: list(string[1:] + "A"), {}, "steps", "perplexity"),
        (lambda string: list(string[::2]), {}, "sequence", "accuracy"),
        (lambda string: list(string.lower()), {}, "steps", "accuracy"),
        (lambda string: list(string[::-1].lower()), {"answers": "steps"}, "steps", "accuracy"),
    ],
)
def test_target_type_and_answer_layout_are_inferred(make_target, options, answers, metric):
    rows = [(string, " ".join(map(str, make_target(string)))) for string in STRINGS]
    task = build_task("input,target\n" + format_rows("{},{}", rows), **options)
    assert (task.answers, task.metric.name) == (answers, metric)
    assert list_examples(task) == sorted((list(string), make_target(string)) for string in STRINGS)


@pytest.mark.parametrize("name", ["reverse", "copy", "parity", "min", "adding", "recall", "word_problem", "letters"])
def test_samples_of_built_in_task_are_read_back(name):
    text = "".join(run_cli("sample", name, "--length", length, "--count", 100, "--json").stdout for length in (5, 6))
    original, task = TASKS.read_part({"name": name}).build(), build_task(text, min_count=1)
    assert (task.answers, task.forecast) == (original.answers, original.forecast)
    assert (type(task.inputs), type(task.targets)) == (type(original.inputs), type(original.targets))
    expected = [(example["input"], example["target"]) for example in map(json.loads, text.splitlines())]
    actual = list_examples(task, "train")
    assert actual and all(example in expected for example in actual)
    assert len(list_examples(task)) == len(expected)
    assert not isinstance(task.inputs, Fields) or task.inputs.size <= original.inputs.size + 2


@with_files
@given(st.lists(st.sampled_from(STRINGS[:12]), max_size=40), st.lists(st.sampled_from(STRINGS[:12]), max_size=3))
def test_copies_stay_in_one_split(copies, tested):
    rows = [*ROWS, *((string.lower() if index % 2 else string, index % 2) for index, string in enumerate(copies))]
    Path("test.csv").write_text("x,y\n" + format_rows("{},1", zip(tested)))
    task = build_task("x,y\n" + format_rows("{},{}", rows), min_count=1, **{"test_file": "test.csv"} if tested else {})
    owners = {}
    for split, indices in task.splits.items():
        all_strings = [string for string, _ in rows] + tested
        assert all(owners.setdefault(all_strings[index].upper(), split) == split for index in indices)
    expected_count = len(tested) + sum(string.upper() not in tested for string, _ in rows)
    assert len(list_examples(task)) == expected_count


def test_split_column_and_file_names_assign_the_splits():
    splits = {"train": ROWS[:30], "validate": ROWS[30:34], "test": ROWS[34:]}
    Path("corpus").mkdir()
    Path("corpus/README.md").write_text("Promoters")
    for split, rows in splits.items():
        Path(f"corpus/Promoters_{split.upper()}.tsv").write_text("x\ty\n" + format_rows("{}\t{}", rows))
    table = "x,y,Split\n" + "".join(format_rows("{},{}," + split.title(), rows) for split, rows in splits.items())
    for task in (build_task(table), build_task(path="corpus")):
        assert all(list_inputs(task, split) == {string for string, _ in rows} for split, rows in splits.items())


def test_vocabulary_and_standardization_use_only_the_training_split():
    Path("test.txt").write_text("x,y\nXXXX,1\n")
    task = build_task(TABLE, test_file="test.txt")
    assert "X" not in task.inputs.names and task.facts() == {"unknown_share": 1}
    Path("test.txt").write_text(format_json_lines([([1e6, 2.5], 1e6)]))
    task = build_task(
        format_json_lines(([50 * x for x in values], 100.1 + values[0]) for values in SERIES), test_file="test.txt"
    )
    for space, column in zip((task.inputs, task.targets), zip(*list_examples(task, "train"), strict=True), strict=True):
        values = torch.tensor([[value for sequence in column for value in sequence]])
        encoded = space.encode(values)
        assert (fmean(flat := encoded.flatten().tolist()), pstdev(flat)) == pytest.approx((0, 1), abs=1e-4)
        torch.testing.assert_close(space.decode(encoded), values)


@pytest.mark.integration
@parametrize_seed
def test_samples_of_built_in_task_train_to_its_score(seed):
    Path("data.jsonl").write_text(run_cli("sample", "reverse", "--length", 12, "--count", 4000, "--json").stdout)
    spec = {"model": {"name": "gru", "hidden": 16}, "train": {"steps": 300, "lr": 0.01}, "seeds": [seed]}
    generated = {"task": "reverse", "train.lengths": 12, "eval": {"lengths": 12, "samples": 1000}}
    (expected,) = rnnbench.run(spec | generated).rows
    (actual,) = rnnbench.run(spec | {"task": {"name": "sequences", "path": "data.jsonl"}}).rows
    assert expected["accuracy"] > 0.7 and actual["accuracy"] == pytest.approx(expected["accuracy"], abs=0.05)


def test_trains_on_short_inputs_and_scores_each_length():
    rows = [(string, string[::-1]) for string in STRINGS]
    task = build_task("input,target\n" + format_rows("{},{}", rows), max_train_length=8)
    assert max(map(len, list_inputs(task, "train") | list_inputs(task, "validate"))) == 8
    assert list_inputs(task, "test") >= {string for string in STRINGS if len(string) > 8}
    spec = {"task": {"name": "sequences", "path": "data.txt", "max_train_length": 8}}
    *by_length, total = rnnbench.run(TINY_SPEC, spec, out="out").rows
    lengths = [len(source) for source, _ in list_examples(task, "test")]
    assert [(row["length"], row["samples"]) for row in by_length] == [(n, lengths.count(n)) for n in sorted({*lengths})]
    assert all(row["exposure"] == ("trained" if row["length"] <= 8 else "unseen") for row in by_length)
    weights = [row["length"] * row["samples"] for row in by_length]
    assert total["length"] == "file"
    assert total["loss"] == pytest.approx(fmean([row["loss"] for row in by_length], weights), rel=1e-5)
    assert len(rnnbench.predict("out", "ACGTACGTACGTACG")["output"]) == 15
    assert "task.max_train_length cannot change" in run_cli("eval", "out", "task.max_train_length=5").output


def test_predicts_a_sequence_of_numbers():
    Path("data.jsonl").write_text(format_json_lines((values, [100 * x for x in values[1:]]) for values in SERIES))
    rnnbench.run(TINY_SPEC, {"task": {"name": "sequences", "path": "data.jsonl"}}, out="out")
    predictions = [rnnbench.predict("out", text) for text in ("1 2 3", "1 2 3 4")]
    assert [(len(prediction["output"]), prediction["target"]) for prediction in predictions] == [(2, None), (3, None)]


def test_many_lengths_are_scored_in_disjoint_ranges():
    task = build_task("x,y\n" + "".join(f"{'A' * length},{length % 2}\n" for length in range(1, 200)))
    subsets = task.partition_by_length()
    examples = [list_examples(subset, "test") for subset in subsets.values()]
    assert 4 <= len(subsets) <= 6 and [len(subset[-1][0]) for subset in examples] == list(subsets)
    assert [example for subset in examples for example in subset] == list_examples(task, "test")


def test_retest_omits_trained_inputs_and_keeps_the_vocabulary():
    trained = list_inputs(build_task(TABLE), "train")
    rnnbench.run(TINY_SPEC, {"task": {"name": "sequences", "path": "data.txt"}}, out="out")
    Path("other.tsv").write_text("label\tseq\n0\tXYZ\n" + format_rows("{1}\t{0}"))
    row = rnnbench.evaluate("out", {"task.test_file": "other.tsv"}).rows[-1]
    assert row["samples"] == 1 + sum(string not in trained for string in STRINGS)
    assert row["exposure"] == "validated"


@pytest.mark.integration
@parametrize_seed
def test_regression_in_large_units_is_learned(seed):
    generator = random.Random(0)
    series = [[generator.uniform(4000, 6000) for _ in range(3)] for _ in range(400)]
    Path("data.jsonl").write_text(format_json_lines((values, 10 * values[-1]) for values in series))
    train = {"steps": 200, "lr": 0.02}
    (row,) = rnnbench.run(
        {
            "model": TINY_SPEC["model"],
            "task": {"name": "sequences", "path": "data.jsonl"},
            "train": train,
            "seeds": [seed],
        }
    ).rows
    assert row["baseline"] == pytest.approx(5000, rel=0.25) and row["mae"] < row["baseline"] / 3


@pytest.mark.parametrize(
    ("name", "class_count"), [("amp.csv", 2), ("ArrowHead_TRAIN.tsv", 3), ("listops_test.tsv", 10)]
)
def test_public_files_load_as_distributed(test_data, name, class_count):
    task = build_task(path=test_data / name, min_count=1)
    rows = [line.split("\t" if name.endswith("tsv") else ",") for line in (test_data / name).read_text().splitlines()]
    if name == "amp.csv":
        expected = [(list(sequence), [label]) for sequence, label in rows[1:]]
    elif name == "listops_test.tsv":
        expected = [(tokens.split(), [label]) for label, tokens in rows]
    else:
        expected = [(torch.tensor(list(map(float, values))).tolist(), [label]) for label, *values in rows]
    assert task.targets.size == class_count and list_examples(task) == sorted(expected)
