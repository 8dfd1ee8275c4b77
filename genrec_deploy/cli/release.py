"""The `release` command."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import print_result
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.text_blocks import TextTable

if TYPE_CHECKING:
    from genrec_deploy.pipeline.recipe.releases import ReleaseEntry


def run_command(
    directory: Annotated[Path, Argument(help="A recipe's release directory.")],
    back: Annotated[bool, Option("--back", help="Point `current` at the previous release.")] = False,
    to: Annotated[int | None, Option(min=1, help="Point `current` at the release with this number.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the releases in a directory, or roll back to one."""
    from genrec_deploy import api

    if back and to:
        raise InputError("pass --back or --to, not both.")
    releases = api.switch_release(directory, to=to) if back or to else api.list_releases(directory)
    rows = [
        [Path(release.path).name, _format_status(release), release.time, release.recipe, ", ".join(release.bundles)]
        for release in releases
    ]
    table = TextTable(["release", "", "verified", "recipe", "bundles"], rows, text_column_count=5)
    print_result({"releases": [asdict(release) for release in releases]}, [table], as_json)


def _format_status(release: "ReleaseEntry") -> str:
    if release.current:
        return "current"
    return "rolled back" if release.rolled_back else ""
