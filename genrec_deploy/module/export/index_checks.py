"""Range checks, inside the graph, of the indices that a module computes from a request's values.

The bounds of the inputs do not imply that these are valid: a length can exceed its sequence. A backend would then read
other memory, wrap around or abort. The graph clamps each index instead, and counts those that were out of range.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

aten = torch.ops.aten

# An operator that takes (table, index, ...) and indexes dimension 0.
TABLE_OPERATORS = (aten.embedding, aten.embedding_bag)
# An operator that takes (tensor, dim, index, ...).
DIM_OPERATORS = (
    *(aten.gather, aten.index_select, aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_),
    *(aten.index_fill, aten.index_fill_, aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_),
    *(aten.scatter_reduce, aten.scatter_reduce_),
)
# An operator that takes (tensor, [index or None for each dimension], ...), and accepts negative indices.
LIST_OPERATORS = (aten.index, aten.index_put, aten.index_put_)
INDEXING_OPERATORS = (*TABLE_OPERATORS, *DIM_OPERATORS, *LIST_OPERATORS, aten.take, aten.take_along_dim, aten.one_hot)
INDEX_DTYPES = (torch.int32, torch.int64)


def find_unchecked_nodes(graph: Graph, input_bounds: dict[Node, tuple[float, float]]) -> set[Node]:
    """Return the nodes with an index that depends on the values of the inputs, and that `input_bounds` may not limit.

    An index that depends only on shapes is valid at every size that the module runs at.
    """
    input_bounds = dict(input_bounds)  # of the inputs and their copies, until they are modified
    dependent_nodes = set(input_bounds)
    unchecked_nodes = set()
    for node in graph.nodes:
        operator_packet = getattr(node.target, "overloadpacket", None)
        dependent_inputs = dependent_nodes.intersection(node.all_input_nodes)
        if not dependent_inputs or operator_packet in (aten.sym_size, aten.sym_numel):
            continue
        dependent_nodes.add(node)
        if node.target is aten.clone.default and node.all_input_nodes[0] in input_bounds:
            input_bounds[node] = input_bounds[node.all_input_nodes[0]]
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            for alias in _list_aliases(node.all_input_nodes[0]):
                dependent_nodes.add(alias)
                input_bounds.pop(alias, None)
        has_dependent_index = any(_is_index(input_node) for input_node in dependent_inputs)
        if operator_packet in INDEXING_OPERATORS and has_dependent_index and not _is_bounded_lookup(node, input_bounds):
            unchecked_nodes.add(node)
    return unchecked_nodes


def _list_aliases(node: Node) -> list[Node]:
    """Return `node`, and each tensor that it is a view of."""
    is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
    return [node, *_list_aliases(node.all_input_nodes[0])] if is_view else [node]


def _is_index(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype in INDEX_DTYPES


def _is_bounded_lookup(node: Node, input_bounds: dict[Node, tuple[float, float]]) -> bool:
    """Return whether `node` looks up an unmodified input whose bounds are within the embedding table."""
    if node.target is not aten.embedding.default:
        return False
    table, index = node.args[:2]
    assert isinstance(table, Node)
    if not isinstance(index, Node) or index not in input_bounds:
        return False
    row_count = table.meta["val"].shape[0]
    least, most = input_bounds[index]
    return isinstance(row_count, int) and least >= 0 and most < row_count


def clamp_index_arguments(node: Node, args: tuple[Any, ...], violation_counts: list[Tensor]) -> tuple[Any, ...]:
    """Return the `args` of an indexing `node` with its indices clamped, and append how many each clamp changed."""

    def clamp_index(index: Tensor, size: Any, allows_negative: bool = False) -> Tensor:
        clamped = index.clamp(-size if allows_negative else 0, size - 1)
        violation_counts.append((clamped != index).sum(dtype=torch.int32))
        return clamped

    operator_packet = node.target.overloadpacket  # type: ignore[union-attr]
    tensor = args[0]
    if operator_packet is aten.embedding_bag:
        args = (*args[:2], _clear_invalid_offsets(args[2], args[1].shape[0], violation_counts), *args[3:])
    if operator_packet in TABLE_OPERATORS:
        return tensor, clamp_index(args[1], tensor.shape[0]), *args[2:]
    if operator_packet in DIM_OPERATORS:
        return tensor, args[1], clamp_index(args[2], tensor.shape[args[1]]), *args[3:]
    if operator_packet in LIST_OPERATORS:
        return tensor, _clamp_index_list(tensor, args[1], clamp_index), *args[2:]
    if operator_packet is aten.one_hot:
        return clamp_index(tensor, args[1]), *args[1:]
    size = tensor.shape[args[2]] if len(args) > 2 and args[2] is not None else tensor.numel()
    return tensor, clamp_index(args[1], size, allows_negative=True), *args[2:]


def _clear_invalid_offsets(offsets: Tensor, value_count: Any, violation_counts: list[Tensor]) -> Tensor:
    """Return `offsets` if they ascend from 0 to at most `value_count`, and otherwise zeros. Append the violations."""
    next_offsets = torch.cat([offsets, offsets.new_full((1,), value_count)])[1:]
    violation_count = (offsets > next_offsets).sum(dtype=torch.int32) + (offsets[0] != 0).int()
    violation_counts.append(violation_count)
    return offsets.masked_fill(violation_count > 0, 0)


def _clamp_index_list(
    tensor: Tensor, indices: list[Tensor | None], clamp_index: Callable[..., Tensor]
) -> list[Tensor | None]:
    clamped_indices = []
    dim = 0
    for index in indices:
        if index is not None and index.dtype in INDEX_DTYPES:
            index = clamp_index(index, tensor.shape[dim], allows_negative=True)
        clamped_indices.append(index)
        dim += index.ndim if index is not None and index.dtype not in INDEX_DTYPES else 1  # a mask spans several
    return clamped_indices
