"""The `inspect` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import format_artifact, print_result
from genrec_deploy.core.text_blocks import Block

if TYPE_CHECKING:
    from genrec_deploy.runtime.describe import ArtifactDescription


def run_command(
    path: Annotated[Path, Argument(help="A checkpoint, a bundle or a catalog file.")],
    columns: Annotated[
        list[str] | None, Option("--column", metavar="ROLE=NAME", help="A catalog's item or codes column. Repeatable.")
    ] = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
) -> None:
    """Check the hashes of a checkpoint or a bundle and describe it, or describe a catalog file."""
    from genrec_deploy import api
    from genrec_deploy.pipeline.inspection import CatalogDescription
    from genrec_deploy.retrieval.catalog.statistics import tabulate_catalog_statistics

    description = api.inspect_artifact(path, columns=options.parse_columns(columns), encoding=encoding)
    if isinstance(description, CatalogDescription):
        blocks = tabulate_catalog_statistics(description.statistics)
    else:
        blocks = list(_format_description(description))
    print_result(description.to_json(), blocks, as_json)


def _format_description(description: "ArtifactDescription") -> Iterator[Block]:
    """Yield the artifact, one line per section of its configuration and manifest, and its family's tables."""
    from genrec_deploy.runtime.registry import get_family

    manifest = description.artifact.manifest
    yield from format_artifact(description.artifact)
    yield f"sha256: {manifest.sha256}"
    sections = dict(description.details["config"])
    if manifest.kind == "checkpoint":
        sections["origin"] = manifest.origin
    else:
        sections["limits"] = manifest.limits
        sections["checkpoint"] = manifest.checkpoint.model_dump()
        sections["built for"] = manifest.built_for.libraries if manifest.built_for else None
    for name, values in sections.items():
        if values:
            yield f"{name}: {', '.join(_format_scalars(values))}"
    yield from get_family(manifest.family).serving.tabulate_description(description.details)


def _format_scalars(values: dict[str, Any]) -> Iterator[str]:
    """Yield "name value" for each entry that is not nested. Only --json shows the nested entries."""
    for name, value in values.items():
        if isinstance(value, float):
            yield f"{name} {value:.4g}"
        elif value is not None and not isinstance(value, dict | list):
            yield f"{name} {value}"
