"""The AOTInductor target, which compiles a graph to native code that runs inside PyTorch."""

import os
import platform
import shutil
import threading
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from genrec_deploy.artifacts.manifest import Platform
from genrec_deploy.core import devices
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import MachineError
from genrec_deploy.core.graph import Graph, Lowerings, Runner, Runners, Signature, Signatures
from genrec_deploy.core.logging import suppress_library_warnings
from genrec_deploy.targets.allocator import retain_freed_memory
from genrec_deploy.targets.base import GPU_PRECISIONS, Target

DEFAULT_COMPILERS = {"Darwin": "clang++", "Windows": "cl"}  # other systems use g++
PLATFORM_MISMATCH_HINT = "Export it again on this host, or use --target onnx."


class AotiTarget(Target):
    """Compiles each graph to a .pt2 package, which runs only on the platform that built it."""

    name = "aoti"
    distribution_names = ("triton",)
    precisions = {"cpu": ("fp32", "bf16", "fp16", "int8"), "cuda": GPU_PRECISIONS}

    def check_build(self, device: Device) -> None:
        devices.require_device(device)
        compiler = os.environ.get("CXX", DEFAULT_COMPILERS.get(platform.system(), "g++"))
        if not shutil.which(compiler):
            raise MachineError(
                f'aoti needs a C++ compiler, and "{compiler}" was not found. '
                "Install one (apt install g++) or set CXX, or use --target onnx."
            )
        if device == "cuda":
            _require_cuda_toolkit()

    def check_run(self, device: Device, built_for: Platform | None = None) -> None:
        devices.require_device(device)
        if built_for is None:
            return
        host = self.get_platform(device)
        _require_match(built_for.system, host.system)
        _require_match(f"PyTorch {built_for.libraries['torch']}", f"PyTorch {host.libraries['torch']}")
        _require_match(
            f"compute capability {built_for.compute_capability}", f"compute capability {host.compute_capability}"
        )
        # The code is compiled with -march=native, so an unsupported instruction would crash the process.
        missing_features = sorted(set(built_for.cpu_features) - set(host.cpu_features))
        if missing_features:
            raise MachineError(
                f"this bundle was built for {', '.join(missing_features)}, which this CPU lacks. "
                f"{PLATFORM_MISMATCH_HINT}"
            )

    def get_platform(self, device: Device) -> Platform:
        import torch

        return Platform(
            libraries={"torch": str(torch.__version__)},
            # The distribution's version has a tag such as +cpu only if pip needs that tag to select this build.
            requirements={"torch": f"torch=={metadata.version('torch')}"},
            system=devices.get_system_name(),
            cpu_features=tuple(devices.get_cpu_features()),
            compute_capability=devices.get_compute_capability() if device == "cuda" else None,
        )

    def write_graph(self, graph: Graph, stem: Path, device: Device, use_plugins: bool) -> None:
        import torch._inductor

        from genrec_deploy.targets.aoti_weights import extract_shared_weights

        options = {
            # On a CPU, freezing packs the weights for oneDNN, and fuses activations and additions into its matmuls.
            "freezing": device == "cpu",
            "cpp.dynamic_threads": True,  # otherwise the exporting host's thread count is compiled in
        }
        traced_graph = extract_shared_weights(graph, stem) if graph.shared_weight_names else graph
        with suppress_library_warnings(), torch.no_grad():
            program = traced_graph.trace(device, get_lowerings(device, graph.precision))
            graph.signature = traced_graph.signature.model_copy(update={"inputs": graph.signature.inputs})  # its probes
            torch._inductor.aoti_compile_and_package(program, package_path=f"{stem}.pt2", inductor_configs=options)

    def load_runners(
        self, signatures: Signatures, directory: Path, device: Device, precision: Precision, threads: int | None
    ) -> Runners:
        from genrec_deploy.targets.aoti_weights import load_shared_weights

        weights = load_shared_weights(directory, device)
        return {
            name: self.load_runner(signature, directory / name, device, precision, threads, weights)
            for name, signature in signatures.items()
        }

    def load_runner(
        self,
        signature: Signature,
        stem: Path,
        device: Device,
        precision: Precision,
        threads: int | None,
        shared_weights: Sequence[Any] = (),
    ) -> Runner:
        import torch

        import genrec_deploy.ops.experts  # noqa: F401  registers the operators that a ranker's CPU package calls

        # `aoti_load_package` wraps this loader, but it also imports the compiler, which takes seconds and requires a
        # C++ compiler on the serving host, and it parses the input structure again in every call.
        is_cuda = device == "cuda"
        run_single_threaded = is_cuda  # this mode records no CUDA events, which a CUDA graph cannot capture
        runner_count = 1
        device_index = torch.cuda.current_device() if is_cuda else -1
        loader = torch._C._aoti.AOTIModelPackageLoader(
            f"{stem}.pt2", "model", run_single_threaded, runner_count, device_index
        )
        if not is_cuda:
            retain_freed_memory()
            return CpuRunner(signature, loader, threads, shared_weights)

        from genrec_deploy.targets.cuda_graphs import CudaRunner

        def launch_model(inputs: list[Any]) -> list[Any]:
            with devices.configure_tf32(device, precision):
                return loader.run([*inputs, *shared_weights])  # on the current stream

        return CudaRunner(signature, lambda inputs, _get_scratch_memory: partial(launch_model, inputs))


def _require_cuda_toolkit() -> None:
    """Raise MachineError unless the CUDA headers are in the directory where Inductor's C++ build looks for them."""
    from torch.utils import cpp_extension

    toolkit_directory = os.environ.get("CUDA_HOME") or cpp_extension.CUDA_HOME
    if not (toolkit_directory and any(Path(toolkit_directory).glob("**/include/cuda_runtime.h"))):
        raise MachineError(
            f"aoti on cuda needs the CUDA toolkit's headers, and CUDA_HOME is {toolkit_directory or 'not set'}. "
            "Install the toolkit and set CUDA_HOME to its directory, or use --target tensorrt."
        )


def _require_match(bundle_value: str | None, host_value: str | None) -> None:
    if bundle_value != host_value:
        raise MachineError(
            f"this bundle was built for {bundle_value}, and this machine has {host_value}. {PLATFORM_MISMATCH_HINT}"
        )


def get_lowerings(device: Device, precision: Precision) -> Lowerings:
    """Return the implementation that replaces each operator before AOTInductor compiles a graph."""
    from genrec_deploy.ops import attention, beams, experts, int8

    if device == "cpu":
        lowerings: dict[Any, Any] = {
            attention.OPERATOR: attention.compute_banded_attention,
            experts.OPERATOR: experts.CPU_OPERATOR,
        }
        if precision == "int8":
            lowerings |= int8.LOWERINGS
        return lowerings

    from genrec_deploy.ops.triton import attention_kernel, beam_kernels, experts_kernel, top_k_kernel

    return {
        attention.OPERATOR: attention_kernel.compute_tiled_attention,
        experts.OPERATOR: experts_kernel.run_experts_triton,
        beams.OPERATOR: beam_kernels.advance_beams_triton,
        top_k_kernel.OPERATOR: top_k_kernel.lower_top_k,
    }


class CpuRunner:
    """Implements `Runner` for an AOTInductor package on the CPU, one call at a time. Resident values are tensors."""

    def __init__(self, signature: Signature, loader: Any, threads: int | None, shared_weights: Sequence[Any]) -> None:
        import torch

        self.from_numpy = torch.from_numpy
        self.loader = loader
        self.shared_weights = shared_weights
        self.threads = threads
        self.lock = threading.Lock()
        self.is_resident_output = [name in signature.resident_outputs for name in signature.outputs]

    def to_device(self, array: np.ndarray) -> Any:
        return self.from_numpy(array)

    def run(self, inputs: Sequence[Any], output_count: int | None = None) -> list[Any]:
        tensors = [self.to_device(value) if isinstance(value, np.ndarray) else value for value in inputs]
        tensors += self.shared_weights
        with self.lock:
            devices.set_thread_count(self.threads)
            outputs = self.loader.boxed_run(tensors)[:output_count]
        return [
            output if is_resident else output.numpy()
            for output, is_resident in zip(outputs, self.is_resident_output, strict=False)
        ]
