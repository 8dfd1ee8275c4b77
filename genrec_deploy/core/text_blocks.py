"""Lines and tables of unescaped text, from which the terminal output and every report format are rendered."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TextTable:
    """A table whose first `text_column_count` columns are left-aligned text. The rest are right-aligned numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_column_count: int = 1

    def format_lines(self) -> list[str]:
        """Return one line for the header and one for each row, with the columns aligned."""
        rows = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for row in rows:
            cells = [
                cell.ljust(widths[index]) if index < self.text_column_count else cell.rjust(widths[index])
                for index, cell in enumerate(row)
            ]
            lines.append("  ".join(cells).rstrip())
        return lines


Block = str | TextTable


def format_blocks(blocks: Iterable[Block]) -> list[str]:
    """Return `blocks` as lines of text, with each table expanded into its aligned rows."""
    lines = []
    for block in blocks:
        if isinstance(block, TextTable):
            lines.extend(block.format_lines())
        else:
            lines.append(block)
    return lines


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with a backslash escape for each unprintable character.

    The result is one line that XML and UTF-8 can represent, even for a file name with arbitrary bytes.
    """
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))


def format_metric(value: float | None) -> str:
    """Return `value` with four decimals, or a dash for None."""
    return "-" if value is None else f"{value:.4f}"


def format_speedup(speedup: float) -> str:
    """Return `speedup` as a factor such as "1.50x", marked as slower if it is below 1."""
    return f"{speedup:.2f}x" if speedup >= 1 else f"{speedup:.2f}x (slower)"
