"""PyTorch's devices, precisions and thread counts. Importing this module does not import torch."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal

from genrec_deploy.core.errors import MachineError

if TYPE_CHECKING:
    import numpy as np
    import torch

Device = Literal["cpu", "cuda"]
Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8"]

NATIVE_BF16_CPU_FEATURES = frozenset({"avx512_bf16", "amx_bf16"})

_launch_callback: ContextVar[Callable[[], None] | None] = ContextVar("launch_callback", default=None)
_device_times_ms: ContextVar[list[float] | None] = ContextVar("device_times_ms", default=None)
_torch_owner_pid: int | None = None  # the first process that called `require_device`; a forked child inherits it
_gpu_index: int | None = None


def select_gpu(index: int) -> None:
    """Make this process load its models on the GPU `index`, on every target."""
    global _gpu_index
    _gpu_index = index


def get_gpu_index() -> int:
    """Return the index that `select_gpu` set, or 0."""
    return _gpu_index or 0


def require_device(device: Device) -> None:
    """Raise MachineError if PyTorch cannot use `device`.

    The first call also records the process ID, so that `set_thread_count` can detect a later fork. After
    `select_gpu`, each call makes that GPU the calling thread's current device.
    """
    global _torch_owner_pid
    import torch

    if _torch_owner_pid is None:
        _torch_owner_pid = os.getpid()
    if device == "cuda" and not torch.cuda.is_available():
        cause = "PyTorch finds no NVIDIA GPU or driver" if torch.version.cuda else "this PyTorch was built without CUDA"
        raise MachineError(f"this needs a GPU, and {cause}. Use a host that has one.")
    if device == "cuda" and _gpu_index is not None:
        torch.cuda.set_device(_gpu_index)


def get_weight_dtype(precision: Precision) -> torch.dtype:
    """Return the weight dtype of the linear layers for `precision`."""
    import torch

    return {"fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8}.get(precision, torch.float32)


@contextmanager
def autocast(device: Device, precision: Precision) -> Iterator[None]:
    """Run the block in `precision`: under `torch.autocast` for fp16 and bf16, and with TF32 matmuls for tf32."""
    import torch

    is_half_precision = precision in ("fp16", "bf16")
    dtype = get_weight_dtype(precision) if is_half_precision else None
    with torch.autocast(device, dtype, enabled=is_half_precision), configure_tf32(device, precision):
        yield


@contextmanager
def configure_tf32(device: Device, precision: Precision) -> Iterator[None]:
    """Make cuBLAS use TF32 within the block if and only if `precision` is tf32, whatever the process had set."""
    import torch

    if device == "cpu":
        yield
        return
    matmul = torch.backends.cuda.matmul
    previous_setting = matmul.fp32_precision
    was_tf32 = previous_setting == "tf32"
    needs_tf32 = precision == "tf32"
    if was_tf32 == needs_tf32:
        yield
        return
    matmul.fp32_precision = "tf32" if needs_tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = previous_setting


@contextmanager
def collect_device_times() -> Iterator[list[float]]:
    """Yield a list that receives the duration, in milliseconds, of each `record_device_time` block on this thread."""
    times_ms: list[float] = []
    token = _device_times_ms.set(times_ms)
    try:
        yield times_ms
    finally:
        _device_times_ms.reset(token)


@contextmanager
def call_at_launch(callback: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `callback` each time this thread is about to launch a model on its device."""
    token = _launch_callback.set(callback)
    try:
        yield
    finally:
        _launch_callback.reset(token)


@contextmanager
def record_device_time() -> Iterator[None]:
    """Mark the block that launches a model. Within `collect_device_times`, time its GPU work with CUDA events."""
    if launch_callback := _launch_callback.get():
        launch_callback()
    times_ms = _device_times_ms.get()
    if times_ms is None:
        yield
        return
    import torch

    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    yield
    end.record()
    end.synchronize()
    times_ms.append(start.elapsed_time(end))


def to_numpy(value: Any) -> np.ndarray:
    """Return a runner's output as an fp32 array on the host. `value` is any DLPack tensor, on any device."""
    import torch

    return torch.from_dlpack(value).float().cpu().numpy()


def copy_to_device(array: np.ndarray, device: Device) -> torch.Tensor:
    """Return `array` as a tensor on `device`, without waiting for a GPU. On the CPU it shares the array's memory."""
    import torch

    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device == "cuda" else tensor.to(device)


def get_cpu_features() -> list[str]:
    """Return the sorted names of this CPU's instruction set extensions, such as "avx2"."""
    import torch

    # The capabilities also include values that are not booleans, such as the CPU's name.
    return sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)


def get_device_names() -> dict[str, str | None]:
    """Return the model names of the "cpu" and the "gpu". A name is None if it is unknown or there is no such device."""
    import torch

    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"cpu": torch.cpu.get_capabilities().get("cpu_name"), "gpu": gpu_name}


def get_system_name() -> str:
    """Return the operating system and the architecture, such as "Linux x86_64"."""
    return f"{platform.system()} {platform.machine()}"


def get_compute_capability() -> str:
    """Return the current GPU's CUDA compute capability, such as "9.0"."""
    import torch

    major, minor = torch.cuda.get_device_capability()
    return f"{major}.{minor}"


def get_driver_cuda_version() -> str:
    """Return the newest CUDA version that the installed driver supports, such as "12.2"."""
    from cuda.bindings import driver

    _, version = driver.cuDriverGetVersion()
    return f"{version // 1000}.{version % 1000 // 10}"


def get_training_precision(device: Device) -> Precision:
    """Return bf16 if `device` has native bf16 matmuls, and otherwise fp32. Emulated bf16 is slower than fp32."""
    import torch

    if device == "cuda":
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bf16 = bool(NATIVE_BF16_CPU_FEATURES.intersection(get_cpu_features()))
    return "bf16" if has_native_bf16 else "fp32"


def set_seed(device: Device, seed: int) -> None:
    """Seed the generators of the CPU and of `device`. Unlike `torch.manual_seed`, it is cheap enough for every step."""
    import torch

    torch.default_generator.manual_seed(seed)
    if device == "cuda":
        torch.cuda.manual_seed(seed)


def set_thread_count(threads: int | None) -> None:
    """Set PyTorch's intra-op thread count for the calling thread. None leaves it unchanged.

    OpenMP keeps a separate count for each calling thread, so call this before each inference call, not once at load.
    In a process that was forked after `require_device`, the count is always 1.
    """
    import torch

    if _torch_owner_pid not in (None, os.getpid()):
        threads = 1  # OpenMP's worker threads do not survive a fork, and it would wait for them forever
    current_count = torch.get_num_threads()  # needed even for None: it gives a new thread the process's setting
    if threads is not None and threads != current_count:
        torch.set_num_threads(threads)
