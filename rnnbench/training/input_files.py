"""Verify that the files which a trial reads have the contents that its identity was computed from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rnnbench.data.directories import list_data_entries
from rnnbench.errors import InputError
from rnnbench.spec.identity import hash_path
from rnnbench.spec.settings import EMBEDDING, INIT_FROM, flatten_keys
from rnnbench.spec.setup import Setup


def list_input_files(setup: Setup) -> dict[str, Path]:
    """Return the data files and directories that the options of `setup` name, by dotted key."""
    options = flatten_keys(setup.dump_spec("python"))
    return {key: path for key, path in options.items() if isinstance(path, Path) and key != INIT_FROM}


def _find_last_modified(path: Path) -> Path:
    """Return the most recently modified file or directory below `path`. A deletion modifies the parent directory."""
    candidates = [*map(_find_last_modified, list_data_entries(path)), path] if path.is_dir() else [path]
    return max(candidates, key=lambda candidate: candidate.stat().st_ctime_ns)


def require_digest(path: Path, expected_digest: str) -> None:
    """Raise `InputError` unless the contents of the file or directory `path` have `expected_digest`."""
    if not path.exists():
        raise InputError(f"{path} was removed after this command started. Restore it, and run the command again.")
    if hash_path(path) != expected_digest:
        last_modified = _find_last_modified(path)
        detail = "" if last_modified == path else f" (last modified: {last_modified})"
        raise InputError(
            f"{path} changed after this command started{detail}. "
            "Restore it and run the command again, or run the command again to use the new contents."
        )


def require_same_data(setup: Setup, planned_settings: Mapping[str, Any]) -> None:
    """Raise `InputError` if a data file of `setup` does not have its digest in `planned_settings`."""
    for key, path in list_input_files(setup).items():
        # A checkpoint contains the word vectors, so their file may be absent.
        if key != EMBEDDING or path.exists():
            require_digest(path, planned_settings[key])
