"""Compiles a kernel to PTX for an explicit GPU architecture, with no GPU. Any CUDA program can launch the result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from genrec_deploy.ops.triton.launch import KernelLaunch

WARP_SIZE = 32
VECTOR_BYTES = 16  # the alignment that vector loads and asynchronous copies need
OPTION_NAMES = ("num_warps", "num_stages")
POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


@dataclass(frozen=True)
class PtxKernel:
    """A compiled kernel, whose parameters are exactly those of its `KernelLaunch`."""

    name: str
    ptx: str
    thread_count: int  # of one program
    shared_bytes: int  # of dynamic shared memory, for one program


def compile_ptx(
    launch: KernelLaunch, input_dtypes: Sequence[torch.dtype], architecture: int, ptx_version: int | None = None
) -> PtxKernel:
    """Compile the kernel of `launch`. This takes seconds, unless Triton has the result in its cache.

    Args:
        launch: Only its sizes may vary between launches of the result.
        input_dtypes: The dtype of each input tensor.
        architecture: The compute capability without its dot, such as 90.
        ptx_version: Without its dot, such as 80. None is the newest that Triton has, which an older driver rejects.
    """
    argument_dtypes = [*input_dtypes, *(None for _ in launch.scalars), launch.output.dtype]
    constants = {name: value for name, value in launch.config.items() if name not in OPTION_NAMES}
    argument_types = [POINTER_TYPES[dtype] if dtype else "i32" for dtype in argument_dtypes]
    signature = dict(zip(launch.kernel.arg_names, argument_types + ["constexpr"] * len(constants), strict=True))
    # A caller may pass a tensor that starts at any row of a larger one, so only the row size guarantees an alignment.
    alignments = {
        (index,): [["tt.divisibility", VECTOR_BYTES]]
        for index, dtype in enumerate(argument_dtypes)
        if dtype and dtype.is_floating_point and launch.row_width * dtype.itemsize % VECTOR_BYTES == 0
    }
    options = {name: launch.config[name] for name in OPTION_NAMES} | {"ptx_version": ptx_version}
    source = ASTSource(launch.kernel, signature, constants, alignments)
    binary = triton.compile(source, GPUTarget("cuda", architecture, WARP_SIZE), options)
    metadata = binary.metadata
    ptx = _remove_trailing_parameters(binary.asm["ptx"], metadata.name, len(argument_dtypes))
    return PtxKernel(metadata.name, ptx, metadata.num_warps * WARP_SIZE, metadata.shared)


def _remove_trailing_parameters(ptx: str, kernel_name: str, parameter_count: int) -> str:
    """Remove the scratch pointers that Triton appends to each kernel's parameters. These kernels do not use them."""
    entry = re.search(rf"\.entry {kernel_name}\((?P<parameters>[^)]*)\)", ptx)
    assert entry is not None
    parameters = entry["parameters"].split(",")
    remaining_ptx = (
        ptx[: entry.start("parameters")] + ",".join(parameters[:parameter_count]) + ptx[entry.end("parameters") :]
    )
    for parameter in parameters[parameter_count:]:
        assert parameter.split()[-1] not in remaining_ptx, f"{kernel_name} uses scratch memory"
    return remaining_ptx
