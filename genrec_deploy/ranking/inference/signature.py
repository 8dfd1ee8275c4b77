"""The inputs, outputs and dynamic axes of a ranker's two exported graphs.

The axis "slots" is the padded history length, and "listed" is the padded number of candidates.
"""

import numpy as np

from genrec_deploy.core.graph import Axis, InputSpec, Signature
from genrec_deploy.ranking.catalog.quantized_table import STORAGE_DTYPES
from genrec_deploy.ranking.config import (
    CANDIDATE_FEATURE_KINDS,
    EVENT_FEATURE_KINDS,
    FIRST_PROFILE_COLUMN,
    TYPICAL_CANDIDATE_COUNT,
    RankingConfig,
    RankingLimits,
)
from genrec_deploy.ranking.data.features import MIN_PADDED_LENGTH, Batch
from genrec_deploy.ranking.data.pooled_values import split_embeddings

# The smallest sizes to which a GPU runner pads these axes.
FIRST_CANDIDATE_BUCKET = 32
FIRST_HISTORY_BUCKET = 64

# Of the residual stream in one call of a GPU graph without kernels, whose working set is about 50 bytes for each.
MAX_STATE_ELEMENTS_WITHOUT_KERNELS = 1 << 24
MIN_BATCH_LIMIT = 2  # a dynamic axis needs two sizes


def build_signatures(config: RankingConfig, limits: RankingLimits, cache_dtype: str) -> dict[str, Signature]:
    """Return the signatures of "prefill" and "score". `cache_dtype` names the dtype of the keys and values.

    "prefill" also scores candidates, so that `predict` reads each expert's weights once instead of twice.
    """
    max_slot_count = config.sort.history + 1  # BOS takes one slot
    batch_axis = Axis(least=1, typical=1, most=limits.max_batch)
    history_axis = Axis(
        least=MIN_PADDED_LENGTH, typical=max_slot_count, most=max_slot_count, first_bucket=FIRST_HISTORY_BUCKET
    )
    candidate_axis = Axis(
        least=MIN_PADDED_LENGTH,
        typical=min(TYPICAL_CANDIDATE_COUNT, limits.max_candidates),
        most=limits.max_candidates,
        first_bucket=FIRST_CANDIDATE_BUCKET,
    )
    event_column_count = 1 + len(config.inputs.get_features(*EVENT_FEATURE_KINDS))
    events_input = InputSpec(dtype="int64", shape=("batch", "slots", event_column_count), padded_before=("slots",))
    cache_inputs, cache_axes = _build_cache_inputs(config, cache_dtype)

    prefill_inputs = _build_common_inputs(config, limits, "batch") | {"events": events_input}
    if width := config.get_pooled_width(*EVENT_FEATURE_KINDS):
        shape = ("batch", "slots", width)
        prefill_inputs["pooled_events"] = InputSpec(dtype="float32", shape=shape, padded_before=("slots",))
    if width := config.get_pooled_width("profile"):
        prefill_inputs["pooled_profile"] = InputSpec(dtype="float32", shape=("batch", width))

    prefill = Signature(
        inputs=prefill_inputs,
        outputs=("logits", *cache_inputs),
        resident_outputs=tuple(cache_inputs),
        axes={"batch": batch_axis, "slots": history_axis, "listed": candidate_axis},
    )
    score = Signature(
        inputs=_build_common_inputs(config, limits, 1) | cache_inputs,
        outputs=("logits",),
        axes={"listed": candidate_axis} | cache_axes,
    )
    return {"prefill": prefill, "score": score}


def compute_max_batch_without_kernels(config: RankingConfig, limits: RankingLimits) -> int:
    """Return the largest power of two of full requests that fit in `MAX_STATE_ELEMENTS_WITHOUT_KERNELS`, or 2."""
    request_elements = (config.max_prefix_length + limits.max_candidates) * config.sort.width
    request_count = max(MAX_STATE_ELEMENTS_WITHOUT_KERNELS // request_elements, MIN_BATCH_LIMIT)
    return 1 << (request_count.bit_length() - 1)


def _build_common_inputs(config: RankingConfig, limits: RankingLimits, batch_size: int | str) -> dict[str, InputSpec]:
    """Return the leading inputs of both graphs. `batch_size` is a fixed size or the name of an axis."""
    sort = config.sort
    schema = config.inputs
    request_column_count = FIRST_PROFILE_COLUMN + len(schema.get_features("profile"))
    candidate_column_count = 1 + len(schema.get_features(*CANDIDATE_FEATURE_KINDS))
    table_dtype = STORAGE_DTYPES[limits.table_precision]
    inputs = {
        "items": InputSpec(dtype=table_dtype, shape=(schema.item_row_count, sort.item_width), resident=True),
        "features": InputSpec(dtype="float32", shape=(schema.feature_row_count, sort.feature_width), resident=True),
        "requests": InputSpec(dtype="int64", shape=(batch_size, request_column_count)),
        "candidates": InputSpec(dtype="int64", shape=(batch_size, "listed", candidate_column_count)),
    }
    if limits.table_precision == "int8":
        inputs["items_scales"] = InputSpec(dtype="float32", shape=(schema.item_row_count, 1), resident=True)
    if width := config.get_pooled_width(*CANDIDATE_FEATURE_KINDS):
        inputs["pooled_candidates"] = InputSpec(dtype="float32", shape=(batch_size, "listed", width))
    return inputs


class InputSplitter:
    """Converts a `Batch` to the graph inputs that change with each call."""

    def __init__(self, config: RankingConfig) -> None:
        self.token_width = config.get_pooled_width(*CANDIDATE_FEATURE_KINDS)
        self.profile_width = config.get_pooled_width("profile")

    def split_batch(self, batch: Batch, with_events: bool) -> dict[str, np.ndarray]:
        """Return the inputs by name. "score" does not read the events, which may then have any shape."""
        inputs = batch._asdict()
        if self.profile_width:
            inputs["requests"], inputs["pooled_profile"] = split_embeddings(batch.requests, self.profile_width)
        if self.token_width:
            inputs["candidates"], inputs["pooled_candidates"] = split_embeddings(batch.candidates, self.token_width)
        if self.token_width and with_events:
            inputs["events"], inputs["pooled_events"] = split_embeddings(batch.events, self.token_width)
        return inputs


def _build_cache_inputs(config: RankingConfig, dtype: str) -> tuple[dict[str, InputSpec], dict[str, Axis]]:
    """Return the inputs for each layer's prefix keys and values, and their dynamic axes."""
    sort = config.sort
    max_lengths = config.prefix_key_counts
    if not sort.special_tokens:
        max_lengths[0] += 1  # the slot for BOS remains, as padding

    inputs = {}
    axes = {}
    for layer, max_length in enumerate(max_lengths):
        axis_name = f"prefix_{layer}"
        axes[axis_name] = Axis(least=1, typical=max_length, most=max(max_length, MIN_PADDED_LENGTH))
        shape = (1, axis_name, sort.heads, sort.head_width)
        inputs[f"keys_{layer}"] = InputSpec(dtype=dtype, shape=shape, resident=True)
        inputs[f"values_{layer}"] = InputSpec(dtype=dtype, shape=shape, resident=True)
    return inputs, axes
