"""Builds a value once on each host, and gives the host's processes one memory-mapped copy of its arrays."""

import mmap
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from genrec_deploy.core.errors import Error
from genrec_deploy.core.logging import get_process_info
from genrec_deploy.training import distributed

BUFFER_ALIGNMENT = 64

T = TypeVar("T")


class _SharedFile(NamedTuple):
    """A file that holds the buffers of a value's arrays, and then its pickle."""

    path: str
    extents: list[slice]


def build_once_per_host(build: Callable[[], T]) -> T:
    """Return the result of `build`, which only the first process of each host calls. Every process must call this.

    A process then reads only the pages of the arrays that it uses. An `Error` on any host is raised in every process.
    """
    rank, world_size = get_process_info()
    if world_size == 1:
        return build()
    leader_rank = rank - int(os.environ["LOCAL_RANK"])
    with tempfile.NamedTemporaryFile() as file:  # only its owner can write it, so its pickle is this program's
        try:
            outcome = _write_value(build(), file) if rank == leader_rank else None
        except (Error, OSError) as error:
            outcome = error  # type: ignore[assignment]
        outcomes = distributed.gather_from_all_ranks(outcome)
        for host_outcome in outcomes:
            if isinstance(host_outcome, Exception):
                raise host_outcome
        shared_file = outcomes[leader_rank]
        assert shared_file
        with Path(shared_file.path).open("r+b") as leader_file:
            memory = memoryview(mmap.mmap(leader_file.fileno(), 0))
        distributed.gather_from_all_ranks(None)  # the leader removes the file's name once every process has mapped it
    *buffers, pickled_value = (memory[extent] for extent in shared_file.extents)
    return pickle.loads(pickled_value, buffers=buffers)


def _write_value(value: object, file: IO[bytes]) -> _SharedFile:
    buffers: list[pickle.PickleBuffer] = []
    pickled_value = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    extents = []
    for data in (*(buffer.raw() for buffer in buffers), memoryview(pickled_value)):
        file.write(bytes(-file.tell() % BUFFER_ALIGNMENT))
        extents.append(slice(file.tell(), file.tell() + data.nbytes))
        file.write(data)
    file.flush()
    return _SharedFile(file.name, extents)
