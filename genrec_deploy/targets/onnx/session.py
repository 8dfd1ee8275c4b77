"""Imports ONNX Runtime, creates its inference sessions, and converts its GPU errors to MachineError."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from types import ModuleType
from typing import Any

from genrec_deploy.core.devices import Device, get_gpu_index
from genrec_deploy.core.errors import MachineError, describe_gpu_failure, get_first_line

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
LOG_SEVERITY_WARNING = 2  # ONNX Runtime's default
LOG_SEVERITY_ERROR = 3
LOG_SEVERITY_FATAL = 4
MAX_CAUSE_LENGTH = 200  # the number of characters quoted from the end of an ONNX Runtime error's first line
MIN_CUDA_VERSION = (1, 27)  # of ONNX Runtime; earlier CUDA providers lack Equal and ReduceMax at opset 23
NO_GPU_MESSAGE = "this needs a GPU, and ONNX Runtime finds no NVIDIA GPU, driver or cuDNN. Use a host that has one."

# This runs when the targets package is imported, which must be before any library imports ONNX Runtime. By default,
# ONNX Runtime sends telemetry to Microsoft, from a thread that makes a forked process hang at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def import_onnxruntime() -> ModuleType:
    """Return the `onnxruntime` module, with telemetry disabled. Raise MachineError if it cannot be imported."""
    try:
        import onnxruntime
    except ImportError as error:
        raise MachineError(f"ONNX Runtime cannot be imported ({get_first_line(error)}). Install onnxruntime.") from None
    onnxruntime.disable_telemetry_events()  # ORT_DISABLE_TELEMETRY has no effect if the caller imported it first
    return onnxruntime


def create_session(model: str | bytes, device: Device, threads: int | None, use_tf32: bool = False) -> Any:
    """Return an `InferenceSession` for `model`, which is a file's path or a serialized model.

    Raises:
        MachineError: `device` is "cuda" and the CUDA provider is unusable. There is no fallback to the CPU.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = LOG_SEVERITY_ERROR
    # Otherwise its threads keep spinning after a call, on cores that the next graph needs: `score`, or another model's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if device == "cpu":
        return onnxruntime.InferenceSession(model, options, providers=[CPU_PROVIDER])
    return _create_cuda_session(onnxruntime, model, options, use_tf32)


def _create_cuda_session(onnxruntime: ModuleType, model: str | bytes, options: Any, use_tf32: bool) -> Any:
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise MachineError("this ONNX Runtime has no CUDA provider. Install onnxruntime-gpu in place of onnxruntime.")
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < MIN_CUDA_VERSION:
        raise MachineError(
            f"onnxruntime-gpu {onnxruntime.__version__} would run parts of this graph on the CPU. "
            f"Install version {'.'.join(map(str, MIN_CUDA_VERSION))} or later."
        )
    providers = [(CUDA_PROVIDER, {"device_id": str(get_gpu_index()), "use_tf32": "1" if use_tf32 else "0"})]
    onnxruntime.set_default_logger_severity(LOG_SEVERITY_FATAL)
    try:
        with redirect_stdout(sys.stderr), convert_gpu_errors("load this graph", "Free some of its memory."):
            onnxruntime.preload_dlls()  # CUDA and cuDNN from NVIDIA's wheels, which the dynamic linker would not find
            session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
            if CUDA_PROVIDER in session.get_providers():  # ONNX Runtime can still fall back to the CPU silently
                return session
    finally:
        onnxruntime.set_default_logger_severity(LOG_SEVERITY_WARNING)
    raise MachineError(NO_GPU_MESSAGE)


@contextmanager
def convert_gpu_errors(action: str, memory_hint: str) -> Iterator[None]:
    """Re-raise an ONNX Runtime failure as a MachineError. The arguments are those of `describe_gpu_failure`."""
    bindings = import_onnxruntime().capi.onnxruntime_pybind11_state
    try:
        yield
    except (RuntimeError, bindings.Fail, bindings.RuntimeException, bindings.EPFail) as error:
        cause = get_first_line(error)[-MAX_CAUSE_LENGTH:]
        raise MachineError(describe_gpu_failure(action, cause, memory_hint)) from None
