"""`Recommender`, compared with calling the two models by hand."""

import dataclasses

import numpy as np
import pytest

import genrec_deploy
from genrec_deploy import InputError, Recommender

HISTORY = {"item": ["17", "4", "unknown"], "click": [1, 0, 1]}


@pytest.fixture
def recommender(bundle, load_random_ranker):
    return Recommender(genrec_deploy.load(bundle), load_random_ranker())


def test_items_are_the_retrieved_candidates_in_the_order_of_their_weighted_scores(recommender):
    filters = {"allow": list(range(0, 700, 3)), "exclude": [3]}
    (retrieved,) = recommender.retriever.predict([{"history": HISTORY["item"]} | filters], k=20)
    (ranked,) = recommender.ranker.predict([{"history": HISTORY, "candidates": retrieved["items"]}])
    rows = list(zip(ranked["items"], ranked["scores"]["click"], ranked["scores"]["purchase"], strict=True))

    request = {"id": "r1", "history": HISTORY} | filters
    requests = [request, request | {"k": 2, "label_weights": {"purchase": -1}}, request | {"allow": []}]
    weighted, overridden, empty = recommender.predict(requests, 5, 20, {"click": 1, "purchase": 5})
    items, clicks, _ = zip(*sorted(rows, key=lambda row: -row[1] - 5 * row[2])[:5], strict=True)
    assert weighted["items"] == list(items)
    assert weighted["scores"]["click"] == pytest.approx(clicks, abs=1e-5)
    assert (weighted["id"], weighted["unknown"]) == ("r1", ["unknown"])
    assert overridden["items"] == [row[0] for row in sorted(rows, key=lambda row: row[2])[:2]]
    assert empty["items"] == empty["scores"]["click"] == []

    (default,) = recommender.predict([request], candidate_count=20)
    assert default["items"] == [row[0] for row in sorted(rows, key=lambda row: -row[1])[:10]]


def test_item_that_the_ranker_has_withdrawn_is_not_returned(recommender):
    best_item, *other_items = recommender.predict([{"history": []}], k=4)[0]["items"]
    ranker = recommender.ranker
    withdrawn = np.arange(len(ranker.tables.item_rows)) == ranker.tables.ids.find_rows([best_item])
    ranker = type(ranker)(ranker.module, dataclasses.replace(ranker.tables, withdrawn=withdrawn), ranker.limits)
    assert Recommender(recommender.retriever, ranker).predict([{"history": []}], k=3)[0]["items"] == other_items


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"candidates": ["1"]}, 'give "allow"'),
        ({"alow": []}, 'Did you mean "allow"'),
        ({"k": 9, "candidate_count": 8}, "exceeds the candidate_count of 8"),
        ({"candidate_count": 51}, "candidate_count is 51"),
        ({"label_weights": {"clik": 1}}, 'Did you mean "click"'),
        ({"label_weights": {"click": float("nan")}}, "finite number"),
        ({"label_weights": {}}, "at least one label"),
        ({"history": {"click": []}}, '"history" is'),
        ({"history": {"item": ["1"], "click": [7]}}, "click"),
        ({"exclude": "1"}, "list of item IDs"),
    ],
)
def test_invalid_request_is_named(recommender, fields, message):
    with pytest.raises(InputError, match=f"request 1: .*{message}"):
        recommender.predict([{"history": []}, {"history": []} | fields])


def test_models_must_be_in_order(recommender):
    with pytest.raises(InputError, match="a retrieval model and then a ranker"):
        Recommender(recommender.ranker, recommender.retriever)
