"""Runs generated requests before real ones arrive, because a GPU is slow on the first request of each shape."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Protocol, runtime_checkable

from genrec_deploy.core.errors import InputError, format_value

LOAD_SECONDS = 10.0  # the default time budget of `load`
LOAD_MEMORY_FRACTION = 0.1  # the memory budget of `load`, as a share of the GPU's total memory
MAX_SIZE = 65_536  # of a batch, a history or a candidate list


@dataclass
class WarmUpResult:
    """What a warm-up has done.

    Attributes:
        complete: Whether every requested shape was run before a budget was used up.
        seconds: The elapsed time.
        graph_count: The number of CUDA graphs that were captured, over all streams.
        memory_fraction: The share of the GPU's total memory that those graphs took.
    """

    complete: bool = False
    seconds: float = 0
    graph_count: int = 0
    memory_fraction: float = 0


@runtime_checkable
class SupportsWarmUp(Protocol):
    """A predictor whose GPU graphs have a small set of padded shapes."""

    def warm_up_shapes(self, *, max_seconds: float, max_memory_fraction: float) -> WarmUpResult:
        """Run every shape, the most common first, until a budget is used up."""


_active_result: ContextVar[WarmUpResult | None] = ContextVar("active_warm_up", default=None)


def get_active_warm_up() -> WarmUpResult | None:
    """Return the result to which a runner adds its captures, or None if this thread is not in `run_warm_up`."""
    return _active_result.get()


def run_warm_up(
    calls: Iterable[Callable[[], object]], max_seconds: float = math.inf, max_memory_fraction: float = math.inf
) -> WarmUpResult:
    """Make each of `calls` in order, and start no further call once a budget is used up."""
    check_budget("max_seconds", max_seconds)
    check_budget("max_memory_fraction", max_memory_fraction)
    result = WarmUpResult()
    start_time = time.monotonic()
    token = _active_result.set(result)
    try:
        for call in calls:
            if result.seconds >= max_seconds or result.memory_fraction >= max_memory_fraction:
                return result
            call()
            result.seconds = time.monotonic() - start_time
    finally:
        _active_result.reset(token)
    result.complete = True
    return result


def check_budget(name: str, value: object) -> None:
    """Raise InputError unless `value`, the argument `name`, is a number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise InputError(f"{name} is {format_value(value)}. Pass a number that is 0 or more.")


def resolve_sizes(name: str, sizes: Sequence[int] | None, default: Sequence[int]) -> list[int]:
    """Return `sizes`, the argument `name`, or else `default`. Raise InputError unless each is from 1 to `MAX_SIZE`."""
    if sizes is None:
        return list(default)
    if not isinstance(sizes, list | tuple | range) or not all(
        isinstance(size, Integral) and 1 <= int(size) <= MAX_SIZE for size in sizes
    ):
        raise InputError(f"{name} is {format_value(sizes)}. Pass a list of integers from 1 to {MAX_SIZE:,}.")
    return list(sizes)


def list_doubling_sizes(first_size: int, max_size: int) -> list[int]:
    """Return `first_size`, its doubles below `max_size`, and `max_size`."""
    return sorted({min(first_size << power, max_size) for power in range(max_size.bit_length() + 1)})
