"""Detect a user's edits to rnnbench's modules. `manifest.yaml` has the digest of each module as it was released."""

import ast
import re
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rnnbench.errors import InputError
from rnnbench.plugins.file_reads import get_file_version
from rnnbench.plugins.packages import iter_imports

MANIFEST = Path(__file__).with_name("manifest.yaml")
PRESENTATION = frozenset({"__main__", "analysis", "scorecards", "cli", "experiments", "report", "formatting"})
"""The top-level modules and packages that decide no trial's score. Every other module is tracked."""
COMPONENTS = frozenset({"models", "tasks"})
"""The packages whose modules affect only the trials that use them, directly or through imports."""
TUNING = frozenset({"runner.lr_selection", "training.candidate"})
"""The modules that affect only trials with `train.lr: tune`."""
COMPONENT_IMPORT = re.compile(rf"^\s*(from|import) .*\b({'|'.join(COMPONENTS)})\b".encode(), re.MULTILINE)


class ModuleCode(NamedTuple):
    source: bytes
    digest: str
    file_version: tuple[int, ...] | None


@cache
def _find_module_files() -> dict[str, Path]:
    """Return each tracked module's file, by its name without `rnnbench.`."""
    package = Path(__file__).parent.parent
    files = {path.relative_to(package): path for path in package.rglob("*.py")}
    if not (package / "tasks").is_dir():  # in a checkout, it is beside the package
        files |= {path.relative_to(package.parent): path for path in package.with_name("tasks").rglob("*.py")}
    return {
        ".".join(parts).removesuffix(".__init__"): path
        for relative_path, path in files.items()
        if (parts := relative_path.with_suffix("").parts)[0] not in PRESENTATION and all(map(str.isidentifier, parts))
    }


def select_tracked(names: Iterable[str]) -> frozenset[str]:
    """Return the tracked modules among the qualified `names`, without the prefix `rnnbench.`."""
    return list_modules() & {name.removeprefix("rnnbench.") for name in names if name.startswith("rnnbench.")}


@cache
def list_modules() -> frozenset[str]:
    return frozenset(_find_module_files())


def _is_component(module: str) -> bool:
    return module.partition(".")[0] in COMPONENTS


@cache
def list_shared_modules() -> frozenset[str]:
    """Return the modules that affect every trial."""
    return frozenset(module for module in list_modules() - TUNING if not _is_component(module))


def _normalize_ast(node: Any) -> Any:
    """Return `node` as built-in types, without docstrings or the empty fields that newer Python versions add."""
    if isinstance(node, list):
        return [_normalize_ast(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    children = [(name, child) for name, value in ast.iter_fields(node) if (child := _normalize_ast(value))]
    return type(node).__name__, children


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def hash_syntax(tree: ast.Module) -> str:
    """Return a digest of `tree` that ignores comments, docstrings, formatting and line endings."""
    return sha256(ascii(_normalize_ast(tree)).encode()).hexdigest()[:12]


def _hash_source(source: bytes) -> str:
    return sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]


def _compute_digest(source: bytes) -> str:
    try:
        return hash_syntax(ast.parse(source))
    except SyntaxError:  # Python reports it if the module is imported
        return _hash_source(source)


@cache
def _read_manifest() -> dict[str, list[str]]:
    """Return the syntax digest and the source hash of each module, as released."""
    return {module: entry.split() for module, entry in yaml.load(MANIFEST.read_bytes(), yaml.BaseLoader).items()}


@cache
def _read_module(module: str) -> ModuleCode:
    """Return the source and digest of `module`, read once. A file with its released source hash is not parsed."""
    file = _find_module_files()[module]
    file_version, source = get_file_version(file), file.read_bytes()
    entry = _read_manifest().get(module, [])
    is_released = entry[1:] == [_hash_source(source)]
    return ModuleCode(source, entry[0] if is_released else _compute_digest(source), file_version)


@cache
def _find_component_imports(module: str) -> frozenset[str]:
    """Return the model and task modules that `module` imports, excluding shared modules."""
    file, source = _find_module_files()[module], _read_module(module).source
    if not _is_component(module) and not COMPONENT_IMPORT.search(source):
        return frozenset()
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    names = iter_imports(ast.parse(source, file), f"rnnbench.{package}".rstrip("."))
    return frozenset(filter(_is_component, select_tracked(names)))


def _add_component_imports(roots: Iterable[str]) -> set[str]:
    visited, worklist = set(), list(roots)
    while worklist:
        if (module := worklist.pop()) not in visited:
            visited.add(module)
            worklist += _find_component_imports(module)
    return visited


def _require_unchanged(module: str) -> None:
    file, code = _find_module_files()[module], _read_module(module)
    if get_file_version(file) != code.file_version and _compute_digest(file.read_bytes()) != code.digest:
        raise InputError(f"{file} has been edited since Python loaded it. Restart Python to use the new code.")


def find_edits(roots: Iterable[str]) -> dict[str, str]:
    """Return the digest of each edited module among `roots` and the models and tasks that they import."""
    digests = {module: _read_module(module).digest for module in _add_component_imports(roots)}
    for module in digests:
        _require_unchanged(module)
    return {module: digest for module, digest in digests.items() if [digest] != _read_manifest().get(module, [])[:1]}


def render_manifest() -> str:
    sources = {module: file.read_bytes() for module, file in _find_module_files().items()}
    entries = {module: f"{_compute_digest(source)} {_hash_source(source)}" for module, source in sources.items()}
    return "# `make refresh` writes this: each module's syntax digest and source hash.\n" + yaml.safe_dump(entries)
