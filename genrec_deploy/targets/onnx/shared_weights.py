"""Makes the two ONNX graphs of a bundle share their weights, on disk and in ONNX Runtime's memory."""

import hashlib
from pathlib import Path

import numpy as np
import onnx_ir as ir

from genrec_deploy.core.graph import Signatures
from genrec_deploy.targets.onnx import branches

DATA_ALIGNMENT = 64  # of a tensor in the data file


def share_data_file(directory: Path, signatures: Signatures) -> None:
    """Make the second graph read its weights from the data file of the first, and remove its own.

    A weight that the first graph lacks is appended to that file.
    """
    first_stem, second_stem = (directory / name for name in signatures)
    data_path = Path(f"{first_stem}.onnx.data")
    first_model = ir.load(f"{first_stem}.onnx")
    second_model = ir.load(f"{second_stem}.onnx")
    offsets = {_hash_tensor(tensor): tensor.offset for _, tensor in _list_external_tensors(first_model)}
    with data_path.open("ab") as data_file:
        for value, tensor in _list_external_tensors(second_model):
            digest = _hash_tensor(tensor)
            if digest not in offsets:
                data_file.write(bytes(-data_file.tell() % DATA_ALIGNMENT))
                offsets[digest] = data_file.tell()
                data_file.write(tensor.tobytes())
                tensor.release()
            value.const_value = ir.ExternalTensor(
                data_path.name, offsets[digest], tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name
            )
    ir.save(second_model, f"{second_stem}.onnx")
    Path(f"{second_stem}.onnx.data").unlink()


def _list_external_tensors(model: ir.Model) -> list[tuple[ir.Value, ir.ExternalTensor]]:
    values = model.graph.initializers.values()
    return [(value, value.const_value) for value in values if isinstance(value.const_value, ir.ExternalTensor)]


def _hash_tensor(tensor: ir.ExternalTensor) -> bytes:
    digest = hashlib.sha256(tensor.tobytes()).digest()
    tensor.release()  # unmaps the file
    return digest


def write_merged_model(directory: Path, signatures: Signatures) -> None:
    """Write a model whose one If node has the two graphs as its branches. It reads their data file.

    ONNX Runtime's CPU provider repacks each matmul weight, and shares equal packed weights only within a session.
    """
    models = {name: ir.load(directory / f"{name}.onnx") for name in signatures}
    condition = ir.val(branches.CONDITION_INPUT, ir.DataType.BOOL, ir.Shape([]))
    inputs = {branches.CONDITION_INPUT: condition}
    weights: dict[str, ir.Value] = {}
    outputs = []
    for name, model in models.items():
        graph = model.graph
        for value, outer_name in zip(graph.inputs, branches.list_input_names(signatures, name), strict=True):
            value.replace_all_uses_with(inputs.setdefault(outer_name, ir.val(outer_name, value.dtype, value.shape)))
        graph.inputs.clear()
        _move_weights(model, weights)
        output_names = branches.list_output_names(signatures, name)
        outputs += [ir.val(name, value.dtype) for name, value in zip(output_names, graph.outputs, strict=True)]

    # Both branches must have every output.
    first_model, second_model = models.values()
    first_graph, second_graph = first_model.graph, second_model.graph
    first_count = len(first_graph.outputs)
    first_graph.outputs.extend([_add_empty_constant(first_graph, value) for value in outputs[first_count:]])
    for index, value in enumerate(outputs[:first_count]):
        second_graph.outputs.insert(index, _add_empty_constant(second_graph, value))

    node = ir.node("If", [condition], {"then_branch": first_graph, "else_branch": second_graph}, outputs=outputs)
    opset_imports = first_model.opset_imports | second_model.opset_imports
    graph = ir.Graph(
        list(inputs.values()),
        outputs,
        nodes=[node],
        initializers=list(weights.values()),
        opset_imports=opset_imports,
        name="merged",
    )
    ir.save(ir.Model(graph, ir_version=first_model.ir_version), branches.get_merged_path(directory, signatures))


def _move_weights(model: ir.Model, outer_weights: dict[str, ir.Value]) -> None:
    """Replace the external initializers of `model` with values of `outer_weights`, and add those that it lacks."""
    for value, tensor in _list_external_tensors(model):
        name = f"weights/{tensor.offset}/{tensor.dtype}{list(tensor.shape)}"
        outer_value = outer_weights.setdefault(name, ir.val(name, value.dtype, value.shape, const_value=tensor))
        value.replace_all_uses_with(outer_value)
        del model.graph.initializers[value.name or ""]


def _add_empty_constant(graph: ir.Graph, output: ir.Value) -> ir.Value:
    """Return a new constant of `graph` that has the dtype of `output` and no elements."""
    assert output.dtype is not None
    value = ir.val(f"{output.name}/empty", output.dtype)
    graph.append(ir.node("Constant", [], {"value": ir.tensor(np.empty(0, output.dtype.numpy()))}, outputs=[value]))
    return value
