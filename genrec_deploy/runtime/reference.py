"""Opens the model that `export` compiles and that `verify` compares with: a checkpoint, or the result of a factory."""

import os
from pathlib import Path

from genrec_deploy.artifacts.manifest import Bundle, Checkpoint, open_checkpoint, open_source_checkpoint
from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.runtime.registry import FAMILIES, get_family


def open_factory(name: Path) -> Checkpoint | None:
    """Call the factory `name`, which must come from the user. Return None if it is a path or no factory's name."""
    if os.path.lexists(name):
        return None
    checkpoints = (family.factory.open_factory(name) for family in FAMILIES.values() if family.factory)
    return next(filter(None, checkpoints), None)


def open_reference(path: Path) -> Checkpoint:
    """Open the checkpoint or call the factory that the user named as `path`."""
    return open_factory(path) or open_checkpoint(path)


def open_bundle_reference(bundle: Bundle, override_path: Path | None) -> Checkpoint:
    """Open the reference of `bundle` as `open_source_checkpoint` does, or call the factory `override_path`.

    Raises:
        InputError: The reference is missing, or is of another family. A manifest's factory is never imported.
    """
    family = get_family(bundle.manifest.family)
    if not family.factory:
        return open_source_checkpoint(bundle, override_path)
    checkpoint = family.factory.open_factory(override_path) if override_path else None
    if checkpoint is None:
        raise InputError(
            f"{bundle.path} was exported from the factory {format_value(bundle.manifest.checkpoint.path)}, and code is "
            "imported only if you name it. Pass a factory that you trust as --checkpoint MODULE:FUNCTION."
        )
    return checkpoint
