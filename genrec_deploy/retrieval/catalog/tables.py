"""The catalog: each item's ID, its semantic ID, and whether it is live."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from genrec_deploy.artifacts.arrays import load_arrays, save_arrays
from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.schema import Json
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.data.ragged import find_run_starts

CATALOG_DIRECTORY = "catalogue"  # within a checkpoint or a bundle
MAX_ITEMS = 50_000_000
SPARE_COLLISION_CODES = 8  # the unused codes that a new model reserves in its last codebook, before rounding up
MAX_COLLISION_CODEBOOK_SIZE = 256  # spare codes never double a full last codebook of this usual size
KEEP_CODES_HINT = (
    "A model identifies an item by its codes. Keep them, as `tokenize --from` does, or train a new model from scratch."
)


def compute_collision_indices(codes: np.ndarray) -> np.ndarray:
    """Return each item's index among the items with the same codes. Appending items changes no existing index.

    Args:
        codes: `(items, levels)`.
    """
    order = np.lexsort(codes.T[::-1])
    collision_indices = np.empty(len(codes), np.int32)
    collision_indices[order] = np.arange(len(codes)) - find_run_starts(codes[order].T)
    return collision_indices


@dataclass(frozen=True)
class Catalog:
    """The items that a retrieval model knows, one per row. Several items may have the same semantic ID.

    Attributes:
        ids: The mapping between item IDs and rows.
        codes: `(items, levels)`. Each item's semantic ID.
        live: `(items,)`. False for a withdrawn item, which is never returned. It is still valid in a history, and still
            counts when a student normalizes its probabilities.
    """

    ids: IdIndex
    codes: np.ndarray
    live: np.ndarray

    @classmethod
    def from_codes(cls, items: list[str], codes: np.ndarray, location: object = "the catalog") -> "Catalog":
        """Return a catalog in which every item is live. `location` names the source in error messages."""
        return cls(IdIndex.from_strings(items, location), codes.astype(np.int32), np.ones(len(items), dtype=bool))

    @classmethod
    def load(cls, artifact_directory: Path) -> "Catalog":
        """Read the catalog of a checkpoint or a bundle."""
        arrays = load_arrays(artifact_directory / CATALOG_DIRECTORY)
        return cls(IdIndex.from_arrays(arrays), arrays["codes"], arrays["live"])

    def save(self, artifact_directory: Path) -> None:
        """Write the catalog into a checkpoint or a bundle."""
        save_arrays(artifact_directory / CATALOG_DIRECTORY, self.to_arrays())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that `save` writes, by name."""
        return self.ids.to_arrays() | {"codes": self.codes, "live": self.live}

    def __len__(self) -> int:
        return len(self.codes)

    def merge_with(self, other: "Catalog", location: object) -> "Catalog":
        """Return this catalog with the new items of `other` appended. Known items keep their `live` flag.

        Raises:
            InputError: If an item has different codes in `other`, or as in `apply_update`. `location` names `other`.
        """
        merged = self.apply_update(other, location)
        recoded_rows = self.find_recoded_rows(merged)
        if recoded_rows.size:
            example = format_value(self.ids.get_ids(recoded_rows[:1])[0])
            raise InputError(
                f"{location} changes the codes of {len(recoded_rows):,} known items, such as {example}. "
                f"{KEEP_CODES_HINT}"
            )
        merged.live[: len(self)] = self.live
        return merged

    def apply_update(self, update: "Catalog", location: object) -> "Catalog":
        """Return a catalog with the codes and the `live` flags of `update`, in which known items keep their rows.

        New items are appended. An item that `update` lacks keeps its codes, and is withdrawn.

        Raises:
            InputError: If the level counts differ, or the result has over `MAX_ITEMS` items. `location` names `update`.
        """
        level_count = self.codes.shape[1]
        if update.codes.shape[1] != level_count:
            raise InputError(
                f"{location} has {update.codes.shape[1]} codes per item, not {level_count}. {KEEP_CODES_HINT}"
            )
        ids, update_rows = self.ids.merge_with(update.ids)
        if len(ids) > MAX_ITEMS:
            raise InputError(
                f"{location} and the known items total {len(ids):,} items, but the limit is {MAX_ITEMS:,}."
            )
        codes = np.pad(self.codes, ((0, len(ids) - len(self)), (0, 0)))
        codes[update_rows] = update.codes
        live = np.zeros(len(ids), bool)
        live[update_rows] = update.live
        return Catalog(ids, codes, live)

    def find_recoded_rows(self, updated: "Catalog") -> np.ndarray:
        """Return the rows whose codes differ in `updated`, which is a result of `apply_update`."""
        return np.flatnonzero((self.codes != updated.codes[: len(self)]).any(1))

    @property
    def min_codebook_sizes(self) -> tuple[int, ...]:
        """For each level, the size of the smallest codebook that holds every code."""
        return tuple((self.codes.max(0) + 1).tolist())

    def reserve_codebooks(self) -> tuple[int, ...]:
        """Return codebook sizes with room for later items: powers of two, and spare collision indices in the last."""
        *leading_sizes, last_size = self.min_codebook_sizes
        if last_size <= MAX_COLLISION_CODEBOOK_SIZE:
            last_size = min(last_size + SPARE_COLLISION_CODES, MAX_COLLISION_CODEBOOK_SIZE)
        return tuple(1 << (size - 1).bit_length() for size in (*leading_sizes, last_size))

    @cached_property
    def codes_in_use(self) -> list[np.ndarray]:
        """For each level, the sorted codes that some item has."""
        return [np.flatnonzero(np.bincount(level_codes)) for level_codes in self.codes.T]

    @cached_property
    def sorted_rows(self) -> np.ndarray:
        """The rows, sorted by semantic ID. Items with the same semantic ID stay in catalog order."""
        return np.lexsort(self.codes.T[::-1])

    def find_prefix_starts(self) -> list[np.ndarray]:
        """For each prefix length from 0 to the level count, return where each prefix starts in `sorted_rows`."""
        is_start = np.zeros(len(self), dtype=bool)
        is_start[0] = True
        prefix_starts = [np.flatnonzero(is_start)]
        for level_codes in self.codes.T:
            is_start[1:] |= np.diff(level_codes[self.sorted_rows]) != 0
            prefix_starts.append(np.flatnonzero(is_start))
        return prefix_starts

    def compute_statistics(self) -> Json:
        """Return the collision counts and each level's fan-out, under the keys that `--json` output has.

        In those keys, a "digit" is a level, a "share" is a fraction, and "continuations" are a prefix's children.
        """
        prefix_starts = self.find_prefix_starts()
        levels = []
        for level, level_codes in enumerate(self.codes.T):
            child_starts = prefix_starts[level + 1]
            fan_outs = np.diff(child_starts.searchsorted(prefix_starts[level]), append=len(child_starts))
            levels.append(
                {
                    "digit": level + 1,
                    "codes_used": len(np.unique(level_codes)),
                    "share_on_one_code": round(float(np.bincount(level_codes).max() / len(level_codes)), 3),
                    "mean_continuations": round(float(fan_outs.mean()), 2),
                    "most_continuations": int(fan_outs.max()),
                    "share_with_one": round(float((fan_outs == 1).mean()), 3),
                }
            )
        items_per_id = np.diff(prefix_starts[-1], append=len(self))
        return {
            "items": len(self),
            "withdrawn": int((~self.live).sum()),
            "semantic_ids": len(items_per_id),
            "colliding_items": int(items_per_id[items_per_id > 1].sum()),
            "most_on_one_id": int(items_per_id.max()),
            "digits": levels,
        }
