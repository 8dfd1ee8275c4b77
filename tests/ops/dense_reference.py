"""A reference for SORT's attention, one query at a time, and its test inputs. It shares no code with `ops`."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st


class AttentionShape(NamedTuple):
    """The sizes of an attention call. A prefix length exceeds `prefix_size` if the oldest tokens were pruned."""

    prefix_size: int
    prefix_query_count: int
    candidate_count: int
    prefix_lengths: list[int]


def list_attended_keys(query_index, prefix_size, padding_count, window, tail):
    """Return the indices of the keys that a query attends to. The order is padding, prefix tokens, candidates."""
    if query_index >= prefix_size:  # a candidate attends to the whole prefix and to itself
        return [*range(padding_count, prefix_size), query_index]
    causal_indices = list(range(padding_count, query_index + 1))
    if query_index >= prefix_size - tail:  # a token of the tail attends to all earlier tokens
        return causal_indices
    return causal_indices[-window:]  # the window includes the query itself


def assert_matches_reference_attention(actual, inputs, window, tail, tolerance=1e-5):
    """Assert that `actual` is the attention of the operator's six `inputs`. At padding it need only be finite."""
    q, k, v, candidate_k, candidate_v, prefix_lengths = inputs
    assert actual.shape == q.shape
    assert actual.dtype == q.dtype
    assert actual.isfinite().all()

    keys = torch.cat([k, candidate_k], 1).double()
    values = torch.cat([v, candidate_v], 1).double()
    prefix_size = k.shape[1]
    token_count = keys.shape[1]
    first_query_index = token_count - q.shape[1]
    for batch_index, prefix_length in enumerate(prefix_lengths.tolist()):
        padding_count = max(prefix_size - prefix_length, 0)
        for query_index in range(max(first_query_index, padding_count), token_count):
            key_indices = list_attended_keys(query_index, prefix_size, padding_count, window, tail)
            query = q[batch_index, query_index - first_query_index].double()
            scores = (keys[batch_index, key_indices] * query).sum(-1) / q.shape[-1] ** 0.5
            expected = (scores.softmax(0)[..., None] * values[batch_index, key_indices]).sum(0)
            error = (actual[batch_index, query_index - first_query_index] - expected).abs().max()
            assert error <= tolerance, (batch_index, query_index)


def make_attention_inputs(shape, head_count=2, head_dim=4, dtype=torch.float32):
    """Return random q, k, v, candidate_k and candidate_v, and then prefix_lengths, for an `AttentionShape`."""
    prefix_size, prefix_query_count, candidate_count, prefix_lengths = shape
    generator = torch.Generator().manual_seed(prefix_size)
    token_counts = (prefix_query_count + candidate_count, prefix_size, prefix_size, candidate_count, candidate_count)
    tensors = [
        torch.randn(len(prefix_lengths), token_count, head_count, head_dim, generator=generator).to(dtype)
        for token_count in token_counts
    ]
    return *tensors, torch.tensor(prefix_lengths)


@st.composite
def draw_attention_shape(draw, prefix_sizes, candidate_counts):
    """Draw an `AttentionShape` from the strategies `prefix_sizes` and `candidate_counts`."""
    prefix_size = draw(prefix_sizes)
    prefix_lengths = draw(st.lists(st.just(prefix_size) | st.integers(0, prefix_size + 9), min_size=1, max_size=3))
    prefix_query_count = draw(st.sampled_from([0, prefix_size]) | st.integers(0, prefix_size))
    return AttentionShape(prefix_size, prefix_query_count, draw(candidate_counts), prefix_lengths)
