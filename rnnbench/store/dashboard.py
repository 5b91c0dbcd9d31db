"""An experiment's `tensorboard/` directory, whose runs are derived from the results and rewritten when they change."""

import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rnnbench.errors import InputError

if TYPE_CHECKING:
    from rnnbench.store.events import EventFile

TENSORBOARD = "tensorboard"
FILE_PREFIX = "rnnbench-"
FILE_NAME = re.compile(rf"events\.out\.tfevents\.[\d.]+{FILE_PREFIX}([0-9a-f]+)")
PARTIAL_FILE = ".rnnbench.partial"
"""TensorBoard would read a temporary file whose name contained `tfevents`."""


class DerivedRun(NamedTuple):
    digest: str
    """A hexadecimal digest of the inputs of `write`. It ends the name of the run's event file."""
    write: Callable[["EventFile"], None]


def _remove_stale_files(root: Path, runs: Mapping[str, DerivedRun]) -> set[str]:
    """Remove rnnbench's event files under `root` that do not match `runs`. Return the names of the up-to-date runs."""
    current_names = set()
    for path in list(root.rglob("events.out.tfevents.*")):
        if not (match := FILE_NAME.fullmatch(path.name)):
            continue
        name = path.parent.relative_to(root).as_posix()
        if name in runs and runs[name].digest == match[1]:
            current_names.add(name)
            continue
        path.unlink()
        with suppress(OSError):  # the directory has other files
            for directory in path.relative_to(root.parent).parents[:-1]:
                (root.parent / directory).rmdir()
    return current_names


def write_runs(experiment_directory: Path, runs: Mapping[str, DerivedRun]) -> None:
    """Make `runs`, which are keyed by relative path, the derived runs of the locked `experiment_directory`."""
    root = experiment_directory / TENSORBOARD
    if root.is_file():
        raise InputError(f"{root} is a file, where rnnbench writes a directory. Move it, or change --out.")
    for name in sorted(runs.keys() - _remove_stale_files(root, runs)):
        from rnnbench.store.events import EventFile, build_event_file_name  # TensorBoard is slow to import

        (root / name).mkdir(parents=True, exist_ok=True)
        try:
            with closing(EventFile(root / PARTIAL_FILE)) as events:
                runs[name].write(events)
            (root / PARTIAL_FILE).replace(root / name / build_event_file_name(FILE_PREFIX + runs[name].digest))
        finally:
            (root / PARTIAL_FILE).unlink(missing_ok=True)
