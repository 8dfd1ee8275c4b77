"""A script that compiles the kernels at sort-base's sizes, with no GPU, and prints their resource use as JSON."""

import itertools
import json
import os
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from genrec_deploy.ops import beams
from genrec_deploy.ops.triton import beam_kernels, top_k_kernel
from genrec_deploy.ops.triton.launch import TensorSpec
from genrec_deploy.ops.triton.ptx import WARP_SIZE, compile_ptx
from genrec_deploy.targets.tensorrt.plugins import PLUGINS

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
AOTI_ARCHITECTURES = (80, 89, 90)
PLUGIN_ARCHITECTURES = (*AOTI_ARCHITECTURES, 100)
SPARSE_LEVEL_POINTER_TYPES = {
    "nodes_ptr": "*i64",
    "filter_rows_ptr": "*i64",
    "prefix_codes_ptr": "*i64",
    "indices_ptr": "*i64",
    "absent_or_first_ptr": "*i32",
    "child_or_code_ptr": "*i32",
}


def describe_call(kernel_name, dtype):
    """Return the plugin, the input specs and the attributes of one of sort-base's calls."""
    if kernel_name == "attention":
        inputs = [*[TensorSpec((1, 128, 8, 64), dtype)] * 5, TensorSpec((1,), torch.int32)]
        return PLUGINS["SparseAttention"], inputs, {"window": 256, "tail": 128, "head_count": 8, "head_dim": 64}
    in_features, out_features = (512, 256) if kernel_name == "up" else (256, 512)
    layout = [TensorSpec((4096,), torch.int32), TensorSpec((64,), torch.int32)]
    inputs = [TensorSpec((4096, in_features), dtype), *layout, TensorSpec((32, in_features, 512), dtype)]
    attributes = {"expert_count": 32, "in_features": in_features, "out_features": out_features}
    return PLUGINS["GroupedMatmul"], inputs, attributes | {"is_up_projection": int(kernel_name == "up")}


def describe_usage(ptx, shared_bytes, **fields):
    mma_instructions = re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\S*", ptx)
    return fields | {
        "shared": shared_bytes,
        "tensor_cores": bool(mma_instructions),
        "tf32": any("tf32" in instruction for instruction in mma_instructions),
    }


def assemble_ptx(ptx, architecture):
    """Compile `ptx` to machine code, as a driver does when it loads an engine. Raise if that fails."""
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        print(ptx, file=file, flush=True)
        command = [get_ptxas(architecture).path, f"--gpu-name=sm_{architecture}", "-o", os.devnull, file.name]
        subprocess.run(command, check=True)


def compile_ranker_kernel(kernel_name, dtype_name, architecture, is_plugin):
    plugin, inputs, attributes = describe_call(kernel_name, DTYPES[dtype_name])
    if is_plugin:
        launch, kernel = plugin.compile_kernel(inputs, attributes, architecture)
        assemble_ptx(kernel.ptx, architecture)
    else:
        launch = plugin.plan_launch(inputs, is_plugin=False, **attributes)
        kernel = compile_ptx(launch, [spec.dtype for spec in inputs], architecture)
    parameter_list = re.search(r"\.entry \w+\(([^)]*)\)", kernel.ptx)[1]
    return describe_usage(
        kernel.ptx,
        kernel.shared_bytes,
        kernel=kernel_name,
        dtype=dtype_name,
        sm=architecture,
        is_plugin=is_plugin,
        parameter_bits=[int(bits) for bits in re.findall(r"\.param \.[bu](\d+)", parameter_list)],
        expected_parameter_bits=[64] * len(inputs) + [32] * len(launch.scalars) + [64],
    )


def compile_search_kernel(kernel, config, architecture):
    constants = {name: value for name, value in config.items() if name != "num_warps"}
    signature = {
        name: SPARSE_LEVEL_POINTER_TYPES.get(name, "*fp32") if name.endswith("_ptr") else "i32"
        for name in kernel.arg_names
    }
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    binary = triton.compile(source, GPUTarget("cuda", architecture, WARP_SIZE), {"num_warps": config["num_warps"]})
    return describe_usage(
        binary.asm["ptx"], binary.metadata.shared, kernel=kernel.__name__, dtype="fp32", sm=architecture
    )


def list_usages():
    for kernel_name, dtype_name in itertools.product(("attention", "up", "down"), DTYPES):
        for architecture in PLUGIN_ARCHITECTURES:
            yield compile_ranker_kernel(kernel_name, dtype_name, architecture, is_plugin=True)
        for architecture in AOTI_ARCHITECTURES:
            yield compile_ranker_kernel(kernel_name, dtype_name, architecture, is_plugin=False)

    max_k = beams.MAX_BEAM_WIDTH
    search_kernels = (
        (top_k_kernel.top_k_kernel, top_k_kernel.get_kernel_config(max_k, top_k_kernel.BLOCK_SIZES[-1])),
        (beam_kernels.score_candidates_kernel, beam_kernels.get_score_config(256, False, True, -1e9)),
        (beam_kernels.select_beams_kernel, beam_kernels.get_select_config(50, 256, 2, False, 50)),
    )
    for (kernel, config), architecture in itertools.product(search_kernels, AOTI_ARCHITECTURES):
        yield compile_search_kernel(kernel, config, architecture)


if __name__ == "__main__":
    print(json.dumps(list(list_usages())))
