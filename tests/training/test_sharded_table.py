"""The sparse updates of a sharded table in one process. test_distributed.py has those with two."""

import numpy as np
import pytest
import torch

from genrec_deploy.training.config import RunOptions, TrainingConfig
from genrec_deploy.training.resume import ResumeCheckpointer
from genrec_deploy.training.sharded_table import RowwiseAdam, ShardedTable
from genrec_deploy.training.task import Task
from genrec_deploy.training.trainer import train_module


def build_table(row_count, width):
    table = ShardedTable(row_count, width, "cpu")
    table.fill_rows(lambda rows: torch.zeros(len(rows), width))
    return table


def test_updates_match_dense_adam_without_momentum_and_skip_frozen_rows():
    """With a width of 1, a row's second moment is that of its only element."""
    table = build_table(30, 1)
    table.frozen_row_count = 4
    optimizer = RowwiseAdam(table)
    dense_weight = torch.zeros(30, 1, requires_grad=True)
    dense_optimizer = torch.optim.Adam([dense_weight], 0.1, betas=(0.0, 0.999))
    rng = np.random.default_rng(0)
    for _ in range(200):
        for _micro_batch in range(2):
            rows = np.unique(rng.integers(30, size=3))
            targets = torch.from_numpy(rng.normal(size=(len(rows), 1)))
            for embeddings in (table.look_up(rows), dense_weight[rows]):
                (embeddings - targets).square().sum().backward()
        optimizer.step(0.1)
        dense_optimizer.step()
        dense_optimizer.zero_grad()
    torch.testing.assert_close(table.weight[4:], dense_weight[4:], atol=1e-4, rtol=0)
    assert not table.weight[:4].any()


class PullTask(Task):
    """Pulls the only row of a table toward `target`, in one step for each epoch."""

    def __init__(self, table, module, target):
        self.table = table
        self.module = module
        self.target = target
        self.samples = self
        self.seen_values = []

    def make_batches(self, batch_size, rng):
        return [np.zeros(1, np.int64)]

    def get_trainable_table(self):
        return self.table

    def compute_loss(self, batch):
        self.seen_values.append(self.table.weight.item())
        return (self.table.look_up(batch) - self.target).square().sum() + 0 * self.module.weight.sum()


def test_table_of_the_best_epoch_is_restored_also_from_a_saved_state(tmp_path):
    config = TrainingConfig(epochs=10, batch_size=1, learning_rate=1, weight_decay=0, patience=2)
    validation_values = []
    for _run in range(2):
        table = build_table(1, 1)
        module = torch.nn.Linear(1, 1)
        validation_task = PullTask(table, module, target=2)
        checkpointer = ResumeCheckpointer(tmp_path / "stage.state", None)
        result = train_module(module, PullTask(table, module, 9), validation_task, config, RunOptions(), checkpointer)
        validation_values += validation_task.seen_values
        assert result.stopped_by == "patience"
        assert table.weight.item() == validation_values[result.best_epoch - 1] == pytest.approx(2, abs=0.5)
    assert len(validation_values) == result.best_epoch + 2  # the second run took no step
    assert len(list(tmp_path.glob("*.table-*"))) == 1
