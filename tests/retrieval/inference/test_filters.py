"""Filtered search, compared with scoring every item and filtering in plain Python."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genrec_deploy
from genrec_deploy import InputError
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.retrieval.catalog.attributes import ItemAttributes, format_key
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.catalog.trie import Trie
from genrec_deploy.retrieval.config import RetrievalLimits
from genrec_deploy.retrieval.inference import predictor
from genrec_deploy.retrieval.inference.compiled import CompiledRetriever
from genrec_deploy.retrieval.inference.eager import EagerRetriever
from tests.support import assert_same_responses, build_random_model

MAX_ITEM_COUNT = 40  # at most the bundles' beam width, so that their search is exhaustive
ATTRIBUTE_DIVISORS = {"parity": 2, "third": 3}  # an item's value is the remainder of its ID
load_model = functools.cache(genrec_deploy.load)

item_lists = st.lists(st.integers(0, MAX_ITEM_COUNT + 2).map(str), max_size=MAX_ITEM_COUNT)  # some are unknown
filter_requests = st.fixed_dictionaries(
    {"history": item_lists},
    optional={
        "k": st.integers(1, 3),
        "exclude": item_lists,
        "allow": item_lists,
        "filter": st.dictionaries(st.sampled_from(list(ATTRIBUTE_DIVISORS)), st.lists(st.integers(0, 3), max_size=3)),
    },
)


def draw_assets(data, assets):
    """Return `assets` with a drawn catalog that has withdrawn and colliding items, and with attributes."""
    codebooks = assets.config.vocabulary.codebooks
    id_strategy = st.tuples(*(st.sampled_from([0, size // 2, size - 1]) for size in codebooks))
    items = data.draw(st.lists(st.tuples(id_strategy, st.integers(0, 4)), min_size=1, max_size=MAX_ITEM_COUNT))
    codes, live_draws = zip(*items, strict=True)
    catalog = Catalog.from_codes(list(map(str, range(len(codes)))), np.array(codes))
    catalog = dataclasses.replace(catalog, live=np.array(live_draws) < 4)
    return dataclasses.replace(assets, catalog=catalog, attributes=build_attributes(len(codes)))


def build_attributes(item_count):
    rows_by_key = {
        format_key(index, str(value)): np.arange(value, item_count, divisor)
        for index, divisor in enumerate(ATTRIBUTE_DIVISORS.values())
        for value in range(divisor)
    }
    starts = np.cumsum([0, *map(len, rows_by_key.values())])
    keys = IdIndex.from_strings(list(rows_by_key), "the test")
    return ItemAttributes(list(ATTRIBUTE_DIVISORS), keys, starts, np.concatenate(list(rows_by_key.values())))


def is_eligible(item, request, exclude_seen):
    return (
        item in request.get("allow", [item])
        and item not in request.get("exclude", [])
        and not (exclude_seen and item in request["history"])
        and all(int(item) % ATTRIBUTE_DIVISORS[name] in values for name, values in request.get("filter", {}).items())
    )


def score_eligible_items(eager, requests, exclude_seen):
    """Return, for each request, the score of each eligible live item, by teacher forcing."""
    item_ids = list(map(str, range(len(eager.assets.catalog))))
    eligible_ids = [[item for item in item_ids if is_eligible(item, request, exclude_seen)] for request in requests]
    return eager.rescore_items(requests, eligible_ids)


def assert_eligible_results(responses, requests, scores_by_request, default_k, is_exhaustive):
    for response, request, scores in zip(responses, requests, scores_by_request, strict=True):
        k = request.get("k", default_k)
        assert len(set(response["items"])) == len(response["items"]) == min(k, len(scores))
        assert response["scores"] == pytest.approx([scores[item] for item in response["items"]], abs=1e-4)
        if is_exhaustive:
            assert response["scores"] == pytest.approx(sorted(scores.values(), reverse=True)[:k], abs=1e-4)


@pytest.mark.parametrize("target", ["onnx", "aoti"])
@given(data=st.data(), requests=st.lists(filter_requests, min_size=1, max_size=10), exclude_seen=st.booleans())
def test_bundle_returns_the_best_eligible_items(student, export_bundle, target, data, requests, exclude_seen):
    bundle_model = load_model(export_bundle(student, target))
    assets = draw_assets(data, bundle_model.assets)
    trie = Trie.from_catalog(assets.catalog, assets.config.vocabulary.codebooks)
    model = CompiledRetriever(bundle_model.manifest, bundle_model.runner, assets, trie)

    scores = score_eligible_items(load_model(student).replace_assets(assets), requests, exclude_seen)
    assert_eligible_results(model.predict(requests, 10, exclude_seen), requests, scores, 10, is_exhaustive=True)


@pytest.mark.parametrize("kind", ["student", "teacher"], ids=["sid-mlp", "tiger"])
@given(
    data=st.data(),
    codebooks=st.sampled_from([(5,), (2, 3), (3, 1, 4, 2, 3), (700, 600, 2)]),
    requests=st.lists(filter_requests, min_size=1, max_size=4),
    exclude_seen=st.booleans(),
)
def test_narrow_beam_returns_k_items_whenever_that_many_are_eligible(kind, data, codebooks, requests, exclude_seen):
    module, assets = build_random_model(kind, [[0] * len(codebooks)], codebooks)
    eager = EagerRetriever(module, draw_assets(data, assets), RetrievalLimits(beam=3))
    scores = score_eligible_items(eager, requests, exclude_seen)
    assert_eligible_results(eager.predict(requests, 3, exclude_seen), requests, scores, 3, is_exhaustive=False)


@pytest.fixture
def model():
    codebooks = (6, 6, 6)
    module, assets = build_random_model(
        "student", np.random.default_rng(0).integers(codebooks, size=(90, 3)), codebooks
    )
    return EagerRetriever(module, dataclasses.replace(assets, attributes=build_attributes(90)), RetrievalLimits())


@pytest.mark.parametrize("field", ["allow", "exclude"])
@pytest.mark.parametrize("convert_ids", [list, set, np.array, pa.array, lambda ids: pa.array(map(str, ids))])
def test_filter_accepts_each_form_of_ids(model, field, convert_ids):
    item_ids = [*range(0, 20_000, 2), 4]
    expected = model.predict([{"history": ["1"], field: list(map(str, item_ids))}])
    assert {int(item) % 2 for item in expected[0]["items"]} == {field == "exclude"}
    assert model.predict([{"history": ["1"], field: convert_ids(item_ids)}]) == expected


def test_null_fields_are_absent_and_the_id_is_returned(model):
    null_fields = dict.fromkeys(["id", "k", "allow", "exclude", "filter"])
    plain, with_nulls, with_id = model.predict([{"history": []} | fields for fields in ({}, null_fields, {"id": 7})])
    assert_same_responses([with_nulls, with_id], [plain, plain])
    assert with_nulls.keys() == plain.keys()
    assert with_id["id"] == 7


def test_long_lists_split_a_batch_and_keep_the_order(model, monkeypatch):
    requests = [{"history": [str(i)], "allow": list(range(i, i + 3 * i))} for i in range(1, 7)]
    expected = model.predict(requests)
    batch_sizes = []
    search = model.search
    monkeypatch.setattr(model, "search", lambda *inputs: batch_sizes.append(len(inputs[0].lengths)) or search(*inputs))
    monkeypatch.setattr(predictor, "MAX_BATCH_FILTER_IDS", 12)
    assert_same_responses(model.predict(requests), expected)
    assert batch_sizes == [2, 1, 1, 1, 1]


def test_cache_evicts_filters_while_threads_use_them(model):
    compiler = model.filter_compiler
    first, second = (frozenset([("third", frozenset(value))]) for value in "01")
    space = compiler.get_search_space(first)
    assert compiler.get_search_space(first) is space
    compiler.cache.max_bytes = space.byte_count
    compiler.get_search_space(second)
    assert compiler.get_search_space(first) is not space

    requests = [{"history": [], "filter": {"third": i % 3}} for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda request: model.predict([request])[0], requests))
    assert [{int(item) % 3 for item in response["items"]} for response in responses] == [{i % 3} for i in range(12)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"exclude": "17"}, "Give a list of item IDs"),
        ({"allow": [1.5]}, "1.5 is not an ID"),
        ({"exclude": [None]}, "is not an ID"),
        ({"allow": ["1"] * 100_001}, "100,001 entries, and the limit is 100,000"),
        ({"filter": ["parity"]}, "Give an object"),
        ({"filter": {"parit": 1}}, "unknown attribute 'parit'.*parity"),
        ({"filter": {"parity": None}}, "Give a string, a number"),
        ({"filter": {"parity": [[1]]}}, "Give a string, a number"),
        ({"k": 51}, "exceeds this model's beam width of 50"),
        ({"k": True}, "Give an integer"),
        ({"exclude_seen": 1}, "Pass true or false"),
        ({"id": {}}, "Give a string or an integer"),
    ],
)
def test_invalid_field_names_its_request(model, fields, message):
    with pytest.raises(InputError, match=f"request 1: .*{message}"):
        model.predict([{"history": []}, {"history": []} | fields])


def test_attribute_filter_needs_attributes(model):
    without_attributes = model.replace_catalog(model.assets.catalog)
    with pytest.raises(InputError, match="catalog --attributes"):
        without_attributes.predict([{"history": [], "filter": {"parity": 1}}])
