"""Read a spec from a file, the name of a bundled experiment, or a dict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rnnbench.errors import InputError, suggest_name
from rnnbench.options import normalize_name
from rnnbench.origins import Origin, Trust
from rnnbench.plugins import registry
from rnnbench.spec.text import build_tree, read_file

SpecLike = str | Path | Mapping[str, Any]


class Source(NamedTuple):
    tree: Any
    origin: Origin
    name: str


def find_bundled_spec(name: str) -> Path | None:
    return {normalize_name(key): path for key, path in registry.list_experiments().items()}.get(normalize_name(name))


def _is_stored_spec(path: Path) -> bool:
    """Return whether `path` is the `spec.yaml` of a trial directory or of a learning-rate candidate's directory."""
    trial_files = ("result.json", "rung.json", "checkpoint.pt")
    return path.name.lower() == "spec.yaml" and any(path.with_name(name).exists() for name in trial_files)


def open_spec(spec: SpecLike, trust_code: bool = False) -> Source:
    if isinstance(spec, Mapping):
        origin = Origin("the spec")
        return Source(build_tree(spec, origin), origin, "experiment")
    path = Path(spec)
    if not path.is_file():
        path = find_bundled_spec(str(spec)) or path
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass a spec file, such as the spec.yaml in a trial directory.")
    if (file := path.name.partition(":")[0]).endswith(".py"):
        address = path if ":" in path.name else f"{path}:Name"
        raise InputError(f"{file} is Python, not a spec. 'rnnbench new' writes a spec; run that with model={address}.")
    if not path.exists():
        names = [*registry.list_experiments(), *(str(file) for file in sorted(path.parent.glob("*.y*ml")))]
        raise InputError(f"{spec}: no such file or bundled experiment. {suggest_name(str(spec), names)}")
    trust = Trust.from_flag(trust_code) if _is_stored_spec(path) else Trust.USER
    origin = Origin(str(path), path.parent.resolve(), line=1, trust=trust)
    return Source(read_file(path, origin), origin, path.stem)
