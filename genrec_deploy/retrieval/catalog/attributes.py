"""The item attributes that a request's "filter" selects by, stored as the catalog rows that have each value."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from genrec_deploy.artifacts.arrays import load_arrays, save_arrays
from genrec_deploy.data.ids import IdIndex

ATTRIBUTES_DIRECTORY = "attributes"  # within a bundle
MAX_ATTRIBUTES = 1000
MAX_VALUE_BYTES = 250  # a key of `format_key` must fit an ID
_WHOLE_NUMBER_PATTERN = re.compile(r"(-?[0-9]+)\.0+")

# Each attribute's name with its accepted values, which are normalized. An item needs one value of every attribute.
AttributeFilter = frozenset[tuple[str, frozenset[str]]]


def normalize_value(text: str) -> str:
    """Return one spelling for the values that programs write in several: "True" is "true", and "5.0" is "5"."""
    if text.lower() in ("true", "false"):
        return text.lower()
    match = _WHOLE_NUMBER_PATTERN.fullmatch(text)
    return match[1] if match else text


def format_key(attribute_index: int, value: str) -> str:
    """Return the key of a normalized `value` in `ItemAttributes.keys`."""
    return f"{attribute_index}:{value}"


@dataclass(frozen=True)
class ItemAttributes:
    """An inverted index from attribute values to catalog rows. A catalog update keeps rows, so it stays valid.

    Attributes:
        names: The attributes' names.
        keys: The `format_key` of each value of each attribute.
        starts: `(keys + 1,)`. The items with a key are `item_rows[starts[key] : starts[key + 1]]`.
        item_rows: Catalog rows, grouped by key.
    """

    names: list[str]
    keys: IdIndex
    starts: np.ndarray
    item_rows: np.ndarray

    @classmethod
    def load(cls, artifact_directory: Path) -> "ItemAttributes | None":
        """Read the attributes of a bundle. Return None if it has none."""
        arrays = load_arrays(artifact_directory / ATTRIBUTES_DIRECTORY)
        if not arrays:
            return None
        return cls(arrays["names"].tolist(), IdIndex.from_arrays(arrays), arrays["starts"], arrays["item_rows"])

    def save(self, bundle_directory: Path) -> None:
        """Write the attributes into a bundle."""
        arrays = {"names": np.array(self.names), "starts": self.starts, "item_rows": self.item_rows}
        save_arrays(bundle_directory / ATTRIBUTES_DIRECTORY, self.keys.to_arrays() | arrays)

    def list_values(self, name: str, max_count: int) -> list[str]:
        """Return up to `max_count` values of the attribute `name`."""
        prefix = format_key(self.names.index(name), "")
        key_rows = np.flatnonzero(np.char.startswith(self.keys.encoded_ids, prefix.encode()))
        return [key.removeprefix(prefix) for key in self.keys.get_ids(key_rows[:max_count])]

    def compute_item_mask(self, attribute_filter: AttributeFilter, item_count: int) -> np.ndarray:
        """Return whether each of the catalog's `item_count` rows passes a filter whose names are in `names`."""
        item_mask = np.ones(item_count, bool)
        for name, values in attribute_filter:
            has_value = np.zeros(item_count, bool)
            for key in self._find_keys(name, values):
                has_value[self.item_rows[self.starts[key] : self.starts[key + 1]]] = True
            item_mask &= has_value
        return item_mask

    def _find_keys(self, name: str, values: Iterable[str]) -> list[int]:
        attribute_index = self.names.index(name)
        keys = self.keys.find_rows([format_key(attribute_index, value) for value in values])
        return keys[keys >= 0].tolist()
