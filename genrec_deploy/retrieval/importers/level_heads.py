"""Converts a T5 that has one output head for each level, as in snap-research/GRID and EdoardoBotta/RQ-VAE-Recommender.

Such a model has no vocabulary. Its codes share one embedding table, and its start, separator and user vectors are
separate parameters. Each of them becomes a token of a TIGER teacher.
"""

import re
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from genrec_deploy.artifacts.external_weights import ExternalStateDict
from genrec_deploy.artifacts.npy_reader import MATRIX_SUFFIXES
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.logging import log_info
from genrec_deploy.retrieval.catalog.reader import CATALOG_BUFFER_KEY
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.checkpoint import build_uninitialized_model
from genrec_deploy.retrieval.config import RetrievalConfig
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.users import IntegerUsers, Users
from genrec_deploy.retrieval.data.vocabulary import Vocabulary
from genrec_deploy.retrieval.importers.catalog_check import check_catalog_matches, check_stored_codes_match
from genrec_deploy.retrieval.importers.layout import LevelHeadLayout
from genrec_deploy.retrieval.importers.t5_stacks import StackPrefixes, infer_t5_config, load_stack_weights
from genrec_deploy.retrieval.importers.t5_tokens import describe_out_of_range_code, read_user_table
from genrec_deploy.retrieval.modeling.base import SemanticIdModel


class KeyNames(NamedTuple):
    """The state dict keys that differ between the architectures."""

    codes: str  # the embedding of the codes, whose codebooks follow one another
    start: str  # the decoder's first input
    heads: str  # the list of output matrices
    stacks: StackPrefixes


# By `LevelHeadLayout.architecture`, which is also the name of a built-in layout.
KEY_NAMES = {
    "grid": KeyNames(
        codes="item_sid_embedding_table_encoder.weight",
        start="decoder.bos_token",
        heads="decoder.decoder_mlp",
        stacks=StackPrefixes("encoder.encoder.encoder", "decoder.decoder"),
    ),
    "rqvae-recommender": KeyNames(
        codes="item_sid_embedding_table.weight",
        start="bos_token",
        heads="decoder_mlp",
        stacks=StackPrefixes("encoder.encoder", "t5_decoder"),
    ),
}
SEPARATOR_KEY = "sep_token"  # optional
USERS_KEY = "user_embedding.weight"  # optional
# GRID registers its encoder a second time as `model`. No code reads the token embeddings of the stacks.
UNUSED_KEY_PATTERN = re.compile(rf"model\.encoder\..*|.*\.(shared|embed_tokens)\.weight|{CATALOG_BUFFER_KEY}")


def detect_architecture(weights: ExternalStateDict) -> str | None:
    """Return the entry of `KEY_NAMES` whose keys `weights` has, under any prefix, or None."""
    for architecture, names in KEY_NAMES.items():
        expected_keys = (names.codes, f"{names.stacks.decoder}.final_layer_norm.weight")
        if all(weights.count_keys(rf"(.*\.)?{re.escape(key)}") for key in expected_keys):
            return architecture
    return None


def convert_level_head_model(
    weights: ExternalStateDict,
    layout: LevelHeadLayout,
    catalog: Catalog,
    catalog_path: Path,
    max_history: int | None,
    codebook_sizes: tuple[int, ...] | None,
    users_path: Path | None,
) -> tuple[SemanticIdModel, RetrievalAssets]:
    """Return the teacher and its assets, and log the settings that `weights` does not reveal. See `import_teacher`."""
    names = KEY_NAMES[layout.architecture]
    weights.strip_parent_prefix(names.codes)
    weights.used_keys.update(filter(UNUSED_KEY_PATTERN.fullmatch, weights.state_dict))
    code_count, width = weights.get_matrix_shape(names.codes)
    level_count = weights.count_keys(rf"{re.escape(names.heads)}\.\d+\.weight")
    # With no head, reading the first one raises an InputError that names its key.
    heads = [_read_matrix(weights, f"{names.heads}.{level}.weight", width) for level in range(max(level_count, 1))]
    codebooks = tuple(map(len, heads))
    _check_codebooks(codebooks, code_count, codebook_sizes, weights.path)
    _check_catalog_fits(catalog, codebooks, catalog_path, weights.path)

    code_embedding = weights[names.codes]
    user_embedding = _read_optional_matrix(weights, USERS_KEY, width)
    separator = _read_optional_matrix(weights, SEPARATOR_KEY, width, row_count=1)
    start = _read_matrix(weights, names.start, width, row_count=1)
    padding = code_embedding[:1]  # the external code embeds padding as the first code
    embedding = torch.cat([padding, code_embedding, user_embedding, separator, start])
    output_matrix = F.pad(torch.cat(heads), (0, 0, len(padding), len(embedding) - len(padding) - code_count))
    token_weights = {
        "embedding.weight": embedding,
        "output.weight": output_matrix,
        "output.absent": torch.zeros(len(embedding)),
    }

    users = _build_users(len(user_embedding), users_path, weights.path)
    vocabulary = Vocabulary.from_codebooks(
        codebooks,
        max_history or layout.history,
        user_tokens=len(user_embedding),
        has_end_token=False,
        extra_token_count=len(separator) + len(start),
    )
    vocabulary = vocabulary.replace_fields(
        start=vocabulary.size - 1,
        separator=vocabulary.size - 2 if len(separator) else None,
        integer_users=isinstance(users, IntegerUsers),
    )
    t5_config = infer_t5_config(weights, names.stacks, layout)
    config = RetrievalConfig(vocabulary=vocabulary, t5=t5_config, outputs=vocabulary.size, level_softmax=True)
    teacher = build_uninitialized_model(config)
    load_stack_weights(teacher, weights, names.stacks, token_weights)
    _log_assumptions(layout, config, catalog_path, is_history_assumed=max_history is None)
    return teacher, RetrievalAssets(config, catalog, users)


def check_level_head_catalog(
    teacher: SemanticIdModel, assets: RetrievalAssets, weights: ExternalStateDict, catalog_path: Path
) -> None:
    """Raise InputError if `teacher` was trained on another catalog, as the one that `weights` may store shows."""
    codes = assets.catalog.codes
    stored_codes = weights.state_dict.get(CATALOG_BUFFER_KEY)
    if isinstance(stored_codes, Tensor) and stored_codes.shape[1:] == codes.shape[1:]:
        check_stored_codes_match(codes, stored_codes.long().numpy(), catalog_path, weights.path)
    else:
        check_catalog_matches(teacher, assets, catalog_path, weights.path)


def _read_matrix(weights: ExternalStateDict, key: str, width: int, row_count: int | None = None) -> Tensor:
    """Return the tensor `key`. Raise InputError unless it has `width` columns and, if set, `row_count` rows."""
    shape = weights.get_matrix_shape(key)
    expected_shape = (row_count or max(shape[0], 1), width)
    if shape != expected_shape:
        raise InputError(f"{weights.path}: {key} has the shape {shape}, not {expected_shape}.")
    return weights[key]


def _read_optional_matrix(weights: ExternalStateDict, key: str, width: int, row_count: int | None = None) -> Tensor:
    """Return the result of `_read_matrix`, or a matrix with no rows if `weights` lacks `key`."""
    return _read_matrix(weights, key, width, row_count) if key in weights.state_dict else torch.empty(0, width)


def _check_codebooks(
    codebooks: tuple[int, ...], code_count: int, provided_sizes: tuple[int, ...] | None, model_path: Path
) -> None:
    """Check the heads' sizes, `codebooks`, against the embedding's `code_count` and against --codebook-size."""
    description = f"{model_path} has output heads of {'/'.join(map(str, codebooks))} codes"
    if sum(codebooks) != code_count:
        raise InputError(f"{description}, but its embedding has {code_count} codes.")
    if provided_sizes and codebooks not in (provided_sizes, provided_sizes * len(codebooks)):
        raise InputError(f"{description}, which differs from --codebook-size. Remove the option.")


def _check_catalog_fits(catalog: Catalog, codebooks: tuple[int, ...], catalog_path: Path, model_path: Path) -> None:
    mismatch = f"{catalog_path} does not match {model_path}"
    hint = "Pass the catalog that it was trained on"
    level_count = catalog.codes.shape[1]
    if level_count != len(codebooks):
        if level_count > len(codebooks):
            hint += f", with only the first {len(codebooks)} codes of each item"
        raise InputError(
            f"{mismatch}: it has {level_count} codes per item, but there are {len(codebooks)} output heads. {hint}."
        )
    if reason := describe_out_of_range_code(catalog, codebooks):
        raise InputError(f"{mismatch}: {reason}. {hint}.")


def _build_users(user_token_count: int, users_path: Path | None, model_path: Path) -> Users | None:
    if user_token_count > 1:
        return read_user_table(users_path, user_token_count) if users_path else IntegerUsers(user_token_count)
    if users_path:
        raise InputError(f"{model_path} does not distinguish users. Remove --users.")
    return None


def _log_assumptions(
    layout: LevelHeadLayout, config: RetrievalConfig, catalog_path: Path, is_history_assumed: bool
) -> None:
    """Log each setting that comes from a default, because neither the weights nor the catalog file store it."""
    assert config.t5
    vocabulary = config.vocabulary
    if is_history_assumed:
        log_info(f"assuming a history of {vocabulary.history} items. For another length, pass --max-history.")
    if catalog_path.suffix.lower() in MATRIX_SUFFIXES:
        log_info(
            f"numbering the items of {catalog_path} from {layout.first_item}. "
            "For another first ID, set first_item in a layout."
        )
    if vocabulary.integer_users:
        log_info(
            f"assuming that user IDs are the integers that the model was trained on, which it reads modulo "
            f"{vocabulary.user_tokens:,}. For other IDs, pass their user2id file as --users."
        )
    settings = config.t5.model_dump(include={"feed_forward", "max_distance", "epsilon"} - layout.model_fields_set)
    if settings:
        assignments = ", ".join(f"{name} = {value}" for name, value in settings.items())
        log_info(f"assuming {assignments}. For other values, set them in a layout.")
