"""The int8 operators: quantization error, overflow and determinism."""

import pytest
import torch
import torch.nn.functional as F

from genrec_deploy.ops import experts, int8
from genrec_deploy.ops.precision import MixedPrecisionLinear


def assert_small_quantization_error(actual, expected):
    """Assert a relative error below 4%. An error of 0 would mean that nothing was quantized."""
    relative_error = (actual - expected).norm() / expected.norm()
    assert 0 < relative_error < 0.04


@pytest.mark.parametrize("input_shape", [(1, 7), (2, 5, 64)])
def test_linear_layer_is_close_to_fp32_for_rows_and_columns_of_any_magnitude(input_shape):
    torch.manual_seed(0)
    fp32_layer = torch.nn.Linear(input_shape[-1], 9).requires_grad_(False)
    fp32_layer.weight *= torch.logspace(-3, 3, 9)[:, None]
    x = torch.randn(input_shape) * torch.logspace(0, 4, input_shape[-2])[:, None]

    actual = MixedPrecisionLinear(fp32_layer.weight, fp32_layer.bias, torch.int8)(x)
    expected = fp32_layer(x)
    assert_small_quantization_error(actual, expected)
    assert_small_quantization_error(actual[..., 0, :4], expected[..., 0, :4])  # the smallest row and columns


def test_fallback_matmul_equals_the_native_int8_matmul(monkeypatch):
    torch.manual_seed(0)
    layer = MixedPrecisionLinear(torch.rand(9, 2048), None, torch.int8)
    x = torch.rand(5, 2048)

    monkeypatch.setattr(int8, "HAS_NATIVE_INT8_MATMUL", True)
    native_output = layer(x)
    monkeypatch.setattr(int8, "HAS_NATIVE_INT8_MATMUL", False)
    fallback_output = layer(x)
    assert torch.equal(fallback_output, native_output)


def test_sum_of_two_products_fits_in_int16():
    """A CPU without VNNI adds pairs of uint8 * int8 products in 16 bits."""
    layer = MixedPrecisionLinear(torch.randn(3, 4), None, torch.int8)
    max_weight = int(layer.weight.abs().max())
    assert 2 * 255 * max_weight < 2**15


def test_zero_weight_and_input_give_zero_output():
    layer = MixedPrecisionLinear(torch.zeros(3, 4), None, torch.int8)
    assert not layer(torch.zeros(2, 4)).any()


def test_int8_experts_are_close_to_fp32_with_unused_experts_and_padding():
    torch.manual_seed(0)
    x = torch.randn(3, 16)
    up_weight = torch.randn(4, 16, 24)
    down_weight = torch.randn(4, 12, 16)
    expert_indices = torch.tensor([[0, 2], [2, 0], [4, 4]])  # the last token is padding
    routing_weights = torch.tensor([[0.3, 0.7], [0.5, 0.5], [0, 0]])
    quantized_up, up_scales = int8.quantize_symmetric(up_weight, 1)
    quantized_down, down_scales = int8.quantize_symmetric(down_weight, 1)

    actual = experts.INT8_OPERATOR(
        x, expert_indices, routing_weights, quantized_up, quantized_down, up_scales[:, 0], down_scales[:, 0]
    )
    expected = experts.run_experts_dense(x, expert_indices, routing_weights, up_weight, down_weight)
    assert_small_quantization_error(actual, expected)


def test_fp64_attention_does_not_depend_on_the_offset_of_its_keys():
    query, key, value = torch.randn(3, 1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    bias = torch.zeros(40, 40)
    expected = int8.attend_in_fp64(query, key, value, bias)

    padded_key = F.pad(key, (0, 0, 3, 0))
    padded_value = F.pad(value, (0, 0, 3, 0))
    padded_bias = F.pad(bias, (3, 0), value=-1e4)
    assert torch.equal(int8.attend_in_fp64(query, padded_key, padded_value, padded_bias), expected)
