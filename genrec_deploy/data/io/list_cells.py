"""Parses a table's cells that hold several values."""

import ast
import json
import re
from contextlib import suppress

from genrec_deploy.data.io.tables import Table

_QUOTED_PATTERN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_QUOTED_LIST_PATTERN = re.compile(rf"\[(?:{_QUOTED_PATTERN.pattern}|null|None|[,\s])*\]")
_NULL_ELEMENTS = ("null", "None", "NULL")


def build_cell_text_sql(table: Table, column: str) -> str:
    """Return SQL for the text of `column`, with a value of a list type as a JSON array of strings."""
    if table.get_column_type(column) in ("list", "array"):
        return f"to_json(raw{column[1:]}::VARCHAR[])::VARCHAR"
    return column


def is_quoted_list(text: str) -> bool:
    """Return whether `text` is a list of quoted strings in brackets. `[0, 10]` is not, since it may be an interval."""
    return _QUOTED_LIST_PATTERN.fullmatch(text) is not None


def split_cell(text: str, separator: str | None) -> list[str]:
    """Return the stripped, non-empty values of a list in brackets, or else those between each `separator`.

    A `separator` of None is any whitespace.
    """
    is_bracketed = text.startswith("[") and text.endswith("]")
    values = _parse_list(text) if is_bracketed else text.split(separator)
    return [value for value in map(str.strip, values) if value]


def _parse_list(text: str) -> list[str]:
    """Return the elements of a list as JSON, Python, NumPy or DuckDB writes it."""
    with suppress(ValueError, RecursionError):
        return [str(value) for value in json.loads(text) if value is not None]
    if is_quoted_list(text):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(value) for value in _QUOTED_PATTERN.findall(text)]
    is_numpy_numbers = re.fullmatch(r"\[[-\d.\s]*\]", text)
    values = text[1:-1].split(None if is_numpy_numbers else ",")
    return [value for value in values if value.strip() not in _NULL_ELEMENTS]
