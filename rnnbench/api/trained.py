"""`load`, `predict`, `show` and `probe`, which open a trained model."""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rnnbench.analysis import predict as prediction
from rnnbench.analysis.probe import probe_trial
from rnnbench.api.trial_selection import MAX_CONFIGS, list_configs, open_only_trial
from rnnbench.errors import InputError, Refused
from rnnbench.execution.devices import use_torch_settings
from rnnbench.formatting import Table
from rnnbench.network import Network
from rnnbench.report.aggregates import Group
from rnnbench.report.compare import refresh_report
from rnnbench.report.filtering import Where
from rnnbench.runner.retests import CODE_MISMATCH, plan_retests
from rnnbench.runner.watch import SILENT, Watcher
from rnnbench.store.files import (
    PICTURES,
    PROBE,
    RESULT,
    RESULTS,
    require_writable,
    validate_output_directory,
    write_plot,
)
from rnnbench.store.probes import Probe

MAX_PROBE_LENGTH = 10_000


def load(directory: str | Path, *, where: Where = (), trust_code: bool = False) -> Network:
    """Return the network of the first seed in `directory`, with its best weights, on the CPU in evaluation mode.

    `where` selects among its trials. `trust_code` allows plug-in code that this user has not trained or trusted
    before to run.
    """
    job = open_only_trial(directory, where, SILENT, trust_code)
    if job.changes.keys() - {"train.steps"}:
        warnings.warn(f"{job.planned.trial} {CODE_MISMATCH}.", stacklevel=2)
    return job.load_network()


def predict(
    directory: str | Path,
    text: str,
    *,
    where: Where = (),
    generate: int = 0,
    temperature: float = 1.0,
    seed: int = 0,
    watcher: Watcher = SILENT,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Return `output` and `target` for `text`, `likeliest` for a single answer, and `generated` if `generate` > 0."""
    job = open_only_trial(directory, where, watcher, trust_code)
    max_length = job.planned.get_max_length("trained")
    with use_torch_settings():
        return prediction.predict_from_text(job.load_network(), text, max_length, generate, temperature, seed)


def _list_trained_configs(
    directory: Path, where: Where, watcher: Watcher, trials: Collection[str] | None = None
) -> list[tuple[Group, Path]]:
    """Return up to `MAX_CONFIGS` results of `list_configs` that have validated weights, or else its first."""
    all_configs = list_configs(directory, where, watcher, trials)
    configs = [(group, path) for group, path in all_configs if group.validation_rank[0]] or all_configs[:1]
    if len(configs) > MAX_CONFIGS:
        watcher.show_note(f"Showing {MAX_CONFIGS} of {len(configs)} configurations. Select others with --where.")
    return configs[:MAX_CONFIGS]


def _refresh_experiment_report(directory: Path, watcher: Watcher) -> None:
    """Rebuild the report of the experiment that `directory` is or belongs to, if there is one."""
    experiment = directory.resolve().parent if (directory / RESULT).exists() else directory
    if (experiment / RESULTS).exists():
        watcher.show_note(f"Report: {refresh_report(experiment)}")


def show(
    directory: str | Path,
    *,
    where: Where = (),
    length: int | None = None,
    untrained: bool = False,
    out: str | Path | None = None,
    trials: Collection[str] | None = None,
    watcher: Watcher = SILENT,
    trust_code: bool = False,
) -> list[tuple[Table, list[Path]]]:
    """Plot one seed of each configuration in `directory`. Return the parameter table and plot files of each.

    `where` restricts the choice by settings, and `trials` by name. Several configurations also get one figure with all
    their gradients.
    """
    from rnnbench.analysis.show import overlay_gradients, show_trial  # matplotlib and scipy are slow to import

    directory, output_directory = Path(directory), validate_output_directory(out) if out else None
    configs = _list_trained_configs(directory, where, watcher, trials)
    outputs, jobs = [], {}
    for group, path in configs:
        require_writable(path, "Plots are saved in the trial directory, so copy it to a writable location.")
        watcher.show_note(f"Drawing {path.name}")
        jobs[group.label] = plan_retests(path, [], watcher, trust_code=trust_code)[0]
        plot_index = show_trial(jobs[group.label], group.label, length, untrained)
        files = [path / PICTURES / name for name in plot_index.titles]
        if output_directory:
            prefix = f"{path.resolve().name}-" if len(configs) > 1 else ""
            files = [write_plot(output_directory / f"{prefix}{file.name}", file.read_bytes()) for file in files]
        outputs.append((plot_index.table, files))
    if len(jobs) > 1:
        overlay = (output_directory or directory / PICTURES) / "gradients.png"
        write_plot(overlay, overlay_gradients(jobs, length, untrained))
        watcher.show_note(f"Gradients of all configurations: {overlay}")
    _refresh_experiment_report(directory, watcher)
    return outputs


def probe(
    directory: str | Path,
    *,
    where: Where = (),
    length: int | None = None,
    watcher: Watcher = SILENT,
    trust_code: bool = False,
) -> list[Probe]:
    """Return the `memory_curve` and shortest `failures` of one seed of each configuration in `directory`.

    Each is also saved in its trial directory, and added to the report. A configuration without a state is skipped.
    """
    if length is not None and not 1 <= length <= MAX_PROBE_LENGTH:
        raise InputError(f"--length must be from 1 to {MAX_PROBE_LENGTH:,}, got {length:,}.")
    probes, refusals = [], []
    for group, path in _list_trained_configs(Path(directory), where, watcher):
        require_writable(path, f"{PROBE} is saved in the trial directory, so copy it to a writable location.")
        watcher.show_note(f"Probing {path.name}")
        job = plan_retests(path, [], watcher, trust_code=trust_code)[0]
        try:
            probes.append(probe_trial(job, group.trained_name, group.task_title, length))
        except Refused as error:
            refusals.append(f"Cannot probe {group.label}: {error}")
        else:
            probes[-1].save(path)
    if not probes:
        raise InputError("\n".join(refusals))
    for refusal in refusals:
        watcher.show_note(refusal)
    _refresh_experiment_report(Path(directory), watcher)
    return probes
