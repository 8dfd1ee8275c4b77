"""Converts the filters of a batch of requests to the tables that the beam search reads. See docs/filters.md.

An attribute filter may select much of the catalog. It becomes a restricted trie, which is cached, and which a whole
batch shares.

`allow` and `exclude` list few items. They become one *filter table* for each level, with a column for each candidate
and a row for each trie node that has a listed item below it. Each beam carries its row, and reads MASKED_SCORE for a
candidate that has no eligible item, or else that candidate's row in the next table. The first table has a row for
each request. In the others, row 0 is all zeros, so it permits every candidate and leads to row 0 again.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from genrec_deploy.data.lru_cache import SizedLruCache
from genrec_deploy.data.requests.columns import RequestColumn
from genrec_deploy.retrieval.catalog.attributes import AttributeFilter
from genrec_deploy.retrieval.catalog.trie import MASKED_SCORE, Trie
from genrec_deploy.retrieval.catalog.trie_index import TrieIndex, list_candidate_counts
from genrec_deploy.retrieval.data.assets import RetrievalAssets

MIN_CACHE_BYTES = 64 << 20
CACHE_BYTES_PER_ITEM = 128  # enough for about eight filters of a large catalog
STRING_OVERHEAD_BYTES = 100  # of a value in a cache key
MAX_FILTER_ROWS = 1 << 21  # fp32 holds every row index exactly
MAX_FILTER_CELLS = (1 << 31) - 1  # some GPU kernels count elements in 32 bits
REQUEST_SHIFT = 32  # a key has a request's index in its high bits, and a position or a node in its low bits
LOW_BITS = (1 << REQUEST_SHIFT) - 1


def get_max_filter_rows(codebooks: Sequence[int]) -> int:
    """Return the maximum row count of a filter table. It needs at most one row for each listed item, plus one."""
    return min(MAX_FILTER_ROWS, MAX_FILTER_CELLS // max(codebooks))


class RequestFilter(NamedTuple):
    """The items that one request may return. The IDs are not validated yet.

    Attributes:
        excluded: Lists of IDs that it must not return.
        allowed: The only IDs that it may return, or None for any.
        attributes: The attribute values that an item needs. An empty filter accepts every item.
    """

    excluded: Sequence[RequestColumn] = ()
    allowed: RequestColumn | None = None
    attributes: AttributeFilter = frozenset()

    def count_ids(self) -> int:
        """Return the number of IDs in `excluded` and `allowed`."""
        return sum(map(len, self.excluded)) + (0 if self.allowed is None else len(self.allowed))


class SearchSpace(NamedTuple):
    """The items that pass one attribute filter.

    Attributes:
        device_tables: The tables of `trie`, as `Runner.to_device` returns them.
        item_mask: Whether each catalog row passes, or None if there is no filter.
        byte_count: The size of the arrays that it does not share with the unrestricted trie.
    """

    trie: Trie
    device_tables: list[Any]
    item_mask: np.ndarray | None = None
    byte_count: int = 0


class ListedItems(NamedTuple):
    """The items of a search space that each request of a batch lists.

    Attributes:
        keys: The sorted and distinct keys of a request and an item's position.
        is_allow_list: `(batch,)`. Whether a request may return only its items, or else only the other items.
    """

    keys: np.ndarray
    is_allow_list: np.ndarray


class FilterCompiler:
    """Compiles the filters of one model. It is safe to call from several threads.

    Attributes:
        full_space: The search space of a request with no attribute filter.
        cache: The search spaces of recent attribute filters.
    """

    def __init__(self, assets: RetrievalAssets, trie: Trie, to_device: Callable[[np.ndarray], Any]) -> None:
        """Put the tables of `trie` on the device. The first filtered request indexes the trie."""
        self.assets = assets
        self.to_device = to_device
        self.full_space = SearchSpace(trie, list(map(to_device, trie.tables.values())))
        self._candidate_counts = list_candidate_counts(trie, assets.config.vocabulary.codebooks)
        self._open_tables = [np.zeros((1, count), np.float32) for count in self._candidate_counts[1:]]
        self.cache = SizedLruCache[SearchSpace](max(MIN_CACHE_BYTES, CACHE_BYTES_PER_ITEM * len(assets.catalog)))

    @cached_property
    def _index(self) -> TrieIndex:
        codebooks = self.assets.config.vocabulary.codebooks
        return TrieIndex.from_trie(self.full_space.trie, codebooks, len(self.assets.catalog))

    def get_search_space(self, attribute_filter: AttributeFilter) -> SearchSpace:
        """Return the cached search space of a filter whose attributes exist, or compile it."""
        if not attribute_filter:
            return self.full_space
        space = self.cache.get(attribute_filter)
        if space is None:
            space = self._compile_search_space(attribute_filter)
            self.cache.put(attribute_filter, space, space.byte_count)
        return space

    def _compile_search_space(self, attribute_filter: AttributeFilter) -> SearchSpace:
        assert self.assets.attributes
        item_mask = self.assets.attributes.compute_item_mask(attribute_filter, len(self.assets.catalog))
        trie = self._index.restrict_trie(item_mask)
        full_trie = self.full_space.trie
        device_tables = list(self.full_space.device_tables)
        byte_count = item_mask.nbytes + trie.leaf_first.nbytes + trie.leaf_items.nbytes
        byte_count += sum(len(value) + STRING_OVERHEAD_BYTES for _, values in attribute_filter for value in values)
        for table_index, (name, table) in enumerate(trie.tables.items()):
            if table is not full_trie.tables[name]:
                device_tables[table_index] = self.to_device(table)
                byte_count += table.nbytes
        return SearchSpace(trie, device_tables, item_mask, byte_count)

    def find_listed_items(self, filters: Sequence[RequestFilter], space: SearchSpace) -> ListedItems | None:
        """Look up the IDs of `filters`, and ignore those outside `space`. Return None if no filter has a list.

        Raises:
            TypeError: An ID is neither a string nor an integer.
        """
        excluded = [(i, ids) for i, request_filter in enumerate(filters) for ids in request_filter.excluded]
        allowed = [(i, ids) for i, (_, ids, _) in enumerate(filters) if ids is not None]
        if not (excluded or allowed):
            return None
        is_allow_list = np.array([request_filter.allowed is not None for request_filter in filters])
        if not allowed:
            return ListedItems(self._find_keys(excluded, space), is_allow_list)
        keys = self._find_keys(allowed, space)
        if excluded:
            excluded_keys = self._find_keys(excluded, space)
            keys = keys[~_contains_keys(excluded_keys, keys)]
            keys = np.sort(np.concatenate([keys, excluded_keys[~is_allow_list[excluded_keys >> REQUEST_SHIFT]]]))
        return ListedItems(keys, is_allow_list)

    def _find_keys(self, id_lists: list[tuple[int, RequestColumn]], space: SearchSpace) -> np.ndarray:
        """Return the sorted and distinct keys of pairs of a request's index and a list of IDs."""
        request_indices, columns = zip(*id_lists, strict=True)
        rows = self.assets.catalog.ids.find_column_rows(columns)
        positions = self._index.positions.take(rows)
        is_eligible = (rows | positions) >= 0
        if space.item_mask is not None:
            is_eligible &= space.item_mask.take(rows)
        keys = (np.array(request_indices, np.int64) << REQUEST_SHIFT).repeat(list(map(len, columns))) | positions
        keys = keys[is_eligible]
        keys.sort()
        return keys[_mark_run_starts(keys)]

    def build_tables(self, batch_size: int, listed: ListedItems | None, space: SearchSpace) -> list[np.ndarray]:
        """Return the filter table of each level."""
        root_table = np.zeros((batch_size, self._candidate_counts[0]), np.float32)
        if listed is None:
            return [root_table, *self._open_tables]

        # Each pass describes the distinct pairs of a request and a child that have a listed item, from the leaves up.
        is_allow_list = listed.is_allow_list
        allow_list_count = np.count_nonzero(is_allow_list)
        keys = listed.keys & ~LOW_BITS | self._index.leaves.take(listed.keys & LOW_BITS)
        is_start = _mark_run_starts(keys)
        keys = keys[is_start]
        item_offsets = np.append(is_start.nonzero()[0], len(is_start))  # into `listed.keys`
        next_rows = np.zeros(len(keys), np.float32)
        tables = []
        for level, level_index in reversed(list(enumerate(self._index.levels))):
            requests = keys >> REQUEST_SHIFT
            children = keys & LOW_BITS
            if allow_list_count < batch_size:
                is_fully_listed = item_offsets[1:] - item_offsets[:-1] == level_index.count_items(space.trie, children)
                next_rows[is_fully_listed & ~is_allow_list.take(requests)] = MASKED_SCORE
            if level == 0:
                root_table[is_allow_list] = MASKED_SCORE
                root_table[requests, level_index.slots.take(children)] = next_rows
                break

            keys = keys - children + level_index.parents.take(children)
            is_start = _mark_run_starts(keys)
            starts = is_start.nonzero()[0]
            table = np.zeros((1 + len(starts), self._candidate_counts[level]), np.float32)
            if allow_list_count:
                table[1:][is_allow_list.take(requests.take(starts))] = MASKED_SCORE
            table[is_start.cumsum(), level_index.slots.take(children)] = next_rows
            tables.append(table)
            keys = keys.take(starts)
            item_offsets = np.append(item_offsets.take(starts), item_offsets[-1])
            next_rows = np.arange(1, len(table), dtype=np.float32)
        return [root_table, *reversed(tables)]

    def mark_eligible_items(self, listed: ListedItems, request_indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return whether each request in `request_indices` may return the live item in that entry of `rows`."""
        keys = request_indices << REQUEST_SHIFT | self._index.positions.take(rows)
        return _contains_keys(listed.keys, keys) == listed.is_allow_list.take(request_indices)


def _mark_run_starts(sorted_keys: np.ndarray) -> np.ndarray:
    is_start = np.ones(len(sorted_keys), bool)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_start[1:])
    return is_start


def _contains_keys(sorted_keys: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return sorted_keys.searchsorted(queries) < sorted_keys.searchsorted(queries, "right")
