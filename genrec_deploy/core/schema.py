"""The base class of validated settings, manifests and reports, and the type and encoding of a JSON object."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict

Json = dict[str, Any]

_ARRAY_ENCODER = json.JSONEncoder(default=lambda array: array.tolist())


def encode_json(value: object) -> str:
    """Return `value` as `json.dumps` does, with each numpy array as nested lists."""
    return _ARRAY_ENCODER.encode(value)


class StrictModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys, NaN and infinity. Its fields are JSON or TOML keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
