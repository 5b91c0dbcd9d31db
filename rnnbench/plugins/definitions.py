"""Find the statement that defined a loaded class or function, in its source file or notebook cell."""

import ast
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any

Definition = ast.ClassDef | ast.FunctionDef | ast.Lambda


def unwrap_function(value: Any) -> FunctionType | None:
    """Return the function under the decorators of `value`, or None if there is none."""
    if not isinstance(value, type):
        for attribute in ("__func__", "fget", "func"):
            if isinstance(value, staticmethod | classmethod | property) or type(value).__name__ == "cached_property":
                value = getattr(value, attribute, value)
        value = inspect.unwrap(value) if callable(value) else value
    return value if isinstance(value, FunctionType) else None


def _iter_functions(value: Any) -> Iterator[FunctionType]:
    if function := unwrap_function(value):
        yield function
    elif isinstance(value, type):
        for member in vars(value).values():
            inner = unwrap_function(member) or (member if isinstance(member, type) else None)
            if inner and inner.__qualname__.startswith(f"{value.__qualname__}."):
                yield from _iter_functions(inner)


@lru_cache(maxsize=256)
def _parse_source(text: str) -> ast.Module:
    with suppress(SyntaxError):
        return ast.parse(text)
    return ast.Module([], [])


def _parse_defining_file(function: FunctionType) -> ast.Module:
    return _parse_source("".join(linecache.getlines(function.__code__.co_filename)))


def get_globals(value: Any) -> dict[str, Any]:
    methods = (method for method in _iter_functions(value) if method.__globals__.get("__name__") == value.__module__)
    if function := next(methods, None) or unwrap_function(value):
        return function.__globals__
    return vars(sys.modules[value.__module__]) if value.__module__ in sys.modules else {}


def get_closure_values(value: Any) -> dict[str, Any]:
    """Return the variables, by name, of the function in which `value` was defined."""
    outer = value.__qualname__.rpartition(".<locals>.")[0]
    values: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_qualname == outer and frame.f_globals is get_globals(value)):
        frame = frame.f_back
    if frame:
        values |= frame.f_locals
    for function in _iter_functions(value):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                values[name] = cell.cell_contents
    return values


def parse_namespace_sources(namespace: dict[str, Any]) -> list[ast.Module]:
    """Return the syntax trees of a notebook's cells, latest first, or of the module's file."""
    sources = namespace.get("_ih", [])[::-1] or ["".join(linecache.getlines(namespace.get("__file__", "")))]
    return list(map(_parse_source, sources))


def _find_function_node(function: FunctionType) -> ast.FunctionDef | ast.Lambda | None:
    code = function.__code__
    candidates = [
        node
        for node in ast.walk(_parse_defining_file(function))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(header.lineno for header in [node, *getattr(node, "decorator_list", [])]) == code.co_firstlineno
    ]
    if len(candidates) > 1:  # lambdas on one line
        spans = {(line, start, end) for line, _, start, end in code.co_positions()}
        bodies = [(node, node.body) for node in candidates if isinstance(node, ast.Lambda)]
        candidates = [node for node, body in bodies if (body.lineno, body.col_offset, body.end_col_offset) in spans]
    return candidates[0] if len(candidates) == 1 else None


def _iter_classes(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.ClassDef]]:
    """Yield the qualified name and the node of each class under `node`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield prefix + child.name, child
            yield from _iter_classes(child, f"{prefix}{child.name}.")
        else:
            scope_prefix = f"{child.name}.<locals>." if isinstance(child, ast.FunctionDef) else ""
            yield from _iter_classes(child, prefix + scope_prefix)


def find_definition(value: Any) -> Definition | None:
    if function := unwrap_function(value):
        return _find_function_node(function)
    for method in _iter_functions(value):
        for name, node in _iter_classes(_parse_defining_file(method)):
            if name == value.__qualname__ and node.lineno <= method.__code__.co_firstlineno <= (node.end_lineno or 0):
                return node
    # Only methods record a class's source location. Without any, take the latest class of that name.
    classes = (entry for tree in parse_namespace_sources(get_globals(value)) for entry in [*_iter_classes(tree)][::-1])
    return next((node for name, node in classes if name == value.__qualname__), None)


def find_global_reads(source: str) -> dict[str, bool]:
    """Return the global names that `source` reads, each with whether it is read at definition time."""
    global_reads: dict[str, bool] = {}

    def visit_scope(table: symtable.SymbolTable, is_immediate: bool) -> None:
        for symbol in table.get_symbols():
            # A class body may read a global before it assigns the same name, as in `width = width`.
            if symbol.is_referenced() and (symbol.is_global() or symbol.get_name() in shadowed):
                global_reads[symbol.get_name()] = global_reads.get(symbol.get_name(), False) or is_immediate
        for child in table.get_children():
            is_comprehension = child.get_name() in ("listcomp", "setcomp", "dictcomp", "genexpr")
            visit_scope(child, is_immediate and (child.get_type() == "class" or is_comprehension))

    shadowed: set[str] = set()
    for statement in (statement for _, node in _iter_classes(ast.parse(source)) for statement in node.body):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            shadowed |= _collect_names(statement, ast.Store) & _collect_names(statement, ast.Load)
    visit_scope(symtable.symtable(source, "<definition>", "exec"), True)
    return global_reads


def _collect_names(tree: ast.AST, context: type) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, context)}
