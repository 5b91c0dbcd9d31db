"""Locate packages, and pin their code: by version if they are installed, and otherwise by source."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path


def iter_imports(tree: ast.AST, package: str = "") -> Iterator[str]:
    """Yield the qualified name of every module and object that `tree`, which is in `package`, imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import with no package
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


@cache
def is_library(directory: str) -> bool:
    """Return whether `directory` holds the standard library or installed packages."""
    library_roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    path = Path(directory).resolve()
    in_other_environment = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)  # through a .pth or PYTHONPATH
    return in_other_environment or any(path.is_relative_to(Path(root).resolve()) for root in library_roots)


def get_package_path(spec: ModuleSpec) -> Path:
    """Return the directory of the package, or the file of the single module, that `spec` describes."""
    return Path(next(iter(spec.submodule_search_locations or []), spec.origin or "")).resolve()


def find_package_path(top_name: str) -> Path | None:
    """Return the path of `top_name`, or None if it cannot be imported by name, as with a notebook."""
    try:
        spec = None if top_name in ("__main__", "__mp_main__") else find_spec(top_name)
    except (ImportError, ValueError):
        return None
    return get_package_path(spec) if spec else None


@cache
def _find_distribution(package_path: Path) -> str | None:
    """Return `name==version` of the distribution that installed `package_path`. Editable installs give None."""
    for distribution in metadata.distributions(path=[str(package_path.parent)]):
        lines = (distribution.read_text("RECORD") or "").splitlines()
        if any(line.startswith((f"{package_path.name}/", f"{package_path.name},")) for line in lines):
            return f"{distribution.name}=={distribution.version}"
    return None


def is_installed(top_name: str) -> bool:
    if top_name == "rnnbench" or top_name in sys.stdlib_module_names:
        return True
    package_path = find_package_path(top_name)
    return bool(package_path and (is_library(str(package_path.parent)) or _find_distribution(package_path)))


def can_be_copied(top_name: str, package_path: Path) -> bool:
    """Return whether the package at `package_path` is pure Python and not installed, so that a trial copies it."""
    if package_path.stem != top_name or (package_path == find_package_path(top_name) and is_installed(top_name)):
        return False
    return not _has_extensions(package_path)


def _has_extensions(package_path: Path) -> bool:
    return any(file.name.endswith(tuple(EXTENSION_SUFFIXES)) for file in (package_path, *package_path.rglob("*")))


def is_user_module(file: Path) -> bool:
    """Return whether the single-file module `file` is not installed."""
    return not (is_library(str(file.parent)) or _find_distribution(file))


def is_user_package(spec: ModuleSpec) -> bool:
    """Return whether the package of `spec` is neither installed nor compiled, so that a trial copies its modules."""
    directories = [Path(location) for location in spec.submodule_search_locations or ()]
    if not directories or any(is_library(str(path.parent)) or _find_distribution(path) for path in directories):
        return False
    return spec.origin is None or not _has_extensions(directories[0])  # a namespace package may be a data directory


def format_requirement(top_name: str) -> str:
    """Return a requirements line that changes whenever the code of the package `top_name` changes."""
    package_path = find_package_path(top_name)
    if package_path is None or top_name == "rnnbench" or top_name in sys.stdlib_module_names:
        return top_name
    if release := _find_distribution(package_path):
        return release
    files = [package_path] if package_path.is_file() else sorted(package_path.rglob("*"))
    code = b"".join(file.read_bytes() for file in files if file.name.endswith((".py", *EXTENSION_SUFFIXES)))
    return f"{top_name}  # sha256 {sha256(code).hexdigest()}"


def pin_package(top_name: str) -> dict[str, bytes]:
    return {f"requirements-{top_name}.txt": f"{format_requirement(top_name)}\n".encode()}
