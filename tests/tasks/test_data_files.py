"""Data files are either parsed correctly or rejected."""

import math
import random
import re
from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.data.task import Batch
from rnnbench.parts import TASKS
from tests.helpers import TINY_SPEC, run_cli, write_spec


def build_task(name, text, **options):
    Path("data.txt").unlink(missing_ok=True)
    Path("data.txt").write_text(text)
    return TASKS.read_part({"name": name, "path": "data.txt"} | options).build()


def list_examples(task):
    return sorted((" ".join(example.tokens), example.label) for split in task.sets.values() for example in split)


def get_tree_revision():
    return (
        plan_run(TINY_SPEC, {"task": {"name": "trees", "path": "data.txt"}}).trials[0].planned.settings["task.revision"]
    )


def format_trees(template):
    return "\n".join(template.format(label=("IP", "CP")[index % 2], word=f"v{index}") for index in range(20))


@pytest.mark.parametrize(
    "template",
    [
        "( ({label}-MAT (NP-SBJ *pro*)\n (VB {word}) (ADV far) (NP-OB1 *T*-1))\n (ID BOOK,.7))",
        "( (ID BOOK,.7) ({label}-MAT (WNP-1 0) (C 0) (TO *) (VB {word}) (CODE {{COM:gap}}) (ADV far)))",
        "( (CODE <P_3>))\n( (CODE <P_4>) (ID BOOK,.6))\n( ({label} (VB {word}) (ADV far)) (ID BOOK,.7))",
        "( (METADATA (AUTHOR (NAME x))) ({label} (NP *con*-N) (VB {word}) (ADV far)) (ID BOOK,.7))",
        "({label} (NP-SBJ *exp*) (VB {word}) (ADV far))",
    ],
)
def test_historical_treebank_annotations_are_dropped(template):
    task = build_task("trees", format_trees(template))
    assert list_examples(task) == sorted((f"v{index} far", ("IP", "CP")[index % 2]) for index in range(20))
    assert get_tree_revision() == 3


@pytest.mark.parametrize(
    ("template", "expected", "revision"),
    [
        ("( ({label} (CD 0) (SYM *) (RB *so*) (NP (-NONE- *T*-1)) (VB {word})))", "0 * *so* v0", 2),
        ("({label} (2 0) (2 *) (2 *T*) (3 {word}))", "0 * *T* v0", 2),
        ("( ({label} (NUM 0) (VB {word})) (ID BOOK,.7))", "0 v0", 3),
    ],
)
def test_words_that_resemble_annotations_are_kept(template, expected, revision):
    assert (expected, "IP") in list_examples(build_task("trees", format_trees(template)))
    assert get_tree_revision() == revision


def test_earlier_revision_of_trees_reads_annotations_as_words():
    text = format_trees("( ({label} (NP *pro*) (VB {word})) (ID B.1))")
    options = build_task("trees", text).earlier_options[2]
    assert ("*pro* v0 B.1", "IP") in list_examples(build_task("trees", text, **options))


@pytest.mark.parametrize(
    ("name", "template", "remedy"),
    [
        ("definitions", "{label},{sequence}", "spaces between"),
        ("text", "{sequence}", "task.unit=char"),
        ("trees", "({label} {sequence})", "task.vocabulary=all"),
    ],
)
@pytest.mark.parametrize("duplicate_count", [0, 2])
def test_all_unknown_inputs_are_rejected(name, template, remedy, duplicate_count):
    generator = random.Random(0)
    sequences = ["".join(generator.choices("ACGT", k=20)) for _ in range(200)]
    lines = [template.format(label=index % 2, sequence=sequence) for index, sequence in enumerate(sequences)]
    Path("data.txt").write_text("\n".join(lines[:duplicate_count] + lines))
    result = run_cli("run", write_spec(task={"name": name, "path": "data.txt"}), "train.lengths=4")
    assert result.exit_code == (1 if name == "trees" else 2)
    assert re.search(f"data.txt: .*<unk>.*{remedy}", result.stderr), result.stderr


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "preamble",
    [
        "Glossary|\n|\nword|definition\n",
        "Glossary\nword|definition\n",
        "Glossary: part 1\n\n",
        "Glossary, spring term\nExported|Monday\n\nword|definition\n",
        '"Glossary, spring term"|\n|\n',
        "|\nword|definition\n",
    ],
)
def test_dictionary_title_is_skipped(preamble, delimiter):
    entries = [(f"a thing of sort {index}", f"name{index % 4}") for index in range(24)]
    text = preamble + "".join(f"{word}|{definition}\n" for definition, word in entries)
    assert list_examples(build_task("definitions", text.replace("|", delimiter))) == sorted(entries)


def test_header_like_entry_is_kept():
    entries = [("a cat", "name0"), ("meaning", "term"), *((f"a {index}", f"name{index % 4}") for index in range(24))]
    text = "".join(f"{word},{definition}\n" for definition, word in entries)
    assert list_examples(build_task("definitions", text)) == sorted(entries)


SILENT_TASK = """
from rnnbench.tasks.unsegmented import Unsegmented
class Silent(Unsegmented):
    def draw(self, count, length, generator):
        batch = super().draw(count, length, generator)
        batch.inputs[:{0}] = batch.targets[:{0}] = batch.scored[:{0}] = 0
        return batch
"""


@pytest.mark.parametrize("silent_count", [1, 4])
def test_ctc_trains_on_examples_without_labels(silent_count):
    Path("silent.py").write_text(SILENT_TASK.format(silent_count))
    outcome = rnnbench.run(TINY_SPEC, {"task": "silent.py:Silent", "train.lengths": 10, "eval.lengths": 10})
    assert not outcome.failed and math.isfinite(outcome.rows[0]["loss"])


def test_ctc_counts_the_loss_and_insertions_of_an_example_without_labels():
    task, targets = TASKS.read_part("unsegmented").build(), torch.zeros(1, 3, dtype=torch.long)
    scored = task.scored(Batch(torch.zeros(1, 3, 8), targets, scored=targets != 0))
    assert task.targets.loss(torch.zeros(1, 3, 9), targets)[scored].tolist() == pytest.approx([3 * math.log(9)])
    assert task.targets.measure(torch.tensor([[4, 2, 0]]), targets)["label_errors"][scored].tolist() == [2]


@pytest.mark.parametrize("key", ["eval.samples", "train.validate.samples"])
def test_sample_count_has_upper_bound(key):
    with pytest.raises(rnnbench.InputError, match=f"{key}.*10,?000,?000"):
        plan_run(TINY_SPEC, [f"{key}=1e12"])
