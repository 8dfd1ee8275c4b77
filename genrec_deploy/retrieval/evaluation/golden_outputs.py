"""The requests and eager responses that a retrieval bundle stores for its smoke test. Imports no torch."""

from genrec_deploy.core.errors import GateError
from genrec_deploy.core.parity_result import ParityResult, Tolerance
from genrec_deploy.core.schema import Json
from genrec_deploy.retrieval.evaluation.comparison import compare_by_score
from genrec_deploy.retrieval.evaluation.parity_cases import generate_requests, generate_typical_requests
from genrec_deploy.retrieval.inference.predictor import Retriever

TYPICAL_REQUEST_COUNT = 14


def build_golden_outputs(eager: Retriever) -> Json:
    """Return an empty history, a full one and typical ones, with eager's responses and the `k` to check."""
    max_history = eager.assets.config.vocabulary.history
    requests = generate_requests(eager, [0, max_history]) + generate_typical_requests(eager, TYPICAL_REQUEST_COUNT)
    # Store the whole beam, so that the check has eager's score for an item that enters the top k on a near-tie.
    responses = eager.predict(requests, eager.limits.beam)
    return {"k": eager.limits.default_k, "requests": requests, "responses": responses}


def build_warmup_request(golden_outputs: Json) -> Json:
    """Return the last stored request, reduced to its history."""
    return {"history": golden_outputs["requests"][-1]["history"]}


def check_golden_outputs(model: Retriever, golden_outputs: Json, tolerance: Tolerance) -> ParityResult:
    """Run the first stored request alone and the others as a batch, and compare with the stored responses."""
    k = golden_outputs["k"]
    requests = golden_outputs["requests"]
    stored_responses = golden_outputs["responses"]
    try:
        actual = model.predict(requests[:1], k) + model.predict(requests[1:], k)
    except GateError as error:
        return ParityResult(faults=[(0, str(error))])
    expected = [
        response | {"items": response["items"][:k], "scores": response["scores"][:k]} for response in stored_responses
    ]
    eager_scores = [dict(zip(response["items"], response["scores"], strict=True)) for response in stored_responses]
    return compare_by_score(actual, expected, eager_scores, tolerance)
