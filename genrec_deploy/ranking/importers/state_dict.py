"""Imports a SORT state dict that other code trained."""

from pathlib import Path

from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.artifacts.external_weights import ExternalStateDict, describe_source_file, read_weights
from genrec_deploy.artifacts.manifest import open_checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.errors import InputError
from genrec_deploy.data.io.documents import read_mapping
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.checkpoint import build_uninitialized_model, write_model
from genrec_deploy.ranking.config import RankingConfig
from genrec_deploy.ranking.importers.feature_description import InputDescription, build_synthetic_tables
from genrec_deploy.ranking.presets import read_ranker_preset


def import_ranker(
    weights_path: Path,
    preset_name: str,
    output: ArtifactWriter,
    features_path: Path | None = None,
    max_history: int | None = None,
) -> None:
    """Write a checkpoint from an external state dict.

    Args:
        weights_path: A state dict with the keys and shapes of `Sort`.
        preset_name: The built-in preset or TOML file that gives the architecture.
        output: The checkpoint's destination.
        features_path: A ranker checkpoint or a JSON `InputDescription`. None selects the synthetic tables of `init`.
        max_history: Overrides the preset's history length.
    """
    preset = read_ranker_preset(preset_name, max_history)
    output.check_destination("checkpoint")
    tables = _load_tables(features_path)
    weights = ExternalStateDict(weights_path, read_weights(weights_path), f"a {Path(preset_name).stem} model")
    model = build_uninitialized_model(RankingConfig(sort=preset.model, inputs=tables.schema))
    hint = "" if features_path else "Without --features, the model has the synthetic items and features of `init`."
    weights.strip_parent_prefix(max(model.state_dict(), key=len))
    weights.load_into(model, {name: name for name in model.state_dict()}, hint)
    origin = {"preset": Path(preset_name).name} | describe_source_file(weights_path)
    write_model(model, tables, origin, output)


def _load_tables(features_path: Path | None) -> FeatureTables:
    if features_path is None:
        return build_synthetic_tables()
    if features_path.is_dir():
        manifest = open_checkpoint(features_path).manifest
        if manifest.family != "ranking":
            raise InputError(
                f"{features_path} is a {manifest.model} checkpoint. "
                "--features takes a ranker's checkpoint, or a JSON file."
            )
        return FeatureTables.load(features_path, RankingConfig.model_validate(manifest.config).inputs)
    document = read_mapping(features_path, '{"labels": [...], "items": [...], "features": {...}}')
    return validate_config(InputDescription, document, features_path).build_tables(features_path)
