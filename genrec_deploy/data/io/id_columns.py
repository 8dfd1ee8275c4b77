"""Validates a column of IDs, so that no value is read as a different ID."""

import re
from collections.abc import Collection
from itertools import filterfalse
from typing import TYPE_CHECKING

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.logging import log_info

if TYPE_CHECKING:
    from genrec_deploy.data.io.tables import Table

ROUNDED_ID_MESSAGE = "is an ID that was rounded as a number. Export the column again, as text or as integers."
LIST_HINT = "Write one row for each ID."
NESTED_TYPES = ("list", "array", "struct", "map")
EXACT_INTEGER_LIMITS = {"float": 2**24, "double": 2**53}  # from here on, different integers have the same value
ATOMIC_PADDING_ID = "[PAD]"  # RecBole's row 0, which is not an item

# Each pattern matches an entire cell, and is valid in both Python and DuckDB.
LIST_PATTERN = r"""\[[-\d.,\s]*\]|\[\s*['"{\[].*\]|\[[^\[\]]*,[^\[\]]*\]"""
_ROUNDED_PATTERN = r"-?\d([.,]\d+)?[eE]\+\d\d|\d\.\d+E\d\d?"
_WHOLE_FLOAT_PATTERN = r"-?(0|[1-9]\d*)(\.0+|,00?)"
_NUMBER_PATTERN = rf"-?\d+|{_WHOLE_FLOAT_PATTERN}"
_FRACTION_PATTERN = r"-?\d+\.\d*[1-9]"
_OBJECT_PATTERN = r"""\{['"].*\}"""
_DELIMITED_NUMBERS_PATTERN = r"\(?\d+([ ,;|]+\d+)*,?\)?"  # a list, or a composite key such as "7|12"
_GROUPED_PATTERN = "[1-9]\\d{0,2}([,'\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]\\d{3})+"
_DOT_GROUPED_PATTERN = r"[1-9]\d{0,2}(\.\d{3})+"
_TOTAL_PATTERN = r"(?i:(grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|合计|总计):?"
_MISSING_PATTERN = r"(?i:nan|na|<na>|n/a|null|none|\\n|-|-?inf(inity)?)"
_SPREADSHEET_ERROR_PATTERN = r"#(N/A|DIV/0!|REF!|VALUE!|NAME\?|NUM!|NULL!|SPILL!)"
_FORMULA_PATTERN = r'=".*"'  # written so that a spreadsheet keeps an ID's leading zeros
_LABEL_PATTERN = f"{_TOTAL_PATTERN}|{_MISSING_PATTERN}"
_SUSPECT_PATTERN = "|".join(
    [
        LIST_PATTERN,
        _ROUNDED_PATTERN,
        _WHOLE_FLOAT_PATTERN,
        _OBJECT_PATTERN,
        r"\(?\d+[ ,;|][\d ,;|]*\)?",
        _GROUPED_PATTERN,
        _DOT_GROUPED_PATTERN,
        _LABEL_PATTERN,
        _SPREADSHEET_ERROR_PATTERN,
        _FORMULA_PATTERN,
    ]
)
# What remains of a missing value, or of an abbreviated, nested or malformed list, after splitting it into elements.
_INVALID_ELEMENT_PATTERN = r"|\.\.\.|None|nan|NULL|[\[{(].*|\w+\(\[.*|np\.\w+\(.*"


def normalize_id_column(table: "Table", column: str) -> None:
    """Validate the IDs in `column`. If all are whole numbers, make the view `rows` read one such as 5.0 as 5.

    A column of ordinary IDs takes one full scan.

    Raises:
        InputError: If the column holds lists, or a cell is empty, is a rounded number or labels a row of totals.
    """
    _check_column_type(table, column)
    is_digits = _build_match_sql(column, r"\d+")
    query = f"SELECT {column} FROM rows WHERE {column} IS NULL OR NOT {is_digits} LIMIT 1"
    text_row = table.db.execute(query).fetchone()
    if text_row is None:
        return
    if table.has_matching_row(f"{column} IS NULL OR {_build_match_sql(column, _SUSPECT_PATTERN)}"):
        _normalize_suspect_ids(table, column)

    (text_id,) = text_row
    has_other_text = table.has_matching_row(f"NOT {is_digits} AND {column} != $text_id", text_id=text_id)
    if not has_other_text and table.has_matching_row(is_digits):
        _log_single_text_id(f"{table.source.path}: column {format_value(table.get_column_name(column))}", text_id)


def check_distinct_ids(ids: Collection[str], location: str, *, from_lists: bool) -> None:
    """Raise InputError if one of `ids` is not an ID. The message starts with `location`.

    `from_lists` is True for the elements of lists, and False for IDs that each start a line of text.
    """
    text_ids = list(filterfalse(re.compile("[0-9]+").fullmatch, ids))

    def find_match(pattern: str) -> str | None:
        return next(filter(re.compile(pattern, re.ASCII).fullmatch, text_ids), None)

    invalid_id = find_match(f"{_ROUNDED_PATTERN}|{_SPREADSHEET_ERROR_PATTERN}")
    if invalid_id is None and from_lists:
        invalid_id = find_match(_INVALID_ELEMENT_PATTERN)
    # As in a column, a float or a word such as "Total" is a valid ID among other words, but not among numbers.
    is_numeric = all(map(re.compile(f"{_NUMBER_PATTERN}|{_FRACTION_PATTERN}|{_LABEL_PATTERN}").fullmatch, text_ids))
    has_numbers = len(text_ids) < len(ids) or find_match(_NUMBER_PATTERN)
    if invalid_id is None and is_numeric and has_numbers:
        invalid_id = find_match(f"{_WHOLE_FLOAT_PATTERN}|{_LABEL_PATTERN}")
    if invalid_id is not None:
        container = "a list" if from_lists else "a line that starts"
        value_text = format_value(invalid_id) if invalid_id else "an empty value"
        raise InputError(f"{location} has {container} with {value_text}. Write every ID as an integer or a text ID.")
    if len(text_ids) == 1 and len(ids) > 1:
        _log_single_text_id(location, text_ids[0])


def _log_single_text_id(location: str, text_id: str) -> None:
    """Warn of the only ID that is not a number, which may be a typing error, a repeated header or a placeholder."""
    if text_id != ATOMIC_PADDING_ID and not re.fullmatch(_NUMBER_PATTERN, text_id, re.ASCII):
        log_info(f"{location} has numbers, and also {format_value(text_id)}, which is read as an ID of its own")


def _build_match_sql(column: str, pattern: str) -> str:
    return "regexp_full_match({}, '{}')".format(column, pattern.replace("'", "''"))


def _check_column_type(table: "Table", column: str) -> None:
    """Raise InputError if the file's type for `column` is nested, or is a float that does not hold exact integers."""
    column_name = table.get_column_name(column)
    column_type = table.get_column_type(column)
    if column_type in NESTED_TYPES or column_name.endswith(":token_seq"):
        raise InputError(
            f"{table.source.path}: column {format_value(column_name)} holds lists or objects, not IDs. {LIST_HINT}"
        )
    if column_type in EXACT_INTEGER_LIMITS:
        table.reject_rows(column, f"abs({column}::DOUBLE) >= {EXACT_INTEGER_LIMITS[column_type]}", ROUNDED_ID_MESSAGE)
        problem = "is a fraction, not an ID. Export the column again, as text or as integers."
        table.reject_rows(column, f"contains({column}, '.')", problem)


def _normalize_suspect_ids(table: "Table", column: str) -> None:
    """Do the checks of `normalize_id_column` that take a scan each, in a column with an empty or a suspect cell."""

    def reject_matches(pattern: str, problem: str) -> None:
        table.reject_rows(column, _build_match_sql(column, pattern), problem)

    # A word such as "Total" or "null" is a valid ID among other words, but not among numbers.
    number_pattern = f"{_NUMBER_PATTERN}|{_GROUPED_PATTERN}|{_DOT_GROUPED_PATTERN}"
    is_numeric = _matches_all(table, column, f"{number_pattern}|{_LABEL_PATTERN}")
    is_numeric = is_numeric and table.has_matching_row(_build_match_sql(column, number_pattern))
    is_total = _build_match_sql(column, _TOTAL_PATTERN)
    problem = "labels a row of totals, not an ID. Remove that row."
    if not is_numeric:
        is_total += f" AND n = (SELECT max(n) FROM rows) AND (SELECT count(*) FROM rows WHERE {is_total}) = 1"
        problem = "seems to label a row of totals. Remove that row, or move it up if it is a real ID."
    table.reject_rows(column, is_total, problem)
    table.reject_empty_cells(column)
    reject_matches(_ROUNDED_PATTERN, ROUNDED_ID_MESSAGE)
    reject_matches(f"{LIST_PATTERN}|{_OBJECT_PATTERN}", f"is a list or an object, not an ID. {LIST_HINT}")
    reject_matches(_SPREADSHEET_ERROR_PATTERN, "is a spreadsheet's error value, not an ID. Correct its formula.")
    reject_matches(_FORMULA_PATTERN, "is a spreadsheet's formula, not an ID. Export the column again, as plain text.")
    if not is_numeric:
        _check_no_delimited_lists(table, column)
        return

    reject_matches(_MISSING_PATTERN, "is a missing value, not an ID. Fill it in, or remove the row.")
    problem = "is an ID with a thousands separator. Export the column again without one."
    reject_matches(_GROUPED_PATTERN, problem)
    if table.separator == ";":  # which a spreadsheet saves where the dot is the thousands separator
        reject_matches(_DOT_GROUPED_PATTERN, problem)
    if not _matches_all(table, column, _NUMBER_PATTERN):
        log_info(
            f"{table.source.path}: the dots in column {format_value(table.get_column_name(column))} are read as part "
            "of its IDs. If they are thousands separators, export the column again without them."
        )
        return
    integer_sql = f"regexp_replace({column}, '[.,]0+$', '')"
    is_inexact = f"abs({integer_sql}::DOUBLE) >= {EXACT_INTEGER_LIMITS['double']}"
    table.reject_rows(column, f"{_build_match_sql(column, _WHOLE_FLOAT_PATTERN)} AND {is_inexact}", ROUNDED_ID_MESSAGE)
    table.replace_column(column, integer_sql)


def _matches_all(table: "Table", column: str, pattern: str) -> bool:
    """Return whether every cell of `column` that is not empty matches `pattern`."""
    return not table.has_matching_row(f"NOT {_build_match_sql(column, pattern)}")


def _check_no_delimited_lists(table: "Table", column: str) -> None:
    """Raise InputError if the cells hold varying counts of numbers. A composite key has the same count in each."""
    if not _matches_all(table, column, _DELIMITED_NUMBERS_PATTERN):
        return
    count_sql = rf"len(regexp_extract_all({column}, '\d+'))"
    hint = LIST_HINT
    if "sequence" in table.role_aliases and column in [f"c{index}" for index in table.find_columns("item")]:
        hint = "If the column holds each user's items, name it with --column sequence=NAME."
    table.reject_rows(column, f"{count_sql} > (SELECT min({count_sql}) FROM rows)", f"is a list, not an ID. {hint}")
