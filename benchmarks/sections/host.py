"""The host's time in a `predict` call on a GPU: from requests to the graph's inputs, and from its outputs to responses.

It needs no GPU. The predictor takes its CUDA path, with a runner that does only the host's part of a replay.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.common import Row, generate_mixed_requests
from benchmarks.sections import models
from benchmarks.workspace import Workspace
from genrec_deploy.artifacts.manifest import Bundle, open_bundle
from genrec_deploy.core.graph import Runner, Signature
from genrec_deploy.core.schema import Json
from genrec_deploy.ranking.evaluation.parity_cases import generate_typical_requests
from genrec_deploy.ranking.inference.predictor import Ranker
from genrec_deploy.runtime.loader import build_model, load_runners
from genrec_deploy.verify.timing import time_interleaved

TIMING_SECONDS = 1
BATCH_SIZE = 32

# By column title, the function that converts a list of numeric IDs to that form.
INPUT_FORMS: dict[str, Callable[[list[str]], Any]] = {
    "Lists of strings": lambda ids: [str(int(item)) for item in ids],  # new objects, as a JSON parser returns
    "Lists of integers": lambda ids: list(map(int, ids)),
    "Integer arrays": lambda ids: np.array(ids, np.int64),
    "Arrow integers": lambda ids: pa.array(map(int, ids), pa.int64()),
    "Arrow strings": lambda ids: pa.array(ids, pa.string()),
}


class HostCopyRunner:
    """Implements `Runner` with the host copies of a CUDA graph's replay. `runner` runs once for each input shape."""

    def __init__(self, signature: Signature, runner: Runner) -> None:
        self.runner = runner
        self.host_input_indices = [index for index, spec in enumerate(signature.inputs.values()) if not spec.resident]
        self.buffers_by_shapes: dict[Any, tuple[list[np.ndarray], Sequence[np.ndarray]]] = {}

    def to_device(self, array: np.ndarray) -> Any:
        return self.runner.to_device(array)

    def run(self, inputs: Sequence[Any], output_count: int | None = None) -> list[np.ndarray]:
        arrays = [inputs[index] for index in self.host_input_indices]
        shapes = tuple([array.shape for array in arrays])
        if shapes not in self.buffers_by_shapes:
            self.buffers_by_shapes[shapes] = list(map(np.empty_like, arrays)), self.runner.run(inputs, output_count)
        input_buffers, output_buffers = self.buffers_by_shapes[shapes]
        for input_buffer, array in zip(input_buffers, arrays, strict=True):
            input_buffer[...] = array
        return [output_buffer.copy() for output_buffer in output_buffers]


def time_host(bundle_path: Path, threads: int, seconds: float) -> Row:
    """Return the median host time of one batch in each of `INPUT_FORMS`, for a CPU bundle with numeric item IDs."""
    bundle = open_bundle(bundle_path)
    graphs = bundle.manifest.graphs
    runners = {name: HostCopyRunner(graphs[name], runner) for name, runner in load_runners(bundle, threads).items()}
    cuda_manifest = bundle.manifest.model_copy(update={"device": "cuda"})
    model = build_model(Bundle(bundle.path, cuda_manifest, bundle.snapshot), runners)

    requests: list[Json]
    if isinstance(model, Ranker):
        requests = [
            {field: request[field]["item"] for field in ("history", "candidates")}
            for request in generate_typical_requests(model, BATCH_SIZE)
        ]
    else:
        requests = generate_mixed_requests(model, BATCH_SIZE)
    batches = {
        title: [{field: convert_ids(ids) for field, ids in request.items()} for request in requests]
        for title, convert_ids in INPUT_FORMS.items()
    }
    calls = {title: lambda _, batch=batch: model.predict(batch) for title, batch in batches.items()}
    rounds_by_title = time_interleaved(calls, [None], seconds)
    return {title: f"{np.median(np.concatenate(rounds)) * 1e3:.2f} ms" for title, rounds in rounds_by_title.items()}


def time_input_forms(workspace: Workspace) -> Iterator[Row]:
    """Yield the host time of a batch of sort-base and of a batch of the student, for each form of the item IDs."""
    checkpoints = {
        "`sort-base`, 1,024 events and 128 candidates": models.init_random_ranker(workspace, "sort-base", 1024),
        "student, histories of mixed lengths": models.init_random_student(workspace),
    }
    for label, checkpoint in checkpoints.items():
        times = time_host(workspace.export_bundle(checkpoint), workspace.threads, TIMING_SECONDS)
        yield {f"{BATCH_SIZE} requests": label, **times}
