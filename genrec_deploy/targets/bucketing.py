"""Pads inputs to a small set of shapes. A GPU runtime prepares each new shape, which takes far longer than a call."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from genrec_deploy.core.errors import MachineError
from genrec_deploy.core.graph import Axis, InputSpec, Runner, Signature

PADDING_PLAN_CACHE_SIZE = 4096


def round_up_to_bucket(size: int, axis: Axis) -> int:
    """Return the next power of two from `size`, but at least the first bucket of `axis` and at most its maximum."""
    if axis.first_bucket is None:
        return size
    power_of_two = 1 << (size - 1).bit_length()
    return min(max(power_of_two, axis.first_bucket), axis.most)


class BucketedRunner:
    """Implements `Runner` around another runner, and pads each non-resident input to its bucket.

    The outputs stay padded, for the family to slice. `run` raises MachineError in a forked process.
    """

    def __init__(self, signature: Signature, runner: Runner) -> None:
        self.runner = runner
        self.owner_pid = os.getpid()
        self.host_input_specs = {
            index: spec for index, spec in enumerate(signature.inputs.values()) if not spec.resident
        }
        plan_padding = partial(_plan_padding, signature.axes, self.host_input_specs)
        self._get_padding_plan = lru_cache(PADDING_PLAN_CACHE_SIZE)(plan_padding)

    def to_device(self, array: np.ndarray) -> Any:
        return self.runner.to_device(array)

    def run(self, inputs: Sequence[Any], output_count: int | None = None) -> Sequence[Any]:
        if self.owner_pid != os.getpid():
            raise MachineError("CUDA does not survive a fork. Load the model in each worker, after the fork.")
        padded_inputs = list(inputs)
        for index, spec in self.host_input_specs.items():
            array = inputs[index]
            padded_shape, value_slices = self._get_padding_plan(index, array.shape)
            if padded_shape != array.shape:
                padded_array = np.full(padded_shape, spec.padding, array.dtype)
                padded_array[value_slices] = array
                padded_inputs[index] = padded_array
        return self.runner.run(padded_inputs, output_count)


def _plan_padding(
    axes: Mapping[str, Axis], input_specs: Mapping[int, InputSpec], input_index: int, shape: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    """Return the padded shape of an input that has `shape`, and the slices of it that hold the input's values."""
    spec = input_specs[input_index]
    padded_shape = []
    value_slices = []
    for axis, size in zip(spec.shape, shape, strict=True):
        padded_shape.append(size if isinstance(axis, int) else round_up_to_bucket(size, axes[axis]))
        value_slices.append(slice(-size, None) if axis in spec.padded_before else slice(size))
    return tuple(padded_shape), tuple(value_slices)
