"""Writes a checkpoint or a bundle atomically, and refuses a destination where that would destroy other data."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from genrec_deploy.artifacts.atomic import commit_directory, create_staging_directory
from genrec_deploy.artifacts.manifest import list_files, read_manifest
from genrec_deploy.core.errors import InputError


@dataclass(frozen=True)
class ArtifactWriter:
    """The destination of one artifact.

    Attributes:
        path: The artifact's directory.
        force: Whether to replace an empty directory, or an existing artifact of the same kind.
        validate: Called with the finished staged directory. If it raises, the destination is left unchanged.
    """

    path: Path
    force: bool = False
    validate: Callable[[Path], None] | None = None

    def check_destination(self, kind: str, *input_paths: Path) -> None:
        """Raise InputError unless an artifact of `kind`, "checkpoint" or "bundle", may be written to `self.path`.

        The destination may not be, or be inside, any of `input_paths`. Call this before slow work, to fail early.
        `stage_directory` checks again, without `input_paths`.
        """
        path = self.path
        for input_path in input_paths:
            if path.resolve().is_relative_to(input_path.resolve()):
                raise InputError(f"writing {path} would change the input {input_path}. Choose another -o.")
        if not os.path.lexists(path):
            return
        if self.force and path.is_dir() and not any(path.iterdir()):
            return

        try:
            manifest = read_manifest(path)
        except InputError:
            raise InputError(f"{path} already exists, and --force replaces only a {kind}. Choose another -o.") from None
        if manifest.kind != kind:
            raise InputError(f"{path} is a {manifest.kind}, and a {kind} cannot replace it. Choose another -o.")
        if not self.force:
            raise InputError(f"{path} already exists. Pass --force to replace it, or choose another -o.")
        untracked_files = [name for name in list_files(path) if name not in manifest.files]
        if untracked_files:
            raise InputError(
                f"{path / untracked_files[0]} is not part of the {kind}, and --force would delete it. Move it first."
            )

    @contextmanager
    def stage_directory(self, kind: str) -> Iterator[Path]:
        """Yield an empty directory, which atomically becomes the destination if the block and `validate` succeed."""
        self.check_destination(kind)
        destination = self.path.resolve()
        with create_staging_directory(destination) as staged_directory:
            yield staged_directory
            if self.validate:
                self.validate(staged_directory)
            self.check_destination(kind)  # another writer may have finished in the meantime
            commit_directory(staged_directory, destination)
