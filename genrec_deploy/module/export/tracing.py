"""Traces a user's module with `torch.export`, and finds the sizes at which the trace's assumptions do not hold."""

import io
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout

import torch
from torch.export import ExportedProgram

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.graph import Graph, InputSpec, Signature
from genrec_deploy.core.logging import suppress_library_warnings
from genrec_deploy.module.config import ModuleConfig
from genrec_deploy.module.evaluation.request_generation import AxisSizes
from genrec_deploy.module.export.rewrites import DenseEmbeddingBags
from genrec_deploy.module.inference.eager import NamedOutputModule, describe_exception, disable_attention_fast_path

MAX_SEARCHED_SIZES = 1024  # of each axis, from its minimum; its maximum is also searched


def build_signature(config: ModuleConfig, extra_outputs: tuple[str, ...] = ()) -> Signature:
    """Return the graph's signature. An axis with one possible size is a fixed dimension in it.

    The names have prefixes, because ONNX has one namespace for inputs, outputs and intermediate values.
    """
    axes = {name: axis for name, axis in config.axes.items() if axis.least < axis.most}
    fixed_sizes: dict[int | str, int] = {name: axis.most for name, axis in config.axes.items() if name not in axes}
    inputs = {
        f"input_{name}": InputSpec(dtype=spec.dtype, shape=tuple(fixed_sizes.get(size, size) for size in spec.shape))
        for name, spec in config.inputs.items()
    }
    return Signature(inputs=inputs, outputs=(*(f"output_{name}" for name in config.outputs), *extra_outputs), axes=axes)


class _PositionalModule(torch.nn.Module):
    """Takes the inputs and returns the outputs of a module in the order of `config`."""

    def __init__(self, module: NamedOutputModule, config: ModuleConfig) -> None:
        super().__init__()
        self.module = module
        self.input_names = list(config.inputs)
        self.output_names = list(config.outputs)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = dict(zip(self.input_names, inputs, strict=True))
        with DenseEmbeddingBags():
            outputs = self.module(*(tensors[name].clone() for name in self.module.input_names))  # it may modify them
        return tuple(outputs[name] for name in self.output_names)


def trace_module(module: NamedOutputModule, config: ModuleConfig) -> ExportedProgram:
    """Move `module` to the CPU, and trace it for the shapes of `config`. Raise InputError if `torch.export` fails."""
    graph = Graph(_PositionalModule(module, config), build_signature(config), "fp32")
    discarded_output = io.StringIO()  # on a failure, the tracer prints its whole partial graph
    try:
        with (
            suppress_library_warnings(),
            disable_attention_fast_path(),
            redirect_stdout(discarded_output),
            redirect_stderr(discarded_output),
        ):
            program = graph.trace("cpu", {})
            # A `no_grad` or `autocast` block is traced as a subgraph, which would hide it from rewrites and checks.
            has_subgraphs = bool(program.graph.find_nodes(op="get_attr"))
            return program.run_decompositions({}) if has_subgraphs else program
    except Exception as error:
        reasons = [line.strip(" -") for line in str(error).splitlines() if line.startswith("  - ")]
        cause = reasons[0].rstrip(".") if reasons else describe_exception(error)  # a violated constraint is in a list
        raise InputError(
            f"torch.export cannot trace the module: {cause}. Remove Python control flow that depends on a tensor's "
            "values, and remove from dynamic_axes any axis that the module's control flow depends on."
        ) from error


def has_data_dependent_shapes(program: ExportedProgram) -> bool:
    """Return whether a size in `program` depends on the values of a tensor."""
    return any(node.meta.get("unbacked_bindings") for node in program.graph.nodes)


def find_guard_violations(program: ExportedProgram, config: ModuleConfig) -> Iterator[AxisSizes]:
    """Yield, for each guard of the trace, the first sizes that violate it when one axis leaves its typical size.

    A guard records a Python branch on a size, such as `length % 2 == 0`. The trace has only the branch that it took.
    """
    nodes = {node.name: node for node in program.graph.nodes}
    axis_by_symbol = {}
    for input_name, spec in zip(program.graph_signature.user_inputs, config.inputs.values(), strict=True):
        for size, axis_name in zip(nodes[str(input_name)].meta["val"].shape, spec.shape, strict=True):
            if isinstance(size, torch.SymInt):
                axis_by_symbol[size.node.expr] = str(axis_name)

    typical_sizes = config.get_axis_sizes("typical")
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        condition = node.args[0].meta["val"] if isinstance(node.args[0], torch.fx.Node) else None
        if not isinstance(condition, torch.SymBool) or not condition.node.expr.free_symbols <= axis_by_symbol.keys():
            continue
        guard = condition.node.expr
        for name in {axis_by_symbol[symbol] for symbol in guard.free_symbols}:
            axis = config.axes[name]
            for size in [*range(axis.least, axis.most)[:MAX_SEARCHED_SIZES], axis.most]:
                axis_sizes = typical_sizes | {name: size}
                values = {symbol: axis_sizes[axis_name] for symbol, axis_name in axis_by_symbol.items()}
                if not guard.xreplace(values):
                    yield axis_sizes
                    break
