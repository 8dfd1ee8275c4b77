"""Rankers that other code trained, and rankers with random weights. An importer imports torch only when it runs."""

from pathlib import Path
from typing import TYPE_CHECKING

from genrec_deploy.core.family import Importer

if TYPE_CHECKING:  # a serving host imports this module, and lacks the writer's dependencies
    from genrec_deploy.artifacts.writer import ArtifactWriter


def _convert_ranker(
    file: Path, output: "ArtifactWriter", *, preset: str, features: Path | None = None, max_history: int | None = None
) -> None:
    """Write the SORT weights in `file` as a ranker checkpoint with the sizes of `preset`. See `import_ranker`.

    The keyword-only parameters are the options of `import` that this accepts: `Importer.option_names` reads them from
    the signature, so they must keep the options' names.
    """
    from genrec_deploy.ranking.importers.state_dict import import_ranker

    import_ranker(file, preset, output, features, max_history)


IMPORTERS = (Importer("a ranker", _convert_ranker, selector="preset"),)
