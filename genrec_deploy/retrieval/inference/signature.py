"""The inputs, outputs and dynamic axes of the exported search graph, and the conversion of tokens to those inputs.

It does not import torch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.graph import Axis, InputSpec, Signature
from genrec_deploy.retrieval.catalog.tables import MAX_ITEMS
from genrec_deploy.retrieval.catalog.trie import DENSE_TABLES, Trie, get_level_layouts
from genrec_deploy.retrieval.config import RetrievalConfig, RetrievalLimits
from genrec_deploy.retrieval.data.tokens import MIN_SEQUENCE_LENGTH, ROLE_LIST_COLUMN_COUNT, Tokens
from genrec_deploy.retrieval.inference.filters import get_max_filter_rows

SEARCH_GRAPH = "search"

# ONNX Runtime's softmax sums in SIMD lanes, so it is bit-identical only for offsets that differ by a multiple of 4.
# In int8, a difference in the last bit can change a quantized activation, so a response would depend on its batch.
INT8_ALIGNMENT = 4
# ONNX Runtime's matmul sums longer rows in blocks, and a history's offset would move the block boundaries.
INT8_MAX_PACKED_WIDTH = 128

TYPICAL_BATCH_SIZE = 32
TYPICAL_HISTORY_LENGTH = 8  # in items
FIRST_WIDTH_BUCKET = 32
FIRST_ROLE_LIST_BUCKET = 128
MAX_SPECIAL_TOKENS = 2  # in a T5's input: the user token and the end token

InputBuilder = Callable[[Tokens], Sequence[np.ndarray]]


class _InputGroup(NamedTuple):
    """Some of the graph's inputs, and the dynamic axes that only they use."""

    inputs: dict[str, InputSpec]
    axes: dict[str, Axis]


def count_shared_prefix_tokens(config: RetrievalConfig) -> int:
    """Return the number of leading tokens that are the same in every prompt of a language model's student.

    The graph stores their keys and values, and its input omits them. The result is 0 for any other model.
    """
    if not (config.language and config.student):
        return 0
    template = config.vocabulary.template
    count = 0
    # The last token of the empty history's prompt is excluded, so that every prompt keeps at least one token.
    for token, empty_prompt_token in zip(template.before, template.empty[:-1], strict=False):
        if token != empty_prompt_token:
            break
        count += 1
    return count


def _get_max_width(config: RetrievalConfig) -> int:
    """Return the maximum of the "width" axis. It exceeds the minimum, because a dynamic axis needs two sizes."""
    if config.model == "sid-mlp-item":  # one column for the query token, and one for each item
        return max(1 + config.vocabulary.history, MIN_SEQUENCE_LENGTH + 1)
    max_input_length = config.vocabulary.max_sequence_length - count_shared_prefix_tokens(config)
    return max(max_input_length, MIN_SEQUENCE_LENGTH + 1)


def _should_pack_rows(config: RetrievalConfig, device: Device, precision: Precision) -> bool:
    if device != "cpu" or config.model == "language-model":
        return False
    return precision != "int8" or config.vocabulary.max_sequence_length <= INT8_MAX_PACKED_WIDTH


def make_input_builder(config: RetrievalConfig, device: Device, precision: Precision) -> InputBuilder:
    """Return the function that converts tokens to the encoder's inputs, which precede the trie's tables."""
    vocabulary = config.vocabulary
    if config.model == "sid-mlp-pp":
        return partial(
            Tokens.group_by_role, token_roles=vocabulary.get_token_roles(), role_count=vocabulary.level_count
        )

    if config.model == "sid-mlp-item":
        return partial(Tokens.to_item_grid, level_count=vocabulary.level_count)

    build_rows: InputBuilder = Tokens.to_separate_rows
    if _should_pack_rows(config, device, precision):
        alignment = INT8_ALIGNMENT if precision == "int8" else 1
        build_rows = partial(Tokens.to_packed_rows, max_width=_get_max_width(config), alignment=alignment)

    prefix_length = count_shared_prefix_tokens(config)
    if prefix_length:
        return lambda tokens: build_rows(tokens.drop_prefix(prefix_length))
    return build_rows


def build_search_signature(config: RetrievalConfig, limits: RetrievalLimits, trie: Trie) -> Signature:
    """Return the signature of `SearchModule`. `trie` supplies the typical sizes of the dynamic table axes."""
    max_width = _get_max_width(config)
    width_axis = Axis(least=MIN_SEQUENCE_LENGTH, typical=max_width, most=max_width, first_bucket=FIRST_WIDTH_BUCKET)
    batch_axis = Axis(least=1, typical=min(TYPICAL_BATCH_SIZE, limits.max_batch), most=limits.max_batch)
    if config.model == "sid-mlp-pp":
        encoder_group = _describe_role_inputs(config, batch_axis)
    elif config.model == "sid-mlp-item":
        grid = InputSpec(dtype="int64", shape=("users", "width", config.vocabulary.level_count))
        encoder_group = _InputGroup({"tokens": grid}, {})
    else:
        encoder_group = _describe_row_inputs(batch_axis)
    trie_group = _describe_trie_inputs(config.vocabulary.codebooks, trie)
    filter_group = _describe_filter_inputs(config.vocabulary.codebooks, trie_group)
    intermediate_outputs = tuple(list_intermediate_outputs(config))
    return Signature(
        inputs=encoder_group.inputs | trie_group.inputs | filter_group.inputs,
        outputs=("leaves", "scores", *intermediate_outputs),
        resident_outputs=intermediate_outputs,
        axes={"width": width_axis, "users": batch_axis} | encoder_group.axes | trie_group.axes | filter_group.axes,
    )


def has_filter_inputs(signature: Signature) -> bool:
    """Return whether a search graph takes filter tables."""
    return "filter_0" in signature.inputs


def list_intermediate_outputs(config: RetrievalConfig) -> dict[str, str]:
    """Return the title of each graph output that helps to locate a parity failure, by name and in output order.

    The search computes these values anyway.
    """
    titles = {"mean_state": "the encoder"}
    if config.student:
        titles["read_out"] = "the read-out"
    for level in range(1, config.vocabulary.level_count):
        titles[f"scores_{level}"] = f"level {level}"
    return titles


def _describe_row_inputs(batch_axis: Axis) -> _InputGroup:
    """Describe the arrays of `Tokens.to_packed_rows`: "owner" holds the history indices, and "row" the row indices."""
    inputs = {
        "tokens": InputSpec(dtype="int64", shape=("rows", "width")),
        "owner": InputSpec(dtype="int64", shape=("rows", "width"), padding=-1),
        "row": InputSpec(dtype="int64", shape=("users",)),
    }
    row_axis = Axis(least=1, typical=(batch_axis.typical + 1) // 2, most=batch_axis.most)
    return _InputGroup(inputs, {"rows": row_axis})


def _describe_role_inputs(config: RetrievalConfig, batch_axis: Axis) -> _InputGroup:
    """Describe the arrays of `Tokens.group_by_role`.

    Each role's list has one token for each item. The last list also has the separators and the other special tokens,
    and so has its own axis.
    """
    vocabulary = config.vocabulary
    inputs = {
        "role": InputSpec(dtype="int64", shape=("users", "width"), padding=-1),
        "rank": InputSpec(dtype="int64", shape=("users", "width")),
    }
    axis_names = ["items"] * (vocabulary.level_count - 1) + ["last"]
    for role, axis_name in enumerate(axis_names):
        inputs[f"list_{role}"] = InputSpec(dtype="int64", shape=(axis_name, ROLE_LIST_COLUMN_COUNT))

    max_tokens_per_item = 1 + len(vocabulary.template.between)
    max_length = batch_axis.most * (vocabulary.history * max_tokens_per_item + MAX_SPECIAL_TOKENS)
    typical_length = min(TYPICAL_HISTORY_LENGTH * batch_axis.typical, max_length)
    axis = Axis(least=MIN_SEQUENCE_LENGTH, typical=typical_length, most=max_length, first_bucket=FIRST_ROLE_LIST_BUCKET)
    return _InputGroup(inputs, dict.fromkeys(axis_names, axis))


def _describe_trie_inputs(codebooks: Sequence[int], trie: Trie) -> _InputGroup:
    """Describe the trie's tables. A table's first axis is dynamic if its length depends on the catalog."""
    inputs = {}
    axes = {}
    for level, layout in enumerate(get_level_layouts(codebooks)):
        for table_kind in layout:
            if layout is DENSE_TABLES:
                axis_kind, max_length = "nodes", codebooks[0]
            elif table_kind == "slots":
                axis_kind, max_length = "fan_out", codebooks[level]
            elif table_kind == "first":
                axis_kind, max_length = "bounds", MAX_ITEMS + 1
            else:
                axis_kind, max_length = "children", MAX_ITEMS + 1

            table_name = f"{table_kind}_{level}"
            table = trie.tables[table_name]
            shape: tuple[int | str, ...] = table.shape
            if level > 0 and max_length > 1:
                axis_name = f"{axis_kind}_{level}"
                # A filter table has the fan-out axis too, and must not be padded along it.
                axes[axis_name] = Axis(least=1, typical=len(table), most=max_length, first_bucket=None)
                shape = (axis_name, *shape[1:])
            inputs[table_name] = InputSpec(dtype=table.dtype.name, shape=shape, resident=True)
    return _InputGroup(inputs, axes)


def _describe_filter_inputs(codebooks: Sequence[int], trie_group: _InputGroup) -> _InputGroup:
    """Describe the filter tables of `retrieval.inference.filters`. Their padding permits every candidate."""
    inputs = {}
    axes = {}
    for level, layout in enumerate(get_level_layouts(codebooks)):
        row_axis = f"filter_rows_{level}" if level else "users"
        if level:
            axes[row_axis] = Axis(least=1, typical=1, most=get_max_filter_rows(codebooks))
        columns = codebooks[level] if layout is DENSE_TABLES else trie_group.inputs[f"slots_{level}"].shape[0]
        inputs[f"filter_{level}"] = InputSpec(dtype="float32", shape=(row_axis, columns))
    return _InputGroup(inputs, axes)
