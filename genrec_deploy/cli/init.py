"""The `init` command."""

from typing import Annotated

from typer import Argument

from genrec_deploy.cli import options
from genrec_deploy.cli.output import format_artifact, print_result


def run_command(
    preset: Annotated[str, Argument(help="sort-small, sort-base, sort-large, or a TOML file like them.")],
    output: options.OutputPath,
    max_history: options.MaxHistory = None,
    seed: options.Seed = 0,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Create a ranker with random weights, to measure its size and speed before training."""
    from genrec_deploy import api

    summary = api.init_ranker(preset, output=output, max_history=max_history, seed=seed, force=force)
    print_result(summary.to_json(), format_artifact(summary), as_json)
