"""Held-out ranking requests from a user's impression log. DuckDB is imported only when a log is read."""

from copy import copy
from dataclasses import replace
from pathlib import Path

from genrec_deploy.core.errors import UnknownItemsError, format_value
from genrec_deploy.core.family import Split
from genrec_deploy.data.impression_spec import read_impression_spec
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.data.encoded_log import EncodedLog
from genrec_deploy.ranking.data.splits import Samples, select_split
from genrec_deploy.ranking.inference.predictor import Ranker


def list_data_files(source: DataSource) -> list[Path]:
    """Read the impressions TOML file, and return its path and the path of each table that it names."""
    return [source.path, *read_impression_spec(source).list_files()]


def load_eval_set(source: DataSource, model: Ranker, split: Split = "test", max_requests: int | None = None) -> Samples:
    """Return the requests of `split`, or a seeded sample of `max_requests`, encoded with the model's tables.

    Raises:
        UnknownItemsError: Over half of the candidates are items that the model does not know.
    """
    from genrec_deploy.data.impressions import read_impressions

    log = read_impressions(read_impression_spec(source), with_test=split == "test")
    samples = select_split(EncodedLog(log, model.tables, model.config.sort.history), split, max_requests)
    rows = samples.get_candidate_rows()
    unknown_rows = rows[samples.encoded_log.item_indices[rows] < 0]
    if len(unknown_rows) > len(rows) / 2:
        (example,) = log.item_ids.get_ids(log.item_indices[unknown_rows[:1]])
        raise UnknownItemsError(
            f"{source.path}: {len(unknown_rows):,} of {len(rows):,} rows have items that the model does not know",
            f"such as {format_value(example)}. Use the item IDs that it was trained on.",
        )
    return samples


def truncate_histories(model: Ranker, eval_set: Samples, max_history: int | None) -> tuple[Samples, int]:
    """Keep each history's newest events: `max_history`, or the model's limit if lower. Also return that length."""
    encoded_log = copy(eval_set.encoded_log)
    if max_history:
        encoded_log.max_history = min(max_history, encoded_log.max_history)
    return replace(eval_set, encoded_log=encoded_log), encoded_log.max_history
