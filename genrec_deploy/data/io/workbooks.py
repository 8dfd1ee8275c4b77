"""Converts a sheet of an Excel workbook to CSV."""

import csv
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from genrec_deploy.core.errors import InputError, format_value, get_first_line, require_extra
from genrec_deploy.data.io.column_roles import RoleMatcher
from genrec_deploy.data.io.csv_reader import HEADER_SEARCH_LINES

if TYPE_CHECKING:
    from fastexcel import ExcelReader

_LONG_INTEGER_PATTERN = re.compile(r"-?\d{16,}")  # a spreadsheet keeps 15 digits of a number


def convert_workbook(path: Path, matcher: RoleMatcher, output_path: Path) -> None:
    """Write the sheet whose header matches the most roles to `output_path`. The entire sheet is held in memory.

    Raises:
        InputError: If the file is not a workbook, or several sheets match equally well.
        MachineError: If fastexcel is not installed.
    """
    with require_extra(f"reading {path}", "excel"):
        import fastexcel
        import pyarrow  # noqa: F401 (fastexcel returns cells through it)

    try:
        workbook = fastexcel.read_excel(path.resolve())
        sheet_name = _select_sheet(path, workbook, matcher)
        rows = _read_cells(workbook, sheet_name, "string")
        if any(_LONG_INTEGER_PATTERN.fullmatch(cell or "") for row in rows for cell in row):
            _mark_rounded_numbers(rows, _read_cells(workbook, sheet_name, "boolean"))
    except fastexcel.FastExcelError as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({get_first_line(error)}). Save it again as .xlsx, or as CSV."
        ) from None
    with output_path.open("w", encoding="utf-8", newline="") as output_file:
        csv.writer(output_file).writerows(rows)


def _read_cells(
    workbook: "ExcelReader", sheet_name: str, dtype: Literal["string", "boolean"], row_count: int | None = None
) -> list[list[Any]]:
    """Return the first `row_count` rows of a sheet. A cell that is empty, or cannot have the type `dtype`, is None."""
    batch = workbook.load_sheet(sheet_name, header_row=None, dtypes=dtype, n_rows=row_count).to_arrow()
    return list(map(list, zip(*(column.to_pylist() for column in batch.columns), strict=True)))


def _select_sheet(path: Path, workbook: "ExcelReader", matcher: RoleMatcher) -> str:
    """Return the name of the non-empty sheet whose header matches the most roles."""
    if len(workbook.sheet_names) == 1:
        return workbook.sheet_names[0]
    match_counts = {}
    for name in workbook.sheet_names:
        if rows := _read_cells(workbook, name, "string", HEADER_SEARCH_LINES):
            match_counts[name] = max(matcher.count_matches([cell or "" for cell in row]) for row in rows)
    if not match_counts:
        raise InputError(f"{path} is empty.")
    best_names = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if len(best_names) > 1:
        raise InputError(
            f"{path} has several sheets that could be the table: {', '.join(map(format_value, best_names))}. "
            "Save the table as a workbook with one sheet."
        )
    return best_names[0]


def _mark_rounded_numbers(rows: list[list[Any]], boolean_rows: list[list[Any]]) -> None:
    """Rewrite each long number in `rows` with an exponent, so that it is rejected as an ID.

    `boolean_rows` has the same cells as booleans. Only a numeric cell converts to one, so a text cell is None there.
    """
    for row, boolean_row in zip(rows, boolean_rows, strict=True):
        for index, cell in enumerate(row):
            if boolean_row[index] is not None and _LONG_INTEGER_PATTERN.fullmatch(cell):
                row[index] = f"{float(cell):.16E}"
