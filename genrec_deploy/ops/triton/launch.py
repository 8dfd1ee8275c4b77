"""The description of one kernel launch, from which both AOTInductor and a TensorRT plugin launch the kernel.

A size in it is an integer, a `torch.SymInt` or a TensorRT shape expression. The last has only `+`, `-`, `*` and `//`,
and must be the left operand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Size = Any


class TensorSpec(NamedTuple):
    """The shape and dtype of a contiguous tensor."""

    shape: Sequence[Size]
    dtype: torch.dtype


def divide_rounding_up(size: Size, divisor: int) -> Size:
    """Return `ceil(size / divisor)` for a size that is not negative."""
    return (size + (divisor - 1)) // divisor


@dataclass(frozen=True)
class KernelLaunch:
    """A kernel with everything but its tensors.

    Attributes:
        kernel: Its parameters are in the order that TensorRT requires: input pointers, `scalars`, the output pointer,
            and then compile-time constants.
        config: The compile-time constants, `num_warps` and `num_stages`.
        grid: The number of programs along each of up to three axes.
        scalars: The int32 arguments.
        output: The tensor that the kernel writes.
        row_width: Each floating-point tensor is a sequence of rows, whose lengths are multiples of this.
    """

    kernel: Any
    config: dict[str, int]
    grid: tuple[Size, ...]
    scalars: tuple[Size, ...]
    output: TensorSpec
    row_width: int

    def run(self, inputs: Sequence[Tensor], wrap_kernel: Callable[[Any], Any] = lambda kernel: kernel) -> Tensor:
        """Launch the kernel on the current stream, and return its output.

        `torch.library.wrap_triton` as `wrap_kernel` makes the launch traceable.
        """
        output = inputs[0].new_empty(self.output.shape, dtype=self.output.dtype)
        contiguous_inputs = [tensor.contiguous() for tensor in inputs]
        wrap_kernel(self.kernel)[self.grid](*contiguous_inputs, *self.scalars, output, **self.config)
        return output
