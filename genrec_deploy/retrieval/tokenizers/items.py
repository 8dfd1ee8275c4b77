"""Reads the input of `tokenize`: a file of items, each with an embedding or with text."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genrec_deploy.artifacts.npy_reader import MATRIX_SUFFIXES, read_matrix
from genrec_deploy.core.errors import InputError, format_value, suggest_choices
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.io.column_roles import RoleMatcher
from genrec_deploy.data.io.documents import convert_read_errors, is_json_document, open_text, read_json_source
from genrec_deploy.data.io.id_columns import ATOMIC_PADDING_ID, check_distinct_ids
from genrec_deploy.data.io.tables import Table, format_column_names, normalize_column_name, open_table
from genrec_deploy.data.sequences import ITEM_COLUMN_ALIASES
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.catalog.tables import MAX_ITEMS

EMBEDDING_ALIASES = ("embedding", "embeddings", "emb", "itememb", "itemembedding", "vector", "vec")
TEXT_FIELDS = ("title", "name", "brand", "category", "categories", "genre", "genres", "tags", "description", "text")
DIMENSION_COLUMN_PATTERN = re.compile(r"(e|emb|embedding|dim|d|v|f|x|)([0-9]+)")  # a prefix and a dimension
MIN_DIMENSION_COLUMNS = 2
MIN_DIMENSION_COLUMNS_WITH_TEXT = 8  # beside a text field, "x1" and "x2" are probably not an embedding
ATOMIC_COLUMN_PATTERN = re.compile(r".+:(token|float)(_seq)?")  # a column of a RecBole atomic file, such as "iid:token"
ATOMIC_TEXT_SUFFIXES = (*TEXT_FIELDS, "class")  # of names such as "movie_title"; "class" is MovieLens's genre


@dataclass(frozen=True)
class Items:
    """Item IDs, with either an embedding or a text for each."""

    ids: list[str]
    vectors: np.ndarray | None = None  # (items, width)
    texts: list[str] | None = None
    fields: tuple[str, ...] = ()  # the fields that each text is joined from


class _DimensionColumn(NamedTuple):
    """A column that holds one dimension of an embedding, such as "dim_3"."""

    dimension: int
    column_index: int
    prefix: str


def read_items(source: DataSource, fields: Sequence[str], ids_path: Path | None, first_id: int | None) -> Items:
    """Read items from a .npy or .pt matrix, a JSON document or a table.

    Args:
        source: The file, and for a table the names of its "item" and "embedding" columns.
        fields: The text fields to read. If empty, read the embedding if the file has one, or else its `TEXT_FIELDS`.
        ids_path: For a matrix, a text file with the item ID of each row, one per line.
        first_id: For a matrix without `ids_path`, the item ID of the first row. The default is 0.

    Raises:
        InputError: If the file is malformed, repeats an item or has over `MAX_ITEMS`, or an option does not apply.
    """
    path = source.path
    if path.suffix.lower() in MATRIX_SUFFIXES:
        if fields or (ids_path and first_id is not None):
            raise InputError(f"{path} holds only embeddings. Pass at most one of --ids and --first-id, and no --text.")
        items = _read_matrix_items(source, ids_path, first_id or 0)
    elif ids_path or first_id is not None:
        raise InputError(f"{path} contains its item IDs. --ids and --first-id apply only to a .npy or .pt file.")
    elif is_json_document(path):
        items = _read_json_items(source, fields)
    else:
        with open_table(source, {"item": ITEM_COLUMN_ALIASES, "embedding": EMBEDDING_ALIASES + TEXT_FIELDS}) as table:
            items = _read_table_items(table, fields)

    if not items.ids:
        raise InputError(f"{path} has no items.")
    if len(items.ids) > MAX_ITEMS:
        raise InputError(f"{path} has {len(items.ids):,} items, and the limit is {MAX_ITEMS:,}.")
    if len(set(items.ids)) < len(items.ids):
        duplicate_id, _ = Counter(items.ids).most_common(1)[0]
        raise InputError(f"{ids_path or path} has the item {format_value(duplicate_id)} twice. Keep one.")
    return items


def _read_matrix_items(source: DataSource, ids_path: Path | None, first_id: int) -> Items:
    """Read a matrix of embeddings. Without `ids_path`, its rows are numbered from `first_id`."""
    path = source.path
    vectors = read_matrix(path)
    if ids_path is None:
        return Items([str(first_id + row) for row in range(len(vectors))], vectors)
    ids_source = DataSource(ids_path, encoding=source.encoding)
    with convert_read_errors(ids_source), open_text(ids_path, source.encoding) as file:
        ids = list(filter(None, map(str.strip, file)))
    if len(ids) != len(vectors):
        raise InputError(
            f"{ids_path} has {len(ids):,} IDs, and {path} has {len(vectors):,} rows. "
            "Write one ID per line, with no header."
        )
    check_distinct_ids(ids, str(ids_path), from_lists=False)
    return Items(ids, vectors)


def _read_json_items(source: DataSource, fields: Sequence[str]) -> Items:
    """Read a JSON object that maps each item ID to a record, a text or an embedding. The first value decides which."""
    path = source.path
    expected_format = '{"item": {"title": ...}, ...}, {"item": "text", ...} or {"item": [0.1, ...], ...}'
    document = read_json_source(source, expected_format)
    ids = list(document)
    values = list(document.values())
    if isinstance(values[0], dict) and not fields:
        embedding_keys = [key for key in values[0] if normalize_column_name(key) in EMBEDDING_ALIASES]
        if embedding_keys:
            values = [value.get(embedding_keys[0]) if isinstance(value, dict) else None for value in values]
    if isinstance(values[0], list) and not fields:
        return Items(ids, _stack_vectors(path, ids, values))

    records = [value if isinstance(value, dict) else {"text": value} for value in values]
    available_fields = list(dict.fromkeys(name for record in records for name in record))
    text_fields = _resolve_text_fields(path, available_fields, fields)
    rows = [[record.get(name) for name in text_fields] for record in records]
    return _build_text_items(path, ids, rows, text_fields)


def _read_table_items(table: Table, fields: Sequence[str]) -> Items:
    """Read the embeddings of a table, or its text if `fields` names some or the table has no embedding."""
    path = table.source.path
    id_column = table.resolve_id_column("item")
    embedding_indices = _find_embedding_columns(table, detect_dimension_columns=not fields)
    is_atomic = all(map(ATOMIC_COLUMN_PATTERN.fullmatch, table.column_names))
    item_rows = f"rows WHERE {id_column} != '{ATOMIC_PADDING_ID}'" if is_atomic else "rows"
    unnamed_indices = table.list_unnamed_columns(id_column)
    if unnamed_indices and not fields and not embedding_indices:
        log_info(
            f"{path} has no header, so every column but the item's is read as its embedding. For text, pass --text."
        )
        embedding_indices = unnamed_indices
    if fields or not embedding_indices:
        fields = [_resolve_position(table.column_names, name) for name in fields]
        if is_atomic and not fields:
            fields = _find_atomic_text_fields(table.column_names)
        text_fields = _resolve_text_fields(path, table.column_names, fields)
        text_columns = ", ".join(f"c{table.column_names.index(name)}" for name in text_fields)
        rows = table.db.execute(f"SELECT {id_column}, {text_columns} FROM {item_rows} ORDER BY n").fetchall()
        return _build_text_items(path, [row[0] for row in rows], [row[1:] for row in rows], text_fields)

    if len(embedding_indices) == 1:
        vector_sql = table.build_float_list_sql(embedding_indices[0])
    else:
        # A comma is a decimal mark here, because embedding values have no thousands separators.
        elements = ", ".join(f"TRY_CAST(replace(c{index}, ',', '.') AS FLOAT)" for index in embedding_indices)
        vector_sql = f"[{elements}]"
    query = f"SELECT {id_column} AS item, {vector_sql} AS vector FROM {item_rows} ORDER BY n"
    columns = table.db.execute(query).fetchnumpy()
    ids = columns["item"].tolist()
    vectors = columns["vector"].tolist()
    if any(map(np.ma.is_masked, vectors)) and table.column_types[embedding_indices[0]] == "varchar":
        column = f"c{embedding_indices[0]}"
        problem = "is an abbreviated list. Export every number, or save the embeddings as Parquet or .npy."
        table.reject_rows(column, f"contains({column}, '...')", problem)
    return Items(ids, _stack_vectors(path, ids, vectors))


def _resolve_position(column_names: list[str], name: str) -> str:
    """Return the name of the column at the position `name`, counted from 1, or else `name` itself."""
    indices = RoleMatcher({}, {"text": name}).find_columns(column_names, "text")
    return column_names[indices[0]] if name.isdecimal() and indices else name


def _find_atomic_text_fields(column_names: list[str]) -> list[str]:
    """Return the text columns of a RecBole item file, whose names may have a prefix, as "movie_title" does."""
    return [
        name
        for suffix in ATOMIC_TEXT_SUFFIXES
        for name in column_names
        if ":token" in name and name.partition(":")[0].lower().rpartition("_")[2] == suffix
    ]


def _find_embedding_columns(table: Table, detect_dimension_columns: bool) -> list[int]:
    """Return the index of the one column of embeddings, the indices of one column per dimension, or no index."""
    if "embedding" in table.source.columns:
        return [int(table.resolve_column("embedding").removeprefix("c"))]
    normalized_names = [normalize_column_name(name) for name in table.column_names]
    for alias in EMBEDDING_ALIASES:
        if alias in normalized_names:
            return [normalized_names.index(alias)]
    atomic_indices = [
        index
        for index, name in enumerate(table.column_names)
        if name.endswith(":float_seq") and normalized_names[index].endswith(EMBEDDING_ALIASES)
    ]
    if len(atomic_indices) == 1:
        return atomic_indices
    return _find_dimension_columns(table, normalized_names) if detect_dimension_columns else []


def _find_dimension_columns(table: Table, normalized_names: list[str]) -> list[int]:
    """Return the indices of numbered columns such as "dim_0" and "dim_1", in order of dimension."""
    columns_by_prefix: dict[str, list[_DimensionColumn]] = {}
    for index, name in enumerate(normalized_names):
        if match := DIMENSION_COLUMN_PATTERN.fullmatch(name):
            prefix, dimension = match.groups()
            columns_by_prefix.setdefault(prefix, []).append(_DimensionColumn(int(dimension), index, prefix))

    has_text = any(name in TEXT_FIELDS for name in normalized_names)
    min_column_count = MIN_DIMENSION_COLUMNS_WITH_TEXT if has_text else MIN_DIMENSION_COLUMNS
    groups = [group for group in columns_by_prefix.values() if len(group) >= min_column_count]
    columns = sorted(column for group in groups for column in group)
    for previous, current in pairwise(columns):
        if current.dimension != previous.dimension + 1 or current.prefix != previous.prefix:
            previous_name = format_value(table.column_names[previous.column_index])
            current_name = format_value(table.column_names[current.column_index])
            raise InputError(
                f"{table.source.path}: columns {previous_name} and {current_name} are not consecutive dimensions of "
                "one embedding. Number the embedding's columns consecutively, and rename the others."
            )
    return [column.column_index for column in columns]


def _stack_vectors(path: Path, ids: list[str], values: Sequence[Any]) -> np.ndarray:
    """Return the lists in `values` as an fp32 matrix `(items, width)`. A missing element becomes NaN."""
    vectors = np.empty((0, 0), np.float32)
    for row, (item_id, value) in enumerate(zip(ids, values, strict=True)):
        try:
            vector = np.asarray(np.ma.filled(value, np.nan) if np.ma.isMaskedArray(value) else value, np.float32)
            if row == 0:
                vectors = np.empty((len(ids), len(vector)), np.float32)
            is_valid = vector.shape == vectors.shape[1:] and vector.size > 0
        except (ValueError, TypeError):
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{path}, item {format_value(item_id)}: its embedding is not a list of numbers as long as the first "
                "item's."
            )
        vectors[row] = vector
    return vectors


def _resolve_text_fields(path: Path, available_fields: list[str], requested_fields: Sequence[str]) -> list[str]:
    """Return the file's spelling of each requested field. If none is requested, return the file's `TEXT_FIELDS`."""
    # In reverse, so that the first field wins if several have the same normalized name.
    fields_by_normalized_name = {normalize_column_name(name): name for name in reversed(available_fields)}
    if not requested_fields:
        default_fields = [fields_by_normalized_name[name] for name in TEXT_FIELDS if name in fields_by_normalized_name]
        if not default_fields:
            raise InputError(
                f"{path} has no embedding and no recognized text field; it has "
                f"{format_column_names(available_fields)}. Name one with --text, or with --column embedding=NAME."
            )
        return default_fields

    resolved_fields = []
    for name in requested_fields:
        if name in available_fields:
            resolved_fields.append(name)
        elif normalize_column_name(name) in fields_by_normalized_name:
            resolved_fields.append(fields_by_normalized_name[normalize_column_name(name)])
        else:
            raise InputError(f"{path} has no field {format_value(name)}. {suggest_choices(name, available_fields)}")
    return resolved_fields


def _build_text_items(path: Path, ids: list[str], rows: Sequence[Sequence[Any]], fields: list[str]) -> Items:
    """Join the non-empty values of each row into the item's text. `rows` has one value for each of `fields`."""
    texts = [". ".join(filter(None, map(_convert_to_text, row))) for row in rows]
    if "" in texts:
        raise InputError(
            f"{path}: {texts.count(''):,} items have no text in {', '.join(fields)}, "
            f"such as {format_value(ids[texts.index('')])}. Add text to these items, or remove them."
        )
    return Items(ids, texts=texts, fields=tuple(fields))


def _convert_to_text(value: Any) -> str:
    """Return a field's value as text. A list is joined with commas, and None is empty."""
    if isinstance(value, list):
        return ", ".join(map(_convert_to_text, value))
    return "" if value is None else str(value).strip()
