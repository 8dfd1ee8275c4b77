"""Recall and NDCG."""

from math import log2

import numpy as np
import pytest

from genrec_deploy.retrieval.evaluation import metric_tables
from genrec_deploy.retrieval.evaluation.metrics import compute_metrics, compute_metrics_by_history_length

# The metrics of a release that had no co-visitation baseline.
STORED_METRICS = {
    **compute_metrics(np.array([1])),
    "popularity": compute_metrics(np.array([3])),
    "split": "test",
    "split_at": None,
    "cases": 1,
    "beam": 50,
    "exclude_seen": False,
}


def test_metrics_match_their_definitions():
    ranks = np.array([1, 3, 10, np.inf])
    expected = {"recall@5": 0.5, "recall@10": 0.75, "ndcg@5": 1.5 / 4, "ndcg@10": (1.5 + 1 / log2(11)) / 4}
    assert compute_metrics(ranks) == pytest.approx(expected)


def test_each_user_is_in_one_history_bucket_and_empty_buckets_are_omitted():
    history_lengths = np.array([0, 3, 5, 6, 20, 21, 900])
    ranks = np.array([np.inf, 1, np.inf, 3, 1, 3, 1])

    buckets = compute_metrics_by_history_length({"model": ranks, "covisitation": ranks * 5}, history_lengths)

    table = metric_tables.tabulate_evaluation(STORED_METRICS | {"by_history_length": buckets})[-1]
    assert table.header == ["Recall@10 / NDCG@10", "users", "model", "co-visitation"]
    assert table.rows == [
        ["empty history", "1", "0.0000 / 0.0000", "0.0000 / 0.0000"],
        ["history of 3 to 5", "2", "0.5000 / 0.5000", "0.5000 / 0.1934"],
        ["history of 6 to 10", "1", "1.0000 / 0.5000", "0.0000 / 0.0000"],
        ["history of 11 to 20", "1", "1.0000 / 1.0000", "1.0000 / 0.3869"],
        ["history of 21 or more", "2", "1.0000 / 0.7500", "0.5000 / 0.1934"],
    ]


def test_stored_metrics_without_covisitation_are_rendered():
    table, _ = metric_tables.tabulate_evaluation(STORED_METRICS)
    assert [row[0] for row in table.rows] == ["model", "popularity"]
    assert list(metric_tables.summarize_metrics(STORED_METRICS)) == ["popularity", "model"]
