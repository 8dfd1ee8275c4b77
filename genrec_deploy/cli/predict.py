"""The `predict` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from genrec_deploy.cli import options


def run_command(
    model: options.ModelPath,
    requests: Annotated[Path | None, Option(allow_dash=True, help="JSON Lines; - is standard input.")] = None,
    data: Annotated[Path | None, Option(help="A log, to recommend items for each of its users.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="With --data: the Parquet file to write.")] = None,
    k: Annotated[
        int | None, Option("--k", "-k", help="Items per retrieval response.  [default: 10, or the beam if narrower]")
    ] = None,
    beam: options.Beam = None,
    exclude_seen: options.ExcludeSeen = False,
    threads: options.Threads = None,
    device: options.ModelDevice = None,
    columns: options.Columns = None,
    time_format: options.TimeFormat = None,
    encoding: options.Encoding = None,
    force: Annotated[bool, Option("--force", help="Replace the file at -o.")] = False,
) -> None:
    """Print one response line per request line, or write the recommendations for a log's users."""
    from genrec_deploy import api
    from genrec_deploy.core.schema import encode_json

    batches = api.predict_file(
        model,
        requests=requests,
        data=data,
        output=output,
        k=k,
        beam=beam,
        exclude_seen=exclude_seen,
        threads=threads,
        device=device,
        columns=options.parse_columns(columns),
        time_format=time_format,
        encoding=encoding,
        force=force,
    )
    for responses in batches:
        print("\n".join(map(encode_json, responses)), flush=True)
