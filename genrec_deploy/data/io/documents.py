"""Reads text files, and JSON documents that map IDs to values."""

import codecs
import gzip
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.data.source import DataSource

JSON_DOCUMENT_SUFFIXES = (".json", ".sem_ids")
BYTE_ORDER_MARK = "\ufeff"


def is_json_document(path: Path) -> bool:
    """Return whether `path` is a JSON document rather than a table, by its suffix or else by its first byte."""
    if not path.suffix and path.is_file():
        with path.open("rb") as file:
            return file.read(1) == b"{"
    return get_format_suffix(path) in JSON_DOCUMENT_SUFFIXES


def get_format_suffix(path: Path) -> str:
    """Return the suffix of `path` in lower case, after removing any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path, encoding: str | None = None) -> IO[str]:
    """Open a text file, which may be compressed with gzip, without translating its line endings."""
    is_utf8 = codecs.lookup(validate_encoding(encoding)).name == "utf-8"
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    return open_file(path, "rt", encoding="utf-8-sig" if is_utf8 else encoding, newline="")


@contextmanager
def convert_read_errors(source: DataSource) -> Iterator[None]:
    """Convert an error in decoding or decompressing `source` to an InputError."""
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{source.path} is not {source.encoding or 'UTF-8'} text. Save it in UTF-8, or name its encoding, "
            "such as --encoding cp1252 or --encoding utf-16."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{source.path} is not a complete gzip file. Copy it again.") from None


def read_bytes(path: Path) -> bytes:
    """Return the contents of a file, decompressed if its suffix is .gz."""
    contents = path.read_bytes()
    if path.suffix.lower() != ".gz":
        return contents
    with convert_read_errors(DataSource(path)):
        return gzip.decompress(contents)


def validate_encoding(encoding: str | None) -> str:
    """Return the codec for `encoding`, where None means UTF-8. Raise InputError if it is not a text encoding."""
    if encoding is None:
        return "utf-8"
    try:
        "".encode(encoding)  # unlike codecs.lookup, this also rejects a binary codec such as "hex"
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {format_value(encoding)} is not a text encoding. Pass a name such as cp1252, gbk or utf-16."
        ) from None
    return encoding


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the text of a file, without any byte order mark. Raise InputError if it is not valid in `encoding`."""
    try:
        return path.read_text(encoding=validate_encoding(encoding)).removeprefix(BYTE_ORDER_MARK)
    except UnicodeError:
        raise InputError(f"{path} is not {encoding or 'UTF-8'} text. Save it in {encoding or 'UTF-8'}.") from None


def read_mapping(path: Path, expected_format: str) -> dict[str, Any]:
    """Return the JSON object in a file to which `--encoding` does not apply. See `read_json_source`."""
    try:
        return _parse_mapping(path, read_bytes(path), expected_format)
    except UnicodeError:
        raise InputError(f"{path} is not JSON text in UTF-8. Expected {expected_format}.") from None


def read_json_source(source: DataSource, expected_format: str) -> dict[str, Any]:
    """Return the JSON object in a data file. `expected_format` describes the expected contents in an error message.

    Raises:
        InputError: If the file is not a non-empty JSON object, or an object at any depth repeats a key.
    """
    contents = read_bytes(source.path)
    with convert_read_errors(source):
        if source.encoding is not None:
            contents = contents.decode(validate_encoding(source.encoding)).encode()
        return _parse_mapping(source.path, contents, expected_format)


def _parse_mapping(path: Path, contents: bytes, expected_format: str) -> dict[str, Any]:
    def build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            duplicate_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise InputError(f"{path} has the key {format_value(duplicate_key)} twice. Keep one.")
        return mapping

    hint = f"Expected {expected_format}."
    if not contents or contents.isspace():
        raise InputError(f"{path} is empty. {hint}")
    try:
        document = json.loads(contents, object_pairs_hook=build_unique_mapping)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            hint = "Name it .jsonl if it has one record per line."
        raise InputError(f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}). {hint}") from None
    except RecursionError:
        raise InputError(f"{path} is not JSON text. {hint}") from None
    if isinstance(document, list) and document and isinstance(document[0], dict):
        hint = f"{hint} For a table, write one record per line in a .jsonl file."
    if not isinstance(document, dict) or not document:
        raise InputError(f"{path} holds {format_value(document)}. {hint}")
    return document
