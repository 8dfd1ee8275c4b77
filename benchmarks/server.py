"""Start Triton Inference Server on loopback, and load-test it. `make server-test` creates its environment."""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.common import Row, format_rows, generate_mixed_requests
from genrec_deploy.artifacts.manifest import open_bundle
from genrec_deploy.core.schema import Json
from genrec_deploy.pipeline.triton.repository import ServerOptions, package_bundles
from genrec_deploy.runtime.loader import open_model
from genrec_deploy.runtime.registry import get_family

DEFAULT_ENVIRONMENT = Path(".venv-server")
CLIENT_SCRIPT = Path(__file__).with_name("server_clients.py")
HOST = "127.0.0.1"
PROTOCOLS = ("http", "grpc", "metrics")
REQUEST_COUNT = 1024  # the distinct requests that the clients draw from

MAX_READINESS_POLLS = 1200
READINESS_POLL_SECONDS = 0.1
READINESS_TIMEOUT_SECONDS = 5  # for one poll
SHUTDOWN_TIMEOUT_SECONDS = 40
CLIENT_TIMEOUT_SECONDS = 120  # in addition to the duration of the load

NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def run_server(repository: Path, environment: Path) -> Iterator[tuple[psutil.Process, dict[str, str]]]:
    """Serve the model repository during the block, and yield the server process and its address by protocol.

    `environment` is a virtual environment that has nvidia-pytriton, whose wheel contains the server.

    Raises:
        RuntimeError: The server did not become ready. The message has its log.
    """
    environment = environment.absolute()
    (server_directory,) = environment.glob("lib/*/site-packages/pytriton/tritonserver")
    # The wheel has a Python backend stub for each Python version, and installs none of them.
    stub_path = (
        server_directory / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    )
    shutil.copy(stub_path, server_directory / "backends/python")

    ports = _find_free_ports()
    command = [
        str(server_directory / "bin/tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={server_directory / 'backends'}",
    ]
    for protocol, port in ports.items():
        command += [f"--{protocol}-address={HOST}", f"--{protocol}-port={port}"]
    environment_variables = os.environ | {
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }

    with tempfile.TemporaryFile("w+") as log_file:
        process = subprocess.Popen(command, env=environment_variables, stdout=log_file, stderr=log_file)
        try:
            if not _wait_until_ready(process, ports["http"]):
                log_file.seek(0)
                raise RuntimeError(f"the server did not start:\n{log_file.read()}")
            yield psutil.Process(process.pid), {protocol: f"{HOST}:{port}" for protocol, port in ports.items()}
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(SHUTDOWN_TIMEOUT_SECONDS)
            process.kill()


def _find_free_ports() -> dict[str, int]:
    """Return a free port for each protocol. All sockets stay open until the end, so that the ports differ."""
    ports = {}
    with ExitStack() as stack:
        for protocol in PROTOCOLS:
            listener = stack.enter_context(socket.create_server((HOST, 0)))
            ports[protocol] = listener.getsockname()[1]
    return ports


def _wait_until_ready(process: subprocess.Popen[bytes], http_port: int) -> bool:
    """Poll the server's readiness endpoint. Return False if the server exits, or is not ready in time."""
    url = f"http://{HOST}:{http_port}/v2/health/ready"
    for _ in range(MAX_READINESS_POLLS):
        if process.poll() is not None:
            return False
        with suppress(OSError):
            if NO_PROXY_OPENER.open(url, timeout=READINESS_TIMEOUT_SECONDS).status == 200:
                return True
        time.sleep(READINESS_POLL_SECONDS)
    return False


def measure_server_load(
    bundle_paths: list[Path],
    environment: Path,
    client_count: int,
    seconds: float,
    threads: int | None,
    request_rate: float = 0,
) -> Iterator[Row]:
    """Serve all bundles from one server, load-test each in turn for `seconds`, and yield a row for each.

    Half of the clients use HTTP, and half use gRPC. `request_rate` is their total in requests per second; with 0, each
    sends a request as soon as it has its last response.

    A row has the output of server_clients.py, the server's "mean_batch" size, and the memory of the server and its
    model processes after a third of the time ("early_mb") and at the end ("late_mb").
    """
    with tempfile.TemporaryDirectory() as directory:
        repository = Path(directory, "repository")
        job_path = Path(directory, "job.json")
        model_names = [f"model{index}" for index in range(len(bundle_paths))]
        package_bundles(bundle_paths, repository, ServerOptions(threads=threads), model_names)
        with run_server(repository, environment) as (server, urls):
            for bundle_path, model_name in zip(bundle_paths, model_names, strict=True):
                job = {  # the fields of `server_clients.LoadJob`
                    "model_name": model_name,
                    "urls": urls,
                    "client_count": client_count,
                    "seconds": seconds,
                    "request_rate": request_rate,
                    **_build_expected_responses(bundle_path),
                }
                job_path.write_text(json.dumps(job))
                command = [environment / "bin/python", CLIENT_SCRIPT, repository, job_path]
                with subprocess.Popen(command, stdout=subprocess.PIPE) as clients:
                    time.sleep(seconds / 3)
                    early_megabytes = _measure_resident_megabytes(server)
                    client_output, _ = clients.communicate(timeout=seconds + CLIENT_TIMEOUT_SECONDS)
                yield {
                    "model": str(bundle_path),
                    **json.loads(client_output),
                    "mean_batch": _fetch_mean_batch_size(urls["http"], model_name),
                    "early_mb": early_megabytes,
                    "late_mb": _measure_resident_megabytes(server),
                }


def _build_expected_responses(bundle_path: Path) -> Json:
    """Return generated requests, the responses of the bundle in this process, and the tolerance of their scores."""
    bundle = open_bundle(bundle_path)
    model = open_model(bundle, 1)
    requests = generate_mixed_requests(model, REQUEST_COUNT)
    tolerance = get_family(bundle.manifest.family).serving.tolerances[bundle.manifest.precision]
    return {"requests": requests, "expected_responses": model.predict(requests), "tolerance": tolerance.worst}


def _fetch_mean_batch_size(http_address: str, model_name: str) -> float:
    response = NO_PROXY_OPENER.open(f"http://{http_address}/v2/models/{model_name}/stats")
    statistics = json.load(response)["model_stats"][0]
    return round(statistics["inference_count"] / statistics["execution_count"], 1)


def _measure_resident_megabytes(server: psutil.Process) -> int:
    processes = [server, *server.children(recursive=True)]
    return round(sum(process.memory_info().rss for process in processes) / 1e6)


def main() -> None:
    """Load-test the bundles on the command line. Exit with status 1 if any response is wrong or lost."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("bundles", type=Path, nargs="+", help="onnx bundles for a CPU")
    parser.add_argument(
        "--environment", type=Path, default=DEFAULT_ENVIRONMENT, help="the server's virtual environment"
    )
    parser.add_argument("--clients", type=int, default=16, help="concurrent clients, each with one request in flight")
    parser.add_argument("--seconds", type=float, default=60, help="the duration of the load on each bundle")
    parser.add_argument("--rate", type=float, default=0, help="requests per second, at random times; 0: back to back")
    parser.add_argument("--threads", type=int, help="the thread count of each model")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    args = parser.parse_args()
    rows = list(
        measure_server_load(args.bundles, args.environment, args.clients, args.seconds, args.threads, args.rate)
    )
    print(format_rows(rows, args.json))
    if any(row["wrong"] or row["lost"] for row in rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
