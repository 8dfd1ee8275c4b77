"""The training loop, with validation, early stopping, a time budget, and resumption after an interruption."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from genrec_deploy.core import devices
from genrec_deploy.core.errors import GateError
from genrec_deploy.core.logging import get_process_info, log_info, track_progress
from genrec_deploy.training import distributed
from genrec_deploy.training.config import RunOptions, StopReason, TrainingConfig, TrainingResult
from genrec_deploy.training.matmul_benchmark import measure_matmul_gflops
from genrec_deploy.training.optimizer import LossModule, Optimizer, count_micro_batches
from genrec_deploy.training.resume import ResumeCheckpointer
from genrec_deploy.training.table_state import TableState
from genrec_deploy.training.task import Task


@dataclass
class TrainerState:
    """What a run needs to resume, apart from the weights and the optimizer state. The fields are keys in a state file.

    It holds no random generator state, because every seed is derived from the epoch and the step.

    Attributes:
        loss: The sum of the losses of the current epoch's steps.
        step: The number of completed steps in the current epoch.
        seconds: The elapsed training time, including the time before any interruption.
        trained: The mean training loss of each completed epoch.
        validated: The validation loss after each completed epoch.
        best: The trained parameters and the buffers at the end of `best_epoch`.
        stopped_by: Why training ended, or None while it continues.
    """

    loss: Tensor
    step: int = 0
    seconds: float = 0
    trained: list[float] = field(default_factory=list)
    validated: list[float] = field(default_factory=list)
    best: list[Tensor] = field(default_factory=list)
    stopped_by: StopReason | None = None

    @property
    def best_epoch(self) -> int:
        """The epoch with the lowest validation loss, counted from 1, or the last epoch without validation."""
        return int(np.argmin(self.validated)) + 1 if self.validated else len(self.trained)


def train_module(
    module: nn.Module,
    training_task: Task,
    validation_task: Task | None,
    config: TrainingConfig,
    run: RunOptions,
    checkpointer: ResumeCheckpointer | None = None,
) -> TrainingResult:
    """Train `module` in place, and leave it in eval mode with the weights of its best epoch on `validation_task`.

    With `checkpointer`, training resumes from its saved state, if any, and saves new states periodically. Each
    step reseeds torch's global generator.

    Raises:
        GateError: If the loss of an epoch is NaN or infinite.
    """
    return Trainer(module, training_task, validation_task, config.apply_run_options(run), run, checkpointer).train()


def _derive_seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


class Trainer:
    """Runs one training stage. `train_module` describes the arguments."""

    def __init__(
        self,
        module: nn.Module,
        training_task: Task,
        validation_task: Task | None,
        config: TrainingConfig,
        run: RunOptions,
        checkpointer: ResumeCheckpointer | None,
    ) -> None:
        """Build the optimizer. If `checkpointer` has a saved state, read it, and overwrite the weights of `module`."""
        self.module = module
        self.training_task = training_task
        self.validation_task = validation_task
        self.config = config
        self.run = run
        self.checkpointer = checkpointer
        self.optimizer = Optimizer(module, training_task, config, run.device)
        self.weights = [*self.optimizer.parameters, *module.buffers()]  # training also updates the routing bias buffers
        self.table = training_task.get_trainable_table()
        self.best_table: Tensor | None = None  # this process's rows at the end of the best epoch, if it is not the last
        self.state = TrainerState(torch.zeros(()))
        saved_state = checkpointer.load() if checkpointer else None
        if saved_state:
            self._resume_from_state(saved_state)
        self.state.loss = self.state.loss.to(run.device)
        self.start_time = time.monotonic() - self.state.seconds
        # These two cover the training steps since the last resumption.
        self.step_flops = 0.0
        self.step_seconds = 0.0

    def train(self) -> TrainingResult:
        """Run the remaining epochs, restore the best epoch's weights, and return the record of the stage."""
        state = self.state
        seconds_before_resume = state.seconds
        while not state.stopped_by:
            epoch_start_time = time.monotonic()
            is_out_of_time = self._run_epoch()
            state.trained.append(state.loss.item() / state.step)  # `item` synchronizes with a GPU
            self.step_seconds += time.monotonic() - epoch_start_time
            self._finish_epoch(is_out_of_time)
            self._save_state_if_due(is_epoch_end=True)
        self._load_weights(state.best)
        if self.table and self.best_table is not None:
            self.table.weight.copy_(self.best_table)
        self.module.eval()

        world_size = get_process_info().world_size
        return TrainingResult(
            precision=devices.get_training_precision(self.run.device),
            seed=self.run.seed,
            processes=world_size,
            best_epoch=state.best_epoch,
            stopped_by=state.stopped_by,
            seconds=round(state.seconds, 1),
            resumed_after=round(seconds_before_resume, 1),
            gflops_per_second=self.step_flops / self.step_seconds / world_size / 1e9 if self.step_flops else None,
            matrix_rate=measure_matmul_gflops(self.run.device) if self.step_flops else None,
            training_loss=[round(loss, 4) for loss in state.trained],
            validation_loss=[round(loss, 4) for loss in state.validated],
        )

    def _measure_time_fraction(self) -> float:
        """Update the elapsed time, and return it as a fraction of the time budget, or 0 without a budget."""
        self.state.seconds = time.monotonic() - self.start_time
        if not self.run.minutes:
            return 0
        # Every rank uses the clock of rank 0, so that all of them take the same steps.
        return distributed.broadcast_from_rank_zero(self.state.seconds / (60 * self.run.minutes))

    def _run_epoch(self) -> bool:
        """Run the remaining steps of the current epoch, and return whether the time budget ran out."""
        state = self.state
        epoch_index = len(state.trained)
        rng = np.random.default_rng([self.run.seed, epoch_index])
        batches = self.training_task.samples.make_batches(self.config.batch_size, rng)
        self.module.train()
        time_fraction = self._measure_time_fraction()
        for step in track_progress(range(state.step, len(batches)), f"epoch {epoch_index + 1}/{self.config.epochs}"):
            batch = batches[step]
            step_key = [self.run.seed, epoch_index, step]
            devices.set_seed(self.run.device, _derive_seed(*step_key, get_process_info().rank))
            self.training_task.begin_batch(_derive_seed(*step_key))
            step_fraction = (epoch_index + (step + 0.5) / len(batches)) / self.config.epochs
            state.loss += self.optimizer.step(batch, max(step_fraction, time_fraction))
            state.step += 1
            self.step_flops += self.training_task.count_flops(batch)
            time_fraction = self._measure_time_fraction()
            if time_fraction >= 1:
                return True
            self._save_state_if_due(is_epoch_end=False)
        return False

    def _finish_epoch(self, is_out_of_time: bool) -> None:
        """Validate and log the epoch, record its weights if it is the best so far, and decide whether to stop."""
        state = self.state
        epoch = len(state.trained)
        state.loss = torch.zeros_like(state.loss)
        state.step = 0
        if self.validation_task:
            state.validated.append(self._compute_validation_loss(self.validation_task))
        if not math.isfinite(sum(state.trained[-1:] + state.validated[-1:])):
            raise GateError(f"the loss is not finite in epoch {epoch}. Lower the preset's learning_rate.")

        state.seconds = time.monotonic() - self.start_time
        losses = f"loss {state.trained[-1]:.4f}"
        if self.validation_task:
            losses += f", validation {state.validated[-1]:.4f}"
        log_info(f"epoch {epoch}/{self.config.epochs}: {losses}, {state.seconds:.0f} s")

        if state.best_epoch == epoch:
            state.best = [weight.detach().clone() for weight in self.weights]
        if epoch - state.best_epoch >= self.config.patience:
            state.stopped_by = "patience"
        elif is_out_of_time:
            state.stopped_by = "time"
        elif epoch == self.config.epochs:
            state.stopped_by = "epochs"
        if self.table and state.best_epoch == epoch:
            self.best_table = None if state.stopped_by else self.table.copy_to_host()

    @torch.no_grad()
    def _compute_validation_loss(self, task: Task) -> float:
        """Return the mean loss over all samples of `task`. The ranks divide the micro-batches among them."""
        loss_module = LossModule(self.module.eval(), task, self.run.device)
        micro_batches = []
        for batch in task.samples.make_batches(self.config.batch_size, np.random.default_rng(0)):
            micro_batches += np.array_split(batch, count_micro_batches(task, batch, self.config))
        rank, world_size = get_process_info()
        total_loss = torch.zeros((), device=self.run.device)
        for start in range(0, len(micro_batches), world_size):
            # A rank that has no micro-batch left must still serve the others' table lookups, so it repeats one.
            has_micro_batch = start + rank < len(micro_batches)
            micro_batch = micro_batches[start + rank if has_micro_batch else start]
            loss = loss_module(micro_batch)
            if has_micro_batch:
                total_loss += loss * task.count_loss_terms(micro_batch)
        return distributed.all_reduce_sum(total_loss).item() / sum(map(task.count_loss_terms, micro_batches))

    def _save_state_if_due(self, is_epoch_end: bool) -> None:
        """Save the resume state if the save interval has elapsed, or if training has ended."""
        if self.checkpointer and (self.state.stopped_by or self.checkpointer.is_save_due(is_epoch_end)):
            optimizer_states = [optimizer.state_dict() for optimizer in self.optimizer.optimizers]
            weights = [weight.detach() for weight in self.weights]
            saved_state: dict[str, Any] = {
                "progress": vars(self.state),
                "weights": weights,
                "optimizers": optimizer_states,
            }
            if table_optimizer := self.optimizer.table_optimizer:
                saved_state["table"] = {"steps": table_optimizer.step_count, "has_best": self.best_table is not None}
            self.checkpointer.save(saved_state, self._get_table_state())

    def _get_table_state(self) -> TableState | None:
        optimizer = self.optimizer.table_optimizer
        if not optimizer:
            return None
        tensors = {
            "weight": optimizer.table.weight,
            "second_moments": optimizer.second_moments,
            "last_steps": optimizer.last_steps,
        }
        return TableState(optimizer.table, tensors | ({} if self.best_table is None else {"best": self.best_table}))

    def _resume_from_state(self, saved_state: dict[str, Any]) -> None:
        self.state = TrainerState(**saved_state["progress"])
        self._load_weights(saved_state["weights"])
        for optimizer, optimizer_state in zip(self.optimizer.optimizers, saved_state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        if table_optimizer := self.optimizer.table_optimizer:
            table_optimizer.step_count = saved_state["table"]["steps"]
            self.best_table = table_optimizer.table.copy_to_host() if saved_state["table"]["has_best"] else None
        if self.checkpointer and (table_state := self._get_table_state()):
            self.checkpointer.load_table(table_state)
        if self.state.stopped_by:
            log_info("skipping a stage that finished before the interruption")
        else:
            log_info(f"resuming an interrupted stage at epoch {len(self.state.trained) + 1}, step {self.state.step}")

    def _load_weights(self, values: list[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.data.copy_(value)
