"""The TensorRT target, which writes an ONNX file and builds an engine from it on the serving GPU."""

import importlib
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from genrec_deploy.artifacts.manifest import Platform
from genrec_deploy.core import devices
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import MachineError, get_first_line
from genrec_deploy.core.graph import Graph, Runner, Signature, Signatures
from genrec_deploy.core.logging import log_info
from genrec_deploy.targets.base import GPU_PRECISIONS, Target

BUILDER_MODULE = "genrec_deploy.targets.tensorrt.builder"
CUDA_MAJOR_VERSIONS = (13, 12)  # each has its own distribution, and needs a driver for that version or a later one


class CudaBuild(NamedTuple):
    """The pip distribution of TensorRT for one major version of CUDA."""

    name: str
    version: str
    cuda_major: int


class TensorRTTarget(Target):
    """Builds engines that require the same TensorRT version, system and compute capability."""

    name = "tensorrt"
    distribution_names: tuple[str, ...] = ("onnx", "onnxscript", "triton", "tensorrt", "tensorrt-cu12")
    module_name = "tensorrt"  # of the Python bindings
    min_version: tuple[int, int] = (10, 15)  # the first whose parser has RMSNormalization
    precisions = {"cuda": GPU_PRECISIONS}
    supports_deferred_build = True
    has_plugins = True
    builder_flags: tuple[str, ...] = ()  # the names of the `BuilderFlag` members to set

    def import_library(self) -> ModuleType:
        """Return the Python bindings. Raise MachineError if they cannot be imported."""
        try:
            return importlib.import_module(self.module_name)
        except (ImportError, OSError) as error:
            raise MachineError(
                f"{self.name} cannot be imported ({get_first_line(error)}). "
                f"Install it from the checkout: pip install '.[{self.name}]'."
            ) from None

    def get_timing_cache_path(self) -> Path | None:
        """Return the file of kernel timings that this user's builds share, for this TensorRT version and GPU model."""
        import torch
        from platformdirs import user_cache_path

        cache_directory = user_cache_path("genrec-deploy", appauthor=False)
        gpu_name = "".join(filter(str.isalnum, torch.cuda.get_device_name()))
        return cache_directory / f"tensorrt-{self.import_library().__version__}-{gpu_name}.timings"

    def check_build(self, device: Device) -> None:
        self.check_run(device)

    def check_run(self, device: Device, built_for: Platform | None = None) -> None:
        devices.require_device(device)
        self.check_library()
        host = self.get_platform(device)
        if built_for is not None and built_for.model_copy(update={"requirements": host.requirements}) != host:
            raise MachineError(
                f"this engine was built for {built_for}, and this machine has {host}. "
                "Run `genrec-deploy build` on the bundle, on this host."
            )

    def check_library(self) -> None:
        """Raise MachineError if the installed library is too old, or needs a newer driver."""
        version = self.import_library().__version__
        if tuple(map(int, version.split(".")[:2])) < self.min_version:
            raise MachineError(
                f"{self.name} {version} is too old for these graphs, which need "
                f"{'.'.join(map(str, self.min_version))}. In the checkout, run: pip install '.[{self.name}]'."
            )
        build = self.find_cuda_build()
        driver_version = devices.get_driver_cuda_version()
        if build and int(driver_version.partition(".")[0]) < build.cuda_major:
            raise MachineError(
                f"{build.name} needs a driver for CUDA {build.cuda_major}, and this one supports {driver_version}. "
                f"Upgrade the driver, or install {self.name}-cu12 after running: "
                f"pip uninstall {self.name} {build.name} {build.name}-libs {build.name}-bindings"
            )

    def find_cuda_build(self) -> CudaBuild | None:
        """Return the build that pip installed, or None if a system package or an image provides the library."""
        for cuda_major in CUDA_MAJOR_VERSIONS:
            name = f"{self.name}-cu{cuda_major}"
            for distribution in metadata.distributions(name=name):
                return CudaBuild(name, distribution.version, cuda_major)
        return None

    def get_platform(self, device: Device) -> Platform:
        build = self.find_cuda_build()
        return Platform(
            libraries={self.name: self.import_library().__version__},
            requirements={self.name: f"{build.name}=={build.version}"} if build else {},
            system=devices.get_system_name(),
            compute_capability=devices.get_compute_capability(),
        )

    def write_graph(self, graph: Graph, stem: Path, device: Device, use_plugins: bool) -> None:
        from genrec_deploy.targets.onnx.writer import write_onnx
        from genrec_deploy.targets.tensorrt.graph_passes import rewrite_onnx_file

        write_onnx(graph, stem, "plugins" if use_plugins else "static")
        rewrite_onnx_file(Path(f"{stem}.onnx"))

    def share_weights(self, signatures: Signatures, directory: Path, device: Device) -> None:
        from genrec_deploy.targets.onnx.shared_weights import share_data_file

        share_data_file(directory, signatures)  # each engine still has its own copy

    def build_engine(self, signature: Signature, stem: Path, precision: Precision) -> None:
        from genrec_deploy.targets.tensorrt.graph_passes import rewrite_onnx_file

        has_plugin_nodes = rewrite_onnx_file(Path(f"{stem}.onnx"))  # migrates the file of a format 2 bundle
        # The builder runs in a subprocess, because it can abort the process that calls it.
        command = [sys.executable, "-m", BUILDER_MODULE, self.name, str(stem), precision]
        if has_plugin_nodes:
            command.append("--plugins")
        process = subprocess.run(command, input=signature.model_dump_json(), capture_output=True, text=True)
        builder_log = f"{process.stdout}{process.stderr}".strip()
        if process.returncode:
            raise MachineError(
                f"{self.name} could not build the engine (exit status {process.returncode}):\n{builder_log}".strip()
            )
        if builder_log:
            log_info(builder_log)

    def load_runner(
        self, signature: Signature, stem: Path, device: Device, precision: Precision, threads: int | None
    ) -> Runner:
        from genrec_deploy.targets.cuda_graphs import CudaRunner

        engine = self.load_engine(signature, Path(f"{stem}.engine"))
        return CudaRunner(signature, engine.bind_inputs)

    def load_engine(self, signature: Signature, path: Path) -> Any:
        """Return the `engine.Engine` that is serialized in the file at `path`."""
        from genrec_deploy.targets.tensorrt.engine import Engine

        return Engine(self.import_library(), signature, path)
