"""The schema of `manifest.json`, and functions that hash, open and copy artifacts.

An artifact is a checkpoint or a bundle. Its manifest describes it, and holds the SHA-256 of each of its files.
The field names of the models here are manifest keys.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Generic, Literal, TypeVar

from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.artifacts.snapshot import Snapshot
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.graph import Signature
from genrec_deploy.core.parity_result import Tolerance
from genrec_deploy.core.schema import StrictModel

MANIFEST_FILENAME = "manifest.json"
FORMAT_VERSION = 3
HASH_PLACEHOLDER = "0" * 64


class Manifest(StrictModel):
    """The keys that checkpoints and bundles have in common.

    Attributes:
        kind: "checkpoint" or "bundle".
        format: The version of the artifact format.
        sha256: The hash of the manifest file with `HASH_PLACEHOLDER` as this value. Through `files`, it identifies
            the entire artifact.
        family: The name of the model family.
        model: The name of the architecture, such as "sid-mlp".
        config: The model's configuration, which only its family interprets.
        files: The SHA-256 of every other file, by relative POSIX path.
    """

    kind: str
    format: int = FORMAT_VERSION
    sha256: str = HASH_PLACEHOLDER
    family: str
    model: str
    config: dict[str, Any]
    files: dict[str, str] = {}


class CheckpointManifest(Manifest):
    """A checkpoint's manifest. `origin` records how the weights were produced, and the metrics measured then."""

    kind: Literal["checkpoint"] = "checkpoint"
    origin: dict[str, Any]


class CheckpointLink(StrictModel):
    """The checkpoint that a bundle was exported from. `path` is relative to the bundle's directory."""

    sha256: str
    path: str


class CatalogUpdate(StrictModel):
    """The record of the `catalog` command's updates to a bundle.

    Attributes:
        sha256: The hash of the last file that `catalog` read.
        recoded: Whether any item's codes differ from the checkpoint's, which the user must have allowed.
    """

    sha256: str
    recoded: bool


class Platform(StrictModel):
    """The library versions and the hardware that a bundle's compiled code was built for.

    Attributes:
        requirements: For a library with several builds of one version, the pip requirement that installs this build.
    """

    libraries: dict[str, str]
    requirements: dict[str, str] = {}
    system: str | None = None
    cpu_features: tuple[str, ...] = ()
    compute_capability: str | None = None

    def __str__(self) -> str:
        parts = [f"{name} {version}" for name, version in self.libraries.items()]
        if self.system:
            parts.append(self.system)
        if self.compute_capability:
            parts.append(f"compute capability {self.compute_capability}")
        return ", ".join(parts)


class BundleManifest(Manifest):
    """A bundle's manifest.

    Attributes:
        limits: The serving limits, such as `max_batch`, which the family defines.
        graphs: The signature of each compiled graph, by name. The names of a graph's files start with its name.
        catalogue: The catalog update, or None while the bundle has its checkpoint's catalog.
        built_for: The platform of the compiled code, or None until a deferred build is finished.
        replayed: Whether the smoke test ran, and passed, on the machine that built the bundle.
        smoke_test_tolerance: The smoke test's tolerance in reduced precision. None selects the family's.
    """

    kind: Literal["bundle"] = "bundle"
    target: str
    device: Device
    precision: Precision
    limits: dict[str, Any]
    graphs: dict[str, Signature]
    checkpoint: CheckpointLink
    catalogue: CatalogUpdate | None = None
    built_for: Platform | None = None
    replayed: bool = False
    smoke_test_tolerance: Tolerance | None = None

    @property
    def graph_files(self) -> dict[str, str]:
        """The entries of `files` for the compiled graphs, which a catalog update leaves unchanged."""
        return {name: digest for name, digest in self.files.items() if name.startswith(tuple(self.graphs))}


ManifestT_co = TypeVar("ManifestT_co", bound=Manifest, covariant=True)


@dataclass(frozen=True)
class Artifact(Generic[ManifestT_co]):
    """An artifact whose files `open_artifact` has verified.

    Attributes:
        path: The path as the user gave it, for messages. Read files from `directory`.
        manifest: The parsed manifest.
        snapshot: The version of the files that was verified.
    """

    path: Path
    manifest: ManifestT_co
    snapshot: Snapshot

    @property
    def directory(self) -> Path:
        """The resolved directory of the artifact's files. Read them inside `snapshot.guard_reads()`."""
        return self.snapshot.directory


class Checkpoint(Artifact[CheckpointManifest]):
    """A model's weights and tables, which run in eager PyTorch."""


class Bundle(Artifact[BundleManifest]):
    """A model's tables and its graphs, exported for one target, device and precision."""

    def check_built(self) -> None:
        """Raise InputError if the bundle's build was deferred and has not been run."""
        if self.manifest.built_for is None:
            raise InputError(f"{self.path} was exported with --defer-build. Run `genrec-deploy build` on it first.")


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_path(path: Path) -> str:
    """Return the SHA-256 of a file, or of the relative paths and the contents of all files under a directory."""
    if not path.is_dir():
        return hash_file(path)
    hashes = {file.relative_to(path).as_posix(): hash_file(file) for file in path.rglob("*") if file.is_file()}
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative POSIX paths of all files under `directory`, except for its manifest."""
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if not path.is_dir())
    return sorted(name for name in names if name != MANIFEST_FILENAME)


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `manifest` in `directory`, with `files` and `sha256` computed from the directory's current contents."""
    files = {name: hash_file(directory / name) for name in list_files(directory)}
    unhashed_manifest = manifest.model_copy(update={"files": files, "sha256": HASH_PLACEHOLDER})
    unhashed_content = (unhashed_manifest.model_dump_json(indent=1) + "\n").encode()
    digest = hashlib.sha256(unhashed_content).hexdigest()
    content = unhashed_content.replace(HASH_PLACEHOLDER.encode(), digest.encode(), 1)
    (directory / MANIFEST_FILENAME).write_bytes(content)


def read_manifest(path: Path, resolved_directory: Path | None = None) -> CheckpointManifest | BundleManifest:
    """Read an artifact's manifest and verify the manifest's hash. The other files are not checked.

    Args:
        path: The artifact's directory, as messages name it.
        resolved_directory: The directory to read from instead of `path`, such as a snapshot's.

    Raises:
        InputError: If `path` is not an artifact, or its manifest is damaged or has a newer format.
    """
    directory = resolved_directory or path
    if not directory.exists():
        raise InputError(f"{path} does not exist.")
    if not (directory / MANIFEST_FILENAME).is_file():
        if path.is_file():
            hint = "Convert an external model with `genrec-deploy import`."
        else:
            hint = f"It has no {MANIFEST_FILENAME}."
        raise InputError(f"{path} is not a checkpoint or a bundle. {hint}")

    manifest_path = path / MANIFEST_FILENAME
    content = (directory / MANIFEST_FILENAME).read_bytes()
    damaged_error = InputError(
        f"{manifest_path} is damaged, was edited, or is another program's. Copy it again or re-create it."
    )
    try:
        values = json.loads(content)
        digest = str(values["sha256"])
        format_version = int(values["format"])
    except (ValueError, KeyError, TypeError):
        raise damaged_error from None
    unhashed_content = content.replace(digest.encode(errors="replace"), HASH_PLACEHOLDER.encode(), 1)
    if hashlib.sha256(unhashed_content).hexdigest() != digest:
        raise damaged_error
    if format_version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {format_version}, and this release reads up to {FORMAT_VERSION}. Upgrade genrec-deploy."
        )

    if values.get("kind") == "bundle":
        return validate_config(BundleManifest, values, manifest_path)
    return validate_config(CheckpointManifest, values, manifest_path)


def check_outside_artifacts(path: Path, option: str) -> None:
    """Raise InputError if `path`, the value of the command-line option `option`, is inside an artifact."""
    for ancestor in path.resolve().parents:
        try:
            kind = read_manifest(ancestor).kind
        except (InputError, OSError):  # it has no manifest, or another program's
            continue
        raise InputError(f"{option} is inside the {kind} {ancestor}. Choose a path outside it.")


def open_artifact(path: Path) -> Checkpoint | Bundle:
    """Open the artifact at `path`, and verify the hash of every file that its manifest lists.

    Raises:
        InputError: If `path` is not an artifact, or a file is missing or damaged.
        ArtifactChangedError: If a file is replaced during the check.
    """
    snapshot = Snapshot.from_path(path).add_files([MANIFEST_FILENAME])
    with snapshot.guard_reads():
        manifest = read_manifest(path, snapshot.directory)
    snapshot = snapshot.add_files(manifest.files)

    hint = f"Copy the {manifest.kind} again, or re-create it."
    with snapshot.guard_reads():
        for name, digest in manifest.files.items():
            file = snapshot.directory / name
            escapes_directory = PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts
            if escapes_directory or not file.is_file():
                raise InputError(f"{path / name} is missing from the {manifest.kind}. {hint}")
            if hash_file(file) != digest:
                raise InputError(f"{path / name} is damaged: its SHA-256 does not match the manifest. {hint}")

    if isinstance(manifest, BundleManifest):
        return Bundle(path, manifest, snapshot)
    return Checkpoint(path, manifest, snapshot)


def open_checkpoint(path: Path) -> Checkpoint:
    """Open `path` as `open_artifact` does. Raise InputError if it is a bundle."""
    artifact = open_artifact(path)
    if not isinstance(artifact, Checkpoint):
        raise InputError(f"{path} is a bundle. Pass a checkpoint, which `import`, `train` and `distill` write.")
    return artifact


def open_bundle(path: Path) -> Bundle:
    """Open `path` as `open_artifact` does. Raise InputError if it is a checkpoint."""
    artifact = open_artifact(path)
    if not isinstance(artifact, Bundle):
        raise InputError(f"{path} is a checkpoint. Pass a bundle, which `genrec-deploy export` writes.")
    return artifact


def open_source_checkpoint(bundle: Bundle, override_path: Path | None = None) -> Checkpoint:
    """Open the checkpoint that `bundle` was exported from, or the one at `override_path` if that is given.

    Raises:
        InputError: If the checkpoint is of another family than the bundle. Without `override_path`, also if it has
            been moved or changed since the export.
    """
    if override_path:
        checkpoint = open_checkpoint(override_path)
    else:
        link = bundle.manifest.checkpoint
        path = (bundle.directory / link.path).resolve()
        if not path.is_dir():
            raise InputError(f"the checkpoint of {bundle.path} is no longer at {path}. Pass it as --checkpoint.")
        checkpoint = open_checkpoint(path)
        if checkpoint.manifest.sha256 != link.sha256:
            raise InputError(
                f"{path} has changed since {bundle.path} was exported from it. "
                "Export it again, or name a checkpoint with --checkpoint."
            )
    if checkpoint.manifest.family != bundle.manifest.family:
        raise InputError(f"{checkpoint.path} is a {checkpoint.manifest.family} model, and {bundle.path} is not.")
    return checkpoint


def copy_files(artifact: Checkpoint | Bundle, destination: Path) -> None:
    """Copy each file that the artifact's manifest lists into `destination`, unless it already exists there."""
    with artifact.snapshot.guard_reads():
        for name in artifact.manifest.files:
            destination_file = destination / name
            if not destination_file.exists():
                destination_file.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(artifact.directory / name, destination_file)


def copy_artifact(artifact: Checkpoint | Bundle, destination: Path) -> None:
    """Copy `artifact` into a new or empty directory, and verify the copy in case the source changed meanwhile."""
    copy_files(artifact, destination)
    shutil.copyfile(artifact.directory / MANIFEST_FILENAME, destination / MANIFEST_FILENAME)
    if open_artifact(destination).manifest.sha256 != artifact.manifest.sha256:
        raise InputError(f"{artifact.path} changed while it was being copied. Run the command again.")
