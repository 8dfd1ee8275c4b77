"""Bin packing of sequences into rows of equal width, with little padding."""

from typing import NamedTuple

import numpy as np

WIDTH_SLACKS = (0, 2, 4)  # tried on top of the minimum width, because slightly wider rows often save an entire row


class Packing(NamedTuple):
    """An assignment of sequences to a (row_count, width) array."""

    row_count: int
    width: int
    starts: np.ndarray  # each sequence's offset in the flattened array


def pack_sequences(lengths: list[int], max_width: int) -> Packing:
    """Pack sequences of `lengths`, each at most `max_width`, into rows.

    The cost of attention grows with the row width, so the rows are about as wide as the longest sequence.
    """
    total_length = sum(lengths)
    max_length = max(lengths)
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    target_row_count = max(total_length // max_length, -(-total_length // max_width))
    min_width = max(max_length, -(-total_length // target_row_count))

    layouts = []
    for capacity in sorted({min(min_width + slack, max_width) for slack in WIDTH_SLACKS}):
        rows = _fill_rows(lengths, longest_first, capacity)
        used_width = max(sum(lengths[i] for i in row) for row in rows)
        layouts.append((used_width, rows))
    width, rows = min(layouts, key=_count_cells)

    starts = [0] * len(lengths)
    for row_index, row in enumerate(rows):
        start = row_index * width
        for i in row:
            starts[i] = start
            start += lengths[i]
    return Packing(len(rows), width, np.array(starts))


def _count_cells(layout: tuple[int, list[list[int]]]) -> int:
    width, rows = layout
    return width * len(rows)


def _fill_rows(lengths: list[int], longest_first: list[int], capacity: int) -> list[list[int]]:
    """Return the indices of the sequences in each row.

    Each row takes the longest remaining sequence, and then the subset of the others that fills it best. That is a
    subset-sum problem, which is solved by dynamic programming with integers as bit sets.
    """
    rows = []
    remaining = longest_first
    while remaining:
        longest, *remaining = remaining
        free_length = capacity - lengths[longest]
        fitting_sums_mask = (2 << free_length) - 1  # bits 0 to free_length

        # Bit n of reachable_sums[j] is set if the lengths of a subset of remaining[:j] add up to n.
        reachable_sums = [1]
        for i in remaining:
            sums = reachable_sums[-1]
            if sums >> free_length:  # some subset fills the row exactly
                break
            reachable_sums.append((sums | (sums << lengths[i])) & fitting_sums_mask)

        # Backtrack from the largest sum: remaining[j] is in the subset if the sum is unreachable without it.
        row = [longest]
        target_sum = reachable_sums[-1].bit_length() - 1
        for j in range(len(reachable_sums) - 2, -1, -1):
            if not (reachable_sums[j] >> target_sum) & 1:
                row.append(remaining.pop(j))
                target_sum -= lengths[row[-1]]
        rows.append(row)
    return rows
