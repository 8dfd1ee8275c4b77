"""Translates the tables of a recipe into steps, and groups the resulting bundles for verification."""

from dataclasses import dataclass, field
from pathlib import Path

from genrec_deploy.artifacts.manifest import open_bundle, open_source_checkpoint, read_manifest
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.data.source import DataSource
from genrec_deploy.pipeline.catalog import check_has_catalog
from genrec_deploy.pipeline.columns import select_catalog_columns
from genrec_deploy.pipeline.recipe.data_dependencies import (
    DataDependency,
    FileDependency,
    ImpressionsDependency,
    LogDependency,
    UserLogDependency,
)
from genrec_deploy.pipeline.recipe.schema import (
    TEACHER_NAME,
    CatalogTable,
    DataTable,
    ExportTable,
    ModelTable,
    RankerTable,
    StudentTable,
    TeacherTable,
)
from genrec_deploy.pipeline.recipe.steps.base import RunContext, Step
from genrec_deploy.pipeline.recipe.steps.bundles import CatalogUpdateStep, ExportStep
from genrec_deploy.pipeline.recipe.steps.checkpoints import CopyCheckpointStep, EvaluateStep, ImportStep
from genrec_deploy.pipeline.recipe.steps.data import GenerateImpressionsStep, GenerateLogStep, TokenizeStep
from genrec_deploy.pipeline.recipe.steps.training import TrainRankerStep, TrainStudentStep, TrainTeacherStep
from genrec_deploy.runtime.loader import check_machine


@dataclass
class BundleGroup:
    """One model's bundles, which are verified together."""

    source: DataSource | None  # the data for the quality gates
    bundles: list[Path] = field(default_factory=list)
    derived_from: Path | None = None  # the external bundle that a catalog update read


class RecipePlan:
    """The steps of a recipe. Building the plan validates its presets, devices and targets, but does not read its logs.

    Attributes:
        steps: The steps in dependency order.
        groups: The bundles to verify, by the name of their model or catalog update.
        evaluation_steps: The evaluation step of each model that has data, by model name.
    """

    def __init__(self, context: RunContext) -> None:
        """Construct every step. This reads presets and manifests, and hashes each external bundle and its checkpoint.

        Raises:
            InputError: A preset, an artifact or an option that the recipe names is invalid.
            MachineError: This machine lacks a device or a target that the recipe needs.
        """
        self.context = context
        self.recipe = context.recipe
        self.steps: list[Step] = []
        self.groups: dict[str, BundleGroup] = {}
        self.evaluation_steps: dict[str, EvaluateStep] = {}
        self._catalog: CatalogSource | None = None  # the teacher's catalog

        if self.recipe.tokenize:
            self.steps.append(TokenizeStep(context, self.recipe.tokenize))
            self._catalog = CatalogSource(context.tokenized_catalog_path)
        log = self._add_log(self.recipe.data) if self.recipe.data else None
        for model in self.recipe.models:
            data = self._add_impressions(model) if isinstance(model, RankerTable) else log
            self._add_model(model, data)
        for model, export in self.recipe.model_exports:
            self._add_export(model, export)
        for update in self.recipe.catalog:
            if update.name not in self.recipe.exported_bundle_names:
                self._add_external_catalog_update(update, log)

    @property
    def bundles(self) -> list[Path]:
        """Every bundle that the run verifies and releases."""
        return [bundle for group in self.groups.values() for bundle in group.bundles]

    def _add_log(self, table: DataTable) -> DataDependency:
        """Return the interaction log, and add the step that generates it if it is synthetic."""
        if table.generate:
            step = GenerateLogStep(self.context, table.generate)
            self.steps.append(step)
            self._catalog = CatalogSource(step.catalog_path)
            return LogDependency(step.log_path, table)
        assert table.log
        if table.catalog:
            columns = select_catalog_columns(table.columns, has_log=True)
            catalog_path = self.context.resolve_path(table.catalog)
            self._catalog = CatalogSource(catalog_path, columns, table.encoding, table.first_id)
        return UserLogDependency(self.context, self.context.resolve_path(table.log), table, self._catalog)

    def _add_impressions(self, ranker: RankerTable) -> DataDependency | None:
        """Return a ranker's data, if it has any, and add the step that generates it if it is synthetic."""
        if ranker.generate:
            step = GenerateImpressionsStep(self.context, ranker.name, ranker.generate)
            self.steps.append(step)
            return DataDependency(DataSource(step.spec_path), [step.directory])
        if ranker.impressions:
            return ImpressionsDependency(self.context.resolve_path(ranker.impressions))
        return None

    def _add_model(self, model: ModelTable, data: DataDependency | None) -> None:
        """Add the step that produces the model's checkpoint, and its evaluation if it has data."""
        checkpoint_path = self.context.output_directory / model.name
        if model.checkpoint:
            source_path = self.context.resolve_path(model.checkpoint)
            if read_manifest(source_path).family != model.family:
                raise InputError(
                    f'{source_path} is not a {model.family} model, so it cannot be used as "{model.name}".'
                )
            self.steps.append(CopyCheckpointStep(source_path, checkpoint_path))
        elif model.source_kind == "training":
            assert data
            self.steps.append(self._build_training_step(model, data))
        else:
            self.steps.append(ImportStep(self.context, model, self._catalog))

        if data:
            evaluation_step = EvaluateStep(checkpoint_path, data)
            self.steps.append(evaluation_step)
            self.evaluation_steps[model.name] = evaluation_step
        self.groups[model.name] = BundleGroup(data.source if data else None)

    def _build_training_step(self, model: ModelTable, data: DataDependency) -> Step:
        if isinstance(model, RankerTable):
            return TrainRankerStep(self.context, model, data)
        warm_start_dependencies = [step for step in self.steps if step.name in (TokenizeStep.name, TEACHER_NAME)]
        if isinstance(model, StudentTable):
            return TrainStudentStep(self.context, model, data, warm_start_dependencies)
        assert isinstance(model, TeacherTable)
        return TrainTeacherStep(self.context, model, data, warm_start_dependencies, self._catalog)

    def _add_export(self, model: ModelTable, export: ExportTable) -> None:
        """Add an export. If a [[catalog]] table updates the bundle, the update's output takes the bundle's name."""
        bundle_name = self.recipe.format_bundle_name(model, export)
        update = next((update for update in self.recipe.catalog if update.name == bundle_name), None)
        step = ExportStep(self.context, model, export, f"{bundle_name}-exported" if update else bundle_name)
        self.steps.append(step)
        if update:
            self.steps.append(
                CatalogUpdateStep(
                    self.context,
                    update,
                    step.bundle_path,
                    step.checkpoint_path,
                    is_incremental=True,
                    has_tokenize_step=bool(self.recipe.tokenize),
                )
            )
        self.groups[model.name].bundles.append(self.context.output_directory / bundle_name)

    def _add_external_catalog_update(self, update: CatalogTable, log: DataDependency | None) -> None:
        """Add the catalog update of a bundle that the recipe does not export, and a copy of its checkpoint."""
        # Resolve `current` once, so that the run reads a single release even if the symlink moves.
        input_bundle = open_bundle(self.context.resolve_path(update.bundle).resolve())
        check_has_catalog(input_bundle)
        check_machine(input_bundle)

        family_name = input_bundle.manifest.family
        data_path = self.context.resolve_optional_path(update.data)
        data: DataDependency | None
        if data_path and family_name == "ranking":
            data = ImpressionsDependency(data_path)
        elif data_path:
            data = FileDependency(data_path, update.encoding)
        else:
            data = log if family_name == "retrieval" else None

        checkpoint_path = self.context.output_directory / f"{update.name}-checkpoint"
        step = CatalogUpdateStep(
            self.context,
            update,
            input_bundle.path,
            checkpoint_path,
            is_incremental=False,
            has_tokenize_step=bool(self.recipe.tokenize),
            data=data,
        )
        self.steps.append(CopyCheckpointStep(open_source_checkpoint(input_bundle).path, checkpoint_path))
        self.steps.append(step)
        self.groups[update.name] = BundleGroup(
            data.source if data else None, [step.bundle_path], input_bundle.directory
        )
