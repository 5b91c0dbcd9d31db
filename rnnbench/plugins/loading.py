"""Load a class or function from a user's file or from a package, together with its source files."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rnnbench.errors import suggest_name
from rnnbench.origins import Text, Trust, locate_file
from rnnbench.plugins.dependencies import DependencyTracker
from rnnbench.plugins.packages import can_be_copied, find_package_path, get_package_path, pin_package
from rnnbench.plugins.trust import authorize_load, record_trusted
from rnnbench.plugins.user_code import MODULE_PREFIX, SourceFile, report_load_errors

_module_cache: dict[Path, tuple[ModuleType, DependencyTracker]] = {}


@dataclass(frozen=True)
class Function:
    """A user's function that is the value of an option."""

    name: str
    function: Callable[..., Any] = field(compare=False)
    sources: Mapping[str, bytes]


def is_address(name: str) -> bool:
    """Return whether `name` has the form `my_file.py:Name` or `package.module:Name`."""
    return ".py" in name or ":" in name


def load_object(address: str) -> tuple[str, Any, dict[str, bytes]]:
    """Return the name without its directory, the class or function, and the source files of `address`."""
    location, _, name = address.rpartition(":") if ":" in address and not address.endswith(".py") else (address, "", "")
    location = Text(location, address.origin) if isinstance(address, Text) else location
    trust = address.origin.trust if isinstance(address, Text) else Trust.USER
    if location.endswith(".py") or not all(part.isidentifier() for part in location.split(".")):
        if not (path := locate_file(location)).is_file():
            raise ValueError(f"there is no file {path}. A path in a spec is relative to the spec.")
        authorize_load(address, path)
        location, (module, sources) = path.name, _load_tracked(path, trust)
        trusted_files = sources
    else:
        authorize_load(address, None)
        module, sources = _import_package(location, trust)
        trusted_files = sources | {str(address): b""}
    if trust in (Trust.USER, Trust.GRANT):
        record_trusted(trusted_files)
    if not callable(getattr(module, name, None)):
        names = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise ValueError(f"name a class of {location}, as in {location}:Name. {suggest_name(name, names)}")
    if isinstance(address, Text):
        address.loaded_plugin = f"{location}:{name}", sources
    return f"{location}:{name}", getattr(module, name), sources


def find_loaded_address(value: Any) -> str | None:
    """Return the address of `value` if a loaded plug-in file defined it, and otherwise None."""
    name = getattr(value, "__name__", "")
    files = (path for path, (module, _) in _module_cache.items() if path.is_file() and vars(module).get(name) is value)
    is_plugin = getattr(value, "__module__", "").startswith(MODULE_PREFIX)
    return next((f"{path}:{name}" for path in files if is_plugin), None)


def _import_package(name: str, trust: Trust) -> tuple[ModuleType, dict[str, bytes]]:
    """Return the module `name` and its source files. The spec's directory is searched first."""
    top_name, directory = name.partition(".")[0], locate_file(Text(".", name.origin) if isinstance(name, Text) else ".")
    invalidate_caches()
    local_spec = PathFinder.find_spec(top_name, [str(directory)])
    package_path = find_package_path(top_name)
    if local_spec and (local_spec.loader or not package_path or (directory / f"{name.replace('.', '/')}.py").is_file()):
        package_path = package_path if top_name == "rnnbench" else get_package_path(local_spec)
    if package_path is None:
        raise ValueError(f"there is no package '{top_name}'. Install it, or name a file, as in my_file.py:Name.")
    if can_be_copied(top_name, package_path):
        return _load_tracked(package_path.parent / f"{name}:", trust, name)
    with report_load_errors(name):
        return import_module(name), pin_package(top_name)


def _load_tracked(path: Path, trust: Trust, module_name: str | None = None) -> tuple[ModuleType, dict[str, bytes]]:
    """Return the module and source files of the file `path`, or of `module_name` in `path.parent`, cached by `path`."""
    if path not in _module_cache or not _module_cache[path][1].is_current():
        sources = {} if module_name else {path.name: SourceFile(path, path.read_bytes())}
        tracker = DependencyTracker(path.parent, sources, trust)
        with tracker.record_dependencies(module_name or path.stem), report_load_errors(module_name or path):
            module = import_module(module_name) if module_name else _execute_file(sources[path.name], tracker)
        _module_cache[path] = module, tracker
    module, tracker = _module_cache[path]
    return module, tracker.other_files | {name: source.data for name, source in tracker.sources.items()}


def _execute_file(source: SourceFile, tracker: DependencyTracker) -> ModuleType:
    module = ModuleType(MODULE_PREFIX + sha256(bytes(source.file)).hexdigest()[:12])
    vars(module).update(__file__=str(source.file), __builtins__=tracker.builtins)
    sys.modules[module.__name__] = module  # pydantic and dataclasses look up a class's module here
    exec(compile(source.data, source.file, "exec"), vars(module))
    return module
