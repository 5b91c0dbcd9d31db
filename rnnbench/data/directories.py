"""Selection of the directory entries that are input data, for both tasks and trial hashes."""

import re
from pathlib import Path

from rnnbench.origins import HIDDEN

TRIAL_NAME = re.compile(r".*-seed\d+-[0-9a-f]{12}")
OUTPUT_NAME = re.compile(
    r"(results|summary|scorecard|profile)\.csv|report\.html|about\.json|figures|pictures|tuning|evaluations"
    r"|tensorboard|differences\.csv|commands\.json|plugins"
)
"""The names that rnnbench writes into an experiment directory, besides the trials."""


def list_data_entries(directory: Path) -> list[Path]:
    """Return the files and subdirectories of `directory`, sorted by name, without hidden ones and rnnbench's output."""
    entries = _list_visible_entries(directory)
    is_experiment = _is_experiment_directory(directory)
    return [path for path in entries if not ((is_experiment and OUTPUT_NAME.fullmatch(path.name)) or _is_output(path))]


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return a cache key that changes with the file, even if a copy preserves its size and modification time."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _list_visible_entries(directory: Path) -> list[Path]:
    return sorted((path for path in directory.iterdir() if not HIDDEN.fullmatch(path.name)), key=lambda path: path.name)


def _is_trial_directory(path: Path) -> bool:
    """Return whether `path` is a trial directory, by its name or, if it was renamed, by its files."""
    return path.is_dir() and (
        bool(TRIAL_NAME.fullmatch(path.name)) or all((path / name).is_file() for name in ("spec.yaml", "result.json"))
    )


def _is_experiment_directory(directory: Path) -> bool:
    return (directory / ".lock").is_file() or any(map(_is_trial_directory, directory.iterdir()))


def _is_output(path: Path) -> bool:
    """Return whether `path` is a directory that holds rnnbench's output and no data, such as `results/`."""
    if not path.is_dir():
        return False
    if _is_trial_directory(path):
        return True
    return bool(_list_visible_entries(path) or _is_experiment_directory(path)) and not list_data_entries(path)
