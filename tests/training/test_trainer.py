"""The training loop: early stopping, the time budget, precision, and non-finite losses."""

import itertools
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from genrec_deploy.core import devices
from genrec_deploy.core.errors import GateError
from genrec_deploy.training import trainer
from genrec_deploy.training.config import RunOptions, TrainingConfig
from genrec_deploy.training.task import Task
from genrec_deploy.training.trainer import train_module

CONFIG = TrainingConfig(epochs=30, batch_size=4, learning_rate=0.02, weight_decay=0, patience=3)


@dataclass
class RegressionTask(Task):
    """Regresses the output of `layer` for a constant input onto `target`, with 10 steps per epoch."""

    layer: torch.nn.Linear
    target: float
    output_dtype: torch.dtype | None = None  # of the last forward pass
    samples = SimpleNamespace(make_batches=lambda batch_size, rng: [np.arange(batch_size)] * 10)

    def compute_loss(self, batch):
        output = self.layer(torch.ones(len(batch), 2))
        self.output_dtype = output.dtype
        return (output.float() - self.target).square().mean()


def build_layer():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 1)


def test_early_stopping_restores_the_best_epoch():
    layer = build_layer()
    validation_task = RegressionTask(layer, 2)  # its loss rises again as the output moves on toward 9
    result = train_module(layer, RegressionTask(layer, 9), validation_task, CONFIG, RunOptions())
    assert result.stopped_by == "patience"
    assert len(result.validation_loss) == result.best_epoch + CONFIG.patience
    assert validation_task.compute_loss([0]).item() == pytest.approx(min(result.validation_loss), abs=0.02)
    assert not layer.training


def test_muon_takes_the_same_steps_in_fp32_on_a_cpu_without_bf16(monkeypatch):
    monkeypatch.setattr(devices, "autocast", lambda *_: nullcontext())
    config = CONFIG.model_copy(update={"epochs": 2, "optimizer": "muon"})
    original_addmm = torch.addmm

    def train_with_features(cpu_features):
        """Return the trained weight, and the dtypes of Muon's matmuls."""
        dtypes = set()

        def record_addmm(tensor, *args, **kwargs):
            dtypes.add(tensor.dtype)
            return original_addmm(tensor, *args, **kwargs)

        monkeypatch.setattr(torch, "addmm", record_addmm)
        monkeypatch.setattr(devices, "get_cpu_features", lambda: cpu_features)
        layer = build_layer()
        train_module(layer, RegressionTask(layer, 9), None, config, RunOptions())
        return layer.weight, dtypes

    fp32_weight, fp32_dtypes = train_with_features(["avx2"])
    bf16_weight, bf16_dtypes = train_with_features(["amx_bf16"])
    assert fp32_dtypes == {torch.float32}
    assert bf16_dtypes == {torch.bfloat16}
    torch.testing.assert_close(fp32_weight, bf16_weight, atol=2e-3, rtol=0)


def test_time_budget_stops_training(monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # advances by one second on each call
    monkeypatch.setattr(trainer, "time", clock)
    layer = build_layer()
    task = RegressionTask(layer, 9)
    result = train_module(layer, task, task, CONFIG, RunOptions(minutes=1))
    assert result.stopped_by == "time"
    assert 60 <= result.seconds < 65
    assert len(result.training_loss) == 5


@pytest.mark.parametrize(
    ("cpu_features", "expected_dtype"), [(["avx2"], torch.float32), (["amx_bf16"], torch.bfloat16)]
)
def test_mixed_precision_requires_native_bf16(monkeypatch, cpu_features, expected_dtype):
    monkeypatch.setattr(devices, "get_cpu_features", lambda: cpu_features)
    layer = build_layer()
    task = RegressionTask(layer, 1)
    train_module(layer, task, task, CONFIG, RunOptions(epochs=1))
    assert task.output_dtype == expected_dtype


def test_non_finite_loss_raises():
    layer = build_layer()
    with pytest.raises(GateError, match="not finite in epoch 1"):
        train_module(layer, RegressionTask(layer, float("nan")), RegressionTask(layer, 0), CONFIG, RunOptions())
