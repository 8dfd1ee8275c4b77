"""Held-out retrieval requests from a user's interaction log."""

from dataclasses import replace
from pathlib import Path

from genrec_deploy.core.family import Split
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.data.splits import LEAVE_LAST_OUT, HeldOutSet, InteractionLog
from genrec_deploy.retrieval.inference.predictor import Retriever


def list_data_files(source: DataSource) -> list[Path]:
    """Return the one file or directory that holds the log."""
    return [source.path]


def load_eval_set(
    source: DataSource, model: Retriever, split: Split = "test", max_requests: int | None = None
) -> HeldOutSet:
    """Return one request and target item per user of `split`, or per user in a seeded sample of `max_requests`."""
    training_split_at = model.assets.config.split_at or LEAVE_LAST_OUT
    if source.split_at not in (None, training_split_at):
        log_info(
            f"this model was trained with --split-at {training_split_at}, "
            "so its training data may include some of these held-out items"
        )
    return InteractionLog.read(source, model.assets).build_held_out_set(split, max_requests, encode=True)


def truncate_histories(model: Retriever, eval_set: HeldOutSet, max_history: int | None) -> tuple[HeldOutSet, int]:
    """Keep each history's newest items: `max_history`, or the model's limit if lower. Also return that length.

    The result has no `encoded` split, so a sweep over history lengths does not compute the co-visitation baseline.
    """
    eval_set = replace(eval_set, encoded=None)
    model_limit = model.assets.config.vocabulary.history
    if max_history is None or max_history >= model_limit:
        return eval_set, model_limit
    requests = [request | {"history": request["history"][-max_history:]} for request in eval_set.requests]
    return replace(eval_set, requests=requests), max_history
