"""Strings that record their source location, for error messages and for resolving relative paths."""

import os
import re
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Self

HIDDEN = re.compile(r"\..*|.*~|__MACOSX|Thumbs\.db|desktop\.ini")
"""The entries of a data directory that are not read, and do not enter the trial hash."""


class Trust(Enum):
    """The policy for the plug-ins that a source names. All but `USER` load the copies in a trial directory."""

    USER = auto()
    """The user's own spec or argument. Its code runs, and is recorded as trusted."""
    VERIFY = auto()
    """A stored spec. Its code runs only if it is recorded as trusted."""
    GRANT = auto()
    """A stored spec with `trust_code=True`. Its code runs, and is recorded as trusted."""
    VERIFIED = auto()
    """A job's spec, verified by the process that planned it. The worker neither reads nor writes the record."""

    @classmethod
    def from_flag(cls, trust_code: bool) -> "Trust":
        return cls.GRANT if trust_code else cls.VERIFY


@dataclass(frozen=True)
class Origin:
    source: str
    directory: Path = field(default_factory=Path.cwd)
    """The base of relative paths in this source."""
    line: int | None = None
    trust: Trust = Trust.USER
    file: Path | None = None
    """For one value of a recorded command: the current path of the file that it names."""

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


class Text(str):
    origin: Origin
    explicit_type: type | None
    """`str` for a quoted scalar or a Python string, the type of a YAML tag such as `!!float`, and otherwise None."""
    dotted_key: str | None = None
    """For a key that `nest_keys` took from the start of a dotted key: that key, as it was written."""
    located_path: Path | None = None
    """The result of `locate_file`, once this value has been read as a path."""
    loaded_plugin: tuple[str, dict[str, bytes]] | None = None
    """The stored name and the source files, once this value has been loaded as a plug-in."""

    def __new__(cls, value: str, origin: Origin, explicit_type: type | None = None) -> Self:
        text = super().__new__(cls, value)
        text.origin, text.explicit_type = origin, explicit_type
        return text

    def __getnewargs__(self) -> tuple[str, Origin]:  # type: ignore[override]
        """Return the constructor's arguments, for `copy` and `pickle` of a network's inner parts."""
        return str(self), self.origin


class Address(Text):
    """The name that replaces, in a spec, a class or function that was passed as a Python value."""


def locate_file(name: str) -> Path:
    """Return the absolute path of `name`, which is relative to its spec, or else to the working directory."""
    origin = name.origin if isinstance(name, Text) else Origin(name)
    expanded = os.path.expanduser(name)  # noqa: PTH111 - Path.expanduser raises on `~nobody`
    path = (origin.file or origin.directory / expanded).resolve()
    if isinstance(name, Text):
        name.located_path = path
    return path
