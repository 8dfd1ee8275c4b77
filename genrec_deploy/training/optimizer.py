"""One optimizer step, with gradient accumulation over micro-batches and data parallelism over processes."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from genrec_deploy.core import devices
from genrec_deploy.core.logging import get_process_info
from genrec_deploy.training import distributed
from genrec_deploy.training.config import TrainingConfig
from genrec_deploy.training.sharded_table import RowwiseAdam
from genrec_deploy.training.task import Task

MAX_GRADIENT_NORM = 1.0


def count_micro_batches(task: Task, batch: np.ndarray, config: TrainingConfig, world_size: int = 1) -> int:
    """Return the number of micro-batches that each of `world_size` processes runs for its part of `batch`."""
    max_samples = len(batch)
    if config.pass_tokens:
        max_samples = max(1, config.pass_tokens // task.get_padded_length(batch))
    if config.micro_batch:
        max_samples = min(config.micro_batch, max_samples)
    return math.ceil(len(batch) / (world_size * max_samples))


class LossModule(nn.Module):
    """Runs a task's loss under autocast as a `forward` method, where `DistributedDataParallel` sets up its hooks."""

    def __init__(self, module: nn.Module, task: Task, device: devices.Device) -> None:
        super().__init__()
        self.module = module
        self.task = task
        self.device = device
        self.precision = devices.get_training_precision(device)

    def forward(self, batch: np.ndarray) -> Tensor:
        with devices.autocast(self.device, self.precision):
            return self.task.compute_loss(batch)


class _SkipBf16Casts(TorchFunctionMode):
    """Replaces `Tensor.bfloat16` with a copy in the same dtype.

    Muon casts each update to bf16 for its matmuls. On a device that emulates bf16, those take longer than the rest of
    the step.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16:
            func = Tensor.clone
        return func(*args, **(kwargs or {}))


class Optimizer:
    """Updates the parameters of `module` that require gradients, to minimize the loss of `task`."""

    def __init__(self, module: nn.Module, task: Task, config: TrainingConfig, device: devices.Device) -> None:
        """Build the optimizers. Under `torchrun`, every rank must call this, because it synchronizes the weights."""
        self.task = task
        self.config = config
        self.device = device
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.optimizers = _build_optimizers(module, self.parameters, config)
        table = task.get_trainable_table()
        self.table_optimizer = RowwiseAdam(table) if table else None
        self.loss_module = distributed.wrap_data_parallel(LossModule(module, task, device))
        self.step_context = nullcontext() if devices.get_training_precision(device) == "bf16" else _SkipBf16Casts()

    def accumulate_gradients(self, batch: np.ndarray) -> Tensor:
        """Compute the gradients of the entire `batch` on every rank, and return its mean loss."""
        rank, world_size = get_process_info()
        micro_batch_count = count_micro_batches(self.task, batch, self.config, world_size)
        micro_batches = np.array_split(batch, micro_batch_count * world_size)[rank::world_size]
        term_count = self.task.count_loss_terms(batch)
        total_loss = torch.zeros((), device=self.device)
        for index, micro_batch in enumerate(micro_batches):
            is_last = index == micro_batch_count - 1
            with nullcontext() if is_last else distributed.disable_gradient_sync(self.loss_module):
                # A rank with an empty micro-batch must still join the all-reduce, so it runs one sample with weight 0.
                mean_loss = self.loss_module(micro_batch if len(micro_batch) else batch[:1])
                weighted_loss = mean_loss * (self.task.count_loss_terms(micro_batch) / term_count)
                (weighted_loss * world_size).backward()  # the all-reduce divides by `world_size`
            total_loss += weighted_loss.detach()
            if len(micro_batch):
                self.task.record_micro_batch()
        self.task.finish_batch()
        return distributed.all_reduce_sum(total_loss)

    def step(self, batch: np.ndarray, completed_fraction: float) -> Tensor:
        """Update the parameters at the learning rate for `completed_fraction` of the run, and return the loss."""
        loss = self.accumulate_gradients(batch)
        nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        learning_rate = self.config.compute_learning_rate(completed_fraction)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("factor", 1)
            with self.step_context:
                optimizer.step()
            optimizer.zero_grad()
        if self.table_optimizer:  # it normalizes each row's update, so its gradients are not clipped
            self.table_optimizer.step(learning_rate * self.config.table_rate)
        return loss


def _build_optimizers(
    module: nn.Module, parameters: list[nn.Parameter], config: TrainingConfig
) -> list[torch.optim.Optimizer]:
    """Return one optimizer for the `nn.Linear` weights among `parameters`, and AdamW for the others."""
    linear_weight_ids = {id(layer.weight) for layer in module.modules() if isinstance(layer, nn.Linear)}
    linear_weights = []
    stacked_weights = []  # such as the experts': they have weight decay too, but Muon takes only 2-D tensors
    other_parameters = []
    for parameter in parameters:
        if id(parameter) in linear_weight_ids:
            linear_weights.append(parameter)
        elif parameter.ndim == 3:
            stacked_weights.append(parameter)
        else:
            other_parameters.append(parameter)

    groups: list[dict[str, Any]] = [
        {"params": stacked_weights, "weight_decay": config.weight_decay},
        {"params": other_parameters, "factor": config.table_rate},  # `step` multiplies the learning rate by "factor"
    ]
    other_optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    linear_optimizer: torch.optim.Optimizer
    if config.optimizer == "muon":
        linear_optimizer = torch.optim.Muon(
            linear_weights, weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw"
        )
    else:
        linear_optimizer = torch.optim.AdamW(linear_weights, weight_decay=config.weight_decay, fused=True)
    return [linear_optimizer, other_optimizer]
