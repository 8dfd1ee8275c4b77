"""The retrieval family's implementation of the protocols in `core.family`. Importing it does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from genrec_deploy.artifacts.config_files import list_builtin_files, validate_config
from genrec_deploy.artifacts.manifest import Bundle, Checkpoint
from genrec_deploy.core import devices
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import CatalogDiff, CatalogSource, Family, MetricDelta
from genrec_deploy.core.graph import Graph, Runners
from genrec_deploy.core.parity_result import ParityResult
from genrec_deploy.core.schema import Json
from genrec_deploy.core.text_blocks import Block
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.catalog import update
from genrec_deploy.retrieval.catalog.statistics import tabulate_catalog_statistics
from genrec_deploy.retrieval.config import RetrievalLimits
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.splits import HeldOutSet
from genrec_deploy.retrieval.evaluation import (
    comparison,
    coverage,
    eval_sets,
    golden_outputs,
    metric_tables,
    metrics,
    parity_cases,
)
from genrec_deploy.retrieval.importers import IMPORTERS
from genrec_deploy.retrieval.inference.compiled import CompiledRetriever
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.retrieval.inference.signature import SEARCH_GRAPH, build_search_signature, has_filter_inputs

if TYPE_CHECKING:
    from genrec_deploy.retrieval.inference.eager import EagerRetriever
    from genrec_deploy.training.job import TrainingJob


class RetrievalServing:
    """Implements `ServingProtocol`."""

    tolerances = comparison.TOLERANCES
    check_golden_outputs = staticmethod(golden_outputs.check_golden_outputs)
    build_warmup_request = staticmethod(golden_outputs.build_warmup_request)

    def resolve_limits(self, overrides: Mapping[str, Any]) -> Json:
        return validate_config(RetrievalLimits, overrides, "a retrieval model's serving limits").model_dump()

    def load_eager_model(
        self,
        checkpoint: Checkpoint,
        limits: Json,
        device: Device,
        precision: Precision,
        threads: int | None,
        bundle: Bundle | None = None,
    ) -> EagerRetriever:
        from genrec_deploy.retrieval.checkpoint import read_model
        from genrec_deploy.retrieval.inference.eager import EagerRetriever

        module, assets = read_model(checkpoint)
        if bundle:
            assets = update.sync_catalog_from_bundle(assets, bundle)
        eager = EagerRetriever(module, assets, RetrievalLimits(**limits), device, precision, threads)
        if bundle:
            eager.supports_filters = has_filter_inputs(bundle.manifest.graphs[SEARCH_GRAPH])
        return eager

    def load_compiled_model(self, bundle: Bundle, runners: Runners) -> Retriever:
        return CompiledRetriever.from_bundle(bundle, runners)

    def get_predict_options(self, model: Retriever) -> Json:
        return {"k": model.limits.default_k}

    def describe_artifact(self, artifact: Checkpoint | Bundle) -> Json:
        assets = RetrievalAssets.load(artifact.directory, artifact.manifest.config)
        config = assets.config.model_dump(exclude_none=True, exclude={"outputs", "level_softmax", "split_at"})
        description = {"config": config, "catalogue": assets.catalog.compute_statistics()}
        return description | {"attributes": assets.attributes.names} if assets.attributes else description

    def tabulate_description(self, description: Json) -> list[Block]:
        return tabulate_catalog_statistics(description["catalogue"])


class RetrievalExport:
    """Implements `ExportProtocol`."""

    build_golden_outputs = staticmethod(golden_outputs.build_golden_outputs)

    def build_graphs(self, eager: EagerRetriever, precision: Precision, data_dependent: bool) -> dict[str, Graph]:
        from genrec_deploy.retrieval.export.modules import SearchModule

        module = SearchModule(eager.module, eager.limits.beam, devices.get_weight_dtype(precision), data_dependent)
        signature = build_search_signature(eager.assets.config, eager.limits, eager.trie)
        return {SEARCH_GRAPH: Graph(module, signature, precision)}

    def save_tables(self, eager: EagerRetriever, bundle_directory: Path) -> None:
        eager.assets.save(bundle_directory)
        eager.trie.save(bundle_directory)

    def save_embeddings(self, eager: EagerRetriever, bundle_directory: Path) -> None:
        """Write nothing: the token embedding is a constant of the graph."""

    def update_catalog(
        self, eager: EagerRetriever, source: CatalogSource, origin: Json
    ) -> tuple[EagerRetriever, CatalogDiff]:
        assets, diff = update.apply_catalog_update(eager.assets, source)
        return eager.replace_assets(assets), diff

    def update_attributes(self, eager: EagerRetriever, source: DataSource) -> tuple[EagerRetriever, CatalogDiff]:
        from genrec_deploy.retrieval.catalog.attribute_reader import read_attributes

        if not eager.supports_filters:
            raise InputError("the bundle's search was exported without filters. Export it again.")
        catalog = eager.assets.catalog
        assets = replace(eager.assets, attributes=read_attributes(source, catalog.ids))
        return eager.replace_assets(assets), CatalogDiff.from_masks(catalog.live, catalog.live)


class RetrievalVerification:
    """Implements `VerificationProtocol`."""

    default_batch_sizes = (1, 8, 32)
    generate_requests = staticmethod(parity_cases.generate_typical_requests)
    plan_parity = staticmethod(coverage.plan_parity)
    predict_case = staticmethod(comparison.predict_case)
    compare_responses = staticmethod(comparison.compare_responses)
    compare_case = staticmethod(comparison.compare_case)
    get_intermediate_outputs = staticmethod(comparison.get_intermediate_outputs)
    diff_tables = staticmethod(comparison.diff_tables)

    def generate_shared_requests(self, model: Retriever, other_model: Retriever, count: int) -> list[Json]:
        # A later model knows an earlier one's items. The reverse may not hold, and an unknown item would save time.
        return parity_cases.generate_typical_requests(model, count)

    def get_config(self, model: Retriever) -> Json:
        return model.assets.config.model_dump()


class RetrievalEvaluation:
    """Implements `EvaluationProtocol`."""

    list_data_files = staticmethod(eval_sets.list_data_files)
    load_eval_set = staticmethod(eval_sets.load_eval_set)
    truncate_histories = staticmethod(eval_sets.truncate_histories)
    evaluate_model = staticmethod(metrics.evaluate_model)
    evaluate_against_trivial_baseline = staticmethod(metrics.evaluate_against_trivial_baseline)
    check_quality = staticmethod(metrics.check_quality)
    tabulate_evaluation = staticmethod(metric_tables.tabulate_evaluation)
    tabulate_comparison = staticmethod(metric_tables.tabulate_comparison)
    summarize_metrics = staticmethod(metric_tables.summarize_metrics)

    def evaluate_boosted_trees(self, eval_set: HeldOutSet) -> NoReturn:
        raise InputError("--boosted-trees is a baseline for a ranker. Remove it.")

    def compare_with_baseline(
        self,
        model: Retriever,
        eval_set: HeldOutSet,
        baseline: Retriever,
        source: DataSource,
        max_requests: int,
        exclude_seen: bool,
    ) -> list[MetricDelta]:
        return [metrics.compare_with_baseline(model, baseline, eval_set, exclude_seen)]


class RetrievalTraining:
    """Implements `TrainingProtocol`."""

    def list_presets(self) -> dict[str, Path]:
        return list_builtin_files("retrieval/presets", "tiger*.toml")

    def create_job(
        self, preset: str, source: DataSource, catalog: CatalogSource | None, max_history: int | None
    ) -> TrainingJob:
        from genrec_deploy.retrieval.training.teacher import TeacherTrainingJob

        return TeacherTrainingJob(preset, source, catalog, max_history)


class RetrievalImport:
    """Implements `ImportProtocol`."""

    importers = IMPORTERS

    def compare_with_expected(
        self, eager: EagerRetriever, request: Json, items: object, scores: object
    ) -> ParityResult:
        from genrec_deploy.retrieval.evaluation.expected import compare_with_expected

        return compare_with_expected(eager, request, items, scores)


RETRIEVAL: Family[Retriever, EagerRetriever, HeldOutSet] = Family(
    name="retrieval",
    serving=RetrievalServing(),
    export=RetrievalExport(),
    verification=RetrievalVerification(),
    evaluation=RetrievalEvaluation(),
    training=RetrievalTraining(),
    importing=RetrievalImport(),
)
