"""Detects a teacher that was trained on another catalog of the same shape, and would silently return wrong items."""

import math
from pathlib import Path

import numpy as np
import torch

from genrec_deploy.core.errors import InputError
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.inference.eager import to_padded_tensors
from genrec_deploy.retrieval.modeling.base import SemanticIdModel

SAMPLE_COUNT = 256
MIN_CATALOG_SIZE = 1000  # a smaller catalog is probably a hand-picked subset, and gives too little evidence
MIN_FIRST_LEVEL_PROBABILITY = 0.9  # a trained teacher puts more than this on the tokens that start a semantic ID
MAX_RELATIVE_ENTROPY = 0.9  # of a trained teacher with `level_softmax`, as a fraction of the uniform distribution's
MIN_STORED_ID_OVERLAP = 0.5  # the fraction of the smaller set of semantic IDs that the larger set has
MIN_GENERATED_ID_OVERLAP = 0.1  # the fraction of the teacher's generated semantic IDs that a matching catalog has


def check_catalog_matches(
    teacher: SemanticIdModel, assets: RetrievalAssets, catalog_path: Path, model_path: Path
) -> None:
    """Raise InputError if `teacher` was evidently trained on a different catalog than the one in `assets`."""
    if _is_catalog_mismatched(teacher, assets):
        raise InputError(
            f"{catalog_path} does not match {model_path}: the teacher scores these semantic IDs as less likely than "
            "random ones, and the IDs that it generates are not among them. Pass the catalog that it was trained on, "
            "or pass --no-check-catalog."
        )


def check_stored_codes_match(codes: np.ndarray, stored_codes: np.ndarray, catalog_path: Path, model_path: Path) -> None:
    """Raise InputError unless a catalog's `codes` resemble the `stored_codes` in a model's file, both (items, levels).

    A subset of the stored semantic IDs passes, and so does a superset.
    """
    ids = np.unique(_view_rows_as_scalars(codes))
    stored_ids = np.unique(_view_rows_as_scalars(stored_codes.astype(codes.dtype)))
    common_count = int(np.isin(ids, stored_ids).sum())
    if common_count < MIN_STORED_ID_OVERLAP * min(len(ids), len(stored_ids)):
        raise InputError(
            f"{catalog_path} does not match {model_path}: only {common_count:,} of its {len(ids):,} semantic IDs are "
            f"among those that the file stores. Pass the catalog that it was trained on, or pass --no-check-catalog."
        )


@torch.inference_mode()
def _is_catalog_mismatched(teacher: SemanticIdModel, assets: RetrievalAssets) -> bool:
    """Return True only if the teacher finds the catalog's IDs unlikely and also generates IDs outside the catalog.

    Both are required so that a subset of the training catalog passes, and so does a superset.
    """
    catalog = assets.catalog
    vocabulary = assets.config.vocabulary
    if len(catalog) < MIN_CATALOG_SIZE:
        return False

    # Each sample has a history of one random item, and another random item as its target.
    rows = np.random.default_rng(0).integers(len(catalog), size=2 * SAMPLE_COUNT)
    history_rows, target_rows = np.split(rows, 2)
    history_lengths = np.ones(SAMPLE_COUNT, np.int64)
    user_tokens = np.zeros(SAMPLE_COUNT, np.int64)
    tokens = assets.tokenize_histories(history_rows, history_lengths.cumsum(), history_lengths, user_tokens)
    states, valid_mask = teacher.encode(*to_padded_tensors(tokens, "cpu"))

    codes = torch.from_numpy(catalog.codes[target_rows]).long()
    level_log_probs = teacher.decode(states, valid_mask, codes)
    log_likelihood = sum(
        log_probs.log_softmax(1).gather(1, codes[:, level, None]).mean()
        for level, log_probs in enumerate(level_log_probs)
    )
    uniform_log_likelihood = -math.log(math.prod(vocabulary.codebooks))
    if not _is_trained(teacher, level_log_probs) or log_likelihood > uniform_log_likelihood:
        return False

    for level in range(vocabulary.level_count):  # greedy decoding, without the trie
        codes[:, level] = teacher.decode(states, valid_mask, codes)[level].argmax(1)
    generated_ids = np.unique(_view_rows_as_scalars(codes.int().numpy()))
    overlap = np.isin(generated_ids, _view_rows_as_scalars(catalog.codes)).mean()
    return bool(overlap < MIN_GENERATED_ID_OVERLAP)


def _is_trained(teacher: SemanticIdModel, level_log_probs: list[torch.Tensor]) -> bool:
    """Return False if the result of `teacher.decode` is that of random weights, which match no catalog."""
    if not teacher.config.level_softmax:
        return bool(level_log_probs[0].exp().sum(1).mean() > MIN_FIRST_LEVEL_PROBABILITY)
    entropy = sum(torch.special.entr(log_probs.exp()).sum(1).mean().item() for log_probs in level_log_probs)
    return entropy < MAX_RELATIVE_ENTROPY * math.log(math.prod(teacher.config.vocabulary.codebooks))


def _view_rows_as_scalars(codes: np.ndarray) -> np.ndarray:
    """View each row of `(items, levels)` as one opaque value, so that set operations compare entire semantic IDs."""
    return np.ascontiguousarray(codes).view(np.dtype((np.void, codes.itemsize * codes.shape[1])))
