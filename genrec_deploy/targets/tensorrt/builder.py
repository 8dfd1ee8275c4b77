"""A script that builds STEM.engine from STEM.onnx. It runs in a subprocess, because TensorRT's builder can abort.

Usage: python -m genrec_deploy.targets.tensorrt.builder TARGET STEM PRECISION [--plugins] < signature.json

It prints TensorRT's warnings and errors, and the engine's working memory. On a failure, it exits with a nonzero status.
"""

import importlib
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.version import Version

from genrec_deploy.core import devices
from genrec_deploy.core.graph import Signature
from genrec_deploy.targets import TARGETS
from genrec_deploy.targets.tensorrt.target import TensorRTTarget

MEMORY_MESSAGE_PREFIX = "Total Activation Memory"
# TensorRT logs this warning for every int64 input or output.
IGNORED_WARNING = "has Int64 binding"
MIN_PLUGIN_VERSION = Version("11.2")  # earlier bindings cannot read an integer attribute under NumPy 2.4


def build_engine(target: TensorRTTarget, signature: Signature, stem: str, use_tf32: bool) -> None:
    """Parse the ONNX file, build an engine for the axis limits in `signature`, and write it beside that file."""
    trt = target.import_library()
    timing_cache_path = target.get_timing_cache_path()
    logger = _create_logger(trt)
    builder = trt.Builder(logger)

    # In a strongly typed network, the ONNX file decides every precision.
    network_flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = _require_created(builder.create_network(network_flags), "a network")
    parser = trt.OnnxParser(network, logger)  # it owns the weights, so it must outlive the build
    if not parser.parse_from_file(f"{stem}.onnx"):
        parser_errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        sys.exit("\n".join(parser_errors) or f"TensorRT could not parse {stem}.onnx")

    config = _require_created(builder.create_builder_config(), "a builder configuration")
    if not use_tf32:
        config.clear_flag(trt.BuilderFlag.TF32)  # it is on by default, and too coarse for the fp32 tolerance
    # Without this, a context for small inputs may ask for the working memory of the largest.
    config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    for flag in target.builder_flags:
        config.set_flag(getattr(trt.BuilderFlag, flag))

    profile = _require_created(builder.create_optimization_profile(), "an optimization profile")
    for name in signature.inputs:
        min_shape = signature.get_input_shape(name, "least")
        typical_shape = signature.get_input_shape(name, "typical")
        max_shape = signature.get_input_shape(name, "most")
        profile.set_shape(name, min_shape, typical_shape, max_shape)
    if config.add_optimization_profile(profile) < 0:
        sys.exit("TensorRT rejected the optimization profile")

    timing_cache = _attach_timing_cache(config, timing_cache_path) if timing_cache_path else None
    serialized_engine = _require_created(builder.build_serialized_network(network, config), "the engine")
    Path(f"{stem}.engine").write_bytes(serialized_engine)
    if timing_cache_path and timing_cache is not None:
        serialized_cache = _require_created(timing_cache.serialize(), "the serialized timing cache")
        _save_timing_cache(serialized_cache, timing_cache_path)


def _create_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            is_problem = severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR, trt.ILogger.WARNING)
            if (is_problem and IGNORED_WARNING not in message) or message.startswith(MEMORY_MESSAGE_PREFIX):
                print(f"TensorRT {severity.name.lower()}: {message}", file=sys.stderr, flush=True)

    return Logger()


def _require_created(trt_object: Any, description: str) -> Any:
    """Return `trt_object`, or exit if it is None, which is how TensorRT's factory methods report a failure."""
    if trt_object is None:
        sys.exit(f"TensorRT could not create {description}")
    return trt_object


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """Attach and return the kernel timings of previous builds, or an empty cache if TensorRT rejects them."""
    saved_timings = path.read_bytes() if path.is_file() else b""
    for serialized_cache in (saved_timings, b""):
        timing_cache = config.create_timing_cache(serialized_cache)
        if timing_cache is not None and config.set_timing_cache(timing_cache, ignore_mismatch=False):
            return timing_cache
    sys.exit("TensorRT rejected an empty timing cache")


def _save_timing_cache(serialized_cache: Any, path: Path) -> None:
    """Replace the file at `path` atomically."""
    with suppress(OSError):  # an unwritable cache directory only makes later builds slower
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(serialized_cache)
        Path(file.name).replace(path)


def _register_plugins(target: TensorRTTarget) -> None:
    """Register the plugins, whose kernels are then compiled during the build."""
    from genrec_deploy.targets.tensorrt.plugins import register_plugins  # imports Triton

    version = target.import_library().__version__
    if Version(version) < MIN_PLUGIN_VERSION:
        sys.exit(
            f"the plugins need TensorRT {MIN_PLUGIN_VERSION}, and this is {version}. "
            "Upgrade it, or export with --no-plugins."
        )
    architecture = int(devices.get_compute_capability().replace(".", ""))
    trtp = importlib.import_module(f"{target.module_name}.plugin")
    register_plugins(trtp, architecture)


def main() -> None:
    """Build the engine that the command line and standard input describe."""
    target_name, stem, precision, *flags = sys.argv[1:]
    target = TARGETS[target_name]
    assert isinstance(target, TensorRTTarget)
    signature = Signature.model_validate_json(sys.stdin.read())
    if "--plugins" in flags:
        _register_plugins(target)
    build_engine(target, signature, stem, use_tf32=precision == "tf32")


if __name__ == "__main__":
    main()
