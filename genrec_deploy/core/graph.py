"""The interface between model families and targets, which lets neither import the other.

A family describes each module to export as a `Graph`. A target compiles it, and loads the result as a `Runner`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from genrec_deploy.core.schema import StrictModel

if TYPE_CHECKING:
    import torch

    from genrec_deploy.core.devices import Precision

Lowerings = Mapping[Any, Callable[..., Any]]  # a custom operator of `ops` -> the function that replaces it
PROBE_PREFIX = "probe_"  # starts the name of each output that `core.probes` adds to a reduced-precision graph
MIN_EXAMPLE_AXIS_SIZE = 2  # `torch.export` specializes an axis whose example size is 1


_active_lowerings: ContextVar[Lowerings] = ContextVar("active_lowerings")


def get_lowering(operator: Any) -> Any:
    """Return the function that replaces `operator` in the graph that this thread is tracing, or else `operator`.

    Calling that function during the trace saves a second trace, which would otherwise replace the operator's nodes.
    """
    return _active_lowerings.get({}).get(operator, operator)


@contextmanager
def declare_lowerings(lowerings: Lowerings) -> Iterator[None]:
    """Make `get_lowering` answer from `lowerings` within the block."""
    token = _active_lowerings.set(lowerings)
    try:
        yield
    finally:
        _active_lowerings.reset(token)


class Axis(StrictModel):
    """The size range of a dynamic axis. The field names are manifest keys.

    Attributes:
        least: The minimum size.
        typical: The size that compilers tune for.
        most: The maximum size.
        first_bucket: The smallest padded size on a GPU. Larger sizes are padded to a power of two, up to `most`.
            None disables padding, for a module whose results it could change.
    """

    least: int
    typical: int
    most: int
    first_bucket: int | None = 1


class InputSpec(StrictModel):
    """One input of a graph.

    Attributes:
        dtype: The name of a torch dtype, such as "int64".
        shape: For each dimension, a fixed size or the name of an `Axis`.
        resident: Whether the input stays on the device between calls. See `Runner.to_device`.
        padding: The fill value for padding, which does not change any result.
        padded_before: The axes that are padded at the start. The others are padded at the end.
    """

    dtype: str
    shape: tuple[int | str, ...]
    resident: bool = False
    padding: int = 0
    padded_before: tuple[str, ...] = ()


class Signature(StrictModel):
    """The inputs, outputs and dynamic axes of a graph.

    Attributes:
        inputs: The inputs by name, in call order.
        outputs: The output names, in return order.
        resident_outputs: The outputs that are returned as device handles, to be resident inputs of later calls.
        axes: The dynamic axes by name.
    """

    inputs: dict[str, InputSpec]
    outputs: tuple[str, ...]
    resident_outputs: tuple[str, ...] = ()
    axes: dict[str, Axis]

    def get_input_shape(self, name: str, axis_field: str) -> tuple[int, ...]:
        """Return the shape of input `name`, with each dynamic axis at `axis_field`: "least", "typical" or "most"."""
        return tuple(
            dimension if isinstance(dimension, int) else getattr(self.axes[dimension], axis_field)
            for dimension in self.inputs[name].shape
        )

    @property
    def probe_names(self) -> tuple[str, ...]:
        """The names of the probes, without `PROBE_PREFIX`. Their outputs follow `model_outputs`."""
        return tuple(name.removeprefix(PROBE_PREFIX) for name in self.outputs if name.startswith(PROBE_PREFIX))

    @property
    def model_outputs(self) -> tuple[str, ...]:
        """The names of the outputs that are not probes."""
        return tuple(name for name in self.outputs if not name.startswith(PROBE_PREFIX))

    def limit_axes(self, max_sizes: Mapping[str, int]) -> Signature:
        """Return a copy in which no axis exceeds its entry in `max_sizes`."""
        axes = dict(self.axes)
        for name, max_size in max_sizes.items():
            axis = axes[name]
            axes[name] = axis.model_copy(
                update={"typical": min(axis.typical, max_size), "most": min(axis.most, max_size)}
            )
        return self.model_copy(update={"axes": axes})

    def add_probes(self, probe_names: Sequence[str]) -> Signature:
        """Return a copy with an output for each probe. They are resident, so serving never copies them to the host."""
        probe_outputs = tuple(PROBE_PREFIX + name for name in probe_names)
        update = {"outputs": self.outputs + probe_outputs, "resident_outputs": self.resident_outputs + probe_outputs}
        return self.model_copy(update=update)


@dataclass
class Graph:
    """A module to export. Its `forward(*inputs)` follows `signature`, and returns a flat tuple of tensors.

    Attributes:
        max_sizes_without_kernels: Lower maximums for some axes, which bound the memory of a GPU graph that has only
            standard operators. The family must split its calls by the signature in the bundle's manifest.
        shared_weight_names: The state dict keys of large weights that every graph of the bundle has, and that only
            a custom operator reads. A compiler gains nothing from having them as constants.
    """

    module: torch.nn.Module
    signature: Signature
    precision: Precision
    max_sizes_without_kernels: Mapping[str, int] = field(default_factory=dict)
    shared_weight_names: Sequence[str] = ()

    def trace(self, device: str, lowerings: Lowerings) -> torch.export.ExportedProgram:
        """Export the module on `device`, and replace the custom operators that have an entry in `lowerings`.

        In reduced precision, this also adds the probes that the trace reaches to `self.signature`.
        """
        import torch._dynamo

        from genrec_deploy.core.probes import append_probe_outputs

        probe_names: list[str] = []
        module = self.module if self.precision == "fp32" else append_probe_outputs(self.module, probe_names)
        example_inputs = _build_example_inputs(self.signature, device)
        # Nearly every shape is symbolic and distinct, so PyTorch's cache of fake tensors costs more than it saves.
        without_cache = torch._dynamo.config.patch(fake_tensor_cache_enabled=False)
        with torch.no_grad(), without_cache, declare_lowerings(lowerings):
            program = torch.export.export(
                module.to(device).eval(),
                example_inputs,
                dynamic_shapes=(_build_dynamic_shapes(self.signature),),  # one entry, for `*inputs`
                prefer_deferred_runtime_asserts_over_guards=True,
            )
            self.signature = self.signature.add_probes(probe_names)
            used_operators = lowerings.keys() & {node.target for node in program.graph.nodes}
            if not used_operators:
                return program
            return program.run_decompositions({operator: lowerings[operator] for operator in used_operators})


def _build_example_inputs(signature: Signature, device: str) -> tuple[torch.Tensor, ...]:
    """Return a zero tensor for each input. Tracing reads the shapes, and not the values.

    Each dynamic axis has its typical size, or MIN_EXAMPLE_AXIS_SIZE if that is larger.
    """
    import torch

    example_inputs = []
    for name, spec in signature.inputs.items():
        typical_shape = signature.get_input_shape(name, "typical")
        shape = [
            max(size, MIN_EXAMPLE_AXIS_SIZE) if isinstance(dimension, str) else size
            for dimension, size in zip(spec.shape, typical_shape, strict=True)
        ]
        example_inputs.append(torch.zeros(shape, dtype=getattr(torch, spec.dtype), device=device))
    return tuple(example_inputs)


def _build_dynamic_shapes(signature: Signature) -> tuple[dict[int, Any], ...]:
    """Return, for each input, the `torch.export.Dim` of each dynamic dimension by its index."""
    import torch

    dims = {name: torch.export.Dim(name, min=axis.least, max=axis.most) for name, axis in signature.axes.items()}
    return tuple(
        {index: dims[dimension] for index, dimension in enumerate(spec.shape) if isinstance(dimension, str)}
        for spec in signature.inputs.values()
    )


class Runner(Protocol):
    """One compiled graph that has been loaded. Several threads may call it concurrently."""

    def to_device(self, array: np.ndarray) -> Any:
        """Put a resident input on the device, and return the handle that `run` takes for it."""

    def run(self, inputs: Sequence[Any], output_count: int | None = None) -> Sequence[Any]:
        """Run the graph, and return its first `output_count` outputs, or all of them for None.

        The caller must have validated every shape and index in `inputs`, because no backend does.

        For a CUDA bundle, the runner that a family receives pads each axis that has buckets (see `Axis`). The
        outputs keep that padding, and the family must slice them.
        """


Runners = Mapping[str, Runner]  # by graph name
Signatures = Mapping[str, Signature]  # likewise
