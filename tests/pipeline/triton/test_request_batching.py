"""`predict_json_batch`, with which the server's model.py isolates the errors of each client's request."""

import json

import pytest

import genrec_deploy
from genrec_deploy.runtime.batch import predict_json_batch
from tests.support import assert_same_responses

MESSAGES_BY_INVALID_REQUEST = {
    b"{": "not JSON",
    b"\xff": "not JSON",
    b"[" * 100_000: "not JSON",
    b"7": "not a request",
    b'{"histroy": []}': "unknown field",
    b'{"history": [1.5]}': "is not an ID",
    b'{"history": [], "k": 51}': "exceeds this model's beam width",
    b'{"history": [], "k": [1]}': "Give an integer",
    b'{"history": [], "exclude_seen": "no"}': "Pass true or false",
}


def test_invalid_request_fails_only_itself(bundle):
    model = genrec_deploy.load(bundle)
    texts = []
    expected_responses = []
    for index, invalid_text in enumerate(MESSAGES_BY_INVALID_REQUEST):
        valid_request = {"history": [str(index)]}
        options = {"k": 3} if index % 2 else {}
        texts += [json.dumps(valid_request | options).encode(), invalid_text]
        expected_responses += model.predict([valid_request], k=options.get("k", 10))

    results = predict_json_batch(model, texts)
    assert_same_responses([json.loads(response) for response in results[::2]], expected_responses)
    for error, expected_message in zip(results[1::2], MESSAGES_BY_INVALID_REQUEST.values(), strict=True):
        assert isinstance(error, genrec_deploy.InputError)
        assert expected_message in str(error)


@pytest.mark.parametrize("error", [genrec_deploy.GateError("NaN"), KeyError("a bug")], ids=["gate-error", "bug"])
def test_request_on_which_the_model_raises_fails_only_itself(error):
    class FailingEchoModel:
        def predict(self, requests):
            if "fail" in requests:
                raise error
            return requests

    first_response, reported_error, last_response = predict_json_batch(FailingEchoModel(), [b"1", b'"fail"', b"3"])
    assert first_response == b"1"
    assert last_response == b"3"
    assert str(error) in str(reported_error)
