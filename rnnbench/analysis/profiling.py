"""Measure a model's time and memory at each length. Memory is measured in the allocator, for any model."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from statistics import median
from time import perf_counter

import torch
from torch.profiler import ProfilerActivity, profile

from rnnbench.analysis.flops import count_flops_per_token
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch, Task
from rnnbench.errors import Diverged
from rnnbench.evaluation.state_size import StateSize
from rnnbench.evaluation.windows import Inference
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.devices import use_torch_settings
from rnnbench.execution.eager import Executor
from rnnbench.execution.memory import get_free_memory, is_out_of_memory
from rnnbench.network import Network
from rnnbench.report.costs import Cost
from rnnbench.runner.configs import ResolvedConfig, iter_runnable_configs
from rnnbench.runner.watch import SILENT, Watcher
from rnnbench.spec.architecture import format_architecture
from rnnbench.spec.identity import build_settings
from rnnbench.spec.schema import Train
from rnnbench.spec.settings import CODE, build_labels, group_by_key
from rnnbench.training.background import run_interruptibly
from rnnbench.training.device import select_device
from rnnbench.training.executors import set_executor
from rnnbench.training.memory_estimate import estimate_memory, extrapolate_bytes
from rnnbench.training.monitor import Monitor
from rnnbench.training.update import Updater

MAX_LENGTH_COUNT = 20
TIMING_SECONDS = 0.25
MIN_PROBED_LENGTH = 128
"""From this length on, shorter probes first check that training fits in memory."""


def measure_peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Return the peak of the bytes that `work` allocates on `device` through torch's allocator."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler otherwise logs to standard error
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=False) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = [
        (event.start_ns(), event.nbytes())
        for event in events
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    ]
    return int(max(accumulate((change for _, change in sorted(changes, key=lambda change: change[0])), initial=0)))


def measure_milliseconds(work: Callable[[], object]) -> float:
    """Return the median time of `work` over `TIMING_SECONDS`, in milliseconds. Fast `work` runs at least 3 times."""
    times: list[float] = []
    while sum(times) < (TIMING_SECONDS if len(times) >= 3 else 8 * TIMING_SECONDS):
        start_time = perf_counter()
        work()
        times.append(perf_counter() - start_time)
    return round(1000 * median(times), 3)


def _get_free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else get_free_memory()


@contextmanager
def _skip_on_failure(description: str, watcher: Watcher) -> Iterator[None]:
    """Context manager that reports divergence or an allocation failure as a note, and suppresses it."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, Diverged) or is_out_of_memory(error)):
            raise
        reason = str(error) if isinstance(error, Diverged | MemoryError) else ""
        watcher.show_note(f"{description} was not measured: {reason or 'there is not enough memory'}.")


@contextmanager
def _use_calling_thread(executor: Executor) -> Iterator[None]:
    """Run compiled loops without their thread pool, whose allocations PyTorch's profiler does not record."""
    if not isinstance(executor, CompilingExecutor):
        yield
        return
    thread_count, executor.threads = executor.threads, 1
    try:
        yield
    finally:
        executor.threads = thread_count


class CostMeter:
    """Measures one network. Training and inference read the same batch, which is generated before either is timed."""

    def __init__(self, network: Network, train: Train, watcher: Watcher) -> None:
        self.network, self.batch = network, train.batch
        set_executor(network, train, note=watcher.show_note)
        # Complete updates, optimiser included, but too small to change what is measured.
        self.updater = Updater(network, train, 0, lr_scale=1e-10)
        self.get_batch = lru_cache(maxsize=1)(self._draw_batch)

    def _draw_batch(self, length: int) -> Batch:
        """Sample a batch with `Task.draw`, since `training_batch` may return examples shorter than `length`."""
        return self.network.task.draw(self.batch, length, stream("profile")).to(self.network.device)

    def run_update(self, length: int) -> None:
        self.network.train()
        self.updater.train_on_batch(1, self.get_batch(length))
        self.updater.zero_gradients()
        if self.network.device.type != "cpu":
            torch.accelerator.synchronize(self.network.device)

    def measure_train_bytes(self, length: int) -> int:
        self.get_batch(length)  # the task's temporary tensors are not part of the model's peak
        # A compiled update reuses its memory, and takes only some models and lengths.
        compiled, self.updater.compiled = self.updater.compiled, None
        try:
            if compiled:
                self.run_update(length)  # compiles and audits the cells
            with _use_calling_thread(self.network.executor):
                return measure_peak_bytes(partial(self.run_update, length), self.network.device)
        finally:
            self.updater.compiled = compiled

    def require_training_memory(self, length: int) -> None:
        """Raise MemoryError if the peak, extrapolated from `length` / 8 and `length` / 4, exceeds the limit."""
        if length < MIN_PROBED_LENGTH or any(map(self.network.task.refusal, [length // 8, length // 4])):
            return
        self.require_training_memory(length // 4)  # the probe must fit too
        peaks = {}
        for probe_length in (length // 8, length // 4):
            self.run_update(probe_length)  # the first call may compile and audit the cell
            peaks[probe_length] = self.measure_train_bytes(probe_length)
        if (estimate := extrapolate_bytes(peaks, length)) > 0.7 * _get_free_bytes(self.network.device):
            raise MemoryError(f"length {length} needs an estimated {estimate / 1e9:.0f} GB; try a smaller train.batch")

    def measure_length(self, cost: Cost, length: int, watcher: Watcher) -> None:
        """Set the fields of `cost` by measuring a batch sampled at `length`."""
        for action, measure in (
            ("Running", self.measure_inference),
            ("Training", self.measure_training),
            ("Without recomputation, training", self.measure_peak_without_recomputation),
        ):
            with _skip_on_failure(f"{action} {cost.label} at length {cost.length}", watcher):
                _run_in_background(measure, cost, length)

    def measure_training(self, cost: Cost, length: int) -> None:
        executor = self.network.executor
        self.require_training_memory(length)
        executor.used_methods.clear()
        executor.recomputed = False
        self.run_update(length)
        cost.train_ms = measure_milliseconds(partial(self.run_update, length))
        cost.compiled_update = "compiled_update" in executor.used_methods
        cost.train_bytes = self.measure_train_bytes(length)
        cost.compiled, cost.fused = "compiled" in executor.used_methods, "fused" in executor.used_methods
        cost.recomputed = executor.recomputed
        cost.data_ms = measure_milliseconds(partial(self.updater.draw_batch, 1, length))

    def measure_peak_without_recomputation(self, cost: Cost, length: int) -> None:
        if not cost.recomputed:
            cost.no_recompute_train_bytes = cost.train_bytes
            return
        self.network.executor.may_recompute = False
        try:
            self.require_training_memory(length)
            cost.no_recompute_train_bytes = self.measure_train_bytes(length)
        finally:
            self.network.executor.may_recompute = True

    @torch.no_grad()
    def measure_inference(self, cost: Cost, length: int) -> None:
        network, batch = self.network.eval(), self.get_batch(length)
        if _ignores_length(network.task):
            cost.length = int(network.task.input_lengths(batch).max())
        network.executor.used_methods.clear()
        inference = Inference(network, batch, stream("profile")).finish()
        cost.infer_compiled = "compiled" in network.executor.used_methods
        cost.state_bytes = StateSize(network).add(batch, inference.output).bytes
        cost.serial_steps = inference.serial_steps
        cost.infer_ms = measure_milliseconds(lambda: Inference(network, batch, stream("profile")).finish())


def _measure_flops(cost: Cost, cpu_network: Network, meter: CostMeter, length: int) -> None:
    cost.flops_per_token = round(count_flops_per_token(cpu_network, meter.get_batch(length).to(cpu_network.device)), 2)


def _ignores_length(task: Task) -> bool:
    """Return whether `task` samples stored examples regardless of the requested length."""
    return not task.any_length and not task.streams


def _run_in_background(work: Callable[..., None], *arguments: object) -> None:
    """Call `work` in another thread, so that Ctrl-C does not wait for a kernel to finish."""
    run_interruptibly(lambda _: work(*arguments), Monitor())


def _select_lengths(lengths: Sequence[int]) -> list[int]:
    """Return `lengths`, or only their ends and powers of two if there are more than `MAX_LENGTH_COUNT`."""
    if len(lengths) <= MAX_LENGTH_COUNT:
        return list(lengths)
    return [n for n in lengths if n in (lengths[0], lengths[-1]) or n.bit_count() == 1]


def measure_costs(cases: Sequence[ResolvedConfig], every_length: bool, watcher: Watcher) -> Iterator[Cost]:
    """Yield the costs at each training length. Configurations differing only in `train` options are measured once."""

    def get_cost_settings(case: ResolvedConfig) -> dict[str, object]:
        settings, train_keys = build_settings(case.setup), ("train.batch", "train.optimizer")
        settings = {key: value for key, value in settings.items() if not key.startswith("train.") or key in train_keys}
        return settings | {f"train.{key}": getattr(case.setup.train, key) for key in ("threads", "device", "compile")}

    # The profiler prints an error if its first use is in another thread than the one that imported it.
    measure_peak_bytes(lambda: None, torch.device("cpu"))
    skipped: list[str] = []
    groups = group_by_key((case for case, _ in iter_runnable_configs(cases, skipped)), get_cost_settings)
    for reason in skipped:
        watcher.show_note(f"Skipped: {reason}")
    names = [group[0].point.variant or format_architecture(group[0].setup.dump_spec()["model"]) for group in groups]
    group_labels = build_labels(names, [get_cost_settings(group[0]) for group in groups])
    for group, label in zip(groups, group_labels, strict=True):
        setup, code = group[0].setup, build_settings(group[0].setup).get(CODE)
        group[0].validate_environment()
        lengths = sorted({length for case in group for length in case.setup.train.lengths})
        forward_only = setup.eval.model_copy(update={"lengths": lengths, "samples": setup.train.batch, "slots": None})
        with use_torch_settings():
            estimate_memory(setup.build_network(), replace(setup, eval=forward_only), trains=False)
            meter = CostMeter(setup.build_network().to(select_device(setup)), setup.train, watcher)
            cpu_network = setup.build_network(task=meter.network.task)  # other devices have other kernels
            if _ignores_length(meter.network.task):
                lengths = lengths[:1]
            with _skip_on_failure("The first update", SILENT):
                _run_in_background(meter.run_update, lengths[0])  # the optimiser creates its state
            for length in lengths if every_length else _select_lengths(lengths):
                watcher.show_note(f"Measuring {label} at length {length}")
                cost = Cost(
                    model=setup.model.name,
                    label=label,
                    task=setup.task.name,
                    length=length,
                    length_unit=meter.network.task.length_unit,
                    batch=setup.train.batch,
                    parameters=meter.network.count_parameters(),
                    code=code,
                )
                meter.measure_length(cost, length, watcher)
                with _skip_on_failure(f"The FLOP count of {label} at length {cost.length}", watcher):
                    _run_in_background(_measure_flops, cost, cpu_network, meter, length)
                yield cost
