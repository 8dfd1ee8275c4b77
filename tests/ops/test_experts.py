"""The PyTorch implementations of the routed experts: their outputs and gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genrec_deploy.ops import experts
from tests.ops.experts_reference import ROUTING_CASES, RoutingCase, make_expert_inputs, run_reference_experts


def compute_output_and_gradients(implementation, case, use_autocast):
    """Return the output, and then the gradient of each floating-point input. Equal cases use equal random values."""
    x, expert_indices, routing_weights, up_weight, down_weight = make_expert_inputs(case)
    leaves = [tensor.requires_grad_() for tensor in (x, routing_weights, up_weight, down_weight)]
    with torch.enable_grad(), torch.autocast("cpu", enabled=use_autocast):
        output = implementation(x, expert_indices, routing_weights, up_weight, down_weight)
    gradients = torch.autograd.grad(output, leaves, torch.randn(output.shape))
    return output, *gradients


@pytest.mark.parametrize(
    "implementation", [experts.OPERATOR, experts.CPU_OPERATOR, experts.run_experts_sorted, experts.run_experts_blocked]
)
@given(case=ROUTING_CASES)
def test_implementation_matches_the_reference(implementation, case):
    inputs = make_expert_inputs(case)
    torch.testing.assert_close(implementation(*inputs), run_reference_experts(*inputs))


@pytest.mark.parametrize("is_skewed", [False, True])
def test_blocked_experts_copy_a_bounded_number_of_weights_for_many_tokens(monkeypatch, is_skewed):
    inputs = make_expert_inputs(RoutingCase(token_count=701, expert_count=3, top_k=2, is_skewed=is_skewed))
    block_counts = []
    swiglu = experts.swiglu
    monkeypatch.setattr(experts, "swiglu", lambda x: block_counts.append(len(x)) or swiglu(x))
    torch.testing.assert_close(experts.run_experts_blocked(*inputs), run_reference_experts(*inputs))
    assert block_counts == [3 * 3 + 1]  # blocks of 64 slots would be 25


@given(case=ROUTING_CASES, use_autocast=st.booleans())
def test_training_output_and_gradients_match_the_dense_implementation(case, use_autocast):
    actual_tensors = compute_output_and_gradients(experts.routed_experts, case, use_autocast)
    expected_tensors = compute_output_and_gradients(experts.run_experts_dense, case, use_autocast=False)
    tolerance = 0.05 if use_autocast else 1e-5
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        scale = 1 + expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
