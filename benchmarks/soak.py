"""A soak test of `genrec-deploy serve`: concurrent clients, invalid calls, and releases that switch meanwhile."""

import asyncio
import json
import random
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil

import genrec_deploy
from benchmarks.common import Row, generate_mixed_requests
from benchmarks.http_load import Connection, format_post, run_serve_command
from benchmarks.server import NO_PROXY_OPENER
from benchmarks.server_clients import MALFORMED_FRACTION, MALFORMED_REQUESTS, is_expected_response
from genrec_deploy.artifacts.manifest import read_manifest
from genrec_deploy.data.requests.parsing import MAX_REQUEST_BYTES

PREDICT_PATH = "/v1/models/current/predict"
REQUEST_COUNT = 256
OVERSIZED_FRACTION = 0.002
SCORE_TOLERANCE = 1e-4
SWITCH_POLL_SECONDS = 0.02
SWITCH_TIMEOUT_SECONDS = 60


class SoakTest:
    """Checks each response against the bundle that its header names, and counts the statuses."""

    def __init__(self, bundle_paths: Sequence[Path]) -> None:
        """Compute the expected responses of fp32 bundles, which must differ."""
        self.paths_by_hash = {read_manifest(path).sha256: path.resolve() for path in bundle_paths}
        models = {sha256: genrec_deploy.load(path, 1) for sha256, path in self.paths_by_hash.items()}
        self.requests = generate_mixed_requests(next(iter(models.values())), REQUEST_COUNT)
        self.expected_responses = {sha256: model.predict(self.requests) for sha256, model in models.items()}
        self.oversized_message = format_post(PREDICT_PATH, b" " * (MAX_REQUEST_BYTES + 1))
        self.status_counts: Counter[int] = Counter()
        self.wrong_count = 0
        self.served_hash = ""
        self.is_finished = False

    def run(self, client_count: int, seconds: float, switch_count: int) -> Row:
        """Return the outcome of the test. A lost response raises an exception.

        It takes longer than `seconds` if the server needs more time for `switch_count` releases.
        """
        with tempfile.TemporaryDirectory() as directory:
            link_path = Path(directory, "current")
            link_path.symlink_to(next(iter(self.paths_by_hash.values())))
            with run_serve_command(link_path, "--threads", 1) as (server, address):

                async def run_load() -> list[int]:
                    clients = [asyncio.create_task(self._run_client(address, seed)) for seed in range(client_count)]
                    megabytes = await self._switch_releases(server, link_path, seconds / switch_count, switch_count)
                    self.is_finished = True
                    await asyncio.gather(*clients)
                    return megabytes

                megabytes = asyncio.run(run_load())
                metrics = NO_PROXY_OPENER.open(f"http://{address}/metrics").read().decode()
        metric_counts = re.findall(r'genrec_deploy_calls_total{model="current",status="(\d+)"} (\S+)', metrics)
        return {
            "status_counts": dict(sorted(self.status_counts.items())),
            "metric_counts": {int(status): int(float(count)) for status, count in metric_counts},
            "wrong": self.wrong_count,
            "megabytes": megabytes,
        }

    async def _switch_releases(self, server: psutil.Process, link_path: Path, interval: float, count: int) -> list[int]:
        """Point the link at each bundle in turn, and return the server's memory after each switch."""
        hashes = list(self.paths_by_hash)
        megabytes = []
        for index in range(1, count + 1):
            sha256 = hashes[index % len(hashes)]
            new_link_path = link_path.with_name("next")
            new_link_path.symlink_to(self.paths_by_hash[sha256])
            new_link_path.replace(link_path)
            await asyncio.sleep(interval)
            async with asyncio.timeout(SWITCH_TIMEOUT_SECONDS):
                while self.served_hash != sha256:
                    await asyncio.sleep(SWITCH_POLL_SECONDS)
            megabytes.append(round(server.memory_info().rss / 1e6))
        return megabytes

    async def _run_client(self, address: str, seed: int) -> None:
        connection = await Connection.open(address)
        rng = random.Random(seed)
        is_first_call = True
        while not self.is_finished:
            index = rng.randrange(len(self.requests))
            if rng.random() < OVERSIZED_FRACTION or (is_first_call and seed == 0):
                expected_status, message = 413, self.oversized_message
            elif rng.random() < MALFORMED_FRACTION:
                expected_status, message = (
                    400,
                    format_post(PREDICT_PATH, {"requests": [rng.choice(MALFORMED_REQUESTS)]}),
                )
            else:
                expected_status, message = 200, format_post(PREDICT_PATH, {"requests": [self.requests[index]]})
            is_first_call = False

            response = await connection.send_request(message)
            self.status_counts[response.status] += 1
            if response.status != expected_status:
                self.wrong_count += 1
            elif response.status == 200:
                self.served_hash = response.headers["bundle-sha256"]
                (actual,) = json.loads(response.body)["responses"]
                expected = self.expected_responses[self.served_hash][index]
                self.wrong_count += not is_expected_response(actual, expected, SCORE_TOLERANCE)
        connection.writer.close()
