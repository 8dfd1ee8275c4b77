"""One version of an artifact's files. Every read of an artifact either sees that version or raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from genrec_deploy.core.errors import InputError

FileIdentity = tuple[int, int, int] | None  # inode, size and modification time; None for a missing file


class ArtifactChangedError(InputError):
    """An artifact was replaced while it was being read."""


@dataclass(frozen=True)
class Snapshot:
    """The identities of an artifact's files at one time.

    `directory` contains no symbolic link, so switching `releases/current` does not affect a reader.
    """

    directory: Path
    identities: dict[str, FileIdentity]  # by path relative to `directory`

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Return a snapshot of the directory that `path` resolves to, with no files yet."""
        return cls(path.resolve(), {})

    def add_files(self, names: Iterable[str]) -> Self:
        """Return a snapshot that also holds the current identity of each file in `names`."""
        added_identities = {name: self._read_identity(name) for name in names}
        return type(self)(self.directory, self.identities | added_identities)

    @contextmanager
    def guard_reads(self) -> Iterator[None]:
        """Raise ArtifactChangedError instead of the block's result or error, if any file has been replaced."""
        try:
            yield
        except Exception:
            self._check_unchanged()
            raise
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if any(self._read_identity(name) != identity for name, identity in self.identities.items()):
            raise ArtifactChangedError(f"{self.directory} was replaced while it was being read. Try again.") from None

    def _read_identity(self, name: str) -> FileIdentity:
        try:
            status = (self.directory / name).stat()
        except (OSError, ValueError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns
