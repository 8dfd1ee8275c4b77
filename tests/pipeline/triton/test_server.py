"""Packaged bundles in a real Triton Inference Server. `make server-test` installs the server, and runs these tests."""

import json
import subprocess

import pytest

import genrec_deploy
from benchmarks.common import format_rows
from benchmarks.server import NO_PROXY_OPENER, measure_server_load, run_server
from tests.support import RANKER_LIMITS, assert_same_responses, run_cli

UNSAFE_ITEM_ID = 'a"b <script>é'


@pytest.fixture(scope="session", autouse=True)
def server_environment(pytestconfig):
    """The virtual environment that has the server."""
    environment = pytestconfig.getoption("server")
    if environment is None:
        pytest.skip("it needs --server")
    return environment


def test_concurrent_clients_get_the_responses_of_load_despite_malformed_requests(
    server_environment, bundle, ranker, export_bundle
):
    bundles = [bundle, export_bundle(ranker, "onnx", *RANKER_LIMITS)]
    rows = list(measure_server_load(bundles, server_environment, client_count=16, seconds=60, threads=1))
    print(f"\n{format_rows(rows)}")
    for row in rows:
        assert row["wrong"] == 0
        assert row["lost"] == 0
        assert 0 < row["refused"] < row["answered"]
        assert row["mean_batch"] > 1


def test_client_calls_the_latest_version_or_the_requested_one(server_environment, bundle, data_directory, tmp_path):
    catalog = json.loads((data_directory / "catalog.json").read_text())
    catalog_path = tmp_path / "items.json"
    catalog_path.write_text(json.dumps({UNSAFE_ITEM_ID: [0, 0, 0, 0]} | catalog))
    updated_bundle = tmp_path / "updated"
    run_cli("catalog", bundle, "--catalog", catalog_path, "-o", updated_bundle)
    repository = tmp_path / "repository"
    for bundle_path in (bundle, updated_bundle):
        run_cli("package", bundle_path, "--name", "items", "-o", repository)

    def run_client(request, *options):
        command = [server_environment / "bin/python", repository / "client.py", "items", *options]
        return subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)

    request = {"history": [UNSAFE_ITEM_ID, "007", 17]}
    predict_options = {"k": 3, "exclude_seen": True}
    with run_server(repository, server_environment) as (_, urls):
        for protocol_options in (["--url", urls["http"]], ["--grpc", "--url", urls["grpc"]]):
            for bundle_path, version_options in ((updated_bundle, []), (bundle, ["--version", "1"])):
                process = run_client(request | predict_options, *protocol_options, *version_options)
                expected = genrec_deploy.load(bundle_path).predict([request], **predict_options)
                assert_same_responses([json.loads(process.stdout)], expected)
            assert 'Did you mean "history"' in run_client({"histroy": []}, *protocol_options).stderr
        metrics = NO_PROXY_OPENER.open(f"http://{urls['metrics']}/metrics").read().decode()
    assert 'genrec_deploy_calls_total{model="items",status="400"} 2' in metrics
    assert 'genrec_deploy_calls_total{model="items",status="200"} 6' in metrics  # with a warmup for each version
