"""Reads and validates a matrix that another program wrote with `np.save` or `torch.save`. None of its code is run."""

import warnings
from pathlib import Path

import numpy as np

from genrec_deploy.core.errors import InputError

NUMERIC_DTYPE_KINDS = "iuf"  # signed integer, unsigned integer and floating point
TENSOR_SUFFIXES = (".pt", ".pth")
MATRIX_SUFFIXES = (".npy", *TENSOR_SUFFIXES)


class TensorFileError(InputError):
    """A PyTorch file is not a single tensor. It may be a model's weights."""


def read_matrix(path: Path) -> np.ndarray:
    """Return the matrix in `path`. A .npy file is a read-only memory map, and a PyTorch file is read into memory.

    Raises:
        InputError: If the file is damaged, or its array is not a non-empty numeric matrix.
    """
    path.open("rb").close()  # a missing or unreadable file raises OSError here, and is not reported as damaged
    matrix = _read_tensor(path) if path.suffix.lower() in TENSOR_SUFFIXES else _map_array(path)
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise InputError(
            f"{path} holds {matrix.dtype} in the shape {matrix.shape}. Pass a numeric matrix with a row for each item."
        )
    return matrix


def _map_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (ValueError, EOFError):
        raise InputError(f"{path} is truncated, holds objects, or is not a .npy file. Save a numeric array.") from None


def _read_tensor(path: Path) -> np.ndarray:
    """Return the tensor in a PyTorch file. It may be the only value of a dictionary, as an `nn.Embedding` saves it."""
    import torch

    from genrec_deploy.artifacts.torch_pickle import SkippedObject, read_torch_file

    hint = "Save one dense matrix with a row for each item: torch.save(torch.as_tensor(matrix), FILE)."
    try:
        with warnings.catch_warnings(action="ignore"):
            contents = read_torch_file(path)
    except Exception:  # the loader raises almost any exception type for corrupt bytes
        raise TensorFileError(
            f"{path} is damaged, or holds objects other than tensors, so it was not opened. {hint}"
        ) from None
    tensor = next(iter(contents.values())) if isinstance(contents, dict) and len(contents) == 1 else contents
    if isinstance(tensor, SkippedObject):
        raise TensorFileError(f"{path} holds objects other than tensors, which only its code could rebuild. {hint}")
    if not isinstance(tensor, torch.Tensor):
        raise TensorFileError(f"{path} holds a {type(contents).__name__}, not a single tensor. {hint}")
    if tensor.dtype == torch.bfloat16:  # numpy has no such dtype
        tensor = tensor.float()
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):
        raise InputError(f"{path} holds a tensor of {tensor.dtype} in the layout {tensor.layout}. {hint}") from None
