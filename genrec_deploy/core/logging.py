"""Progress messages and bars. They go to standard error, so that standard output holds only the result."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from rich.console import Console
from rich.progress import track as rich_track

T = TypeVar("T")

# Messages contain users' text, which must never be interpreted as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class ProcessInfo(NamedTuple):
    """A process's position in a distributed job. Only rank 0 logs and writes the result."""

    rank: int
    world_size: int


def get_process_info() -> ProcessInfo:
    """Return this process's rank and world size under `torchrun`, or rank 0 of 1 without it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ProcessInfo(rank=0, world_size=1)
    return ProcessInfo(rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))


def log_info(text: str) -> None:
    """Print `text` to standard error, on rank 0 only."""
    if get_process_info().rank == 0:
        console.print(text)


def track_progress(steps: Sequence[T], title: str) -> Iterable[T]:
    """Return an iterable over `steps` that shows a progress bar on rank 0, if standard error is a terminal."""
    if console.is_terminal and get_process_info().rank == 0:
        return rich_track(steps, title, console=console, transient=True)
    return steps


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Discard this package's progress messages and bars within the block."""
    was_quiet = console.quiet
    console.quiet = True
    try:
        yield
    finally:
        console.quiet = was_quiet


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Discard Python warnings, and log records up to WARNING, within the block.

    Compilers emit many warnings about their internals, which a user cannot act on.
    """
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
