"""`commands.json`: the commands that made a results directory, with their specs and the files that they read."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from rnnbench.errors import InputError
from rnnbench.store.files import COMMANDS, is_generated_file, require_replaceable, write_atomically

PLUGINS = "plugins"
"""The subdirectory that has a copy of each plug-in's files, under their digest."""


class Location(BaseModel):
    """A file or directory, which may have been moved together with the results directory."""

    absolute: str
    relative: str
    """Relative to the results directory."""

    @classmethod
    def from_path(cls, path: Path, directory: Path) -> "Location":
        path, directory = path.resolve(), directory.resolve()
        relative = os.path.relpath(path, directory) if path.drive == directory.drive else path
        return cls(absolute=str(path), relative=Path(relative).as_posix())

    def list_candidates(self, directory: Path, output_directory: Path) -> list[Path]:
        """Return the possible paths, in order of precedence, when `directory` is repeated into `output_directory`."""
        bases = [directory] if ".." in Path(self.relative).parts else [output_directory, directory]
        return list(dict.fromkeys([*((base / self.relative).resolve() for base in bases), Path(self.absolute)]))


class Reference(BaseModel):
    """A value of a spec or an override that names a plug-in or a file."""

    key: str
    text: str
    in_spec: bool
    digest: str | None = None
    """Of the contents. `train.init_from` has none, because its trial may be trained again."""


class FileReference(Reference):
    location: Location


class PluginReference(Reference):
    digest: Annotated[str, Field(pattern="^[0-9a-f]+$")]
    file_name: str | None = None
    """The plug-in's file in its copy. None if it is a package."""


class CompareOptions(BaseModel):
    """The arguments of `compare` that determine its tables and figures."""

    where: list[str] = []
    best_over: list[str] = []
    against: str | None = None
    mean_over: str | None = None
    width: list[str] = []
    labels: dict[str, str] = {}


class Command(BaseModel):
    name: Literal["run", "eval", "profile", "compare"]
    """A sweep is a `run` whose overrides have several values."""
    line: str
    """The equivalent shell command."""
    spec: str | None = None
    """The spec, as YAML."""
    overrides: dict[str, str] = {}
    """By key, the YAML list of its values."""
    files: list[FileReference] = []
    plugins: list[PluginReference] = []
    directories: list[Location] = []
    """The input directories of `eval` and `compare`."""
    where: list[str] = []
    """The conditions of `eval`."""
    lengths: str | None = None
    """The lengths of `profile`."""
    options: CompareOptions = CompareOptions()
    overridden_keys: list[str] = []
    """The dotted keys of the settings that the overrides assign."""
    trials: list[str] = []
    """The identities of the planned or evaluated trials."""

    def is_repetition_of(self, other: "Command", directory: Path) -> bool:
        """Return whether `other` does the same in `directory`, apart from its spelling and the paths of its files."""
        first, second = (
            [
                command.model_dump(
                    exclude={"line": True, "where": True, "directories": True, "files": {"__all__": {"location"}}}
                ),
                [find_directory(location, directory, directory) for location in command.directories],
            ]
            for command in (self, other)
        )
        return first == second


class CommandLog(BaseModel):
    rnnbench_commands: list[Command]


def format_shell_command(name: str, arguments: Sequence[str], options: Mapping[str, object]) -> str:
    """Return the command `name` for a POSIX shell. An option is repeated for a list, and omitted for None."""
    words = ["rnnbench", name, *arguments]
    for option, values in options.items():
        for value in values if isinstance(values, list) else [] if values is None else [values]:
            words += [f"--{option.replace('_', '-')}", str(value)]
    return shlex.join(words)


def find_directory(location: Location, directory: Path, output_directory: Path) -> Path:
    """Return the first candidate of `location` that exists, or else its absolute path."""
    candidates = location.list_candidates(directory, output_directory)
    return next((path for path in candidates if path.exists()), candidates[-1])


def read_commands(directory: Path) -> list[Command]:
    """Return the commands that `directory` records, in the order in which they first ran."""
    if not is_generated_file(path := directory / COMMANDS):
        return []
    try:
        return CommandLog.model_validate(json.loads(path.read_bytes())).rnnbench_commands
    except (ValueError, RecursionError):
        raise InputError(f"{path} is corrupt. Repair it, or delete it to discard the recorded commands.") from None


def record_command(directory: Path, command: Command, plugin_files: Mapping[str, bytes] | None = None) -> None:
    """Add `command` to the log of `directory`, unless it repeats one. The caller must hold the directory's lock.

    `plugin_files` are keyed by their path below `PLUGINS`. A new command replaces the report, and so any `compare`.
    """
    require_replaceable(directory / COMMANDS)
    for name, data in (plugin_files or {}).items():
        if not (path := directory / PLUGINS / name).is_file() or path.read_bytes() != data:
            write_atomically(path, data)
    stored = read_commands(directory)
    if repeated := next((other for other in stored if command.is_repetition_of(other, directory)), None):
        updated = command.model_copy(update={"line": repeated.line})
        commands = [updated if other is repeated else other for other in stored]
    else:
        commands = [*(other for other in stored if other.name != "compare"), command]
    if commands != stored:
        # Unlike pydantic's serializer, `json` escapes the surrogates of a path that is not UTF-8.
        log = CommandLog(rnnbench_commands=commands).model_dump(exclude_defaults=True)
        write_atomically(directory / COMMANDS, json.dumps(log, indent=1))


def index_commands(commands: Iterable[Command]) -> dict[str, tuple[int, list[str]]]:
    """Return, by trial identity, the index (from 1) and the `overridden_keys` of the first command that planned it."""
    indexed = [(index, command) for index, command in enumerate(commands, 1) if command.name == "run"]
    return {trial: (index, command.overridden_keys) for index, command in reversed(indexed) for trial in command.trials}
