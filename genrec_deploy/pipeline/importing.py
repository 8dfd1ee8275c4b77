"""Selects the importer for an external model from the options that the user passed."""

from pathlib import Path
from typing import Any

from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.arguments import omit_unset
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import Importer
from genrec_deploy.runtime.registry import FAMILIES

READ_OPTIONS = ("columns", "encoding")  # also for --data and --expected, so an importer need not accept them


def import_checkpoint(file: Path, output: ArtifactWriter, **options: Any) -> None:
    """Convert the external model in `file` into a checkpoint.

    `options` are named as the options of the `import` command. A value of None means that the option was omitted.
    """
    provided = omit_unset(**options)
    importers = [
        importer for family in FAMILIES.values() if family.importing for importer in family.importing.importers
    ]
    importer = _select_importer(importers, set(provided))
    for name in set(READ_OPTIONS) - importer.option_names:
        provided.pop(name, None)
    unsupported = sorted(provided.keys() - importer.option_names)
    if unsupported:
        owners = " or ".join(other.description for other in importers if unsupported[0] in other.option_names)
        raise InputError(
            f"{_format_flag(unsupported[0])} is for {owners}, but this command imports {importer.description}. "
            "Remove the option."
        )
    importer.convert(file, output, **provided)


def _select_importer(importers: list[Importer], option_names: set[str]) -> Importer:
    """Return the one importer that `option_names` select, preferring an importer whose refinement was passed."""
    selected = [importer for importer in importers if importer.selector in option_names]
    if len({importer.selector for importer in selected}) != 1:
        choices = [
            f"{_format_flag(importer.selector)} for {importer.description}"
            for importer in importers
            if not importer.refinements
        ]
        raise InputError(f"pass exactly one of: {', '.join(choices)}.")
    refined = [importer for importer in selected if option_names.intersection(importer.refinements)]
    general = [importer for importer in selected if not importer.refinements]
    return (refined or general)[0]


def _format_flag(option_name: str) -> str:
    return "--" + option_name.replace("_", "-")
