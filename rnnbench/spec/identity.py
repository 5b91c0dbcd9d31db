"""The settings that identify a trial: its model, task and training options, and the contents of its input files."""

from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rnnbench.data.directories import list_data_entries
from rnnbench.plugins.dependencies import DataCopy
from rnnbench.plugins.file_reads import get_file_version, hash_file
from rnnbench.spec.schema import EXECUTION_KEYS
from rnnbench.spec.settings import CODE, DIGITS, EMBEDDING, flatten_keys, hash_json
from rnnbench.spec.setup import Setup


def hash_path(path: Path) -> str:
    """Return a digest of the contents of the file or directory at `path`."""
    if path.is_dir():
        return hash_json({entry.name: hash_path(entry) for entry in list_data_entries(path)})
    return _hash_file_version(path, get_file_version(path))


@lru_cache(maxsize=16)  # called for every configuration, and word vector files take gigabytes
def _hash_file_version(path: Path, version: object) -> str:
    return hash_file(path)[:DIGITS]


def _serialize_tensor(tensor: Tensor) -> bytes:
    """Return the bytes of `tensor`, viewed as uint8 because NumPy lacks dtypes such as bfloat16."""
    return tensor.resolve_conj().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def hash_weights(weights: Mapping[str, Tensor | bytes]) -> str:
    serialized = {
        name: value if isinstance(value, bytes) else _serialize_tensor(value) for name, value in weights.items()
    }
    return hash_json({name: sha256(data).hexdigest() for name, data in serialized.items()})


def _hash_paths(json_value: Any, python_value: Any) -> Any:
    """Return the digest of a path, the digests of a collection of existing paths, and otherwise `json_value`."""
    if isinstance(python_value, Path):
        return hash_path(python_value)
    is_collection = isinstance(python_value, list | tuple | set | frozenset) and isinstance(json_value, list)
    if is_collection and all(isinstance(item, Path) and item.exists() for item in python_value):
        return [hash_path(Path(name)) for name in json_value]
    return json_value


def build_settings(setup: Setup, exclude_defaults: bool = False, vectors: str | None = None) -> dict[str, Any]:
    """Return the options that identify a trial of `setup`, with each file replaced by a digest of its contents.

    The trial hash uses `exclude_defaults`, so that a new option renames no stored trial. `vectors` is the digest of
    the word vector file, if it is known without reading the file.
    """
    values, python_values = (flatten_keys(setup.dump_spec(mode, exclude_defaults)) for mode in ("json", "python"))
    if vectors:
        values[EMBEDDING] = python_values[EMBEDDING] = vectors
    ignored = {f"train.{key}" for key in EXECUTION_KEYS}
    trial_settings = {
        key: _hash_paths(value, python_values[key])
        for key, value in values.items()
        if key not in ignored and not key.startswith("eval.")
    }
    if setup.collect_sources():
        trial_settings[CODE] = hash_sources(setup)
    return trial_settings


def hash_sources(setup: Setup) -> str:
    # Line endings are normalized, so that a Windows checkout has the same digest.
    code = {name: data for name, data in setup.collect_sources().items() if not isinstance(data, DataCopy)}
    return hash_json({name: data.replace(b"\r\n", b"\n").hex() for name, data in code.items()})
