"""Builds a module's graph, and refuses a module that the target, the precision or the trace cannot represent."""

import numpy as np
import torch
from torch.export import ExportedProgram

from genrec_deploy.core.devices import Precision
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.graph import Graph
from genrec_deploy.core.parity_plan import ParityCase
from genrec_deploy.module.evaluation.comparison import TOLERANCES, compare_case
from genrec_deploy.module.evaluation.request_generation import RequestGenerator, format_axis_sizes
from genrec_deploy.module.export.modules import MIN_LINEAR_WIDTH, ExportModule
from genrec_deploy.module.export.tracing import build_signature, find_guard_violations, has_data_dependent_shapes
from genrec_deploy.module.inference.eager import EagerModule
from genrec_deploy.module.inference.predictor import ModulePredictor
from genrec_deploy.module.inference.requests import Arrays

aten = torch.ops.aten

INDEX_CHECK_OUTPUT = "invalid_index_count"
UNPROBED_SELECTIONS = (aten.argmax, aten.argmin, aten.argsort, aten.sort)


def build_graph(eager: EagerModule, precision: Precision, data_dependent: bool) -> Graph:
    """Trace `eager`, and return its graph. `data_dependent` allows shapes that depend on input values.

    Raises:
        InputError: The module cannot be traced for all of its shapes, or cannot run in `precision`.
    """
    program = eager.program
    if has_data_dependent_shapes(program) and not (data_dependent and precision == "fp32"):
        raise InputError(
            "the module has a size that depends on a tensor's values, as after boolean indexing, nonzero or item. "
            "That works only in fp32 on a CPU. Use a mask with torch.where instead."
        )
    with eager.move_to_cpu():
        module = ExportModule(program, eager.config, precision)
        _check_guards(eager)
    if precision != "fp32":
        _check_reduced_precision(eager, module, precision)
    signature = build_signature(eager.config, (INDEX_CHECK_OUTPUT,) if module.checked_nodes else ())
    return Graph(module, signature, precision)


def _check_reduced_precision(eager: EagerModule, module: ExportModule, precision: Precision) -> None:
    """Raise InputError unless `precision` changes the module, and `verify` can tell its rounding from a fault."""
    selection_name = _find_unprobed_selection(eager.program)
    if not module.linear_nodes:
        reason = f"it applies to linear layers with at least {MIN_LINEAR_WIDTH} outputs, and the module has none"
    elif selection_name:
        reason = f"rounding changes the result of {selection_name}, and verify follows only that of topk"
    elif not any(spec.is_float for spec in eager.config.outputs.values()):
        reason = "the module returns no scores, on which the smoke test could measure the rounding error"
    else:
        return
    raise InputError(f"{precision} is not supported for this module: {reason}. Use --precision fp32.")


def _find_unprobed_selection(program: ExportedProgram) -> str | None:
    for node in program.graph.nodes:
        operator_packet = getattr(node.target, "overloadpacket", None)
        if operator_packet in UNPROBED_SELECTIONS and node.all_input_nodes[0].meta["val"].is_floating_point():
            return operator_packet.__name__
    return None


class _TracedModule(ModulePredictor):
    """Runs the traced program of `eager` in PyTorch."""

    def __init__(self, eager: EagerModule) -> None:
        super().__init__(eager.config)
        self.module = ExportModule(eager.program, eager.config, "fp32")

    def run_inputs(self, inputs: list[np.ndarray]) -> Arrays:
        try:
            outputs = self.module(*(torch.tensor(array) for array in inputs))
        except (RuntimeError, IndexError) as error:
            raise InputError("the traced program fails") from error
        return self.name_outputs([output.numpy() for output in outputs])


def _check_guards(eager: EagerModule) -> None:
    """Raise InputError if the trace differs from the module at a size that violates one of the trace's guards."""
    generator = RequestGenerator(eager)
    tolerance = TOLERANCES["fp32"]
    for axis_sizes in find_guard_violations(eager.program, eager.config):
        case = ParityCase("guard", [generator.require_request(axis_sizes)])
        if compare_case(_TracedModule(eager), eager, case, tolerance).get_row_failures(tolerance):
            raise InputError(
                f"the module takes another branch with {format_axis_sizes(axis_sizes)} than torch.export traced. "
                "Remove the Python control flow that depends on the size of a dynamic axis."
            )
