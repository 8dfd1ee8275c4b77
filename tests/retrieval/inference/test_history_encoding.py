"""The vectorized encoding of retrieval requests, compared with a reference that encodes one item at a time."""

from itertools import product
from random import Random

import pytest

from genrec_deploy.core.errors import InputError
from genrec_deploy.retrieval.config import RetrievalLimits
from genrec_deploy.retrieval.inference.eager import EagerRetriever
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.retrieval.inference.requests import parse_requests
from tests.data.column_forms import COLUMN_FORMS, draw_form, force_vectorization
from tests.support import build_random_model

MAX_HISTORY = 5
CODES = list(product(range(3), range(4)))
CODES_BY_ID = {str(row): codes for row, codes in enumerate(CODES)}
ID_POOLS = (range(-2, 15), [*CODES_BY_ID, "007", "+7", "12", "", "é", "a long ID"])


@pytest.fixture(scope="module")
def model():
    module, assets = build_random_model("student", CODES, (3, 4), MAX_HISTORY)
    return EagerRetriever(module, assets, RetrievalLimits(beam=12, max_batch=2))


@pytest.mark.parametrize("is_vectorized", [False, True])
@pytest.mark.parametrize("form", [*COLUMN_FORMS, "mixed"])
def test_batch_encoding_matches_the_per_request_reference(model, form, is_vectorized, monkeypatch):
    if is_vectorized:
        force_vectorization(monkeypatch)
    random = Random(form)
    vocabulary = model.assets.config.vocabulary
    for _ in range(20):
        id_pools = random.sample(ID_POOLS, random.choice([1, 1, 2]))
        lengths = random.choices(range(2 * MAX_HISTORY), k=random.randint(1, 5))
        histories = [random.choices(random.choice(id_pools), k=length) for length in lengths]
        requests = [{"history": draw_form(random, form)(history)} for history in histories]
        tokens, warnings = model.encode_requests(*parse_requests(requests))

        for history, actual_tokens, actual_warnings in zip(histories, tokens.split_histories(), warnings, strict=True):
            ids = list(map(str, history))
            known_codes = [CODES_BY_ID[item] for item in ids if item in CODES_BY_ID][-MAX_HISTORY:]
            code_tokens = [vocabulary.offsets[level] + codes[level] for codes in known_codes for level in (0, 1)]
            assert actual_tokens.tolist() == [vocabulary.first_user, *code_tokens, vocabulary.end]
            assert actual_warnings == {"unknown": [item for item in dict.fromkeys(ids) if item not in CODES_BY_ID]}


@pytest.mark.parametrize("form", ["numpy", "arrow"])
def test_exclude_seen_reads_a_history_of_integers(model, form):
    (response,) = model.predict([{"history": COLUMN_FORMS[form]([3, 7, 99])}], k=12, exclude_seen=True)
    assert set(response["items"]) == CODES_BY_ID.keys() - {"3", "7"}


def test_overlapped_batches_give_the_same_responses_and_errors(model):
    """`search` computes on the CPU, whichever device the retriever is given."""
    overlapped = Retriever(
        model.assets, model.trie, model.limits, model.search, "cuda", model.filter_compiler.to_device
    )
    requests = [{"history": [*range(length), f"new{length}"]} for length in (4, 0, 6, 1, 3)]
    responses = overlapped.predict(requests)
    assert responses == model.predict(requests)
    assert [response["unknown"] for response in responses] == [request["history"][-1:] for request in requests]

    requests[2]["history"][0] = 1.5  # in the last batch
    for later_request in ({"history": [None]}, {"histroy": []}):
        with pytest.raises(InputError, match=r"request 2: 1\.5 is not an ID"):
            overlapped.predict([*requests, later_request])
