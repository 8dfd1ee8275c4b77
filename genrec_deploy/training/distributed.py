"""Data parallelism over the processes that `torchrun` started, through Accelerate.

Values on the host travel through a separate Gloo group, so that exchanging them never waits for a GPU. In a single
process, every collective operation is a no-op.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from genrec_deploy.core import devices
from genrec_deploy.core.logging import get_process_info

HOST_TIMEOUT = timedelta(hours=24)  # the other processes wait while one reads the log, or writes the checkpoint

T = TypeVar("T")
# These are set only inside `init_process_group`, with several processes.
_accelerator: Any = None
_host_group: Any = None


@contextmanager
def init_process_group(device: devices.Device) -> Iterator[None]:
    """Join the process group for the duration of the block. Under `torchrun`, "cuda" then means this rank's GPU."""
    global _accelerator, _host_group
    devices.require_device(device)
    if get_process_info().world_size == 1:
        yield
        return
    from accelerate import Accelerator, DistributedDataParallelKwargs

    # A batch may leave a parameter unused. The only buffer that training updates, the routing bias, stays equal across
    # ranks through `all_reduce_sum`.
    ddp_options = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    _accelerator = Accelerator(cpu=device == "cpu", mixed_precision="no", kwargs_handlers=[ddp_options])
    _host_group = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    yield
    # No process exits before rank 0 has written its result, because torchrun ends them all if one fails while exiting.
    # The barrier also lets Gloo's threads release the last collective's tensors while the interpreter is running.
    dist.barrier(_host_group)
    _accelerator.state.destroy_process_group()
    _accelerator = None
    _host_group = None


def get_host_group() -> Any:
    """Return the process group for values on the host, or None in a single process."""
    return _host_group


def wrap_data_parallel(module: nn.Module) -> nn.Module:
    """Return `module` wrapped so that its backward pass averages the gradients over all ranks."""
    return _accelerator.prepare(module) if _accelerator else module


def disable_gradient_sync(module: nn.Module) -> AbstractContextManager:
    """Return a context in which the backward pass of a wrapped `module` accumulates gradients locally."""
    return _accelerator.no_sync(module) if _accelerator else nullcontext()


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the sum of `tensor` over all ranks."""
    return _accelerator.reduce(tensor, "sum") if _accelerator else tensor


def broadcast_from_rank_zero(value: T) -> T:
    """Return the `value` of rank 0 on every rank."""
    values = [value]
    if _host_group:
        dist.broadcast_object_list(values, 0, _host_group)
    return values[0]


def gather_from_all_ranks(value: T) -> list[T]:
    """Return the `value` of each rank, on every rank."""
    if not _host_group:
        return [value]
    values = [value] * get_process_info().world_size
    dist.all_gather_object(values, value, _host_group)
    return values


def exchange_rows(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: Any = None) -> Tensor:
    """Send consecutive `send_counts` of `rows` to each rank, and return the rows from all ranks, in their order."""
    if not _host_group:
        return rows
    received_rows = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    dist.all_to_all_single(received_rows, rows.contiguous(), receive_counts, send_counts, group)
    return received_rows


def exchange_indices(indices: np.ndarray, send_counts: list[int]) -> tuple[np.ndarray, list[int]]:
    """Call `exchange_rows` on the host. Also return the number of indices that came from each rank."""
    if not _host_group:
        return indices, send_counts
    ones = [1] * len(send_counts)
    receive_counts = exchange_rows(torch.tensor(send_counts), ones, ones, _host_group).tolist()
    return exchange_rows(torch.from_numpy(indices), send_counts, receive_counts, _host_group).numpy(), receive_counts


def wrap_shard(local_rows: Tensor, row_count: int) -> Tensor:
    """Return the host `DTensor` of `row_count` rows of which this rank has `local_rows`, or those in one process."""
    if not _host_group:
        return local_rows
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    shape = torch.Size([row_count, *local_rows.shape[1:]])
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        local_rows, DeviceMesh.from_group(_host_group, "cpu"), [Shard(0)], shape=shape, stride=stride
    )
