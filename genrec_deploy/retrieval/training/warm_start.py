"""Initialization of a retrieval model from an existing checkpoint (`--from`), with support for new items."""

import dataclasses
from itertools import accumulate

import numpy as np
import torch

from genrec_deploy.artifacts.manifest import Checkpoint
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.core.logging import log_info
from genrec_deploy.retrieval.catalog.reader import read_catalog_source
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.checkpoint import read_model
from genrec_deploy.retrieval.config import SidMlpConfig
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.vocabulary import Vocabulary
from genrec_deploy.retrieval.modeling.base import Teacher
from genrec_deploy.retrieval.modeling.sid_mlp import SidMlp, build_student
from genrec_deploy.retrieval.modeling.tiger import Tiger
from genrec_deploy.retrieval.tokenizers.storage import find_tokenizer

INIT_NOISE_SCALE = 0.1  # the noise on a new code's weights, relative to the standard deviation of its level's weights


@torch.no_grad()
def warm_start_teacher(
    checkpoint: Checkpoint, catalog_source: CatalogSource | None, max_history: int | None
) -> tuple[Tiger, RetrievalAssets]:
    """Return a teacher with the weights of `checkpoint`, and its assets with the new items in `catalog_source` added.

    A codebook that is too small for the new items grows. `max_history` defaults to the checkpoint's.

    Raises:
        InputError: If `checkpoint` is not a TIGER teacher, or if `catalog_source` changes the codes of a known item.
    """
    if checkpoint.manifest.model != "tiger":
        raise InputError(f"--from {checkpoint.path} is a {checkpoint.manifest.model} model. Pass a TIGER teacher.")
    previous_teacher, assets = read_model(checkpoint)
    catalog = _update_catalog(assets.catalog, catalog_source) if catalog_source else assets.catalog
    log_info(f"warm start from {checkpoint.path}, with {len(catalog) - len(assets.catalog):,} new items")

    previous_config = previous_teacher.config
    previous_vocabulary = previous_config.vocabulary
    vocabulary = _grow_vocabulary(previous_vocabulary, catalog, max_history or previous_vocabulary.history)
    added_token_count = vocabulary.size - previous_vocabulary.size
    output_row_count = previous_config.outputs + added_token_count if previous_config.outputs else None
    teacher = Tiger(previous_config.model_copy(update={"vocabulary": vocabulary, "outputs": output_row_count}))

    token_map = _map_tokens(previous_vocabulary, vocabulary, previous_config.outputs or previous_vocabulary.size)
    state_dict = teacher.state_dict()
    for key, tensor in previous_teacher.state_dict().items():
        if key.startswith(("embedding.", "output.")):
            state_dict[key][token_map[: len(tensor)]] = tensor
        else:
            state_dict[key][...] = tensor
    _initialize_new_codes(teacher, catalog, token_map)
    return teacher, dataclasses.replace(assets, config=teacher.config, catalog=catalog)


def _update_catalog(previous: Catalog, catalog_source: CatalogSource) -> Catalog:
    """Add the file's new items. If `tokenize` wrote it, also apply its withdrawals and restorations."""
    file_catalog = read_catalog_source(catalog_source)
    catalog = previous.merge_with(file_catalog, catalog_source.path)
    if tokenizer := find_tokenizer(catalog_source.path):
        rows = catalog.ids.find_rows(tokenizer.items)
        is_known = rows >= 0
        is_in_file = file_catalog.ids.find_rows(tokenizer.items) >= 0
        catalog.live[rows[is_known]] = is_in_file[is_known]
    return catalog


def _grow_vocabulary(previous: Vocabulary, catalog: Catalog, max_history: int) -> Vocabulary:
    """Enlarge each codebook that cannot hold the codes of `catalog`, and shift the tokens that follow it."""
    sizes = zip(previous.codebooks, catalog.min_codebook_sizes, catalog.reserve_codebooks(), strict=True)
    codebooks = tuple(size if min_size <= size else reserved_size for size, min_size, reserved_size in sizes)
    Vocabulary.from_codebooks(codebooks, max_history)  # raises InputError if `max_history` is over the limit
    added_count = sum(codebooks) - sum(previous.codebooks)
    return previous.replace_fields(
        codebooks=codebooks,
        offsets=list(accumulate(codebooks[:-1], initial=1)),
        history=max_history,
        size=previous.size + added_count,
        first_user=previous.first_user + added_count,
        end=previous.end + added_count if previous.end else previous.end,
        separator=previous.separator + added_count if previous.separator else None,
        start=previous.start + added_count if previous.start else previous.start,  # the padding token stays at 0
    )


def _map_tokens(previous: Vocabulary, grown: Vocabulary, token_count: int) -> np.ndarray:
    """Return the index in `grown` of each of `token_count` previous tokens, which include output-only tokens."""
    token_map = np.arange(token_count)
    for level in range(previous.level_count):
        token_map[previous.get_codebook_slice(level).stop :] += grown.codebooks[level] - previous.codebooks[level]
    return token_map


def _initialize_new_codes(teacher: Tiger, catalog: Catalog, token_map: np.ndarray) -> None:
    """Set the weights of each untrained code to the mean of its level's trained codes, plus noise.

    This applies to the codes that a codebook gained, and to those that an imported teacher lacked and `catalog` now
    uses. A code that was in the vocabulary but unused needs nothing: training has already made it unlikely.
    """
    vocabulary = teacher.config.vocabulary
    all_tokens = np.arange(vocabulary.size)
    is_added = ~np.isin(all_tokens, token_map)
    is_trained = ~is_added
    matrices = [teacher.embedding.weight]
    if teacher.output:
        is_trained &= teacher.output.absent[: vocabulary.size].numpy() == 0
        matrices.append(teacher.output.weight)

    for level, codes in enumerate(catalog.codes.T):
        tokens = all_tokens[vocabulary.get_codebook_slice(level)]
        is_in_catalog = np.isin(tokens - tokens[0], codes)
        trained_tokens = tokens[is_trained[tokens]]
        new_tokens = tokens[~is_trained[tokens] & (is_in_catalog | is_added[tokens])]
        for matrix in matrices:
            std, mean = torch.std_mean(matrix[trained_tokens], 0, correction=0)
            matrix[new_tokens] = mean + INIT_NOISE_SCALE * std * torch.randn_like(matrix[new_tokens])
        if teacher.output:
            teacher.output.absent[new_tokens] = 0


@torch.no_grad()
def warm_start_student(
    checkpoint: Checkpoint, teacher: Teacher, teacher_assets: RetrievalAssets, preset_config: SidMlpConfig
) -> SidMlp:
    """Return a student of `teacher` whose trainable layers have the sizes and the weights of `checkpoint`.

    The layers that a student inherits, such as the embedding, come from `teacher`. `preset_config` only determines
    which type of student the checkpoint must be.

    Raises:
        InputError: If the checkpoint is another kind of model, if its teacher had another architecture or width, or if
            an item has different codes in the two catalogs.
    """
    expected_model = preset_config.model
    if checkpoint.manifest.model != expected_model:
        raise InputError(
            f"--from {checkpoint.path} is a {checkpoint.manifest.model} model, "
            f"but the preset trains a {expected_model} student."
        )
    previous_student, previous_assets = read_model(checkpoint)
    previous_config = previous_student.config
    assert previous_config.student
    teacher_config = teacher.config
    is_same_architecture = bool(previous_config.language) == bool(teacher_config.language)
    if previous_student.inherited_prefixes and not (
        is_same_architecture and previous_config.width == teacher_config.width
    ):
        raise InputError(f"--from {checkpoint.path} had a teacher of another architecture or width. Remove --from.")
    teacher_assets.catalog.merge_with(previous_assets.catalog, checkpoint.path)  # raises if an item's codes differ

    student = build_student(teacher, previous_config.student)
    state_dict = student.state_dict()
    for key, tensor in previous_student.state_dict().items():
        if key.startswith(student.inherited_prefixes):
            continue
        if key == "embedding.weight":  # a codebook of another size shifts the rows of the later ones
            for level in range(teacher_config.vocabulary.level_count):
                rows = state_dict[key][student.config.vocabulary.get_codebook_slice(level)]
                previous_rows = tensor[previous_config.vocabulary.get_codebook_slice(level)]
                rows[: len(previous_rows)] = previous_rows[: len(rows)]
        else:
            # The size of a codebook or of the history may have changed, so copy the region that both tensors have.
            overlap = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, state_dict[key].shape, strict=True))
            state_dict[key][overlap] = tensor[overlap]
    return student
