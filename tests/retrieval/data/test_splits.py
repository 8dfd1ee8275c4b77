"""The training, validation and test splits of an interaction log."""

import json

import numpy as np
import pytest

from genrec_deploy.core.errors import InputError
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.data.splits import InteractionLog
from genrec_deploy.retrieval.evaluation import metrics
from tests.support import build_random_model


@pytest.fixture(scope="module")
def assets():
    """The assets of a model with the items "0" to "19" and a maximum history of 2 items."""
    _, model_assets = build_random_model("teacher", [(code,) for code in range(20)], (20,), history=2)
    return model_assets


@pytest.fixture
def read_log(assets, tmp_path):
    """A function that writes each user's items to a JSON file, and reads it as an `InteractionLog`."""

    def write_and_read_log(sequences):
        path = tmp_path / "log.json"
        path.write_text(json.dumps(sequences))
        return InteractionLog.read(DataSource(path), assets)

    return write_and_read_log


def list_samples(samples):
    """Return (history, target) for each sample."""
    return [
        (samples.items[end - length : end].tolist(), samples.items[end])
        for end, length in zip(samples.ends, samples.history_lengths, strict=True)
    ]


def test_last_item_is_the_test_target_and_the_previous_one_the_validation_target(read_log):
    log = read_log({"a": [1, 2, 3, 4, 5, 6], "b": [7], "c": [], "d": [8, 9]})
    training_samples, validation_samples = log.build_samples()
    assert list_samples(training_samples) == [([1], 2), ([1, 2], 3), ([2, 3], 4)]
    assert list_samples(validation_samples) == [([3, 4], 5), ([], 8)]

    test_set = log.build_held_out_set("test")
    assert [request["history"] for request in test_set.requests] == [["1", "2", "3", "4", "5"], [], ["8"]]
    assert test_set.targets == ["6", "7", "9"]
    assert log.build_held_out_set("validation").targets == ["5", "8"]


def test_unknown_item_does_not_shift_the_split(read_log):
    log = read_log({"a": [1, "x", 2, 3, "y"]})
    training_samples, validation_samples = log.build_samples()
    assert list_samples(training_samples) == [([1], 2)]
    assert list_samples(validation_samples) == [([1, 2], 3)]
    assert log.build_held_out_set("test").targets == ["y"]


def test_popularity_counts_only_the_training_split(read_log):
    test_set = read_log({"a": [5, 5, 3, 9, 9], "b": [5, 3, 9, 9], "c": [5, 9, 3]}).build_held_out_set("test")
    assert test_set.popular_items[:3] == ["5", "3", "0"]
    assert metrics.compute_popularity_ranks(test_set).tolist() == [10, 10, 2]
    assert metrics.compute_popularity_ranks(test_set, exclude_seen=True).tolist() == [np.inf, np.inf, 1]


def test_log_with_mostly_unknown_items_is_rejected(read_log):
    with pytest.raises(InputError, match="3 of 4 events have items that the catalog lacks"):
        read_log({"a": ["x", "y", "z", 1]})


def test_log_without_training_samples_is_rejected(read_log):
    log = read_log({"a": [1, 2, 3]})
    with pytest.raises(InputError, match="no user with 4 known items"):
        log.build_samples()


def test_cutoff_assigns_each_user_to_one_split_regardless_of_the_other_users(assets, tmp_path):
    def split_users(user_ids):
        """Return the set of validation users and the set of test users."""
        rows = [f"{user},{time},{time}" for user in user_ids for time in range(4)]
        path = tmp_path / "log.csv"
        path.write_text("\n".join(["user,item,time", *rows]))
        log = InteractionLog.read(DataSource(path, split_at="1"), assets)
        return [
            {request["user"] for request in log.build_held_out_set(split).requests} for split in ("validation", "test")
        ]

    validation_users, test_users = split_users(range(400))
    assert not validation_users & test_users
    assert len(validation_users | test_users) == 400
    assert 160 < len(test_users) < 240

    later_validation_users, later_test_users = split_users(range(500, -1, -1))
    assert validation_users < later_validation_users
    assert test_users < later_test_users


def test_history_of_unknown_items_counts_as_empty(read_log):
    log = read_log({"a": [1, 2], "b": [3], "c": ["x", 4], "d": [5, "x"]})
    assert log.build_held_out_set("test").empty_history_count == 2
