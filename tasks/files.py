"""Options and readers for users' text files, independent of byte-order marks, line endings and Unicode form."""

import codecs
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import field_validator, model_validator

from rnnbench.data.directories import get_file_version, list_data_entries
from rnnbench.errors import InputError
from rnnbench.options import OptionError, Options

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validate", "validation", "val", "dev"], "validate"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class FileOptions(Options):
    encoding: str = "utf-8"
    """The files' encoding, by Python's name for it, such as `latin-1` or `utf-16`."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"'{name}' is not a known encoding, such as utf-8, utf-16, latin-1 or cp1252.") from None
        return codecs.lookup(name).name

    def ignored(self) -> dict[str, str]:
        return {} if any(isinstance(value, Path) for _, value in self) else {"task.encoding": "it reads no file"}


class SplitOptions(FileOptions):
    path: Path | None = None
    """The training file or directory. A split with no file is cut from its end: 5% to validate, then 5% to test."""
    validate_file: Path | None = None
    """The file to validate on."""
    test_file: Path | None = None
    """The file to test on."""
    retest_file: Path | None = None
    """Score this file instead, and leave the split as it is. `eval` sets it when it is given another `test_file`."""
    named_splits: bool = True
    """In a `path` directory, names such as `wiki.valid.tokens`, `dev.txt` or `test/` mark validation and test files."""

    data_suffixes: ClassVar[frozenset[str]] = frozenset()
    """If a directory has files with these suffixes, its other files are not read."""

    @model_validator(mode="after")
    def _validate_paths(self) -> Self:
        if not self.path and (self.validate_file or self.test_file or self.retest_file):
            raise OptionError("path", "is missing. A validation or test file requires a training file.")
        if self.path and self.path in (self.validate_file, self.test_file):
            raise OptionError("path", "equals validate_file or test_file. Omit that key to hold out a split of path.")
        return self

    def same_split(self, trained: Mapping[str, Any]) -> dict[str, Any]:
        """Return the overrides that preserve the split of the `trained` options when the held-out files differ."""
        changes: dict[str, Any] = {}
        for key in ("validate_file", "test_file"):
            trained_path = Path(trained[key]) if trained.get(key) else None
            if trained_path and not getattr(self, key):
                raise InputError(f"task.{key} cannot be omitted: training held out no such split of {self.path}.")
            if trained_path != getattr(self, key) and (trained_path is None or trained_path.exists()):  # else it moved
                changes[key] = trained_path
        return changes | ({"retest_file": self.test_file} if "test_file" in changes else {})

    def files(self, path: Path) -> list[Path]:
        """Return `path`, or the data files below it if it is a directory, excluding validation and test files."""
        if not path.is_dir():
            return [path]
        excluded = filter(None, (self.validate_file, self.test_file)) if path == self.path else ()
        held_out = {file.resolve() for root in excluded for file in list_data_files(root)}
        if not (paths := [file for file in list_data_files(path) if file.resolve() not in held_out]):
            raise InputError(f"the directory {path} contains no data files.")
        return [file for file in paths if file.suffix.lower() in self.data_suffixes] or paths

    def find_named_splits(self) -> dict[Path, str]:
        """Return the files of the `path` directory whose names mark them as `validate` or `test`, with that split."""
        if not (self.named_splits and self.path and self.path.is_dir()):
            return {}
        names = {file: file.relative_to(self.path).as_posix() for file in self.files(self.path)}
        splits = {file: _parse_split_name(name, "[^a-z]+") for file, name in names.items()}
        if "train" not in splits.values():  # then `turing-test.txt` is a title, and only `test.txt` names a split
            splits = {file: _parse_split_name(name, "[./]") for file, name in names.items()}
        held_out = {file: split for file, split in splits.items() if split and split != "train"}
        return held_out if len(held_out) < len(names) else {}

    def list_split_files(self) -> dict[str, list[Path]]:
        """Return the files of the `train`, `validate` and `test` splits. A held-out split may have none."""
        named = self.find_named_splits()
        files = {"train": [file for file in self.files(self.path) if file not in named] if self.path else []}
        for split_name, path in (("validate", self.validate_file), ("test", self.test_file)):
            files[split_name] = self.files(path) if path else [file for file in named if named[file] == split_name]
        return files

    def split(self, read: Callable[[list[Path]], Any], fewest: int, unit: str, least_cut: int = 0) -> dict[str, Any]:
        """Return the `train`, `validate` and `test` splits, loaded by `read`. `fewest` is the minimum size."""
        split_files = self.list_split_files()
        parts = {"train": read(split_files["train"])}
        total = len(parts["train"])
        for split_name, path in (("test", self.test_file), ("validate", self.validate_file)):
            if files := split_files[split_name]:
                parts[split_name], path = read(files), path or files[0]
            else:
                cut = max(0, len(parts["train"]) - max(total // 20, least_cut))
                parts["train"], parts[split_name] = parts["train"][:cut], parts["train"][cut:]
            if len(parts[split_name]) < fewest:
                size, needed = (len(parts[split_name]), fewest) if path else (total, 3 * least_cut or 20 * fewest)
                raise InputError(
                    f"{path or self.path}: too short to {split_name} on: {size} {unit}; expected at least {needed}."
                )
        if len(parts["train"]) < fewest:
            needed = total - len(parts["train"]) + fewest
            raise InputError(f"{self.path}: too short to train on: {total} {unit}; expected at least {needed}.")
        return parts


def _parse_split_name(name: str, separator: str) -> str | None:
    """Return the split denoted by the first split keyword in `name`, which the regex `separator` tokenizes."""
    return next((SPLIT_NAMES[word] for word in re.split(separator, name.lower()) if word in SPLIT_NAMES), None)


def list_data_files(path: Path) -> list[Path]:
    """Return `path`, or the sorted data files below it if it is a directory. Directory symlinks are skipped."""
    if not path.is_dir():
        return [path]
    entries = (
        entry for entry in list_data_entries(path) if entry.is_file() or (entry.is_dir() and not entry.is_symlink())
    )
    return [file for entry in entries for file in list_data_files(entry)]


def build_overlap_facts(trained_fraction: float, validated_fraction: float) -> dict[str, float]:
    """Return the statistics of a test file's overlap with the training split, or else the validation split."""
    fractions = {"trained_fraction": trained_fraction, "validated_fraction": validated_fraction}
    return {name: float(fraction) for name, fraction in fractions.items() if fraction}


def read_lines(path: Path, encoding: str, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    """Yield (line number, line) for `path`, in NFC, without a byte-order mark or trailing whitespace."""
    number, hint = 0, "Decompress the file, convert it to UTF-8, or set task.encoding (cp1252, utf-16)."
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:  # UTF-16 and binary files can be valid UTF-8
                    raise InputError(f"{path}:{number}: the line is not {encoding} text. {hint}")
                if (line := line.removeprefix("\ufeff").rstrip()) or keep_blank:
                    yield number, unicodedata.normalize("NFC", line)
    except UnicodeError as error:  # `error.object` is the block after the last complete line
        number += 1 + (error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0)
        raise InputError(f"{path}:{number}: the line is not {encoding} text. {hint}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read the file: {error.strerror}.") from None


def loaded(load: Any, options: Options) -> Any:
    """Return `load(options)`, cached until a file that `options` names changes."""
    paths = [value for _, value in options if isinstance(value, Path) and os.path.exists(value)]  # noqa: PTH110
    files = [file for path in paths for file in list_data_files(path)]
    return _load_cached(load, options, tuple((file, get_file_version(file)) for file in files))


@lru_cache(maxsize=2)
def _load_cached(load: Any, options: Options, versions: object) -> Any:
    return load(options)
