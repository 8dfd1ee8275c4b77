"""The peak matmul throughput of a device, against which a training run reports its throughput."""

import time

import torch
from torch import nn

from genrec_deploy.core import devices

MATRIX_SIZES = {"cpu": 1024, "cuda": 8192}
TRIAL_COUNT = 6


def measure_matmul_gflops(device: devices.Device) -> float:
    """Return the GFLOP/s of the fastest of several square matmuls, with the precision and threads of training."""
    dtype = devices.get_weight_dtype(devices.get_training_precision(device))
    size = MATRIX_SIZES[device]
    generator = torch.Generator(device).manual_seed(0)
    left, right, result = torch.randn(3, size, size, device=device, generator=generator).to(dtype)
    min_seconds = float("inf")
    for _ in range(TRIAL_COUNT):
        start = time.perf_counter()
        torch.mm(left, right.T, out=result)[0, 0].item()  # `item` synchronizes with a GPU
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return 2 * size**3 / min_seconds / 1e9


def count_linear_parameters(*modules: nn.Module) -> int:
    """Return the number of weights in the `nn.Linear` layers of `modules`. Each costs 2 forward FLOPs per token."""
    return sum(layer.weight.numel() for module in modules for layer in module.modules() if isinstance(layer, nn.Linear))
