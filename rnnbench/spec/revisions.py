"""The settings that identify a configuration's code: revisions, bug fixes, and a user's edits to built-in modules.

Each setting is present only where it applies, so that a trial whose computation is unchanged keeps its name.
"""

import ast
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Any

from rnnbench.data.task import Task
from rnnbench.errors import InputError
from rnnbench.parts import Part
from rnnbench.plugins.packages import iter_imports
from rnnbench.spec import manifest
from rnnbench.spec.identity import hash_sources
from rnnbench.spec.migrations import find_corrections, migrate_spec
from rnnbench.spec.settings import CODE, EDITED, LR, REVISION, hash_json
from rnnbench.spec.setup import Setup

SHARED_EDITS = f"train.{EDITED}"


def _index_parts(setup: Setup) -> dict[str, Part]:
    return dict([*setup.model.places("model"), *setup.task.places("task")])


def _get_builtin_base(part: Part) -> Any:
    return next(base for base in part.kind.__mro__ if base.__module__.startswith("rnnbench."))


def _get_revision(part: Part) -> int:
    cls = _get_builtin_base(part)
    depends_on_options = isinstance(part.options, cls.Options)
    return int(cls.revision_for(part.options) if depends_on_options else cls.revision)


def _get_setting_key(key_path: str, part: Part, name: str) -> str:
    """Return the key of the setting `name`, with a prefix if `part` is a plug-in that has an option of that name."""
    return f"{key_path}.builtin_{name}" if name in part.kind.Options.key_names() else f"{key_path}.{name}"


@cache
def _find_tracked_imports(source: bytes) -> frozenset[str]:
    return manifest.select_tracked(iter_imports(ast.parse(source)))


def _build_revision_settings(setup: Setup) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    shared_edits = manifest.find_edits(manifest.list_shared_modules())
    for key_path, part in _index_parts(setup).items():
        if (revision := _get_revision(part)) > 1:
            settings[_get_setting_key(key_path, part, REVISION)] = revision
        modules = manifest.select_tracked(base.__module__ for base in part.kind.__mro__)
        imports = (_find_tracked_imports(source) for name, source in part.sources.items() if name.endswith(".py"))
        edits = manifest.find_edits(modules.union(*imports))
        if part_edits := {module: code for module, code in edits.items() if module not in shared_edits}:
            settings[_get_setting_key(key_path, part, EDITED)] = hash_json(part_edits)
    return settings | ({SHARED_EDITS: hash_json(shared_edits)} if shared_edits else {})


def build_code_settings(setup: Setup, task: Task) -> dict[str, Any]:
    settings = find_corrections(setup, task) | _build_revision_settings(setup)
    if setup.tunes_lr and (edits := manifest.find_edits(manifest.list_modules() & manifest.TUNING)):
        settings[f"{LR}.{EDITED}"] = hash_json(edits)
    return settings


def require_same_code(setup: Setup, planned_settings: Mapping[str, Any]) -> None:
    """Raise InputError if this worker's code for `setup` differs from the code in `planned_settings`."""
    current, parts = _build_revision_settings(setup), _index_parts(setup)
    keys = [_get_setting_key(key_path, part, name) for key_path, part in parts.items() for name in (REVISION, EDITED)]
    if any(current.get(key) != planned_settings.get(key) for key in [*keys, SHARED_EDITS]):
        raise InputError(
            "rnnbench's code has been edited since this trial was planned, or differs on this worker. "
            "Run the command again, with the same code on every machine."
        )
    has_uncopied_inputs = not all(name.endswith(".py") for name in setup.collect_sources())
    if has_uncopied_inputs and hash_sources(setup) != planned_settings.get(CODE):
        sources = setup.collect_sources()
        pinned = [data.decode().strip() for name, data in sources.items() if name.startswith("requirements-")]
        raise InputError(
            "a package or data file that the plug-in loads has changed since this trial was planned, or differs on "
            f"this worker{''.join(f', which has {package}' for package in pinned)}. Run the command again."
        )


def list_inactive_options(setup: Setup) -> set[str]:
    """Return the keys of the options added or changed by revisions that do not affect `setup`."""
    return {
        f"{key_path}.{name}"
        for key_path, part in _index_parts(setup).items()
        for name in _get_builtin_base(part).earlier_options.get(_get_revision(part), {})
    }


def restore_stored_spec(
    setup: Setup, spec: dict[str, Any], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the stored `spec` with the options that reproduce its revisions, and the code settings that still differ.

    `setup` is the parsed `spec`, and `settings` are the trial's.
    """
    spec = deepcopy(spec)
    missing_fixes = migrate_spec(spec, setup, settings)
    current, keys = _build_revision_settings(setup) | missing_fixes, [SHARED_EDITS, *missing_fixes]
    for key_path, part in _index_parts(setup).items():
        revision_key = _get_setting_key(key_path, part, REVISION)
        earlier_options = _get_builtin_base(part).earlier_options.get(settings.get(revision_key, 1))
        keys.append(_get_setting_key(key_path, part, EDITED))
        if earlier_options is None:
            keys.append(revision_key)
        section: Any = spec
        for name in key_path.split("."):
            section = section[int(name)] if isinstance(section, list) else section.setdefault(name, {})
        for name, value in (earlier_options or {}).items():
            if name in part.kind.Options.key_names():
                section.setdefault(name, value)
    if setup.collect_sources():  # the trial has no copy of an installed package, or of a data file in another directory
        current[CODE] = hash_sources(setup)
        keys.append(CODE)
    changed_keys = [key for key in keys if current.get(key) != settings.get(key)]
    return spec, {key: current.get(key, False if key.endswith(EDITED) else 1) for key in changed_keys}
