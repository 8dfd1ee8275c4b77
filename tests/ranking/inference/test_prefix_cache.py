"""The prefix cache that `load` gives a ranker's bundle."""

import numpy as np
import pytest

import genrec_deploy
from genrec_deploy.data.lru_cache import SizedLruCache
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.inference import predictor
from tests.support import RANKER_LIMITS, get_score_matrix


@pytest.fixture(params=["onnx", "aoti"])
def ranker_bundle(request, ranker, export_bundle):
    return export_bundle(ranker, request.param, *RANKER_LIMITS)


def assert_same_ranking(actual_responses, expected_responses):
    for actual, expected in zip(actual_responses, expected_responses, strict=True):
        np.testing.assert_allclose(get_score_matrix(actual), get_score_matrix(expected), atol=1e-5)
        assert actual | {"scores": None} == expected | {"scores": None}


def test_only_an_equal_prefix_is_a_hit_and_its_response_is_the_same(ranker_bundle):
    model = genrec_deploy.load(ranker_bundle)
    uncached_model = genrec_deploy.load(ranker_bundle, prefix_cache_mb=0)
    assert uncached_model.prefix_cache is None
    request, other = generate_requests(model, [(5, 3), (5, 2 * model.limits.max_candidates + 1)])
    other_item_history = request["history"] | {"item": [other["history"]["item"][0], *request["history"]["item"][1:]]}
    for changes, expected_hit_count in (
        ({}, 0),
        ({}, 1),
        ({"candidates": other["candidates"], "id": 3}, 2),
        ({"candidates": ["unknown"]}, 3),
        ({"history": other_item_history}, 3),
        ({"profile": {}}, 3),
        ({"time": request["time"] + 10**8}, 3),
        ({"history": []}, 3),
        ({"history": []}, 4),
    ):
        assert_same_ranking(model.predict([request | changes]), uncached_model.predict([request | changes]))
        assert model.prefix_cache.hit_count == expected_hit_count


def test_long_histories_of_a_batch_use_the_cache_within_its_limit(ranker_bundle, monkeypatch):
    monkeypatch.setattr(predictor, "MIN_UNBATCHED_EVENTS", 4)
    model = genrec_deploy.load(ranker_bundle)
    requests = generate_requests(model, [(6, 3), (1, 3), (6, 2), (2, 3)])
    expected = genrec_deploy.load(ranker_bundle, prefix_cache_mb=0).predict(requests)
    for _ in range(2):
        assert_same_ranking(model.predict(requests), expected)
    assert (model.prefix_cache.miss_count, model.prefix_cache.hit_count) == (2, 2)

    model.enable_prefix_cache(model.prefix_cache.byte_count - 1)
    for _ in range(2):
        assert_same_ranking(model.predict(requests), expected)
    assert model.prefix_cache.hit_count == 0


def test_cache_evicts_the_least_recently_used_entries():
    cache = SizedLruCache(max_bytes=10)
    for key in "abc":
        cache.put(key, key.upper(), 3)
    cache.get("a")
    cache.put("d", "D", 4)
    cache.put("too large", "", 11)
    assert [cache.get(key) for key in ("a", "b", "c", "d", "too large")] == ["A", None, "C", "D", None]
    assert cache.byte_count == 10
