"""Measure the tables of docs/benchmarks.md, and print them."""

import argparse
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.common import Row
from benchmarks.sections import (
    costs,
    filters,
    formats,
    gates,
    host,
    http_server,
    item_student,
    item_tables,
    load,
    parity,
    quality,
    scale,
    speed,
    training_ops,
)
from benchmarks.workspace import REPOSITORY_ROOT, MissingInputError, Workspace

PAGE_PATH = REPOSITORY_ROOT / "docs/benchmarks.md"

# The keys are released: they are command-line arguments, and markers in docs/benchmarks.md.
SECTIONS: dict[str, Callable[[Workspace], Iterable[Row]]] = {
    "student": speed.time_random_student,
    "engines": speed.time_engines,
    "larger_limits": speed.time_larger_limits,
    "students": speed.time_instruments_students,
    "language": speed.time_language_model,
    "language_students": item_student.time_language_model_students,
    "filters": filters.time_filters,
    "sort_base": speed.time_sort_base,
    "prefix_cache": speed.time_prefix_cache,
    "sort_small": speed.time_sort_small,
    "host": host.time_input_forms,
    "instruments": quality.evaluate_instruments,
    "instruments_item": item_student.evaluate_instruments,
    "instruments_pp": quality.evaluate_instruments_pp,
    "filtered_recall": filters.evaluate_filtered_search,
    "beauty": quality.evaluate_beauty,
    "beauty_item": item_student.evaluate_beauty_with_new_items,
    "language_item": item_student.evaluate_language_model_student,
    "kuairand": quality.evaluate_kuairand,
    "arrivals": load.measure_random_arrivals,
    "serve": http_server.measure_max_rates,
    "soak": http_server.run_soak_test,
    "triton": load.measure_triton_server,
    "stream": load.measure_predict_stream,
    "catalogue": scale.measure_large_catalog,
    "logs": scale.measure_large_logs,
    "formats": formats.measure_input_formats,
    "item_table": scale.measure_large_item_table,
    "bundle_sizes": item_tables.measure_bundle_sizes,
    "table_step": item_tables.time_pretraining_steps,
    "table_memory": item_tables.measure_table_memory,
    "training": costs.measure_training,
    "training_ops": training_ops.time_training_ops,
    "tokenizing": costs.measure_tokenization,
    "export": costs.measure_export,
    "pipelines": costs.measure_recipes,
    "mutations": parity.count_detected_mutants,
    "seeds": parity.count_passing_seeds,
    "baseline": gates.count_baseline_failures,
}


def format_markdown_table(rows: list[Row]) -> str:
    """Return `rows` as a Markdown table, with a column for each key that any row has."""
    header = list(dict.fromkeys(column for row in rows for column in row))
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for row in rows:
        cells = [str(row.get(column, "")) for column in header]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def write_section_table(page_path: Path, section_name: str, table: str) -> None:
    """Put `table` after the marker `<!-- section_name -->` in the page, replacing any table that is there.

    If the page has no such marker, say so on standard error and leave the page unchanged.

    Raises:
        ValueError: The page has the marker more than once.
    """
    marker = f"<!-- {section_name} -->"
    pattern = rf"{marker}\n(\n(\|.*\n)+)?"
    page, marker_count = re.subn(pattern, lambda _: f"{marker}\n\n{table}", page_path.read_text())
    if marker_count > 1:
        raise ValueError(f"{page_path} has the marker {marker} {marker_count} times. Remove all but one.")
    if marker_count == 0:
        print(f"{section_name} was not written: {page_path} has no marker {marker}.", file=sys.stderr)
        return
    page_path.write_text(page)


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and reject an unknown section name."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--data", type=Path, help="the directory of the public data sets, laid out as on that page")
    parser.add_argument("--teacher", type=Path, help="a teacher checkpoint for Instruments; default: train one")
    parser.add_argument("--work", type=Path, help="a directory that caches the models; default: a temporary one")
    parser.add_argument("--threads", type=int, default=2, help="the thread count of every model and job")
    parser.add_argument("--write", action="store_true", help="update each table that has a marker on that page")
    args = parser.parse_args()
    unknown_names = [name for name in args.sections if name not in SECTIONS]
    if unknown_names:
        parser.error(f'unknown section "{unknown_names[0]}". Choose from: {", ".join(SECTIONS)}.')
    return args


def main() -> None:
    """Measure the selected sections. Exit with status 1 if any was skipped because an input is missing."""
    args = parse_arguments()
    skip_messages = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Workspace(
            directory=(args.work or Path(temporary_directory)).resolve(),
            threads=args.threads,
            data_directory=args.data.resolve() if args.data else None,
            teacher_path=args.teacher.resolve() if args.teacher else None,
        )
        workspace.directory.mkdir(parents=True, exist_ok=True)
        for name in args.sections or SECTIONS:
            try:
                rows = list(SECTIONS[name](workspace))
            except MissingInputError as error:
                skip_messages.append(f"{name} was not measured: it needs {error}.")
                continue
            table = format_markdown_table(rows)
            print(f"<!-- {name} -->\n\n{table}", flush=True)
            if args.write:
                write_section_table(PAGE_PATH, name, table)
    if skip_messages:
        sys.exit("\n".join(skip_messages))


if __name__ == "__main__":
    main()
