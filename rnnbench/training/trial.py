"""A trial is a resumable function of a resolved spec and a directory. It does not print, so any worker can run it."""

import platform
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import torch
from filelock import Timeout

from rnnbench.errors import Diverged, InputError
from rnnbench.execution.devices import use_torch_settings
from rnnbench.network import Network
from rnnbench.origins import Origin, Trust
from rnnbench.spec.identity import hash_weights
from rnnbench.spec.resolve import read_setup
from rnnbench.spec.revisions import require_same_code
from rnnbench.spec.settings import INIT_FROM, NEW_WEIGHTS, flatten_keys, has_same_values
from rnnbench.spec.setup import Setup
from rnnbench.spec.text import dump_spec
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.store.files import CHECKPOINT, LOCK, METRICS, RESULT, SPEC, remove_partial_files, write_atomically
from rnnbench.store.locks import hold_lock
from rnnbench.store.log import Log
from rnnbench.store.result import Result, TrialPlan, read_result
from rnnbench.training.background import run_interruptibly
from rnnbench.training.device import select_device
from rnnbench.training.executors import set_executor, should_compile
from rnnbench.training.failures import explain_error
from rnnbench.training.input_files import require_same_data
from rnnbench.training.memory_estimate import estimate_memory
from rnnbench.training.monitor import Monitor, Progress, Stopped
from rnnbench.training.schedule import get_admitted_length
from rnnbench.training.testing import add_scores
from rnnbench.training.trainer import AuditFailed, Trainer, extend_checkpoint
from rnnbench.training.transfer import EMBEDDING_WEIGHT, load_parent_weights
from rnnbench.training.weights import load_weights

MAX_CURVE_POINTS = 200
TEST_SECTIONS = ("model", "task", "eval")
VERSIONS = {"rnnbench": version("rnnbench"), "torch": str(torch.__version__), "python": platform.python_version()}


@dataclass(frozen=True)
class Job:
    """A unit of work on one trial directory. It is picklable, so it can be sent to another process or machine."""

    directory: Path
    planned: TrialPlan
    sources: Mapping[str, bytes] = field(default_factory=dict)
    """The plug-in files, by name."""
    footprint: float | None = field(default=None, kw_only=True)
    """A lower bound on its memory in bytes, or None if that has not been estimated."""

    def run(self, monitor: Monitor) -> Result:
        raise NotImplementedError

    def record_failure(self, reason: str) -> Result:
        """Return the result of a job that could not finish `run`, for `reason`."""
        return self.planned.to_result("failed", reason)

    def write_sources(self) -> None:
        for name, source in self.sources.items():
            write_atomically(self.directory / name, source)

    def load_setup(self) -> Setup:
        """Return the configuration, with plug-ins imported from their copies in `directory`."""
        return read_setup(self.planned.spec, Origin(str(self.directory / SPEC), self.directory, trust=Trust.VERIFIED))

    def check_memory(self, setup: Setup, training: bool) -> None:
        if self.footprint is None:
            estimate_memory(setup.build_network(), setup, training)


@contextmanager
def record_status(result: Result) -> Iterator[None]:
    """Context manager that sets `result.status` and `result.error` from the exception of its block, if any."""
    try:
        yield
        result.status = "done"
    except Stopped:
        result.status = "interrupted"
    except Exception as error:
        result.status, result.error = "failed", explain_error(error) or traceback.format_exc().rstrip()


@dataclass(frozen=True)
class Trial(Job):
    shorter: Path | None = None
    """The directory of a trial with a smaller budget, which this one continues."""
    result_name: ClassVar[str] = RESULT

    def has_checkpoint(self) -> bool:
        return (self.directory / CHECKPOINT).exists()

    def read_stored_result(self) -> Result | None:
        return read_result(path) if (path := self.directory / self.result_name).is_file() else None

    def read_trained_result(self) -> Result | None:
        """Return the stored result if its status is `done`, regardless of its test options."""
        return stored if (stored := self.read_stored_result()) and stored.status == "done" else None

    def read_final_result(self) -> Result | None:
        """Return the stored result if it is `done` and has the planned test options and data paths."""
        stored, spec = self.read_trained_result(), self.planned.spec
        if stored is None or stored.spec["eval"].get("up_to") != spec["eval"].get("up_to"):
            return None
        matches = (has_same_values(flatten_keys(stored.spec[key]), flatten_keys(spec[key])) for key in TEST_SECTIONS)
        return stored if all(matches) else None

    def run(self, monitor: Monitor) -> Result:
        result = self.planned.to_result("running")
        result.versions = VERSIONS
        with ExitStack() as stack:
            # A `done` result is only replaced by another `done` result.
            is_replaceable = False
            with record_status(result):
                self._acquire_lock(stack, monitor)
                if final_result := self.read_final_result():
                    return final_result
                is_replaceable, result.began = not self.read_trained_result(), self._get_start_time()
                remove_partial_files(self.directory)
                self.write_sources()
                if is_replaceable:
                    self._save_result(result)
                try:
                    self._train_and_test(result, monitor)
                except AuditFailed:
                    # The first mismatch may precede this audit, so only step 0 is known to match the eager loop.
                    monitor.note(f"{result.trial} failed the audit of its compiled code, and restarts eagerly.")
                    stored = Checkpoint.load(self.directory)
                    initial = Checkpoint(stored.device, stored.threads, audit_failed=True, reads_progress=False)
                    initial.save(self.directory)
                    self._train_and_test(result, monitor)
            for name in self.sources if result.error else ():  # name the user's file, not this copy
                result.error = str(result.error).replace(str(self.directory / name), name)
            if is_replaceable or result.status == "done":
                try:
                    self._save_result(result)
                except OSError as error:
                    result.status, result.error = "failed", result.error or explain_error(error)
        return result

    def record_failure(self, reason: str) -> Result:
        result = super().record_failure(reason)
        with suppress(InputError, OSError), hold_lock(self.directory / LOCK, timeout=0):
            if not self.read_trained_result():
                result.began = self._get_start_time()
                result.save(self.directory, self.result_name)
        return result

    def _get_start_time(self) -> float:
        return stored.began if (stored := self.read_stored_result()) else time.time()

    def _acquire_lock(self, stack: ExitStack, monitor: Monitor) -> None:
        """Wait for the lock on `directory`, and add it to `stack`. Raise `Stopped` if `monitor` requests a stop."""
        self.directory.mkdir(parents=True, exist_ok=True)
        while True:
            monitor.raise_if_stopping()
            try:
                return stack.enter_context(hold_lock(self.directory / LOCK, timeout=0.2))
            except Timeout:
                monitor.report(Progress("waiting for another command"))

    def _save_result(self, result: Result) -> None:
        write_atomically(self.directory / SPEC, dump_spec(result.spec))
        result.save(self.directory, self.result_name)

    def _train_and_test(self, result: Result, monitor: Monitor) -> None:
        setup = self.load_setup()
        require_same_code(setup, self.planned.settings)
        require_same_data(setup, self.planned.settings)
        resumed = Checkpoint.load(self.directory) if self.has_checkpoint() else self._copy_shorter_trial(setup)
        device = select_device(setup, monitor.worker_index, resumed.device if resumed else None)
        state = resumed or Checkpoint(device.type, setup.train.threads, reads_progress=False)
        state.device = result.device = device.type
        result.threads = state.threads
        overrides = {"threads": state.threads, "compile": False if state.audit_failed else setup.train.compile}
        setup = replace(setup, train=setup.train.model_copy(update=overrides))
        if not resumed or (setup.train.compile != "auto" and not state.finished):
            state.compile_from = 1 if should_compile(setup.train) else None
        with use_torch_settings():
            self.check_memory(setup, training=not state.finished)
            try:
                if not state.finished:
                    self._run_training(setup, state, device, monitor)
            except Diverged as error:
                raise Diverged(f"{error}. The last valid checkpoint is kept. Try a lower train.lr.") from None
            finally:
                result.steps, result.best_step, result.train_seconds = state.step, state.best_step, state.seconds
                result.admitted = get_admitted_length(setup.train, state, state.best_step)
                result.admissions, result.tokens = state.admissions, state.tokens
                result.validation = state.best_score
                result.validation_loss = None if state.best_score is None else state.best_loss
                result.compiled, result.compiled_from = state.compiled, state.compile_from if state.compiled else None
                result.train_seconds_per_token = state.update_seconds / state.tokens if state.tokens else None
                result.continued_from = state.continued_from
                result.curve = state.curve[:: -(len(state.curve) // MAX_CURVE_POINTS + 1)][::-1]
            monitor.raise_if_stopping()
            require_same_data(setup, self.planned.settings)
            self._run_test(result, setup, state, device, monitor)

    def _run_test(
        self, result: Result, setup: Setup, state: Checkpoint, device: torch.device, monitor: Monitor
    ) -> None:
        tested = result.model_copy()
        run_interruptibly(partial(add_scores, tested, setup, state, device, {}, verifies_rebuild=True), monitor)
        require_same_data(setup, self.planned.settings)  # no score on edited data is stored
        result.scores, result.searches, result.infer_ms = tested.scores, tested.searches, tested.infer_ms

    def _copy_shorter_trial(self, setup: Setup) -> Checkpoint | None:
        """Copy the log and checkpoint of `shorter`, and return the checkpoint. Return None if there is none."""
        if not (self.shorter and (self.shorter / CHECKPOINT).exists()):
            return None
        state = extend_checkpoint(Checkpoint.load(self.shorter), setup.train)
        with closing(Log(self.directory, self.planned, None, 0)) as log:
            log.copy_from(self.shorter, state.curve[-1][0] if state.curve else 0)
            state.log_bytes = log.flush()
        state.save(self.directory)
        return state

    def _run_training(self, setup: Setup, state: Checkpoint, device: torch.device, monitor: Monitor) -> None:
        network = setup.build_network(self.planned.seed)
        if (source := setup.train.init_from) and not state.weights:
            checkpoint = Checkpoint.load(source)
            if hash_weights(checkpoint.best_weights) != self.planned.settings[INIT_FROM]:
                raise InputError(f"train.init_from={source} changed after this command started. Run it again.")
            if EMBEDDING_WEIGHT in (new_names := self.planned.settings.get(NEW_WEIGHTS, [])):
                network.initialize_embedding(self.planned.seed)
            load_parent_weights(network, checkpoint, source, new_names)
        elif not state.weights:
            network.initialize_embedding(self.planned.seed)
        require_same_data(setup, self.planned.settings)  # the files have been read by now
        with closing(Log(self.directory, self.planned, state.step if state.weights else None, state.log_bytes)) as log:
            if log.has_gap:
                monitor.note(f"{self.directory / METRICS} is truncated and lacks some steps. Training is unaffected.")
            set_executor(network.to(device), setup.train, bool(state.compile_from), monitor.note)
            parent = self.planned.settings.get(INIT_FROM)
            Trainer(network, setup.train, self.planned.seed, state, self.directory, log, monitor, parent).run()


@dataclass(frozen=True)
class Retest(Job):
    """Test a trial's best weights under another spec, without writing to its directory."""

    planned: Result
    """The stored result, with the new spec and without scores."""
    changes: Mapping[str, Any] = field(default_factory=dict)

    def load_network(self) -> Network:
        """Return the network with the trial's best weights, on the CPU and in evaluation mode."""
        with use_torch_settings():
            network = self.load_setup().build_network(self.planned.seed)
            return load_weights(network, Checkpoint.load(self.directory).best_weights, self.directory).eval()

    def run(self, monitor: Monitor) -> Result:
        result = self.planned.model_copy(deep=True)
        with record_status(result):
            setup, state = self.load_setup(), Checkpoint.load(self.directory)
            device = select_device(setup, monitor.worker_index, state.device)
            with use_torch_settings():
                self.check_memory(setup, training=False)
                run_interruptibly(partial(add_scores, result, setup, state, device, {**self.changes}), monitor)
        return result
