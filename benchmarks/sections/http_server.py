"""`genrec-deploy serve`: its highest request rate beside Triton Inference Server's, and a soak test."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import genrec_deploy
from benchmarks import server
from benchmarks.common import REQUEST_POOL_SIZE, Row, generate_mixed_requests
from benchmarks.http_load import find_max_rate, format_post, run_serve_command
from benchmarks.sections import load, models
from benchmarks.soak import SoakTest
from benchmarks.workspace import Workspace
from genrec_deploy import api

RATE_STEP_SECONDS = 5
SOAK_SECONDS = 60
SOAK_SWITCH_COUNT = 10


def _format_triton_call(request: object) -> bytes:
    tensor = {"name": "request", "shape": [1, 1], "datatype": "BYTES", "data": [json.dumps(request)]}
    return format_post("/v2/models/model/infer", {"inputs": [tensor]})


def measure_max_rates(workspace: Workspace) -> Iterator[Row]:
    """Yield each server's highest request rate within the p99 limit, with the same client and thread count."""
    environment = load.get_server_environment()
    student = Path(models.init_random_student(workspace))
    checkpoints = {
        "`sid-mlp`": str(student),
        "`sid-mlp-item`": str(student.with_name("item-student")),
        "`sort-small`": models.init_random_ranker(workspace, "sort-small"),
    }
    for label, checkpoint in checkpoints.items():
        bundle_path = workspace.export_bundle(checkpoint)
        requests = generate_mixed_requests(genrec_deploy.load(bundle_path, 1), REQUEST_POOL_SIZE)
        with run_serve_command(bundle_path, "--threads", load.SERVER_THREAD_COUNT) as (_, address):
            path = f"/v1/models/{bundle_path.name}/predict"
            messages = [format_post(path, {"requests": [request]}) for request in requests]
            serve_rate = find_max_rate(address, messages, RATE_STEP_SECONDS)
        with tempfile.TemporaryDirectory() as directory:
            repository = Path(directory, "repository")
            api.package_bundles([bundle_path], output=repository, name=["model"], threads=load.SERVER_THREAD_COUNT)
            with server.run_server(repository, environment) as (_, addresses):
                messages = list(map(_format_triton_call, requests))
                triton_rate = find_max_rate(addresses["http"], messages, RATE_STEP_SECONDS)
        yield {"Requests/s": label, "`serve`": f"{serve_rate:,.0f}", "Triton": f"{triton_rate:,.0f}"}


def run_soak_test(workspace: Workspace) -> Iterator[Row]:
    """Yield the outcome of a minute of load, during which the release switches between two students."""
    student = Path(models.init_random_student(workspace))
    bundle_paths = [workspace.export_bundle(str(student.with_name(name))) for name in ("student", "item-student")]
    outcome = SoakTest(bundle_paths).run(load.SERVER_CLIENT_COUNT, SOAK_SECONDS, SOAK_SWITCH_COUNT)
    yield {
        "Calls by status": "; ".join(f"{status}: {count:,}" for status, count in outcome["status_counts"].items()),
        "Wrong": outcome["wrong"],
        "Metrics agree": "yes" if outcome["metric_counts"] == outcome["status_counts"] else "no",
        "Memory after each switch, MB": ", ".join(map(str, outcome["megabytes"])),
    }
