"""Stores the weights that a bundle's AOTInductor graphs share once, and passes them to each graph as inputs."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from genrec_deploy.artifacts.arrays import load_arrays, save_arrays
from genrec_deploy.core.graph import Graph, InputSpec

DIRECTORY_SUFFIX = ".shared"  # follows the first graph's name, as all files of a bundle's graphs do


class _WeightsAsInputs(nn.Module):
    """Runs `module` with its weights of `weight_names` replaced by the last inputs."""

    def __init__(self, module: nn.Module, weight_names: list[str]) -> None:
        super().__init__()
        self.module = module
        self.weight_names = weight_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        input_count = len(inputs) - len(self.weight_names)
        weights = dict(zip(self.weight_names, inputs[input_count:], strict=True))
        return torch.func.functional_call(self.module, weights, inputs[:input_count])


def extract_shared_weights(graph: Graph, stem: Path) -> Graph:
    """Return `graph` with its shared weights as further inputs, and write those unless another graph has."""
    state_dict = graph.module.state_dict()
    weights = {name: state_dict[name] for name in sorted(graph.shared_weight_names)}
    weight_specs = {
        name: InputSpec(dtype=str(weight.dtype).removeprefix("torch."), shape=tuple(weight.shape), resident=True)
        for name, weight in weights.items()
    }
    if not _list_weight_directories(stem.parent):
        # NumPy has no bf16, so each file holds bytes, and its name ends with their dtype.
        arrays = {
            f"{name}.{weight_specs[name].dtype}": weight.cpu().contiguous().view(torch.uint8).numpy()
            for name, weight in weights.items()
        }
        save_arrays(Path(f"{stem}{DIRECTORY_SUFFIX}"), arrays)
    signature = graph.signature.model_copy(update={"inputs": graph.signature.inputs | weight_specs})
    return replace(graph, module=_WeightsAsInputs(graph.module, list(weights)), signature=signature)


def load_shared_weights(directory: Path, device: str) -> list[Tensor]:
    """Return the last inputs of each graph of a bundle. There are none unless `extract_shared_weights` wrote some."""
    weights = {}
    for weight_directory in _list_weight_directories(directory):
        for file_stem, array in load_arrays(weight_directory).items():
            name, _, dtype_name = file_stem.rpartition(".")
            weights[name] = torch.from_numpy(array).view(getattr(torch, dtype_name)).to(device)
    return [weights[name] for name in sorted(weights)]


def _list_weight_directories(directory: Path) -> list[Path]:
    return list(directory.glob(f"[!.]*{DIRECTORY_SUFFIX}"))
