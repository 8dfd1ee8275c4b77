"""The contract of `load` and of a retrieval model's `predict`, in eager PyTorch and on each CPU target."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import genrec_deploy
from genrec_deploy import GateError, InputError
from tests.support import assert_same_responses, copy_and_modify_artifact

MAX_BATCH = 8  # as in `export_bundle`
REQUESTS = [{"history": [str(7 * index + offset) for offset in range(index % 9)]} for index in range(21)]


@pytest.fixture(scope="module", params=["student", "teacher"])
def checkpoint(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", params=["eager", "onnx", "aoti"])
def artifact(request, checkpoint, export_bundle):
    """`checkpoint` itself, or its bundle for a target."""
    return checkpoint if request.param == "eager" else export_bundle(checkpoint, request.param)


@pytest.fixture(scope="module")
def model(artifact):
    """The loaded `artifact`. It has one thread, because OpenMP's spin-waiting is very slow when the cores are busy."""
    return genrec_deploy.load(artifact, threads=1, max_batch=MAX_BATCH)


def test_response_matches_eager_in_any_batch(model, checkpoint):
    eager_model = genrec_deploy.load(checkpoint)
    expected = [eager_model.predict([request])[0] for request in REQUESTS]
    assert all(len(response["items"]) == 10 for response in expected)
    assert_same_responses([model.predict([request])[0] for request in REQUESTS], expected)
    assert_same_responses(model.predict(REQUESTS[:MAX_BATCH]), expected[:MAX_BATCH])
    assert_same_responses(model.predict(REQUESTS[::-1]), expected[::-1])  # split into several batches
    assert model.predict([]) == []


def test_unknown_items_are_skipped_and_reported(model):
    long_id = "x" * 999
    histories = [["007", 7, long_id, "007", "3"], ["missing"], ["1"]]
    responses = model.predict([{"history": history} for history in histories])
    assert [response["unknown"] for response in responses] == [["007", long_id], ["missing"], []]

    filtered_histories = [["7", "3"], [], ["1"]]
    expected = model.predict([{"history": history} for history in filtered_histories])
    assert_same_responses([response | {"unknown": []} for response in responses], expected)


def test_long_history_is_truncated_to_its_newest_known_items(model):
    """The models read 6 items."""
    history = list(range(100))
    expected, shorter_history_response = model.predict([{"history": history[-6:]}, {"history": history[-5:]}])
    assert_same_responses(model.predict([{"history": np.array(history)}]), [expected])
    assert_same_responses(model.predict([{"history": [*history, "new"]}]), [expected | {"unknown": ["new"]}])
    assert expected["scores"] != pytest.approx(shorter_history_response["scores"], abs=1e-4)


def test_exclude_seen_omits_items_of_the_untruncated_history(model):
    top_items = model.predict([{"history": ["5"]}], k=3)[0]["items"]
    history = [*top_items, *["5"] * 6]  # truncation removes `top_items` from the model's input
    unfiltered_items = model.predict([{"history": history}], k=50)[0]["items"]
    assert set(unfiltered_items[:10]) & set(top_items)

    actual_items = model.predict([{"history": history}], exclude_seen=True)[0]["items"]
    assert actual_items == [item for item in unfiltered_items if item not in history][:10]


@pytest.mark.parametrize(
    ("requests", "k", "message"),
    [
        ([{"history": []}], 51, "exceeds this model's beam width of 50"),
        ([{"history": []}], 0, "from 1 to 50"),
        ([{"history": []}], 2.0, "from 1 to 50"),
        ({"history": []}, 10, "takes a list of requests"),
        ([{"history": []}, {"histroy": []}], 10, "request 1: unknown field 'histroy'. Did you mean \"history\""),
        ([{}], 10, '"history" is missing'),
        ([["1"]], 10, "not a request"),
        ([{"history": "17"}], 10, "Give a list of item IDs"),
        ([{"history": [1.0]}], 10, "1.0 is not an ID"),
        ([{"history": [True]}], 10, "True is not an ID"),
        ([{"history": [None]}], 10, "None is not an ID"),
        ([{"history": [], "user": []}], 10, "is not an ID"),
    ],
)
def test_invalid_predict_arguments_are_rejected(model, requests, k, message):
    with pytest.raises(InputError, match=message):
        model.predict(requests, k)


def test_concurrent_first_calls_match_sequential_calls(artifact, model):
    """Eight threads start together on a newly loaded model, each with a different batch size."""
    thread_count = 8
    batches = [REQUESTS[index : 2 * index + 1] for index in range(thread_count)]
    expected_by_thread = [model.predict(batch) for batch in batches]
    new_model = genrec_deploy.load(artifact, threads=2)
    barrier = threading.Barrier(thread_count)

    def predict_repeatedly(batch):
        barrier.wait()
        return [new_model.predict(batch) for _ in range(10)]

    with ThreadPoolExecutor(thread_count) as pool:
        results_by_thread = list(pool.map(predict_repeatedly, batches))
    for results, expected in zip(results_by_thread, expected_by_thread, strict=True):
        for actual in results:
            assert_same_responses(actual, expected, tolerance=1e-5)


@pytest.mark.parametrize(
    ("target", "forbidden_modules"),
    [("onnx", {"torch", "duckdb", "filelock"}), ("aoti", {"torch._inductor.codecache", "duckdb"})],
)
def test_serving_imports_no_unneeded_modules(student, export_bundle, target, forbidden_modules):
    program = (
        "import sys, genrec_deploy; genrec_deploy.load(sys.argv[1]).predict([{'history': [1]}]); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, export_bundle(student, target)], text=True)
    imported_modules = set(output.split())
    assert "numpy" in imported_modules
    assert not forbidden_modules & imported_modules


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 20}, "exported with beam 50"),
        ({"device": "cuda"}, "exported with device cpu"),
        ({"threads": 0}, "threads is 0"),
        ({"beams": 20}, "beams: unknown key"),
    ],
)
def test_invalid_or_conflicting_load_options_are_rejected(bundle, options, message):
    with pytest.raises(InputError, match=message):
        genrec_deploy.load(bundle, **options)


def test_load_fails_if_outputs_differ_from_the_golden_outputs(bundle, tmp_path):
    def perturb_golden_score(directory, _manifest):
        path = directory / "answers.json"
        golden_outputs = json.loads(path.read_text())
        golden_outputs["responses"][-1]["scores"][0] += 0.001
        path.write_text(json.dumps(golden_outputs))

    modified_bundle = copy_and_modify_artifact(bundle, tmp_path / "copy", perturb_golden_score)
    with pytest.raises(GateError, match="outputs do not match eager PyTorch"):
        genrec_deploy.load(modified_bundle)


def test_oversized_or_deeply_nested_input_is_rejected(bundle):
    model = genrec_deploy.load(bundle)
    nested_list = []
    for _ in range(100_000):
        nested_list = [nested_list]
    for requests, message in (
        ([{"history": []}] * 1_000_001, "1,000,001 requests"),
        ([{"history": ["1"] * 1_000_001}], "1,000,001 items"),
        ([{"history": nested_list}], "is not an ID"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict(requests)
