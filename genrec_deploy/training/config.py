"""The settings of a training run, from a preset and from the command line, and its result."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.schema import StrictModel

StopReason = Literal["epochs", "patience", "time"]


class TrainingConfig(StrictModel):
    """A preset's `[training]` table.

    Attributes:
        batch_size: The samples in one optimizer step, summed over all processes.
        micro_batch: The maximum number of samples in one forward pass. Gradients accumulate over the batch.
        pass_tokens: A ranker's maximum number of padded tokens in one forward pass, so that a micro-batch holds more
            requests when they are short.
        cuda_pass_tokens: Replaces `pass_tokens` on a GPU, which needs larger passes to be busy.
        table_rate: The learning rate multiplier for embeddings and every other parameter that is not a weight matrix.
        optimizer: With "muon", Muon updates the `nn.Linear` weights and AdamW updates the other parameters.
        warmup: The fraction of the run over which the learning rate rises. It then decays linearly to 0.
        patience: Training stops early after this many epochs without a lower validation loss.
        going_on: The fraction of `epochs` and of `learning_rate` that a warm start (`--from`) uses.
    """

    epochs: PositiveInt
    batch_size: PositiveInt
    micro_batch: PositiveInt | None = None
    pass_tokens: PositiveInt | None = None
    cuda_pass_tokens: PositiveInt | None = None
    learning_rate: PositiveFloat
    table_rate: PositiveFloat = 1
    weight_decay: float = Field(ge=0)
    optimizer: Literal["adamw", "muon"] = "adamw"
    warmup: float = Field(0.03, gt=0, lt=1)
    patience: PositiveInt = 10
    going_on: float = Field(0.25, gt=0, le=1)

    def compute_learning_rate(self, completed_fraction: float) -> float:
        """Return the learning rate after `completed_fraction` of the run: linear warmup, then linear decay."""
        warmup_factor = completed_fraction / self.warmup
        decay_factor = (1 - completed_fraction) / (1 - self.warmup)
        return self.learning_rate * max(0, min(warmup_factor, decay_factor))

    def apply_run_options(self, run: "RunOptions") -> Self:
        """Return a copy with the settings that `--epochs`, `--from` and `--device` select."""
        scale = self.going_on if run.start_from else 1
        epochs = run.epochs or math.ceil(self.epochs * scale)
        pass_tokens = (run.device == "cuda" and self.cuda_pass_tokens) or self.pass_tokens
        return self.model_copy(
            update={"epochs": epochs, "learning_rate": self.learning_rate * scale, "pass_tokens": pass_tokens}
        )


@dataclass(frozen=True)
class RunOptions:
    """The command-line options of one training run."""

    device: Device = "cpu"
    seed: int = 0
    epochs: int | None = None  # overrides the preset's
    minutes: float | None = None  # the time budget for the epochs; the learning rate schedule is compressed to fit
    start_from: Path | None = None  # the checkpoint for a warm start
    save_seconds: float | None = None  # the interval between saves of the resume state


class TrainingResult(StrictModel):
    """The record of one training stage, as the manifest's `origin` stores it.

    Attributes:
        best_epoch: The epoch whose weights were restored, counted from 1.
        resumed_after: The seconds that were spent before the last interruption.
        gflops_per_second: The throughput of each process over the training steps since then. None if the task does not
            count FLOPs, or if no step ran.
        matrix_rate: The GFLOP/s of a large matmul on the same device, in the same precision.
        training_loss: The mean loss of each epoch.
        validation_loss: The loss after each epoch. Empty without a validation task.
    """

    precision: Precision
    seed: int
    processes: int
    best_epoch: int
    stopped_by: StopReason
    seconds: float
    resumed_after: float
    gflops_per_second: float | None
    matrix_rate: float | None
    training_loss: list[float]
    validation_loss: list[float]
