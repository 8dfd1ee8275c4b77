"""Opens a table of any supported file format as a DuckDB relation."""

import glob
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import duckdb

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.io.column_roles import RoleMatcher
from genrec_deploy.data.io.csv_reader import escape_glob, read_csv
from genrec_deploy.data.io.documents import get_format_suffix, open_text
from genrec_deploy.data.io.nested_events import unnest_events
from genrec_deploy.data.io.workbooks import convert_workbook
from genrec_deploy.data.source import DataSource

PARQUET_SUFFIXES = (".parquet", ".pq")
PARQUET_MAGIC = b"PAR1"
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# The first bytes of binary formats that are not tables, for which no text encoding can help.
UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a ZIP archive or a PyTorch file",
    b"\xd0\xcf\x11\xe0": "an .xls or an encrypted workbook",
    b"\x93NUMPY": "a NumPy array",
    b"\x80\x02": "a pickle",
    b"\x80\x03": "a pickle",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"SQLite format": "an SQLite database",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
}
GZIP_MAGIC = b"\x1f\x8b"
_PARTITION_PATTERN = re.compile(r"(\w+)=.*")


@dataclass(frozen=True)
class FileRelation:
    """The rows of a file, with the names of its columns."""

    relation: duckdb.DuckDBPyRelation
    column_names: list[str]
    separator: str | None = None  # of a delimited text file


def open_relation(
    db: duckdb.DuckDBPyConnection,
    source: DataSource,
    matcher: RoleMatcher,
    scratch_directory: Path,
    assume_valid: bool = False,
) -> FileRelation:
    """Open `source`. A file with an unknown suffix is read as CSV.

    The relation may read converted copies in `scratch_directory`, which must outlive it. For `assume_valid`, see
    `read_csv`.
    """
    path = source.path
    suffix = get_format_suffix(path)
    converted_path = scratch_directory / "converted"
    if path.is_dir():
        relation = _read_parquet_directory(db, path, matcher)
    elif suffix not in JSON_LINES_SUFFIXES and not _read_magic(path):
        raise InputError(f"{path} is empty.")
    elif suffix in PARQUET_SUFFIXES or _read_magic(path).startswith(PARQUET_MAGIC):
        relation = db.read_parquet(escape_glob(path))
    elif suffix in JSON_LINES_SUFFIXES:
        text_path = _convert_to_utf8(source, converted_path)
        # Read every value as text, without type inference: "007" stays text, and a long number keeps its precision.
        column_types = dict.fromkeys(_read_json_keys(db, text_path, path), "VARCHAR")
        relation = db.read_json(escape_glob(text_path), format="newline_delimited", columns=column_types)
    else:
        if suffix in WORKBOOK_SUFFIXES:
            convert_workbook(path, matcher, converted_path)
            text_path = converted_path
        else:
            _check_text_format(path)
            text_path = _convert_to_utf8(source, converted_path)
        relation, layout = read_csv(db, text_path, matcher, scratch_directory / "rows.csv", path, assume_valid)
        return FileRelation(relation, layout.column_names, layout.separator)
    return FileRelation(*unnest_events(relation, matcher))


def _read_magic(path: Path) -> bytes:
    """Return the first bytes of a file, which identify a binary format."""
    with path.open("rb") as file:
        return file.read(max(map(len, UNSUPPORTED_FORMATS)))


def _check_text_format(path: Path) -> None:
    """Raise InputError if the file has a known binary format."""
    magic = _read_magic(path)
    if magic.startswith(GZIP_MAGIC) and path.suffix.lower() != ".gz":
        raise InputError(f"{path} is compressed with gzip. Add .gz to its name.")
    for prefix, description in UNSUPPORTED_FORMATS.items():
        if magic.startswith(prefix):
            raise InputError(f"{path} is {description}. Pass a table as CSV, JSON Lines, Parquet or .xlsx.")


def _convert_to_utf8(source: DataSource, output_path: Path) -> Path:
    """Return the path of the text of `source` in UTF-8, which is a copy at `output_path` if it has an encoding."""
    if source.encoding is None:
        return source.path
    with (
        open_text(source.path, source.encoding) as file,
        output_path.open("w", encoding="utf-8", newline="") as output_file,
    ):
        shutil.copyfileobj(file, output_file)
    return output_path


def _read_json_keys(db: duckdb.DuckDBPyConnection, path: Path, location: Path) -> list[str]:
    """Return the keys of all records of a JSON Lines file, ordered by their lowest position in a record."""
    try:
        rows = db.execute(
            "SELECT key FROM (SELECT unnest(keys) AS key, generate_subscripts(keys, 1) AS key_index "
            "FROM (SELECT DISTINCT json_keys(json) AS keys FROM read_ndjson_objects(?))) "
            "GROUP BY key ORDER BY min(key_index), key",
            [escape_glob(path)],
        ).fetchall()
    except duckdb.InvalidInputException:
        _check_json_lines(path, location)
        raise
    if not rows:
        raise InputError(f'{location} has no records. Write an object on each line, such as {{"item": "17"}}.')
    return [key for (key,) in rows]


def _check_json_lines(path: Path, location: Path) -> None:
    """Raise InputError for the first line that is not JSON, or UnicodeError. DuckDB's line numbers are inexact."""
    hint = "Write one object per line."
    with open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if line.endswith("\r"):
                raise InputError(f"{location}, line {line_number} ends with CR alone. End each line with LF or CRLF.")
            if line.startswith("["):
                raise InputError(f"{location}, line {line_number} starts a JSON array. {hint}")
            try:
                if line.strip():
                    json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{location}, line {line_number}, column {error.colno}: not JSON ({error.msg}). {hint}"
                ) from None
            except (ValueError, RecursionError):  # Python limits an integer's digits and the depth, and DuckDB does not
                continue


def _read_parquet_directory(
    db: duckdb.DuckDBPyConnection, directory: Path, matcher: RoleMatcher
) -> duckdb.DuckDBPyRelation:
    """Read the files as one table. A partition such as `user=7/` is a column if it has a role that the files lack."""
    paths = _list_parquet_files(directory)
    patterns = [escape_glob(path) for path in paths]
    # Unify the columns by name and in a common type. Otherwise "007" in one file is cast to another's number type.
    relation = db.read_parquet(patterns, union_by_name=True)

    directory_names = dict.fromkeys(name for path in paths for name in path.relative_to(directory).parent.parts)
    keys = dict.fromkeys(match[1] for match in map(_PARTITION_PATTERN.fullmatch, directory_names) if match)
    match_count = matcher.count_matches(relation.columns)
    required_keys = [key for key in keys if matcher.count_matches([*relation.columns, key]) > match_count]
    if not required_keys:
        return relation

    # DuckDB's own partition columns would replace a file's column of the same name, such as a time by its day.
    # The paths are not resolved, because the target of a symbolic link does not have the partition in its path.
    patterns = [escape_glob(path.parent) + "/" + glob.escape(path.name) for path in paths]
    projections = ["* EXCLUDE (__file_path)"]
    for key in required_keys:  # a key has only word characters
        value_sql = rf"url_decode(regexp_extract(__file_path, '.*[/\\]{key}=([^/\\]*)[/\\]', 1))"
        projections.append(f"nullif({value_sql}, '__HIVE_DEFAULT_PARTITION__') AS \"{key}\"")
    db.execute("SET VARIABLE parquet_paths = ?", [patterns])
    return db.sql(
        f"SELECT {', '.join(projections)} FROM read_parquet(getvariable('parquet_paths'), "
        "union_by_name = true, hive_partitioning = false, filename = '__file_path')"
    )


def _list_parquet_files(directory: Path) -> list[Path]:
    """Return the Parquet files under `directory`. Hive's have no suffix, so the magic number identifies them."""
    parquet_files = []
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        # A name that starts with a dot or an underscore is a writer's metadata, unless it is a key=value partition.
        if any(name[0] in "._" and "=" not in name for name in path.relative_to(directory).parts):
            continue
        if path.suffix.lower() in PARQUET_SUFFIXES or _read_magic(path).startswith(PARQUET_MAGIC):
            parquet_files.append(path)
        else:
            log_info(f"{path} is not a Parquet file, and is not read")
    if not parquet_files:
        raise InputError(f"{directory} has no Parquet files. Pass a directory of Parquet files, or a single file.")
    return parquet_files
