"""Writes the recommendations for every user of a log to a Parquet file."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from genrec_deploy.artifacts.atomic import replace_file
from genrec_deploy.artifacts.manifest import check_outside_artifacts
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.logging import log_info, track_progress
from genrec_deploy.core.schema import Json
from genrec_deploy.data.io.tables import open_database
from genrec_deploy.data.ragged import concat_ranges
from genrec_deploy.data.requests.parsing import MAX_LIST_LENGTH
from genrec_deploy.data.sequences import Sequences, read_sequences
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.data.splits import find_catalog_rows
from genrec_deploy.retrieval.inference.predictor import Retriever

USERS_PER_CALL = 4096
# The responses are spooled to disk as JSON Lines, which this query converts as a stream.
OUTPUT_QUERY = """
SELECT "user", unnest(range(1, len(items) + 1))::INTEGER AS rank, unnest(items) AS item, unnest(scores) AS score
FROM read_json($path, format = 'newline_delimited', columns = {user: 'VARCHAR', items: 'VARCHAR[]', scores: 'FLOAT[]'})
"""


def check_output_path(output_path: Path, source: DataSource, force: bool) -> None:
    """Raise InputError unless the scores may be written to `output_path`."""
    if output_path.suffix.lower() != ".parquet":
        raise InputError(f"-o is {output_path}. Give a file name that ends in .parquet.")
    if output_path.resolve().is_relative_to(source.path.resolve()):
        raise InputError(f"-o is {output_path}, which would replace the log or become a part of it. Choose another.")
    if output_path.exists() and not force:
        raise InputError(f"{output_path} already exists. Pass --force to replace it.")
    check_outside_artifacts(output_path, "-o")


def write_scores(model: Predictor, source: DataSource, output_path: Path, **options: object) -> None:
    """Write the columns user, rank, item and score, from each user's entire sequence. `options` go to `predict`.

    Raises:
        InputError: If `model` is not a retrieval model, an option is invalid, or the log is malformed.
    """
    if not isinstance(model, Retriever):
        raise InputError("--data needs a retrieval model, because a log has no candidates. Pass --requests.")
    predictor: Predictor = model
    predictor.predict([], **options)  # rejects invalid options before the log is read
    sequences = read_sequences(source)
    find_catalog_rows(model.assets.catalog, sequences, source)  # rejects a log that has other item IDs

    with tempfile.TemporaryDirectory() as directory:
        responses_path = Path(directory, "responses.jsonl")
        with responses_path.open("w") as file:
            for requests in _generate_requests(sequences):
                for request, response in zip(requests, predictor.predict(requests, **options), strict=True):
                    row = {"user": request["user"], "items": response["items"], "scores": response["scores"]}
                    file.write(json.dumps(row) + "\n")
        parquet_path = Path(directory, "scores.parquet")
        with open_database() as database:
            database.execute("SET threads = 1")  # several would buffer their rows to keep the order
            paths = {"path": str(responses_path), "output": str(parquet_path)}
            database.execute(f"COPY ({OUTPUT_QUERY}) TO $output", paths)
        with parquet_path.open("rb") as parquet_file, replace_file(output_path) as output_file:
            shutil.copyfileobj(parquet_file, output_file)
    log_info(f"{output_path} has the recommendations for {len(sequences.users):,} users")


def _generate_requests(sequences: Sequences) -> Iterator[list[Json]]:
    """Yield the requests of `USERS_PER_CALL` users at a time, in the log's order of users."""
    item_ids = np.array(sequences.items, object)
    ends = sequences.lengths.cumsum()
    for start in track_progress(range(0, len(ends), USERS_PER_CALL), "predicting"):
        users = slice(start, start + USERS_PER_CALL)
        lengths = np.minimum(sequences.lengths[users], MAX_LIST_LENGTH)
        events = item_ids[sequences.events[concat_ranges(ends[users] - lengths, lengths)]].tolist()
        yield [
            {"user": user, "history": events[end - length : end]}
            for user, end, length in zip(
                sequences.users[users], lengths.cumsum().tolist(), lengths.tolist(), strict=True
            )
        ]
