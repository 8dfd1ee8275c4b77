"""A reference for the routed experts, one token at a time, and its test inputs. It shares no code with `ops`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st


class RoutingCase(NamedTuple):
    """The sizes of a routing. If `is_skewed`, every token selects the first expert, and none is padding."""

    token_count: int
    expert_count: int
    top_k: int
    is_skewed: bool


ROUTING_CASES = st.builds(
    RoutingCase,
    token_count=st.sampled_from([1, 2, 63, 64, 65, 129]),
    expert_count=st.integers(3, 6),
    top_k=st.integers(1, 2),
    is_skewed=st.booleans(),
)


def make_expert_inputs(case, width=8, hidden_width=5):
    """Seed PyTorch, and return the operator's five inputs for a `RoutingCase`. No token selects the last expert."""
    token_count, expert_count, top_k, is_skewed = case
    torch.manual_seed(token_count)
    router_scores = torch.rand(token_count, expert_count - 1)
    if is_skewed:
        router_scores[:, 0] += 1
    padding_rate = 0 if is_skewed else 0.2
    valid_mask = torch.rand(token_count, 1) > padding_rate
    expert_indices = router_scores.topk(top_k).indices.where(valid_mask, expert_count)
    routing_weights = torch.rand(token_count, top_k) * valid_mask
    up_weight = torch.randn(expert_count, width, 2 * hidden_width) / width**0.5
    down_weight = torch.randn(expert_count, hidden_width, width) / hidden_width**0.5
    x = torch.randn(token_count, width)
    return x, expert_indices, routing_weights, up_weight, down_weight


def run_reference_experts(x, expert_indices, routing_weights, up_weight, down_weight):
    """Return each token's weighted sum of its experts' outputs, in fp32."""
    expert_count, hidden_width, _ = down_weight.shape
    output = torch.zeros(x.shape)
    for token in range(len(x)):
        for expert, routing_weight in zip(expert_indices[token], routing_weights[token], strict=True):
            if expert >= expert_count:  # padding
                continue
            gate, value = (x[token].float() @ up_weight[expert].float()).split(hidden_width)
            output[token] += routing_weight * ((F.silu(gate) * value) @ down_weight[expert].float())
    return output
