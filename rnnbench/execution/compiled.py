"""The executor that compiles. Its choices depend on sizes and never on a clock, so that runs repeat."""

import math
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import checkpoint

from rnnbench.compiler.backend import RunOptions
from rnnbench.compiler.errors import OutOfRange, Unsupported
from rnnbench.execution.attributes import AttributeFingerprint, snapshot_side_effects
from rnnbench.execution.audit import audit_cell
from rnnbench.execution.eager import Executor, Inputs, Run, find_forward_hook, run_checked_step, run_eager_loop
from rnnbench.states import tensors_in

if TYPE_CHECKING:
    from rnnbench.cell import Cell
    from rnnbench.compiler.backend import Backend
    from rnnbench.execution.cell_scan import CellScan

NoteCallback = Callable[[str], None]
MIN_COMPILED_STEPS = 200
"""The sequence length from which a single run amortizes compilation."""
MAX_VARIANTS = 4
"""The most traces of one cell, such as for training and evaluation, with and without feedback."""
MIN_CHECKPOINTED_BYTES = 256 * 2**20
"""The total size of the states from which the eager loop uses activation checkpointing."""


def is_cuda_emulated() -> bool:
    """Return whether cells on the CPU run the CUDA kernels in the emulator."""
    return os.environ.get("RNNBENCH_CUDA_EMULATION") == "1"


def select_backend(x: torch.Tensor, weight_count: int) -> "Backend":
    """Return the back end for the batch `x`, on the CPU or on a CUDA device. May raise Unsupported."""
    # Imported here, so that a run that compiles nothing does not load LLVM.
    if x.is_cuda or is_cuda_emulated():
        from rnnbench.compiler.cuda.backend import CudaBackend, get_device_backend

        return get_device_backend(x.device.index) if x.is_cuda else CudaBackend()
    from rnnbench.compiler.cpu.backend import CpuBackend

    return CpuBackend.for_batch(len(x), weight_count)


class CompilingExecutor(Executor):
    """It compiles `always`, or only for long sequences. It calls `note` for each cell that it cannot compile.

    It compiles for a GPU only if `allows_cuda`.
    """

    def __init__(
        self,
        always: bool = True,
        threads: int = 1,
        note: NoteCallback = lambda message: None,
        allows_cuda: bool = False,
    ) -> None:
        super().__init__()
        self.always, self.threads, self.note, self.allows_cuda = always, threads, note, allows_cuda
        self._scans: dict[Cell, dict[Any, CellScan]] = {}
        self._unsupported: dict[tuple[Cell, bool], str] = {}
        """The reason, by cell and `training` flag."""
        self._noted: set[Cell] = set()
        self.audited: set[Any] = set()
        """Keys of the compiled code that has passed an audit since the latest request."""

    def request_audit(self) -> None:
        self.audited.clear()

    def can_recompute(self, cell: "Cell") -> bool:
        return self.may_recompute and (cell.gains_by_compiling or not cell.defines("fused"))

    def get_run_options(self) -> RunOptions:
        return RunOptions(self.threads, self.may_recompute)

    def _should_compile(self, cell: "Cell", inputs: Inputs) -> bool:
        batch_size, step_count, _ = inputs.x.shape
        if not (self.always or step_count >= MIN_COMPILED_STEPS) or (cell, cell.training) in self._unsupported:
            return False
        has_backend = inputs.x.is_cpu or (inputs.x.is_cuda and self.allows_cuda)
        if not has_backend or inputs.x.dtype != torch.float32 or not cell.gains_by_compiling:
            return False
        return inputs.feed is not None or not cell.fused_is_faster(batch_size)

    def run_if_compiled(self, cell: "Cell", inputs: Inputs, state: Any) -> Run | None:
        if not self._should_compile(cell, inputs):
            return None
        try:
            if hook := find_forward_hook(cell):
                raise Unsupported(f"{hook}; for weight_norm or spectral_norm, use torch.nn.utils.parametrizations")
            run = self._run_compiled(cell, inputs, state)
            self._audit_if_due(cell, inputs, state)
        except OutOfRange:  # only this batch runs eagerly
            return None
        except Unsupported as error:
            self._unsupported[cell, cell.training] = str(error)
            return None
        self.used_methods.add("compiled")
        return run

    def run(self, cell: "Cell", inputs: Inputs, state: Any) -> Run:
        if run := self.run_if_compiled(cell, inputs, state):
            return run
        run = super().run(cell, inputs, state)  # an error in the cell itself is raised here, and needs no note
        if cell not in self._noted and (reason := self._unsupported.get((cell, cell.training))):
            self._noted.add(cell)
            self.note(f"{type(cell).__name__} runs in the eager loop, not compiled: {reason}.")
        return run

    def run_audit(self, find_mismatch: Callable[[], str | None]) -> None:
        """Call `find_mismatch` with the clock stopped. If it returns a mismatch, record it and raise Unsupported."""
        start_time, recomputed = self.read_clock(), self.recomputed
        mismatch = find_mismatch()
        self.audit_seconds += self.read_clock() - start_time
        self.recomputed = recomputed
        if mismatch:
            self.mismatch = self.mismatch or mismatch
            raise Unsupported(f"{mismatch}; its step may read a Python value that changes, or depend on the batch")

    def _audit_if_due(self, cell: "Cell", inputs: Inputs, state: Any) -> None:
        """Raise Unsupported if the eager loop disagrees. Each mode and magnitude of batch is audited once."""
        batch_size, step_count, _ = inputs.x.shape
        step_magnitude = None if torch.is_grad_enabled() else step_count.bit_length()
        if (key := (cell, cell.training, batch_size.bit_length(), step_magnitude)) not in self.audited:
            self.run_audit(lambda: audit_cell(cell, inputs, state, self._run_compiled))
            self.audited.add(key)

    def _get_scan(self, cell: "Cell", inputs: Inputs, state: Any) -> "CellScan":
        from rnnbench.execution.cell_scan import CellScan, get_static_values

        variants = self._scans.setdefault(cell, {})
        key = AttributeFingerprint(cell), get_static_values(state), inputs.feed, inputs.noise is None
        if key not in variants:
            if len(variants) == MAX_VARIANTS:
                raise Unsupported("its attributes keep changing; keep what changes in the state, as a tensor")
            variants[key] = CellScan(cell, inputs, state)
        return variants[key]

    @contextmanager
    def guard_compilation(self) -> Iterator[None]:
        """Context manager that adds its duration to `compile_seconds`, and converts any error to Unsupported."""
        start_time = perf_counter()
        try:
            yield
        except Unsupported:
            raise
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            if any(frame.f_code is run_checked_step.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
                raise Unsupported(f"its step fails when it is traced on one or two examples ({summary})") from None
            raise Unsupported(f"an internal error occurred in rnnbench's compiler ({summary})") from None
        finally:
            self.compile_seconds += max(0, perf_counter() - start_time - 1e-3)  # a cache look-up is part of the call

    def _run_compiled(self, cell: "Cell", inputs: Inputs, state: Any) -> Run:

        with self.guard_compilation():
            scan = self._get_scan(cell, inputs, state)
            backend = select_backend(inputs.x, scan.weight_count)
        tensors: Any
        (sequences, tensors), segments = scan.flatten_arguments(inputs, state), []
        options = self.get_run_options()
        while True:
            with self.guard_compilation():
                segment = scan.prepare_segment(sequences, tensors, backend)
            outputs, tensors, recomputes = scan.run_segment(segment, sequences, tensors, options)
            self.recomputed |= recomputes
            segments.append(outputs)
            if (step_count := outputs[0].shape[1]) == sequences[0].shape[1]:
                break
            sequences = [sequence[:, step_count:] for sequence in sequences]
        features, *scalars = (
            outputs if len(segments) == 1 else (torch.cat(parts, 1) for parts in zip(*segments, strict=True))
        )
        return Run(features, scan.unflatten_state(tensors), dict(zip(scan.scalar_names, scalars, strict=True)))

    def run_loop(self, cell: "Cell", inputs: Inputs, state: Any) -> Run:
        """Run the eager loop. A long sequence is checkpointed, so that memory grows with the root of its length."""
        step_count, shapes = inputs.x.shape[1], _list_shapes(state)
        total_bytes = step_count * sum(tensor.nbytes for tensor in tensors_in(state))
        if total_bytes < MIN_CHECKPOINTED_BYTES or not self.may_recompute or inputs.feed or not torch.is_grad_enabled():
            return run_eager_loop(cell, inputs, state)
        x, segment_length, snapshot = inputs.append_noise(), math.isqrt(step_count), snapshot_side_effects(cell)
        runs = [run_eager_loop(cell, Inputs(x[:, :segment_length]), state)]
        is_pure = snapshot_side_effects(cell) == snapshot
        for start in range(segment_length, step_count, segment_length):
            state = runs[-1].state
            if not is_pure or _list_shapes(state) != shapes:  # a history holds every step anyway
                runs.append(run_eager_loop(cell, Inputs(x[:, start:]), state))
                break
            self.recomputed = True
            segment = Inputs(x[:, start : start + segment_length])
            runs.append(checkpoint(run_eager_loop, cell, segment, state, use_reentrant=False))
        scalars = {name: torch.cat([run.scalars[name] for run in runs], 1) for name in runs[0].scalars}
        return Run(torch.cat([run.features for run in runs], 1), runs[-1].state, scalars)


def _list_shapes(state: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(state)]
