"""Builds a ranker's training task on a generated log, and measures its share of the matmul peak."""

import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import Row
from benchmarks.sections.models import write_long_history_log
from genrec_deploy.core import devices
from genrec_deploy.data.impression_spec import read_impression_spec
from genrec_deploy.data.impressions import read_impressions
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.config import RankingConfig
from genrec_deploy.ranking.data.encoded_log import EncodedLog
from genrec_deploy.ranking.data.feature_fitting import fit_tables
from genrec_deploy.ranking.data.splits import select_split
from genrec_deploy.ranking.modeling.sort import Sort
from genrec_deploy.ranking.presets import RankerPreset
from genrec_deploy.ranking.training.id_dropout import IdDropout
from genrec_deploy.ranking.training.item_table import fill_item_table
from genrec_deploy.ranking.training.tasks import RankingTask
from genrec_deploy.training.config import RunOptions
from genrec_deploy.training.matmul_benchmark import measure_matmul_gflops
from genrec_deploy.training.optimizer import Optimizer
from genrec_deploy.training.sharded_table import ShardedTable

CANDIDATE_COUNT = 128
WARM_UP_STEP_COUNT = 3  # the first compiles the kernels
TIMED_STEP_COUNT = 10
TARGET_PEAK_FRACTION = 0.45  # twice the 22% that the SORT paper reports for its base model


def build_ranking_task(
    directory: Path, preset: RankerPreset, batch_size: int, candidate_count: int, device: devices.Device
) -> tuple[RankingTask, np.ndarray]:
    """Return the task of a random ranker whose item table is frozen, and a batch of requests with full histories."""
    history = preset.model.history
    # The first requests fill the history. Twice the minimum leaves a full batch after the validation split is removed.
    request_count = 2 * (history // candidate_count + batch_size)
    spec_path = write_long_history_log(directory, 1, request_count, candidate_count)
    log = read_impressions(read_impression_spec(DataSource(spec_path)), with_test=False)
    tables, running_rates = fit_tables(log, preset.inputs)
    samples = select_split(EncodedLog(log, tables, history), "training", None, running_rates)

    torch.manual_seed(0)
    model = Sort(RankingConfig(sort=preset.model, inputs=tables.schema), with_item_table=False).to(device)
    item_table = ShardedTable(tables.schema.item_row_count, preset.model.item_width, device)
    fill_item_table(item_table, 0, model.items)
    item_table.frozen_row_count = item_table.row_count
    label_weights = torch.ones(len(tables.schema.labels), device=device)
    task = RankingTask(model, item_table, samples, label_weights, device, IdDropout(samples, preset.inputs))
    return task, np.flatnonzero(samples.history_lengths == history)[:batch_size]


def measure_peak_fraction(directory: Path, preset: RankerPreset, device: devices.Device) -> Row:
    """Time entire optimizer steps at the preset's batch size, including the assembly of each batch on the host."""
    config = preset.training.apply_run_options(RunOptions(device))
    task, batch = build_ranking_task(directory, preset, config.batch_size, CANDIDATE_COUNT, device)
    optimizer = Optimizer(task.model.train(), task, config, device)

    def time_steps(step_count: int) -> float:
        start = time.perf_counter()
        losses = [optimizer.step(batch, config.warmup) for _ in range(step_count)]
        if not torch.stack(losses).isfinite().all():  # also waits for a GPU
            raise RuntimeError("the training loss is not finite.")
        return time.perf_counter() - start

    warm_up_seconds = time_steps(WARM_UP_STEP_COUNT)
    step_seconds = time_steps(TIMED_STEP_COUNT) / TIMED_STEP_COUNT
    gflops = float(task.count_flops(batch)) / step_seconds / 1e9
    peak_gflops = measure_matmul_gflops(device)
    return {
        "batch": len(batch),
        "warm_up_s": round(warm_up_seconds, 1),
        "step_ms": round(step_seconds * 1e3, 1),
        "gflops": round(gflops, 1),
        "peak_gflops": round(peak_gflops, 1),
        "peak_fraction": round(gflops / peak_gflops, 3),
        "target": TARGET_PEAK_FRACTION,
    }
