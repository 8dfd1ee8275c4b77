"""The workspace of a training run: a private directory beside the output, from which an interrupted run resumes."""

import hashlib
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from genrec_deploy.artifacts.atomic import replace_file
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.logging import get_process_info, log_info
from genrec_deploy.training import distributed
from genrec_deploy.training.config import RunOptions
from genrec_deploy.training.table_state import TableState

DEFAULT_SAVE_INTERVAL_SECONDS = 30
MAX_SAVE_TIME_FRACTION = 0.02  # the default interval grows until saving takes at most this fraction of the time
STATE_VERSION = 2  # of the state files; a run does not resume from another version
DIGEST_LENGTH = 24  # hexadecimal characters


def compute_digest(*parts: Any) -> str:
    """Return a hash of NumPy arrays and of other values. The `repr` of such a value must show its entire state."""
    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        description = repr((part.dtype, part.shape) if is_array else part)
        digest.update(description.encode(errors="surrogatepass"))
        if is_array:
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()[:DIGEST_LENGTH]


class ResumeCheckpointer:
    """Saves and loads the latest resume state of one training stage. Every process makes the same calls.

    Only rank 0 accesses the state file. It names the directory of a sharded table's state, which all ranks access.
    """

    def __init__(self, path: Path, interval_seconds: float | None) -> None:
        self.path = path
        self.interval_seconds = interval_seconds  # None selects an interval from the duration of the last save
        self.last_save_time = time.monotonic()
        self.last_save_seconds = 0.0
        self.table_version = 0

    def load(self) -> dict[str, Any] | None:
        """Return the saved state on every rank, or None if there is none."""
        state = None
        if get_process_info().rank == 0 and self.path.exists():
            try:
                state = torch.load(self.path, map_location="cpu", weights_only=True)
            except Exception:  # a corrupt file can raise almost any exception
                raise InputError(f"{self.path} is damaged. Delete it to restart this training stage.") from None
        state = distributed.broadcast_from_rank_zero(state)
        self.table_version = state["table_version"] if state else 0
        return state

    def load_table(self, table_state: TableState) -> None:
        """Read the table that was saved with the state that `load` returned."""
        directory = self._get_table_directory(self.table_version)
        try:
            table_state.load(directory)
        except Exception:
            raise InputError(
                f"{directory} is damaged, or is not on a file system that every process shares. "
                f"Delete {self.path} to restart this training stage."
            ) from None

    def is_save_due(self, is_epoch_end: bool) -> bool:
        """Return whether the save interval has elapsed. By default, the end of an epoch needs no minimum interval."""
        interval_seconds = self.interval_seconds
        if interval_seconds is None:
            min_seconds = 0 if is_epoch_end else DEFAULT_SAVE_INTERVAL_SECONDS
            interval_seconds = max(self.last_save_seconds / MAX_SAVE_TIME_FRACTION, min_seconds)
        return distributed.broadcast_from_rank_zero(time.monotonic() - self.last_save_time >= interval_seconds)

    def save(self, state: dict[str, Any], table_state: TableState | None = None) -> None:
        """Replace the saved state atomically. The previous table is removed once no state file names it."""
        start = time.monotonic()
        self.table_version += 1
        table_directory = self._get_table_directory(self.table_version)
        if table_state:
            table_state.save(table_directory)
        if get_process_info().rank != 0:
            return
        with replace_file(self.path) as file:
            try:
                torch.save(state | {"table_version": self.table_version}, file)
            except RuntimeError as error:  # torch raises this while it handles the OSError of a full disk
                raise error.__context__ or error from None
        shutil.rmtree(self._get_table_directory(self.table_version - 1), ignore_errors=True)
        self.last_save_time = time.monotonic()
        self.last_save_seconds = self.last_save_time - start

    def _get_table_directory(self, version: int) -> Path:
        return self.path.with_suffix(f".table-{version}")


@dataclass(frozen=True)
class Workspace:
    """The directory that holds a run's resume states and cached model outputs."""

    directory: Path
    key: str  # a digest of everything that determines the weights; it prefixes the names of the state files
    run: RunOptions

    @property
    def cache_directory(self) -> Path:
        return self.directory / "cache"

    def get_checkpointer(self, stage: str) -> ResumeCheckpointer:
        """Return the checkpointer for the training stage named `stage`."""
        return ResumeCheckpointer(self.directory / f"{self.key}-{stage}.state", self.run.save_seconds)

    def list_state_files(self) -> list[Path]:
        """Return every resume state in the directory, including those of runs with another key."""
        return list(self.directory.glob("*.state"))


@contextmanager
def open_workspace(output_path: Path, run: RunOptions, *key_parts: Any) -> Iterator[Workspace]:
    """Lock the workspace of `output_path` for the duration of the block.

    The directory is removed when the block ends, unless it fails and there is something to resume from.

    Args:
        key_parts: Everything apart from `run` that determines the weights, as `compute_digest` takes it.

    Raises:
        InputError: If another run holds the lock.
    """
    output_path = output_path.resolve()
    directory = output_path.with_name(f".{output_path.name}.training")
    key = compute_digest(STATE_VERSION, run.device, run.seed, run.epochs, run.minutes, *key_parts)
    workspace = Workspace(directory, key, run)
    is_rank_zero = get_process_info().rank == 0
    lock = FileLock(directory / "lock", timeout=0)
    directory.mkdir(0o700, parents=True, exist_ok=True)
    try:
        lock_context = lock.acquire() if is_rank_zero else nullcontext()
    except Timeout:
        raise InputError(f"another run is training {output_path}. Wait for it, or choose another -o.") from None
    with lock_context:
        state_files = workspace.list_state_files()
        if state_files and not any(path.name.startswith(key) for path in state_files):
            log_info(f"not resuming: the unfinished run in {directory} had different data or settings")
        try:
            yield workspace
        except BaseException:
            if is_rank_zero:
                _clean_up_after_failure(workspace)
            raise
        shutil.rmtree(directory if is_rank_zero else workspace.cache_directory, ignore_errors=True)


def _clean_up_after_failure(workspace: Workspace) -> None:
    """Keep the directory if a later run can resume from it, and remove it otherwise."""
    if workspace.list_state_files() or workspace.cache_directory.exists():
        log_info(f"run the same command again to resume from {workspace.directory}")
    else:
        with suppress(OSError):
            shutil.rmtree(workspace.directory)
