"""Reading and writing the checkpoints of retrieval models."""

from typing import Any

import torch

from genrec_deploy.artifacts.manifest import Checkpoint, CheckpointManifest
from genrec_deploy.artifacts.weights import load_weights, write_checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.errors import InputError
from genrec_deploy.retrieval.config import RetrievalConfig
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.modeling.base import SemanticIdModel, Teacher
from genrec_deploy.retrieval.modeling.language_model import LanguageModel
from genrec_deploy.retrieval.modeling.sid_mlp import SidMlp
from genrec_deploy.retrieval.modeling.tiger import Tiger

TEACHER_MODELS = ("tiger", "language-model")


def build_uninitialized_model(config: RetrievalConfig) -> SemanticIdModel:
    """Return a model in eval mode whose weights the caller must load. The global random state is left unchanged."""
    with torch.random.fork_rng(devices=[]):
        if config.student:
            return SidMlp(config).eval()
        if config.language:
            return LanguageModel(config).eval()
        return Tiger(config).eval()


def read_model(checkpoint: Checkpoint) -> tuple[SemanticIdModel, RetrievalAssets]:
    """Load the teacher or student in `checkpoint` on the CPU, in eval mode."""
    with checkpoint.snapshot.guard_reads():
        assets = RetrievalAssets.load(checkpoint.directory, checkpoint.manifest.config)
        weights = load_weights(checkpoint)
    module = build_uninitialized_model(assets.config)
    module.load_state_dict(weights)
    return module, assets


def read_teacher(checkpoint: Checkpoint) -> tuple[Teacher, RetrievalAssets]:
    """Load the teacher in `checkpoint`, or raise an InputError if it holds another type of model."""
    if checkpoint.manifest.model not in TEACHER_MODELS:
        raise InputError(
            f"{checkpoint.path} is a {checkpoint.manifest.model} model. Give a TIGER teacher, or a language model."
        )
    module, assets = read_model(checkpoint)
    assert isinstance(module, Teacher)
    return module, assets


def write_model(
    module: SemanticIdModel, assets: RetrievalAssets, origin: dict[str, Any], output: ArtifactWriter
) -> None:
    """Write a checkpoint. Its manifest stores `assets.config`, and `origin` as the record of how it was made."""
    config = assets.config
    manifest = CheckpointManifest(family="retrieval", model=config.model, config=config.model_dump(), origin=origin)
    write_checkpoint(output, manifest, module.state_dict(), assets.save)
