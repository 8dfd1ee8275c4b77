"""The interface between the training loop and a model's data and loss function."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from genrec_deploy.training.sharded_table import ShardedTable


class BatchSampler(Protocol):
    """A data set that can be split into batches."""

    def make_batches(self, batch_size: int, rng: np.random.Generator, /) -> Sequence[np.ndarray]:
        """Return the batches of one epoch, which together hold each sample index once."""


class Task(ABC):
    """A loss function over a data set. In every method, `batch` is an array of sample indices."""

    samples: BatchSampler

    def get_trainable_table(self) -> ShardedTable | None:
        """Return the table that `compute_loss` looks up, if it has one that is to be trained."""
        return None

    def begin_batch(self, seed: int) -> None:  # noqa: B027
        """Prepare for a step. Unlike the seed of torch's generator, `seed` is the same in every process."""

    @abstractmethod
    def compute_loss(self, batch: np.ndarray) -> Tensor:
        """Return the mean loss of `batch`. Its randomness must come from torch's generator, or `begin_batch`."""

    def count_loss_terms(self, batch: np.ndarray) -> int:
        """Return the number of terms that `compute_loss` averages."""
        return len(batch)

    def get_padded_length(self, batch: np.ndarray) -> int:
        """Return the token count to which each sample of `batch` is padded, for `TrainingConfig.pass_tokens`."""
        return 1

    def count_flops(self, batch: np.ndarray) -> float:
        """Return the matmul FLOPs of the forward and backward passes, without padding, or 0 if they are not counted."""
        return 0

    def record_micro_batch(self) -> None:  # noqa: B027
        """Collect statistics of the last `compute_loss` call. Called once for each micro-batch that has samples."""

    def finish_batch(self) -> None:  # noqa: B027
        """Apply the updates that depend on statistics of the entire batch. Every process calls it once per step."""
