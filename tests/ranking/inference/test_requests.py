"""Tests of how a ranking request is validated and encoded."""

import numpy as np
import pyarrow as pa
import pytest

import genrec_deploy
from genrec_deploy.ranking.config import RankingLimits
from genrec_deploy.ranking.evaluation.parity_cases import REQUEST_TIME, generate_requests
from genrec_deploy.ranking.inference.predictor import Ranker
from tests.data.column_forms import force_vectorization

VALID_REQUEST = {"history": ["17", "4"], "candidates": ["9", "12"]}


@pytest.fixture(scope="module")
def model(load_random_ranker):
    return load_random_ranker()


def test_unknown_and_missing_values_are_scored_and_reported(model):
    request = {
        "history": {
            "item": ["17", "absent"],
            "time": [REQUEST_TIME - 900, REQUEST_TIME - 5],
            "click": [1, None],
            "scene": ["tv", "home"],
        },
        "profile": {"age": "old", "gender": None, "region": 7.0},
        "time": REQUEST_TIME,
        "candidates": {"item": [9, "009", "absent"]},
    }
    (response,) = model.predict([request])
    scores = response.pop("scores")
    assert response == {
        "items": ["9", "009", "absent"],
        "unknown": ["absent", "009"],
        "unknown_values": {"scene": ["tv"], "age": ["old"]},
        "defaulted": ["history.cart", "history.purchase", "orders", "scene"],
    }
    known_score, zero_padded_score, unknown_score = scores["click"]
    assert zero_padded_score == pytest.approx(unknown_score, abs=1e-6)
    assert abs(known_score - unknown_score) > 1e-3

    # The unknown items of one `score` call do not accumulate in the context.
    context = model.prefill(request)
    model.score(context, ["another"])
    assert model.score(context, request["candidates"])["unknown"] == ["absent", "009"]


def test_request_can_supply_the_features_of_an_unknown_item(model):
    candidates = {"item": ["new"] * 3, "category": [3, "3", 4]}
    (response,) = model.predict([VALID_REQUEST | {"candidates": candidates}])
    integer_category_score, string_category_score, other_category_score = response["scores"]["click"]
    assert integer_category_score == pytest.approx(string_category_score, abs=1e-6)
    assert abs(integer_category_score - other_category_score) > 1e-3


def test_event_ages_are_exact_for_large_timestamps(model):
    def predict_at(request_time, age_seconds):
        history = {"item": ["1"], "time": [request_time - age_seconds]}
        return model.predict([VALID_REQUEST | {"history": history, "time": request_time}])

    large_timestamp = 4_000_000_001  # representable in neither int32 nor fp32
    assert predict_at(large_timestamp, 3) == predict_at(REQUEST_TIME, 3)
    assert predict_at(large_timestamp, 3) != predict_at(large_timestamp, 4)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"history": {"item": [1, 2], "click": [1]}}, "history.click has 1 values, and history.item has 2"),
        ({"candidates": {"item": [1], "scene": "home"}}, "candidates.scene is 'home'. Give a list"),
        ({"history": {"item": [1], "clik": [1]}}, "unknown history column 'clik'. Did you mean \"click\""),
        ({"candidates": {"item": [1], "click": [1]}}, "unknown candidates column 'click'"),
        ({"profile": {"agee": "18-24"}}, 'Did you mean "age"'),
        ({"profiles": {}}, 'Did you mean "profile"'),
        ({"history": {"item": [1], "click": [2]}}, "history.click: 2 is not a label"),
        ({"history": {"item": [1], "click": [[1]]}}, r"history.click: \[1\] is not a number"),
        ({"profile": {"orders": "many"}}, "profile.orders: 'many' is not a number"),
        ({"profile": {"orders": 10**400}}, "too large"),
        ({"profile": {"age": ["18-24"]}}, "is not a category"),
        ({"profile": []}, "Give an object"),
        ({"candidates": [1.5]}, "1.5 is not an ID"),
        ({"candidates": None}, '"candidates" is missing'),
        ({"history": "17"}, "Give a list of item IDs"),
        ({"history": {"click": []}}, 'has no "item"'),
        ({"history": [0] * 1_000_001}, "the limit is 1,000,000"),
        ({"time": REQUEST_TIME * 1000}, "not a plausible time"),
        ({"history": {"item": [1], "time": [5]}, "time": REQUEST_TIME}, "history.time: 5 is not a plausible time"),
        ({"history": {"item": [1], "time": [REQUEST_TIME]}}, "the request has none"),
        ({"history": {"item": [1, 2], "time": [REQUEST_TIME, REQUEST_TIME - 1]}, "time": REQUEST_TIME}, "oldest first"),
        ({"history": {"item": [1], "time": [REQUEST_TIME + 9]}, "time": REQUEST_TIME}, "9 s after the request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_error_names_its_index_and_cause(model, overrides, pattern):
    with pytest.raises(genrec_deploy.InputError, match=f"request 1: .*{pattern}"):
        model.predict([VALID_REQUEST, VALID_REQUEST | overrides])


@pytest.mark.parametrize("convert_list", [list, np.array, pa.array])
@pytest.mark.parametrize(
    ("name", "values", "pattern"),
    [
        ("item", [1.5, 2.5], "history.item: 1.5 is not an ID"),
        ("item", ["1", None], "history.item: None is not an ID"),
        ("click", [1, 2], "history.click: 2 is not a label"),
        ("click", [1.0, float("nan")], "history.click: nan is not a label"),
        ("click", ["1", "0"], "history.click: '1' is not a number"),
        ("click", [1], "history.click has 1 values, and history.item has 2"),
        ("time", [5, REQUEST_TIME], "history.time: 5 is not a plausible time"),
        ("time", [REQUEST_TIME, None], "history.time: None is not a plausible time"),
        ("time", [REQUEST_TIME, REQUEST_TIME - 1], "history.time decreases at event 2"),
        ("time", [REQUEST_TIME, REQUEST_TIME + 9], "the last event is 9 s after the request"),
    ],
)
def test_batch_error_names_the_first_invalid_request(model, monkeypatch, convert_list, name, values, pattern):
    def build_request(**overrides):
        history = {"item": [1, 2], "click": [0, 1], "time": [REQUEST_TIME - 1, REQUEST_TIME]} | overrides
        columns = {column_name: convert_list(column) for column_name, column in history.items()}
        return VALID_REQUEST | {"history": columns, "time": REQUEST_TIME}

    force_vectorization(monkeypatch)
    requests = [build_request(), build_request(**{name: values}), build_request()]
    for later_requests in ([], [{"histroy": []}]):
        with pytest.raises(genrec_deploy.InputError, match=f"request 1: {pattern}"):
            model.predict(requests + later_requests)


def test_overlapped_batches_give_the_same_responses_and_errors(model):
    """The backend computes on the CPU, whichever device the ranker is given."""
    limits = RankingLimits(max_batch=2, max_candidates=4)
    serial, overlapped = (Ranker(model.config, model.tables, limits, model.backend, name) for name in ("cpu", "cuda"))
    requests = generate_requests(model, [(9, 2), (0, 1), (3, 0), (5, 7), (1, 3), (30, 1), (2, 0)])
    responses = overlapped.predict(requests)
    assert responses == serial.predict(requests)
    assert [response["items"] for response in responses] == [request["candidates"]["item"] for request in requests]

    # Request 5 is in the last batch that runs, and request 7 in the first.
    requests[5]["profile"] = {"orders": "many"}
    with pytest.raises(genrec_deploy.InputError, match=r"request 5: profile\.orders"):
        overlapped.predict([*requests, {"history": [], "candidates": [1.5]}])
