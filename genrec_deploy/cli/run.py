"""The `run` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import print_report_on_failure, print_result

if TYPE_CHECKING:
    from genrec_deploy.pipeline.recipe.result import RecipeResult


def run_command(
    recipe: Annotated[
        str, Argument(help="demo, teacher-to-tensorrt, logs-to-ranker, nightly-catalog, nightly-items, or a TOML file.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The directory to write.  [default: runs/RECIPE]")
    ] = None,
    force: Annotated[bool, Option("--force", help="Run every step again, changed or not.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Train or import, distill, export, verify and release, from one recipe. Unchanged steps are skipped."""
    from genrec_deploy import api
    from genrec_deploy.pipeline.recipe.summary import format_run_summary

    def print_summary(result: "RecipeResult") -> None:
        print_result(result.model_dump(), format_run_summary(result), as_json)

    with print_report_on_failure(print_summary):
        result = api.run_recipe(recipe, output=output, force=force)
    print_summary(result)
