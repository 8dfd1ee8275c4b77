"""The TensorRT-RTX target, whose engines are built with no GPU and specialized for the GPU that loads them."""

from pathlib import Path
from typing import Any

from genrec_deploy.artifacts.manifest import Platform
from genrec_deploy.core import devices
from genrec_deploy.core.devices import Device
from genrec_deploy.core.errors import MachineError
from genrec_deploy.core.graph import Signature
from genrec_deploy.targets.tensorrt.target import TensorRTTarget

# The compute capabilities that a default engine runs on, from NVIDIA's "CPU-Only AOT and TensorRT-RTX Engines".
SUPPORTED_CAPABILITIES = ("8.0", "8.6", "8.9")
ALL_SUPPORTED_FROM_CAPABILITY = 12


class TensorRTRtxTarget(TensorRTTarget):
    """Builds engines on any host. They require the same TensorRT-RTX version, but not the same system or GPU."""

    name = "tensorrt-rtx"
    distribution_names = ("onnx", "onnxscript", "tensorrt-rtx")
    module_name = "tensorrt_rtx"
    min_version = (1, 7)
    has_plugins = False  # its parser aborts the process on a plugin node
    builder_flags = ("REQUIRE_USER_ALLOCATION",)  # a CUDA graph cannot capture an engine that allocates as it runs

    def get_timing_cache_path(self) -> None:
        """Return None, because TensorRT-RTX times no kernels while it builds."""

    def check_build(self, device: Device) -> None:
        self.import_library()

    def check_run(self, device: Device, built_for: Platform | None = None) -> None:
        super().check_run(device, built_for)
        capability = devices.get_compute_capability()
        if capability not in SUPPORTED_CAPABILITIES and float(capability) < ALL_SUPPORTED_FROM_CAPABILITY:
            raise MachineError(
                f"tensorrt-rtx engines do not run on compute capability {capability}. Use --target tensorrt."
            )

    def get_platform(self, device: Device) -> Platform:
        return Platform(libraries={self.name: self.import_library().__version__})

    def load_engine(self, signature: Signature, path: Path) -> Any:
        from genrec_deploy.targets.tensorrt.engine import RtxEngine

        return RtxEngine(self.import_library(), signature, path)
