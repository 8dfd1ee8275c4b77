"""The Triton kernels as ahead-of-time TensorRT plugins. Only the builder imports this module.

An engine stores each plugin's PTX, and the expressions that compute its grid and scalars from the input shapes. It
therefore runs with no Python and no Triton. It does not store a node's attributes, so those are compile-time constants.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from genrec_deploy.core.errors import MachineError
from genrec_deploy.ops.triton.attention_kernel import plan_attention
from genrec_deploy.ops.triton.experts_kernel import plan_grouped_matmul
from genrec_deploy.ops.triton.launch import KernelLaunch, TensorSpec
from genrec_deploy.ops.triton.ptx import PtxKernel, compile_ptx
from genrec_deploy.targets.tensorrt.engine import get_torch_dtype
from genrec_deploy.targets.tensorrt.plugin_nodes import ATTENTION_PLUGIN, GROUPED_MATMUL_PLUGIN, NAMESPACE

# TensorRT does not raise a kernel's default limit. Above it, the engine builds and then every launch fails.
MAX_SHARED_BYTES = 48 * 1024
# For a later architecture, Triton emits PTX that is specific to it, such as "sm_90a". Stability AI's stable-audio-3
# reports that TensorRT's loader rejects those targets. The driver compiles sm_80 PTX for every later GPU.
MAX_ARCHITECTURE = 80
PTX_VERSION = 80  # every driver for CUDA 12 or later accepts it


@dataclass(frozen=True)
class Plugin:
    """One kernel launch. The keyword-only parameters of `plan_launch` are the integer attributes of its ONNX node."""

    name: str
    input_names: tuple[str, ...]
    plan_launch: Callable[..., KernelLaunch]

    @property
    def attribute_names(self) -> list[str]:
        """The names of the node's attributes, other than those that TensorRT's parser reads."""
        parameters = inspect.signature(self.plan_launch).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]

    def compile_kernel(
        self, inputs: Sequence[TensorSpec], attributes: dict[str, int], architecture: int
    ) -> tuple[KernelLaunch, PtxKernel]:
        """Return what the plugin declares to TensorRT, for a GPU whose compute capability is `architecture` / 10.

        Raises:
            MachineError: The kernel needs more than `MAX_SHARED_BYTES`.
        """
        launch = self.plan_launch(inputs, is_plugin=True, **attributes)
        kernel = compile_ptx(launch, [spec.dtype for spec in inputs], min(architecture, MAX_ARCHITECTURE), PTX_VERSION)
        if kernel.shared_bytes > MAX_SHARED_BYTES:
            raise MachineError(
                f"the {self.name} plugin needs {kernel.shared_bytes:,} bytes of shared memory for {attributes}, and "
                f"TensorRT allows {MAX_SHARED_BYTES:,}. Export with --no-plugins, or with --target aoti."
            )
        return launch, kernel


PLUGINS = {
    plugin.name: plugin
    for plugin in (
        Plugin(ATTENTION_PLUGIN, ("q", "k", "v", "candidate_k", "candidate_v", "prefix_lengths"), plan_attention),
        Plugin(GROUPED_MATMUL_PLUGIN, ("x", "slot_tokens", "block_experts", "weight"), plan_grouped_matmul),
    )
}


def register_plugins(trtp: ModuleType, architecture: int) -> None:
    """Register every plugin with `trtp`, the module `tensorrt.plugin`. Call this once, before parsing a network."""
    for plugin in PLUGINS.values():
        _register_plugin(trtp, plugin, architecture)


def _register_plugin(trtp: Any, plugin: Plugin, architecture: int) -> None:
    input_count = len(plugin.input_names)

    def describe_output(*descriptors: Any, **attributes: int) -> Any:
        launch = plugin.plan_launch(_get_specs(descriptors), is_plugin=True, **attributes)
        return trtp.from_shape_expr(tuple(launch.output.shape), descriptors[0].dtype)

    def declare_launch(*arguments: Any) -> Any:
        *attribute_values, _outputs, _tactic = arguments[input_count:]
        attributes = dict(zip(plugin.attribute_names, attribute_values, strict=True))
        inputs = _get_specs(arguments[:input_count])
        launch, kernel = plugin.compile_kernel(inputs, attributes, architecture)
        parameters = trtp.KernelLaunchParams(*launch.grid, block_x=kernel.thread_count, shared_mem=kernel.shared_bytes)
        scalars = trtp.SymIntExprs.from_tuple(tuple(map(trtp.SymInt32, launch.scalars)))
        return kernel.name, kernel.ptx, parameters, scalars

    # TensorRT reads a plugin's inputs, attributes and outputs from the signatures of these two functions.
    parameter_types = dict.fromkeys(plugin.input_names, trtp.TensorDesc) | dict.fromkeys(plugin.attribute_names, int)
    _set_signature(describe_output, parameter_types, trtp.TensorDesc)
    _set_signature(
        declare_launch,
        parameter_types | {"outputs": tuple[trtp.TensorDesc], "tactic": int},  # type: ignore[name-defined]
        tuple[str, str, trtp.KernelLaunchParams, trtp.SymIntExprs],  # type: ignore[name-defined]
    )
    plugin_id = f"{NAMESPACE}::{plugin.name}"
    trtp.register(plugin_id)(describe_output)
    trtp.aot_impl(plugin_id)(declare_launch)


def _get_specs(descriptors: Sequence[Any]) -> list[TensorSpec]:
    return [TensorSpec(tuple(descriptor.shape_expr), get_torch_dtype(descriptor.dtype)) for descriptor in descriptors]


def _set_signature(function: Any, parameter_types: dict[str, Any], return_type: Any) -> None:
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
        for name, annotation in parameter_types.items()
    ]
    function.__signature__ = inspect.Signature(parameters, return_annotation=return_type)
