"""The prefix trie of a catalog's semantic IDs, as the tables that the beam search reads. See docs/retrieval.md.

At each level, the nodes are the distinct prefixes before that level, and the children are the distinct prefixes that
end with it. The last level's children are the leaves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from genrec_deploy.artifacts.arrays import load_arrays, save_arrays
from genrec_deploy.retrieval.catalog.tables import Catalog

TRIE_DIRECTORY = "trie"  # within a bundle
MASKED_SCORE = -1e9  # added to a candidate that must not be selected; finite, so that no backend turns it into NaN
MAX_DENSE_CELLS = 1 << 18

# The two layouts of a level's tables. With the level as a suffix, these are the names of graph inputs and of files.
DENSE_TABLES = (
    "absent",  # (nodes, codes): MASKED_SCORE if no item has this prefix, else 0
    "closed",  # (nodes, codes): MASKED_SCORE if no live item has this prefix, else 0
    "child",  # (nodes, codes): the child's index
)
SPARSE_TABLES = (
    "first",  # (nodes + 1,): a node's children are the indices in range(first[node], first[node + 1])
    "code",  # (children,): the child's last code
    "closed",  # (children,): MASKED_SCORE if no live item has this prefix, else 0
    "slots",  # (max fan-out,): 0, 1, 2, ...; the graph reads the maximum fan-out from this table's length
)


def get_level_layouts(codebooks: Sequence[int]) -> list[tuple[str, ...]]:
    """Return `DENSE_TABLES` or `SPARSE_TABLES` for each level.

    The choice depends only on the codebook sizes, so that the catalog can change under a compiled graph. The first two
    levels have few nodes with many children each, for which a dense row is cheaper than a list of children.
    """
    layouts: list[tuple[str, ...]] = []
    for level in range(len(codebooks)):
        is_dense = level == 0 or (level == 1 and math.prod(codebooks[:2]) <= MAX_DENSE_CELLS)
        layouts.append(DENSE_TABLES if is_dense else SPARSE_TABLES)
    return layouts


def list_table_names(codebooks: Sequence[int]) -> list[str]:
    """Return the names of every level's tables, such as "closed_2", in the order in which the search takes them."""
    return [f"{name}_{level}" for level, layout in enumerate(get_level_layouts(codebooks)) for name in layout]


@dataclass(frozen=True)
class Trie:
    """The tables that constrain the beam search to a catalog, and the mapping from its results to items.

    Attributes:
        tables: The inputs of the search, in the order of `list_table_names`.
        leaf_first: `(leaves + 1,)`. A leaf's items are `leaf_items[leaf_first[leaf] : leaf_first[leaf + 1]]`.
        leaf_items: The catalog rows of the live items, sorted by semantic ID.
    """

    tables: dict[str, np.ndarray]
    leaf_first: np.ndarray
    leaf_items: np.ndarray

    @classmethod
    def from_catalog(cls, catalog: Catalog, codebooks: Sequence[int]) -> "Trie":
        """Build the trie of `catalog` for a model whose codebooks have the sizes `codebooks`."""
        sorted_rows = catalog.sorted_rows
        prefix_starts = catalog.find_prefix_starts()
        is_live = catalog.live[sorted_rows]
        tables: list[np.ndarray] = []
        for level, layout in enumerate(get_level_layouts(codebooks)):
            node_starts = prefix_starts[level]
            child_starts = prefix_starts[level + 1]
            first_child = np.append(child_starts.searchsorted(node_starts), len(child_starts)).astype(np.int32)
            fan_outs = np.diff(first_child)
            child_codes = catalog.codes[sorted_rows[child_starts], level]
            has_live_item = np.logical_or.reduceat(is_live, child_starts)
            child_closed = np.where(has_live_item, 0, MASKED_SCORE).astype(np.float32)
            if layout is DENSE_TABLES:
                tables += _build_dense_tables(fan_outs, child_codes, child_closed, codebooks[level])
            else:
                tables += [first_child, child_codes, child_closed, np.arange(fan_outs.max(), dtype=np.int32)]
        live_counts_before = np.append(0, is_live.cumsum())
        leaf_first = live_counts_before[np.append(prefix_starts[-1], len(sorted_rows))]
        return cls(dict(zip(list_table_names(codebooks), tables, strict=True)), leaf_first, sorted_rows[is_live])

    @classmethod
    def load(cls, bundle_directory: Path, codebooks: Sequence[int]) -> "Trie":
        """Read the trie of a bundle."""
        arrays = load_arrays(bundle_directory / TRIE_DIRECTORY)
        tables = {name: arrays[name] for name in list_table_names(codebooks)}
        return cls(tables, arrays["leaf_first"], arrays["leaf_items"])

    def save(self, bundle_directory: Path) -> None:
        """Write the trie into a bundle."""
        save_arrays(bundle_directory / TRIE_DIRECTORY, self.to_arrays())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that `save` writes, by name."""
        return self.tables | {"leaf_first": self.leaf_first, "leaf_items": self.leaf_items}


def _build_dense_tables(
    fan_outs: np.ndarray, child_codes: np.ndarray, child_closed: np.ndarray, codebook_size: int
) -> list[np.ndarray]:
    """Scatter one level's children into `(nodes, codes)` tables, in the order of `DENSE_TABLES`."""
    shape = (len(fan_outs), codebook_size)
    parent_nodes = np.arange(len(fan_outs)).repeat(fan_outs)
    absent = np.full(shape, MASKED_SCORE, np.float32)
    absent[parent_nodes, child_codes] = 0
    closed = np.full(shape, MASKED_SCORE, np.float32)
    closed[parent_nodes, child_codes] = child_closed
    child_indices = np.zeros(shape, np.int32)
    child_indices[parent_nodes, child_codes] = np.arange(len(child_codes))
    return [absent, closed, child_indices]
