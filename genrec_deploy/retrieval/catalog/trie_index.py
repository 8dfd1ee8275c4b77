"""The paths from a trie's items up to its root, from which a filter's tables are built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from genrec_deploy.retrieval.catalog.trie import DENSE_TABLES, MASKED_SCORE, Trie, get_level_layouts


class LevelIndex(NamedTuple):
    """Describes each child of one level.

    Attributes:
        parents: `(children,)`. The child's node.
        slots: `(children,)`. The child's index among its node's candidates in the search.
        first_leaves: `(children + 1,)`. The leaves below a child are `range(first_leaves[i], first_leaves[i + 1])`.
    """

    parents: np.ndarray
    slots: np.ndarray
    first_leaves: np.ndarray

    def count_items(self, trie: Trie, children: np.ndarray) -> np.ndarray:
        """Return the number of items below each of `children` in `trie`, which may be a restricted one."""
        first_leaves = self.first_leaves
        return trie.leaf_first.take(first_leaves[1:].take(children)) - trie.leaf_first.take(first_leaves.take(children))


def list_candidate_counts(trie: Trie, codebooks: Sequence[int]) -> list[int]:
    """Return the number of candidates that a beam has at each level."""
    return [
        codebooks[level] if layout is DENSE_TABLES else len(trie.tables[f"slots_{level}"])
        for level, layout in enumerate(get_level_layouts(codebooks))
    ]


@dataclass(frozen=True)
class TrieIndex:
    """The inverse of a trie's tables. A live item's *position* is its index in `trie.leaf_items`.

    Attributes:
        positions: `(items,)`. The position of each catalog row, or -1 for a withdrawn item.
        leaves: `(live items,)`. The leaf of each position.
    """

    trie: Trie
    levels: list[LevelIndex]
    positions: np.ndarray
    leaves: np.ndarray

    @classmethod
    def from_trie(cls, trie: Trie, codebooks: Sequence[int], item_count: int) -> "TrieIndex":
        """Index `trie`, whose catalog has `item_count` rows, in time linear in that count."""
        positions = np.full(item_count, -1, np.int32)
        positions[trie.leaf_items] = np.arange(len(trie.leaf_items), dtype=np.int32)
        first_leaves = np.arange(len(trie.leaf_first), dtype=np.int32)
        leaves = first_leaves[:-1].repeat(np.diff(trie.leaf_first))

        levels: list[LevelIndex] = []
        for level, layout in reversed(list(enumerate(get_level_layouts(codebooks)))):
            if layout is DENSE_TABLES:
                parents, slots = (trie.tables[f"absent_{level}"] == 0).nonzero()
                first_children = parents.searchsorted(np.arange(parents[-1] + 2))
            else:
                first_children = trie.tables[f"first_{level}"]
                parents = np.arange(len(first_children) - 1, dtype=np.int32).repeat(np.diff(first_children))
                slots = np.arange(len(parents), dtype=np.int32) - first_children[parents]
            levels.insert(0, LevelIndex(parents, slots.astype(np.uint16), first_leaves))
            first_leaves = first_leaves[first_children]
        return cls(trie, levels, positions, leaves)

    def restrict_trie(self, item_mask: np.ndarray) -> Trie:
        """Return the trie in which the catalog rows outside `item_mask` are withdrawn. It shares the other tables."""
        is_eligible = item_mask[self.trie.leaf_items]
        counts_before = np.zeros(len(is_eligible) + 1, np.int32)
        is_eligible.cumsum(out=counts_before[1:])
        leaf_first = counts_before[self.trie.leaf_first]

        tables = dict(self.trie.tables)
        for level, (parents, slots, first_leaves) in enumerate(self.levels):
            name = f"closed_{level}"
            child_closed = (np.diff(leaf_first[first_leaves]) == 0) * np.float32(MASKED_SCORE)
            if tables[name].ndim == 1:
                tables[name] = child_closed
            else:
                tables[name] = tables[name].copy()
                tables[name][parents, slots] = child_closed
        return replace(self.trie, tables=tables, leaf_first=leaf_first, leaf_items=self.trie.leaf_items[is_eligible])
