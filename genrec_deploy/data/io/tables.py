"""Opens a table of any supported file format as a DuckDB view of text columns."""

import csv
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
from pydantic import ByteSize, TypeAdapter

from genrec_deploy.core.errors import InputError, MachineError, format_value, get_first_line, suggest_choices
from genrec_deploy.data.io.column_roles import NO_COLUMN, RoleAliases, RoleMatcher
from genrec_deploy.data.io.column_roles import normalize_column_name as normalize_column_name
from genrec_deploy.data.io.csv_reader import name_positions
from genrec_deploy.data.io.documents import convert_read_errors, get_format_suffix, validate_encoding
from genrec_deploy.data.io.formats import WORKBOOK_SUFFIXES, FileRelation, open_relation
from genrec_deploy.data.io.id_columns import LIST_PATTERN, normalize_id_column
from genrec_deploy.data.source import DataSource

MEMORY_BYTES_PER_THREAD = 600_000_000  # above this, DuckDB spills to a temporary directory
MAX_COLUMNS_IN_MESSAGE = 12


def format_column_names(names: Sequence[str]) -> str:
    """Return the first `MAX_COLUMNS_IN_MESSAGE` of `names`, quoted for an error message."""
    return ", ".join(map(format_value, names[:MAX_COLUMNS_IN_MESSAGE]))


@dataclass(frozen=True)
class Table:
    """An open file, which SQL queries on `db` read as the view `rows`.

    The view omits blank rows, and has these columns:

        n                   the row number in the file, from 1, without the header
        c0, c1, ...         the file's columns as trimmed text; an empty cell is NULL
        raw0, raw1, ...     the same columns in the file's types

    A materialized table has only `n` and the columns that match a role. Its raw columns are text, except for lists.
    """

    source: DataSource
    db: duckdb.DuckDBPyConnection
    column_names: list[str]  # as in the file
    role_aliases: RoleAliases
    column_types: Sequence[str]  # the IDs of DuckDB's types
    separator: str | None  # of a delimited text file
    _replacements: dict[str, str] = field(default_factory=dict, init=False)

    def resolve_column(self, role: str) -> str:
        """Return the SQL name, such as `c2`, of the column for `role`. Raise InputError unless exactly one matches."""
        indices = self.find_columns(role)
        if len(indices) == 1:
            return f"c{indices[0]}"

        path = self.source.path
        requested_name = self.source.columns.get(role)
        if not indices and requested_name and requested_name.isdecimal():
            raise InputError(f"{path} has no column {requested_name}. Positions are 1 to {len(self.column_names)}.")
        if not indices and requested_name:
            suggestion = suggest_choices(requested_name, self.column_names)
            raise InputError(f"{path} has no column {format_value(requested_name)}. {suggestion}")
        problem = "several columns that could be" if indices else "no column for"
        hint = f"Name the column {self.role_aliases[role][0]}, or pass --column {role}=NAME"
        could_lack_header = not RoleMatcher(self.role_aliases, self.source.columns).count_matches(self.column_names)
        if self.separator and could_lack_header:
            hint += f". If the file has no header, pass each column's position from 1: --column {role}=POSITION"
        raise InputError(
            f"{path} has {problem} the {role}; its columns are {format_column_names(self.column_names)}. {hint}."
        )

    def resolve_id_column(self, role: str) -> str:
        """Return the SQL name, such as `c2`, of the column of IDs for `role`, after scanning its rows.

        If all IDs are whole numbers, the view then reads one such as 5.0 as 5.

        Raises:
            InputError: If no column or several columns match `role`, or a cell is empty, is a list, labels a row of
                totals or is a rounded number, such as 1.2E+15. Other forms, such as 12E+15 and 1e5, are accepted.
        """
        column = self.resolve_column(role)
        if column not in self._replacements:
            normalize_id_column(self, column)
        return column

    def list_unnamed_columns(self, id_column: str) -> list[int]:
        """Return the indices of all columns but `id_column` if the file has no header, and otherwise no index."""
        if self.column_names != name_positions(len(self.column_names)):
            return []
        return [index for index in range(len(self.column_names)) if f"c{index}" != id_column]

    def uses_role(self, role: str) -> bool:
        """Return whether the optional `role` has a column, or the user has named one for it."""
        return bool(self.find_columns(role)) or self.source.columns.get(role, NO_COLUMN) != NO_COLUMN

    def find_columns(self, role: str) -> list[int]:
        """Return the indices of the columns that match `role`."""
        return RoleMatcher(self.role_aliases, self.source.columns).find_columns(self.column_names, role)

    def get_column_name(self, column: str) -> str:
        """Return the file's name for the column with the SQL name `column`."""
        return self.column_names[int(column.removeprefix("c"))]

    def get_column_type(self, column: str) -> str:
        """Return the file's type, such as "double" or "list", for the column with the SQL name `column`."""
        return self.column_types[int(column.removeprefix("c"))]

    def holds_lists(self, column: str) -> bool:
        """Return whether `column` holds lists, by its type, its RecBole suffix or its first cell."""
        if self.get_column_type(column) in ("list", "array"):
            return True
        if self.get_column_name(column).endswith((":token_seq", ":float_seq")):
            return True
        query = f"SELECT regexp_full_match({column}, ?) FROM (SELECT {column} FROM rows LIMIT 1)"
        return bool(self.db.execute(query, [LIST_PATTERN]).fetchall()[0][0])

    def replace_column(self, column: str, text_sql: str) -> None:
        """Make the view `rows` read `column` as `text_sql`, which is an expression on the file's columns."""
        self._replacements[column] = text_sql
        replacements = ", ".join(f"{sql} AS {name}" for name, sql in self._replacements.items())
        self.db.execute(f"CREATE OR REPLACE VIEW rows AS SELECT * REPLACE ({replacements}) FROM file_rows")

    def has_matching_row(self, condition: str, **parameters: object) -> bool:
        """Return whether any row meets the SQL predicate `condition`, whose named parameters are `parameters`."""
        return self.db.execute(f"SELECT 1 FROM rows WHERE {condition} LIMIT 1", parameters).fetchone() is not None

    def build_float_list_sql(self, column_index: int) -> str:
        """Return SQL that reads a column as lists of floats, in which an invalid element is NULL.

        Text has commas between its numbers or, as NumPy and RecBole write it, only whitespace. Brackets are optional.
        """
        cast_sql = f"TRY_CAST(raw{column_index} AS FLOAT[])"
        if self.column_types[column_index] != "varchar":
            return cast_sql
        text = f"c{column_index}"
        comma_sql = f"coalesce({cast_sql}, TRY_CAST(string_split(trim({text}, '()'), ',') AS FLOAT[]))"
        space_sql = rf"TRY_CAST(string_split_regex(trim({text}, '[] '), '\s+') AS FLOAT[])"
        return f"if(contains({text}, ','), {comma_sql}, if(contains({text}, ' '), {space_sql}, {cast_sql}))"

    def reject_empty_cells(self, column: str) -> None:
        """Raise InputError if a cell of `column` is empty."""
        if not self.has_matching_row(f"{column} IS NOT NULL"):
            column_name = format_value(self.get_column_name(column))
            raise InputError(f"{self.source.path}: column {column_name} is empty in every row. Export it again.")
        is_workbook = get_format_suffix(self.source.path) in WORKBOOK_SUFFIXES
        problem = "is empty, or is an error such as #N/A" if is_workbook else "is empty"
        self.reject_rows(column, f"{column} IS NULL", f"{problem}. Fill it in, or remove the row.")

    def reject_rows(self, column: str, condition: str, problem: str, **parameters: object) -> None:
        """Raise InputError for the first row that meets `condition`, if there is one.

        Args:
            column: The SQL name of the column whose value the message quotes.
            condition: A SQL predicate on the view `rows`.
            problem: The end of the message, which follows "<value> in column <name>".
            **parameters: The values of the named parameters in `condition`.
        """
        query = f"SELECT n, {column} FROM rows WHERE {condition} ORDER BY n LIMIT 1"
        row = self.db.execute(query, parameters).fetchone()
        if row is None:
            return
        row_number, value = row
        value_text = "the value" if value is None else format_value(value)
        column_name = format_value(self.get_column_name(column))
        raise InputError(f"{self.source.path}, data row {row_number}: {value_text} in column {column_name} {problem}")


@contextmanager
def open_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """Open an in-memory database that uses UTC and spills to a temporary directory.

    Raises:
        MachineError: If a query runs out of memory or of disk space for spilling.
    """
    with tempfile.TemporaryDirectory() as spill_directory:
        settings = {"temp_directory": spill_directory, "autoinstall_known_extensions": "false"}
        with duckdb.connect(config={**settings}) as db:
            db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            try:
                yield db
            except duckdb.OutOfMemoryException as error:
                raise MachineError(
                    f"the data does not fit ({get_first_line(error)}). "
                    "Set TMPDIR to a directory on a disk with more free space."
                ) from None


@contextmanager
def open_table(
    source: DataSource,
    role_aliases: RoleAliases,
    db: duckdb.DuckDBPyConnection | None = None,
    materialize: bool = False,
) -> Iterator[Table]:
    """Open a file, or a directory of Parquet files, as a `Table`.

    Args:
        source: The path, and the column names that the user specified for any roles.
        role_aliases: The roles that the caller reads, with the default names of each one's column.
        db: The database in which to create the view `rows`, so one table at a time. None opens a new database.
        materialize: Whether to copy the roles' columns into the database. Otherwise each query reads the file again.

    Raises:
        InputError: If `source` names an unknown role, or the file has no rows or is malformed. Read errors of the
            queries inside the `with` block are converted too.
        FileNotFoundError: If the path does not exist.
    """
    unknown_roles = [role for role in source.columns if role not in role_aliases]
    if unknown_roles:
        role = unknown_roles[0]
        raise InputError(f'--column: "{role}" is not a role. {suggest_choices(role, role_aliases)}')
    validate_encoding(source.encoding)
    source.path.stat()  # raises the standard error for a missing file

    matcher = RoleMatcher(role_aliases, source.columns)
    with (
        nullcontext(db) if db else open_database() as db,
        tempfile.TemporaryDirectory() as scratch_directory,
        convert_read_errors(source),
    ):
        try:
            if materialize:
                file = _materialize_file(db, source, matcher, Path(scratch_directory))
            else:
                file = open_relation(db, source, matcher, Path(scratch_directory))
                _create_streaming_view(file.relation)
            db.execute("CREATE VIEW rows AS SELECT * FROM file_rows")
            column_types = [column_type.id for column_type in file.relation.types]
            table = Table(source, db, file.column_names, role_aliases, column_types, file.separator)
            if not table.has_matching_row("true"):
                raise InputError(f"{source.path} has no rows.")
            yield table
            db.execute("DROP VIEW rows; DROP VIEW file_rows; DROP TABLE IF EXISTS materialized_rows")
        except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException) as error:
            raise InputError(f"{source.path} cannot be read: {_format_duckdb_error(error)}") from None
        except csv.Error as error:
            raise InputError(f"{source.path} cannot be read: {error}.") from None


def _format_duckdb_error(error: duckdb.Error) -> str:
    """Return DuckDB's message without its copy of the row, and without its advice on options that users cannot set."""
    without_advice = str(error).split("Possible ")[0]
    first_paragraph = without_advice.split("\n\n")[0]
    return " ".join(line for line in first_paragraph.splitlines() if not line.startswith("Original Line")).strip()


def _build_text_expressions(relation: duckdb.DuckDBPyRelation) -> list[str]:
    """Return SQL that reads each column of `relation` as trimmed text, with NULL for an empty cell."""
    expressions = []
    for i, column_type in enumerate(relation.types):
        text = f"trim(#{i + 1}::VARCHAR)"
        if column_type.id in ("float", "double", "decimal"):
            # A data frame stores an integer column with a missing value as floats. Undo that: drop ".0" and NaN.
            text = rf"regexp_replace({text}, '\.0+$|^-?nan$', '')"
        expressions.append(f"nullif({text}, '')")
    return expressions


def _build_has_values_sql(text_expressions: list[str]) -> str:
    """Return the SQL projection `has_values`, which is false for a blank row."""
    return f"coalesce({', '.join(text_expressions)}) IS NOT NULL AS has_values"


def _create_streaming_view(relation: duckdb.DuckDBPyRelation) -> None:
    """Create the view `file_rows` directly over the file."""
    text_expressions = _build_text_expressions(relation)
    projections = [_build_has_values_sql(text_expressions), "row_number() OVER () AS n"]
    projections += [f"{text} AS c{i}, #{i + 1} AS raw{i}" for i, text in enumerate(text_expressions)]
    relation.project(", ".join(projections)).filter("has_values").create_view("file_rows")


def _materialize_file(
    db: duckdb.DuckDBPyConnection, source: DataSource, matcher: RoleMatcher, scratch_directory: Path
) -> FileRelation:
    """Open `source`, and create the view `file_rows` over a copy of it. A regular CSV file is parsed only once."""
    try:
        file = open_relation(db, source, matcher, scratch_directory, assume_valid=True)
        _create_materialized_view(db, file, matcher)
    except duckdb.InvalidInputException:
        file = open_relation(db, source, matcher, scratch_directory)
        _create_materialized_view(db, file, matcher)
    return file


def _create_materialized_view(db: duckdb.DuckDBPyConnection, file: FileRelation, matcher: RoleMatcher) -> None:
    """Copy the columns that match a role into a table, and create the view `file_rows` over it."""
    relation = file.relation
    column_indices = {i for role in matcher.role_aliases for i in matcher.find_columns(file.column_names, role)}
    text_expressions = _build_text_expressions(relation)
    projections = [_build_has_values_sql(text_expressions)]
    view_projections = ["rowid + 1 AS n"]  # row_number() would read the file on a single thread
    for i in column_indices:
        if relation.types[i].id in ("list", "array"):  # the text of a list of floats is slow to write and to parse
            projections.append(f"#{i + 1} AS raw{i}")
            view_projections.append(f"raw{i}::VARCHAR AS c{i}, raw{i}")
        else:
            projections.append(f"{text_expressions[i]} AS c{i}")
            view_projections.append(f"c{i}, c{i} AS raw{i}")
    _limit_memory(db)
    relation.project(", ".join(projections)).create("materialized_rows")
    db.execute(f"CREATE VIEW file_rows AS SELECT {', '.join(view_projections)} FROM materialized_rows WHERE has_values")


def _limit_memory(db: duckdb.DuckDBPyConnection) -> None:
    """Lower DuckDB's memory limit, which by default is most of the machine's memory."""
    query = "SELECT current_setting('threads'), current_setting('memory_limit')"
    thread_count, current_limit = db.execute(query).fetchall()[0]
    limit_bytes = max(thread_count, 2) * MEMORY_BYTES_PER_THREAD
    if limit_bytes < TypeAdapter(ByteSize).validate_python(current_limit):
        db.execute(f"SET memory_limit = '{limit_bytes}B'")
