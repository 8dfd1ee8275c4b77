"""Reads a delimited text file with DuckDB, after detecting its header line and its separator."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.io.column_roles import RoleMatcher
from genrec_deploy.data.io.documents import open_text

MOVIELENS_SEPARATOR = "::"
MOVIELENS_COLUMNS = ["user", "item", "rating", "time"]
SEPARATORS = (",", "\t", ";", "|", MOVIELENS_SEPARATOR)
MAX_LINE_LENGTH = 2_000_000  # DuckDB's limit
HEADER_SEARCH_LINES = 20  # the header must be within this many lines of the start
_NUMBER_PATTERN = re.compile(r"\b\d+\b")


@dataclass(frozen=True)
class CsvLayout:
    """The separator and the columns of a delimited file."""

    line_index: int  # of the header, or 0 if there is none
    separator: str
    column_names: list[str]
    has_header: bool = True
    quote: str = '"'  # the empty string if cells are never quoted


def read_csv(
    db: duckdb.DuckDBPyConnection,
    path: Path,
    matcher: RoleMatcher,
    scratch_path: Path,
    location: Path,
    assume_valid: bool,
) -> tuple[duckdb.DuckDBPyRelation, CsvLayout]:
    """Return a relation with the text columns `c0`, `c1`, ..., and the layout of the file.

    Args:
        db: The database that the relation belongs to.
        path: A UTF-8 file, which may be compressed with gzip.
        matcher: Scores a candidate header by the number of expected columns in it.
        scratch_path: Where to write a normalized copy, if DuckDB cannot read the file as it is. The relation then
            reads that copy, so it must not be deleted while the relation is in use.
        location: The user's file, which messages name. `path` may be a converted copy of it.
        assume_valid: Whether to skip the pass that tests if DuckDB can read the file as it is. If it cannot, a query
            on the relation raises `duckdb.InvalidInputException`.

    Raises:
        InputError: If the file is empty, or a row has invalid quotes or the wrong number of cells.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    layout = _detect_layout(path, matcher, location)

    # DuckDB's lenient modes truncate long rows and pad short ones, and its `skip` option loses rows if line endings
    # are mixed. So it reads strictly, and any file that it rejects or that has lines above the header is copied.
    if layout.line_index == 0:
        with suppress(duckdb.InvalidInputException):
            if not assume_valid:
                _open_strict_relation(db, path, layout).count("*").fetchall()  # parses the entire file
            return _open_strict_relation(db, path, layout), layout
    # Scripts often write RecBole's atomic files without quoting, so invalid quotes there are part of the text.
    if any(name.endswith(":token") for name in layout.column_names) and not _has_valid_quotes(path, layout):
        layout = replace(layout, quote="")
    _write_normalized_copy(path, layout, scratch_path, location)
    copy_layout = CsvLayout(0, ",", layout.column_names, layout.has_header)
    return _open_strict_relation(db, scratch_path, copy_layout), layout


def escape_glob(path: Path) -> str:
    """Return the absolute path with its wildcards escaped, because DuckDB treats a file name as a glob pattern."""
    return "".join(f"[{character}]" if character in "*?[" else character for character in str(path.resolve()))


def _open_strict_relation(db: duckdb.DuckDBPyConnection, path: Path, layout: CsvLayout) -> duckdb.DuckDBPyRelation:
    """Open a file that has no lines above its header, without any detection of its dialect or its types."""
    return db.read_csv(
        escape_glob(path),
        auto_detect=False,
        header=layout.has_header,
        sep=layout.separator,
        columns={f"c{i}": "VARCHAR" for i in range(len(layout.column_names))},
        quotechar=layout.quote,
        escapechar=layout.quote,
    )


def _split_lines(lines: Iterable[str], separator: str, quote: str = '"', strict: bool = False) -> Iterator[list[str]]:
    """Return an iterator over the cells of each row. It consumes no line before it needs it."""
    if separator == MOVIELENS_SEPARATOR or not quote:  # the csv module supports only one-character separators
        return (line.rstrip("\r\n").split(separator) for line in lines)
    return csv.reader(lines, delimiter=separator, strict=strict)


def _has_valid_quotes(path: Path, layout: CsvLayout) -> bool:
    with open_text(path) as file:
        try:
            for _ in _split_lines(file, layout.separator, strict=True):
                pass
        except csv.Error:
            return False
    return True


def _detect_layout(path: Path, matcher: RoleMatcher, location: Path) -> CsvLayout:
    """Return the layout whose header has the most expected columns, or else that of a file with no header."""
    with open_text(path) as file:
        lines = list(itertools.islice(file, HEADER_SEARCH_LINES))
    data_lines = [line for line in lines if line.strip()]
    if not data_lines:
        raise InputError(f"{location} is empty.")
    if "\0" in data_lines[0]:  # UTF-16 without a byte order mark is also valid UTF-8
        raise UnicodeError

    def score_header(candidate: CsvLayout) -> tuple[int, int, bool]:
        """Return a sort key that prefers matches in a line of several columns to matches in a line of one."""
        match_count = matcher.count_matches(candidate.column_names)
        has_several_columns = len(candidate.column_names) > 1
        return match_count if has_several_columns else 0, match_count, has_several_columns

    # A title has spaces too, so a space is the separator only if no other one occurs.
    separators = [separator for separator in SEPARATORS if any(separator in line for line in lines)] or [",", " "]
    candidates = (
        CsvLayout(line_index, separator, next(_split_lines([line], separator)))
        for line_index, line in enumerate(lines)
        for separator in separators
    )
    header = max(candidates, key=score_header)
    if _lacks_header(header, data_lines, matcher):
        return _detect_headerless_layout(data_lines, separators, matcher)

    if header.separator == " " and header.column_names[0] == "#":  # each name would be one column too far right
        raise InputError(
            f'{location}, line {header.line_index + 1} is a comment. Remove it, or only its "#" if it is the header.'
        )
    if any(line.strip(f"{header.separator} \r\n") for line in lines[: header.line_index]):
        log_info(f"{location}: the header is on line {header.line_index + 1}, and the lines above it are not read")
    return header


def _lacks_header(best_header: CsvLayout, data_lines: list[str], matcher: RoleMatcher) -> bool:
    """Return whether the first of `data_lines` is data, as it may be with `::` or with columns by position."""
    match_count = matcher.count_matches(best_header.column_names)
    if not matcher.positions:
        return not match_count and MOVIELENS_SEPARATOR in data_lines[0]

    # A data frame with unnamed columns has the header 0, 1, 2, ...
    default_names = [str(i) for i in range(len(best_header.column_names))]
    if match_count > 1 or (best_header.column_names == default_names and set(matcher.positions) <= set(default_names)):
        return False
    if _NUMBER_PATTERN.search(data_lines[0]):
        return True
    if not match_count and any(map(_NUMBER_PATTERN.search, best_header.column_names)):  # data below a title
        return True
    return not match_count and not any(map(_NUMBER_PATTERN.search, data_lines))


def _detect_headerless_layout(data_lines: list[str], separators: list[str], matcher: RoleMatcher) -> CsvLayout:
    """Return the layout with the separator that gives the most cells in every one of `data_lines`."""
    if MOVIELENS_SEPARATOR in data_lines[0]:
        separators = [MOVIELENS_SEPARATOR]
    separator = max(separators, key=lambda candidate: min(map(len, _split_lines(data_lines, candidate))))
    column_count = len(next(_split_lines(data_lines, separator)))
    if separator != MOVIELENS_SEPARATOR:
        return CsvLayout(0, separator, name_positions(column_count), has_header=False)
    is_ratings_file = column_count == len(MOVIELENS_COLUMNS) and "time" in matcher.role_aliases
    column_names = MOVIELENS_COLUMNS if is_ratings_file else name_positions(column_count)
    return CsvLayout(0, separator, column_names, has_header=False, quote="")


def name_positions(column_count: int) -> list[str]:
    """Return column names that cannot be mistaken for numbered columns, such as the dimensions of an embedding."""
    return [f"{position} (unnamed)" for position in range(1, column_count + 1)]


def _write_normalized_copy(path: Path, layout: CsvLayout, output_path: Path, location: Path) -> None:
    """Copy the file from its header on, with commas, uniform line endings and the same number of cells in each row."""
    column_count = len(layout.column_names)
    reference_row = "the header" if layout.has_header else "the first row"
    consumed_line_count = layout.line_index

    def count_lines(lines: Iterable[str]) -> Iterator[str]:
        nonlocal consumed_line_count
        for line in lines:
            consumed_line_count += 1
            yield line

    with open_text(path) as file, output_path.open("w", encoding="utf-8", newline="") as output_file:
        lines = count_lines(itertools.islice(file, layout.line_index, None))
        writer = csv.writer(output_file)
        line_number = layout.line_index + 1  # where the current row starts; a quoted cell can span lines
        try:
            for row in _split_lines(lines, layout.separator, layout.quote, strict=True):
                if not "".join(row).strip():
                    row = [""] * column_count
                if len(row) < column_count or "".join(row[column_count:]).strip():
                    cell_count = "1 cell" if len(row) == 1 else f"{len(row)} cells"
                    raise InputError(
                        f"{location}, line {line_number}: it has {cell_count}, and {reference_row} has "
                        f"{column_count}. {_build_cell_count_hint(path, layout, row)}"
                    )
                writer.writerow(row[:column_count])
                line_number = consumed_line_count + 1
        except csv.Error as error:
            raise InputError(f"{location}, line {line_number}: {error}. Check its quotes.") from None


def _build_cell_count_hint(path: Path, layout: CsvLayout, row: list[str]) -> str:
    """Return the fix for `row`, whose number of cells differs from the layout's. The first line may be the cause."""
    if layout.has_header and all(re.search(r"\d", name) for name in layout.column_names):
        return (
            "If the file has no header, add one. If each line is a user and a list of items, separate them with "
            "spaces in a .txt file."
        )
    with open_text(path) as file:
        lines = list(filter(str.strip, itertools.islice(file, layout.line_index + 1, HEADER_SEARCH_LINES * 2)))
    cell_counts = [len(cells) for cells in _split_lines(lines, layout.separator, layout.quote)]
    if cell_counts.count(len(row)) > max(1, len(cell_counts) / 2):
        fix = "give the header one name for each column, or " if layout.has_header else ""
        return f"Most rows have {len(row)}, so {fix}remove any lines above the table."
    if len(row) == 1:
        return "Check its separators, or remove it if it is a note and not a row of data."
    return "Check its quotes and separators."
