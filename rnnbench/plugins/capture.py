"""Write a class or function that is given as a value, and everything that it references, to a plug-in file.

That file is what runs, in this process too, so the stored source is the source that was trained.
"""

import __future__

import ast
import dataclasses
import linecache
import shutil
import sys
from enum import Enum
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from rnnbench.data.spaces import Bits, Reals, Symbols
from rnnbench.errors import InputError
from rnnbench.plugins import definitions, registry
from rnnbench.plugins.loading import find_loaded_address, load_object
from rnnbench.plugins.packages import can_be_copied, find_package_path, format_requirement, is_installed, iter_imports

MAX_ARRAY_SIZE = 10_000
CORE_PACKAGES = {"rnnbench", "torch", "numpy", "pydantic"}
"""Their versions do not enter the trial hash."""


class CaptureError(Exception):
    """A value cannot be written as source."""


def _get_top_name(module: str) -> str:
    return module.partition(".")[0]


def _find_import_path(value: Any) -> tuple[str, str] | None:
    """Return the module and name under which a new process can import `value`, or None."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not isinstance(module, str) or not isinstance(name, str) or not find_package_path(_get_top_name(module)):
        return None
    parents = (module, _get_top_name(module))
    return next(((parent, name) for parent in parents if getattr(sys.modules.get(parent), name, None) is value), None)


class _SourceBuilder:
    """Builds the source of one plug-in file, with each statement after its dependencies."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.imports: set[str] = set()
        self.statements: list[str] = []
        self.bound: dict[str, Any] = {}
        self.defined: dict[str, Any] = {}
        self.deferred: list[tuple[str, Any, dict[str, Any]]] = []
        self.postpones_annotations = False

    def render_source(self) -> str:
        while self.deferred:
            self.bind_name(*self.deferred.pop(0))
        future = ["from __future__ import annotations"] if self.postpones_annotations else []
        return "\n\n\n".join(["\n".join([*future, *sorted(self.imports)]), *self.statements]).lstrip() + "\n"

    def is_new(self, name: str, value: Any) -> bool:
        if name in self.bound and self.bound[name] is not value:
            raise CaptureError(f"its source uses two different objects named '{name}'. Rename one, or redefine both")
        return name not in self.bound

    def bind_name(self, name: str, value: Any, namespace: dict[str, Any]) -> None:
        if not self.is_new(name, value):
            return
        if statement := self.find_import_statement(name, value, namespace):
            self.imports.add(statement)
        else:
            try:
                expression_source = self.format_expression(value)
            except (TypeError, RecursionError) as error:
                type_name = error if isinstance(error, TypeError) else "value that contains itself"
                raise CaptureError(
                    f"its source uses '{name}', which holds a {type_name}. Create that value inside the class, or read "
                    "it from a file given by an option of type Path"
                ) from None
            if expression_source != name:
                self.statements.append(f"{name} = {expression_source}")
        self.bound[name] = value

    def find_import_statement(self, name: str, value: Any, namespace: dict[str, Any]) -> str | None:
        if isinstance(value, ModuleType):
            return f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else "")
        if type(value) in (bool, int, float, str, type(None)):
            return None
        for node in (node for tree in definitions.parse_namespace_sources(namespace) for node in ast.walk(tree)):
            if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                for alias in node.names:
                    has_name = (alias.asname or alias.name) == name
                    if has_name and getattr(sys.modules.get(node.module), alias.name, None) is value:
                        return f"from {node.module} import {ast.unparse(alias)}"
        return None

    def add_definition(self, value: Any) -> str:
        """Add the source of the class or function `value`, and return an expression that refers to it."""
        if (node := definitions.find_definition(value)) is None:
            raise CaptureError(
                f"Python has no source of {value.__qualname__}, or its file has changed since it ran. "
                "Define it in a file, or in a notebook's cell without a %% magic"
            )
        source, namespace = ast.unparse(node), definitions.get_globals(value)
        defined_name = getattr(node, "name", None)
        if defined_name and not self.is_new(defined_name, value):
            return str(defined_name)
        if defined_name:
            self.bound[defined_name] = self.defined[defined_name] = value
        self.postpones_annotations |= namespace.get("annotations") is __future__.annotations
        visible_names = namespace | definitions.get_closure_values(value)
        for name, is_immediate in definitions.find_global_reads(source).items():
            if name == defined_name or name not in visible_names or name == "__name__":
                continue
            if is_immediate or not isinstance(value, type):
                self.bind_name(name, visible_names[name], namespace)
            else:  # it may be a subclass of this one
                self.deferred.append((name, visible_names[name], namespace))
        for child in ast.walk(node):
            if isinstance(child, ast.Attribute):
                first, _, rest = ast.unparse(child).partition(".")
                if isinstance(visible_names.get(first), ModuleType) and visible_names[first].__name__ == first:
                    is_submodule = f"{first}.{rest}" in sys.modules and first not in CORE_PACKAGES
                    self.imports |= {f"import {first}.{rest}"} if is_submodule else set()
        if defined_name:
            self.statements.append(source)
        return defined_name or f"({source})"

    def format_reference(self, value: Any) -> str:
        import_path = _find_import_path(value)
        if import_path and (import_path[0] != self.module or is_installed(_get_top_name(import_path[0]))):
            self.imports.add(f"import {import_path[0]}")
            return ".".join(import_path)
        if not isinstance(value, type) and (definitions.unwrap_function(value) is None or hasattr(value, "__self__")):
            raise TypeError(type(value).__name__)
        return self.add_definition(value)

    def format_call(self, function: Any, /, *arguments: Any, **keywords: Any) -> str:
        named = (f"{name}={self.format_expression(value)}" for name, value in keywords.items())
        formatted = ", ".join([*map(self.format_expression, arguments), *named])
        return f"{self.format_reference(function)}({formatted})"

    def format_expression(self, value: Any) -> str:
        """Return an expression that evaluates to `value`. Raise TypeError with the type name if that is unsupported."""
        cls = type(value)
        if cls in (bool, int, str, bytes, range, slice, type(None)):
            return repr(value)
        if cls in (float, complex):
            return repr(value) if np.isfinite(value) else f"{cls.__name__}('{value}')"
        if cls in (list, tuple):
            items = ", ".join(map(self.format_expression, value))
            if cls is list:
                return f"[{items}]"
            return f"({items},)" if len(value) == 1 else f"({items})"
        if cls in (set, frozenset):
            return f"{cls.__name__}([{', '.join(sorted(map(self.format_expression, value)))}])"
        if cls is dict:
            return "{" + ", ".join(": ".join(map(self.format_expression, item)) for item in value.items()) + "}"
        if cls in (torch.dtype, torch.device):
            self.imports.add("import torch")
            return str(value) if cls is torch.dtype else f"torch.device('{value}')"
        if cls in (torch.Tensor, np.ndarray) or isinstance(value, np.generic):
            return self.format_array(value)
        if isinstance(value, Enum):
            return f"{self.format_reference(cls)}.{value.name}"
        if isinstance(value, Path):
            return self.format_call(Path, str(value.resolve()))
        if cls is partial:
            return self.format_call(partial, value.func, *value.args, **value.keywords)
        if cls in (Symbols, Bits):
            return self.format_call(cls, value.names if cls is Symbols else value.size)
        if cls is Reals:
            return self.format_call(cls, next(iter(value.shape), None), value.tolerance)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.format_call(cls, *value)
        if dataclasses.is_dataclass(cls):
            arguments = {field.name: getattr(value, field.name) for field in dataclasses.fields(cls) if field.init}
            rebuilt, original = (getattr(instance, "__dict__", {}) for instance in (cls(**arguments), value))
            if _fingerprint_value(rebuilt) != _fingerprint_value(original):
                raise TypeError(f"{cls.__name__} that its constructor does not reproduce")
            return self.format_call(cls, **arguments)
        return self.format_reference(value)

    def format_array(self, value: Any) -> str:
        if np.prod(value.shape) > MAX_ARRAY_SIZE:
            raise TypeError(f"{type(value).__name__} of more than {MAX_ARRAY_SIZE:,} elements")
        if not isinstance(value, torch.Tensor):
            array = self.format_call(np.array, value.tolist(), dtype=str(value.dtype))
            return array if value.shape else f"{array}[()]"
        if value.requires_grad:
            raise TypeError("tensor that requires gradients")
        return self.format_call(torch.tensor, value.tolist(), dtype=value.dtype)


def _fingerprint_value(value: Any) -> Any:
    """Return a fingerprint for comparing `value` with its stored copy. For an unknown type, this is the type name."""
    if function := definitions.unwrap_function(value):
        node = None if is_installed(_get_top_name(function.__module__ or "")) else definitions.find_definition(function)
        return node and [ast.unparse(node), _fingerprint_value([function.__defaults__, function.__kwdefaults__])]
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, dict | list | tuple):
        return list(map(_fingerprint_value, value.items() if isinstance(value, dict) else value))
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return repr(value.tolist())
    if isinstance(value, Symbols | Bits | Reals):
        return _fingerprint_value(vars(value))
    return repr(value) if isinstance(value, int | float | complex | str | bytes) else type(value).__name__


def _fingerprint_members(value: Any, path: str) -> dict[str, Any]:
    if not isinstance(value, type):
        return {path: _fingerprint_value(value)}
    fingerprints: dict[str, Any] = {}
    for base in value.__mro__[::-1]:
        if base is value or not is_installed(_get_top_name(base.__module__)):
            for name, member in vars(base).items():
                is_generated = name.startswith(("__", "_abc")) or issubclass(value, BaseModel)
                if isinstance(member, type) and member.__qualname__ == f"{base.__qualname__}.{name}":
                    fingerprints |= _fingerprint_members(member, f"{path}.{name}")
                elif definitions.unwrap_function(member) or not is_generated:
                    fingerprints[f"{base.__name__}.{name}"] = _fingerprint_value(member)
    for name, field in value.model_fields.items() if issubclass(value, BaseModel) else ():
        fingerprints[f"{path}.{name}"] = _fingerprint_value(field.default)
    return fingerprints


def _require_same_members(live: Any, stored: Any, name: str) -> None:
    expected, actual = _fingerprint_members(live, name), _fingerprint_members(stored, name)
    if changed := sorted(key for key in expected | actual if expected.get(key) != actual.get(key)):
        raise CaptureError(
            f"{changed[0]} differs from the source of {name}: it was assigned afterwards, is random, or uses "
            f"a value that has since changed. Set it in the definition of {name}, and rerun the definition"
        )


@cache
def _get_temporary_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="rnnbench-")


def _write_plugin_file(name: str, text: str) -> Path:
    """Write `text`, with its imports' versions, beside copies of the user's packages. Return the file's path."""
    imported = set(map(_get_top_name, iter_imports(ast.parse(text)))) | CORE_PACKAGES | sys.stdlib_module_names
    third_party = sorted(imported - CORE_PACKAGES - sys.stdlib_module_names)
    paths = {package: path for package in third_party if (path := find_package_path(package))}
    copied = [package for package in paths if can_be_copied(package, paths[package])]
    text = "".join(f"# Needs {format_requirement(package)}\n" for package in paths if package not in copied) + text
    directory = Path(_get_temporary_directory().name, sha256(text.encode()).hexdigest()[:12])
    for package in copied:
        if paths[package].is_dir():
            shutil.copytree(paths[package], directory / package, ignore=_list_non_python_files, dirs_exist_ok=True)
    path = directory / (f"{name}_.py" if name.lower() in map(str.lower, imported) else f"{name}.py")
    directory.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def _list_non_python_files(directory: str, names: list[str]) -> list[str]:
    packages = [name for name in names if name.isidentifier() and Path(directory, name).is_dir()]
    return [name for name in names if not name.endswith(".py") and name not in packages]


def capture_address(value: Any) -> str:
    """Return the name by which a spec refers to the class or function `value`, capturing its source if needed."""
    if address := find_loaded_address(value):
        return address
    if (import_path := _find_import_path(value)) and is_installed(_get_top_name(import_path[0])):
        builtins = {f"rnnbench.{address}": name for name, address in (registry.MODELS | registry.TASKS).items()}
        return builtins.get(":".join(import_path), ":".join(import_path))
    if isinstance(value, torch.nn.Module):
        raise InputError(f"pass the class {type(value).__name__}, not an instance of it: each trial builds its own.")
    name = str(getattr(value, "__name__", ""))
    name = name if name.isidentifier() else "function"
    linecache.checkcache()
    builder = _SourceBuilder(getattr(value, "func", value).__module__)
    try:
        builder.bind_name(name, value, {})
        path = _write_plugin_file(name, builder.render_source())
        for defined_name, live in builder.defined.items():
            _require_same_members(live, load_object(f"{path}:{defined_name}")[1], defined_name)
    except CaptureError as reason:
        raise InputError(f"{name} cannot be stored with its trial: {reason}.") from None
    return f"{path}:{name}"
