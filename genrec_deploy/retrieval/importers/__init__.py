"""Importers for retrieval models that other code trained. Each imports torch only when it runs.

The keyword-only parameters of each `_convert_*` function are the options of `import` that it accepts:
`Importer.option_names` reads them from the signature, so they must keep the options' names.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import Importer

if TYPE_CHECKING:  # a serving host imports this module, and lacks the writer's dependencies
    from genrec_deploy.artifacts.writer import ArtifactWriter

DEFAULT_MAX_HISTORY = 20


def _convert_t5(
    file: Path,
    output: "ArtifactWriter",
    *,
    catalog: Path,
    layout: str | None = None,
    max_history: int | None = None,
    codebook_size: tuple[int, ...] | None = None,
    users: Path | None = None,
    no_check_catalog: bool = False,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> None:
    """Write the T5 weights in `file` as a teacher checkpoint over `catalog`. See `import_teacher`."""
    from genrec_deploy.retrieval.importers.t5 import import_teacher

    import_teacher(
        file,
        catalog,
        output,
        layout_name=layout,
        max_history=max_history,
        codebook_sizes=codebook_size,
        users_path=users,
        check_catalog=not no_check_catalog,
        columns=columns,
        encoding=encoding,
    )


def _convert_language_model(
    file: Path,
    output: "ArtifactWriter",
    *,
    catalog: Path,
    prompt: str | None = None,
    prompt_file: Path | None = None,
    separator: str = ", ",
    code_names: str | None = None,
    item_end: str | None = None,
    max_history: int = DEFAULT_MAX_HISTORY,
    no_check_catalog: bool = False,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> None:
    """Write the language model in `file` as a teacher checkpoint over `catalog`. See `import_language_model`.

    Raises:
        InputError: If both `prompt` and `prompt_file` are set.
    """
    from genrec_deploy.retrieval.importers.language_model import import_language_model
    from genrec_deploy.retrieval.importers.token_remapping import DEFAULT_CODE_PATTERN

    if prompt is not None and prompt_file is not None:
        raise InputError("pass --prompt or --prompt-file, not both.")
    import_language_model(
        file,
        catalog,
        output,
        prompt=prompt_file or prompt or "",
        separator=separator,
        code_pattern=DEFAULT_CODE_PATTERN if code_names is None else code_names,
        item_end=item_end,
        max_history=max_history,
        check_catalog=not no_check_catalog,
        columns=columns,
        encoding=encoding,
    )


def _convert_student(file: Path, output: "ArtifactWriter", *, teacher: Path, encoder: Path | None = None) -> None:
    """Write the Sid-Mlp weights in `file` as a student checkpoint. See `import_student`.

    `teacher` is the imported teacher's checkpoint, and `encoder` is the file with the encoder of a Sid-Mlp++.
    """
    from genrec_deploy.retrieval.importers.student import import_student

    import_student(file, teacher, output, encoder)


IMPORTERS = (
    Importer("a T5 teacher", _convert_t5, selector="catalog"),
    Importer("a language model", _convert_language_model, selector="catalog", refinements=("prompt", "prompt_file")),
    Importer("a student", _convert_student, selector="teacher"),
)
