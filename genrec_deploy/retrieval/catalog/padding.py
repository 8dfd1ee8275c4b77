"""Pads a catalog in which only the items that collide have a last code, so that all semantic IDs have one length."""

from collections import defaultdict
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.ragged import find_run_starts
from genrec_deploy.retrieval.catalog.tables import Catalog

# How to read a short semantic ID: raise InputError, append an unused code, or append NO_CODE.
ShortIdPolicy = Literal["reject", "pad", "mark"]
NO_CODE = -1


def pad_collision_codes(
    path: Path, items: list[str], flat_codes: np.ndarray, lengths: np.ndarray, policy: ShortIdPolicy
) -> np.ndarray:
    """Return codes `(items, levels)`, in which each short ID has a last code.

    Args:
        flat_codes: The concatenated semantic IDs of `items`.
        lengths: `(items,)`. The number of codes in each semantic ID. At least two differ.
        policy: With "pad", that code is the lowest one that is unused on its prefix. With "mark", it is NO_CODE.

    Raises:
        InputError: If the lengths differ for another reason than collisions, or `policy` is "reject".
    """
    level_count = int(lengths.max())
    mismatch = (
        f"{path}: item {format_value(items[lengths.argmin()])} has {lengths.min()} codes, "
        f"and item {format_value(items[lengths.argmax()])} has {level_count}."
    )
    length_hint = "Give every item the same number of codes, or one more only to the items that collide."
    if lengths.min() < level_count - 1:
        raise InputError(f"{mismatch} {length_hint}")

    codes = np.zeros((len(items), level_count), np.int32)
    codes[np.arange(level_count) < lengths[:, None]] = flat_codes
    is_long = lengths == level_count
    groups = _find_prefix_groups(codes[:, :-1])
    is_colliding = np.bincount(groups)[groups] > 1
    # A long ID collides with nothing once the other items on its prefix are withdrawn, but that is the rare case.
    # Many such IDs mean that the short IDs are truncated, or that the long ones have a stray code.
    short_count = int((~is_long).sum())
    if (is_long & ~is_colliding).sum() > min(short_count, (is_long & is_colliding).sum()):
        raise InputError(f"{mismatch} {length_hint}")
    if policy == "reject":
        raise InputError(
            f"{mismatch} Padding the shorter IDs would change an imported teacher's scores. If its training code "
            "padded them, write that code in the file. For a language model that was trained on the unpadded IDs, "
            "pass the text that it writes after an item as --item-end. A T5 must have IDs of one length."
        )
    if policy == "mark":
        codes[~is_long, -1] = NO_CODE
        return codes

    used_codes = defaultdict(set)
    for row in np.flatnonzero(is_long & is_colliding):
        used_codes[groups[row]].add(int(codes[row, -1]))
    for row in np.flatnonzero(~is_long & is_colliding):
        codes[row, -1] = next(code for code in count() if code not in used_codes[groups[row]])
    log_info(f"{path}: {short_count:,} items have no collision code, so each gets the lowest unused one")
    return codes


def apply_end_code(catalog: Catalog, level_count: int, end_code: int, path: Path) -> Catalog:
    """Return `catalog`, which was read with the policy "mark", with `end_code` as the last code of each short ID.

    A short ID has `level_count - 1` codes. See `Vocabulary.end_code`.

    Raises:
        InputError: If the last code of a long ID is not below `end_code`.
    """
    codes = catalog.codes.copy()
    if codes.shape[1] == level_count - 1:  # no item collides
        codes = np.pad(codes, ((0, 0), (0, 1)), constant_values=NO_CODE)
    if codes.shape[1] != level_count:
        return catalog  # `Catalog.apply_update` reports the level count
    last_codes = codes[:, -1]
    if last_codes.max() >= end_code:
        item = catalog.ids.get_ids(last_codes.argmax(0, keepdims=True))[0]
        raise InputError(
            f"{path}, item {format_value(item)}: code {level_count} is {last_codes.max()}, but the model has no token "
            f"for a code above {end_code - 1}. Assign a lower one (items may share a semantic ID)."
        )
    last_codes[last_codes == NO_CODE] = end_code
    return replace(catalog, codes=codes)


def _find_prefix_groups(prefixes: np.ndarray) -> np.ndarray:
    """Return a number for each row of `(items, levels)`. Equal rows have the same number."""
    order = np.lexsort(prefixes.T[::-1])
    groups = np.empty(len(prefixes), np.int64)
    groups[order] = find_run_starts(prefixes[order].T)
    return groups
