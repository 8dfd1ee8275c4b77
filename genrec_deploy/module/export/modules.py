"""The module that targets compile. It replays a traced program with index checks and reduced-precision matmuls."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter, Node
from torch.fx.node import map_aggregate, map_arg

from genrec_deploy.core import devices
from genrec_deploy.core.devices import Precision
from genrec_deploy.core.probes import is_probing, probe_state, select_top_k
from genrec_deploy.module.config import ModuleConfig
from genrec_deploy.module.export.index_checks import clamp_index_arguments, find_unchecked_nodes
from genrec_deploy.module.export.rewrites import REWRITES
from genrec_deploy.ops.precision import MixedPrecisionLinear

aten = torch.ops.aten

# A narrower layer stays in fp32. It costs little, and its output's norm is too often near zero to measure an error by.
MIN_LINEAR_WIDTH = 8
MATMUL_OPERATORS = (aten.matmul.default, aten.mm.default)
# The tracer's assertions about its own run: the device of a tensor, and guards, which `build_graph` checks.
SKIPPED_OPERATORS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default)


class ExportModule(nn.Module):
    """Computes the function of a traced program on the device of its inputs. It shares the program's weights.

    `forward` returns the program's outputs, each with at least one dimension. If `checked_nodes` is not empty, they are
    followed by the number of indices that were out of range, with shape (1,).

    Attributes:
        checked_nodes: The nodes whose indices are checked.
        linear_nodes: The fp32 matmuls with a constant matrix. Each is followed by a probe.
        linear_layers: By node name, the replacements of `linear_nodes`, unless the precision has fp32 weights.
    """

    def __init__(self, program: ExportedProgram, config: ModuleConfig, precision: Precision) -> None:
        super().__init__()
        self.program = program
        constants = _get_constants(program)
        self.constant_names = [node.name for node in constants]
        for node, tensor in constants.items():
            self.register_buffer(node.name, tensor)

        input_nodes = [node for node in program.graph.find_nodes(op="placeholder") if node not in constants]
        input_bounds = [(spec.least, spec.most) for spec in config.inputs.values()]
        self.checked_nodes = find_unchecked_nodes(program.graph, dict(zip(input_nodes, input_bounds, strict=True)))

        weight_dtype = devices.get_weight_dtype(precision)
        self.linear_nodes: set[Node] = set()
        self.linear_layers = nn.ModuleDict()
        for node in program.graph.nodes:
            operands = _get_linear_operands(node, constants)
            if operands is not None:
                self.linear_nodes.add(node)
                if weight_dtype != torch.float32:
                    self.linear_layers[node.name] = MixedPrecisionLinear(*operands, weight_dtype)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        interpreter = _ExportInterpreter(self, inputs[0].device)
        outputs = interpreter.run(*map(self.get_buffer, self.constant_names), *inputs)
        # A copy cannot alias a weight or another output. TensorRT's runner needs at least one dimension.
        outputs = [torch.atleast_1d(output).clone(memory_format=torch.contiguous_format) for output in outputs]
        if self.checked_nodes:
            outputs.append(
                sum(interpreter.violation_counts, torch.zeros(1, dtype=torch.int32, device=inputs[0].device))
            )
        return tuple(outputs)


def _get_constants(program: ExportedProgram) -> dict[Node, Tensor]:
    """Return the tensor of each placeholder that is a parameter, a buffer or a constant, in the graph's order."""
    tensors = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    return {
        node: tensors[str(spec.target)].detach()
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind != InputKind.USER_INPUT
    }


def _get_linear_operands(node: Node, constants: dict[Node, Tensor]) -> tuple[Tensor, Tensor | None] | None:
    """Return the weight (out_features, in_features) and the bias, if `node` is a wide matmul with constant ones."""
    is_linear = node.target is aten.linear.default
    if not is_linear and node.target not in MATMUL_OPERATORS:
        return None
    weight = _evaluate_view(node.args[1], constants)
    bias_node = node.args[2] if len(node.args) > 2 else None
    bias = _evaluate_view(bias_node, constants)
    if weight is None or weight.ndim != 2 or weight.dtype != torch.float32 or (bias is None) != (bias_node is None):
        return None
    weight = weight if is_linear else weight.T
    return (weight, bias) if len(weight) >= MIN_LINEAR_WIDTH else None


def _evaluate_view(node: Any, constants: dict[Node, Tensor]) -> Any:
    """Return the value of `node` if it is a constant or a fixed view of one, such as its transpose, or else None."""
    if not isinstance(node, Node) or node in constants:
        return constants.get(node)
    is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
    if not is_view or len(node.all_input_nodes) != 1:
        return None
    base = _evaluate_view(node.all_input_nodes[0], constants)
    assert callable(node.target)
    return None if base is None else node.target(*map_arg(node.args, lambda _: base), **node.kwargs)


class _ExportInterpreter(Interpreter):
    """Runs one forward pass of an `ExportModule`."""

    def __init__(self, export_module: ExportModule, device: torch.device) -> None:
        super().__init__(export_module.program.graph_module)
        self.export_module = export_module
        self.device = device
        self.extra_traceback = False
        self.violation_counts: list[Tensor] = []

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        if node.target in SKIPPED_OPERATORS:
            return None
        args, kwargs = map_aggregate(self.fetch_args_kwargs_from_env(node), self._replace_device)
        if node in self.export_module.checked_nodes:
            args = clamp_index_arguments(node, args, self.violation_counts)
        if node.target is aten.topk.default and is_probing() and args[0].is_floating_point():
            return _probe_top_k(*args, **kwargs)

        if node.name in self.export_module.linear_layers:
            result = self.export_module.linear_layers[node.name](torch.atleast_2d(args[0])).float()
            result = result[0] if args[0].ndim == 1 else result
        else:
            assert callable(node.target)
            result = REWRITES.get(node.target, node.target)(*args, **kwargs)
        if node in self.export_module.linear_nodes and is_probing():
            sequences = result.flatten(1, -2) if result.ndim > 2 else result.reshape(-1, 1, result.shape[-1])
            result = probe_state("linear", sequences).reshape(result.shape)
        return result

    def _replace_device(self, argument: Any) -> Any:
        return self.device if isinstance(argument, torch.device) else argument


def _probe_top_k(scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Any, Any]:
    """Compute `aten.topk` through `select_top_k`, which needs finite scores with shape (rows, options)."""
    moved_scores = scores.movedim(dim, -1)
    limit = torch.finfo(torch.float32).max / 2
    rows = moved_scores.reshape(-1, moved_scores.shape[-1]).clamp(-limit, limit)
    _, indices = select_top_k("top_k", rows if largest else -rows, k)
    indices = indices.reshape(*moved_scores.shape[:-1], k)
    return moved_scores.gather(-1, indices).movedim(-1, dim), indices.movedim(-1, dim)
