"""The ranking family's implementation of the protocols in `core.family`. Importing it does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from genrec_deploy.artifacts.arrays import save_arrays
from genrec_deploy.artifacts.config_files import list_builtin_files, validate_config
from genrec_deploy.artifacts.manifest import Bundle, Checkpoint
from genrec_deploy.core import devices
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import CatalogDiff, CatalogSource, Family, MetricDelta
from genrec_deploy.core.gates import GateCheck
from genrec_deploy.core.graph import Graph, Runners
from genrec_deploy.core.schema import Json
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.catalog import statistics, update
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import RankingConfig, RankingLimits
from genrec_deploy.ranking.data.splits import Samples
from genrec_deploy.ranking.evaluation import (
    comparison,
    coverage,
    eval_sets,
    expected,
    golden_outputs,
    metric_tables,
    metrics,
    parity_cases,
)
from genrec_deploy.ranking.importers import IMPORTERS
from genrec_deploy.ranking.inference.compiled import EMBEDDINGS_DIRECTORY, CompiledBackend
from genrec_deploy.ranking.inference.predictor import Ranker
from genrec_deploy.ranking.inference.signature import build_signatures, compute_max_batch_without_kernels

if TYPE_CHECKING:
    from genrec_deploy.ranking.inference.eager import EagerRanker
    from genrec_deploy.training.job import TrainingJob


class RankingServing:
    """Implements `ServingProtocol`."""

    tolerances = comparison.TOLERANCES
    check_golden_outputs = staticmethod(golden_outputs.check_golden_outputs)
    build_warmup_request = staticmethod(golden_outputs.build_warmup_request)
    tabulate_description = staticmethod(statistics.tabulate_inputs)

    def resolve_limits(self, overrides: Mapping[str, Any]) -> Json:
        return validate_config(RankingLimits, overrides, "a ranker's serving limits").model_dump()

    def load_eager_model(
        self,
        checkpoint: Checkpoint,
        limits: Json,
        device: Device,
        precision: Precision,
        threads: int | None,
        bundle: Bundle | None = None,
    ) -> EagerRanker:
        from genrec_deploy.ranking.checkpoint import read_model
        from genrec_deploy.ranking.inference.eager import EagerRanker

        module, tables = read_model(checkpoint)
        if bundle:
            tables = update.sync_catalog_from_bundle(tables, bundle)
        return EagerRanker(module, tables, RankingLimits(**limits), device, precision, threads)

    def load_compiled_model(self, bundle: Bundle, runners: Runners) -> Ranker:
        manifest = bundle.manifest
        config = RankingConfig.model_validate(manifest.config)
        backend = CompiledBackend(bundle, config, runners)
        tables = replace(
            FeatureTables.load(bundle.directory, config.inputs), feature_table=backend.embeddings["features"]
        )
        allow_padding = manifest.precision != "int8"
        graph_limits = manifest.limits | {"max_batch": manifest.graphs["prefill"].axes["batch"].most}
        return Ranker(config, tables, RankingLimits(**graph_limits), backend, manifest.device, allow_padding)

    def get_predict_options(self, model: Ranker) -> Json:
        return {}

    def describe_artifact(self, artifact: Checkpoint | Bundle) -> Json:
        config = RankingConfig.model_validate(artifact.manifest.config)
        tables = FeatureTables.load(artifact.directory, config.inputs)
        return {"config": {"sort": config.sort.model_dump()}, "inputs": statistics.describe_inputs(tables)}


class RankingExport:
    """Implements `ExportProtocol`."""

    build_golden_outputs = staticmethod(golden_outputs.build_golden_outputs)

    def build_graphs(self, eager: EagerRanker, precision: Precision, data_dependent: bool) -> dict[str, Graph]:
        from genrec_deploy.ops.precision import get_output_dtype
        from genrec_deploy.ranking.export.modules import PrefillModule, ScoreModule, build_export_network

        weight_dtype = devices.get_weight_dtype(precision)
        network = build_export_network(eager.module.network, weight_dtype)
        cache_dtype_name = str(get_output_dtype(weight_dtype)).removeprefix("torch.")
        signatures = build_signatures(eager.config, eager.limits, cache_dtype_name)
        max_batch = compute_max_batch_without_kernels(eager.config, eager.limits)
        prefill = signatures["prefill"]
        score = signatures["score"]
        weight_names = [f"network.{name}" for name in network.state_dict() if name.endswith((".up", ".down"))]
        return {
            "prefill": Graph(PrefillModule(network, prefill), prefill, precision, {"batch": max_batch}, weight_names),
            "score": Graph(ScoreModule(network, score), score, precision, shared_weight_names=weight_names),
        }

    def save_tables(self, eager: EagerRanker, bundle_directory: Path) -> None:
        eager.tables.save_to_bundle(bundle_directory)

    def save_embeddings(self, eager: EagerRanker, bundle_directory: Path) -> None:
        save_arrays(bundle_directory / EMBEDDINGS_DIRECTORY, eager.backend.embeddings)

    def update_catalog(
        self, eager: EagerRanker, source: CatalogSource, origin: Json
    ) -> tuple[EagerRanker, CatalogDiff]:
        if source.first_id is not None:
            raise InputError(f"a ranker reads the item IDs from a column of {source.path}. Remove --first-id.")
        item_table = DataSource(source.path, source.columns, encoding=source.encoding)
        precision = eager.limits.table_precision
        tables, diff = update.apply_catalog_update(eager.tables, item_table, origin.get("item_column"), precision)
        return type(eager)(eager.module, tables, eager.limits), diff

    def update_attributes(self, eager: EagerRanker, source: DataSource) -> NoReturn:
        raise InputError("--attributes is for a retrieval bundle's filters. Pass a ranker's item table as --catalog.")


class RankingVerification:
    """Implements `VerificationProtocol`."""

    default_batch_sizes = (1, 8)
    generate_requests = staticmethod(parity_cases.generate_typical_requests)
    plan_parity = staticmethod(coverage.plan_parity)
    predict_case = staticmethod(comparison.predict_case)
    compare_responses = staticmethod(comparison.compare_responses)
    compare_case = staticmethod(comparison.compare_case)
    get_intermediate_outputs = staticmethod(comparison.get_intermediate_outputs)
    diff_tables = staticmethod(comparison.diff_tables)

    def generate_shared_requests(self, model: Ranker, other_model: Ranker, count: int) -> list[Json]:
        # A later model knows an earlier one's items. The reverse may not hold, and an unknown item would save time.
        return parity_cases.generate_typical_requests(model, count)

    def get_config(self, model: Ranker) -> Json:
        return model.config.model_dump()


class RankingEvaluation:
    """Implements `EvaluationProtocol`."""

    list_data_files = staticmethod(eval_sets.list_data_files)
    load_eval_set = staticmethod(eval_sets.load_eval_set)
    truncate_histories = staticmethod(eval_sets.truncate_histories)
    evaluate_model = staticmethod(metrics.evaluate_model)
    evaluate_against_trivial_baseline = staticmethod(metrics.evaluate_against_trivial_baseline)
    tabulate_evaluation = staticmethod(metric_tables.tabulate_evaluation)
    tabulate_comparison = staticmethod(metric_tables.tabulate_comparison)
    summarize_metrics = staticmethod(metric_tables.summarize_metrics)

    def evaluate_boosted_trees(self, eval_set: Samples) -> Json:
        from genrec_deploy.ranking.evaluation.boosted_trees import evaluate_boosted_trees

        return {"boosted_trees": evaluate_boosted_trees(eval_set)}

    def check_quality(
        self, model: Ranker, eager: Any, eval_set: Samples, exclude_seen: bool
    ) -> tuple[Json, list[GateCheck]]:
        # Parity compares with tables that are rounded as the bundle's are. This gate measures what that rounding costs.
        return metrics.check_quality(model, eager.restore_table_precision(), eval_set)

    def compare_with_baseline(
        self,
        model: Ranker,
        eval_set: Samples,
        baseline: Ranker,
        source: DataSource,
        max_requests: int,
        exclude_seen: bool,
    ) -> list[MetricDelta]:
        # An evaluation set is encoded with one model's tables, so the baseline needs its own.
        baseline_eval_set = eval_sets.load_eval_set(source, baseline, max_requests=max_requests)
        return metrics.compare_with_baseline(model, eval_set, baseline, baseline_eval_set)


class RankingTraining:
    """Implements `TrainingProtocol`."""

    def list_presets(self) -> dict[str, Path]:
        return list_builtin_files("ranking/presets")

    def create_job(
        self, preset: str, source: DataSource, catalog: CatalogSource | None, max_history: int | None
    ) -> TrainingJob:
        from genrec_deploy.ranking.training.ranker import RankerTrainingJob

        if catalog:
            raise InputError(
                f"a ranker reads its item table from the [items] table of {source.path}. Remove --catalog."
            )
        return RankerTrainingJob(preset, source, max_history)


class RankingImport:
    """Implements `ImportProtocol`."""

    importers = IMPORTERS
    compare_with_expected = staticmethod(expected.compare_with_expected)


RANKING: Family[Ranker, EagerRanker, Samples] = Family(
    name="ranking",
    serving=RankingServing(),
    export=RankingExport(),
    verification=RankingVerification(),
    evaluation=RankingEvaluation(),
    training=RankingTraining(),
    importing=RankingImport(),
)
