"""Record the modules and data files that a plug-in loads, and keep those modules private to it."""

import ast
import builtins
import linecache
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rnnbench.errors import InputError
from rnnbench.origins import Trust
from rnnbench.plugins import packages
from rnnbench.plugins.file_reads import get_file_version, hash_file, observe_reads
from rnnbench.plugins.trust import UntrustedCodeError, find_untrusted_files
from rnnbench.plugins.user_code import MODULE_PREFIX, SourceFile, SourceLoader, is_user_frame, report_load_errors

MAX_DATA_COPY_BYTES = 100_000_000
TRIAL_FILE_NAMES = ("spec.yaml", "checkpoint.pt", "metrics.jsonl", "result.json", "rung.json")
"""A data file with one of these names is not copied, because the copy would replace the trial's own file."""


class DataCopy(bytes):
    """A data file to copy from a plug-in's directory to the trial directory. Its digest is in `inputs-*.txt`."""


@contextmanager
def _seed_imports() -> Iterator[None]:
    """Context manager that seeds the random generators, so that module-level sampling is equal in all processes."""
    import torch  # shell completion imports this module, and must start quickly

    from rnnbench.data.streams import seed_global_generators
    from rnnbench.execution.devices import fork_global_generators

    with fork_global_generators():
        seed_global_generators(torch.device("cpu"), "import")
        yield


def _find_module_spec(top_name: str) -> ModuleSpec | None:
    """Return the spec from `sys.path`, or else from another finder, as of an editable install. Ignore `sys.modules`."""
    finders = [PathFinder, *(finder for finder in sys.meta_path if not isinstance(finder, DependencyTracker))]
    specs = (finder.find_spec(top_name, None) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


class DependencyTracker:
    """A plug-in's dependencies: the modules and packages that are not installed, and the data files that it reads."""

    def __init__(self, directory: Path, sources: dict[str, SourceFile], trust: Trust) -> None:
        self.directory, self.sources, self.trust = directory, sources, trust
        self.helper_flags: dict[str, bool] = {}
        self.modules: dict[str, ModuleType] = {}
        self.caller_modules: dict[str, ModuleType] = {}
        self.data_versions: dict[Path, tuple[int, ...] | None] = {}
        self.other_files: dict[str, bytes] = {}
        """What a trial stores beside `sources`: digests of data files and of compiled packages, and copies of data."""
        self.working_directory = Path.cwd()
        self.builtins = vars(builtins) | {"__import__": self.import_module}
        self.late_imports: dict[tuple[object, ...], ModuleType] = {}
        self.is_loaded = False

    def is_current(self) -> bool:
        """Return whether loading the plug-in again would read the same files with the same contents."""
        return (
            all(file.is_file() and file.read_bytes() == data for file, data in self.sources.values())
            and all(get_file_version(path) == version for path, version in self.data_versions.items())
            and (not self.data_versions or self.working_directory == Path.cwd())
        )

    def is_helper_module(self, name: str) -> bool:
        if (top_name := name.partition(".")[0]) not in self.helper_flags:
            is_excluded = top_name in ("rnnbench", "__main__", "__mp_main__") or top_name.startswith(MODULE_PREFIX)
            is_helper = not is_excluded and top_name not in sys.stdlib_module_names and self._detect_helper(top_name)
            if is_helper is None:  # a later change to sys.path may make it importable
                return False
            self.helper_flags[top_name] = is_helper
        return self.helper_flags[top_name]

    def _detect_helper(self, top_name: str) -> bool | None:
        """Return whether `top_name` is the user's own module or package, or None if it is not importable."""
        loaded_file = getattr(sys.modules.get(top_name), "__dict__", {}).get("__file__")
        if loaded_file and packages.is_library(str(Path(loaded_file).parent)):
            return False
        if not (spec := self._find_top_level_spec(top_name)):
            return None
        if spec.submodule_search_locations is not None:
            return str(self.directory / top_name) in spec.submodule_search_locations or packages.is_user_package(spec)
        file = Path(spec.origin or "")
        return file.suffix == ".py" and (file.parent == self.directory or packages.is_user_module(file))

    def _find_top_level_spec(self, top_name: str) -> ModuleSpec | None:
        """Return the module spec. The trial's copy takes precedence, even if the plug-in modifies `sys.path`."""
        spec = None if self.trust is Trust.USER else PathFinder.find_spec(top_name, [str(self.directory)])
        if spec and (spec.loader or any((self.directory / top_name).rglob("*.py"))):
            spec.submodule_search_locations = spec.submodule_search_locations and [str(self.directory / top_name)]
            return spec
        caller_module = self.caller_modules.get(top_name) or sys.modules.get(top_name)
        caller_spec = getattr(caller_module, "__dict__", {}).get("__spec__")
        return _find_module_spec(top_name) or (copy(caller_spec) if caller_spec and caller_spec.has_location else None)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Return the spec of the helper module `name`, and record its source. Python calls this on `sys.meta_path`."""
        if not self.is_helper_module(name):
            return None
        spec = PathFinder.find_spec(name, path) if "." in name else self._find_top_level_spec(name)
        if spec and (file := Path(spec.origin or "")).suffix == ".py":
            relative_path = name.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")
            if relative_path not in self.sources:
                if self.is_loaded:
                    raise InputError(
                        f"{name} ({file}) was not found when the plug-in loaded, so the trial has no copy of it and "
                        f"would ignore its edits. Import {name} at the top of the plug-in's file."
                    )
                self._require_trusted(relative_path, data := file.read_bytes(), file)
                self.sources[relative_path] = SourceFile(file, data)
            spec.loader = SourceLoader(name, self.sources[relative_path], self.builtins)
        return spec

    def _require_trusted(self, name: str, data: bytes, path: Path) -> None:
        if self.trust is Trust.VERIFY and find_untrusted_files({name: data}):
            raise UntrustedCodeError(self.directory, [str(path)])

    def import_module(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Replace `__import__` in the plug-in's modules, so that deferred imports resolve to its helper modules."""
        run_import = partial(builtins.__import__, name, globals, locals, fromlist or (), level)
        if self in sys.meta_path or not (level or self.is_helper_module(name)):
            return run_import()
        key = name, (globals or {}).get("__package__"), tuple(fromlist or ()), level
        if key not in self.late_imports:
            with self.isolate_imports():
                self.late_imports[key] = run_import()
        return self.late_imports[key]

    def _add_deferred_imports(self) -> None:
        """Record the helper modules that are imported inside functions, without executing them."""
        visited: set[str] = set()
        executed = set(self.sources)
        while pending := sorted(self.sources.keys() - visited):
            visited.add(name := pending[0])
            tree, package = ast.parse(self.sources[name].data), ".".join(name.split("/")[:-1])
            functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
            scopes = functions if name in executed else [tree]
            for imported in (module_name for scope in scopes for module_name in packages.iter_imports(scope, package)):
                parts, path = imported.split("."), None
                for depth in range(len(parts)):
                    spec = self.find_spec(".".join(parts[: depth + 1]), path)
                    if not spec or not spec.submodule_search_locations:
                        break
                    path = list(spec.submodule_search_locations)
            for top_name in {imported.partition(".")[0] for imported in packages.iter_imports(tree, package)}:
                is_external = not self.is_helper_module(top_name) and packages.find_package_path(top_name)
                if is_external and not packages.is_installed(top_name):
                    self.other_files |= packages.pin_package(top_name)  # it has compiled extensions

    def _add_data_file(self, opened_path: Path) -> None:
        """Record a data file before it is read. Copy the file if its path may be derived from `__file__`."""
        path = Path(os.path.normpath(opened_path.absolute()))
        if path in self.data_versions or any(source.file == path for source in self.sources.values()):
            return
        self.data_versions[path] = get_file_version(path)
        prefixes = {source.file.parent: Path(name).parent for name, source in self.sources.items()}
        directory = next((parent for parent in path.parents if parent in prefixes), None)
        if directory is None or not opened_path.is_absolute():
            return
        name = (prefixes[directory] / path.relative_to(directory)).as_posix()
        is_hidden = any(part.startswith(".") for part in name.split("/"))  # such as .env, and trials are shared
        if not is_hidden and name not in TRIAL_FILE_NAMES and path.stat().st_size <= MAX_DATA_COPY_BYTES:
            self.other_files[name] = DataCopy(path.read_bytes())
        self._require_trusted(name, self.other_files.get(name, b""), path)  # it may be a pickle

    @contextmanager
    def record_dependencies(self, plugin_name: str) -> Iterator[None]:
        """Context manager that tracks a plug-in's load. Data files are identified by content, not by path."""
        linecache.checkcache()
        with self.isolate_imports():
            with observe_reads(is_user_frame, self._add_data_file):
                yield
            with report_load_errors(plugin_name):
                self._add_deferred_imports()
        self.is_loaded = True
        if digests := sorted({hash_file(path) for path in self.data_versions if path.is_file()}):
            self.other_files[f"inputs-{plugin_name}.txt"] = "".join(f"sha256 {digest}\n" for digest in digests).encode()

    def _pop_helper_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(filter(self.is_helper_module, list(sys.modules)))}

    @contextmanager
    def isolate_imports(self) -> Iterator[None]:
        """Context manager that puts the plug-in's helpers in `sys.modules`, and hides the caller's copies."""
        sys.path.insert(0, str(self.directory))
        invalidate_caches()
        self.caller_modules = self._pop_helper_modules()
        sys.modules.update(self.modules)
        sys.meta_path.insert(0, self)
        try:
            with _seed_imports():
                yield
        finally:
            self.modules = self._pop_helper_modules()
            sys.meta_path.remove(self)
            sys.modules.update(self.caller_modules)
            sys.path.remove(str(self.directory))
