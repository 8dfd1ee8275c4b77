"""Assigns semantic IDs to items: the quantizer's codes, then a last code that resolves collisions between them."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core import devices
from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.data.io.documents import read_mapping
from genrec_deploy.data.ragged import sample_indices
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.catalog.tables import Catalog, compute_collision_indices
from genrec_deploy.retrieval.data.vocabulary import MAX_CODEBOOK_SIZE
from genrec_deploy.retrieval.tokenizers import rq_vae
from genrec_deploy.retrieval.tokenizers.items import Items, read_items
from genrec_deploy.retrieval.tokenizers.quantizer import CHUNK_SIZE, ResidualQuantizer
from genrec_deploy.retrieval.tokenizers.result import CosineSimilarity, Method, TokenizeResult
from genrec_deploy.retrieval.tokenizers.storage import (
    CATALOG_SUFFIXES,
    ItemStatus,
    Tokenizer,
    TokenizerConfig,
    get_tokenizer_path,
)
from genrec_deploy.retrieval.tokenizers.text_embedding import embed_texts
from genrec_deploy.training.config import RunOptions

DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PROBE_TEXT = "A pair of blue running shoes, size 42."  # its embedding is the fingerprint of a text model
MIN_PROBE_COSINE = 0.99  # between two fingerprints of the same text model
MAX_SAMPLE_SIZE = 200_000  # the items that fit the quantizer; all items get codes
MAX_DEFAULT_CODEBOOK_SIZE = 256
MIN_ITEMS_PER_CODE = 8  # for the default codebook size
MAX_EMBEDDING_MAGNITUDE = 1e15


@dataclass(frozen=True)
class TokenizeOptions:
    """The options of `tokenize`. `method`, `digits` and `codes` apply only when a new tokenizer is fitted.

    Attributes:
        method: The quantization method.
        digits: The number of quantizer levels, without the last code that resolves collisions.
        codes: The codebook size of each level. None derives it from the item count.
        text_model: A sentence-transformers name or directory. None selects the previous tokenizer's or the default.
        fields: The text fields to embed. If empty, the previous tokenizer's, or those that `read_items` detects.
        ids: For a matrix, a text file with the item ID of each row.
        first_id: For a matrix without `ids`, the item ID of its first row.
        replace_items: Whether to withdraw each item of the previous catalog that is not in the input.
    """

    method: Method = "rq-kmeans"
    digits: int = 3
    codes: int | None = None
    text_model: str | None = None
    fields: tuple[str, ...] = ()
    ids: Path | None = None
    first_id: int | None = None
    replace_items: bool = False


@dataclass(frozen=True)
class _Embeddings:
    """The embeddings of the new items, and how they were computed if the items have text."""

    vectors: np.ndarray  # (new items, width)
    text_model: str | None = None
    probe: tuple[float, ...] = ()  # the embedding of `PROBE_TEXT`
    fields: tuple[str, ...] = ()


def tokenize_items(
    source: DataSource, output: ArtifactWriter, run: RunOptions, options: TokenizeOptions
) -> TokenizeResult:
    """Assign a semantic ID to each item in `source`, and write the catalog and its tokenizer to `output.path`.

    If `run.start_from` names a previous catalog, its tokenizer is reused and its items keep their semantic IDs.
    Otherwise a new tokenizer is fitted, which reseeds torch's global generator with `run.seed`.

    Raises:
        InputError: If the items are invalid or do not match the previous tokenizer, or the output cannot be replaced.
    """
    _check_output_path(output, source.path, run.start_from)
    devices.require_device(run.device)
    previous = Tokenizer.load(get_tokenizer_path(run.start_from)) if run.start_from else None
    fields = options.fields or (previous.config.fields if previous else ())
    items = read_items(source, fields, options.ids, options.first_id)
    IdIndex.from_strings(items.ids, source.path)  # raises for an ID that a catalog cannot store
    text_model = _resolve_text_model(items, options, previous, source.path)
    known_ids = set(previous.items if previous else ())
    new_rows = [row for row, item_id in enumerate(items.ids) if item_id not in known_ids]

    tokenizer = previous
    cosine = None
    if new_rows:
        if text_model:
            embeddings = _embed_item_texts(items, new_rows, text_model, run.device)
        else:
            embeddings = _Embeddings(_select_vectors(items, new_rows, source.path))
        if previous:
            _check_embeddings(embeddings, previous.config, source.path)
        tokenizer = previous or _fit_tokenizer(embeddings, options, run)
        codes = tokenizer.quantizer.to(run.device).compute_codes(embeddings.vectors)
        cosine = _compute_cosine_similarity(embeddings.vectors, codes[:, 0])
        tokenizer = _append_items(tokenizer, [items.ids[row] for row in new_rows], codes)
    assert tokenizer

    previous_items = _read_live_items(previous, run.start_from) if previous and run.start_from else set()
    input_items = set(items.ids)
    carried_items = set() if options.replace_items else previous_items
    tokenizer = replace(tokenizer, statuses=_assign_statuses(tokenizer.items, input_items, carried_items))
    tokenizer.save(output.path)
    withdrawn_count = len(previous_items - carried_items - input_items)
    return _build_result(tokenizer, output.path, len(new_rows), withdrawn_count, cosine)


def _check_output_path(output: ArtifactWriter, source_path: Path, previous_catalog: Path | None) -> None:
    """Raise InputError if writing the output would destroy another file, or reassign IDs without `--force`."""
    path = output.path
    if path.suffix.lower() not in CATALOG_SUFFIXES:
        raise InputError(f"a catalog is written as JSON, but {path} has another suffix. Use the suffix .json.")
    if path.resolve() == source_path.resolve():
        raise InputError(f"writing {path} would change the input. Choose another -o.")
    tokenizer_path = get_tokenizer_path(path)
    if os.path.lexists(path) and not tokenizer_path.is_file():
        raise InputError(f"{path} already exists, and --force replaces only what `tokenize` wrote. Choose another -o.")
    # An in-place update changes no existing semantic ID, so it does not need --force.
    is_in_place = previous_catalog and get_tokenizer_path(previous_catalog).resolve() == tokenizer_path.resolve()
    if tokenizer_path.exists() and not (output.force or is_in_place):
        raise InputError(
            f"{tokenizer_path} already exists. To add items and keep the others' IDs, pass --from {path}. "
            "--force gives every item a new ID."
        )


def _resolve_text_model(items: Items, options: TokenizeOptions, previous: Tokenizer | None, path: Path) -> str | None:
    """Return the model that embeds the items' text, or None if they have embeddings."""
    has_text = bool(items.texts)
    if options.text_model:
        text_model: str | None = options.text_model
    elif previous:
        text_model = previous.config.text_model or None
    else:
        text_model = DEFAULT_TEXT_MODEL if has_text else None

    differs_from_previous = previous is not None and bool(previous.config.text_model) != has_text
    if bool(text_model) != has_text or differs_from_previous:
        raise InputError(f"{path} has {'text' if has_text else 'embeddings'}, which this tokenizer does not read.")
    return text_model


def _embed_item_texts(items: Items, rows: list[int], text_model: str, device: devices.Device) -> _Embeddings:
    """Embed the text of the items at `rows`, and `PROBE_TEXT` with it."""
    assert items.texts
    vectors = embed_texts([PROBE_TEXT, *(items.texts[row] for row in rows)], text_model, device)
    return _Embeddings(vectors[1:], text_model, probe=tuple(vectors[0].tolist()), fields=items.fields)


def _select_vectors(items: Items, rows: list[int], path: Path) -> np.ndarray:
    """Return the input embeddings at `rows`. Raise InputError if one has a NaN or an excessive value."""
    assert items.vectors is not None
    vectors = items.vectors if len(rows) == len(items.ids) else items.vectors[rows]
    for start in range(0, len(vectors), CHUNK_SIZE):
        chunk = vectors[start : start + CHUNK_SIZE].astype(np.float64)
        is_valid = (abs(chunk) < MAX_EMBEDDING_MAGNITUDE).all(1)
        if not is_valid.all():
            item_id = items.ids[rows[start + is_valid.argmin()]]
            raise InputError(
                f"{path}, item {format_value(item_id)}: its embedding has an empty, NaN or non-numeric value, or one "
                f"of magnitude {MAX_EMBEDDING_MAGNITUDE:g} or more. Write each value as a number such as -0.25."
            )
    return vectors


def _check_embeddings(embeddings: _Embeddings, config: TokenizerConfig, path: Path) -> None:
    """Raise InputError if the text model or the width of `embeddings` is not that of an existing tokenizer."""
    if embeddings.text_model:
        is_same_width = len(embeddings.probe) == len(config.probe)
        if not is_same_width or np.dot(embeddings.probe, config.probe) < MIN_PROBE_COSINE:
            raise InputError(
                f"{format_value(embeddings.text_model)} is not the text model that the tokenizer was fitted with. "
                "Pass the original model as --text-model."
            )
    width = embeddings.vectors.shape[1]
    if width != config.widths[0]:
        raise InputError(f"{path} has embeddings of width {width}, but the tokenizer expects {config.widths[0]}.")


def _fit_tokenizer(embeddings: _Embeddings, options: TokenizeOptions, run: RunOptions) -> Tokenizer:
    """Fit a quantizer to a sample of `embeddings`, and return a tokenizer that has no items yet.

    This reseeds torch's global generator with `run.seed`.
    """
    sample_rows = sample_indices(np.arange(len(embeddings.vectors)), MAX_SAMPLE_SIZE)
    sample = np.array(embeddings.vectors[sample_rows], np.float32)
    codebook_size = options.codes or min(MAX_DEFAULT_CODEBOOK_SIZE, max(2, len(sample) // MIN_ITEMS_PER_CODE))
    if len(sample) < codebook_size:
        raise InputError(
            f"{len(sample):,} items are too few for a codebook size of {codebook_size:,}. "
            "Provide more items, or pass a smaller --codebook-size."
        )
    scale = float(sample.var(0).mean()) ** 0.5
    if not scale:
        raise InputError("every item has the same embedding, so the quantizer cannot distinguish them.")

    widths = [sample.shape[1]]
    if options.method == "rq-vae":
        widths += rq_vae.ENCODER_WIDTHS
    config_values = {
        "method": options.method,
        "widths": widths,
        "digits": options.digits,
        "codes": codebook_size,
        "text_model": embeddings.text_model,
        "probe": list(embeddings.probe),
        "fields": embeddings.fields,
    }
    config = validate_config(TokenizerConfig, config_values, "tokenize")

    log_info(f"fitting {options.method} to {len(sample):,} items")
    torch.manual_seed(run.seed)
    quantizer = ResidualQuantizer(widths, options.digits, codebook_size)
    quantizer.mean[:] = torch.from_numpy(sample.mean(0))
    quantizer.scale[...] = scale
    standardized = quantizer.to(run.device).standardize_vectors(sample)
    if options.method == "rq-vae":
        rq_vae.train_rq_vae(quantizer, standardized, run)
    else:
        quantizer.fit_codebooks(standardized, run.seed)
    empty_codes = np.empty((0, options.digits + 1), np.int32)
    return Tokenizer(config, quantizer, items=[], codes=empty_codes, statuses=np.empty(0, np.int8))


def _compute_cosine_similarity(vectors: np.ndarray, first_codes: np.ndarray) -> CosineSimilarity | None:
    """Return the mean cosine of pairs with the same first code and of other pairs, or None if either set is empty."""
    rows = sample_indices(np.arange(len(vectors)), MAX_SAMPLE_SIZE)
    item_count = len(rows)
    unit_vectors = torch.nn.functional.normalize(torch.from_numpy(np.array(vectors[rows], np.float32)))
    code_sums = unit_vectors.new_zeros(first_codes.max() + 1, unit_vectors.shape[1])
    code_sums = code_sums.index_add_(0, torch.from_numpy(first_codes[rows]), unit_vectors).double()

    # The squared norm of a sum of unit vectors is the sum of the cosines of all ordered pairs, self-pairs included.
    same_code_total = code_sums.square().sum().item()
    all_pairs_total = code_sums.sum(0).square().sum().item()
    same_code_pair_count = int(np.square(np.bincount(first_codes[rows])).sum())
    if same_code_pair_count in (item_count, item_count**2):
        return None
    self_pairs_total = unit_vectors.double().square().sum().item()
    return CosineSimilarity(
        same_first_code=(same_code_total - self_pairs_total) / (same_code_pair_count - item_count),
        other=(all_pairs_total - same_code_total) / (item_count**2 - same_code_pair_count),
    )


def _append_items(tokenizer: Tokenizer, item_ids: list[str], codes: np.ndarray) -> Tokenizer:
    """Return `tokenizer` with new items, whose quantizer `codes` get a last code. `statuses` is not extended."""
    quantizer_codes = np.vstack([tokenizer.codes[:, :-1], codes])
    collision_indices = compute_collision_indices(quantizer_codes)
    if collision_indices.max() >= MAX_CODEBOOK_SIZE:
        raise InputError(
            f"over {MAX_CODEBOOK_SIZE:,} items have the same codes. Increase --digits, or remove the duplicates."
        )
    semantic_ids = np.column_stack([quantizer_codes, collision_indices]).astype(np.int32)
    return replace(tokenizer, items=tokenizer.items + item_ids, codes=semantic_ids)


def _read_live_items(tokenizer: Tokenizer, catalog_path: Path) -> set[str]:
    """Return the items of a previous catalog. An item that the user has deleted from its file is withdrawn too."""
    if catalog_path != get_tokenizer_path(catalog_path) and catalog_path.is_file():
        return set(read_mapping(catalog_path, '{"item": [code, ...], ...}'))
    live_items, _ = tokenizer.get_live_items()
    return set(live_items)


def _assign_statuses(items: list[str], input_items: set[str], carried_items: set[str]) -> np.ndarray:
    """Return the `ItemStatus` of each of `items`."""
    statuses = np.full(len(items), ItemStatus.WITHDRAWN, np.int8)
    statuses[[item in carried_items for item in items]] = ItemStatus.CARRIED
    statuses[[item in input_items for item in items]] = ItemStatus.IN_INPUT
    return statuses


def _build_result(
    tokenizer: Tokenizer, catalog_path: Path, new_count: int, withdrawn_count: int, cosine: CosineSimilarity | None
) -> TokenizeResult:
    """Summarize the catalog that `tokenizer` has written to `catalog_path`."""
    live_items, live_codes = tokenizer.get_live_items()
    statistics = Catalog.from_codes(live_items, live_codes).compute_statistics()
    collision_statistics = Catalog.from_codes(live_items, live_codes[:, :-1]).compute_statistics()
    return TokenizeResult(
        path=str(catalog_path),
        tokenizer=str(get_tokenizer_path(catalog_path)),
        **tokenizer.config.model_dump(exclude={"format", "probe"}),
        new_items=new_count,
        withdrawn_items=withdrawn_count,
        colliding_items=collision_statistics["colliding_items"],
        most_on_one_id=collision_statistics["most_on_one_id"],
        cosine=cosine,
        catalogue=statistics,
    )
