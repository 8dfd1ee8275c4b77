"""The item embedding table during training: its initial values, and the lookups of a batch."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from genrec_deploy.core import devices
from genrec_deploy.ranking.inference.eager import EagerBackend, to_tensors
from genrec_deploy.ranking.modeling.sort import EMBEDDING_STD, Sort, SortInputs
from genrec_deploy.training.sharded_table import ShardedTable

RANDOM_BLOCK_ROW_COUNT = 4096  # each block has its own seed, so that the values do not depend on the process count


def fill_item_table(table: ShardedTable, seed: int, known_rows: Tensor, new_row: Tensor | None = None) -> None:
    """Set the first rows of `table` to `known_rows`, and the others to `new_row` or else to random values."""

    def draw_block(block_index: int) -> np.ndarray:
        rng = np.random.default_rng([seed, block_index])
        return rng.standard_normal((RANDOM_BLOCK_ROW_COUNT, table.width), np.float32) * np.float32(EMBEDDING_STD)

    def get_rows(rows: range) -> Tensor:
        if new_row is None:
            first_block, offset = divmod(rows.start, RANDOM_BLOCK_ROW_COUNT)
            blocks = map(draw_block, range(first_block, rows[-1] // RANDOM_BLOCK_ROW_COUNT + 1))
            values = torch.from_numpy(np.concatenate(list(blocks))[offset : offset + len(rows)])
        else:
            values = new_row.detach().cpu().repeat(len(rows), 1)
        known_values = known_rows[rows.start : rows.stop]
        values[: len(known_values)] = known_values
        return values

    table.fill_rows(get_rows)


def look_up_items(look_up: Callable[[np.ndarray], Tensor], *row_arrays: np.ndarray) -> Tensor:
    """Return the embeddings of the distinct values of `row_arrays`, and replace each value in place by its index there.

    Row 0, which stands for an item without an embedding, keeps the index 0.
    """
    distinct_rows, indices = np.unique(np.concatenate([[0], *row_arrays], None), return_inverse=True)
    start = 1
    for rows in row_arrays:
        rows[...] = indices[start : start + rows.size].reshape(rows.shape)
        start += rows.size
    return look_up(distinct_rows)


class HostTableBackend(EagerBackend):
    """Evaluates a trained model with its item table on the host, since the table may not fit on one GPU."""

    def __init__(self, module: Sort, device: devices.Device) -> None:
        super().__init__(module, {"features": module.features.numpy(force=True)}, device)
        self.item_table = module.items

    def build_inputs(self, arrays: Mapping[str, np.ndarray]) -> SortInputs:
        arrays = {name: array.copy() for name, array in arrays.items()}
        item_rows = (arrays["events"][..., 0], arrays["candidates"][..., 0])
        items = look_up_items(lambda rows: self.item_table[rows], *item_rows).to(self.device)
        tensors = dict(zip(arrays, to_tensors(arrays.values(), self.device), strict=True))
        return SortInputs(items, **self.device_embeddings, **tensors)
