"""Trains a model of the family that a preset names."""

from pydantic import BaseModel

from genrec_deploy.artifacts.config_files import read_toml, resolve_config_path
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.data.source import DataSource
from genrec_deploy.runtime.registry import FAMILIES, get_family
from genrec_deploy.training.config import RunOptions


class PresetHeader(BaseModel):
    """The one key that presets of all families share. The family validates the other keys."""

    family: str = "retrieval"


def train_model(
    preset: str,
    source: DataSource,
    catalog: CatalogSource | None,
    output: ArtifactWriter,
    run: RunOptions,
    max_history: int | None,
) -> None:
    """Train `preset`, a built-in preset's name or a TOML file's path, on `source`, and write a checkpoint.

    `run_training_job` describes the side effects.
    """
    from genrec_deploy.training.job import run_training_job  # imports torch

    trainings = [family.training for family in FAMILIES.values() if family.training]
    builtin_presets = {name: path for training in trainings for name, path in training.list_presets().items()}
    header = read_toml(PresetHeader, resolve_config_path(preset, builtin_presets, "preset"))
    job = get_family(header.family).training.create_job(preset, source, catalog, max_history)
    run_training_job(job, output, run)
