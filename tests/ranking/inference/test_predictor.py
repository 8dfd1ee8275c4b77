"""Tests of a ranker's `predict`, `prefill` and `score` on each backend, and of the commands that call them."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import genrec_deploy
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from tests.support import RANKER_LIMITS, get_score_matrix, run_cli, run_cli_expecting_error

VALID_REQUEST = {"history": ["17", "4"], "candidates": ["9", "12"]}


@pytest.fixture(scope="module", params=["eager", "onnx", "aoti"])
def model(request, ranker, export_bundle):
    """`ranker` on each backend, with limits of 8 requests and 16 candidates per call."""
    if request.param == "eager":
        return genrec_deploy.load(ranker, max_batch=8, max_candidates=16)
    return genrec_deploy.load(export_bundle(ranker, request.param, *RANKER_LIMITS))


def select_candidates(request, indices):
    """Return a copy of `request` that has only the candidates at `indices`, in that order."""
    candidates = {name: [values[index] for index in indices] for name, values in request["candidates"].items()}
    return request | {"candidates": candidates}


def predict_scores(model, request):
    """Return the probabilities for a single request, with shape (labels, candidates)."""
    (response,) = model.predict([request])
    return get_score_matrix(response)


@pytest.mark.parametrize("event_count", [0, 1, 19, 40])
def test_scores_are_invariant_to_order_padding_batching_and_prefill(model, event_count):
    candidate_count = 37  # above `max_candidates`, so the request takes several calls
    (request,) = generate_requests(model, [(event_count, candidate_count)])
    all_indices = list(range(candidate_count))
    expected_scores = np.hstack([predict_scores(model, select_candidates(request, [index])) for index in all_indices])
    assert expected_scores.std(1).min() > 0.02

    other_requests = generate_requests(model, [(40, 16), (0, 1)] * 6, seed=1)
    context = model.prefill(request)
    for indices in (all_indices, [5, 3, 30, 3]):
        selected_request = select_candidates(request, indices)
        batched_response = model.predict([*other_requests[:3], selected_request, *other_requests[3:]])[3]
        single_response = model.predict([selected_request])[0]
        prefilled_response = model.score(context, selected_request["candidates"])
        for response in (single_response, batched_response, prefilled_response):
            assert response["items"] == selected_request["candidates"]["item"]
            np.testing.assert_allclose(get_score_matrix(response), expected_scores[:, indices], atol=1e-5)


def test_empty_input_gives_empty_output(model):
    empty_scores = {"click": [], "purchase": []}
    assert model.predict([VALID_REQUEST | {"candidates": []}, VALID_REQUEST])[0]["scores"] == empty_scores
    assert model.score(model.prefill({"history": []}), [])["scores"] == empty_scores
    assert model.predict([]) == []


def test_long_history_is_truncated_to_the_newest_events(model):
    history = [str(item) for item in range(90)]

    def predict_with_newest(event_count):
        return model.predict([VALID_REQUEST | {"history": history[-event_count:]}])

    predict_with_newest(90)  # the next two calls then both hit a bundle's prefix cache, and round alike
    assert predict_with_newest(90) == predict_with_newest(40)  # the preset's `history` is 40
    assert predict_with_newest(40) != predict_with_newest(39)


def test_model_and_context_are_thread_safe(model):
    requests = generate_requests(model, [(5 * index, 3 + index) for index in range(8)]) * 4
    context = model.prefill(VALID_REQUEST)

    def compute_scores(request):
        predicted_scores = predict_scores(model, request)
        prefilled_scores = get_score_matrix(model.score(context, request["candidates"]))
        return np.hstack([predicted_scores, prefilled_scores])

    with ThreadPoolExecutor(8) as pool:
        for actual, request in zip(pool.map(compute_scores, requests), requests, strict=True):
            np.testing.assert_allclose(actual, compute_scores(request), atol=1e-6)


def test_onnx_bundle_imports_neither_torch_nor_duckdb(ranker, export_bundle):
    bundle = export_bundle(ranker, "onnx", *RANKER_LIMITS)
    script = (
        f"import genrec_deploy, sys; genrec_deploy.load(sys.argv[1]).predict([{VALID_REQUEST}]); print(*sys.modules)"
    )
    imported_modules = subprocess.check_output([sys.executable, "-c", script, bundle], text=True).split()
    assert "onnxruntime" in imported_modules
    assert "torch" not in imported_modules
    assert "duckdb" not in imported_modules
    assert "pyarrow" not in imported_modules


def test_score_rejects_an_invalid_context(load_random_ranker):
    model = load_random_ranker()
    other_context = load_random_ranker(gate=False).prefill(VALID_REQUEST)
    with pytest.raises(genrec_deploy.InputError, match="from another model"):
        model.score(other_context, ["9"])
    with pytest.raises(genrec_deploy.InputError, match="not a context"):
        model.score(VALID_REQUEST, ["9"])


@pytest.fixture
def requests_path(tmp_path):
    """A JSON Lines file that contains `VALID_REQUEST`."""
    path = tmp_path / "requests.jsonl"
    path.write_text(json.dumps(VALID_REQUEST))
    return path


def test_predict_command_matches_the_python_api(ranker, requests_path):
    actual = run_cli("predict", ranker, "--requests", requests_path).json()
    (expected,) = genrec_deploy.load(ranker).predict([VALID_REQUEST])
    assert actual == expected


def test_commands_reject_retrieval_options(ranker, requests_path, tmp_path):
    message = run_cli_expecting_error("predict", ranker, "--requests", requests_path, "-k", 3)
    assert "no option k" in message
    message = run_cli_expecting_error("export", ranker, "--target", "onnx", "--beam", 5, "-o", tmp_path / "bundle")
    assert "beam: unknown key" in message


def test_inspect_lists_the_labels(ranker):
    assert "labels: click, purchase" in run_cli("inspect", ranker).stdout
