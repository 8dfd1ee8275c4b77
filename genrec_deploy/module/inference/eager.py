"""Runs a user's module, unchanged, in eager PyTorch."""

import dataclasses
import inspect
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from genrec_deploy.core import devices
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import InputError, format_value, get_first_line
from genrec_deploy.module.config import ModuleConfig
from genrec_deploy.module.inference.predictor import ModulePredictor
from genrec_deploy.module.inference.requests import Arrays

LIBRARY_DIRECTORIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


class NamedOutputModule(nn.Module):
    """Calls a user's module with positional tensors, and returns its outputs as a flat dictionary."""

    def __init__(self, module: nn.Module, input_names: Sequence[str], output_names: Sequence[str]) -> None:
        """Raise InputError unless `input_names` are parameters of `forward`. A single input may have any name."""
        super().__init__()
        self.module = module
        self.input_names = tuple(input_names)
        self.output_names = tuple(output_names)
        signature = inspect.signature(module.forward)
        self.uses_keywords = _can_bind(signature, **dict.fromkeys(input_names))
        if not self.uses_keywords and not (len(input_names) == 1 and _can_bind(signature, None)):
            raise InputError(
                f"the examples have the keys ({', '.join(input_names)}), and {type(module).__name__}.forward takes "
                f"({', '.join(signature.parameters)}). Name each input as its parameter, or wrap the module."
            )

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        if self.uses_keywords:
            result = self.module(**dict(zip(self.input_names, inputs, strict=True)))
        else:
            result = self.module(*inputs)
        outputs = list(_flatten_outputs(result, ()))
        if not outputs:
            raise InputError("the module returns no tensor.")
        names = self.output_names or [name for name, _ in outputs]
        if not len(set(names)) == len(names) == len(outputs):
            raise InputError(
                f"the module returns {len(outputs)} tensors, and their names are {format_value(list(names))}. "
                "Give each one a distinct name in output_names."
            )
        return {name: tensor for name, (_, tensor) in zip(names, outputs, strict=True)}


def _can_bind(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _flatten_outputs(value: Any, path: tuple[object, ...]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in `value` with a name that joins the keys and indices of its `path`. None is skipped."""
    name = "_".join(map(str, path)) or "output"
    children: Mapping[Any, Any]
    if isinstance(value, Tensor):
        yield name, value
        return
    if value is None:
        return
    if isinstance(value, Mapping):
        children = value
    elif dataclasses.is_dataclass(value):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        children = value._asdict()
    elif isinstance(value, tuple | list):
        children = dict(enumerate(value))
        path = (name,)
    else:
        raise InputError(f"the module returns a {type(value).__name__} as {name}. Return only tensors.")
    for key, child in children.items():
        yield from _flatten_outputs(child, (*path, key))


@contextmanager
def disable_attention_fast_path() -> Iterator[None]:
    """Make `nn.MultiheadAttention` and `nn.TransformerEncoder` compute the function that they train and trace as.

    Their inference fast path returns zeros or NaN at masked positions instead.
    """
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def describe_exception(error: BaseException) -> str:
    """Return the type and first line of an exception from the user's code, with the last line of it that ran."""
    description = f"{type(error).__name__}: {get_first_line(error).rstrip('.')}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        is_library = any(path.is_relative_to(directory) for directory in LIBRARY_DIRECTORIES)
        if path.suffix == ".py" and not is_library and not {"importlib", "site-packages"}.intersection(path.parts):
            return f"{description} ({path.name}, line {frame.lineno})"
    return description


class EagerModule(ModulePredictor):
    """The reference for a module's bundles."""

    def __init__(
        self,
        module: NamedOutputModule,
        config: ModuleConfig,
        examples: Sequence[Arrays] = (),
        device: Device = "cpu",
        precision: Precision = "fp32",
        threads: int | None = None,
    ) -> None:
        """Move `module` to `device` in place, and set it to evaluation mode."""
        super().__init__(config)
        devices.require_device(device)
        self.module = module.to(device).eval()
        self.examples = examples
        self.device = device
        self.precision = precision
        self.threads = threads

    @cached_property
    def program(self) -> torch.export.ExportedProgram:
        """The module as `torch.export` traces it. The first access takes seconds, and may raise InputError."""
        from genrec_deploy.module.export.tracing import trace_module

        with self.move_to_cpu():
            return trace_module(self.module, self.config)

    @contextmanager
    def move_to_cpu(self) -> Iterator[None]:
        """Run on the CPU within the block. There, an index that is out of range does not disable the CUDA context."""
        device = self.device
        self.device = "cpu"
        self.module.to("cpu")
        try:
            yield
        finally:
            self.device = device
            self.module.to(device)

    def run_module(self, inputs: list[np.ndarray]) -> dict[str, Tensor]:
        """Return the module's outputs as it computes them. Raise InputError if it raises anything."""
        devices.set_thread_count(self.threads)
        arrays = dict(zip(self.input_names, inputs, strict=True))
        with torch.no_grad(), devices.autocast(self.device, self.precision), disable_attention_fast_path():
            tensors = [torch.tensor(arrays[name], device=self.device) for name in self.module.input_names]
            try:
                with devices.record_device_time():
                    return self.module(*tensors)
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"the module raises {describe_exception(error)}.") from error

    def run_inputs(self, inputs: list[np.ndarray]) -> Arrays:
        outputs = self.run_module(inputs)
        if outputs.keys() != self.config.outputs.keys():
            raise InputError(f"the module's outputs change to {', '.join(outputs)}. Return the same ones every time.")
        return {
            name: outputs[name].detach().to("cpu", getattr(torch, spec.dtype)).numpy()
            for name, spec in self.config.outputs.items()
        }
