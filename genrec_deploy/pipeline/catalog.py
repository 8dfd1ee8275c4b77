"""Gives a bundle a new catalog, and keeps its compiled graphs."""

from dataclasses import asdict, dataclass
from pathlib import Path

from genrec_deploy.artifacts.manifest import (
    FORMAT_VERSION,
    Bundle,
    CatalogUpdate,
    copy_files,
    hash_path,
    open_bundle,
    open_source_checkpoint,
    write_manifest,
)
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import CatalogDiff, CatalogSource
from genrec_deploy.core.schema import Json
from genrec_deploy.data.source import DataSource
from genrec_deploy.pipeline.export import (
    add_smoke_test_tolerance,
    build_checkpoint_link,
    run_build_smoke_test,
    write_tables,
)
from genrec_deploy.runtime.describe import ArtifactSummary
from genrec_deploy.runtime.registry import get_family

# Of the live items. A file that withdraws more is probably truncated, or uses different item IDs.
MAX_WITHDRAWN_FRACTION = 0.2


@dataclass(frozen=True)
class CatalogPermissions:
    """The risky changes that the user has allowed."""

    new_codes: bool = False  # --allow-new-codes
    withdrawal: bool = False  # --allow-withdrawal


@dataclass(frozen=True)
class CatalogUpdateResult:
    """The result of `catalog`: the new bundle, and what changed in its catalog."""

    artifact: ArtifactSummary
    changes: CatalogDiff

    def to_json(self) -> Json:
        """Return the document that `--json` prints."""
        return self.artifact.to_json() | {"changes": asdict(self.changes)}


def update_catalog(
    bundle_path: Path,
    source: CatalogSource | None,
    output: ArtifactWriter,
    permissions: CatalogPermissions,
    checkpoint_path: Path | None = None,
    attributes: DataSource | None = None,
) -> CatalogDiff:
    """Write a copy of the bundle that serves the items in `source` with `attributes`, and return what changed.

    If either is None, that part of the bundle is kept.

    `output` may be the bundle itself. The new golden outputs come from the bundle's checkpoint, which is at
    `checkpoint_path` if it was moved.
    """
    is_in_place = bundle_path.resolve() == output.path.resolve()
    output.check_destination("bundle", *([] if is_in_place else [bundle_path]))
    bundle = open_bundle(bundle_path)
    check_has_catalog(bundle)
    source_hash = source and hash_path(source.path)
    manifest = bundle.manifest
    family = get_family(manifest.family)
    checkpoint = open_source_checkpoint(bundle, checkpoint_path)
    if checkpoint.manifest.sha256 != manifest.checkpoint.sha256:
        raise InputError(
            f"{checkpoint.path} is not the checkpoint that {bundle_path} was exported from. "
            "Pass that one as --checkpoint."
        )
    output.check_destination("bundle", checkpoint.path)

    eager = family.serving.load_eager_model(checkpoint, manifest.limits, "cpu", "fp32", None, bundle)
    changes: Json = {"format": FORMAT_VERSION, "checkpoint": build_checkpoint_link(checkpoint, output)}
    if source and source_hash:
        eager, diff = family.export.update_catalog(eager, source, checkpoint.manifest.origin)
        _check_permissions(diff, source.path, permissions)
        is_recoded = bool(diff.recoded or (manifest.catalogue and manifest.catalogue.recoded))
        changes["catalogue"] = CatalogUpdate(sha256=source_hash, recoded=is_recoded)
    if attributes:
        eager, attribute_diff = family.export.update_attributes(eager, attributes)
        diff = diff if source else attribute_diff
    manifest = manifest.model_copy(update=changes)
    with output.stage_directory("bundle") as bundle_directory:
        write_tables(family, eager, bundle_directory)
        copy_files(bundle, bundle_directory)  # skips the files that were just written
        manifest = add_smoke_test_tolerance(bundle_directory, manifest, eager)
        write_manifest(bundle_directory, run_build_smoke_test(bundle_directory, manifest))
    return diff


def check_has_catalog(bundle: Bundle) -> None:
    """Raise InputError if `bundle` was exported from a factory, so that its graphs contain all of its tables."""
    if get_family(bundle.manifest.family).factory:
        raise InputError(
            f"{bundle.path} is a {bundle.manifest.family} bundle, which has no catalog. "
            "To change its items, update the module and export it again."
        )


def format_catalog_diff(diff: CatalogDiff) -> str:
    """Return a sentence such as "980 live items: 5 added, 25 withdrawn."."""
    changes = [f"{count:,} {name}" for name, count in asdict(diff).items() if count and name != "live"]
    return f"{diff.live:,} live items: {', '.join(changes) or 'no change'}."


def _check_permissions(diff: CatalogDiff, catalog_path: Path, permissions: CatalogPermissions) -> None:
    """Reject changed codes and a mass withdrawal, unless the user allowed them."""
    if diff.recoded and not permissions.new_codes:
        raise InputError(
            f"{catalog_path} changes the codes of {diff.recoded:,} known items, and a model identifies an item by its "
            "codes. Keep them, as `tokenize --from` does, or pass --allow-new-codes."
        )
    previous_live_count = diff.live - diff.added - diff.restored + diff.withdrawn
    if diff.withdrawn > MAX_WITHDRAWN_FRACTION * previous_live_count and not permissions.withdrawal:
        raise InputError(
            f"{catalog_path} lacks {diff.withdrawn:,} of the bundle's {previous_live_count:,} live items, so it would "
            f"withdraw over {MAX_WITHDRAWN_FRACTION:.0%} of them. List every item to serve, with the same item IDs, "
            "or pass --allow-withdrawal."
        )
