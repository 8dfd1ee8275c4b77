"""Reads a file that `torch.save` wrote, without importing or calling anything that the file names."""

import pickle
import re
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from genrec_deploy.core.errors import InputError, format_value

TENSOR_CONSTRUCTOR_NAMES = ("_rebuild_tensor_v2", "_rebuild_parameter")  # in torch._utils
DATA_CLASSES = {
    "collections.OrderedDict": OrderedDict,
    "argparse.Namespace": SimpleNamespace,
    "types.SimpleNamespace": SimpleNamespace,
}


class SkippedObject:
    """Replaces a pickled object that is neither a tensor nor plain data, and discards its arguments and state.

    Attributes:
        global_name: The class or function that the pickle names.
    """

    global_name: str

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def __call__(self, *_args: Any) -> "SkippedObject":
        return self

    def _discard_arguments(self, *_args: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _discard_arguments  # how pickle fills an object


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves every global but `DATA_CLASSES` and the tensor constructors to a subclass of `SkippedObject`."""

    def find_class(self, module_name: str, name: str) -> Any:
        if module_name == "torch._utils" and name in TENSOR_CONSTRUCTOR_NAMES:
            return partial(getattr(torch._utils, name))  # a pickle can set attributes on the object that it receives
        global_name = f"{module_name}.{name}"
        return DATA_CLASSES.get(global_name) or type("SkippedObject", (SkippedObject,), {"global_name": global_name})


def read_torch_file(path: Path) -> Any:
    """Return the contents of `path` on the CPU, with a `SkippedObject` for each object that needs code to rebuild.

    Raises:
        InputError: If the pickle cannot be read without running code. Corrupt bytes raise almost any exception type.
    """
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # Only a plain zip archive may continue. `weights_only` rejects TorchScript, which `torch.load` would otherwise
        # execute, with a RuntimeError.
        if not zipfile.is_zipfile(path):
            rejected_global = re.search(r"GLOBAL (\S+)", str(error))
            raise build_pickled_code_error(path, rejected_global[1] if rejected_global else None) from None

    # The module has no `load` function, which torch needs for its legacy formats. So a file that is both a zip archive
    # and a legacy pickle fails before any of it is read.
    pickle_module = ModuleType("restricted_pickle")
    vars(pickle_module)["Unpickler"] = _RestrictedUnpickler
    return torch.load(path, map_location="cpu", weights_only=False, pickle_module=pickle_module)


def build_pickled_code_error(path: Path, global_name: str | None) -> InputError:
    """Return the error for weights that only the pickled class or function `global_name` could rebuild."""
    description = "damaged, or a pickle that holds code"
    if global_name:
        description = f"a pickle that holds code ({format_value(global_name)})"
    return InputError(
        f"{path} is {description}, so its weights were not read. "
        "Save only the weights: torch.save(model.state_dict(), FILE)."
    )
