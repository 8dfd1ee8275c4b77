"""The `serve` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from genrec_deploy.cli import options


def run_command(
    bundles: Annotated[list[Path], Argument(metavar="BUNDLE...")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    token_file: Annotated[
        Path | None, Option(help="A file with the bearer token to require.  [default: $GENREC_DEPLOY_TOKEN, or none]")
    ] = None,
    max_queue: Annotated[
        int, Option(min=1, max=10**6, help="Pending requests for each model; further ones get 503.")
    ] = 1024,
    prefix_cache_mb: Annotated[
        int | None, Option(min=0, help="The size of a ranker's prefix cache.  [default: 256; 0 in int8]")
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Serve bundles over HTTP, and follow each path to its new releases."""
    from genrec_deploy import api

    api.serve_bundles(
        bundles,
        host=host,
        port=port,
        token_file=token_file,
        max_queue=max_queue,
        prefix_cache_mb=prefix_cache_mb,
        threads=threads,
    )
