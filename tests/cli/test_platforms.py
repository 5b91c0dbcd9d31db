import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import rnnbench
from rnnbench.runner import processes
from tests.helpers import (
    COMMAND,
    ROOT,
    TINY_SPEC,
    assert_same_runs,
    read_manual_example,
    run_cli,
    run_command,
    write_spec,
)

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.integration
def test_special_characters_and_shadowing_files_change_no_result_or_report(monkeypatch):
    directory = Path("Données d'été (2) & $HOME")
    directory.mkdir()
    monkeypatch.chdir(directory)
    Path("ma cellule é.py").write_text(read_manual_example("min_gru.py"))
    for name in ("copy.py", "random.py", "tasks.py"):
        Path(name).write_text("raise SystemExit('the wrong module')")
    spec = write_spec(name="mon expérience.yaml", model="ma cellule é.py:MinGRU", seeds=2, description="γ ≥ 1")
    # Python then defaults to ASCII for files and streams, and warns wherever the encoding is left to the locale.
    ascii_locale = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONWARNDEFAULTENCODING": "1"}
    result = run_command("run", spec, "--jobs", 2, env=os.environ | ascii_locale)
    assert result.returncode == 0 and (result.stdout + result.stderr).isascii(), result.stderr
    assert not [line for line in result.stderr.splitlines() if "EncodingWarning" in line and str(ROOT / "rnn") in line]
    assert "γ ≥ 1" in Path("results/mon expérience/report.html").read_text("utf-8")
    rnnbench.run(spec, out="here")
    assert_same_runs("here", "results/mon expérience")


@requires_linux
def test_non_utf_8_path_works_for_report_and_is_rejected_for_data(monkeypatch):
    directory = os.fsdecode(b"caf\xe9")
    assert rnnbench.run(TINY_SPEC, out=directory).report.exists()
    monkeypatch.chdir(directory)
    Path("words.txt").write_text("a b c\n" * 99)
    assert "Rename" in run_cli("run", write_spec(task={"name": "text", "path": "words.txt"}), "train.lengths=2").stderr


@requires_linux
@pytest.mark.parametrize("terminal", [{"TERM": "dumb"}, {"TERM": "xterm", "NO_COLOR": "1"}], ids=str)
@pytest.mark.integration
def test_ascii_terminal_without_colour_gets_escaped_tables(terminal):
    import pty

    master_fd, slave_fd = pty.openpty()
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "COLUMNS": "80"} | terminal
    spec = write_spec(seeds=2, variants={"a": {}, "b": {"model.hidden": 3}})
    rnnbench.run(spec, ["seeds=2", "eval.samples=8"])
    next(Path("results/exp").glob("*/result.json")).unlink()
    process = subprocess.Popen([*COMMAND, "run", spec], stdout=slave_fd, stderr=slave_fd, env=env)
    os.close(slave_fd)
    output = b""
    with os.fdopen(master_fd, "rb", buffering=0) as terminal_file, pytest.raises(OSError):  # EIO marks the end of a pty
        while True:
            output += terminal_file.read(4096)
    assert process.wait() == 0 and output.isascii() and b"\\u" not in output
    assert re.search(rb"0\.\d{4} \\xb1\.\d{4} 0/2", output) and not re.search(rb"\x1b\[[\d;]*[349]\d[;m]", output)


def patch_platform(system, monkeypatch):
    monkeypatch.setattr(processes, "sys", SimpleNamespace(platform=system, modules=sys.modules))


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_start_method_is_spawn_where_fork_is_unavailable_or_unsafe(monkeypatch, system):
    patch_platform(system, monkeypatch)
    assert processes._get_process_context().get_start_method() == "spawn"


@pytest.mark.integration
def test_spawned_workers_ignore_files_that_shadow_modules(monkeypatch):
    patch_platform("darwin", monkeypatch)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    Path("pickle.py").write_text("raise SystemExit('the wrong module')")
    rnnbench.run(TINY_SPEC, out="here")
    rnnbench.run(TINY_SPEC, out="spawned", jobs=1)
    assert_same_runs("here", "spawned")
    assert "PYTHONSAFEPATH" not in os.environ


def test_typer_requirement_excludes_versions_incompatible_with_click():
    required = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert "0.17.5" not in next(requirement for requirement in required if requirement.name == "typer").specifier


def test_platform_specific_apis_occur_only_in_guarded_modules():
    posix = {"fcntl", "resource", "pwd", "pty", "termios", "ctypes", "forkserver", "fork", "killpg", "getuid", "rlimit"}
    posix |= {"SIGKILL", "SIGHUP", "SIGALRM", "SIGUSR1", "sched_getaffinity", "symlink_to", "EDQUOT"}
    uses = set()
    for path in [*ROOT.glob("rnnbench/**/*.py"), *ROOT.glob("tasks/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = {getattr(node, key, None) for key in ("attr", "name", "module")} & posix
            if isinstance(node, ast.Constant) and str(node.value).startswith(("/proc", "/sys", "/tmp", "/dev", "/usr")):
                names.add(node.value.split("/")[1])
            uses |= {f"{path.name}: {name}" for name in names}
    assert uses == {
        "memory.py: rlimit",  # if psutil has it
        "memory.py: sys",  # if the file can be read
        "memory.py: proc",  # if the file can be read
        *(f"file_reads.py: {name}" for name in ("dev", "proc", "sys", "usr")),  # only compared with paths
        "jit.py: ctypes",  # only to call an address, with no library loaded
        *(f"{name}.py: ctypes" for name in ("capture", "scatter", "emulator")),  # NumPy's attribute for an address
        "runtime.py: ctypes",  # memmove, which every platform has
        "driver.py: ctypes",  # CUDA's driver, if it can be loaded
        "devices.py: ctypes",  # on glibc
        "processes.py: forkserver",  # not on Windows or macOS
        "failures.py: EDQUOT",  # Windows has this one too
    }
