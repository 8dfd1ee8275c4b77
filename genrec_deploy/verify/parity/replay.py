"""Saves a batch that failed the parity check, and reads it again for `verify --replay`."""

import dataclasses
import tempfile
from pathlib import Path

from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.core.parity_plan import ParityCase
from genrec_deploy.core.schema import Json, StrictModel, encode_json
from genrec_deploy.data.io.documents import read_mapping

CASE_FILE_NAME = "batch.json"


class _SavedCase(StrictModel):
    """The schema of the saved file. It has the fields of `ParityCase`."""

    name: str
    requests: list[Json]
    options: Json
    first_row: int
    probe_each_request: bool = False


def save_failed_case(case: ParityCase) -> Path:
    """Write `case` to a new temporary directory, and return the directory.

    The case may contain real histories, so only the current user can read the directory.
    """
    directory = Path(tempfile.mkdtemp(prefix="genrec-deploy-failure-"))
    (directory / CASE_FILE_NAME).write_text(encode_json(dataclasses.asdict(case)))
    return directory


def read_failed_case(directory: Path) -> ParityCase:
    """Return the case that `save_failed_case` wrote. Raise `InputError` if its file is missing or invalid."""
    path = directory / CASE_FILE_NAME
    saved_case = validate_config(_SavedCase, read_mapping(path, "a batch that verify saved"), path)
    return ParityCase(**saved_case.model_dump())
