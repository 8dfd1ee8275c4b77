"""Request generation, timing and output formatting for all benchmarks."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genrec_deploy.core.schema import Json
from genrec_deploy.core.text_blocks import TextTable
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.inference.predictor import Ranker
from genrec_deploy.retrieval.evaluation.parity_cases import generate_typical_requests
from genrec_deploy.verify.timing import TimedCall, compute_speedup, time_interleaved

REQUEST_POOL_SIZE = 2000  # the requests from which timed batches are sampled
MAX_MIXED_CANDIDATES = 256

Row = dict[str, Any]  # one row of a table, by column name


def compare_latencies(
    calls: Mapping[str, TimedCall], baseline_name: str, inputs: Sequence[Any], seconds: float, **extra_columns: Any
) -> Iterator[Row]:
    """Time `calls` interleaved on `inputs`, for about `seconds` each, and yield a row for each call.

    A row has "model", `extra_columns`, "p50_ms", "p99_ms", and the "speedup" over the call `baseline_name`.
    """
    rounds_by_name = time_interleaved(calls, inputs, seconds)
    for name, rounds in rounds_by_name.items():
        durations_ms = np.concatenate(rounds) * 1e3
        p50_ms, p99_ms = np.percentile(durations_ms, [50, 99]).round(2).tolist()
        speedup = compute_speedup(rounds, rounds_by_name[baseline_name])
        yield {"model": name, **extra_columns, "p50_ms": p50_ms, "p99_ms": p99_ms, "speedup": round(speedup, 2)}


def generate_mixed_requests(model: Any, count: int) -> list[Json]:
    """Return `count` seeded requests of mixed sizes for a retriever or a ranker.

    A ranker's history lengths and candidate counts are uniformly distributed, so that few requests repeat a shape.
    """
    if not isinstance(model, Ranker):
        return generate_typical_requests(model, count)
    min_sizes = (0, 1)  # events, candidates
    max_sizes = (model.config.sort.history, min(MAX_MIXED_CANDIDATES, model.limits.max_candidates))
    sizes = np.random.default_rng(0).integers(min_sizes, max_sizes, (count, 2), endpoint=True)
    return generate_requests(model, sizes.tolist())


def format_rows(rows: list[Row], as_json: bool = False) -> str:
    """Return `rows`, which all have the same keys, as an aligned text table or as JSON."""
    if as_json:
        return json.dumps(rows)
    table = TextTable(header=list(rows[0]), rows=[list(row.values()) for row in rows])
    return "\n".join(table.format_lines())
