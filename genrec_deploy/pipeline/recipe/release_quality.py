"""The quality verdict of a bundle for which the recipe has no data: carried from a release, waived, or a failure."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from genrec_deploy.artifacts.manifest import BundleManifest, read_manifest
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.schema import Json
from genrec_deploy.pipeline.recipe.releases import REPORT_FILENAME, ReleaseStore
from genrec_deploy.verify.schema import BundleResult, QualityGate

MISSING_VERDICT_MESSAGE = (
    "no quality verdict exists for these weights and this precision. Add data to the recipe, "
    "or set waive_quality = true in [release]"
)


@dataclass(frozen=True)
class _ReleasedBundle:
    """A released bundle that passed its quality gate."""

    path: Path
    manifest: BundleManifest
    quality: Json  # the gate, as the release's report stores it


def resolve_missing_quality(
    result: BundleResult, releases: ReleaseStore, derived_from: Path | None, is_waived: bool
) -> BundleResult:
    """Return a copy of `result` whose missing quality gate is carried from a release, or else waived, or else failed.

    A failure is reported in the gate, and is not raised. The gate is carried from the first released bundle that passed
    quality, still has the hash that its release's report records, and has the same checkpoint, precision, limits and
    graph files. If a catalog update changed any item's semantic ID, it must have the same catalog update too.

    Args:
        result: The result of a bundle that passed parity, and was verified without data.
        releases: The recipe's releases, which are searched newest first. Those that were rolled back are skipped.
        derived_from: The bundle that a catalog update read. Its release is searched first, even if it was rolled back
            or is not one of `releases`.
        is_waived: Whether the recipe allows a release with no quality verdict.
    """
    directories = [release.path for release in reversed(releases.list_releases()) if not release.is_rolled_back]
    if derived_from:
        directories.insert(0, derived_from.parent)
    quality = _find_carried_quality(Path(result.bundle), directories)
    if not quality and is_waived:
        reason = "the recipe has no data and sets waive_quality = true"
        return result.model_copy(update={"not_run": result.not_run | {"quality": reason}})

    quality = quality or QualityGate(failures=[MISSING_VERDICT_MESSAGE])
    not_run = {name: reason for name, reason in result.not_run.items() if name != "quality"}
    return result.model_copy(update={"quality": quality, "not_run": not_run})


def _find_carried_quality(bundle_path: Path, release_directories: list[Path]) -> QualityGate | None:
    """Return the quality gate of the first released bundle that has the same model, or None."""
    manifest = read_manifest(bundle_path)
    if not isinstance(manifest, BundleManifest):
        return None
    for directory in release_directories:
        for released in _read_passed_bundles(directory):
            if _can_carry_verdict(manifest, released.manifest):
                fields = {name: value for name, value in released.quality.items() if name != "passed"}
                fields["carried_from"] = fields.get("carried_from") or str(released.path)
                return QualityGate(**fields)
    return None


def _read_passed_bundles(directory: Path) -> Iterator[_ReleasedBundle]:
    """Yield each bundle that passed quality in a release's report, and still has the hash that the report records."""
    try:
        report = json.loads((directory / REPORT_FILENAME).read_bytes())
        if "recipe" not in report:
            return  # not the report of a release
        for result in report["bundles"]:
            path = directory / Path(result["bundle"]).name
            manifest = read_manifest(path)
            if not isinstance(manifest, BundleManifest) or manifest.sha256 != result["sha256"]:
                continue
            if result["quality"] and result["quality"]["passed"]:
                yield _ReleasedBundle(path, manifest, result["quality"])
    except (OSError, InputError, ValueError, KeyError, TypeError):
        return  # `directory` is not a release


def _can_carry_verdict(manifest: BundleManifest, released: BundleManifest) -> bool:
    """Return whether a quality verdict of `released` holds for `manifest`.

    The checkpoint, precision, serving limits and graph files must match. If either bundle's items have other codes than
    in the checkpoint, both must also come from the same catalog file.
    """
    is_recoded = any(bundle.catalogue and bundle.catalogue.recoded for bundle in (manifest, released))
    return (
        manifest.checkpoint.sha256 == released.checkpoint.sha256
        and manifest.precision == released.precision
        and manifest.limits == released.limits
        and manifest.graph_files == released.graph_files
        and (not is_recoded or manifest.catalogue == released.catalogue)
    )
