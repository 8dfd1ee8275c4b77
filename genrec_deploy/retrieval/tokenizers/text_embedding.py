"""Embeds item text with a sentence-transformers model, which needs the `text` extra."""

import numpy as np

from genrec_deploy.core import devices
from genrec_deploy.core.errors import InputError, format_value, get_first_line, require_extra
from genrec_deploy.core.logging import console, log_info, suppress_library_warnings


def embed_texts(texts: list[str], model_name: str, device: devices.Device) -> np.ndarray:
    """Return the unit-length embeddings of `texts`, of shape `(texts, width)`.

    Raises:
        InputError: If `model_name`, a hub name or a directory, cannot be loaded.
        MachineError: If the `text` extra is not installed.
    """
    with require_extra("item text", "text"):
        from sentence_transformers import SentenceTransformer
        from transformers import logging
    log_info(f"embedding the items with {model_name}")
    logging.disable_progress_bar()
    with suppress_library_warnings():
        try:
            model = SentenceTransformer(model_name, device=device, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"the text model {format_value(model_name)} cannot be loaded ({get_first_line(error)}). "
                "Pass the name or the directory of a sentence-transformers model as --text-model."
            ) from None
        with devices.autocast(device, devices.get_training_precision(device)):
            return model.encode(texts, normalize_embeddings=True, show_progress_bar=console.is_terminal)
