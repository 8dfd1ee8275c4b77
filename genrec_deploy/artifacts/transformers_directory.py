"""Finds the configuration and the weight files that `from_pretrained` would load, without importing transformers."""

import json
from pathlib import Path
from typing import Any

from genrec_deploy.core.errors import InputError, format_value

WEIGHT_FILENAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference, each followed by its index
INDEX_SUFFIX = ".index.json"
ADAPTER_CONFIG_FILENAME = "adapter_config.json"


def read_transformers_config(path: Path) -> dict[str, Any]:
    """Return the contents of the config.json that `save_pretrained` wrote for the weights at `path`.

    A directory must contain one, and no adapter. For a file, the result is empty unless the file has one of
    `WEIGHT_FILENAMES` and a config.json is next to it.
    """
    if not path.is_dir():
        config_path = path.parent / "config.json"
        return _read_json_object(config_path) if path.name in WEIGHT_FILENAMES and config_path.exists() else {}
    if (path / ADAPTER_CONFIG_FILENAME).exists():
        raise InputError(
            f"{path} has an unmerged adapter ({ADAPTER_CONFIG_FILENAME}). "
            "Merge it with `merge_and_unload`, and save the model to a new directory."
        )
    return _read_json_object(path / "config.json")


def list_weight_files(path: Path) -> list[Path]:
    """Return `path` itself if it is not a directory, and otherwise the weight files that transformers would load."""
    if not path.is_dir():
        return [path]
    configured_name = read_transformers_config(path).get("transformers_weights")
    if configured_name:
        weights_path = _resolve_listed_file(path / "config.json", configured_name)
    else:
        weights_path = _find_default_weights(path)
    if not weights_path.name.endswith(INDEX_SUFFIX):
        return [weights_path]

    weight_map = _read_json_object(weights_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f'{weights_path} has no "weight_map". Save the model again.')
    return [_resolve_listed_file(weights_path, name) for name in sorted(set(map(str, weight_map.values())))]


def _find_default_weights(directory: Path) -> Path:
    """Return the weight file or the shard index in `directory` that transformers prefers."""
    for name in WEIGHT_FILENAMES:
        for path in (directory / name, directory / f"{name}{INDEX_SUFFIX}"):
            if path.is_file():
                return path
    raise InputError(
        f"{directory} has no model.safetensors or pytorch_model.bin, and no {INDEX_SUFFIX} file that lists shards. "
        "Pass the complete directory that `save_pretrained` wrote, or the weights file."
    )


def _resolve_listed_file(listing_path: Path, name: object) -> Path:
    """Return the file that the JSON file `listing_path` refers to as `name`, which must be in the same directory."""
    relative_path = Path(str(name))
    path = listing_path.parent / relative_path
    if relative_path.is_absolute() or ".." in relative_path.parts or not path.is_file():
        raise InputError(
            f"{listing_path} lists {format_value(name)}, which is not a file in {listing_path.parent}. "
            "Copy the complete directory again."
        )
    return path


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is not a JSON object. Save the model again.") from None
