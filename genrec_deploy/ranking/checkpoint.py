"""Reads and writes a ranker's checkpoint."""

import torch

from genrec_deploy.artifacts.manifest import Checkpoint, CheckpointManifest
from genrec_deploy.artifacts.weights import load_weights, write_checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.schema import Json
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import RankingConfig
from genrec_deploy.ranking.modeling.sort import Sort


def build_uninitialized_model(config: RankingConfig) -> Sort:
    """Return a module whose parameters are on the meta device, for `load_state_dict(assign=True)`."""
    with torch.device("meta"):
        return Sort(config).eval()


def read_model(checkpoint: Checkpoint) -> tuple[Sort, FeatureTables]:
    """Return the checkpoint's module, in evaluation mode, and its tables."""
    config = RankingConfig.model_validate(checkpoint.manifest.config)
    module = build_uninitialized_model(config)
    with checkpoint.snapshot.guard_reads():
        module.load_state_dict(load_weights(checkpoint), assign=True)
        tables = FeatureTables.load(checkpoint.directory, config.inputs)
    return module, tables


def write_model(module: Sort, tables: FeatureTables, origin: Json, output: ArtifactWriter) -> None:
    """Write a checkpoint. Its manifest stores `origin`, which records how the weights were produced."""
    manifest = CheckpointManifest(family="ranking", model="sort", config=module.config.model_dump(), origin=origin)
    write_checkpoint(output, manifest, module.state_dict(), tables.save_to_checkpoint)
