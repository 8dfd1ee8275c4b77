"""The cost of a ranker's item table in training, and the size of its bundles."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import pretrain_table
from benchmarks.common import Row, compare_latencies
from benchmarks.sections.models import init_random_ranker
from benchmarks.sections.scale import LARGE_ITEM_COUNT, LOAD_SCRIPT
from benchmarks.workspace import Workspace
from genrec_deploy.core import devices
from genrec_deploy.training.optimizer import Optimizer

ITEM_COUNTS = (100_000, LARGE_ITEM_COUNT)
TIMING_SECONDS = 10
TINY_ITEM_COUNT = 1000


def time_pretraining_steps(workspace: Workspace) -> Iterator[Row]:
    """Yield the time of an entire pre-training step with each of `ITEM_COUNTS`, interleaved."""
    devices.set_thread_count(workspace.threads)
    calls = {}
    for item_count in ITEM_COUNTS:
        task = pretrain_table.build_pretraining_task(item_count)
        optimizer = Optimizer(task.model, task, task.config.training, "cpu")
        calls[f"{item_count:,}"] = partial(_run_step, optimizer)
    batches = list(task.samples.make_batches(task.config.training.batch_size, np.random.default_rng(0)))
    for row in compare_latencies(calls, next(iter(calls)), batches, TIMING_SECONDS):
        yield {"Items": row["model"], "Step": f"{row['p50_ms']:.0f} ms", "Relative time": f"{1 / row['speedup']:.2f}"}


def _run_step(optimizer: Optimizer, batch: np.ndarray) -> None:
    optimizer.task.begin_batch(int(batch[0]))
    optimizer.step(batch, 0.5)


def measure_table_memory(workspace: Workspace) -> Iterator[Row]:
    """Yield each process's peak memory with a large table, less its peak with a tiny one."""
    single_process_bytes = None
    for process_count in (1, 2):
        tiny_peaks = _measure_peaks(workspace, TINY_ITEM_COUNT, process_count)
        large_peaks = _measure_peaks(workspace, LARGE_ITEM_COUNT, process_count)
        for rank, (tiny_bytes, large_bytes) in enumerate(zip(tiny_peaks, large_peaks, strict=True)):
            table_bytes = large_bytes - tiny_bytes
            single_process_bytes = single_process_bytes or table_bytes
            yield {
                "Process": f"{rank + 1} of {process_count}",
                "Peak memory": f"{large_bytes / 1e9:.2f} GB",
                "Due to the table": f"{table_bytes / 1e9:.2f} GB",
                "Of one process's": f"{table_bytes / single_process_bytes:.0%}",
            }


def _measure_peaks(workspace: Workspace, item_count: int, process_count: int) -> list[int]:
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", process_count)
    with tempfile.TemporaryDirectory(dir=workspace.directory) as directory:
        workspace.run_python(*launcher, "-m", pretrain_table.__name__, item_count, directory)
        return [int(Path(directory, f"{rank}.peak").read_text()) for rank in range(process_count)]


def measure_bundle_sizes(workspace: Workspace) -> Iterator[Row]:
    """Yield the size of sort-base's checkpoint and of its fp32 bundles, and the cost of loading each bundle."""
    checkpoint = init_random_ranker(workspace)
    yield {
        "`sort-base`": "checkpoint",
        "Size": f"{workspace.run_cli('inspect', checkpoint).result['megabytes']:.0f} MB",
    }
    for target in ("onnx", "aoti"):
        bundle = workspace.measure_export(checkpoint, target).result
        load_job = workspace.run_python("-c", LOAD_SCRIPT, bundle["path"])
        load_cost = {f"`load`: {name.lower()}": cell for name, cell in load_job.format_cost().items()}
        yield {"`sort-base`": f"`{target}` bundle", "Size": f"{bundle['megabytes']:.0f} MB", **load_cost}
