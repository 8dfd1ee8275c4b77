"""The vectorized encoding of ranking requests, compared with a reference that encodes one value at a time."""

from bisect import bisect_right
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from genrec_deploy.ranking.config import FIRST_VALUE_ROW, MISSING_ROW, UNKNOWN_ROW
from genrec_deploy.ranking.data.features import normalize_category
from genrec_deploy.ranking.importers.feature_description import FeatureDescription, InputDescription
from genrec_deploy.ranking.inference.requests import RequestEncoder
from tests.data.column_forms import COLUMN_FORMS, draw_form, force_vectorization

MAX_HISTORY = 5
REQUEST_TIME = 1_700_000_000
ITEM_IDS = ["7", "007", "-3", "12", "0", "é", "+12", "9"]
WITHDRAWN_IDS = ["12", "é"]
# For each column, pools of values of one type.
VALUE_POOLS = {
    "item": ([7, -3, 12, 0, 9, 8, 700], [*ITEM_IDS, "07", "+7", "8", "", "too long"]),
    "brand": ([1, 2, 3], ["1", "2.0", " x", "y", None], [1.0, 2.5]),
    "price": ([0, 5, 70], [4.9, 5.0, float("nan")], [None, 9]),
    "scene": (["home", "tv", "TRUE", ""], [True, False], [1, 0]),
    "click": ([0, 1], [True, False], [0.0, 1.0], [1, None]),
    "buy": ([0, 1],),
    "region": (["north", "east", None, 4],),
    "orders": ([0, 2, 3.5, None],),
}


@pytest.fixture(scope="module")
def tables():
    features = {
        "brand": FeatureDescription(kind="item", values=[1, 2, "x"], by_item=[1, 2, "x", None] * 2),
        "price": FeatureDescription(kind="item", edges=[5, 50], by_item=[1, 5, 60, None] * 2),
        "scene": FeatureDescription(kind="context", values=["home", "true", 0]),
        "region": FeatureDescription(kind="profile", values=["north", 4]),
        "orders": FeatureDescription(kind="profile", edges=[1, 3]),
    }
    tables = InputDescription(labels=["click", "buy"], items=ITEM_IDS, features=features).build_tables("a test")
    return replace(tables, withdrawn=np.isin([*ITEM_IDS, ""], WITHDRAWN_IDS))


def draw_request(random, item_pool):
    """Return a valid request with lists. Each optional column and each profile feature is absent half of the time."""

    def draw_columns(count, names):
        columns = {name: random.choices(random.choice(VALUE_POOLS[name]), k=count) for name in names}
        columns = {name: values for name, values in columns.items() if random.random() < 0.5}
        return columns | {"item": random.choices(item_pool, k=count)}

    event_count = random.randrange(2 * MAX_HISTORY)
    request_time = REQUEST_TIME + random.randrange(10**6)
    history = draw_columns(event_count, ["brand", "price", "scene", "click", "buy"])
    if random.random() < 0.5:
        history["time"] = sorted(request_time - random.randrange(4 ** random.randrange(9)) for _ in range(event_count))
    profile = {name: random.choice(VALUE_POOLS[name][0]) for name in ("region", "orders") if random.random() < 0.5}
    candidates = draw_columns(random.randrange(5), ["brand", "price", "scene"])
    return {"history": history, "time": request_time, "profile": profile, "candidates": candidates}


def convert_request(request, random, form):
    """Return `request` with its columns in `form`. Item IDs without other columns lose their dictionary."""
    converted = dict(request)
    for field in ("history", "candidates"):
        columns = {name: draw_form(random, form)(values) for name, values in request[field].items()}
        converted[field] = columns["item"] if len(columns) == 1 else columns
    return converted


class ReferenceEncoding:
    """The embedding rows and the warnings of one request with lists."""

    def __init__(self, tables, request):
        self.tables = tables
        self.warnings = {"unknown": [], "unknown_values": {}, "defaulted": [], "withdrawn": []}
        history = {name: values[-MAX_HISTORY:] for name, values in request["history"].items()}
        if "time" in history:
            history["time"] = [request["time"] - event_time for event_time in history["time"]]
        self.events = self.encode_tokens(history, "history.", ["item", "context", "action", "age"])
        self.profile = []
        for feature in tables.schema.get_features("profile"):
            self.profile.append(self.encode_value(feature, request["profile"].get(feature.name)))
            if feature.name not in request["profile"]:
                self.warnings["defaulted"].append(feature.name)
        self.candidates = self.encode_tokens(request["candidates"], "", ["item", "context"])
        candidate_ids = dict.fromkeys(map(str, request["candidates"]["item"]))
        self.warnings["withdrawn"] = [item for item in candidate_ids if item in WITHDRAWN_IDS]
        self.warnings = {name: values for name, values in self.warnings.items() if values or name == "unknown"}

    def encode_tokens(self, columns, label_prefix, kinds):
        tokens = []
        for position, item in enumerate(map(str, columns["item"])):
            if item not in ITEM_IDS:
                add_once(self.warnings["unknown"], item)
            stored_row = self.tables.item_rows[ITEM_IDS.index(item) if item in ITEM_IDS else -1].tolist()
            token = stored_row[:1]
            for feature in self.tables.schema.get_features(*kinds):
                if feature.name in columns:
                    token.append(self.encode_value(feature, columns[feature.name][position]))
                elif feature.kind == "item":
                    token.append(stored_row[len(token)])
                else:
                    token.append(feature.offset + MISSING_ROW)
                    add_once(self.warnings["defaulted"], label_prefix + feature.name)
            tokens.append(token)
        return tokens

    def encode_value(self, feature, value):
        category = normalize_category(value)
        if category == "":
            return feature.offset + MISSING_ROW
        if feature.edges is not None:
            return feature.offset + FIRST_VALUE_ROW + bisect_right(feature.edges, value)
        vocabulary = self.tables.vocabularies.values[feature.name]
        if category in vocabulary:
            return feature.offset + FIRST_VALUE_ROW + vocabulary.index(category)
        add_once(self.warnings["unknown_values"].setdefault(feature.name, []), category)
        return feature.offset + UNKNOWN_ROW


def add_once(values, value):
    if value not in values:
        values.append(value)


@pytest.mark.parametrize("is_vectorized", [False, True])
@pytest.mark.parametrize("form", [*COLUMN_FORMS, "mixed"])
def test_batch_encoding_matches_the_per_request_reference(tables, form, is_vectorized, monkeypatch):
    if is_vectorized:
        force_vectorization(monkeypatch)
    random = Random(form)
    encoder = RequestEncoder(tables, MAX_HISTORY)
    for _ in range(20):
        item_pools = random.sample(VALUE_POOLS["item"], random.choice([1, 1, 2]))
        requests = [draw_request(random, random.choice(item_pools)) for _ in range(random.randint(1, 5))]
        batch = encoder.encode_batch([encoder.parse_request(convert_request(r, random, form)) for r in requests])

        assert [array.dtype for array in batch.inputs] == [np.int64] * 3
        for row, request in enumerate(requests):
            expected = ReferenceEncoding(tables, request)
            request_row, events, candidates = (array[row] for array in batch.inputs)
            event_padding = np.zeros_like(events)[len(expected.events) :].tolist()
            candidate_padding = np.zeros_like(candidates)[len(expected.candidates) :].tolist()
            assert request_row.tolist() == [len(expected.events), len(expected.candidates), *expected.profile]
            assert events.tolist() == event_padding + expected.events
            assert candidates.tolist() == expected.candidates + candidate_padding
            assert batch.candidate_ids[row] == list(map(str, request["candidates"]["item"]))
            assert batch.warnings[row].to_json() == expected.warnings
