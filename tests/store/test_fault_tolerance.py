import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.store.result import FORMAT
from rnnbench.training.monitor import Monitor
from tests.helpers import (
    ROOT,
    TINY_SPEC,
    assert_same_runs,
    list_trials,
    read_metrics_log,
    read_rows,
    read_scores,
    run_cli,
    write_spec,
)


def train_and_interrupt(steps, spec=TINY_SPEC, out="out"):
    trial, stop_flags = plan_run(spec, out=out).trials[0], iter([False] * (1 + steps))
    assert trial.run(Monitor(stopping=lambda: next(stop_flags, True))).steps == steps
    return trial.directory


def truncate_file(path, fraction=0.6):
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def remount_disk(request):
    """Return a function that remounts a tmpfs at ./disk. Outside a mount namespace, rerun the test in one."""
    if not os.environ.get("RNNBENCH_IN_NAMESPACE"):
        unshare_command = ["unshare", "--map-root-user", "--mount"]
        if not shutil.which("unshare") or subprocess.run([*unshare_command, "true"]).returncode:
            pytest.skip("needs Linux's user namespaces")
        test = [sys.executable, "-m", "pytest", "-q", "--basetemp", Path("inner").resolve(), request.node.nodeid]
        env = os.environ | {"RNNBENCH_IN_NAMESPACE": "1"}
        process = subprocess.run([*unshare_command, *test], cwd=ROOT, env=env, capture_output=True, text=True)
        assert process.returncode == 0 and "1 passed" in process.stdout, process.stdout + process.stderr
        return None
    Path("disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "test", "disk"], check=True)
    return lambda options: subprocess.run(["mount", "-o", f"remount,{options}", "disk"], check=True)


@pytest.mark.integration
def test_a_full_or_read_only_disk_causes_no_data_loss(remount_disk):
    if not remount_disk:
        return
    spec = write_spec(
        train=TINY_SPEC["train"] | {"steps": 30, "early_stop": False, "validate": {"every": 15, "samples": 8}}
    )
    rnnbench.run(spec, ["seeds=2"], out="expected")
    rnnbench.run(spec, out="first")
    failure_count = 0
    for free_kilobytes in range(0, 200, 4):  # one more page per iteration, so that the write of each file fails once
        remount_disk("size=1m")
        shutil.rmtree("disk/out", ignore_errors=True)
        shutil.copytree("first", "disk/out")
        finished = read_files(list_trials("disk/out")[0])
        remount_disk(f"size={shutil.disk_usage('disk').used // 1024 + free_kilobytes}k")
        result = run_cli("run", spec, "seeds=2", "--out", "disk/out")
        if result.exit_code == 0:
            break
        failure_count += 1
        assert result.exit_code == 1 and "Free some space" in result.stderr
        assert finished.items() <= read_files("disk/out").items()
        remount_disk("size=1m")
        assert run_cli("run", spec, "seeds=2", "--out", "disk/out").exit_code == 0
        assert_same_runs("expected", "disk/out")
    assert 10 < failure_count < 50

    remount_disk("ro")
    for arguments in (
        ("run", spec, "--out", "disk/out"),
        ("run", spec, "--out", "disk/new/deeper"),
        ("profile", spec, "--out", "disk/out"),
        ("eval", "expected", "--out", "disk/out"),
        ("compare", "disk/out"),
        ("show", "disk/out"),
    ):
        result = run_cli(*arguments)
        assert result.exit_code == 2 and "is read-only" in result.stderr, arguments
    assert run_cli("compare", "disk/out", "--out", "writable").exit_code == 0 and read_scores(
        "writable"
    ) == read_scores("expected")
    assert (
        run_cli("predict", "disk/out", "0110").exit_code == run_cli("eval", list_trials("disk/out")[0]).exit_code == 0
    )


def flip_weight_bit(path):
    weight = next(iter(Checkpoint.load(path.parent).best_weights.values())).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))


@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_weight_bit, lambda path: truncate_file(path, 0)])
def test_a_corrupt_checkpoint_is_reported_and_scores_are_preserved(corrupt_file):
    rnnbench.run(TINY_SPEC, out="out")
    before = read_scores("out")
    corrupt_file(list_trials("out")[0] / "checkpoint.pt")
    assert run_cli("run", write_spec(), "--out", "out").exit_code == 0
    for status, arguments in ((2, ["eval", "out"]), (1, ["run", "exp.yaml", "eval.lengths=9", "--out", "out"])):
        result = run_cli(*arguments)
        assert result.exit_code == status and "checkpoint.pt is truncated or corrupt" in result.stderr
    assert read_scores("out") == before

    shutil.rmtree(list_trials("out")[0])  # as the message says
    assert run_cli("run", "exp.yaml", "--out", "out").exit_code == 0 and read_scores("out") == before


def test_truncated_logs_do_not_affect_training():
    rnnbench.run(TINY_SPEC, out="expected")
    directory = train_and_interrupt(4)
    for path in (directory / "metrics.jsonl", *directory.glob("events.*")):
        truncate_file(path)
    result = run_cli("run", write_spec(), "--out", "out")
    assert result.exit_code == 0 and "metrics.jsonl is truncated" in result.stderr
    expected_lines, actual_lines = read_metrics_log(list_trials("expected")[0]), read_metrics_log(directory)
    assert (
        actual_lines == [line for line in expected_lines if line in actual_lines]
        and actual_lines[-3:] == expected_lines[-3:]
        and actual_lines[0] == expected_lines[0]
    )
    assert read_scores("out") == read_scores("expected")


@pytest.mark.parametrize("name", ["*/result.json", "results.csv", "report.html", "about.json"])
@pytest.mark.integration
def test_a_truncated_result_or_report_is_rebuilt_without_training(name):
    rnnbench.run(write_spec(description="a test"), out="out")
    before = read_files("out")
    truncate_file(path := next(Path("out").glob(name)))
    if (result := run_cli("run", "exp.yaml", "--out", "out")).exit_code:
        assert f"{path.name} is corrupt. Delete" in result.stderr
        path.unlink()
        assert run_cli("run", "exp.yaml", "--out", "out").exit_code == 0
    for preserved in (*Path("out").glob("*/checkpoint.pt"), Path("out/results.csv"), Path("out/about.json")):
        assert preserved.read_bytes() == before[preserved]
    assert "</html>" in Path("out/report.html").read_text("utf-8")


def test_lock_files_of_a_dead_process_do_not_block():
    locks = [str(train_and_interrupt(2) / ".lock"), "out/.lock"]
    script = f"import filelock, os; held = [filelock.FileLock(p).acquire() for p in {locks}]; os._exit(1)"
    subprocess.run([sys.executable, "-c", script])
    for lock in locks:
        Path(lock).write_text("1\nanother-host\n")
    result = run_cli("run", write_spec(), "--out", "out")
    assert result.exit_code == 0 and "waiting" not in result.stderr


def test_a_moved_project_resumes_without_retraining():
    Path("old").mkdir()
    Path("old/words.txt").write_text("the cat sat on the mat\n" * 50)
    text = TINY_SPEC | {"task": {"name": "text", "path": "words.txt"}, "train": TINY_SPEC["train"] | {"lengths": 4}}
    rnnbench.run(write_spec(text, "old/exp.yaml"), ["seeds=[1]"], out="old/out")
    (first,) = read_files("old/out").keys() & Path().glob("old/out/*/checkpoint.pt")
    modification_time = first.stat().st_mtime_ns
    train_and_interrupt(2, "old/exp.yaml", "old/out")
    new = Path("old").rename("déjà vu")

    assert "Symlink it at that path, or run the spec again" in run_cli("eval", new / "out").stderr
    rnnbench.run(new / "exp.yaml", ["seeds=2"], out=new / "out")
    rnnbench.run(new / "exp.yaml", ["seeds=2"], out="expected")
    assert_same_runs("expected", new / "out")
    assert (new / first.relative_to("old")).stat().st_mtime_ns == modification_time
    assert run_cli("predict", new / "out", "the cat").exit_code == 0
    assert "Already done: 2 of 2" in run_cli("run", new / "exp.yaml", "seeds=2", "--out", new / "out").stderr


class PickleWithSideEffect:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "change",
    [
        {"step": PickleWithSideEffect()},
        {"optimizer": {"state": Path("x")}},
        {"optimizer": {"x": {1}}},
        {"weights": "no"},
        {"x": 1},
    ],
    ids=lambda change: type(next(iter(change.values()))).__name__,
)
def test_a_checkpoint_with_unsupported_types_is_rejected(change):
    path = train_and_interrupt(4) / "checkpoint.pt"
    torch.save(torch.load(path) | change, path)
    for arguments in (("eval", "out"), ("predict", "out", "01"), ("run", write_spec(), "--out", "out")):
        result = run_cli(*arguments)
        assert result.exit_code and "tensors and plain values" in result.stderr
    assert not Path("ran").exists()


def test_a_newer_format_is_rejected_and_left_unmodified():
    directory = train_and_interrupt(4)
    torch.save({"format": 7, "new": 1}, directory / "checkpoint.pt")
    assert "checkpoint.pt has format 7" in run_cli("eval", "out").stderr
    (directory / "result.json").write_text(json.dumps({"format": 7}))
    before = read_files("out")
    for arguments in (("compare", "out"), ("eval", "out"), ("run", write_spec(), "--out", "out")):
        result = run_cli(*arguments)
        assert result.exit_code == 2 and "result.json has format 7" in result.stderr
    assert read_files("out") == before


@pytest.mark.parametrize("format_version", range(1, FORMAT + 1))
def test_every_released_format_loads_completely_and_resumes(format_version, ignore_source_edits):
    stored = shutil.copytree(ROOT / "tests" / "stored" / f"format-{format_version}", Path("old"))
    spec, out, expected = stored / "exp.yaml", stored / "results", read_rows(stored / "unbroken.csv", ["train_seconds"])
    assert Counter(trial.read_stored_result().status for trial in plan_run(spec, out=out).trials) == {
        "done": 1,
        "interrupted": 1,
    }
    (finished,) = out.glob("ntm-*")
    before, recorded = read_files(finished), json.loads((finished / "result.json").read_bytes())["scores"]
    assert [row["loss"] for row in rnnbench.evaluate(finished).rows] == [
        pytest.approx(score["values"]["loss"], rel=1e-5) for score in recorded
    ]
    assert len(rnnbench.predict(finished, "01 10")["output"]) == 2

    assert "Already done: 1 of 2" in run_cli("run", spec, "--out", out).stderr
    assert read_files(finished) == before
    for row, expected_row in zip(read_scores(out), expected, strict=True):
        assert float(row.pop("loss")) == pytest.approx(float(expected_row.pop("loss")), rel=1e-5)
        if row["model"] != "ntm":  # the resumed trial is tested by this release, whose baseline has more examples
            del expected_row["baseline"]
        assert expected_row.items() <= row.items()
