"""A directory of numbered releases, with a symlink `current` to one of them.

A release contains bundles that passed `verify`, their checkpoints, and the reports that record the bundles' hashes. It
is renamed into the directory from a staging directory, and renamed out again for deletion, so that a reader never sees
a partial release.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock

from genrec_deploy.artifacts.atomic import commit_directory, create_external_staging_directory, replace_symlink
from genrec_deploy.artifacts.manifest import Bundle, copy_artifact, open_bundle, open_source_checkpoint, read_manifest
from genrec_deploy.core.errors import GateError, InputError
from genrec_deploy.pipeline.recipe.schema import ReleaseTable
from genrec_deploy.pipeline.triton.repository import ServerOptions, package_bundles
from genrec_deploy.verify import reports
from genrec_deploy.verify.schema import Report

CURRENT_LINK_NAME = "current"
REPORT_FILENAME = "report.json"
TRITON_DIRECTORY_NAME = "triton"
# Empty marker files in a release.
ROLLED_BACK_MARKER = "rolled-back"  # `current` was moved from this release to an older one
SKIPPED_MARKER = "passed-over"  # `current` was moved from an older release to a newer one, skipping this one


@dataclass(frozen=True)
class Release:
    """One numbered release, as its report describes it. Releases with the same path are equal."""

    path: Path
    recipe_name: str = field(compare=False)
    verified_at: str = field(compare=False)  # in ISO 8601
    bundle_hashes: dict[str, str] = field(compare=False)  # SHA-256 by bundle name

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read the release in `path`. The report is not validated, since an older version may have written it.

        Raises:
            InputError: The report is missing, or lacks the recipe's name, the time or the bundles' hashes.
        """
        try:
            report = json.loads((path / REPORT_FILENAME).read_bytes())
            bundle_hashes = {Path(result["bundle"]).name: result["sha256"] for result in report["bundles"]}
            return cls(path, report["recipe"], report["time"], bundle_hashes)
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} is not a release, or its {REPORT_FILENAME} is corrupt. Move it out of {path.parent}."
            ) from None

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def is_rolled_back(self) -> bool:
        return (self.path / ROLLED_BACK_MARKER).exists()

    @property
    def is_rollback_target(self) -> bool:
        """Whether `release --back` may select this release."""
        return not self.is_rolled_back and not (self.path / SKIPPED_MARKER).exists()

    @property
    def is_packaged(self) -> bool:
        """Whether the release has a Triton Inference Server repository."""
        return (self.path / TRITON_DIRECTORY_NAME).exists()

    def check_integrity(self) -> None:
        """Raise `GateError` if a bundle's hash differs from the hash in the release's report."""
        for name, expected_hash in self.bundle_hashes.items():
            if open_bundle(self.path / name).manifest.sha256 != expected_hash:
                raise GateError(
                    f"{self.path / name} does not match the SHA-256 in its release's report. Choose another release."
                )


@dataclass(frozen=True)
class ReleaseEntry:
    """One release in the output of `release`. The field names are keys of its `--json` output."""

    path: str
    recipe: str
    time: str  # when the bundles were verified
    bundles: dict[str, str]  # SHA-256 by bundle name
    current: bool
    rolled_back: bool


@dataclass(frozen=True)
class ReleaseStore:
    """Lists, publishes and switches the releases in `directory`. A file lock serializes the changes."""

    directory: Path

    @property
    def current_link(self) -> Path:
        return self.directory / CURRENT_LINK_NAME

    def list_releases(self) -> list[Release]:
        """Return the releases, oldest first."""
        if not self.directory.exists():
            return []
        paths = [path for path in self.directory.iterdir() if path.name.isdecimal()]
        return [Release.from_path(path) for path in sorted(paths, key=lambda path: int(path.name))]

    def get_current(self) -> Release | None:
        """Return the release that `current` points to, or None if the link does not exist.

        Raises:
            InputError: `current` exists, and is not a symlink to a release.
        """
        link = self.current_link
        releases_by_name = {release.path.name: release for release in self.list_releases()}
        if os.path.lexists(link) and not (link.is_symlink() and link.resolve().name in releases_by_name):
            raise InputError(f"{link} is not a symlink to a release. Remove it, or choose another release directory.")
        return releases_by_name.get(link.resolve().name)

    def list_entries(self) -> list[ReleaseEntry]:
        """Return an entry for each release, oldest first. Raise `InputError` if the directory has no release."""
        self._require_releases()
        current = self.get_current()
        return [
            ReleaseEntry(
                path=str(release.path),
                recipe=release.recipe_name,
                time=release.verified_at,
                bundles=release.bundle_hashes,
                current=release == current,
                rolled_back=release.is_rolled_back,
            )
            for release in self.list_releases()
        ]

    def find_rollback_conflicts(self, bundles: Sequence[Path]) -> list[str]:
        """Return a failure for each rolled-back release of exactly `bundles`, which a run must not restore."""
        bundle_hashes = {bundle.name: read_manifest(bundle).sha256 for bundle in bundles}
        return [
            f"these are the bundles of {release.path}, which was rolled back. "
            f"`release --to {release.path.name}` restores it"
            for release in self.list_releases()
            if release.is_rolled_back and release.bundle_hashes == bundle_hashes
        ]

    def publish(self, report: Report, recipe_name: str, baseline: Release | None, settings: ReleaseTable) -> Release:
        """Release the bundles of `report`, which must have passed, and delete old releases.

        Args:
            baseline: The release that was current when the bundles were verified.

        Returns:
            The new current release, or `baseline` if it has identical bundles and packaging.

        Raises:
            InputError: `baseline` is no longer the current release.
        """
        assert report.passed
        bundle_hashes = {Path(result.bundle).name: result.sha256 for result in report.bundles}
        with self._create_lock():
            current = self.get_current()
            if current != baseline:
                raise InputError(f"{self.current_link} changed during this run, so nothing was released. Run it again.")
            if current and current.bundle_hashes == bundle_hashes and current.is_packaged == settings.package:
                current.check_integrity()
                return current

            path = self._write_release(report, recipe_name, settings.package)
            if current:
                self._mark_skipped_releases(current)
            replace_symlink(self.current_link, path.name)
            self._prune_releases(settings.keep)
        return Release.from_path(path)

    def switch_current(self, to: int | None) -> None:
        """Point `current` at release number `to`, or if that is None, at the newest older rollback target.

        Moving to an older release marks the one that was current as rolled back.

        Raises:
            InputError: The directory has no such release.
            GateError: A bundle of the selected release does not match its report.
        """
        self._require_releases()
        with self._create_lock():
            releases = self.list_releases()
            current = self.get_current()
            older_releases = releases[: releases.index(current)] if current else []
            if to:
                candidates = [release for release in releases if release.number == to]
            else:
                candidates = [release for release in older_releases if release.is_rollback_target]
            if not candidates:
                requested = f"release {to}" if to else "earlier release"
                names = ", ".join(release.path.name for release in releases)
                raise InputError(f"{self.directory} has no {requested} to switch to. It has {names}.")

            target = candidates[-1]
            target.check_integrity()
            replace_symlink(self.current_link, target.path.name)
            for marker in (ROLLED_BACK_MARKER, SKIPPED_MARKER):
                (target.path / marker).unlink(missing_ok=True)
            if current and target in older_releases:
                (current.path / ROLLED_BACK_MARKER).touch()

    def _require_releases(self) -> None:
        if not self.list_releases():
            raise InputError(f"{self.directory} has no release. Pass the directory that contains `current`.")

    def _create_lock(self) -> FileLock:
        self.directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.directory / ".lock")

    def _write_release(self, report: Report, recipe_name: str, package: bool) -> Path:
        """Stage, check and commit a release with the next number. Return its path."""
        number = max((release.number for release in self.list_releases()), default=0) + 1
        path = self.directory / f"{number:04}"
        with create_external_staging_directory(self.directory) as staging_directory:
            copies = [_copy_bundle(open_bundle(Path(result.bundle)), staging_directory) for result in report.bundles]
            if package:
                package_bundles(copies, staging_directory / TRITON_DIRECTORY_NAME, ServerOptions(), version=number)
            reports.write_reports(report, reports.list_report_paths(staging_directory), recipe_name=recipe_name)
            Release.from_path(staging_directory).check_integrity()
            commit_directory(staging_directory, path)
        return path

    def _mark_skipped_releases(self, current: Release) -> None:
        """Mark the releases between `current` and the newest, such as one whose run was killed before it was linked."""
        releases = self.list_releases()
        for release in releases[releases.index(current) + 1 : -1]:
            (release.path / SKIPPED_MARKER).touch()

    def _prune_releases(self, keep_count: int) -> None:
        """Delete every release that is older than the newest `keep_count` rollback targets.

        Other releases do not count, or a series of bad releases would evict the last good one.
        """
        releases = self.list_releases()
        rollback_targets = [release for release in releases if release.is_rollback_target]
        oldest_retained = rollback_targets[-keep_count:][0]
        for release in releases[: releases.index(oldest_retained)]:
            # The staging directory is deleted on exit, with the release in it.
            with create_external_staging_directory(self.directory) as staging_directory:
                release.path.rename(staging_directory / "release")


def _copy_bundle(bundle: Bundle, release_directory: Path) -> Path:
    """Copy `bundle` and its checkpoint, which `verify` and `catalog` need. Return the path of the bundle's copy.

    The two are siblings in a run's output directory too, so the bundle's relative link stays valid.
    """
    for artifact in (bundle, open_source_checkpoint(bundle)):
        destination = release_directory / artifact.path.name
        if not destination.exists():
            copy_artifact(artifact, destination)
    return release_directory / bundle.path.name
