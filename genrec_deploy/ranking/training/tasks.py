"""The ranker's training loss."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from genrec_deploy.core import devices
from genrec_deploy.ranking.data.splits import Samples
from genrec_deploy.ranking.modeling.block import Router
from genrec_deploy.ranking.modeling.flops import count_forward_flops
from genrec_deploy.ranking.modeling.sort import Sort, SortInputs
from genrec_deploy.ranking.training.id_dropout import IdDropout, KeyedRandom
from genrec_deploy.ranking.training.item_table import look_up_items
from genrec_deploy.ranking.training.pooling import BatchPooler
from genrec_deploy.training import distributed
from genrec_deploy.training.sharded_table import ShardedTable
from genrec_deploy.training.task import Task

TRAINING_FLOPS_MULTIPLIER = 3  # the backward pass takes twice the FLOPs of the forward pass


@dataclass
class RankingTask(Task):
    """The weighted binary cross-entropy of the labels, per candidate. It also updates the routing biases."""

    model: Sort
    item_table: ShardedTable  # in place of `model.items`
    samples: Samples
    label_weights: Tensor
    device: devices.Device
    id_dropout: IdDropout | None = None

    def __post_init__(self) -> None:
        self.seed = 0
        self.mean_candidate_count = self.samples.mean_candidate_count
        self.routers = [module for module in self.model.modules() if isinstance(module, Router)]
        self.expert_loads = torch.zeros(len(self.routers), self.model.config.sort.experts, device=self.device)

    def get_trainable_table(self) -> ShardedTable | None:
        return self.item_table if self.item_table.is_trainable else None

    def begin_batch(self, seed: int) -> None:
        self.seed = seed

    def record_micro_batch(self) -> None:
        for load, router in zip(self.expert_loads, self.routers, strict=True):
            load += router.last_load

    def finish_batch(self) -> None:
        """Update the routing biases once, so that they depend on neither the micro-batches nor the process count."""
        if self.routers:
            for router, load in zip(self.routers, distributed.all_reduce_sum(self.expert_loads), strict=True):
                router.update_bias(load)
            self.expert_loads.zero_()

    def get_padded_length(self, batch: np.ndarray) -> int:
        max_event_count = int(self.samples.history_lengths[batch].max())
        max_candidate_count = int(self.samples.candidate_counts[batch].max())
        return self.model.config.fixed_token_count + max_event_count + max_candidate_count

    def count_flops(self, batch: np.ndarray) -> float:
        event_counts = self.samples.history_lengths[batch]
        candidate_counts = self.samples.candidate_counts[batch]
        return TRAINING_FLOPS_MULTIPLIER * count_forward_flops(self.model.config, event_counts, candidate_counts)

    def compute_logits(self, batch: np.ndarray) -> Tensor:
        """Return the logits (rows, labels), in the order of `samples.get_candidate_rows(batch)`."""
        arrays = self.samples.build_batch(batch)
        random = KeyedRandom(self.seed)
        if self.id_dropout:
            self.id_dropout.mask_batch(arrays, batch, random)
        items = look_up_items(self.item_table.look_up, arrays.events[..., 0], arrays.candidates[..., 0])
        pooler = BatchPooler(self.samples, batch, self.model.features, self.device, self.id_dropout, random)
        tensors = {name: devices.copy_to_device(array, self.device) for name, array in arrays._asdict().items()}
        logits, _ = self.model.network.prefill(
            SortInputs(items, self.model.features, **tensors, **pooler.embed_batch(arrays))
        )
        # Indexing by a mask would wait for a GPU, to learn the size of the result.
        candidate_indices = devices.copy_to_device(np.flatnonzero(arrays.candidate_mask), self.device)
        return logits.flatten(0, 1).index_select(0, candidate_indices)

    def compute_loss(self, batch: np.ndarray) -> Tensor:
        labels = self.samples.encoded_log.labels[self.samples.get_candidate_rows(batch)]
        targets = devices.copy_to_device(labels, self.device).float()
        logits = self.compute_logits(batch)
        total_loss = F.binary_cross_entropy_with_logits(logits, targets, self.label_weights, reduction="sum")
        # Divide by the expected candidate count, so that a row has the same weight in every batch and micro-batch.
        return total_loss / (len(batch) * self.mean_candidate_count)
