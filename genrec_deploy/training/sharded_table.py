"""An embedding table whose rows are divided among the processes, with sparse gradients and a row-wise optimizer.

The table is a sequence of segments, each a `DTensor` that is sharded by rows. A process stores its part of every
segment in one tensor. Lookups and gradients move only the rows of a batch. Their indices are on the host, so nothing
waits for a GPU. With several processes, every one must make the same sequence of calls.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from genrec_deploy.core import devices
from genrec_deploy.core.logging import get_process_info
from genrec_deploy.data.chunks import ArrayBuilder, concat_chunks, iterate_slices
from genrec_deploy.training import distributed

# A saved shard is read whole, so this also bounds the extra memory of resuming with more processes.
SEGMENT_ROW_COUNT = 1 << 18
# The defaults of `torch.optim.AdamW`, which updates the other embeddings.
SECOND_MOMENT_DECAY = 0.999
EPSILON = 1e-8


class Segment(NamedTuple):
    """Consecutive rows of the table, and this process's part of them."""

    row_count: int
    owned_rows: range  # in the table
    local_rows: slice  # the same rows in this process's tensors


class _Lookup(NamedTuple):
    """A lookup whose gradient is pending. The counts have an entry for each rank."""

    embeddings: Tensor  # grouped by owner
    request_counts: list[int]  # the rows that this process asked of each rank
    serve_counts: list[int]  # the rows that each rank asked of this process
    served_rows: np.ndarray  # those rows, as indices of `weight`


class ShardedTable:
    """This process's rows of an embedding table.

    Attributes:
        weight: (local rows, width), uninitialized until `fill_rows`.
        frozen_row_count: The number of leading rows of the table that `RowwiseAdam` leaves unchanged.
    """

    def __init__(self, row_count: int, width: int, device: devices.Device) -> None:
        rank, self.world_size = get_process_info()
        self.row_count = row_count
        self.width = width
        self.device = device
        self.frozen_row_count = 0
        self.pending_lookups: list[_Lookup] = []
        self.segments: list[Segment] = []
        local_count = 0
        for start in range(0, row_count, SEGMENT_ROW_COUNT):
            rows = range(start, min(start + SEGMENT_ROW_COUNT, row_count))
            shard_size = math.ceil(len(rows) / self.world_size)  # as in `torch.chunk`, which `Shard` follows
            owned_rows = rows[rank * shard_size : (rank + 1) * shard_size]
            self.segments.append(Segment(len(rows), owned_rows, slice(local_count, local_count + len(owned_rows))))
            local_count += len(owned_rows)
        self.weight = torch.empty(local_count, width, device=device)
        self._segment_sizes = np.array([segment.row_count for segment in self.segments])
        self._local_shifts = np.array(
            [segment.local_rows.start - segment.owned_rows.start for segment in self.segments]
        )

    @property
    def is_trainable(self) -> bool:
        """Whether any row is not frozen."""
        return self.frozen_row_count < self.row_count

    def count_local_rows(self, row_limit: int) -> int:
        """Return the number of this process's rows that are among the first `row_limit` of the table."""
        return sum(len(range(rows.start, min(rows.stop, row_limit))) for _, rows, _ in self.segments)

    def fill_rows(self, get_rows: Callable[[range], Tensor]) -> None:
        """Set this process's rows. `get_rows` returns the values of some consecutive rows of the table."""
        for _, owned_rows, local_rows in self.segments:
            if owned_rows:
                self.weight[local_rows] = get_rows(owned_rows)

    def look_up(self, rows: np.ndarray) -> Tensor:
        """Return the embeddings of the distinct `rows`. `pop_gradients` collects the gradient that reaches them."""
        segment_indices, offsets = np.divmod(rows, SEGMENT_ROW_COUNT)
        shard_sizes = -(-self._segment_sizes // self.world_size)
        owners = offsets // shard_sizes[segment_indices]
        order = owners.argsort(kind="stable")
        request_counts = np.bincount(owners, minlength=self.world_size).tolist()
        requested_rows, serve_counts = distributed.exchange_indices(rows[order], request_counts)

        served_rows = requested_rows + self._local_shifts[requested_rows // SEGMENT_ROW_COUNT]
        served_embeddings = self.weight.index_select(0, devices.copy_to_device(served_rows, self.device))
        embeddings = distributed.exchange_rows(served_embeddings, serve_counts, request_counts)
        if self.is_trainable and torch.is_grad_enabled():
            self.pending_lookups.append(_Lookup(embeddings.requires_grad_(), request_counts, serve_counts, served_rows))
        if self.world_size == 1:
            return embeddings
        return embeddings.index_select(0, devices.copy_to_device(order.argsort(), self.device))

    def pop_gradients(self) -> tuple[np.ndarray, Tensor]:
        """Return the sorted indices of `weight` that were looked up, and their gradients, averaged over the ranks."""
        gradients = []
        for embeddings, request_counts, serve_counts, _ in self.pending_lookups:
            assert embeddings.grad is not None
            gradients.append(distributed.exchange_rows(embeddings.grad, request_counts, serve_counts))
        served_rows = np.concatenate([lookup.served_rows for lookup in self.pending_lookups])
        self.pending_lookups.clear()
        local_rows, positions = np.unique(served_rows, return_inverse=True)
        sums = self.weight.new_zeros(len(local_rows), self.width)
        sums.index_add_(0, devices.copy_to_device(positions, self.device), torch.cat(gradients))
        return local_rows, sums.div_(self.world_size)

    def copy_to_host(self) -> Tensor:
        """Return a copy of `weight`. A large one is in a memory-mapped file."""
        chunks = (self.weight[chunk].to("cpu", copy=True).numpy() for chunk in iterate_slices(*self.weight.shape))
        return torch.from_numpy(concat_chunks(chunks))

    def iterate_segments(self, local_values: Tensor) -> Iterator[Tensor]:
        """Yield each segment of a host tensor with a row for each of `weight`. The results share its memory."""
        for row_count, _, local_rows in self.segments:
            # A view would have the storage of all segments, so saving it would make a copy.
            yield distributed.wrap_shard(torch.from_numpy(local_values.numpy()[local_rows]), row_count)

    def gather_table(self) -> Tensor | None:
        """Return the entire table on the host of rank 0, and None on the other ranks.

        With several processes it is collected a segment at a time, and a large one is in a memory-mapped file.
        """
        local_values = self.weight if self.device == "cpu" else self.copy_to_host()
        if self.world_size == 1:
            return local_values
        builder = ArrayBuilder()
        is_rank_zero = get_process_info().rank == 0
        for segment in self.iterate_segments(local_values):
            rows = segment.full_tensor().numpy()  # type: ignore[attr-defined]
            if is_rank_zero:
                builder.append(rows)
        return torch.from_numpy(builder.finish()) if is_rank_zero else None


class RowwiseAdam:
    """Adam without momentum, and with one second moment for each row. A step reads and writes only the batch's rows.

    A row's second moment decays for the steps that it missed when it next has a gradient. So its updates are as large
    as dense Adam's, and the learning rates of the other embeddings suit it.
    """

    def __init__(self, table: ShardedTable) -> None:
        self.table = table
        self.step_count = 0
        self.first_trainable_row = table.count_local_rows(table.frozen_row_count)
        self.second_moments = table.weight.new_zeros(len(table.weight))
        self.last_steps = table.weight.new_zeros(len(table.weight), dtype=torch.int32)

    def step(self, learning_rate: float) -> None:
        """Update the rows that were looked up since the last step."""
        self.step_count += 1
        local_rows, gradients = self.table.pop_gradients()
        frozen_count = int(local_rows.searchsorted(self.first_trainable_row))
        rows = devices.copy_to_device(local_rows[frozen_count:], self.table.device)
        gradients = gradients[frozen_count:]

        decays = SECOND_MOMENT_DECAY ** (self.step_count - self.last_steps[rows])
        second_moments = decays * self.second_moments[rows] + (1 - SECOND_MOMENT_DECAY) * gradients.square().mean(1)
        self.second_moments.index_copy_(0, rows, second_moments)
        self.last_steps.index_fill_(0, rows, self.step_count)
        bias_correction = 1 - SECOND_MOMENT_DECAY**self.step_count
        denominators = (second_moments / bias_correction).sqrt() + EPSILON
        self.table.weight.index_add_(0, rows, gradients.mul_(-learning_rate / denominators[:, None]))
