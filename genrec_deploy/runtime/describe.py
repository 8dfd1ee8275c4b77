"""Summaries of checkpoints and bundles, for the commands that write or inspect one."""

from dataclasses import dataclass
from pathlib import Path

from genrec_deploy.artifacts.manifest import BundleManifest, CheckpointManifest, open_artifact, read_manifest
from genrec_deploy.core.schema import Json
from genrec_deploy.runtime.registry import get_family


@dataclass(frozen=True)
class ArtifactSummary:
    """A checkpoint or a bundle on disk. A checkpoint's training results are in `manifest.origin`."""

    path: Path
    megabytes: float
    manifest: CheckpointManifest | BundleManifest

    def to_json(self) -> Json:
        """Return the document that `--json` prints."""
        manifest_fields = self.manifest.model_dump(exclude={"files", "graphs"})
        return {"path": str(self.path), "megabytes": self.megabytes, **manifest_fields}


@dataclass(frozen=True)
class ArtifactDescription:
    """An artifact's summary, and its family's `details`: the model configuration, and the catalog or the features."""

    artifact: ArtifactSummary
    details: Json

    def to_json(self) -> Json:
        """Return the document that `--json` prints."""
        return self.artifact.to_json() | self.details


def summarize_artifact(path: Path) -> ArtifactSummary:
    """Read the manifest and the size of the artifact at `path`, without checking its files' hashes."""
    manifest = read_manifest(path)
    byte_count = sum((path / name).stat().st_size for name in manifest.files)
    return ArtifactSummary(path, byte_count / 1e6, manifest)


def describe_artifact(path: Path) -> ArtifactDescription:
    """Check every file hash of the artifact at `path`, and return its description."""
    artifact = open_artifact(path)
    with artifact.snapshot.guard_reads():
        details = get_family(artifact.manifest.family).serving.describe_artifact(artifact)
        return ArtifactDescription(summarize_artifact(path), details)
