"""The `verify` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import print_report_on_failure, print_result

if TYPE_CHECKING:
    from genrec_deploy.verify.schema import Report


def run_command(
    bundles: Annotated[list[Path], Argument(metavar="BUNDLE...")],
    data: Annotated[Path | None, Option(help=f"Adds real requests and the quality gate. {options.DATA_HELP}")] = None,
    checkpoint: Annotated[
        Path | None,
        Option(help="The reference: a checkpoint, or a module's factory.  [default: each bundle's source checkpoint]"),
    ] = None,
    min_speedup: Annotated[
        float | None,
        Option(callback=options.validate_positive, help="The minimum speed-up over eager, at every batch size."),
    ] = None,
    max_p99_ms: Annotated[
        float | None,
        Option(callback=options.validate_positive, help="The maximum p99 latency of a call, at every batch size."),
    ] = None,
    baseline: Annotated[Path | None, Option(help="An earlier bundle: fail on a loss of speed or quality.")] = None,
    max_slowdown: Annotated[
        float | None,
        Option(
            callback=options.validate_positive,
            help="The maximum slowdown from --baseline, as a fraction.  [default: 0.1]",
        ),
    ] = None,
    max_quality_loss: Annotated[
        float | None,
        Option(
            callback=options.validate_positive,
            help="The maximum loss from --baseline.  [default: 0.01 of its NDCG@10; 0.001 in AUC]",
        ),
    ] = None,
    report: Annotated[
        list[Path] | None,
        Option("--report", help="A .json, .xml (JUnit), .md or .html file, or a directory for all four. Repeatable."),
    ] = None,
    batch: Annotated[
        list[int] | None,
        Option(
            min=1, max=4096, help="A batch size to time. Repeatable.  [default: 1, 8, 32; a ranker, 1, 8; a module, 1]"
        ),
    ] = None,
    concurrency: Annotated[
        list[int] | None,
        Option(min=1, max=256, help="A number of concurrent callers. Repeatable.  [default: 1, 2, 4, 8 on a GPU]"),
    ] = None,
    seconds: Annotated[
        float | None,
        Option(callback=options.validate_positive, help="Seconds of timing per model and batch size.  [default: 1.5]"),
    ] = None,
    replay: Annotated[
        Path | None, Option(help="Run only the batch that a parity failure saved in this directory.")
    ] = None,
    exclude_seen: options.ExcludeSeen = False,
    threads: options.Threads = None,
    columns: options.Columns = None,
    time_format: options.TimeFormat = None,
    split_at: options.SplitAt = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
) -> None:
    """Check parity, quality and latency against eager PyTorch. Exits 4 if a gate fails."""
    from genrec_deploy import api
    from genrec_deploy.verify.reports.terminal import format_report

    def print_report(result: "Report") -> None:
        print_result(result.model_dump(), format_report(result), as_json)

    with print_report_on_failure(print_report):
        result = api.verify_bundles(
            bundles,
            data=data,
            checkpoint=checkpoint,
            min_speedup=min_speedup,
            max_p99_ms=max_p99_ms,
            baseline=baseline,
            max_slowdown=max_slowdown,
            max_quality_loss=max_quality_loss,
            report=report or (),
            batch=batch or (),
            concurrency=concurrency or (),
            seconds=seconds,
            replay=replay,
            exclude_seen=exclude_seen,
            threads=threads,
            columns=options.parse_columns(columns),
            time_format=time_format,
            split_at=split_at,
            encoding=encoding,
        )
    print_report(result)
