"""The public description of a user's module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False)
class ModuleSpec:
    """A module with example requests. A factory returns it, and `export` and `verify` validate it.

    Attributes:
        module: The module, with its fp32 weights loaded. It is moved to the bundle's device and set to evaluation mode.
        examples: Requests, each with an array or a tensor for each parameter of `forward`. No artifact stores them.
        dynamic_axes: For each input, the axis name of each dimension whose size may vary. Dimensions with the same name
            have the same size in a request.
        axis_bounds: The inclusive (minimum, maximum) size of an axis. The default is its range in `examples`.
        value_bounds: The inclusive (minimum, maximum) value of an integer input. The default is its range in
            `examples`.
        output_names: The names of the outputs, in order. The default is the keys of a dictionary, the fields of a named
            tuple, "output" for one tensor, and "output_0", "output_1" and so on for a tuple.
        output_scales: The typical magnitude of a float output, to which its parity errors are relative. The default is
            measured.

    Example:
        >>> ModuleSpec(model, [{"items": items}], {"items": {0: "batch", 1: "length"}}, axis_bounds={"batch": (1, 64)})
    """

    module: nn.Module
    examples: Sequence[Mapping[str, Any]] = field(repr=False)
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    _: KW_ONLY
    axis_bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    value_bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    output_names: Sequence[str] = ()
    output_scales: Mapping[str, float] = field(default_factory=dict)
