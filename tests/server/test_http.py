"""`genrec-deploy serve`, through its own loopback socket."""

import http.client
import json
import shutil
import signal
import socket
import subprocess
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import uvicorn

import genrec_deploy
from benchmarks.http_load import format_post, run_serve_command
from benchmarks.soak import SoakTest
from genrec_deploy.server import application, models
from genrec_deploy.server.metrics import ServerMetrics
from tests.support import ROOT, assert_same_responses, run_cli_expecting_error

TOKEN = "secret token"
PREDICT_PATH = "/v1/models/student/predict"
REQUESTS = [{"history": ["17", "4"], "id": "a"}, {"history": [], "k": 3, "exclude": ["1"]}]


def call_server(address, path, body=None, token=TOKEN, **options):
    """Return the status, and the body as JSON if it is JSON."""
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        payload = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, payload, headers, **options)
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("content-type") else text


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serve_in_thread(paths, load_model=genrec_deploy.load, max_queue=16):
    """Yield the address and the endpoints of a server in this process. It does not watch its paths."""
    metrics = ServerMetrics()
    endpoints = application.Endpoints(
        models.ModelStore(paths, load_model, metrics.record_reload), metrics, TOKEN, max_queue
    )
    server = uvicorn.Server(uvicorn.Config(application.build_application(endpoints), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield address, endpoints
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def student_link(bundle, tmp_path):
    (tmp_path / "student").symlink_to(bundle)
    return tmp_path / "student"


@pytest.fixture(scope="module")
def address(bundle, tmp_path_factory):
    link_path = tmp_path_factory.mktemp("server") / "student"
    link_path.symlink_to(bundle)
    with serve_in_thread([link_path]) as (address, _):
        yield address


@pytest.fixture(scope="module")
def ranker_bundle():
    return ROOT / "tests/formats/2/ranker-onnx"


def test_responses_equal_those_of_load(address, bundle):
    status, document = call_server(address, PREDICT_PATH, {"requests": REQUESTS})
    assert (status, document) == (200, {"responses": genrec_deploy.load(bundle).predict(REQUESTS)})
    assert call_server(address, PREDICT_PATH, {"requests": []}) == (200, {"responses": []})


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "message"),
    [
        (PREDICT_PATH, b"{", 400, "not JSON"),
        (PREDICT_PATH, b"\xff", 400, "not JSON"),
        pytest.param(PREDICT_PATH, b"[" * 100_000, 400, "not JSON", id="nested"),
        (PREDICT_PATH, REQUESTS, 400, 'Send {"requests"'),
        (PREDICT_PATH, {"requests": REQUESTS, "k": 5}, 400, "option inside each request"),
        (PREDICT_PATH, {"requests": [REQUESTS[0], {"histroy": []}]}, 400, "request 1: unknown field"),
        (PREDICT_PATH, {"requests": REQUESTS * 9}, 413, "18 requests, and the limit is 16"),
        ("/v1/models/studnet/predict", {"requests": []}, 404, 'Did you mean "student"'),
        ("/v1/recommend", {"requests": []}, 404, "one retrieval bundle and one ranker"),
        (PREDICT_PATH, None, 405, "Not Allowed"),
    ],
)
def test_invalid_call_gets_its_cause(address, path, body, expected_status, message):
    status, document = call_server(address, path, body)
    assert status == expected_status
    assert message in document["error"]


def test_body_without_a_length_is_limited_too(address):
    chunks = (b" " * (1 << 20) for _ in range(17))
    assert call_server(address, PREDICT_PATH, chunks, encode_chunked=True) == (
        413,
        {"error": "the body is over 16 MiB."},
    )


@pytest.mark.parametrize("token", [None, "wrong", "sécret"])
def test_only_the_probes_need_no_token(address, token):
    for path in (PREDICT_PATH, "/v1/models/other/predict", "/v1/recommend"):
        assert call_server(address, path, {"requests": REQUESTS}, token)[0] == 401
    statuses = [
        call_server(address, path, None, token)[0] for path in ("/metrics", "/openapi.json", "/health", "/ready")
    ]
    assert statuses == [401, 401, 200, 200]


def test_two_stages_match_the_recommender_and_the_openapi_document(student_link, ranker_bundle):
    requests = [{"history": {"item": ["17", "4"]}, "k": 3, "label_weights": {"purchase": 2}, "exclude_seen": True}]
    expected = genrec_deploy.Recommender(*map(genrec_deploy.load, (student_link, ranker_bundle))).predict(requests)
    with serve_in_thread([ranker_bundle, student_link]) as (address, _):
        assert call_server(address, "/v1/recommend", {"requests": requests}) == (200, {"responses": expected})
        paths = call_server(address, "/openapi.json")[1]["paths"]
        assert (
            'prefix_cache_lookups_total{model="ranker-onnx",outcome="miss"} 1.0' in call_server(address, "/metrics")[1]
        )

    for path, module in (
        (PREDICT_PATH, genrec_deploy.retrieval.inference.requests),
        ("/v1/models/ranker-onnx/predict", genrec_deploy.ranking.inference.requests),
        ("/v1/recommend", genrec_deploy.runtime.recommender),
    ):
        body_schema = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert body_schema["properties"]["requests"]["items"]["properties"].keys() == set(module.REQUEST_FIELDS)


class BlockingEchoModel:
    def __init__(self):
        self.may_return = threading.Event()
        self.batches = []

    def predict(self, requests):
        self.batches.append(requests)
        self.may_return.wait()
        if "fail" in requests:
            raise KeyError("a private history")
        return requests


def test_waiting_calls_share_a_batch_and_a_full_queue_gets_503(student_link, capsys):
    model = BlockingEchoModel()
    with (
        serve_in_thread([student_link], lambda _: model, max_queue=4) as (address, endpoints),
        ThreadPoolExecutor() as pool,
    ):
        try:
            futures = [pool.submit(call_server, address, PREDICT_PATH, {"requests": [0]})]
            wait_until(lambda: model.batches)
            futures += [
                pool.submit(call_server, address, PREDICT_PATH, {"requests": [value]}) for value in (1, 2, "fail")
            ]
            wait_until(lambda: endpoints.batchers["student"].pending_count == 4)
            assert call_server(address, PREDICT_PATH, {"requests": [9]})[0] == 503
            assert [call_server(address, path)[0] for path in ("/ready", "/health")] == [503, 200]
        finally:
            model.may_return.set()
        assert [future.result() for future in futures[:3]] == [(200, {"responses": [value]}) for value in range(3)]
        assert futures[3].result()[0] == 500
        assert set(model.batches[1]) == {1, 2, "fail"}
        metrics = call_server(address, "/metrics")[1]
        assert endpoints.pending_bytes == 0
    for status, count in ((200, 3), (500, 1), (503, 1)):
        assert f'genrec_deploy_calls_total{{model="student",status="{status}"}} {count}.0' in metrics
    assert "private" not in capsys.readouterr().err


def test_stalled_body_times_out_and_frees_its_bytes(student_link, monkeypatch):
    monkeypatch.setattr(application, "BODY_TIMEOUT_SECONDS", 0.05)
    with serve_in_thread([student_link]) as (address, endpoints):
        with closing(http.client.HTTPConnection(address)) as connection:
            connection.request("POST", PREDICT_PATH, b"{", {"Authorization": f"Bearer {TOKEN}", "Content-Length": "9"})
            assert connection.getresponse().status == 408
        assert endpoints.pending_bytes == 0


def test_release_that_fails_to_load_keeps_the_old_model(
    student_link, bundle, item_student, export_bundle, ranker_bundle
):
    outcomes = []
    store = models.ModelStore([student_link], genrec_deploy.load, lambda _, outcome: outcomes.append(outcome))
    old_model = store.get_model("student")
    new_bundle = export_bundle(item_student, "onnx")
    damaged_bundle = shutil.copytree(new_bundle, student_link.with_name("damaged"))
    (damaged_bundle / "answers.json").write_text("{}")

    for path in (damaged_bundle, ranker_bundle, item_student, student_link.with_name("missing"), bundle):
        student_link.unlink()
        student_link.symlink_to(path)
        store.reload_changed_bundles()
        store.reload_changed_bundles()
        assert store.get_model("student") is old_model
    student_link.unlink()
    student_link.symlink_to(new_bundle)
    store.reload_changed_bundles()
    assert outcomes == ["failure"] * 4 + ["success"]
    assert store.get_model("student").predictor.predict(REQUESTS) == genrec_deploy.load(new_bundle).predict(REQUESTS)


def test_replaced_model_is_freed_once_its_batch_ends(student_link, item_student, export_bundle):
    store = models.ModelStore([student_link], genrec_deploy.load, lambda *_: None)
    running_model = store.get_model("student").predictor
    reference = weakref.ref(running_model)
    student_link.unlink()
    student_link.symlink_to(export_bundle(item_student, "onnx"))
    store.reload_changed_bundles()
    del running_model
    store.reload_changed_bundles()
    assert reference() is None


def test_release_switches_lose_no_response(bundle, item_student, export_bundle):
    outcome = SoakTest([bundle, export_bundle(item_student, "onnx")]).run(client_count=16, seconds=1, switch_count=3)
    assert outcome["wrong"] == 0
    assert outcome["status_counts"].keys() == {200, 400, 413}
    assert outcome["metric_counts"] == outcome["status_counts"]


def test_sigterm_answers_the_call_in_progress_and_logs_no_history(student_link, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    with run_serve_command(student_link, "--token-file", tmp_path / "token", stderr=subprocess.PIPE) as (
        server,
        address,
    ):
        assert address.startswith("127.0.0.1:")
        assert call_server(address, PREDICT_PATH, {"requests": [{"history": "private"}]})[0] == 400
        assert call_server(address, PREDICT_PATH, {"requests": []}, token=None)[0] == 401
        message = format_post(PREDICT_PATH, {"requests": REQUESTS}).replace(
            b"Host:", f"Authorization: Bearer {TOKEN}\r\nHost:".encode()
        )
        host, port = address.split(":")
        with socket.create_connection((host, port)) as connection:
            connection.sendall(message[:-5])
            call_server(address, "/health")  # the server has now read the start of the call
            server.send_signal(signal.SIGTERM)

            def is_refusing_connections():
                with socket.socket() as probe:
                    return probe.connect_ex((host, int(port))) != 0

            wait_until(is_refusing_connections)
            connection.sendall(message[-5:])
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert_same_responses(json.load(response)["responses"], genrec_deploy.load(student_link).predict(REQUESTS))
        assert server.communicate(timeout=60) == ("", "")
        assert server.returncode == 0


def test_invalid_settings_fail_before_serving(student, student_link, monkeypatch):
    assert "is a checkpoint" in run_cli_expecting_error("serve", student, "--port", 0)
    assert "same directory name" in run_cli_expecting_error("serve", student_link, student_link, "--port", 0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "cannot listen" in run_cli_expecting_error("serve", student_link, "--port", listener.getsockname()[1])
    monkeypatch.setenv("GENREC_DEPLOY_TOKEN", " ")
    assert "must hold one line" in run_cli_expecting_error("serve", student_link, "--port", 0)
