"""`model.embedding` as a file of word vectors."""

import gzip
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench import InputError
from rnnbench.api.experiments import plan_run
from rnnbench.data import word_vectors
from rnnbench.data.streams import stream
from rnnbench.data.word_vectors import read_vectors
from rnnbench.spec import identity
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.monitor import Stopped
from rnnbench.training.trainer import Trainer
from tests.helpers import assert_same_runs, list_trials, run_cli, write_spec

GLOVE = "the 1 2\n. . . 3 4\n. 5 6\nthe 7 8\nParis 9 10\nparis 11 12\n1\xa01/2 13 14\ncafé 15 16\n7 -1e-1 .5\n"
EXPECTED = {
    "the": [1, 2],  # the first of two entries
    "The": [1, 2],
    ".": [5, 6],  # not the word that begins with it
    "paris": [11, 12],  # its own case, although another comes first
    "PARIS": [9, 10],
    "1\xa01/2": [13, 14],
    "café": [15, 16],
    "7": [-0.1, 0.5],
}
SPEC = {
    "model": {"name": "gru", "hidden": 4, "embedding": "vectors.txt"},
    "task": {"name": "trees", "path": "trees.txt"},
    "train": {"steps": 4, "batch": 4, "validate": {"every": 2}, "early_stop": False},
}


def write_file(data, name="vectors.txt"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return Path(name).resolve()


@pytest.fixture
def spec():
    write_file(
        "".join(f"({index % 2} The {'good' if index % 2 else 'bad'} w{index})\n" for index in range(40)), "trees.txt"
    )
    write_file("the 1 2 3\ngood 4 5 6\n" + "".join(f"w{index} {index} 0 0\n" for index in range(40)))
    return write_spec(SPEC)


def get_embedding_row(network, word):
    return network.embedding.weight[network.task.inputs.index[word]].tolist()


@pytest.mark.parametrize(
    "text",
    [
        GLOVE,
        "9 2\n" + GLOVE.replace("\n", " \n"),
        "\ufeff9 2\r\n" + GLOVE.replace("\n", "\r\n\r\n"),
        "\ufeff" + GLOVE.replace("\n", "\r").rstrip(),
        GLOVE.replace(" ", "\t").replace("é", "e\u0301"),
        "route 66 0 0\n\xa0 7 0\n" + GLOVE.replace("\xa0", " "),
        b"cut\xc3 0 0\n" + GLOVE.encode(),
    ],
)
def test_all_file_formats_give_equal_vectors(text):
    result = read_vectors(write_file(text), ("9", *EXPECTED, "route"))
    assert result.found.tolist() == [False, *[True] * len(EXPECTED), False] and result.other_case == 2
    torch.testing.assert_close(result.vectors, torch.tensor(list(EXPECTED.values())))


@given(st.lists(st.text("aAb.1", min_size=1, max_size=2), min_size=1), st.sets(st.text("aAb.1", max_size=2)))
def test_lookup_matches_linear_search(file_words, other_words):
    words = (file_words[-1], *sorted(other_words))
    word_vectors._read_vectors_cached.cache_clear()
    result = read_vectors(write_file("".join(f"{word} {line} 0.5\n" for line, word in enumerate(file_words))), words)
    lower = [word.lower() for word in file_words]
    lines = [file_words.index(w) if w in file_words else lower.index(w.lower()) for w in words if w.lower() in lower]
    assert result.vectors[:, 0].tolist() == lines and result.found.tolist() == [w.lower() in lower for w in words]


def test_missing_words_match_mean_and_std_of_found_vectors():
    table = read_vectors(write_file("a 0.9 1.1\n"), ("a", *map(str, range(2000)))).build_table(stream(0))
    assert (table[1:].mean(), table[1:].std()) == pytest.approx((1, 0.1), abs=0.01)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"1 2\nthe " + struct.pack("2f", 0.1, -0.7), "binary form"),
        (gzip.compress(GLOVE.encode(), mtime=0), "Decompress it"),
        (GLOVE.encode("utf-16"), "not UTF-8"),
        ("", "no word vectors"),
        ("the,1,2\n", "no word vectors"),
        ("the 0,1 0,2\n", "no word vectors"),
        ("2 3\nthe 1 2\n", "width of 3"),
        ("a 1 2\nb 1 2\ngood 1", "vectors.txt:3: the vector has 1 numbers"),
        ("a 1 2\nb 1 2\ngood 1 nan", "vectors.txt:3: 'nan' is not a finite"),
        ("chat 1 2\n", "none of the task's words"),
    ],
)
def test_invalid_file_is_rejected_before_training(spec, data, message):
    write_file(data)
    result = run_cli("run", spec, "--out", "out")
    output = " ".join(result.output.split())
    assert result.exit_code == 2 and "model.embedding" in output and message in output and not list_trials("out")


@pytest.mark.parametrize("value", ["0", "-3", "1.5"])
def test_invalid_width_is_not_parsed_as_path(spec, value):
    with pytest.raises(InputError, match=f"positive integer or a word-vector file, got '{value}'"):
        plan_run(spec, [f"model.embedding={value}"])


def test_frozen_embedding_keeps_file_vectors_including_held_out_words(spec):
    Path("elsewhere").mkdir()
    frozen = "train.parameter_groups=[{match: embedding.*, lr: 0}]"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("elsewhere")
        result = run_cli("run", f"../{spec}", frozen, "task.vocabulary=all", "--out", "../out")
    note = "42 of the task's 44 words, 1 of them in another case. The rest start at random, such as '<unk>', 'bad'."
    assert note in " ".join(result.output.split())
    network = rnnbench.load("out")
    assert get_embedding_row(network, "The") == [1, 2, 3] and all(
        get_embedding_row(network, f"w{i}") == [i, 0, 0] for i in range(40)
    )


def test_tied_readout_is_initialized_from_file(spec):
    task = {"name": "text", "path": write_file("the good bad\n" * 50, "text.txt")}
    rnnbench.run(SPEC | {"task": task}, {"model.tied": True, "train.steps": 0}, out="out")
    network = rnnbench.load("out")
    assert network.readout.weight[network.task.inputs.index["good"]].tolist() == [4, 5, 6]


def test_sweep_reads_file_once_and_hashes_its_contents(spec):
    def plan_identities(file):
        model = {"name": "gru", "embedding": file}
        plan = plan_run(SPEC | {"model": model, "seeds": 2, "sweep": {"model.parameters": [400, 800]}})
        return {trial.planned.identity for trial in plan.trials}

    caches = (word_vectors._read_vectors_cached, identity._hash_file_version)
    before = [cache.cache_info().misses for cache in caches]
    first = plan_identities("vectors.txt")
    assert [cache.cache_info().misses - misses for cache, misses in zip(caches, before, strict=True)] == [1, 2]
    Path("vectors.txt").rename("moved.txt")
    assert plan_identities("moved.txt") == first and not plan_identities(write_file("the 1 2 4\n")) & first


def test_resumed_trial_does_not_need_vector_file(spec, monkeypatch):
    def stop_after_saving(trainer, validate=Trainer.validate):
        validate(trainer)
        trainer.save()
        raise Stopped

    run_cli("run", spec, "--out", "unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "validate", stop_after_saving)
        run_cli("run", spec, "--out", "out")
    assert Checkpoint.load(*list_trials("out")).step == 2
    Path("vectors.txt").unlink()
    assert run_cli("run", spec, "--out", "out").exit_code == 0
    assert_same_runs("unbroken", "out")
    assert run_cli("eval", "out").exit_code == run_cli("predict", "out", "The good").exit_code == 0
    assert "vectors.txt: cannot read" in "".join(run_cli("run", spec, "seeds=2", "--out", "out").output.split("\n"))
    with pytest.raises(InputError, match="only initialise training"):
        rnnbench.evaluate("out", {"model.embedding": str(write_file("the 3 2 1\n", "other.txt"))})
