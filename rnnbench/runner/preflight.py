"""Before a plug-in trains, run the checks for errors that would invalidate its scores."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rnnbench.checks.plugin_network import has_plugin_model, iter_preflight_errors
from rnnbench.errors import InputError, Interrupted
from rnnbench.execution.devices import use_torch_settings
from rnnbench.runner.execute import execute_jobs
from rnnbench.runner.watch import SILENT
from rnnbench.spec.architecture import format_architecture
from rnnbench.spec.settings import CODE, group_by_key
from rnnbench.spec.setup import Setup
from rnnbench.store.result import Result
from rnnbench.training.background import run_interruptibly
from rnnbench.training.memory_estimate import estimate_memory
from rnnbench.training.monitor import Monitor
from rnnbench.training.trial import Job, Trial


def _find_error(setup: Setup, monitor: Monitor) -> str | None:
    estimate_memory(setup.build_network(), setup)  # raises if the batches exceed the memory, which the trial reports
    return next((message for message in iter_preflight_errors(setup) if message or monitor.stopping()), None)


class Preflight(Job):
    """A job that fails only if a check fails. The trial reports the plug-in's exceptions and crashes."""

    def run(self, monitor: Monitor) -> Result:
        error = None
        with TemporaryDirectory() as directory, use_torch_settings(), suppress(Exception):
            job = replace(self, directory=Path(directory))
            job.write_sources()
            if has_plugin_model(setup := job.load_setup()):
                error = run_interruptibly(partial(_find_error, setup), monitor)
        return self.planned.to_result("interrupted" if monitor.stopping() else "failed" if error else "done", error)

    def record_failure(self, reason: str) -> Result:
        return self.planned.to_result("done")


def _get_checked_options(trial: Trial) -> object:
    spec, code_digest = trial.planned.spec, trial.planned.settings[CODE]  # two files may have one name
    sizes = [spec["train"][key] for key in ("lengths", "batch", "validate")]
    return [spec["model"], spec["task"], sizes, spec["eval"], code_digest]


def check_plugins(trials: Sequence[Trial], workers: int | None, scheduler: str | None) -> None:
    """Raise `InputError` if a plug-in of `trials` fails a check. Use worker processes if the trials use them."""
    groups = group_by_key((trial for trial in trials if trial.sources), _get_checked_options)
    jobs = [Preflight(trial.directory, trial.planned, trial.sources) for trial, *_ in groups]
    if workers is None and len(jobs) == 1 and (scheduler or len(trials) > 1):
        workers = 1
    results, interrupted = execute_jobs(jobs, workers, None, SILENT)
    if interrupted:
        raise Interrupted("Nothing was trained.")
    if failed := [result for result in results if result.status == "failed"]:
        messages = (
            f"{format_architecture(result.spec['model'])} on {result.task} would give false scores: {result.error}."
            for result in failed
        )
        raise InputError("\n".join(dict.fromkeys(messages)))
