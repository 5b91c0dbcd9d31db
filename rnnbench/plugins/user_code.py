"""Execute user source code and identify its stack frames, so that its exceptions are shown with a traceback."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from rnnbench.errors import InputError
from rnnbench.plugins.trust import UntrustedCodeError

MODULE_PREFIX = "rnnbench_plugin_"


class SourceFile(NamedTuple):
    file: Path
    data: bytes


class SourceLoader(SourceFileLoader):
    def __init__(self, name: str, source: SourceFile, plugin_builtins: dict[str, Any]) -> None:
        super().__init__(name, str(source.file))
        self.source, self.plugin_builtins = source, plugin_builtins

    def get_code(self, fullname: str) -> CodeType:
        """Compile the recorded source. Cached bytecode would miss an edit made within the same second."""
        return compile(self.source.data, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.plugin_builtins
        super().exec_module(module)


def call_user_code(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Return the result of `function`. Its exceptions are reported as user-code errors, even if it is a library's."""
    return function(*arguments, **keywords)


def is_user_frame(frame: FrameType) -> bool:
    is_plugin = frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX)
    return is_plugin or isinstance(frame.f_globals.get("__loader__"), SourceLoader)


def format_user_traceback(error: BaseException) -> str | None:
    """Return the traceback of `error` from the first frame of user code, or None if it has no such frame."""
    entry, library_entry = error.__traceback__, None
    while entry and not is_user_frame(entry.tb_frame):
        library_entry = entry if entry.tb_frame.f_code is call_user_code.__code__ else library_entry
        entry = entry.tb_next
    if not (entry or library_entry):
        return None
    first_entry = entry or (library_entry and library_entry.tb_next)
    return "".join(traceback.format_exception(type(error), error, first_entry)).rstrip()


@contextmanager
def report_load_errors(plugin_name: object) -> Iterator[None]:
    try:
        yield
    except UntrustedCodeError:
        raise
    except Exception as error:
        details = format_user_traceback(error) or "".join(traceback.format_exception_only(error)).rstrip()
        raise InputError(f"{plugin_name} failed to load:\n{details}") from None
