"""Convert a command's arguments to the record that `run DIR` repeats, and back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rnnbench.errors import InputError
from rnnbench.origins import Origin, Text, Trust
from rnnbench.spec.assignments import is_axis, split_key
from rnnbench.spec.grid import Override
from rnnbench.spec.identity import hash_path
from rnnbench.spec.settings import flatten_keys, hash_json
from rnnbench.spec.source import SpecLike
from rnnbench.spec.text import dump_spec, dump_values, parse_yaml
from rnnbench.store.commands import (
    PLUGINS,
    Command,
    FileReference,
    Location,
    PluginReference,
    format_shell_command,
    record_command,
)
from rnnbench.store.files import COMMANDS, lock_experiment


class Recording(NamedTuple):
    """A command that has been validated, with the plug-in files to store beside it."""

    command: Command
    plugin_files: dict[str, bytes]

    def save(self, directory: Path) -> None:
        with lock_experiment(directory):
            record_command(directory, self.command, self.plugin_files)


class MissingFileError(InputError):
    """A data file of a recorded command is not found with its recorded contents."""


def _iter_leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Text]]:
    """Yield each scalar of `tree` with its dotted key."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from _iter_leaves(value, f"{key}.{name}".lstrip("."))
    elif isinstance(tree, list):
        for value in tree:
            yield from _iter_leaves(value, key)
    elif isinstance(tree, Text):
        yield key, tree


def _format_override_value(value: Any) -> str:
    """Return `value` as YAML, without the quotes that PyYAML puts around the address of a plug-in."""
    return re.sub(r"'([\w./-]+:[A-Za-z_]\w*)'", r"\1", dump_values([value])[1:-1])


def format_command_line(name: str, target: SpecLike, overrides: Sequence[Override], **options: object) -> str:
    """Return the shell command `name` for the spec or directory `target`. `SPEC` stands for a spec that is a dict."""
    assignments = [f"{'.'.join(path)}={','.join(map(_format_override_value, values))}" for path, values in overrides]
    target_text = "SPEC" if isinstance(target, Mapping) else str(target)
    return format_shell_command(name, [target_text, *assignments], options)


def build_recording(command: Command, spec: Any, overrides: Sequence[Override], directory: Path) -> Recording:
    """Return `command` with the tree `spec` and the `overrides`, once they have been resolved and their files read."""
    values_by_key = {".".join(path): values for path, values in overrides}
    files, plugins, plugin_files = {}, {}, dict[str, bytes]()
    for in_spec, tree in ((True, spec), (False, values_by_key)):
        for key, leaf in _iter_leaves(tree):
            fields: dict[str, Any] = {"key": key, "text": str(leaf), "in_spec": in_spec}
            if leaf.loaded_plugin:
                name, sources = leaf.loaded_plugin
                digest, module = (
                    hash_json({path: data.hex() for path, data in sources.items()}),
                    name.rpartition(":")[0],
                )
                file_name = module if module in sources else None
                plugins[in_spec, leaf] = PluginReference(digest=digest, file_name=file_name, **fields)
                plugin_files |= {f"{digest}/{path}": data for path, data in sources.items()}
            elif path := leaf.located_path:
                file_digest = hash_path(path) if path.exists() and not key.endswith("init_from") else None
                files[in_spec, leaf] = FileReference(
                    location=Location.from_path(path, directory), digest=file_digest, **fields
                )
    assigned = (flatten_keys({key: value}) for key, values in values_by_key.items() for value in values)
    update = {
        "spec": None if spec is None else dump_spec(spec),
        "overrides": {key: dump_values(values) for key, values in values_by_key.items()},
        "overridden_keys": sorted({key for settings in assigned for key in settings}),
        "files": list(files.values()),
        "plugins": list(plugins.values()),
    }
    return Recording(command.model_copy(update=update), plugin_files)


@dataclass(frozen=True)
class CommandReader:
    """Reads the spec and the overrides of a `command` of `directory`, with their files at their current paths."""

    command: Command
    directory: Path
    output_directory: Path
    trust_code: bool
    replaced_keys: Sequence[str] = ()
    """The keys that the user overrides, whose files need not exist."""

    @property
    def origin(self) -> Origin:
        """No value of a record is the user's own, so any code that it names must be trusted."""
        trust = Trust.from_flag(self.trust_code)
        return Origin(str(self.directory / COMMANDS), (self.directory / PLUGINS).resolve(), trust=trust)

    def read_spec(self) -> Any:
        return self._read_tree(self.command.spec or "", in_spec=True)

    def read_overrides(self) -> list[Override]:
        overrides = [
            (split_key(Text(key, self.origin)), self._read_tree(text, in_spec=False))
            for key, text in self.command.overrides.items()
        ]
        if not all(values and isinstance(values, list) for _, values in overrides):
            raise InputError(f"{self.origin} is corrupt: each override must be a list of values.")
        return overrides

    def read_axes(self) -> dict[str, Any]:
        """Return the overrides as the dict that `evaluate` and `profile` take."""
        return {".".join(path): values if is_axis(path) else values[0] for path, values in self.read_overrides()}

    def _read_tree(self, text: str, in_spec: bool) -> Any:
        tree = parse_yaml(text, self.origin)
        plugins = {plugin.text: plugin for plugin in self.command.plugins if plugin.in_spec == in_spec}
        files = {file.text: file for file in self.command.files if file.in_spec == in_spec}
        for _, leaf in _iter_leaves(tree):
            if plugin := plugins.get(leaf):
                copy = self.origin.directory / plugin.digest
                leaf.origin = replace(
                    leaf.origin, directory=copy, file=copy / plugin.file_name if plugin.file_name else None
                )
            elif (file := files.get(leaf)) and not any(
                f".{file.key}".endswith(f".{key}") for key in self.replaced_keys
            ):
                leaf.origin = replace(leaf.origin, file=self._find_file(file))
        return tree

    def _find_file(self, file: FileReference) -> Path:
        candidates = file.location.list_candidates(self.directory, self.output_directory)
        for path in candidates:
            if path.exists() and file.digest in (None, hash_path(path)):
                return path
        if file.digest is None:
            return candidates[-1]
        problem = "has changed" if any(path.exists() for path in candidates) else "is missing"
        raise MissingFileError(
            f"{file.key}={file.text} {problem}: no file with the recorded contents is at "
            f"{' or '.join(map(str, candidates))}. Restore it, or give its path as an override."
        )
