"""The description of an input data file, and the range of timestamps that inputs may contain."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

# The range of plausible timestamps, in seconds since the Unix epoch.
MIN_TIMESTAMP_SECONDS = 10**8  # in 1973
MAX_TIMESTAMP_SECONDS = 4_102_444_800  # the start of 2100


@dataclass(frozen=True)
class DataSource:
    """A user's data file, with the options for reading it that cannot be inferred from the file."""

    path: Path
    columns: Mapping[str, str] = field(default_factory=dict)  # a role, such as "user" -> the name of its column
    time_format: str | None = None  # a strptime format
    split_at: str | None = None  # the cutoff time for training, as the user wrote it
    encoding: str | None = None  # the name of a Python codec for text files; None means UTF-8
