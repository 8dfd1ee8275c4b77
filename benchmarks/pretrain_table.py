"""Pre-train a generated item table, save it and collect it: `python -m benchmarks.pretrain_table ITEMS DIRECTORY`.

It also runs under `torchrun`. Each process writes the peak of its private memory, in bytes, to DIRECTORY/RANK.peak.
"""

import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from genrec_deploy.core.logging import get_process_info
from genrec_deploy.ranking.presets import read_ranker_preset
from genrec_deploy.ranking.training.item_table import fill_item_table
from genrec_deploy.ranking.training.pretraining import ClickSequences, NextClickModel, SampledSoftmaxTask
from genrec_deploy.training import distributed
from genrec_deploy.training.config import RunOptions
from genrec_deploy.training.resume import ResumeCheckpointer
from genrec_deploy.training.sharded_table import ShardedTable
from genrec_deploy.training.trainer import train_module

ITEM_WIDTH = 64  # sort-base's, with the blocks of sort-small, whose short steps do not hide the table's cost
WINDOW_COUNT = 1024
MEMORY_POLL_SECONDS = 0.005


def build_pretraining_task(item_count: int) -> SampledSoftmaxTask:
    """Return sort-small's pre-training task on full windows of uniformly random clicks."""
    preset = read_ranker_preset("sort-small")
    assert preset.pretraining
    config = preset.model.model_copy(update={"item_width": ITEM_WIDTH})
    item_rows = np.random.default_rng(0).integers(1, item_count + 1, WINDOW_COUNT * config.history + 1)
    starts = np.arange(WINDOW_COUNT) * config.history
    clicks = ClickSequences(item_rows, starts, np.full(WINDOW_COUNT, config.history), np.ones(len(item_rows), bool))
    table = ShardedTable(item_count + 1, ITEM_WIDTH, "cpu")
    fill_item_table(table, 0, torch.empty(0, ITEM_WIDTH))
    return SampledSoftmaxTask(
        NextClickModel(config, preset.pretraining.layers), table, clicks, preset.pretraining, "cpu"
    )


def main() -> None:
    """Train for two epochs, resume from the saved state, and collect the table on rank 0."""
    item_count = int(sys.argv[1])
    directory = Path(sys.argv[2])
    private_bytes = []

    def sample_memory() -> None:
        while True:
            memory = psutil.Process().memory_info()
            private_bytes.append(memory.rss - memory.shared)
            time.sleep(MEMORY_POLL_SECONDS)

    threading.Thread(target=sample_memory, daemon=True).start()
    with distributed.init_process_group("cpu"):
        task = build_pretraining_task(item_count)
        for _ in range(2):
            checkpointer = ResumeCheckpointer(directory / "items.state", None)
            train_module(task.model, task, None, task.config.training, RunOptions(epochs=2), checkpointer)
        task.item_table.gather_table()
    (directory / f"{get_process_info().rank}.peak").write_text(str(max(private_bytes)))


if __name__ == "__main__":
    main()
