"""The per-user record of plug-in code that may run from a stored trial.

The record is a directory with one empty file for each digest, so concurrent commands need no lock.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from platformdirs import user_data_path

from rnnbench.errors import InputError
from rnnbench.origins import Text, Trust

TRUST_DIRECTORY_VARIABLE = "RNNBENCH_TRUST_DIRECTORY"
CODE_SUFFIXES = (".py", ".pyw", ".pyc", ".so", ".pyd")


class UntrustedCodeError(InputError):
    def __init__(self, directory: Path, names: Iterable[str]) -> None:
        super().__init__(
            f"{directory} would run code that you have not trained or trusted before: {', '.join(names)}. "
            "Review it, and then pass --trust-code (in Python, trust_code=True) to run it and record it as trusted."
        )


def get_trust_directory() -> Path:
    return Path(os.environ.get(TRUST_DIRECTORY_VARIABLE) or user_data_path("rnnbench", False) / "trusted-code")


def _get_entry_path(name: str, data: bytes) -> Path:
    """Return a trust entry's path. Its digest includes `name`, which determines the imports that execute the file."""
    if name.endswith(".py"):
        data = data.replace(b"\r\n", b"\n")
    return get_trust_directory() / sha256(os.fsencode(name) + b"\0" + data).hexdigest()


def record_trusted(files: Mapping[str, bytes]) -> None:
    """Add `files` to the trust record. If the record is read-only, later commands require `trust_code` again."""
    for name, data in files.items():
        with suppress(OSError):
            if not (entry_path := _get_entry_path(name, data)).exists():
                entry_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                entry_path.touch()


def find_untrusted_files(files: Mapping[str, bytes]) -> list[str]:
    return [name for name, data in files.items() if not os.path.exists(_get_entry_path(name, data))]  # noqa: PTH110


def read_code_files(directory: Path) -> dict[str, bytes]:
    """Return the contents, by relative path, of every file under `directory` that an import could execute."""
    files: dict[str, bytes] = {}
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        ancestors = {path.resolve() for path in Path(parent).parents}
        if Path(parent).name == "__pycache__" or Path(parent).resolve() in ancestors:  # helpers load from source
            subdirectories.clear()
            continue
        paths = (Path(parent, name) for name in sorted(file_names) if name.lower().endswith(CODE_SUFFIXES))
        files |= {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths if path.is_file()}
    return files


def authorize_load(address: str, path: Path | None) -> None:
    """Apply the trust policy of a stored spec before any import. `path` is None if `address` names a module."""
    if not isinstance(address, Text) or address.origin.trust not in (Trust.VERIFY, Trust.GRANT):
        return
    directory = address.origin.directory.resolve()
    files = read_code_files(directory)
    if path is None:
        files[str(address)] = b""
    elif path.parent == directory:
        files[path.name] = path.read_bytes()  # its suffix need not be .py
    if address.origin.trust is Trust.GRANT:
        record_trusted(files)
    elif names := find_untrusted_files(files) + ([str(path)] if path and path.parent != directory else []):
        raise UntrustedCodeError(directory, names)


def reject_extra_code(directory: Path, source_names: Collection[str]) -> None:
    """Raise InputError if `directory` contains an untrusted file that a plug-in could import during training."""
    extra_files = {name: data for name, data in read_code_files(directory).items() if name not in source_names}
    if names := find_untrusted_files(extra_files):
        raise InputError(
            f"{directory} contains code that is not part of the spec's plug-ins, and that you have not trusted: "
            f"{', '.join(names)}. Move it out of that directory, or choose another --out."
        )
