"""Describes a path that is either an artifact or a catalog file of semantic IDs."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from genrec_deploy.artifacts.manifest import MANIFEST_FILENAME
from genrec_deploy.artifacts.npy_reader import TensorFileError
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.core.schema import Json
from genrec_deploy.retrieval.catalog.reader import read_catalog
from genrec_deploy.runtime.describe import ArtifactDescription, describe_artifact

WEIGHT_SUFFIXES = (".bin", ".ckpt", ".safetensors")


@dataclass(frozen=True)
class CatalogDescription:
    """A catalog file, with the result of `Catalog.compute_statistics`."""

    path: Path
    statistics: Json

    def to_json(self) -> Json:
        """Return the document that `--json` prints."""
        return {"path": str(self.path), "kind": "catalogue", "catalogue": self.statistics}


def describe_path(source: CatalogSource) -> ArtifactDescription | CatalogDescription:
    """Describe an artifact, given as its directory or its manifest, or else a catalog file."""
    path = source.path
    if path.name == MANIFEST_FILENAME:
        path = path.parent
    # A weights file is opened as an artifact, because that error tells the user to run `import`.
    if path.is_file() and path.suffix.lower() not in WEIGHT_SUFFIXES:
        with suppress(TensorFileError):
            first_item = 0  # the statistics do not depend on the item IDs
            catalog = read_catalog(path, first_item, source.columns, source.encoding, short_ids="pad")
            return CatalogDescription(path, catalog.compute_statistics())
    return describe_artifact(path)
