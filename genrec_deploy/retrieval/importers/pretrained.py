"""Loads an external model with transformers, as the reference for an imported teacher's scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from genrec_deploy.artifacts.external_weights import ExternalStateDict
from genrec_deploy.core.errors import InputError, format_value, get_first_line
from genrec_deploy.core.logging import suppress_library_warnings
from genrec_deploy.retrieval.modeling.language_model import import_transformers

SCORE_TOLERANCE = 1e-3  # the maximum difference between the imported teacher's score and that of transformers
LOCAL_LOAD_OPTIONS = {"trust_remote_code": False, "local_files_only": True}


@contextmanager
def guard_transformers_reads(path: Path) -> Iterator[None]:
    """Silence transformers within the block, and convert its exceptions to an InputError that names `path`."""
    import_transformers().logging.disable_progress_bar()
    try:
        with suppress_library_warnings():
            yield
    except Exception as error:  # a corrupt or missing file can raise almost any exception
        raise InputError(f"transformers cannot read {path} without custom code: {get_first_line(error)}") from None


def load_pretrained_model(auto_class: Any, config: Any, weights: ExternalStateDict) -> Any:
    """Return the fp32 model of `auto_class` for `weights`, in eval mode, without running code from their directory.

    transformers reads a directory itself, unless its keys have prefixes that transformers would not recognize.

    Raises:
        InputError: If transformers cannot load the model, or a tensor is missing or unexpected.
    """
    path = weights.path
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    with guard_transformers_reads(path):
        if path.is_dir() and not weights.has_renamed_keys:
            model, loading_info = auto_class.from_pretrained(path, config=config, **options, **LOCAL_LOAD_OPTIONS)
        else:
            with torch.device("meta"):  # only a concrete class accepts a state dict in place of a directory
                meta_model = auto_class.from_config(config, trust_remote_code=False)
            model, loading_info = type(meta_model).from_pretrained(
                None, config=meta_model.config, state_dict=dict(weights.state_dict), **options
            )

    hint = "Merge any adapter, and save the model again."
    if missing_keys := loading_info["missing_keys"]:
        raise InputError(f"the model in {path} has no tensor {format_value(min(missing_keys))}. {hint}")
    if unexpected_keys := loading_info["unexpected_keys"]:
        raise InputError(f"the model in {path} has the unexpected tensor {format_value(min(unexpected_keys))}. {hint}")
    return model.eval()
