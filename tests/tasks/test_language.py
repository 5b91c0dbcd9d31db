"""Tree and language tasks, and their parsing of user-supplied files."""

import math
import re
import statistics
import tracemalloc
import unicodedata
from collections import Counter, defaultdict
from functools import cache
from itertools import groupby, pairwise, product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rnnbench.tasks import smoothing
from rnnbench.tasks.treebank import read_tree
from rnnbench.tasks.unsegmented import compute_edit_distances

import rnnbench
from rnnbench import Cell, InputError
from rnnbench.api.experiments import plan_run
from rnnbench.data.streams import stream
from rnnbench.data.trees import from_brackets
from rnnbench.evaluation.scoring import score_network
from rnnbench.models.parser import Parser
from rnnbench.network import Network
from rnnbench.network_options import NetworkOptions
from rnnbench.parts import MODELS, TASKS
from rnnbench.plugins import registry
from rnnbench.training.monitor import Monitor
from tests.helpers import TINY_SPEC, assert_same_runs, read_scores, run_cli, write_spec


def build_task(name, **options):
    return TASKS.read_part({"name": name} | {key: str(value) for key, value in options.items()}).build()


def format_brackets(tree, leaves):
    nodes = list(leaves)
    for left, right in tree.children:
        nodes.append(f"( {nodes[left]} {nodes[right]} )")
    return nodes[-1]


def parse_listops(tokens):
    """Return the value and the left-branching parse of the expression in the iterator `tokens`."""
    if (first := next(tokens)).isdigit() or first == "]":
        return (None if first == "]" else int(first)), first
    values, parse = [], first
    while (inner := parse_listops(tokens))[0] is not None:
        values.append(inner[0])
        parse = f"( {parse} {inner[1]} )"
    assert 2 <= len(values) <= 5
    results = {"MIN": min(values), "MAX": max(values), "MED": statistics.median(values) // 1, "SM": sum(values) % 10}
    return int(results[first[1:]]), f"( {parse} ] )"


@given(st.integers(4, 500), st.integers(0, 1000))
def test_listops_matches_reference_parser(length, seed):
    task = build_task("listops")
    batch = task.draw(4, length, stream(seed))
    for example, tree in zip(task.spell(batch), batch.trees, strict=True):
        assert len(example["input"]) == length
        assert parse_listops(iter(example["input"])) == (
            int(example["target"][0]),
            format_brackets(tree, example["input"]),
        )


def test_official_listops_file_matches_reference_parser(test_data):
    task = build_task("listops", test_file=test_data / "listops_test.tsv")
    assert sum(len(batch.inputs) for batch in task.file("test", 1)) == 10_000 and task.file("validate", 1) is None
    assert max(len(example.tokens) for example in task.test) == 939
    for example in task.test:
        assert parse_listops(iter(example.tokens)) == (
            int(example.label),
            format_brackets(example.tree, example.tokens),
        )


def test_test_file_adds_result_row():
    Path("test.tsv").write_text("7\t( ( ( [MAX 2 ) 7 ) ] )\n9\t9\n")
    overrides = ["model={name: recursive, tree: given}", "task={name: listops, test_file: test.tsv}", "train.lengths=8"]
    result = run_cli("run", write_spec(), *overrides, "eval.lengths=8", "--out", "out")
    assert result.exit_code == 0 and "file" in result.stdout
    assert [(row["length"], row["samples"]) for row in read_scores("out")] == [("8", "8"), ("file", "2")]


def test_parser_samples_match_log_probs():
    torch.manual_seed(0)
    parser, x = Parser(3, 8), torch.randn(1, 4, 3).expand(6000, -1, -1)
    parse = parser(x, torch.full((6000,), 4), stream(0))
    seen = Counter(
        (tree.children.tobytes(), round(p, 4))
        for tree, p in zip(parse.trees, parse.log_prob.exp().tolist(), strict=True)
    )
    assert len(seen) == 6 and sum(p for _, p in seen) == pytest.approx(1, abs=1e-3)
    assert all(count / 6000 == pytest.approx(p, abs=0.02) for (_, p), count in seen.items())


def test_parser_matches_naive_loop():
    torch.manual_seed(0)
    parser, x, lengths = Parser(3, 8).eval(), torch.randn(4, 9, 3), torch.tensor([5, 9, 1, 2])
    for row, tree in enumerate(parser(x, lengths, None).trees):
        nodes, texts = list(parser.leaf(x[row, : lengths[row]])), list("abcdefghi"[: lengths[row]])
        while len(nodes) > 1:
            views = [torch.cat([*nodes, torch.zeros(8)][i : i + 3]) for i in range(len(nodes) - 1)]
            i = int(parser.score(torch.stack(views)).argmax())
            nodes[i : i + 2] = parser.composite(views[i][None, :16])
            texts[i : i + 2] = [f"( {texts[i]} {texts[i + 1]} )"]
        assert format_brackets(tree, "abcdefghi"[: lengths[row]]) == texts[0]


def test_profile_counts_sequential_steps():
    spec = {
        "task": "min",
        "train": {"batch": 1, "steps": 1, "compile": False},
        "sweep": {"model": ["recursive", "lstm"]},
    }
    assert [cost.serial_steps for cost in rnnbench.profile(spec, lengths=[8, 64])] == [3, 6, 9, 65]


def test_penn_trees_are_binarised():
    example = read_tree("( (S (NP (DT the) (JJ café) (NN 1\xa01/2)) (VP (V works))))")
    assert (example.label, format_brackets(example.tree, example.tokens)) == (
        "S",
        "( ( ( the café ) 1\xa01/2 ) works )",
    )


@given(st.text("() ab", max_size=20))
def test_any_line_parses_or_raises_value_error(line):
    for read in (read_tree, lambda text: from_brackets(re.findall(r"[()]|\w+", text))):
        try:
            parsed = read(line)
        except ValueError as error:
            assert type(error) is ValueError and str(error)
        else:
            assert len(getattr(parsed, "tree", parsed[1]).heights) == 2 * len(parsed[0]) - 1
            assert line.count("(") == line.count(")")


def test_tree_of_depth_5000_trains():
    deep = "(1 " * 5000 + "(0 a)" + " (0 b))" * 5000
    Path("trees.txt").write_text("\n".join([deep, *[f"({i % 2} (0 a) (0 b{i}))" for i in range(20)], deep]))
    overrides = {"model": {"name": "recursive", "tree": "given"}, "task": {"name": "trees", "path": "trees.txt"}}
    (row,) = rnnbench.run(TINY_SPEC, overrides | {"train.steps": 2, "train.batch": 16}).rows
    assert row["length"] == "file" and math.isfinite(row["loss"])


LINES = {
    "text": [f"le café {'très ' * (i % 3)}fort 水 {i % 7}" for i in range(80)],
    "trees": [f"({i % 2} (0 café) (1 (0 水) (0 w{i % 5})))" for i in range(40)],
    "definitions": [f"café{i % 4}\tune boisson, très forte; 水 {i}" for i in range(40)],
}
ENCODERS = {
    "byte-order mark": lambda text: ("\ufeff" + text).encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", " \t\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
}


def load_task_contents(name, data, **options):
    Path("data.txt").unlink(missing_ok=True)
    Path("data.txt").write_bytes(data)
    task = build_task(name, path="data.txt", **options)
    batches = [task.draw(50, 5, stream(0)), *task.file("validate", 5), *task.file("test", 5)]
    return task.inputs.names, task.targets.names, [task.spell(batch) for batch in batches]


@pytest.mark.parametrize(
    ("name", "options"), [("text", {}), ("text", {"unit": "char"}), ("trees", {}), ("definitions", {})]
)
def test_bom_line_endings_and_unicode_form_are_normalized(name, options):
    text = "\n".join(LINES[name]) + "\n"
    clean = load_task_contents(name, text.encode(), **options)
    assert "水" in clean[0]
    for variant, encode_text in ENCODERS.items():
        assert (load_task_contents(name, encode_text(text), **options) == clean) != (
            (name, variant) == ("text", "blank lines")
        ), variant
    assert load_task_contents(name, text.encode("utf-16"), encoding="utf-16", **options) == clean


@pytest.mark.parametrize("header", ["", "Word{0}Definition\n"])
@pytest.mark.parametrize("form", ["{0}\t{1}", '{0},"{1}"', "{0}, {1}", '"{0}";"{1}"', "{0};{1};"])
def test_dictionary_accepts_any_delimiter_and_header(form, header):
    rows = [form.format(*line.split("\t")) for line in LINES["definitions"]]
    text = header.format(re.search("[\t,;]", form)[0]) + "\n".join(rows)
    assert load_task_contents("definitions", text.encode()) == load_task_contents(
        "definitions", "\n".join(LINES["definitions"]).encode()
    )


@pytest.mark.parametrize(
    ("task", "data", "expected"),
    [
        ("text", "one\ntwo\ncafé\n".encode("cp1252"), "data.txt:3: .*task.encoding"),
        ("text", "one two\n".encode("utf-16"), "data.txt:1: .*utf-16"),
        ("text", b"one two\n" * 3000 + b"caf\xe9\n", "data.txt:3001: .*task.encoding"),
        ("text", "one two\n".encode("utf-16-le"), "data.txt:1: .*utf-16"),
        ("text", b"too short\n", "data.txt: too short.*3 tokens"),
        ("text", b"", "too short"),
        ("trees", b"(1 a)\n\n(1 (0 a) (0 b)\n", r"data.txt:3: unbalanced parentheses: expected 1 more '\)'"),
        ("trees", b"(1 a))\n", r"data.txt:1: unbalanced parentheses: unmatched '\)'"),
        ("trees", b"(1 a) b\n", "data.txt:1: expected one parenthesized tree, found 2"),
        ("trees", b"(1 a)\n(0 b)\n" * 50, "data.txt: too short.*2 different trees; expected at least 3"),
        ("definitions", b"cat\ta pet\ndog\n", "data.txt:2: expected a word and its definition"),
        ("definitions", b'cat,a pet\ndog,"a pet\n', "data.txt:2"),
        ("definitions", b"cat\ta pet\ndog\ta friend\n", "2 or more definitions"),
        ("definitions", b"cat,noun,a pet\n", "data.txt:1: 3 columns; expected 2"),
        ("definitions", b"cat: a pet, with fur\n", "data.txt:1: .*separated by a tab"),
        ("trees", b"((the cat) (sat down))\n", "data.txt:1: the root has no label"),
        ("listops", b"1\t( ( [MIN 1 ) 2 )\n", r"data.txt:1: unclosed list: expected 1 more '\]'"),
        ("listops", b"9\t9\n1\t( [AVG 1 )\n", r"data.txt:2: '\[AVG' is not"),
    ],
)
def test_invalid_file_error_has_path_and_line_number(task, data, expected):
    Path("data.txt").write_bytes(data)
    key = "test_file" if task == "listops" else "path"
    result = run_cli("run", write_spec({"model": "lstm", "task": {"name": task, key: "data.txt"}}))
    assert result.exit_code == 2 and re.search(expected, result.stderr), result.stderr


def test_vocabulary_uses_training_split_and_test_tokens_are_scored_once():
    words = [f"w{i % 50}" for i in range(5000)] + ["new"] * 7
    Path("train.txt").write_text("w1 w2 w3 rare\n" + "w1 w2 w3\n" * 200)
    Path("test.txt").write_text(" ".join(words))
    task = build_task("text", path="train.txt", test_file="test.txt", min_count=2)
    assert task.inputs.names == ("<unk>", "w1", "w2", "w3", "<eos>")
    rows = zip(*(task.spell(batch) for batch in task.file("test", 33)), strict=True)
    expected = [word if word in task.inputs.names else "<unk>" for word in [*words, "<eos>"]]
    assert [token for row in rows for window in row for token in window["target"]] == expected[1:]
    assert task.facts()["unknown_share"] == expected.count("<unk>") / len(expected)


def test_corpus_memory_per_token_is_bounded():
    Path("big.txt").write_text("some words to read\n" * 200_000)
    tracemalloc.start()
    task = build_task("text", path="big.txt", unit="char")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(map(len, task.parts.values())) == 3_800_000 and peak < 5 * 3_800_000 + 2e7


@pytest.mark.parametrize("model", [{"name": "lstm"}, {"name": "ntm", "slots": 8}, {"name": "attention", "window": 3}])
def test_loss_is_independent_of_window_size(model):
    Path("words.txt").write_text("\n".join(LINES["text"]))
    Path("test.txt").write_text("\n".join(LINES["text"][:50]))
    task = build_task("text", path="words.txt", test_file="test.txt")
    network = Network(MODELS.read_part(model | {"hidden": 8}), task)
    short, long = (score_network(network, task.file("test", window), (0,)).values["loss"] for window in (7, 300))
    assert short == pytest.approx(long, rel=1e-5)


def test_training_windows_are_contiguous_and_cover_text():
    Path("count.txt").write_text(" ".join(map(str, range(399))))
    task = build_task("text", path="count.txt", min_count=1)
    batches = [task.training_batch(4, 10, 0, step) for step in range(1, 11)]
    assert [batch.continues for batch in batches] == [False, *[True] * 8, False]
    assert all(torch.equal(a.targets[:, -1], b.inputs[:, 0]) for a, b in pairwise(batches[:9]))
    assert len(torch.cat([batch.inputs for batch in batches[:9]]).unique()) == 360


CELLS = [name for name, address in registry.MODELS.items() if issubclass(registry.load_builtin(address), Cell)]


@pytest.mark.parametrize("model", CELLS)
@pytest.mark.integration
def test_every_cell_resumes_exactly_on_streaming_task(model):
    Path("words.txt").write_text("\n".join(LINES["text"]))
    overrides = {"model": {"name": model, "hidden": 8, "dropout": 0.2, "tied": True, "embedding": 6}}
    overrides |= {"task": {"name": "text", "path": "words.txt"}, "train.lengths": 5}
    assert not rnnbench.run(TINY_SPEC, overrides, out="whole").failed
    answers = iter([False] * 3)
    plan_run(TINY_SPEC, overrides, out="broken").trials[0].run(Monitor(stopping=lambda: next(answers, True)))
    rnnbench.run(TINY_SPEC, overrides, out="broken")
    assert_same_runs("whole", "broken")


def test_tied_weights_share_parameters():
    task, lstm = build_task("text"), MODELS.read_part({"name": "lstm", "hidden": 16})
    untied, tied = (
        Network(lstm, task, NetworkOptions(embedding=16, tied=is_tied)).count_parameters() for is_tied in (False, True)
    )
    assert untied - tied == 16 * task.inputs.size


@given(st.lists(st.integers(0, 3), min_size=5, max_size=60), st.lists(st.integers(0, 3), min_size=2, max_size=20))
def test_kneser_ney_matches_recursive_definition(train, test):
    def get_ngram(text, end, k):
        return tuple(["start", *text][max(0, end + 2 - k) : end + 2])

    counts = {3: Counter(get_ngram(train, end, 3) for end in range(len(train)))}
    for k in (2, 1):
        counts[k] = Counter(longer[-k:] for longer in counts[k + 1])

    def compute_probability(end, k):
        if k == 0:
            return 1 / 4
        ngram = get_ngram(test, end, k)
        context_counts = [count for other, count in counts[k].items() if other[:-1] == ngram[:-1]]
        lower = compute_probability(end, k - 1)
        return (
            (max(counts[k][ngram] - 0.75, 0) + 0.75 * len(context_counts) * lower) / sum(context_counts)
            if context_counts
            else lower
        )

    expected = math.exp(-statistics.fmean(math.log(compute_probability(end, 3)) for end in range(1, len(test))))
    assert smoothing.compute_perplexity(np.array(train), np.array(test), 4, 3) == pytest.approx(expected)


def test_held_out_definitions_are_unseen_with_seen_labels():
    Path("wordnet").mkdir()
    lines = [
        f'0000000{i % 10} 04 n 02 Big_cat(a) 0 w{i % 9} 0 000 | sense {i} of it; "a big cat sat"  ' for i in range(60)
    ]
    Path("wordnet/data.noun").write_text("\n".join(["  1 A licence", *lines]))
    sets = build_task("definitions", path="wordnet").sets
    assert (
        sum(map(len, sets.values())) == 120 and sets["test"] and "big cat" in {other.label for other in sets["train"]}
    )
    for example in sets["test"] + sets["validate"]:
        assert example.tokens not in {other.tokens for other in sets["train"]} and "cat" not in example.tokens
        assert example.label in {other.label for other in sets["train"]}


@pytest.mark.parametrize("header", ["word,definition,example", "definition,word,pos", ",word,pos,definition"])
def test_header_selects_columns(header):
    pairs = [dict(zip(("word", "definition"), line.split("\t"), strict=True)) for line in LINES["definitions"]]
    rows = [",".join(f'"{pair.get(name, "other")}"' for name in header.split(",")) for pair in pairs]
    clean = load_task_contents("definitions", "\n".join(LINES["definitions"]).encode())
    assert load_task_contents("definitions", "\n".join([header, *rows]).encode()) == clean


def test_vocabulary_mismatch_is_rejected():
    text = "\n".join(LINES["text"])
    Path("a.txt").write_text(text)
    Path("b.txt").write_text(f"fort café le\n{text}")
    spec = TINY_SPEC | {"task": {"name": "text", "path": "a.txt"}, "train": {"lengths": 4, "steps": 2}}
    rnnbench.run(spec, out="out")
    assert "another vocabulary" in run_cli("eval", "out", "task.path=b.txt").stderr
    assert "start anew" in run_cli("run", write_spec(spec), "task.path=b.txt", "train.init_from=out").stderr
    assert rnnbench.evaluate("out", {"task.test_file": "b.txt"}).rows
    Path("a.txt").write_text(f"{text}\nle café")
    assert "a.txt has changed" in run_cli("eval", "out").stderr


def test_sorted_tree_file_is_shuffled_before_split():
    Path("trees.txt").write_text("".join(f"({i // 200} w{i})\n" for i in range(400)))
    assert {example.label for example in build_task("trees", path="trees.txt").sets["test"]} == {"0", "1"}


def test_definitions_reports_rank_metrics():
    task = build_task("definitions")
    batch = task.draw(3, 1, stream(0))._replace(targets=torch.tensor([[0], [9], [100]]))
    measured = task.measure(-torch.arange(108.0).expand(3, 1, -1), batch)
    assert [measured[name].tolist() for name in ("median_rank", "accuracy_at_10")] == [
        [1, 10, 101],
        [True, True, False],
    ]


@given(*[st.lists(st.integers(1, 3), max_size=7)] * 2)
def test_edit_distance_matches_recursive_definition(first, second):
    @cache
    def compute_distance(i, j):
        if not i or not j:
            return i + j
        return min(
            compute_distance(i - 1, j) + 1,
            compute_distance(i, j - 1) + 1,
            compute_distance(i - 1, j - 1) + (first[i - 1] != second[j - 1]),
        )

    rows = [np.array([labels + [0] * (8 - len(labels)), [1] * 8]) for labels in (first, second)]
    assert compute_edit_distances(*rows).tolist() == [compute_distance(len(first), len(second)), 0]


def test_ctc_sums_all_alignments_and_rejects_short_inputs():
    space, outputs = build_task("unsegmented", vocab=2).targets, torch.randn(1, 4, 3, generator=stream(0))
    probabilities = defaultdict(float)
    for path in product(range(3), repeat=4):
        labels = tuple(label for label, _ in groupby(path) if label)
        probabilities[labels] += outputs[0].softmax(-1)[range(4), path].prod().item()
        assert space.decode(torch.eye(3)[None, list(path)])[0].tolist() == [*labels, 0, 0, 0, 0][:4]
    assert space.loss(outputs, torch.tensor([[2, 1, 0, 0]]))[0, 0].item() == pytest.approx(
        -math.log(probabilities[2, 1]) / 2
    )
    with pytest.raises(InputError, match="too short"):
        space.loss(outputs, torch.tensor([[1, 1, 1, 0]]))
    result = run_cli("run", write_spec(), "task={name: unsegmented, labels: 4}", "train.lengths=7")
    assert result.exit_code == 2 and "the labels require at least" in result.stderr


@given(st.integers(2, 200), st.integers(0, 1000))
def test_noiseless_frames_decode_to_labels(length, seed):
    for example in rnnbench.sample("unsegmented", {"noise": 0}, length=length, seed=seed):
        runs = [(str(frame.index(1)), len(list(run))) for frame, run in groupby(example["input"])]
        assert [label for label, _ in runs] == example["target"] and min(frames for _, frames in runs) >= 2


def test_translation_preserves_meaning_holds_out_a_to_b_and_routes_by_language():
    orders = {"a": [0, 1, 2, 3], "b": [3, 2, 1, 0], "c": [3, 0, 1, 2], "d": [2, 1, 0, 3]}
    directions = set()
    for example in rnnbench.sample("translation", length=4, count=200):
        source, target = (
            {position: word[1:] for position, word in zip(orders[side[0][0]], side, strict=True)}
            for side in example.values()
        )
        assert source == target
        directions.add(example["input"][0][0] + example["target"][0][0])
    assert len(directions) == 11 and "ab" not in directions
    task = build_task("translation")
    model = (network := Network(MODELS.read_part("encoder_decoder"), task)).model
    network(task.relatives()["held_out"].draw(4, 3, stream(0)), None).outputs.sum().backward()
    used = [next(part.parameters()).grad is not None for part in (*model.encoders, *model.decoders)]
    assert used == [True, False, False, False, False, True, False, False]


def test_temporal_xor_and_letters_follow_their_grammars():
    for example in rnnbench.sample("temporal_xor", length=30):
        bits = list(map(int, example["input"]))
        assert all(bits[i] ^ bits[i + 1] == bits[i + 2] for i in range(0, 30, 3))
    assert build_task("temporal_xor").floor(3000) == pytest.approx(2 ** (2 / 3))
    task = build_task("letters")
    batch = task.draw(1, 200, stream(0))
    marked = "".join(
        " " * bool(mark) + letter for mark, letter in zip(batch.marks[0], task.spell(batch)[0]["target"], strict=True)
    )
    lexicon = {"".join(word) for word in task.grammar.templates}
    assert len(lexicon) == 15 and set(marked.split()[1:-1]) == lexicon
