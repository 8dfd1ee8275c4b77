"""Launches each TensorRT plugin's PTX through the CUDA driver, as an engine does. TensorRT is not needed."""

import ctypes

import pytest
import torch

from genrec_deploy.core import devices
from genrec_deploy.ops import experts
from tests.ops.dense_reference import AttentionShape, assert_matches_reference_attention, make_attention_inputs
from tests.ops.experts_reference import RoutingCase, make_expert_inputs, run_reference_experts
from tests.support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")

TOLERANCE_BY_DTYPE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def call_driver(function, *arguments):
    """Call a function of the CUDA driver, assert that it succeeds, and return its result if it has one."""
    status, *results = function(*arguments)
    assert status == 0, status
    return results[0] if results else None


def launch_plugin(plugin_name, inputs, **attributes):
    """Launch with only what the plugin declares: input pointers, int32 scalars, and the output pointer."""
    from cuda.bindings import driver

    from genrec_deploy.targets.tensorrt.plugins import PLUGINS

    inputs = [tensor.cuda().contiguous() for tensor in inputs]
    architecture = int(devices.get_compute_capability().replace(".", ""))
    launch, kernel = PLUGINS[plugin_name].compile_kernel(inputs, attributes, architecture)
    output = torch.full(tuple(launch.output.shape), torch.nan, dtype=launch.output.dtype, device="cuda")
    values = (*(tensor.data_ptr() for tensor in inputs), *launch.scalars, output.data_ptr())
    types = (*[ctypes.c_void_p] * len(inputs), *[ctypes.c_int32] * len(launch.scalars), ctypes.c_void_p)
    grid = (*launch.grid, 1, 1)[:3]
    block = (kernel.thread_count, 1, 1)
    stream = torch.cuda.current_stream().cuda_stream

    module = call_driver(driver.cuModuleLoadData, kernel.ptx.encode())
    function = call_driver(driver.cuModuleGetFunction, module, kernel.name.encode())
    call_driver(driver.cuLaunchKernel, function, *grid, *block, kernel.shared_bytes, stream, (values, types), 0)
    torch.cuda.synchronize()
    call_driver(driver.cuModuleUnload, module)
    return output


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
@pytest.mark.parametrize(("head_count", "head_dim"), [(8, 64), (2, 128), (3, 6)])
def test_attention_plugin_matches_the_reference(dtype, head_count, head_dim):
    window = 70
    tail = 20
    *float_inputs, prefix_lengths = make_attention_inputs(
        AttentionShape(300, 210, 65, [300, 133]), head_count, head_dim, dtype
    )
    inputs = [*float_inputs, prefix_lengths.int()]
    actual = launch_plugin(
        "SparseAttention", inputs, window=window, tail=tail, head_count=head_count, head_dim=head_dim
    )
    assert_matches_reference_attention(actual.cpu(), inputs, window, tail, TOLERANCE_BY_DTYPE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
@pytest.mark.parametrize("widths", [(512, 256), (130, 70)])
def test_expert_plugins_match_the_reference(dtype, widths):
    x, expert_indices, routing_weights, up_weight, down_weight = make_expert_inputs(
        RoutingCase(token_count=300, expert_count=6, top_k=2, is_skewed=False), *widths
    )
    inputs = (x.to(dtype), expert_indices, routing_weights, up_weight.to(dtype), down_weight.to(dtype))

    def launch_grouped_matmul(matmul_inputs, **attributes):
        return launch_plugin("GroupedMatmul", matmul_inputs, **attributes)

    actual = experts.run_experts_grouped(*(tensor.cuda() for tensor in inputs), launch_grouped_matmul)
    tolerance = 2 * TOLERANCE_BY_DTYPE[dtype]
    torch.testing.assert_close(actual.cpu(), run_reference_experts(*inputs), atol=tolerance, rtol=tolerance)
