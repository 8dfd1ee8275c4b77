"""Validates a spec's examples and settings, and derives the shapes and bounds of its inputs from them."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import PositiveFloat, StringConstraints
from torch import Tensor

from genrec_deploy.core.errors import InputError, format_value, suggest_choices
from genrec_deploy.core.graph import Axis
from genrec_deploy.core.schema import StrictModel
from genrec_deploy.module.config import DTYPES, InputConfig, ModuleConfig
from genrec_deploy.module.inference.requests import Arrays, RequestEncoder, convert_to_array

AxisName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class SpecSettings(StrictModel):
    """The fields of `ModuleSpec` other than the module and the examples."""

    dynamic_axes: dict[str, dict[int, AxisName]]
    axis_bounds: dict[str, tuple[int, int]]
    value_bounds: dict[str, tuple[int, int]]
    output_names: list[str]
    output_scales: dict[str, PositiveFloat]


def convert_examples(examples: Any) -> list[Arrays]:
    """Return the examples as arrays. Raise InputError unless they have the same keys and ranks, and usable dtypes."""
    if not isinstance(examples, Sequence) or not examples:
        raise InputError('examples must be a list of at least one request, such as [{"items": array}].')
    converted: list[Arrays] = []
    for index, example in enumerate(examples):
        if not isinstance(example, Mapping) or not example or not all(isinstance(name, str) for name in example):
            raise InputError(f'example {index} must be a dictionary of named inputs, such as {{"items": array}}.')
        arrays = {name: _convert_input(f"{name} of example {index}", value) for name, value in example.items()}
        converted.append(arrays)
        ranks, first_ranks = ({name: array.ndim for name, array in row.items()} for row in (arrays, converted[0]))
        if ranks != first_ranks:
            raise InputError(f"the inputs of example {index} have the ranks {ranks}, and example 0 has {first_ranks}.")
    return converted


def _convert_input(label: str, value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        _check_dtype(label, str(value.dtype).removeprefix("torch."))
        value = value.detach().cpu().numpy()
    array = convert_to_array(label, value)
    if array.dtype == np.float64 and not hasattr(value, "dtype"):
        array = array.astype(np.float32)  # as `torch.tensor` converts Python floats
    _check_dtype(label, array.dtype.name)
    if not array.size:
        raise InputError(f"{label} is empty. Every dimension needs a size of at least 1.")
    if not np.isfinite(array).all():
        raise InputError(f"{label} has a value that is NaN or infinite. Pass a mask as booleans.")
    return array


def _check_dtype(label: str, dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"{label} has the dtype {dtype}. Use one of: {', '.join(DTYPES)}.")


def derive_input_config(examples: list[Arrays], settings: SpecSettings) -> ModuleConfig:
    """Return the inputs and axes of the module's configuration. Raise InputError unless every example fits them."""
    first_example = examples[0]
    check_known_keys("dynamic_axes", settings.dynamic_axes, "an input", first_example)
    inputs = {}
    sizes_by_axis: dict[str, list[int]] = {}
    for name in first_example:
        arrays = [example[name] for example in examples]
        shape = _derive_shape(name, arrays, settings.dynamic_axes.get(name, {}))
        least, most = _derive_value_range(name, arrays, settings.value_bounds)
        inputs[name] = InputConfig.model_validate(
            {
                "dtype": arrays[0].dtype.name,
                "shape": shape,
                "least": least,
                "most": most,
                "ascending": _is_ascending(arrays),
            }
        )
        for dimension, axis_name in enumerate(shape):
            if isinstance(axis_name, str):
                sizes_by_axis.setdefault(axis_name, []).extend(array.shape[dimension] for array in arrays)
    integer_names = [name for name, spec in inputs.items() if spec.is_integer]
    check_known_keys("value_bounds", settings.value_bounds, "an integer input", integer_names)
    check_known_keys("axis_bounds", settings.axis_bounds, "an axis of dynamic_axes", sizes_by_axis)
    axes = {name: _derive_axis(name, sizes, settings.axis_bounds) for name, sizes in sizes_by_axis.items()}

    config = ModuleConfig(inputs=inputs, axes=axes)
    encoder = RequestEncoder(config)
    for index, example in enumerate(examples):
        try:
            encoder.encode_request(example)
        except InputError as error:
            raise InputError(f"example {index}: {error}") from None
    return config


def check_known_keys(setting: str, keys: Collection[str], description: str, known_keys: Collection[str]) -> None:
    """Raise InputError if one of `keys`, which are from the spec's `setting`, is not in `known_keys`."""
    for key in keys:
        if key not in known_keys:
            hint = suggest_choices(key, known_keys) if known_keys else "Remove it."
            raise InputError(f"{setting} has {format_value(key)}, which is not {description}. {hint}")


def _derive_shape(name: str, arrays: list[np.ndarray], axis_names: Mapping[int, str]) -> tuple[int | str, ...]:
    """Return the shape of the input `name`, with the axis name of each dynamic dimension."""
    shape: list[int | str] = list(arrays[0].shape)
    for dimension, axis_name in axis_names.items():
        if not -len(shape) <= dimension < len(shape):
            raise InputError(f"dynamic_axes has dimension {dimension} of {name}, which has {len(shape)} dimensions.")
        shape[dimension] = axis_name
    for dimension, size in enumerate(shape):
        if isinstance(size, int) and any(array.shape[dimension] != size for array in arrays):
            raise InputError(f"dimension {dimension} of {name} varies between the examples. Name it in dynamic_axes.")
    return tuple(shape)


def _is_ascending(arrays: list[np.ndarray]) -> bool:
    """Return whether the examples of an input are integers that never decrease along the last dimension."""
    if arrays[0].dtype.kind not in "iu" or not arrays[0].ndim:
        return False
    return all((array[..., :-1] <= array[..., 1:]).all() for array in arrays)


def _derive_axis(name: str, sizes: list[int], axis_bounds: Mapping[str, tuple[int, int]]) -> Axis:
    least, most = _widen_range(f"axis_bounds of {name}", min(sizes), max(sizes), axis_bounds.get(name))
    if least < 1:
        raise InputError(f"axis_bounds of {name} starts at {least}. The minimum size is 1.")
    return Axis(least=least, typical=statistics.median_low(sizes), most=most, first_bucket=None)


def _derive_value_range(
    name: str, arrays: list[np.ndarray], value_bounds: Mapping[str, tuple[int, int]]
) -> tuple[float, float]:
    """Return the range of the input `name`. That of a float input is rounded, so that it reveals no example's value."""
    dtype = arrays[0].dtype
    if dtype.kind == "b":
        return 0, 1
    least = min(array.min().item() for array in arrays)
    most = max(array.max().item() for array in arrays)
    if dtype.kind == "f":
        return round_significant(least), round_significant(most)
    least, most = _widen_range(f"value_bounds of {name}", least, most, value_bounds.get(name))
    if least < np.iinfo(dtype).min or most > np.iinfo(dtype).max:
        raise InputError(f"the bounds of {name}, {least} to {most}, do not fit in {dtype}, its dtype in example 0.")
    return least, most


def _widen_range(label: str, least: int, most: int, bounds: tuple[int, int] | None) -> tuple[int, int]:
    if bounds is None:
        return least, most
    if bounds[0] > least or bounds[1] < most:
        raise InputError(f"{label} is {bounds}, and must include the examples' range, {least} to {most}.")
    return bounds


def round_significant(value: float) -> float:
    """Return `value` with two significant digits."""
    return float(f"{value:.2g}")
