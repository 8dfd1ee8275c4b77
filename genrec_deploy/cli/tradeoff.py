"""The `tradeoff` command."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import print_result
from genrec_deploy.core.text_blocks import Block, TextTable, format_metric

if TYPE_CHECKING:
    from genrec_deploy.pipeline.tradeoff import TradeoffResult


def run_command(
    checkpoint: Annotated[Path, Argument(help="The checkpoint of a student, a teacher or a ranker.")],
    data: options.Data,
    beam: Annotated[list[int] | None, Option(help="A beam width to try. Repeatable.  [default: 10, 20, 50]")] = None,
    history: Annotated[
        list[int] | None,
        Option(min=1, help="A history length to try. Repeatable.  [default: a quarter, a half and all]"),
    ] = None,
    target: options.Target = "onnx",
    device: options.ExportDevice = None,
    precision: options.Precision = "fp32",
    batch: Annotated[int | None, Option(min=1, max=4096, help="Requests in a timed call.  [default: 1]")] = None,
    sample: Annotated[int | None, Option(min=1, help="Maximum requests to evaluate.  [default: 5000]")] = None,
    seconds: Annotated[
        float | None, Option(callback=options.validate_positive, help="Seconds of timing per row.  [default: 0.5]")
    ] = None,
    threads: options.Threads = None,
    columns: options.Columns = None,
    time_format: options.TimeFormat = None,
    split_at: options.SplitAt = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
) -> None:
    """Show quality against latency, over beam widths and history lengths."""
    from genrec_deploy import api

    result = api.measure_tradeoff(
        checkpoint,
        data=data,
        beam=beam or (),
        history=history or (),
        target=target,
        device=device,
        precision=precision,
        batch=batch,
        sample=sample,
        seconds=seconds,
        threads=threads,
        columns=options.parse_columns(columns),
        time_format=time_format,
        split_at=split_at,
        encoding=encoding,
    )
    print_result(asdict(result), _format_result(result), as_json)


def _format_result(result: "TradeoffResult") -> Iterator[Block]:
    """Yield a table with one row per beam width and history length, and how to apply a row."""
    from genrec_deploy.runtime.registry import get_family

    evaluation = get_family(result.family).evaluation
    has_beam = result.rows[0].beam is not None
    rows = []
    for row in result.rows:
        cells: dict[str, object] = {"beam": row.beam} if has_beam else {}
        cells["history"] = row.history
        for title, value in evaluation.summarize_metrics(row.quality)["model"].items():
            cells[title] = format_metric(value)
        rows.append(cells | {"mean ms": f"{row.mean_ms:.2f}", "p99 ms": f"{row.p99_ms:.2f}"})
    yield TextTable(list(rows[0]), [list(cells.values()) for cells in rows], text_column_count=0)
    yield f"{result.requests:,} validation requests; {result.target} in {result.precision}, batch {result.batch}"
    yield "To use a shorter history, send only its newest events."
    if has_beam:
        yield "To use a beam width, pass it to `export --beam`."
