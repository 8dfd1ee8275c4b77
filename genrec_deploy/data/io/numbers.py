"""Detects the decimal mark and the thousands separator of a column of numbers."""

from genrec_deploy.data.io.tables import Table

# The cells that are valid if a comma is the thousands separator, and those that are valid if it is the decimal mark.
THOUSANDS_COMMA_PATTERN = r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?|[^,]*"
DECIMAL_COMMA_PATTERN = r"-?([1-9]\d{0,2}([.\pZ]\d{3})+|\d+)(,\d+)?|[^,.\pZ]*"
GROUPED_DIGITS_PATTERN = r"\..*\.|\pZ"  # a second dot, or a space, can only be a thousands separator


def build_number_text_sql(table: Table, column: str) -> str:
    """Return SQL for the text of `column` with a decimal point and no thousands separator.

    A convention applies only if it matches every value in the column. If none does, the text is unchanged.

    Raises:
        InputError: If the column can be read in two ways. A dot is ambiguous only in a table with semicolons, which
            is what a spreadsheet saves where the comma is the decimal mark.
    """
    has_comma, has_groups, matches_thousands_comma, matches_decimal_comma = table.db.execute(
        f"SELECT bool_or(contains({column}, ',')), bool_or(regexp_matches({column}, '{GROUPED_DIGITS_PATTERN}')), "
        f"bool_and(regexp_full_match({column}, '{THOUSANDS_COMMA_PATTERN}')), "
        f"bool_and(regexp_full_match({column}, '{DECIMAL_COMMA_PATTERN}')) FROM rows"
    ).fetchall()[0]
    if has_comma and matches_thousands_comma and not matches_decimal_comma:
        return f"replace({column}, ',', '')"
    if matches_decimal_comma and (has_groups or not matches_thousands_comma):
        return rf"replace(regexp_replace({column}, '[.\pZ]', '', 'g'), ',', '.')"
    if matches_decimal_comma and (has_comma or table.separator == ";"):
        mark = "," if has_comma else "."
        problem = (
            f'is ambiguous: "{mark}" could be a decimal mark or a thousands separator. '
            "Save the column without thousands separators, and any fractions with two or four decimals."
        )
        table.reject_rows(column, f"contains({column}, '{mark}')", problem)
    return column
