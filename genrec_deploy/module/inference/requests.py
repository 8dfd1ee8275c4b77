"""Converts a request to arrays, and enforces the dtypes, shapes and bounds of the module's inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from genrec_deploy.core.errors import InputError, format_value, suggest_choices
from genrec_deploy.module.config import InputConfig, ModuleConfig

Arrays = dict[str, np.ndarray]  # a request or a response

# By the `dtype.kind` of an input: the kinds that convert to it, and their name in messages.
ACCEPTED_KINDS = {"b": ("b", "booleans"), "i": ("iu", "integers"), "u": ("iu", "integers"), "f": ("iuf", "numbers")}


class RequestEncoder:
    """Validates requests against a module's configuration."""

    def __init__(self, config: ModuleConfig) -> None:
        self.inputs = config.inputs
        self.axes = config.axes
        self.dtypes = {name: np.dtype(spec.dtype) for name, spec in config.inputs.items()}

    def encode_request(self, request: Any) -> list[np.ndarray]:
        """Return a contiguous copy of each input, in the graph's order. Raise InputError if `request` is invalid."""
        if not isinstance(request, Mapping):
            raise InputError(
                f"it is a {type(request).__name__}. Pass an object with the keys {', '.join(self.inputs)}."
            )
        if request.keys() != self.inputs.keys():
            raise InputError(self._describe_key_mismatch(request))
        axis_sizes: dict[str, int] = {}
        arrays = []
        for name, spec in self.inputs.items():
            array = convert_to_array(name, request[name])
            self._check_shape(name, spec, array.shape, axis_sizes)
            arrays.append(_convert_values(name, spec, array, self.dtypes[name]))
        return arrays

    def _describe_key_mismatch(self, request: Mapping[Any, Any]) -> str:
        unknown_keys = [key for key in request if key not in self.inputs]
        if unknown_keys:
            return f"unknown input {format_value(unknown_keys[0])}. {suggest_choices(unknown_keys[0], self.inputs)}"
        return f"missing input: {', '.join(name for name in self.inputs if name not in request)}."

    def _check_shape(self, name: str, spec: InputConfig, shape: tuple[int, ...], axis_sizes: dict[str, int]) -> None:
        """Raise InputError unless `shape` fits `spec` and the earlier inputs' `axis_sizes`. Add its own axis sizes."""
        if len(shape) != len(spec.shape):
            raise InputError(_describe_shape_mismatch(name, spec, shape))
        for size, expected in zip(shape, spec.shape, strict=True):
            if isinstance(expected, int):
                if size != expected:
                    raise InputError(_describe_shape_mismatch(name, spec, shape))
                continue
            axis = self.axes[expected]
            if not axis.least <= size <= axis.most:
                raise InputError(
                    f"{name} has size {size:,} on the axis {expected}, whose bounds are {axis.least:,} to "
                    f"{axis.most:,}. To widen them, set axis_bounds in the ModuleSpec and export it again."
                )
            if axis_sizes.setdefault(expected, size) != size:
                raise InputError(
                    f"{name} has size {size:,} on the axis {expected}, which has size {axis_sizes[expected]:,} "
                    "elsewhere in this request."
                )


def convert_to_array(name: str, value: Any) -> np.ndarray:
    """Return the input `name` as an array, without a copy if possible. Raise InputError if `value` is not one."""
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # ragged lists, or a tensor that is on a GPU or requires gradients
        raise InputError(
            f"{name} is not a rectangular array. Pass a numpy array, or nested lists of equal lengths."
        ) from None


def format_shape(shape: tuple[int | str, ...]) -> str:
    """Return a shape as text, such as "(batch, 50)"."""
    return f"({', '.join(map(str, shape))})"


def _describe_shape_mismatch(name: str, spec: InputConfig, shape: tuple[int, ...]) -> str:
    return f"{name} has the shape {format_shape(shape)}, and the module takes {format_shape(spec.shape)}."


def _convert_values(name: str, spec: InputConfig, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a copy of `array` in `dtype`. Raise InputError for a value of another kind, or outside its bounds."""
    accepted_kinds, kind_name = ACCEPTED_KINDS[dtype.kind]
    if array.dtype.kind not in accepted_kinds:
        raise InputError(f"{name} has the dtype {array.dtype}. Pass {kind_name} that fit in {dtype}.")
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            converted = array.astype(dtype, order="C")
        if not np.isfinite(converted).all():
            raise InputError(f"{name} has a value that is NaN or infinite in {dtype}. Pass finite numbers.")
        return converted

    # The bounds are checked before the conversion, which could wrap a value into them.
    min_value = int(array.min())
    max_value = int(array.max())
    if min_value < spec.least or max_value > spec.most:
        raise InputError(
            f"{name} has the value {min_value if min_value < spec.least else max_value}, and its bounds are "
            f"{spec.least} to {spec.most}. To widen them, set value_bounds in the ModuleSpec and export it again."
        )
    return array.astype(dtype, order="C")
