"""Starts `genrec-deploy serve` on loopback, and generates HTTP load with little CPU time of its own."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import psutil

P99_LIMIT_SECONDS = 0.08  # the latency limit of MLPerf Inference's DLRMv3
CONNECTION_COUNT = 256  # enough that a request never waits for one within that limit
RATE_SEARCH_STEP_COUNT = 5


class HttpResponse(NamedTuple):
    """A response. The header names are in lower case."""

    status: int
    headers: dict[str, str]
    body: bytes


@contextmanager
def run_serve_command(
    *arguments: object, python: object = sys.executable, **popen_options: Any
) -> Iterator[tuple[psutil.Popen, str]]:
    """Run `serve` on a free port during the block, and yield its process and its address, as HOST:PORT."""
    command = [str(python), "-m", "genrec_deploy", "serve", *map(str, arguments), "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options) as process:
        try:
            announcement = process.stdout.readline()
            if not announcement:
                raise RuntimeError(f"the server exited with code {process.wait()}.")
            yield process, announcement.strip().rpartition("http://")[2]
        finally:
            if process.poll() is None:
                process.kill()


def format_post(path: str, document: object) -> bytes:
    """Return an entire HTTP request whose body is `document` as JSON, or as it is if it is bytes."""
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


class Connection(NamedTuple):
    """A persistent connection to a server whose responses have a Content-Length."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def open(cls, address: str) -> "Connection":
        """Connect to HOST:PORT."""
        host, _, port = address.rpartition(":")
        return cls(*await asyncio.open_connection(host, int(port)))

    async def send_request(self, message: bytes) -> HttpResponse:
        """Send a result of `format_post`, and return the response."""
        self.writer.write(message)
        status_line, *header_lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().lower().split("\r\n")
        headers = dict(line.split(": ", 1) for line in header_lines)
        body = await self.reader.readexactly(int(headers["content-length"]))
        return HttpResponse(int(status_line.split()[1]), headers, body)


async def _measure_latencies(address: str, messages: Sequence[bytes], rate: float, seconds: float) -> list[float]:
    """Send `messages` at random times, or back to back if `rate` is infinite. A failed call's latency is infinite.

    Latency counts from the scheduled time. Otherwise a stall would delay the next requests, and so hide itself.
    """
    connections = [await Connection.open(address) for _ in range(CONNECTION_COUNT)]
    rng = np.random.default_rng(0)
    latencies = []
    next_time = start = time.perf_counter()

    async def run_client(connection: Connection) -> None:
        nonlocal next_time
        while time.perf_counter() < start + seconds:
            next_time += rng.exponential(1 / rate)
            scheduled_time = next_time
            await asyncio.sleep(scheduled_time - time.perf_counter())
            response = await connection.send_request(messages[int(rng.integers(len(messages)))])
            latencies.append(time.perf_counter() - scheduled_time if response.status == 200 else np.inf)
        connection.writer.close()

    await asyncio.gather(*map(run_client, connections))
    return latencies


def find_max_rate(address: str, messages: Sequence[bytes], seconds: float) -> float:
    """Return the highest rate of random arrivals, per second, at which the p99 latency is within the limit.

    It bisects between 0 and the saturated throughput, with a load of `seconds` for each step.
    """
    start = time.perf_counter()
    response_count = len(asyncio.run(_measure_latencies(address, messages, np.inf, seconds)))
    passing_rate, failing_rate = 0.0, response_count / (time.perf_counter() - start)
    for _ in range(RATE_SEARCH_STEP_COUNT):
        rate = (passing_rate + failing_rate) / 2
        latencies = asyncio.run(_measure_latencies(address, messages, rate, seconds))
        if np.percentile(latencies, 99, method="higher") <= P99_LIMIT_SECONDS:
            passing_rate = rate
        else:
            failing_rate = rate
    return passing_rate
