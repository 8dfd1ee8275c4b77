"""A module's interface and serving limits, as its bundle's manifest stores them. The field names are manifest keys."""

from collections.abc import Mapping
from typing import Literal, get_args

from pydantic import Field

from genrec_deploy.core.graph import Axis
from genrec_deploy.core.schema import StrictModel

FAMILY_NAME = "module"
GRAPH_NAME = "forward"

DType = Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
DTYPES = get_args(DType)


class InputConfig(StrictModel):
    """One input of the module.

    Attributes:
        dtype: The dtype of the input in the examples.
        shape: For each dimension, a fixed size or the name of an axis.
        least: The minimum value. It is enforced for integers. For floats, it only bounds the generated requests.
        most: The maximum value, likewise.
        ascending: Whether the examples ascend along the last dimension, as offsets do. Generated requests then do too.
    """

    dtype: DType
    shape: tuple[int | str, ...]
    least: int | float
    most: int | float
    ascending: bool = False

    @property
    def is_integer(self) -> bool:
        """Whether the input has an integer dtype, and therefore enforced bounds."""
        return "int" in self.dtype

    def resolve_shape(self, axis_sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Return the shape with each axis at its size in `axis_sizes`."""
        return tuple(size if isinstance(size, int) else axis_sizes[size] for size in self.shape)


class OutputConfig(StrictModel):
    """One output of the module.

    Attributes:
        dtype: The dtype that the module returns.
        rank: The number of dimensions.
        scale: The typical magnitude of a float output. An error is relative to this, or to the value if that is larger.
    """

    dtype: DType
    rank: int
    scale: float = Field(default=1, gt=0)

    @property
    def is_float(self) -> bool:
        """Whether the output has a floating-point dtype."""
        return "float" in self.dtype


class ModuleConfig(StrictModel):
    """The interface of a module, and the identity of its weights.

    Attributes:
        inputs: The inputs by name, in the graph's order.
        axes: The size range of each named axis.
        outputs: The outputs by name, in the graph's order.
        weights: The SHA-256 of each tensor of the state dict, by its key.
    """

    inputs: dict[str, InputConfig]
    axes: dict[str, Axis]
    outputs: dict[str, OutputConfig] = {}
    weights: dict[str, str] = {}

    def get_axis_sizes(self, axis_field: str) -> dict[str, int]:
        """Return the size of each axis at `axis_field`: "least", "typical" or "most"."""
        return {name: getattr(axis, axis_field) for name, axis in self.axes.items()}

    def format_interface(self) -> str:
        """Return the names, dtypes and ranks of the inputs and outputs. Modules that agree on it can be compared."""
        inputs = [f"{name}: {spec.dtype} of rank {len(spec.shape)}" for name, spec in sorted(self.inputs.items())]
        outputs = [f"{name}: {spec.dtype} of rank {spec.rank}" for name, spec in sorted(self.outputs.items())]
        return f"({', '.join(inputs)}) -> ({', '.join(outputs)})"


class ModuleLimits(StrictModel):
    """The serving limits. Each request is one graph call, so `max_batch` only limits a server's batches."""

    max_batch: int = Field(default=64, ge=1, le=4096, strict=True)
