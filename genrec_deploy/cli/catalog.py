"""The `catalog` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import format_artifact, print_result


def run_command(
    bundle: Annotated[Path, Argument(help="The bundle to update. With --force, -o may be the same path.")],
    output: options.OutputPath,
    catalog: Annotated[
        Path | None, Option(help="Every item to serve: its semantic ID, or a ranker's item table.")
    ] = None,
    attributes: Annotated[
        Path | None, Option(help="A table of the item attributes that requests can filter by.")
    ] = None,
    checkpoint: Annotated[Path | None, Option(help="Where the bundle's checkpoint is, if it was moved.")] = None,
    allow_new_codes: Annotated[bool, Option("--allow-new-codes", help="Let known items change their codes.")] = False,
    allow_withdrawal: Annotated[
        bool, Option("--allow-withdrawal", help="Let the file withdraw over 20% of the items.")
    ] = False,
    first_id: options.FirstId = None,
    columns: Annotated[
        list[str] | None,
        Option("--column", metavar="ROLE=NAME", help="A table's item or codes column, or a feature's."),
    ] = None,
    encoding: options.Encoding = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Add and withdraw a bundle's items, or set their attributes, with no compilation."""
    from genrec_deploy import api
    from genrec_deploy.pipeline.catalog import format_catalog_diff

    result = api.update_catalog(
        bundle,
        catalog=catalog,
        attributes=attributes,
        output=output,
        checkpoint=checkpoint,
        allow_new_codes=allow_new_codes,
        allow_withdrawal=allow_withdrawal,
        first_id=first_id,
        columns=options.parse_columns(columns),
        encoding=encoding,
        force=force,
    )
    print_result(result.to_json(), [*format_artifact(result.artifact), format_catalog_diff(result.changes)], as_json)
