"""The digests that a run's output directory stores for its steps.

The serialization is a stored format. If it changes, every user's steps run again, and `go_on` recipes train from random
weights. It must not depend on the name of any class.
"""

import hashlib
import json
from pathlib import Path

from genrec_deploy.core.arguments import omit_unset
from genrec_deploy.core.schema import StrictModel
from genrec_deploy.ranking.config import SortConfig
from genrec_deploy.ranking.presets import InputConfig, PretrainingConfig
from genrec_deploy.retrieval.config import ItemEncoderConfig, MlpEncoderConfig, SidMlpConfig, T5Config
from genrec_deploy.retrieval.presets import DistillationConfig
from genrec_deploy.training.config import TrainingConfig

# The serialized name of each class that a preset nests. Never edit a string, even if its class is renamed.
# A new nested class needs an entry. There is no fallback to `__name__`, since a rename would then change the digests.
STORED_CLASS_NAMES: dict[type[StrictModel], str] = {
    DistillationConfig: "Distillation",
    InputConfig: "Inputs",
    ItemEncoderConfig: "ItemEncoderConfig",
    MlpEncoderConfig: "MlpEncoderConfig",
    PretrainingConfig: "Pretraining",
    SidMlpConfig: "SidMlpConfig",
    SortConfig: "SortConfig",
    T5Config: "T5Config",
    TrainingConfig: "Schedule",
}
# The fields that stored digests lack. Each is serialized only if it is not None.
OPTIONAL_FIELDS = {(T5Config, "mlp_layers"), (SidMlpConfig, "item_encoder")}
# The fields that are never serialized, because they change the weights only by rounding.
IGNORED_FIELDS = {(TrainingConfig, "cuda_pass_tokens")}


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 of `parts`, which may contain JSON values, paths and configurations.

    A NamedTuple is serialized as an array, so the order of its fields matters and their names do not.

    Raises:
        TypeError: A value has no stable serialization, or `STORED_CLASS_NAMES` lacks a nested configuration's class.
    """
    text = json.dumps(parts, sort_keys=True, default=_serialize_value)
    return hashlib.sha256(text.encode()).hexdigest()


def extend_key(key: object, **settings: object) -> object:
    """Return `key` with the `settings` that are not None. If there are none, the key keeps its stored digest."""
    provided = omit_unset(**settings)
    return (key, provided) if provided else key


def _serialize_value(value: object) -> str:
    """Return the string that represents a value with no JSON form."""
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, StrictModel):
        return " ".join(_format_fields(value))
    raise TypeError(f"{type(value).__name__} has no stable serialization, so it cannot be part of a cache key")


def _format_fields(config: StrictModel) -> list[str]:
    """Return `name=value` for each field, in the order of declaration."""
    fields = []
    for name, value in config:
        if (type(config), name) in IGNORED_FIELDS or (value is None and (type(config), name) in OPTIONAL_FIELDS):
            continue
        if isinstance(value, StrictModel):
            fields.append(f"{name}={_get_stored_class_name(type(value))}({', '.join(_format_fields(value))})")
        else:
            fields.append(f"{name}={value!r}")
    return fields


def _get_stored_class_name(config_class: type[StrictModel]) -> str:
    if config_class not in STORED_CLASS_NAMES:
        raise TypeError(
            f"{config_class.__name__} is nested in a cache key, but has no stored name. "
            f"Add it to STORED_CLASS_NAMES in {__name__}."
        )
    return STORED_CLASS_NAMES[config_class]
