"""Catalog updates, which change the items that a retrieval model serves without changing its weights."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from genrec_deploy.artifacts.manifest import Bundle
from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.family import CatalogDiff, CatalogSource
from genrec_deploy.core.logging import log_info
from genrec_deploy.retrieval.catalog.attributes import ItemAttributes
from genrec_deploy.retrieval.catalog.padding import apply_end_code
from genrec_deploy.retrieval.catalog.reader import read_catalog_source
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.data.assets import RetrievalAssets

if TYPE_CHECKING:
    from genrec_deploy.retrieval.tokenizers.storage import Tokenizer


def apply_catalog_update(assets: RetrievalAssets, source: CatalogSource) -> tuple[RetrievalAssets, CatalogDiff]:
    """Return `assets` with the items in `source` as its live items, and the counts of what changed.

    Raises:
        InputError: If the file is malformed, or has a code outside the model's codebooks.
    """
    codebooks = assets.config.vocabulary.codebooks
    end_code = assets.config.vocabulary.end_code
    if end_code is None:
        file_catalog = read_catalog_source(source)
    else:
        file_catalog = apply_end_code(read_catalog_source(source, "mark"), len(codebooks), end_code, source.path)
    previous = assets.catalog
    updated = previous.apply_update(file_catalog, source.path)
    tokenizer = _find_tokenizer(source.path)
    if tokenizer:
        _keep_withdrawals(previous, updated, tokenizer)
    _wrap_collision_codes(previous, updated, codebooks[-1], is_tokenized=bool(tokenizer))
    _check_code_ranges(updated, codebooks, source.path)
    diff = CatalogDiff.from_masks(previous.live, updated.live, recoded=len(previous.find_recoded_rows(updated)))
    return replace(assets, catalog=updated), diff


def _find_tokenizer(catalog_path: Path) -> Tokenizer | None:
    from genrec_deploy.retrieval.tokenizers.storage import find_tokenizer  # imports torch

    return find_tokenizer(catalog_path)


def _keep_withdrawals(previous: Catalog, updated: Catalog, tokenizer: Tokenizer) -> None:
    """Keep an item withdrawn if it is in the file only because `tokenize --from` carried it over."""
    carried_rows = previous.ids.find_rows(tokenizer.list_carried_items())
    carried_rows = carried_rows[carried_rows >= 0]
    restored_rows = carried_rows[updated.live[carried_rows] & ~previous.live[carried_rows]]
    updated.live[restored_rows] = False
    if restored_rows.size:
        log_info(
            f"{len(restored_rows):,} items stay withdrawn. "
            "To restore one, list it in the file that `tokenize --from` reads."
        )


def _wrap_collision_codes(previous: Catalog, updated: Catalog, codebook_size: int, is_tokenized: bool) -> None:
    """Give an item whose collision index overflows the last codebook the semantic ID of an item that it collides with.

    The last code is a collision index if `tokenize` wrote the file, or if another item has the same preceding codes.
    """
    overflow_mask = updated.codes[:, -1] >= codebook_size
    if not overflow_mask.any() or updated.codes.shape[1] == 1:
        return
    if not is_tokenized:
        _, groups, group_sizes = np.unique(updated.codes[:, :-1], axis=0, return_inverse=True, return_counts=True)
        overflow_mask &= group_sizes[groups.ravel()] > 1
    updated.codes[overflow_mask, -1] %= codebook_size
    if new_count := int(overflow_mask[len(previous) :].sum()):
        log_info(
            f"{new_count:,} new items share a semantic ID, since the last codebook has only {codebook_size:,} codes"
        )


def _check_code_ranges(catalog: Catalog, codebooks: tuple[int, ...], catalog_path: Path) -> None:
    """Raise InputError for the first code that is outside its level's codebook."""
    out_of_range_mask = catalog.codes >= codebooks
    if out_of_range_mask.any():
        row, level = divmod(int(out_of_range_mask.argmax()), len(codebooks))
        item = catalog.ids.get_ids(np.array([row]))[0]
        raise InputError(
            f"{catalog_path}, item {format_value(item)}: code {level + 1} is {catalog.codes[row, level]}, but the "
            f"model's codebook has the codes 0 to {codebooks[level] - 1}. Assign one of those (items may share a "
            "semantic ID), or enlarge the codebook with `train --from`."
        )


def sync_catalog_from_bundle(assets: RetrievalAssets, bundle: Bundle) -> RetrievalAssets:
    """Return a checkpoint's `assets` with the attributes of `bundle`, and the catalog update that it records.

    Only what the `catalog` command may change is copied from the bundle, so that `diff_tables` reports any other
    difference.
    """
    with bundle.snapshot.guard_reads():
        bundle_catalog = Catalog.load(bundle.directory)
        attributes = ItemAttributes.load(bundle.directory)
    assets = _sync_items(assets, bundle_catalog, bundle)
    # The attributes refer to catalog rows. If those differ, `diff_tables` reports it.
    return replace(assets, attributes=attributes) if len(assets.catalog) == len(bundle_catalog) else assets


def _sync_items(assets: RetrievalAssets, bundle_catalog: Catalog, bundle: Bundle) -> RetrievalAssets:
    recorded_update = bundle.manifest.catalogue
    if not recorded_update:
        return assets
    codebooks = assets.config.vocabulary.codebooks
    if bundle_catalog.codes.shape[1] != len(codebooks) or (bundle_catalog.codes >= codebooks).any():
        return assets
    updated = assets.catalog.apply_update(bundle_catalog, bundle.path)
    if not recorded_update.recoded:
        updated.codes[: len(assets.catalog)] = assets.catalog.codes
    return replace(assets, catalog=updated)
