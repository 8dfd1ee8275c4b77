"""Reads a user's catalog file: a JSON object `{item: [codes]}`, a table, or a matrix in a .npy or .pt file."""

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from genrec_deploy.artifacts.npy_reader import MATRIX_SUFFIXES, TENSOR_SUFFIXES, TensorFileError, read_matrix
from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.family import CATALOG_ITEM_ROLE, CatalogSource
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.io.documents import is_json_document, read_json_source
from genrec_deploy.data.sequences import ITEM_COLUMN_ALIASES
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.catalog.padding import ShortIdPolicy, pad_collision_codes
from genrec_deploy.retrieval.catalog.tables import MAX_ITEMS, Catalog
from genrec_deploy.retrieval.data.vocabulary import MAX_CODEBOOK_SIZE, MAX_LEVELS

if TYPE_CHECKING:
    from genrec_deploy.data.io.tables import Table

# One code, as a token ("<a_12>") or as a number ("12" or "12.0").
CODE_PATTERN = re.compile(
    r"<(?P<letter>[a-z])_(?P<token_code>[0-9]{1,9})>|(?P<number>[0-9]{1,9})(?:\.0+)?", re.IGNORECASE
)
# One code within a semantic ID such as "<a_1><b_2>", "1 2", "1-2" or "[1, 2]". A hyphen after a digit is a separator.
CODE_FIELD_PATTERN = re.compile(r"<[^>]*>|(?:(?<![0-9])-)?[^\s,;|<\[\]()'\"-]+")
# The normalized names of a column that holds entire semantic IDs, and of a column that holds one level's codes.
SEMANTIC_ID_COLUMN_ALIASES = ("codes", "code", "sid", "sids", "semid", "semids", "semanticid", "semanticids", "tokens")
LEVEL_COLUMN_PATTERN = re.compile(r"(?:code|c|sid|digit|level|token)([0-9]+)")
FETCH_ROW_COUNT = 100_000
CATALOG_BUFFER_KEY = "codebooks"  # (items, levels), in the state dict of EdoardoBotta/RQ-VAE-Recommender's model


def read_catalog(
    path: Path,
    first_item: int | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    *,
    short_ids: ShortIdPolicy = "reject",
) -> Catalog:
    """Return the catalog in `path`, with every item live.

    Args:
        first_item: The item ID of a matrix's first item. The other items have consecutive IDs.
        columns: The names of a table's "item" (or "catalog_item") and "codes" columns, as in `DataSource`.
        encoding: The encoding of a text file. None is UTF-8, which a catalog that `tokenize` wrote always has.
        short_ids: How to read IDs that have an extra code only on collisions. See `pad_collision_codes`.

    Raises:
        InputError: If the file is malformed, or has over `MAX_ITEMS` items.
    """
    if path.suffix.lower() in MATRIX_SUFFIXES:
        return _read_matrix_catalog(path, first_item, short_ids)
    if is_json_document(path):
        if encoding and _has_tokenizer(path):
            encoding = None
        document = read_json_source(DataSource(path, encoding=encoding), '{"item": [code, ...], ...}')
        return _parse_rows(path, document.items(), short_ids)
    columns = dict(columns or {})
    if CATALOG_ITEM_ROLE in columns:
        columns["item"] = columns.pop(CATALOG_ITEM_ROLE)
    return _read_table(DataSource(path, columns, encoding=encoding), short_ids)


def read_catalog_source(source: CatalogSource, short_ids: ShortIdPolicy = "pad") -> Catalog:
    """Return the catalog for any command but `import`. See `read_catalog`."""
    if source.first_id is not None and source.path.suffix.lower() not in MATRIX_SUFFIXES:
        raise InputError(f"{source.path} contains its item IDs. --first-id applies only to a .npy or .pt file.")
    return read_catalog(source.path, source.first_id, source.columns, source.encoding, short_ids=short_ids)


def _has_tokenizer(path: Path) -> bool:
    from genrec_deploy.retrieval.tokenizers.storage import get_tokenizer_path  # imports torch

    return get_tokenizer_path(path).is_file()


def _read_matrix_catalog(path: Path, first_item: int | None, short_ids: ShortIdPolicy) -> Catalog:
    """Read a matrix of items by levels or of levels by items."""
    try:
        matrix = read_matrix(path)
        is_axis_order_known = path.suffix.lower() not in TENSOR_SUFFIXES  # tensors are common in both orders
    except TensorFileError:
        buffer = _read_catalog_buffer(path)
        if buffer is None:
            raise
        matrix = buffer
        is_axis_order_known = True
    if min(matrix.shape) > MAX_LEVELS:
        raise InputError(
            f"{path} has the shape {matrix.shape}, but a semantic ID has at most {MAX_LEVELS} codes. "
            "If it holds embeddings, `tokenize` creates a catalog from them."
        )
    if first_item is None:
        raise InputError(
            f"{path} has no item IDs. Pass the first item's ID as --first-id; for `import`, use a layout that sets "
            "first_item. If the IDs are not consecutive numbers, pass JSON or a table."
        )
    if matrix.shape[1] > MAX_LEVELS:
        matrix = matrix.T
    elif len(matrix) <= MAX_LEVELS and not is_axis_order_known:
        raise InputError(
            f"{path} has the shape {matrix.shape}, so either axis could be the items. Pass JSON or a table."
        )
    items = map(str, range(first_item, first_item + len(matrix)))
    if matrix.dtype.kind != "f" and _is_valid_code_matrix(matrix):
        return Catalog.from_codes(list(items), np.ascontiguousarray(matrix), path)
    return _parse_rows(path, zip(items, map(np.ndarray.tolist, matrix), strict=True), short_ids)


def _is_valid_code_matrix(codes: np.ndarray) -> bool:
    """Return whether the integers `(items, levels)` are within every limit. `_parse_rows` reports one that is not."""
    item_count, level_count = codes.shape
    if item_count > MAX_ITEMS or level_count > MAX_LEVELS:
        return False
    return bool(codes.min() >= 0 and codes.max() < MAX_CODEBOOK_SIZE)


def _read_catalog_buffer(path: Path) -> np.ndarray | None:
    """Return the codes `(items, levels)` that a training checkpoint stores, or None if `path` has none."""
    import torch

    from genrec_deploy.artifacts.external_weights import ExternalStateDict, read_weights

    try:
        weights = ExternalStateDict(path, read_weights(path), "a model")
        weights.strip_parent_prefix(CATALOG_BUFFER_KEY)
    except InputError:
        return None
    buffer = weights.state_dict.get(CATALOG_BUFFER_KEY)
    if isinstance(buffer, torch.Tensor) and buffer.ndim == 2 and buffer.numel() and not buffer.is_floating_point():
        return buffer.numpy()
    return None


def _parse_rows(path: Path, rows: Iterable[tuple[str, Any]], short_ids: ShortIdPolicy) -> Catalog:
    """Build a catalog from pairs of an item ID and an unvalidated semantic ID."""
    items = []
    flat_codes = array("i")  # a list for each item would take several times the memory
    lengths = array("b")
    for item, semantic_id in rows:
        try:
            item_codes = _parse_semantic_id(semantic_id)
        except ValueError as error:
            raise InputError(f"{path}, item {format_value(item)}: {error}.") from None
        items.append(item)
        flat_codes.extend(item_codes)
        lengths.append(len(item_codes))
        if len(items) > MAX_ITEMS:
            raise InputError(f"{path} has over {MAX_ITEMS:,} items, which is the limit.")
    if min(lengths) == max(lengths):
        codes = np.array(flat_codes).reshape(len(items), -1)
    else:
        codes = pad_collision_codes(path, items, np.array(flat_codes), np.array(lengths), short_ids)
    return Catalog.from_codes(items, codes, path)


def _parse_semantic_id(value: Any) -> list[int]:
    """Return the codes in a list or a string, or raise ValueError."""
    if value is None:
        raise ValueError("its semantic ID is empty")
    if isinstance(value, str):
        value = CODE_FIELD_PATTERN.findall(value)
    if not isinstance(value, list) or not 0 < len(value) <= MAX_LEVELS:
        raise ValueError(f"found {format_value(value)}, not a list of 1 to {MAX_LEVELS} codes")
    codes = []
    for level, code in enumerate(value):
        if type(code) is int and 0 <= code < MAX_CODEBOOK_SIZE:
            codes.append(code)
        elif type(code) is str:
            codes.append(_parse_code_cached(code, level))
        else:
            codes.append(_parse_code(code, level))
    return codes


def _parse_code(value: Any, level: int) -> int:
    """Return the code in a number or in a token with the letter of `level`, or raise ValueError."""
    level_letter = chr(ord("a") + level)
    match = CODE_PATTERN.fullmatch(str(value).strip())
    if match and (match["letter"] or level_letter).lower() == level_letter:
        code = int(match["token_code"] or match["number"])
        if code < MAX_CODEBOOK_SIZE:
            return code
    description = "empty" if value is None else format_value(value)
    raise ValueError(
        f"code {level + 1} is {description}; "
        f"expected a number from 0 to {MAX_CODEBOOK_SIZE - 1}, or a token like <{level_letter}_12>"
    )


_parse_code_cached = lru_cache(MAX_CODEBOOK_SIZE)(_parse_code)  # for strings only: other values may be unhashable


def _read_table(source: DataSource, short_ids: ShortIdPolicy) -> Catalog:
    """Read a table that has one column of semantic IDs, or consecutively numbered columns with one level each."""
    from genrec_deploy.data.io.tables import open_table

    with open_table(source, {"item": ITEM_COLUMN_ALIASES, "codes": SEMANTIC_ID_COLUMN_ALIASES}) as table:
        item_sql = _resolve_item_column(table)
        code_columns = _find_code_columns(table, item_sql)
        if catalog := _read_integer_codes(table, item_sql, code_columns):
            return catalog
        codes_sql = code_columns[0] if len(code_columns) == 1 else _build_level_list_sql(table, code_columns)
        rows = _fetch_rows(table, f"SELECT {item_sql}, {codes_sql} FROM rows ORDER BY n")
        return _parse_rows(source.path, rows, short_ids)


def _resolve_item_column(table: "Table") -> str:
    """Return the SQL name of the item column. The error advises the role that also works beside a log."""
    from genrec_deploy.data.io.tables import format_column_names

    if "item" not in table.source.columns:
        try:
            table.resolve_column("item")
        except InputError:
            raise InputError(
                f"{table.source.path} needs one column of item IDs; its columns are "
                f"{format_column_names(table.column_names)}. Pass --column {CATALOG_ITEM_ROLE}=NAME."
            ) from None
    return table.resolve_id_column("item")


def _find_code_columns(table: "Table", item_sql: str) -> list[str]:
    """Return the SQL name of the one column that holds the semantic IDs, or of the columns that hold one level each."""
    from genrec_deploy.data.io.tables import format_column_names, normalize_column_name

    if "codes" in table.source.columns:
        return [table.resolve_column("codes")]
    if unnamed_indices := table.list_unnamed_columns(item_sql):
        log_info(f"{table.source.path} has no header, so every column but the item's is read as codes")
        return [f"c{index}" for index in unnamed_indices]
    names = [normalize_column_name(name) for name in table.column_names]
    matches = [LEVEL_COLUMN_PATTERN.fullmatch(name) for name in names]
    numbered_columns = sorted((int(match[1]), index) for index, match in enumerate(matches) if match)
    numbers = [number for number, _ in numbered_columns]
    if numbers and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return [f"c{index}" for _, index in numbered_columns]
    if not numbers and sum(name in SEMANTIC_ID_COLUMN_ALIASES for name in names) == 1:
        return [table.resolve_column("codes")]
    raise InputError(
        f'{table.source.path} needs one column "codes", or one for each level: "code_1", "code_2", ... Its columns '
        f"are {format_column_names(table.column_names)}. If one holds entire semantic IDs, pass --column codes=NAME."
    )


def _build_level_list_sql(table: "Table", level_columns: list[str]) -> str:
    """Return SQL for each row's list of codes. It omits an empty last cell, unless the entire column is empty."""
    list_sql = f"[{', '.join(level_columns)}]"
    last_column = level_columns[-1]
    if not table.db.execute(f"SELECT 1 FROM rows WHERE {last_column} IS NOT NULL LIMIT 1").fetchone():
        return list_sql
    return f"CASE WHEN {last_column} IS NULL THEN array_pop_back({list_sql}) ELSE {list_sql} END"


def _fetch_rows(table: "Table", query: str) -> Iterator[tuple[str, Any]]:
    cursor = table.db.execute(query)
    while rows := cursor.fetchmany(FETCH_ROW_COUNT):
        yield from rows


def _read_integer_codes(table: "Table", item_sql: str, code_columns: list[str]) -> Catalog | None:
    """Read entire columns at once. Return None unless every code is a valid integer and every limit holds."""
    level_columns = code_columns
    rows_sql = "rows"
    if len(code_columns) == 1:  # such as "1 2" or "[1, 2]"
        parts_sql = f"string_split(replace(trim({code_columns[0]}, '[]'), ', ', ' '), ' ')"
        rows_sql = f"(SELECT {item_sql}, {parts_sql} AS parts FROM rows)"
        first_parts = table.db.execute(f"SELECT parts FROM {rows_sql} LIMIT 1").fetchall()[0][0]
        if not first_parts or len(first_parts) > MAX_LEVELS or not first_parts[0].isdecimal():
            return None
        level_count = len(first_parts)
        level_columns = [f"if(len(parts) = {level_count}, parts[{level + 1}], NULL)" for level in range(level_count)]
    casts = [
        f"coalesce(CASE WHEN regexp_full_match({column}, '[0-9]{{1,9}}') THEN {column}::INTEGER END, -1)"
        for column in level_columns
    ]
    query = f"SELECT {item_sql}, {', '.join(casts)} FROM {rows_sql} LIMIT {MAX_ITEMS + 1}"
    arrays = table.db.execute(query).fetchnumpy()
    items, *level_codes = arrays.values()
    codes = np.column_stack(level_codes)
    if not _is_valid_code_matrix(codes):
        return None
    return Catalog.from_codes(items.tolist(), codes, table.source.path)
