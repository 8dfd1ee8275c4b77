"""The interface of a merged model, whose If node runs one of a bundle's two graphs. It imports no ONNX library.

An input that is the same in both graphs, such as a table, keeps its name. Any other input, and every output, has its
graph's name as a prefix, and so keeps its exact shape.
"""

from pathlib import Path

import numpy as np

from genrec_deploy.core.graph import Signatures

CONDITION_INPUT = "runs_first_graph"


def get_merged_path(directory: Path, signatures: Signatures) -> Path:
    """Return the path of the merged model, such as prefill-score.onnx."""
    return directory / f"{'-'.join(signatures)}.onnx"


def list_input_names(signatures: Signatures, graph_name: str) -> list[str]:
    """Return the merged model's name for each input of one graph."""
    return [
        name if all(other.inputs.get(name) == spec for other in signatures.values()) else f"{graph_name}/{name}"
        for name, spec in signatures[graph_name].inputs.items()
    ]


def list_output_names(signatures: Signatures, graph_name: str) -> list[str]:
    """Return the merged model's name for each output of one graph."""
    return [f"{graph_name}/{name}" for name in signatures[graph_name].outputs]


def build_constant_inputs(signatures: Signatures, graph_name: str) -> dict[str, np.ndarray]:
    """Return the condition that selects one graph, and placeholders for the inputs that only the other one reads."""
    own_names = list_input_names(signatures, graph_name)
    inputs = {CONDITION_INPUT: np.array(graph_name == next(iter(signatures)))}
    for other_name, other in signatures.items():
        for merged_name, (name, spec) in zip(
            list_input_names(signatures, other_name), other.inputs.items(), strict=True
        ):
            if merged_name not in own_names:
                inputs[merged_name] = np.zeros(other.get_input_shape(name, "least"), spec.dtype)
    return inputs
