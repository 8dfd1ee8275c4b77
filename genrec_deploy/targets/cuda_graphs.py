"""The CUDA runner of AOTInductor and TensorRT. Each call replays one CUDA graph, which includes the host copies.

An input of a call is one of:

    np.ndarray      a host input, copied to the device through a pinned buffer
    DeviceTensor    a table from `to_device`, read in place
    Tensor          a resident output of a previous call, copied on the device
"""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cuda.bindings import runtime
from torch import Tensor

from genrec_deploy.core import devices
from genrec_deploy.core.errors import MachineError, describe_gpu_failure, get_first_line
from genrec_deploy.core.graph import Signature
from genrec_deploy.core.warm_up import WarmUpResult, get_active_warm_up

STREAM_COUNT = 4  # the number of concurrent calls; further callers wait
MAX_GRAPHS_PER_STREAM = 256  # the default serving limits have fewer shape buckets than this

# Enqueues the model on the current stream, and returns its outputs.
LaunchFunction = Callable[[], list[Tensor]]
# Returns at least the requested number of bytes of device memory, which nothing else uses during a launch.
ScratchAllocator = Callable[[int], Tensor]
# Prepares a launch, for input tensors that keep their shapes and addresses.
BindFunction = Callable[[list[Tensor], ScratchAllocator], LaunchFunction]

_capture_lock = threading.Lock()  # PyTorch can capture or destroy only one graph at a time


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    """A resident input at a fixed address, which a graph reads in place. It is hashed by identity."""

    tensor: Tensor


class CapturedGraph:
    """One CUDA graph for one set of input shapes, with the memory that it reads and writes."""

    def __init__(
        self, bind_inputs: BindFunction, context: "StreamContext", inputs: Sequence[Any], is_resident_output: list[bool]
    ) -> None:
        """Capture the graph. The stream of `context` must be the current stream."""
        self.stream = context.stream
        self.is_resident_output = is_resident_output
        self.graph = torch.cuda.CUDAGraph()
        self.device_inputs = [
            value.tensor if isinstance(value, DeviceTensor) else _copy_to_device(torch.as_tensor(value), "cuda")
            for value in inputs
        ]
        pinned_inputs = {
            index: torch.from_numpy(value).contiguous().pin_memory()
            for index, value in enumerate(inputs)
            if isinstance(value, np.ndarray)
        }
        self.host_inputs = {index: tensor.numpy() for index, tensor in pinned_inputs.items()}
        self.tensor_input_indices = [index for index, value in enumerate(inputs) if isinstance(value, Tensor)]
        with _capture_lock:
            # The graph depends on state that this function owns, such as a TensorRT execution context.
            self.launch_model = bind_inputs(self.device_inputs, context.get_scratch_memory)
            # A warm-up launch loads the kernels and does the other setup for a new shape, which cannot be captured.
            pinned_outputs = {
                index: torch.empty(output.shape, dtype=output.dtype, pin_memory=True)
                for index, output in enumerate(self.launch_model())
                if not is_resident_output[index]
            }
            context.stream.synchronize()
            self._capture_graph(context.memory_pool, pinned_inputs, pinned_outputs)
        self.host_outputs = {index: tensor.numpy() for index, tensor in pinned_outputs.items()}

    def _capture_graph(
        self, memory_pool: Any, pinned_inputs: dict[int, Tensor], pinned_outputs: dict[int, Tensor]
    ) -> None:
        """Capture the copies to the device, the launch, and the copies to the host."""
        # "thread_local" lets the other streams keep running during the capture.
        self.graph.capture_begin(pool=memory_pool, capture_error_mode="thread_local")
        try:
            for index, tensor in pinned_inputs.items():
                self.device_inputs[index].copy_(tensor, non_blocking=True)
            self.device_outputs = self.launch_model()
            for index, tensor in pinned_outputs.items():
                tensor.copy_(self.device_outputs[index], non_blocking=True)
        except BaseException:
            with suppress(RuntimeError):  # ending an invalidated capture fails too, which would hide the cause
                self.graph.capture_end()
            raise
        self.graph.capture_end()

    def replay(self, inputs: Sequence[Any], output_count: int | None) -> list[Any]:
        """Run the graph on `inputs` and wait for it. Return copies of the first `output_count` outputs, or of all."""
        for index, array in self.host_inputs.items():
            array[...] = inputs[index]
        if self.tensor_input_indices:
            torch._foreach_copy_(
                [self.device_inputs[index] for index in self.tensor_input_indices],
                [inputs[index] for index in self.tensor_input_indices],
            )
        with devices.record_device_time():
            self.graph.replay()
        resident_copies = [
            output.clone() if is_resident else None
            for output, is_resident in zip(self.device_outputs[:output_count], self.is_resident_output, strict=False)
        ]
        self.stream.synchronize()
        return [
            self.host_outputs[index].copy() if resident_copy is None else resident_copy
            for index, resident_copy in enumerate(resident_copies)
        ]


class StreamContext:
    """A CUDA stream with its captured graphs. It serves one caller at a time, so its graphs can share memory."""

    def __init__(self) -> None:
        """Create a stream on the current device. Raise MachineError if CUDA cannot."""
        # `torch.cuda.Stream()` takes from a pool of 32 shared streams, so another thread's work could be captured.
        error, handle = runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking)
        if error != runtime.cudaError_t.cudaSuccess:
            raise MachineError(f"CUDA could not create a stream ({error.name}).")
        self.stream = torch.cuda.ExternalStream(int(handle))
        self.clear_graphs()

    def clear_graphs(self) -> None:
        """Destroy every graph, and release their memory.

        Graphs cannot be evicted singly: destroying one frees the stream's cuBLAS workspace, which the others use.
        """
        with _capture_lock:
            self.graphs: dict[Any, CapturedGraph] = {}
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.scratch_memory: Tensor | None = None

    def get_scratch_memory(self, byte_count: int) -> Tensor:
        """Return the stream's scratch buffer. If it has fewer than `byte_count` bytes, allocate a new one first."""
        if self.scratch_memory is None or len(self.scratch_memory) < byte_count:
            self.scratch_memory = torch.empty(max(byte_count, 1), dtype=torch.uint8, device="cuda")
        return self.scratch_memory


class CudaRunner:
    """Implements `Runner` with CUDA graphs. It captures one the first time that a stream sees a set of input shapes.

    During a warm-up, `run` captures on every stream. `to_device` and `run` raise MachineError if the GPU fails.
    """

    def __init__(self, signature: Signature, bind_inputs: BindFunction) -> None:
        """Create `STREAM_COUNT` streams on the current device. Raise MachineError if CUDA cannot."""
        self.bind_inputs = bind_inputs
        self.is_resident_output = [name in signature.resident_outputs for name in signature.outputs]
        self.device = torch.device("cuda", torch.cuda.current_device())
        # Last in, first out, so that a single caller always gets the same stream and its graphs.
        self.idle_contexts: queue.LifoQueue[StreamContext] = queue.LifoQueue()
        for _ in range(STREAM_COUNT):
            self.idle_contexts.put(StreamContext())
        self.warm_up_lock = threading.Lock()  # two warm-ups that each held some streams would wait for each other

    def to_device(self, array: np.ndarray) -> DeviceTensor:
        try:
            tensor = _copy_to_device(torch.from_numpy(array), self.device)
        except torch.OutOfMemoryError:
            raise MachineError(
                f"the GPU has too little free memory for a {array.nbytes / 1e6:,.0f} MB table."
            ) from None
        torch.cuda.current_stream(self.device).synchronize()  # the contexts' streams do not wait for this one
        return DeviceTensor(tensor)

    def run(self, inputs: Sequence[Any], output_count: int | None = None) -> list[Any]:
        warm_up = get_active_warm_up()
        if warm_up is not None:
            return self._run_on_all_streams(inputs, output_count, warm_up)
        context = self.idle_contexts.get()
        try:
            return self._run_on_stream(context, inputs, output_count)
        finally:
            self.idle_contexts.put(context)

    def _run_on_all_streams(self, inputs: Sequence[Any], output_count: int | None, warm_up: WarmUpResult) -> list[Any]:
        """Wait until every stream is idle, run on each, and add the new graphs and their memory to `warm_up`."""
        with self.warm_up_lock:
            contexts = [self.idle_contexts.get() for _ in range(STREAM_COUNT)]
        try:
            free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
            for context in contexts:
                warm_up.graph_count += _get_graph_key(inputs) not in context.graphs
                outputs = self._run_on_stream(context, inputs, output_count)
            warm_up.memory_fraction += max(0, free_bytes - torch.cuda.mem_get_info(self.device)[0]) / total_bytes
            return outputs
        finally:
            for context in reversed(contexts):
                self.idle_contexts.put(context)

    def _run_on_stream(self, context: StreamContext, inputs: Sequence[Any], output_count: int | None) -> list[Any]:
        try:
            with torch.cuda.stream(context.stream), torch.inference_mode():  # this also selects the stream's device
                return self._get_or_capture_graph(context, inputs).replay(inputs, output_count)
        except RuntimeError as error:
            cause = get_first_line(error)
            context.clear_graphs()  # releases memory, so that the next request can run
        # This is outside `except`, where the chained traceback would keep the failed call's tensors alive.
        raise MachineError(describe_gpu_failure("run this batch", cause, "Send a smaller one."))

    def _get_or_capture_graph(self, context: StreamContext, inputs: Sequence[Any]) -> CapturedGraph:
        key = _get_graph_key(inputs)
        graph = context.graphs.get(key)
        if graph is None:
            if len(context.graphs) == MAX_GRAPHS_PER_STREAM:
                context.clear_graphs()
            graph = CapturedGraph(self.bind_inputs, context, inputs, self.is_resident_output)
            context.graphs[key] = graph
        return graph


def _copy_to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Return a row-major copy, because compiled code receives only its address."""
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def _get_graph_key(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Return the shape of each input, or the input itself if it is a `DeviceTensor`."""
    return tuple([value if type(value) is DeviceTensor else value.shape for value in inputs])
