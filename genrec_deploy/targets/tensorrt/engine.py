"""Loads a TensorRT engine, and binds it for `CudaRunner`. PyTorch supplies the device memory and the stream."""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from genrec_deploy.core.errors import MachineError
from genrec_deploy.core.graph import Signature
from genrec_deploy.targets.cuda_graphs import LaunchFunction, ScratchAllocator
from genrec_deploy.targets.tensorrt.logger import get_logger, take_errors

# By the name of a TensorRT data type.
TORCH_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
}


def get_torch_dtype(data_type: Any) -> torch.dtype:
    """Return the dtype for a TensorRT `DataType`."""
    return TORCH_DTYPES[data_type.name]


class Engine:
    """A deserialized engine. `trt` is the module that built it: `tensorrt` or `tensorrt_rtx`."""

    def __init__(self, trt: ModuleType, signature: Signature, path: Path) -> None:
        """Read the engine at `path`, and load it on the GPU. Raise MachineError if TensorRT rejects it."""
        self.trt = trt
        self.signature = signature
        self.runtime = trt.Runtime(get_logger(trt))  # it must outlive the engine
        self.engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        if self.engine is None:
            raise MachineError(
                f"TensorRT cannot load {path} ({take_errors()}). Run `genrec-deploy build` on the bundle, on this host."
            )

    def create_context(self) -> Any:
        """Return an execution context whose device memory the caller supplies, or None on a failure."""
        return self.engine.create_execution_context(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED)

    def bind_inputs(self, inputs: list[Tensor], get_scratch_memory: ScratchAllocator) -> LaunchFunction:
        """Allocate the outputs for `inputs`, and return a function that enqueues the engine on the current stream.

        Each call creates an execution context: a CUDA graph captures its context's state, which other input shapes
        would change.

        Raises:
            RuntimeError: A TensorRT call failed. `CudaRunner` converts this to MachineError.
        """
        take_errors()  # discards those of earlier calls
        context = self.create_context()
        _check_success(context is not None, "create an execution context")
        tensors = dict(zip(self.signature.inputs, inputs, strict=True))
        for name, tensor in tensors.items():
            _check_success(context.set_input_shape(name, tuple(tensor.shape)), f"set the shape of {name}")
        for name in self.signature.outputs:
            shape = tuple(context.get_tensor_shape(name))
            _check_success(all(size >= 0 for size in shape), f"infer the shape of {name}")
            tensors[name] = torch.empty(shape, dtype=get_torch_dtype(self.engine.get_tensor_dtype(name)), device="cuda")
        for name, tensor in tensors.items():
            _check_success(context.set_tensor_address(name, tensor.data_ptr()), f"set the address of {name}")
        scratch_bytes = context.update_device_memory_size_for_shapes()
        if scratch_bytes == 0 and (errors := take_errors()):  # 0 is also the size for an engine that needs none
            raise RuntimeError(f"TensorRT could not compute its memory size: {errors}")
        scratch_memory = get_scratch_memory(scratch_bytes or self.engine.device_memory_size_v2)
        context.set_device_memory(scratch_memory.data_ptr(), scratch_memory.nbytes)

        # The default argument keeps the scratch memory alive, since the context has only its address.
        def launch_engine(_scratch_memory: Tensor = scratch_memory) -> list[Tensor]:
            _check_success(context.execute_async_v3(torch.cuda.current_stream().cuda_stream), "run the engine")
            return [tensors[name] for name in self.signature.outputs]

        return launch_engine


class RtxEngine(Engine):
    """A TensorRT-RTX engine, which compiles its kernels on the serving GPU."""

    def __init__(self, trt: ModuleType, signature: Signature, path: Path) -> None:
        """Load the engine, and create its kernel cache. Raise MachineError if either fails."""
        super().__init__(trt, signature, path)
        self.config = self.engine.create_runtime_config()
        if self.config is None:
            raise MachineError(f"TensorRT-RTX could not create a runtime configuration ({take_errors()}).")
        self.config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # With lazy specialization, a CUDA graph would capture the slow fallback kernels that run during compilation.
        self.config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.kernel_cache = self.config.create_runtime_cache()  # without it, each context would compile the kernels
        if self.kernel_cache is None or not self.config.set_runtime_cache(self.kernel_cache):
            raise MachineError(f"TensorRT-RTX could not create a cache for its kernels ({take_errors()}).")

    def create_context(self) -> Any:
        """Return an execution context that shares this engine's kernel cache, or None on a failure."""
        return self.engine.create_execution_context(self.config)


def _check_success(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise RuntimeError(f"TensorRT could not {action}: {take_errors() or 'it logged no error'}")
