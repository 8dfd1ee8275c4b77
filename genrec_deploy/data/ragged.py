"""Index arithmetic, batching and sampling for sequences of unequal length that are stored in one flat array."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from genrec_deploy.data import chunks


def concat_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + length)` for each of `starts` and `lengths`."""
    output_ends = lengths.cumsum()
    shifts = (starts - output_ends + lengths).repeat(lengths)
    return shifts + np.arange(len(shifts))


def find_run_starts(keys: Iterable[np.ndarray]) -> np.ndarray:
    """Return, for each row, the index of the first row of its run: the consecutive rows that are equal in all `keys`.

    For example, the single key `[5, 5, 7, 5]` gives `[0, 0, 2, 3]`.
    """
    is_run_start = np.logical_or.reduce([np.append(True, key[1:] != key[:-1]) for key in keys])
    return np.maximum.accumulate(np.arange(len(is_run_start)) * is_run_start)


def make_length_batches(lengths: np.ndarray, max_batch_size: int, random: np.random.Generator) -> list[np.ndarray]:
    """Return shuffled batches of indices into `lengths`. Each batch has similar lengths, which minimizes padding."""
    order = np.argsort(lengths + random.random(len(lengths)))  # the noise breaks ties randomly
    batch_count = math.ceil(len(order) / max_batch_size)
    batches = np.array_split(order, batch_count)
    return [batches[i] for i in random.permutation(len(batches))]


class WindowedBatches(Sequence[np.ndarray]):
    """The batches of `make_length_batches` for samples that may exceed memory. Read them in order.

    The samples are divided into windows of consecutive indices, which are shuffled and then batched one at a time. So
    only one window's indices are in memory, and only its part of a memory-mapped log is being read.
    """

    def __init__(self, lengths: np.ndarray, max_batch_size: int, random: np.random.Generator) -> None:
        window_count = math.ceil(len(lengths) / chunks.CHUNK_LENGTH)
        bounds = np.arange(window_count + 1) * len(lengths) // window_count
        order = random.permutation(window_count)
        self.lengths = lengths
        self.max_batch_size = max_batch_size
        self.starts = bounds[order]
        self.ends = bounds[order + 1]
        self.seeds = random.integers(1 << 62, size=window_count)
        batch_counts = np.ceil((self.ends - self.starts) / max_batch_size).astype(int)
        self.first_batches = np.append(0, batch_counts.cumsum())
        self.window_index = -1
        self.window_batches: list[np.ndarray] = []

    def __len__(self) -> int:
        return int(self.first_batches[-1])

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]  # resolves a negative index, and raises IndexError
        window_index = int(self.first_batches.searchsorted(index, "right")) - 1
        start = self.starts[window_index]
        if window_index != self.window_index:
            random = np.random.default_rng(self.seeds[window_index])
            window_lengths = self.lengths[start : self.ends[window_index]]
            self.window_batches = make_length_batches(window_lengths, self.max_batch_size, random)
            self.window_index = window_index
        return start + self.window_batches[index - self.first_batches[window_index]]


def sample_indices(indices: np.ndarray, max_count: int | None) -> np.ndarray:
    """Return `indices`, or a sorted sample of `max_count` of them if there are more. The seed is fixed."""
    if max_count is None or len(indices) <= max_count:
        return indices
    return np.sort(np.random.default_rng(0).choice(indices, max_count, replace=False))
