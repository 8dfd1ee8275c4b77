"""The co-visitation baseline."""

import json
from collections import Counter, defaultdict
from math import inf, sqrt

import numpy as np
import pytest

from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.data.splits import InteractionLog
from genrec_deploy.retrieval.evaluation import covisitation
from genrec_deploy.retrieval.evaluation.metrics import compute_popularity_ranks
from tests.support import build_random_model

CATALOG_SIZE = 40
WITHDRAWN_ITEMS = [1, 7, 30]
LIVE_ITEMS = [item for item in range(CATALOG_SIZE) if item not in WITHDRAWN_ITEMS]
CUTOFF_TIME = 100


@pytest.fixture(scope="module")
def assets():
    _, model_assets = build_random_model("teacher", [(code,) for code in range(CATALOG_SIZE)], (CATALOG_SIZE,))
    model_assets.catalog.live[WITHDRAWN_ITEMS] = False
    return model_assets


@pytest.fixture
def read_log(assets, tmp_path):
    """A function that reads each user's training items and held-out items as an `InteractionLog`."""

    def write_and_read_log(training, held_out, use_cutoff):
        if not use_cutoff:
            path = tmp_path / "log.json"
            path.write_text(json.dumps({user: items + held_out[user] for user, items in enumerate(training)}))
            return InteractionLog.read(DataSource(path), assets)
        lines = ["user,item,time"]
        for user, items in enumerate(training):
            events = enumerate(items + held_out[user], CUTOFF_TIME + 1 - len(items))
            lines += [f"{user},{item},{time}" for time, item in events]
        path = tmp_path / "log.csv"
        path.write_text("\n".join(lines))
        return InteractionLog.read(DataSource(path, split_at=str(CUTOFF_TIME)), assets)

    return write_and_read_log


def compute_reference_rank(training, history, target, exclude_seen, max_neighbor_count):
    """Rank `target` by the method in docs/retrieval.md, with loops."""
    counts = defaultdict(Counter)
    for items in training:
        known_items = [item for item in items if item < CATALOG_SIZE]
        for index, item in enumerate(known_items):
            for distance, later_item in enumerate(known_items[index + 1 : index + 6], 1):
                counts[item][later_item] += 2 * (6 - distance)
                counts[later_item][item] += 6 - distance

    scores = Counter()
    known_history = [item for item in history if item < CATALOG_SIZE]
    for age, item in enumerate(known_history[::-1][:10]):
        neighbors = {neighbor: count for neighbor, count in counts[item].items() if neighbor in LIVE_ITEMS}
        for neighbor, count in neighbors.items():
            if sum(other_count >= count for other_count in neighbors.values()) <= max_neighbor_count:
                scores[neighbor] += count * round(2**30 * 0.7**age / sqrt(sum(neighbors.values())))

    popularity = Counter(item for items in training for item in items)
    eligible_items = [item for item in LIVE_ITEMS if not (exclude_seen and item in history)]
    top_items = sorted(eligible_items, key=lambda item: (-scores[item], -popularity[item], item))[:10]
    return top_items.index(target) + 1 if target in top_items else inf


@pytest.mark.parametrize("use_cutoff", [False, True], ids=["leave-one-out", "cutoff"])
@pytest.mark.parametrize(("max_length", "max_neighbor_count", "chunk_size"), [(2, 100, 5), (16, 100, 999), (16, 4, 7)])
def test_ranks_match_the_reference(read_log, monkeypatch, use_cutoff, max_length, max_neighbor_count, chunk_size):
    monkeypatch.setattr(covisitation, "MAX_NEIGHBOR_COUNT", max_neighbor_count)
    monkeypatch.setattr(covisitation, "EVENT_CHUNK_SIZE", chunk_size)
    monkeypatch.setattr(covisitation, "USER_CHUNK_SIZE", chunk_size)
    rng = np.random.default_rng(max_length + max_neighbor_count)
    items = rng.permutation(CATALOG_SIZE + 4)  # includes 4 unknown items
    probabilities = 1 / np.arange(3, len(items) + 3)
    probabilities /= probabilities.sum()
    training = [rng.choice(items, rng.integers(max_length + 1), p=probabilities).tolist() for _ in range(60)]
    held_out = rng.choice(items, (len(training), 2), p=probabilities).tolist()
    log = read_log(training, held_out, use_cutoff)

    for split, exclude_seen in [("test", False), ("test", True), ("validation", True)]:
        eval_set = log.build_held_out_set(split, max_users=30, encode=True)
        histories = [list(map(int, request["history"])) for request in eval_set.requests]
        expected = [
            compute_reference_rank(training, history, int(target), exclude_seen, max_neighbor_count)
            for history, target in zip(histories, eval_set.targets, strict=True)
        ]
        assert len(set(expected)) > 3
        assert covisitation.compute_covisitation_ranks(eval_set.encoded, exclude_seen).tolist() == expected


@pytest.mark.parametrize("use_cutoff", [False, True], ids=["leave-one-out", "cutoff"])
@pytest.mark.parametrize("split", ["validation", "test"])
def test_held_out_events_do_not_leak(read_log, use_cutoff, split):
    def compute_ranks(training):
        eval_set = read_log(training, [[38, 39]] * len(training), use_cutoff).build_held_out_set(split, encode=True)
        return covisitation.compute_covisitation_ranks(eval_set.encoded)

    # Every user's held-out items are 38 and 39, so counting them would rank both near the top.
    training = [[2, 3]] * 20
    assert (compute_ranks(training) == inf).all()
    assert (compute_ranks([*training, [3, 38, 39]]) <= 4).all()


@pytest.mark.parametrize("training", [[[]], [[], [], [5]]], ids=["no training event", "no pair"])
def test_log_without_pairs_gives_the_popularity_ranks(read_log, training):
    eval_set = read_log(training, [[3, 4]] * len(training), False).build_held_out_set("validation", encode=True)
    ranks = covisitation.compute_covisitation_ranks(eval_set.encoded)
    assert ranks.max() < inf
    assert ranks.tolist() == compute_popularity_ranks(eval_set).tolist()
