"""Reads weight files that other programs wrote, without executing any code that they contain."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from genrec_deploy.artifacts.manifest import hash_file
from genrec_deploy.artifacts.torch_pickle import SkippedObject, build_pickled_code_error, read_torch_file
from genrec_deploy.artifacts.transformers_directory import list_weight_files
from genrec_deploy.core.errors import InputError, format_value

MAX_REPORTED_KEYS = 8  # for each kind of mismatch in an error message
NESTED_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")  # where a training checkpoint has its weights
# The attributes under which DistributedDataParallel, torch.compile, FSDP, activation checkpointing and Lightning's
# strategies hold the module that they wrap.
WRAPPER_PREFIX_PATTERN = re.compile(
    r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)


def describe_source_file(path: Path) -> dict[str, Any]:
    """Return the name of `path` and the hashes of its weight files, for the `origin` of a checkpoint's manifest."""
    hashes = [hash_file(file) for file in list_weight_files(path)]
    return {"imported": path.resolve().name, "sha256": " ".join(hashes)}


def read_weights(path: Path) -> dict[str, Any]:
    """Return the dictionary in a PyTorch or safetensors file, or the merged shards of a transformers directory.

    Raises:
        InputError: If a file is damaged, contains code or holds no dictionary, or a directory has no weight files.
    """
    weights: dict[str, Any] = {}
    for file in list_weight_files(path):
        shard = _read_weight_file(file)
        if repeated_keys := weights.keys() & shard.keys():
            raise InputError(
                f"{path} has {format_value(min(repeated_keys))} in two shards, so they are from different saves. "
                "Save the model to a new directory."
            )
        weights.update(shard)
    return weights


def _read_weight_file(path: Path) -> dict[str, Any]:
    """Return the dictionary in one safetensors or PyTorch file."""
    path.open("rb").close()  # a missing or unreadable file raises OSError here, and is not reported as damaged
    try:
        with warnings.catch_warnings(action="ignore"):
            contents = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except InputError:
        raise
    except Exception as error:  # the loaders raise almost any exception type for corrupt bytes
        if "TorchScript" in str(error):
            raise build_pickled_code_error(path, "TorchScript") from None
        raise InputError(
            f"{path} is truncated, damaged, or not a PyTorch or safetensors file. Copy it again."
        ) from None
    if isinstance(contents, SkippedObject):
        raise build_pickled_code_error(path, contents.global_name)
    if not isinstance(contents, dict):
        raise InputError(f"{path} holds a {type(contents).__name__}, not a state dict.")
    return contents


def _extract_state_dict(path: Path, contents: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state dict in `contents`, without the settings and the training state that were saved beside it."""
    nested_keys = [key for key, value in contents.items() if _is_state_dict(value)]
    for key in NESTED_STATE_DICT_KEYS:
        if key in nested_keys:
            return _extract_state_dict(path, contents[key])

    parameters = {key: value for key, value in contents.items() if "." in str(key)}
    if not _is_state_dict(parameters):
        if len(nested_keys) > 1:
            raise InputError(
                f"{path} has several state dicts: {_format_truncated_list(list(map(format_value, nested_keys)))}. "
                'Save the one to import alone, or under the key "state_dict".'
            )
        if nested_keys:
            return _extract_state_dict(path, contents[nested_keys[0]])
        parameters |= {key: contents[key] for key in NESTED_STATE_DICT_KEYS if key in contents}
    for value in parameters.values():
        if isinstance(value, SkippedObject):
            raise build_pickled_code_error(path, value.global_name)
    return {
        str(key): value
        for key, value in contents.items()
        if isinstance(value, Tensor) or key in parameters or key in nested_keys
    }


def _is_state_dict(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(entry, Tensor) for entry in value.values())


class ExternalStateDict:
    """A state dict from other code, which records the keys that are read.

    `load_into` rejects unused keys, because ignoring a tensor would silently import a different model.

    Args:
        path: The source file, for messages.
        contents: A state dict, or a training checkpoint that has one. Each match of `WRAPPER_PREFIX_PATTERN` is
            removed from its keys.
        model_description: The expected kind of model, which completes the message "PATH is not ...".

    Attributes:
        has_renamed_keys: Whether the keys of `state_dict` differ from those of `contents`.
    """

    def __init__(self, path: Path, contents: Mapping[str, Any], model_description: str) -> None:
        self.path = path
        self.model_description = model_description
        self.state_dict = _extract_state_dict(path, contents)
        self.has_renamed_keys = self.state_dict.keys() != contents.keys()
        self.used_keys: set[str] = set()
        self._rename_keys(lambda key: WRAPPER_PREFIX_PATTERN.sub("", key))

    def _rename_keys(self, rename_key: Callable[[str], str]) -> None:
        """Apply `rename_key` to every key. Raise InputError if two keys become equal, which would drop a tensor."""
        original_keys: dict[str, str] = {}
        for key in self.state_dict:
            other_key = original_keys.setdefault(rename_key(key), key)
            if other_key != key:
                raise self._build_mismatch_error(f"it has both {other_key} and {key}", "Save one model in the file.")
        self.has_renamed_keys |= original_keys.keys() != self.state_dict.keys()
        self.state_dict = {new_key: self.state_dict[key] for new_key, key in original_keys.items()}

    def strip_parent_prefix(self, expected_key: str) -> None:
        """Remove the prefix that a parent module, such as a LightningModule, added to the model's keys.

        The prefix is whatever precedes `expected_key`, a key of the model, if exactly one key ends with it.
        """
        expected_key = WRAPPER_PREFIX_PATTERN.sub("", expected_key)
        matching_keys = [key for key in self.state_dict if f".{key}".endswith(f".{expected_key}")]
        if len(matching_keys) == 1:
            self.strip_prefix(matching_keys[0].removesuffix(expected_key))

    def strip_prefix(self, prefix: str) -> None:
        """Remove `prefix` from the keys that have it. Raise InputError if none does."""
        prefix = WRAPPER_PREFIX_PATTERN.sub("", prefix)
        if not any(key.startswith(prefix) for key in self.state_dict):
            example_key = next(iter(self.state_dict), "")
            raise self._build_mismatch_error(
                f"its keys, such as {format_value(example_key)}, lack {format_value(prefix)}"
            )
        self._rename_keys(lambda key: key.removeprefix(prefix))

    def __getitem__(self, key: str) -> Tensor:
        """Return the tensor `key` in fp32, and mark it as used. Raise InputError unless it is a finite float tensor."""
        tensor = self.state_dict.get(key)
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise self._build_mismatch_error(f"it has no tensor {format_value(key)}")
        if not tensor.isfinite().all():
            raise InputError(
                f"{self.path}: {key} holds NaN or infinity. Use a checkpoint from before training diverged."
            )
        self.used_keys.add(key)
        return tensor.float()

    def get_matrix_shape(self, key: str) -> tuple[int, int]:
        """Return the shape of the tensor `key`, and mark it as used. Raise InputError unless it has two dimensions."""
        shape = self[key].shape
        if len(shape) != 2:
            raise self._build_mismatch_error(f"{key} is not a matrix")
        return shape[0], shape[1]

    def count_keys(self, pattern: str) -> int:
        """Return the number of keys that match the regular expression `pattern` in full."""
        return sum(1 for key in self.state_dict if re.fullmatch(pattern, key))

    def load_into(
        self,
        module: nn.Module,
        key_map: Mapping[str, str],
        hint: str = "",
        precomputed: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Copy the weights into `module`, which may be on the meta device.

        Args:
            module: The destination. Its tensors that are in neither mapping keep their values.
            key_map: The external key for each key of the module's state dict.
            hint: A sentence to append to the error message.
            precomputed: Tensors by the module's keys, which take precedence over `key_map`.

        Raises:
            InputError: If a tensor is missing, has the wrong shape or is unused. The message covers all three kinds.
        """
        module_state = module.state_dict()
        tensors = {name: self[key] for name, key in key_map.items() if key in self.state_dict}
        tensors |= precomputed or {}

        missing_keys = [key for name, key in key_map.items() if name not in tensors]
        shape_mismatches = [
            f"{key_map.get(name, name)} has the shape {tuple(tensor.shape)}, not {tuple(module_state[name].shape)}"
            for name, tensor in tensors.items()
            if tensor.shape != module_state[name].shape
        ]
        unused_keys = sorted(self.state_dict.keys() - self.used_keys)
        problems = []
        if missing_keys:
            problems.append(f"it has no tensor {_format_truncated_list(missing_keys)}")
        if shape_mismatches:
            problems.append(f"a size differs: {_format_truncated_list(shape_mismatches)}")
        if unused_keys:
            problems.append(f"it has unexpected tensors: {_format_truncated_list(unused_keys)}")
        if problems:
            raise self._build_mismatch_error("; ".join(problems), hint)

        is_on_meta_device = any(tensor.is_meta for tensor in module_state.values())
        copies = {name: tensor.clone() for name, tensor in tensors.items()}  # two external keys may share storage
        module.load_state_dict(module_state | copies, assign=is_on_meta_device)

    def _build_mismatch_error(self, reason: str, hint: str = "") -> InputError:
        return InputError(f"{self.path} is not {self.model_description}: {reason}. {hint}".rstrip())


def _format_truncated_list(entries: Sequence[str]) -> str:
    """Return the first `MAX_REPORTED_KEYS` entries, separated by commas, and the count of any others."""
    text = ", ".join(entries[:MAX_REPORTED_KEYS])
    omitted_count = len(entries) - MAX_REPORTED_KEYS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
