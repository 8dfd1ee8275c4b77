"""Imports a T5 that other code trained, as a TIGER teacher."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from genrec_deploy.artifacts.external_weights import ExternalStateDict, describe_source_file, read_weights
from genrec_deploy.artifacts.transformers_directory import read_transformers_config
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.retrieval.catalog.reader import read_catalog
from genrec_deploy.retrieval.checkpoint import build_uninitialized_model, write_model
from genrec_deploy.retrieval.config import RetrievalConfig
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.importers.catalog_check import check_catalog_matches
from genrec_deploy.retrieval.importers.layout import Layout, LevelHeadLayout, list_builtin_layouts, read_layout
from genrec_deploy.retrieval.importers.level_heads import (
    check_level_head_catalog,
    convert_level_head_model,
    detect_architecture,
)
from genrec_deploy.retrieval.importers.t5_stacks import StackPrefixes, infer_t5_config, load_stack_weights
from genrec_deploy.retrieval.importers.t5_tokens import VocabularyMapper
from genrec_deploy.retrieval.importers.t5_transformers import (
    apply_transformers_config,
    check_config_sizes,
    check_t5_scores,
)
from genrec_deploy.retrieval.importers.token_remapping import remap_embeddings

EMBEDDING_KEYS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
OUTPUT_KEY = "lm_head.weight"
# Early T5 checkpoints have this tensor, which no implementation reads.
UNUSED_BIAS_KEY = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
ENCODER_NORM_KEY = "encoder.final_layer_norm.weight"  # every T5 has it, so it locates the prefix
DEFAULT_LAYOUT = "genrec"


def import_teacher(
    model_path: Path,
    catalog_path: Path,
    output: ArtifactWriter,
    *,
    layout_name: str | None = None,
    max_history: int | None = None,
    codebook_sizes: tuple[int, ...] | None = None,
    users_path: Path | None = None,
    check_catalog: bool = True,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> None:
    """Convert an external T5, and write it as a checkpoint.

    Args:
        model_path: A state dict file, or a transformers directory. Its config.json, if any, overrides the layout.
        layout_name: A built-in name or a TOML file's path. Without it, the key names must identify the layout.
        max_history: Defaults to the layout's.
        codebook_sizes: One size for all levels, or one per level.
        users_path: The user2id file, for a layout with several numbered user tokens.
        check_catalog: Whether to reject a catalog on which the teacher was evidently not trained.
        columns: The catalog's column names, as `read_catalog` takes them.
        encoding: The catalog's text encoding.

    Raises:
        InputError: If the weights, the layout and the catalog are malformed or inconsistent, or if a model with a
            config.json scores differently in transformers.
    """
    layout = read_layout(layout_name) if layout_name else None
    output.check_destination("checkpoint", model_path)
    transformers_config = read_transformers_config(model_path)
    model_type = transformers_config.get("model_type", "t5")
    if model_type not in ("t5", "mt5"):
        raise InputError(
            f"{model_path} is a {format_value(model_type)} model, not a T5. For a language model, pass its --prompt."
        )
    contents = read_weights(model_path)
    if "model_type" in contents and "model_state_dict" in contents and "args" in contents:
        raise InputError(f"{model_path} is a student. Import its teacher first, then pass that as --teacher.")
    weights = ExternalStateDict(model_path, contents, "a T5")
    layout_name = layout_name or _detect_layout(weights)
    layout = layout or read_layout(layout_name)
    layout_stem = Path(layout_name).stem
    weights.model_description = f"a T5 in the {layout_stem} layout"
    _check_architecture(weights, layout)
    origin = describe_source_file(model_path) | {"layout": layout_stem}

    if isinstance(layout, LevelHeadLayout):
        catalog = read_catalog(catalog_path, layout.first_item, columns, encoding=encoding)
        teacher, assets = convert_level_head_model(
            weights, layout, catalog, catalog_path, max_history, codebook_sizes, users_path
        )
        if check_catalog:
            check_level_head_catalog(teacher, assets, weights, catalog_path)
        write_model(teacher, assets, origin, output)
        return

    weights.strip_parent_prefix(layout.prefix + ENCODER_NORM_KEY)
    weights.strip_prefix(layout.prefix)
    has_config = bool(transformers_config)
    if has_config:
        layout = apply_transformers_config(layout, transformers_config, model_path)
    catalog = read_catalog(catalog_path, layout.first_item, columns, encoding=encoding)

    embedding, output_matrix = _read_embedding_and_output(weights, layout.tied, has_config)
    mapper = VocabularyMapper(layout, model_path, len(embedding), catalog, catalog_path, codebook_sizes, users_path)
    mapping = mapper.build_vocabulary(max_history or layout.history)
    token_weights = _remap_token_weights(embedding, output_matrix, mapping.external_tokens, layout.tied)

    t5_config = infer_t5_config(weights, StackPrefixes(), layout)
    check_config_sizes(transformers_config, t5_config, model_path)
    output_row_count = len(token_weights["output.weight"]) if "output.weight" in token_weights else None
    config = RetrievalConfig(vocabulary=mapping.vocabulary, t5=t5_config, outputs=output_row_count)
    teacher = build_uninitialized_model(config)
    weights.used_keys.add(UNUSED_BIAS_KEY)
    load_stack_weights(teacher, weights, StackPrefixes(), token_weights)

    assets = RetrievalAssets(config, catalog, mapping.users)
    if has_config:
        check_t5_scores(teacher, assets, mapping.external_tokens, weights, transformers_config)
    if check_catalog:
        check_catalog_matches(teacher, assets, catalog_path, model_path)
    write_model(teacher, assets, origin, output)


def _check_architecture(weights: ExternalStateDict, layout: Layout | LevelHeadLayout) -> None:
    """Raise InputError if the key names are those of an architecture that `layout` does not describe."""
    architecture = detect_architecture(weights)
    if architecture and not (isinstance(layout, LevelHeadLayout) and layout.architecture == architecture):
        raise InputError(
            f"{weights.path} is not {weights.model_description}: it has the keys of the {architecture} layout. "
            f'Pass --layout {architecture}, or a TOML file with architecture = "{architecture}".'
        )


def _detect_layout(weights: ExternalStateDict) -> str:
    """Return the name of the built-in layout that the keys identify, or raise InputError.

    Among the prefixes of a plain T5, only that of `DEFAULT_LAYOUT` identifies a code base. Other code bases save the
    same keys, with different meanings of the tokens.
    """
    if architecture := detect_architecture(weights):
        return architecture
    layouts = {name: read_layout(name) for name in list_builtin_layouts()}
    matching_names = [
        name
        for name, layout in layouts.items()
        if isinstance(layout, Layout) and layout.prefix + ENCODER_NORM_KEY in weights.state_dict
    ]
    if matching_names == [DEFAULT_LAYOUT]:
        return DEFAULT_LAYOUT
    matches = " and ".join(matching_names) or "no built-in layout"
    raise InputError(
        f"{weights.path} does not identify its token layout, and a wrong layout would silently return wrong items. "
        f"Pass --layout: one of {', '.join(layouts)}, or a TOML file. Its keys match {matches}."
    )


def _read_embedding_and_output(weights: ExternalStateDict, is_tied: bool, has_config: bool) -> tuple[Tensor, Tensor]:
    """Return the embedding and the output matrix, both `(external vocabulary, width)`."""
    # The embedding has several keys, of which safetensors saves an arbitrary one. Those that are present must be equal.
    alias_keys = (*EMBEDDING_KEYS, OUTPUT_KEY) if is_tied else EMBEDDING_KEYS
    present_keys = [key for key in alias_keys if key in weights.state_dict]
    embedding_key = present_keys[0] if present_keys else EMBEDDING_KEYS[0]  # reading a missing key raises InputError
    shape = weights.get_matrix_shape(embedding_key)
    embedding = weights[embedding_key]
    for key in present_keys[1:]:
        if not torch.equal(weights[key], embedding):
            fix = "use a layout with tied = false"
            if has_config:
                fix = 'set "tie_word_embeddings" and "scale_decoder_outputs" to false in config.json'
            hint = f" For an untied T5, {fix}." if key == OUTPUT_KEY else ""
            raise InputError(
                f"{weights.path}: {key} differs from the shared embedding, "
                f"but they are equal in {weights.model_description}.{hint}"
            )

    # transformers 5 ties the two matrices whatever its configuration says, and then saves only one in its directory.
    if OUTPUT_KEY not in weights.state_dict and (is_tied or has_config):
        return embedding, embedding
    output_matrix = weights[OUTPUT_KEY]
    if output_matrix.shape != shape:
        raise InputError(f"{weights.path}: {OUTPUT_KEY} has the shape {tuple(output_matrix.shape)}, not {shape}.")
    return embedding, output_matrix


def _remap_token_weights(
    embedding: Tensor, output_matrix: Tensor, external_tokens: np.ndarray, is_tied: bool
) -> dict[str, Tensor]:
    """Return the teacher's per-token state dict entries. A tied model stays tied if its tokens are only permuted."""
    if is_tied:
        if np.array_equal(np.sort(external_tokens), np.arange(len(embedding))):
            return {"embedding.weight": embedding[external_tokens]}
        output_matrix = output_matrix * output_matrix.shape[1] ** -0.5  # a tied T5 scales its decoder's output
    return remap_embeddings(external_tokens, embedding[external_tokens], output_matrix)
