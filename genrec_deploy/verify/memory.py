"""Measures a model's peak memory in a subprocess, because `verify`'s process holds both models and their libraries.

This module is also that subprocess. It reads a `_MemoryJob` as JSON from standard input, and prints a JSON list of the
peak after each batch.
"""

import dataclasses
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from genrec_deploy.artifacts.manifest import Bundle, Checkpoint, open_artifact, open_bundle
from genrec_deploy.core.devices import Device
from genrec_deploy.core.errors import MachineError
from genrec_deploy.core.schema import Json, encode_json
from genrec_deploy.runtime.loader import load_bundle_unchecked
from genrec_deploy.runtime.reference import open_factory
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.verify.latency import Workload
from genrec_deploy.verify.schema import LatencyGate

# The source of the peak resident memory. The peak from `getrusage` is unusable: a subprocess inherits its parent's.
PROCESS_STATUS_PATH = Path("/proc/self/status")


@dataclasses.dataclass(frozen=True)
class _MemoryJob:
    """The input of the subprocess."""

    artifact_path: str  # the bundle or checkpoint to measure, or the factory that the user named
    bundle_directory: str  # the bundle that sets the device, and a checkpoint's precision, limits and catalog
    threads: int
    batches: list[list[Json]]
    predict_options: Json
    import_paths: list[str]  # the parent's `sys.path`, on which it found the factory


def add_peak_memory(latency: LatencyGate, bundle: Bundle, checkpoint: Checkpoint, workload: Workload) -> LatencyGate:
    """Run each model in a subprocess, and return a copy of `latency` with `peak_memory_mb` at each batch size."""
    first_batches = [batches[0] for batches in workload.batches.values()]
    bundle_peaks = measure_peak_megabytes(bundle, bundle, latency.threads, first_batches, workload.predict_options)
    eager_peaks = measure_peak_megabytes(checkpoint, bundle, latency.threads, first_batches, workload.predict_options)
    comparisons = []
    for comparison, bundle_peak, eager_peak in zip(latency.batches, bundle_peaks, eager_peaks, strict=True):
        timings = {
            "bundle": comparison.bundle.model_copy(update={"peak_memory_mb": bundle_peak}),
            "eager": comparison.eager.model_copy(update={"peak_memory_mb": eager_peak}),
        }
        comparisons.append(comparison.model_copy(update=timings))
    return latency.model_copy(update={"batches": comparisons})


def measure_peak_megabytes(
    artifact: Checkpoint | Bundle, bundle: Bundle, threads: int, batches: list[list[Json]], predict_options: Json
) -> list[float | None]:
    """Run `batches` in order in a process that loads only `artifact`, and return its peak memory after each one.

    A checkpoint runs with the device, precision and limits of `bundle`. On a CPU, every peak is None if the operating
    system has no `PROCESS_STATUS_PATH`.

    Raises:
        MachineError: The subprocess failed.
    """
    if bundle.manifest.device == "cpu" and not PROCESS_STATUS_PATH.exists():
        return [None] * len(batches)
    is_factory = isinstance(artifact, Checkpoint) and get_family(artifact.manifest.family).factory
    artifact_path = artifact.path if is_factory else artifact.directory
    import_paths = [str(path) for path in sys.path]
    job = _MemoryJob(str(artifact_path), str(bundle.directory), threads, batches, predict_options, import_paths)
    command = [sys.executable, "-m", __name__]
    process = subprocess.run(command, input=encode_json(dataclasses.asdict(job)), capture_output=True, text=True)
    if process.returncode:
        raise MachineError(f"the process that measures the memory of {artifact.path} failed:\n{process.stderr}".strip())
    return json.loads(process.stdout.splitlines()[-1])


def _run_job(job: _MemoryJob) -> list[float]:
    """Load the job's artifact in this process, and return the peak memory in MB after each batch."""
    sys.path[:] = job.import_paths
    artifact = open_factory(Path(job.artifact_path)) or open_artifact(Path(job.artifact_path))
    bundle = open_bundle(Path(job.bundle_directory))
    manifest = bundle.manifest
    read_peak_bytes = _create_memory_reader(manifest.device)
    if isinstance(artifact, Bundle):
        model = load_bundle_unchecked(artifact, job.threads)
    else:
        model = get_family(manifest.family).serving.load_eager_model(
            artifact, manifest.limits, manifest.device, manifest.precision, job.threads, bundle
        )
    peaks_mb = []
    for batch in job.batches:
        model.predict(batch, **job.predict_options)
        peaks_mb.append(round(read_peak_bytes() / 1e6, 1))
    return peaks_mb


def _create_memory_reader(device: Device) -> Callable[[], int]:
    """Return a function that reads the peak memory in bytes.

    On a GPU it reads what the driver has allocated since this call. That is the peak, because each library's caching
    allocator keeps the memory that it once needed.
    """
    if device == "cpu":
        return _read_peak_resident_bytes
    import torch

    initial_free_bytes = torch.cuda.mem_get_info()[0]
    return lambda: initial_free_bytes - torch.cuda.mem_get_info()[0]


def _read_peak_resident_bytes() -> int:
    kibibytes = re.findall(r"VmHWM:\s*(\d+) kB", PROCESS_STATUS_PATH.read_text())[0]
    return int(kibibytes) * 1024


if __name__ == "__main__":
    print(json.dumps(_run_job(_MemoryJob(**json.load(sys.stdin)))))
