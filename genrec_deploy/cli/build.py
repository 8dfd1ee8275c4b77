"""The `build` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from genrec_deploy.cli import options
from genrec_deploy.cli.output import format_artifact, print_result


def run_command(bundle: Annotated[Path, Argument(help="A TensorRT bundle.")], as_json: options.AsJson = False) -> None:
    """Build the engines of a bundle that was exported with --defer-build, on the host that will serve it."""
    from genrec_deploy import api

    summary = api.build_engines(bundle)
    print_result(summary.to_json(), format_artifact(summary), as_json)
