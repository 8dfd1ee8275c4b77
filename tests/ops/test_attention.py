"""The PyTorch implementations of the sparse attention: their outputs, and how their cost scales."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from genrec_deploy.ops import attention
from tests.ops.dense_reference import (
    AttentionShape,
    assert_matches_reference_attention,
    draw_attention_shape,
    make_attention_inputs,
)


class TensorSizeMode(TorchDispatchMode):
    """Records the element count of the largest tensor that any operator returns."""

    max_element_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        if isinstance(output, torch.Tensor):
            self.max_element_count = max(self.max_element_count, output.numel())
        return output


def measure_cost(implementation, prefix_size):
    """Return the FLOP count and the largest tensor's element count of one forward pass in training, as a tensor."""
    q, *other_inputs = make_attention_inputs(AttentionShape(prefix_size, prefix_size, 8, [prefix_size]))
    with FlopCounterMode(display=False) as flop_counter, TensorSizeMode() as tensor_sizes:
        implementation(q.requires_grad_(), *other_inputs, window=32, tail=16)
    return torch.tensor([flop_counter.get_total_flops(), tensor_sizes.max_element_count])


@pytest.mark.parametrize("implementation", [attention.OPERATOR, attention.compute_banded_attention])
@given(
    shape=draw_attention_shape(st.integers(1, 70), st.integers(1, 5)),
    window=st.integers(1, 12),
    tail=st.integers(0, 9),
    requires_grad=st.booleans(),
)
def test_implementation_matches_the_reference(implementation, shape, window, tail, requires_grad):
    inputs = make_attention_inputs(shape)
    inputs[0].requires_grad_(requires_grad)
    actual = implementation(*inputs, window, tail)
    assert_matches_reference_attention(actual, inputs, window, tail)


def test_banded_cost_is_linear_and_dense_cost_is_quadratic_in_the_prefix_size():
    banded = attention.compute_banded_attention
    dense = attention.compute_dense_attention
    assert (measure_cost(banded, 1024) / measure_cost(banded, 256) < 4.3).all()
    assert (measure_cost(dense, 1024) / measure_cost(dense, 256) > 14).all()
