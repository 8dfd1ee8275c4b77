"""The steps that produce a bundle: an export, and a catalog update."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from genrec_deploy.artifacts.manifest import open_bundle
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.core.schema import Json
from genrec_deploy.data.source import DataSource
from genrec_deploy.pipeline.catalog import CatalogPermissions, update_catalog
from genrec_deploy.pipeline.export import export_bundle, validate_export_options
from genrec_deploy.pipeline.recipe.data_dependencies import DataDependency
from genrec_deploy.pipeline.recipe.digest import extend_key
from genrec_deploy.pipeline.recipe.schema import CatalogTable, ExportTable, ModelTable
from genrec_deploy.pipeline.recipe.steps.base import RunContext, Step
from genrec_deploy.retrieval.tokenizers import storage
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.targets import get_target


class ExportKey(NamedTuple):
    """The settings of an export, apart from the target, the device and the precision, which are in the step's name."""

    limits: Json
    no_plugins: bool


class ExportStep(Step):
    """Exports one model's checkpoint as a bundle."""

    version = 3
    uses_compilers = True

    def __init__(self, context: RunContext, model: ModelTable, table: ExportTable, bundle_name: str) -> None:
        """Validate the export's options. This imports the target's library, and may initialize a GPU.

        Raises:
            InputError: The target, the device, the precision or a serving limit is invalid.
            MachineError: This machine cannot both export and run the bundle.
        """
        self.table = table
        self.checkpoint_path = context.output_directory / model.name
        self.bundle_path = context.output_directory / bundle_name
        self.limits = table.get_limits(model)

        get_family(model.family).serving.resolve_limits(self.limits)
        target = get_target(table.target)
        defer_build = False
        device = validate_export_options(table.target, table.device, table.precision, defer_build, table.no_plugins)
        target.check_run(device)

        self.name = bundle_name
        self.cache_key = ExportKey(self.limits, table.no_plugins)
        self.inputs = [self.checkpoint_path]
        self.outputs = [self.bundle_path]

    def run(self, can_warm_start: bool) -> None:
        export_bundle(
            self.checkpoint_path,
            self.table.target,
            ArtifactWriter(self.bundle_path, force=True),
            self.table.device,
            self.table.precision,
            no_plugins=self.table.no_plugins,
            **self.limits,
        )


class CatalogUpdateStep(Step):
    """Writes a copy of the bundle at `input_bundle_path` that serves a new catalog.

    Args:
        is_incremental: Whether to start from this step's previous output while the graphs are unchanged, so that items
            added since the export stay known. It is set for a bundle that the recipe exports.
        has_tokenize_step: Whether the recipe writes a catalog, which is then the default of `table.file`.
        data: The data that will verify the bundle, if no other step validates it.
    """

    version = 1
    run_first = True

    def __init__(
        self,
        context: RunContext,
        table: CatalogTable,
        input_bundle_path: Path,
        checkpoint_path: Path,
        is_incremental: bool,
        has_tokenize_step: bool,
        data: DataDependency | None = None,
    ) -> None:
        """Resolve the paths, and look for a tokenizer file beside the catalog. If it exists, it is an input too."""
        self.input_bundle_path = input_bundle_path
        self.checkpoint_path = checkpoint_path
        self.is_incremental = is_incremental
        self.data = data
        self.bundle_path = context.output_directory / table.name
        self.permissions = CatalogPermissions(table.allow_new_codes, table.allow_withdrawal)
        catalog_path = context.resolve_optional_path(table.file)
        if not catalog_path and has_tokenize_step:
            catalog_path = context.tokenized_catalog_path
        self.source = None
        tokenizer_path = None
        if catalog_path:
            self.source = CatalogSource(catalog_path, table.columns, table.encoding, table.first_id)
            # The tokenizer determines which of the catalog's items may be restored. [tokenize] always writes one.
            if not table.file or storage.get_tokenizer_path(catalog_path).is_file():
                tokenizer_path = storage.get_tokenizer_path(catalog_path)

        self.name = table.name
        self.cache_key = extend_key(table.columns, encoding=table.encoding, first_id=table.first_id)
        self.inputs = [input_bundle_path, catalog_path, checkpoint_path, tokenizer_path]
        self.attributes = None
        if attributes_path := context.resolve_optional_path(table.attributes):
            self.attributes = DataSource(attributes_path, table.columns, encoding=table.encoding)
            self.inputs.append(attributes_path)
        self.outputs = [self.bundle_path]
        # Once it is released, the output is the next run's input, and the same catalog would not change it.
        self.input_aliases = {input_bundle_path: self.bundle_path}

    def check(self) -> None:
        if self.data:
            self.data.check()

    def run(self, can_warm_start: bool) -> Json:
        base_bundle_path = self.input_bundle_path
        if self.is_incremental and can_warm_start and _is_same_export(self.bundle_path, self.input_bundle_path):
            base_bundle_path = self.bundle_path
        output = ArtifactWriter(self.bundle_path, force=True)
        diff = update_catalog(
            base_bundle_path, self.source, output, self.permissions, self.checkpoint_path, self.attributes
        )
        return dataclasses.asdict(diff)


def _is_same_export(first_path: Path, second_path: Path) -> bool:
    """Return whether two bundles are equal in everything that a catalog update preserves."""
    first = open_bundle(first_path).manifest
    second = open_bundle(second_path).manifest
    return (
        first.graph_files == second.graph_files
        and first.checkpoint == second.checkpoint
        and first.limits == second.limits
        and first.built_for == second.built_for
    )
