import os
import subprocess
import sys

import pytest

import rnnbench
from tests.helpers import read_rows, run_cli, write_spec


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr("rnnbench.analysis.profiling.TIMING_SECONDS", 1e-9)


@pytest.mark.integration
def test_state_is_constant_for_the_lstm_and_linear_for_attention_and_the_ntm():
    spec = {"task": "copy", "train": {"batch": 2, "compile": False}, "sweep": {"model": ["lstm", "attention", "ntm"]}}
    result = run_cli("profile", write_spec(spec), "--lengths", "16,32,64")
    assert result.exit_code == 0 and "exponent" in result.stdout
    table = {(row["model"], int(row["length"])): row for row in read_rows("results/exp/profile.csv")}
    exponents = [float(table[model, 64]["state_bytes_exponent"]) for model in ("lstm", "attention", "ntm")]
    assert exponents == pytest.approx([0, 1, 1], abs=0.06)
    assert int(table["lstm", 16]["state_bytes"]) == 2 * 64 * 4
    assert int(table["ntm", 16]["state_bytes"]) == (40 * (12 + 2) + 12) * 4
    assert all(float(row[key]) > 0 for row in table.values() for key in ("train_bytes", "train_ms", "infer_ms"))


def test_profile_uses_the_batch_size_and_lengths_of_the_spec():
    costs = rnnbench.profile({"model": "gru", "task": "copy", "train": {"lengths": [3, 5], "batch": 7, "steps": 1}})
    assert [(cost.length, cost.batch) for cost in costs] == [(3, 7), (5, 7)]


@pytest.mark.parametrize("loop", [False, "auto"])
@pytest.mark.integration
def test_dot_attention_stores_each_past_state_once(loop):
    spec = {"model": {"name": "attention", "hidden": 64}, "task": "next_word", "train": {"batch": 4, "compile": loop}}
    short, long = rnnbench.profile(spec, lengths=[120, 240])
    once_for_each_later_step = 4 * long.state_bytes * 240 / 2
    assert long.train_bytes < once_for_each_later_step / 5 and long.train_bytes < 2.4 * short.train_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.integration
def test_the_peak_agrees_with_the_operating_system():
    script = """
import re, rnnbench.api.experiments as api
from pathlib import Path
from rnnbench.analysis.profiling import CostMeter
def read_kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
spec = {"model": {"name": "ntm", "slots": 1000, "width": 64}, "task": "copy", "train": {"batch": 16, "compile": False}}
setup = api.plan_run(spec).trials[0].load_setup()
meter = CostMeter(setup.build_network(), setup.train, api.SILENT)
meter.run_update(1)
before = read_kilobytes("VmRSS")
meter.run_update(30)
print(1024 * (read_kilobytes("VmHWM") - before), meter.measure_train_bytes(30))
"""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that malloc holds only what torch asked for
    expected, actual = map(
        int, subprocess.check_output([sys.executable, "-c", script], text=True, env=environment).split()
    )
    assert actual > 4e8 and actual == pytest.approx(expected, rel=0.05)
