"""Device selection and memory limits. The CUDA API is mocked, so no GPU is needed."""

import errno
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rnnbench.api.experiments import plan_run
from rnnbench.execution import memory
from rnnbench.runner.configs import resolve_configs
from rnnbench.runner.execute import choose_worker_count
from rnnbench.spec.source import open_spec
from rnnbench.training.device import select_device
from rnnbench.training.failures import explain_error
from tests.helpers import TINY_SPEC, read_rows, run_cli, write_spec

LARGE_LSTM = {"name": "lstm", "hidden": 512}
LOOP = """
import torch
from rnnbench import Model, Output


class Loop(Model):
    def __init__(self, inputs, options):
        super().__init__(1)
        self.linear, self.table = torch.nn.Linear(inputs, 1), torch.nn.Parameter(torch.zeros(10**6))

    def forward(self, steps):
        return Output(torch.stack([self.linear(x) for x in steps.x.unbind(1)], 1))
"""


def build_setup(**sections):
    return resolve_configs(open_spec(TINY_SPEC | sections), [])[0].setup


@pytest.fixture
def gpus(monkeypatch):
    """Mock two GPUs, on which a computation raises `gpus.error` if that is set."""
    mock_state, ones = SimpleNamespace(error=None), torch.ones

    def create_ones(*size, device=None, **options):
        if mock_state.error and str(device).startswith("cuda"):
            raise mock_state.error
        return ones(*size, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", create_ones)
    return mock_state


@pytest.mark.parametrize(
    ("model", "device_type"),
    [
        ("lstm", "cpu"),
        ("transformer", "cpu"),
        (LARGE_LSTM, "cuda"),
        ({"name": "gru", "hidden": 600}, "cuda"),
        ({"name": "transformer", "hidden": 256, "layers": 2}, "cuda"),
        ({"name": "rnn", "hidden": 1000, "activation": "sigmoid"}, "cpu"),
        ({"name": "stack", "hidden": 512, "controller": "lstm"}, "cpu"),
        ("loop.py:Loop", "cpu"),
    ],
    ids=str,
)
def test_auto_selects_a_gpu_for_a_large_network_without_a_loop(gpus, model, device_type):
    Path("loop.py").write_text(LOOP)
    assert select_device(build_setup(model=model)).type == device_type


def test_gpus_are_assigned_round_robin_and_a_resumed_trial_keeps_its_device_type(gpus):
    setup = build_setup(model=LARGE_LSTM)
    assert [str(select_device(setup, worker_index)) for worker_index in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert select_device(setup, 1, earlier="cpu").type == "cpu"
    assert select_device(build_setup(), earlier="cuda").type == "cuda"


def test_unusable_gpu_is_not_selected(gpus):
    gpus.error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    setup = build_setup(model=LARGE_LSTM)
    assert select_device(setup).type == select_device(setup, earlier="cuda").type == "cpu"
    assert run_cli("run", write_spec(), "train.device=cuda").exit_code == 2


def test_by_default_no_two_trials_share_a_gpu(gpus, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setattr("rnnbench.runner.execute.get_memory_limit", lambda: 1e12)
    looping = {"name": "stack", "hidden": 512, "controller": "lstm"}
    specs = [{}, {"model": looping}, {"model": LARGE_LSTM}, {"train.device": "cuda"}]
    assert [choose_worker_count(plan_run(TINY_SPEC, overrides).trials) for overrides in specs] == [8, 8, 2, 2]


@pytest.mark.parametrize("model", ["lstm", "gru", "rnn"])
def test_plain_cells_call_the_fused_kernel_on_cuda(monkeypatch, model):
    cell, x = build_setup(model=model).build_network().model.cell, SimpleNamespace(device=torch.device("cuda"))
    monkeypatch.setattr(cell.layers[0], "fused", lambda x, state: ("features", state))
    assert cell.fused(x, ("state",)) == ("features", ("state",))


def test_ctc_is_computed_on_the_cpu_for_mps(monkeypatch):
    class OnMPS(torch.Tensor):
        device = torch.device("mps")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    task, ctc, devices = build_setup(task="unsegmented").task.build(), torch.nn.functional.ctc_loss, []
    monkeypatch.setattr("torch.nn.functional.ctc_loss", lambda x, *a, **k: devices.append(x.device) or ctc(x, *a, **k))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    outputs, targets = torch.zeros(1, 9, task.targets.size), torch.tensor([[1, 2]])
    assert task.targets.loss(outputs.as_subclass(OnMPS), targets).equal(task.targets.loss(outputs, targets))
    assert {device.type for device in devices} == {"cpu"}


@pytest.mark.parametrize(
    ("cgroups", "limits"),
    [
        ("0::/slurm/job_7/step_0/task_0", {"slurm/job_7/memory.max": 5000, "slurm/job_7/step_0/memory.max": "max"}),
        ("0::/", {"memory.max": 5000}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/other/memory.limit_in_bytes": 10,
                "memory/slurm/job_7/memory.limit_in_bytes": 5000,
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": 9000,
            },
        ),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 5000}),
    ],
    ids=["v2 under Slurm", "v2 in a container", "v1 under Slurm", "v1 in a container"],
)
def test_memory_limit_is_the_minimum_over_ancestor_cgroups(monkeypatch, cgroups, limits):
    for name, text in (limits | {"own": cgroups}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUP_FILE", Path("own"))
    monkeypatch.setattr(memory, "CGROUP_ROOT", Path())
    assert memory.get_memory_limit() == 5000


MEMORY_ERRORS = [
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 85684224 bytes."),
    RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB, other allocations: 1 MB, max allowed: 9.07 GB)."),
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
]


@pytest.mark.parametrize("error", MEMORY_ERRORS, ids=["Windows", "MPS", "CUDA", "system"])
def test_out_of_memory_error_is_explained_and_skips_only_that_profile_pass(monkeypatch, error):
    from rnnbench.network import Network

    assert "not enough memory" in explain_error(error) and explain_error(RuntimeError("invalid memory format")) is None
    forward = Network.forward

    def forward_with_limit(network, batch, *rest):
        if len(batch.inputs) == 4 and batch.inputs.shape[1] >= (5 if network.training else 9):
            raise error
        return forward(network, batch, *rest)

    monkeypatch.setattr(Network, "forward", forward_with_limit)
    monkeypatch.setattr("rnnbench.analysis.profiling.TIMING_SECONDS", 0.001)
    result = run_cli("profile", write_spec(), "--lengths", "2,5,9")
    assert result.exit_code == 0 and result.stderr.count("not measured") == 3
    measured = [(bool(row["infer_ms"]), bool(row["train_ms"])) for row in read_rows("results/exp/profile.csv")]
    assert measured == [(True, True), (True, False), (False, False)]


def test_chomsky_paper_slot_counts_cover_its_longest_test_length():
    setups = [case.setup for case in resolve_configs(open_spec("chomsky-paper"), [])]
    memories = [setup for setup in setups if setup.model.name in ("stack", "tape")]
    assert memories and all(
        setup.model.options.slots_for(setup.eval.lengths[-1]) >= setup.eval.lengths[-1] for setup in memories
    )
