"""Atomic replacement of directories, files and symbolic links.

New content is written next to its destination and then renamed, so a crash leaves the old version or the new one.
A directory is staged in a hidden staging root, `.NAME.XXXXXXXX.partial`, which contains:

    lock    held while the writer is alive
    new/    the staged directory
    old/    the previous version, on systems that need two renames to replace a directory
"""

import ctypes
import glob
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

AT_FDCWD = -100  # from <fcntl.h>
RENAME_EXCHANGE = 2  # from <linux/fs.h>
MKDTEMP_RANDOM_PATTERN = "[!.]" * 8  # a glob for the random part of a name from `tempfile.mkdtemp`
LOCK_GRACE_SECONDS = 60  # the time that a writer has between creating its staging root and locking it


@contextmanager
def create_staging_directory(destination: Path) -> Iterator[Path]:
    """Yield an empty directory in a staging root next to `destination`, to fill and pass to `commit_directory`.

    The staging root is removed when the block ends. If the process is killed, the next call for the same
    `destination` removes it.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_staging(destination)
    staging_root = Path(tempfile.mkdtemp(prefix=f".{destination.name}.", suffix=".partial", dir=destination.parent))
    try:
        with FileLock(staging_root / "lock"):
            staged_directory = staging_root / "new"
            staged_directory.mkdir()
            yield staged_directory
    finally:
        _remove_staging_root(staging_root, destination)


def create_external_staging_directory(watched_directory: Path) -> AbstractContextManager[Path]:
    """Stage a new entry for `watched_directory` outside it, so that a process that polls it sees no partial files.

    It stages inside `watched_directory` only if it must: if that is a mount point, which a rename cannot cross, or
    if its parent is not writable. `watched_directory` is created if it does not exist.
    """
    watched_directory.mkdir(parents=True, exist_ok=True)
    watched_directory = watched_directory.resolve()
    must_stage_inside = os.path.ismount(watched_directory) or not os.access(watched_directory.parent, os.W_OK)
    return create_staging_directory(watched_directory / "new" if must_stage_inside else watched_directory)


def commit_directory(staged_directory: Path, destination: Path) -> None:
    """Flush `staged_directory` to disk and rename it to `destination`, replacing any directory that is there."""
    _fsync_paths(*staged_directory.rglob("*"), staged_directory)
    if not destination.exists():
        staged_directory.rename(destination)
    elif not _exchange_directories(staged_directory, destination):
        destination.rename(staged_directory.with_name("old"))
        staged_directory.rename(destination)
    _fsync_paths(destination.parent)


def replace_symlink(link: Path, target: str) -> None:
    """Atomically point `link` at the directory `target`. Concurrent writers of one link are not supported."""
    partial_link = link.with_name(f".{link.name}.partial")
    partial_link.unlink(missing_ok=True)
    partial_link.symlink_to(target, target_is_directory=True)
    partial_link.replace(link)
    _fsync_paths(link.parent)


@contextmanager
def replace_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that atomically replaces `path` if the block succeeds.

    Concurrent writers of one path are not supported.
    """
    partial_path = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial_path.open("wb") as file:
            yield file
        _fsync_paths(partial_path)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def _exchange_directories(first: Path, second: Path) -> bool:
    """Atomically swap two directories. Return False if the operating system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if renameat2 is None:
        return False
    return renameat2(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0


def _fsync_paths(*paths: Path) -> None:
    """Flush each file or directory to disk, on POSIX systems."""
    if os.name != "posix":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_staging_root(staging_root: Path, destination: Path) -> None:
    """Remove `staging_root`. First restore `destination` if `commit_directory` stopped between its two renames."""
    previous_version = staging_root / "old"
    if previous_version.exists() and not destination.exists():
        previous_version.rename(destination)
    shutil.rmtree(staging_root, ignore_errors=True)


def _remove_stale_staging(destination: Path) -> None:
    """Remove the staging roots that killed writers of `destination` left behind."""
    pattern = f".{glob.escape(destination.name)}.{MKDTEMP_RANDOM_PATTERN}.partial"
    for staging_root in destination.parent.glob(pattern):
        with suppress(Timeout, OSError):  # a Timeout means that the writer is alive
            # A writer takes its lock before it creates `new`, so a recent root without `new` may be about to be locked.
            if (staging_root / "new").exists() or time.time() - staging_root.stat().st_mtime > LOCK_GRACE_SECONDS:
                with FileLock(staging_root / "lock", timeout=0):
                    _remove_staging_root(staging_root, destination)
