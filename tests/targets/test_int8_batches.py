"""Int8 bundles: a response must not depend on the other requests in its batch."""

from collections import Counter

import numpy as np
import onnx
import pytest

import genrec_deploy
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.retrieval.evaluation.parity_cases import generate_typical_requests
from tests.support import RANKER_LIMITS, assert_same_responses, get_score_matrix

REQUEST_COUNT = 400


@pytest.mark.parametrize(
    ("checkpoint_fixture", "target"),
    [
        ("student", "onnx"),
        ("student", "aoti"),
        ("teacher", "onnx"),
        ("sid_mlp_pp_checkpoint", "onnx"),
        ("item_student", "onnx"),
        ("lm_student_checkpoint", "onnx"),
    ],
)
def test_retrieval_response_is_batch_invariant(request, export_bundle, checkpoint_fixture, target):
    checkpoint = request.getfixturevalue(checkpoint_fixture)
    model = genrec_deploy.load(export_bundle(checkpoint, target, "--precision", "int8"))
    requests = generate_typical_requests(model, REQUEST_COUNT)

    batched_responses = model.predict(requests)
    unbatched_responses = [model.predict([model_request])[0] for model_request in requests]
    assert_same_responses(batched_responses, unbatched_responses, tolerance=1e-5)


def test_ranking_response_is_batch_invariant(ranker, export_bundle):
    model = genrec_deploy.load(export_bundle(ranker, "onnx", *RANKER_LIMITS, "--precision", "int8"))
    requests = generate_requests(model, [(index % 41, 1 + index % 3) for index in range(REQUEST_COUNT)])

    for request, batched_response in zip(requests, model.predict(requests), strict=True):
        (unbatched_response,) = model.predict([request])
        actual = get_score_matrix(batched_response)
        expected = get_score_matrix(unbatched_response)
        np.testing.assert_allclose(actual, expected, atol=1e-6, rtol=0)


def test_relu_is_folded_into_the_next_quantization(student, export_bundle):
    """A quantization needs an Abs node for its scale, unless a ReLU was folded into it."""
    bundle = export_bundle(student, "onnx", "--precision", "int8")
    node_counts = Counter(node.op_type for node in onnx.load(bundle / "search.onnx").graph.node)
    assert node_counts["QuantizeLinear"] - node_counts["Abs"] == 2  # one for each encoder layer
    assert node_counts["MatMulInteger"] == 0
