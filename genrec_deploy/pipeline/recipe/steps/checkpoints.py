"""The steps that copy, import or evaluate a checkpoint."""

from pathlib import Path
from typing import NamedTuple

from genrec_deploy.artifacts.manifest import copy_artifact, open_checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.core.schema import Json
from genrec_deploy.pipeline.evaluate import evaluate_model
from genrec_deploy.pipeline.import_checks import ImportChecks
from genrec_deploy.pipeline.importing import import_checkpoint
from genrec_deploy.pipeline.recipe.data_dependencies import DataDependency
from genrec_deploy.pipeline.recipe.digest import extend_key
from genrec_deploy.pipeline.recipe.schema import ModelTable, RankerTable, StudentTable, TeacherTable
from genrec_deploy.pipeline.recipe.steps.base import RunContext, Step
from genrec_deploy.ranking.importers.random_init import init_random_ranker
from genrec_deploy.ranking.presets import read_ranker_preset
from genrec_deploy.retrieval.importers.layout import read_layout
from genrec_deploy.verify.runner import MAX_QUALITY_REQUESTS


class CopyCheckpointStep(Step):
    """Copies a checkpoint into the output directory. The run's bundles link to the copy, and releases include it."""

    version = 1
    run_first = True
    cache_key = None

    def __init__(self, source_path: Path, output_path: Path) -> None:
        self.source_path = source_path
        self.output_path = output_path
        self.name = output_path.name
        self.inputs = [source_path]
        self.outputs = [output_path]

    def run(self, can_warm_start: bool) -> None:
        with ArtifactWriter(self.output_path, force=True).stage_directory("checkpoint") as staging_directory:
            copy_artifact(open_checkpoint(self.source_path), staging_directory)


class ImportKey(NamedTuple):
    """The settings of an import."""

    table: Json  # without the keys that select evaluation data
    config: object  # the contents of a ranker's preset or of a teacher's layout
    seed: int  # 0 unless the weights are random


class ImportStep(Step):
    """Converts an external model into a checkpoint, or writes a ranker with random weights."""

    version = 1
    run_first = True

    def __init__(self, context: RunContext, table: ModelTable, catalog: CatalogSource | None) -> None:
        """Read a ranker's preset or a teacher's layout. The weights are not read until `run`.

        Raises:
            InputError: The preset or the layout is invalid.
            OSError: The file of expected responses does not exist.
        """
        expected_path = context.resolve_optional_path(table.expected)
        output_path = context.output_directory / table.name
        self.weights_path = context.resolve_optional_path(table.file)
        self.seed = context.recipe.seed

        self.options = _build_import_options(context, table)
        config: object = None
        if isinstance(table, RankerTable):
            self.options["preset"] = context.resolve_config_name(table.preset)
            config = read_ranker_preset(self.options["preset"], table.max_history)
        elif isinstance(table, StudentTable):
            self.options["teacher"] = context.teacher_path
        elif isinstance(table, TeacherTable):
            assert catalog
            self.options |= {"catalog": catalog.path, "columns": catalog.columns or None, "encoding": catalog.encoding}
            self.options["layout"] = table.layout and context.resolve_config_name(table.layout)
            config = table.layout and read_layout(self.options["layout"])

        encoding = self.options.get("encoding")
        self.output = ArtifactWriter(output_path, force=True, validate=ImportChecks(expected_path, encoding=encoding))

        self.name = table.name
        key = ImportKey(
            table=table.model_dump(exclude={"impressions", "generate", "item_end"}),
            config=config,
            seed=0 if self.weights_path else self.seed,
        )
        self.cache_key = extend_key(
            key, columns=self.options.get("columns"), encoding=encoding, item_end=self.options.get("item_end")
        )
        candidate_inputs = [*self.options.values(), self.weights_path, expected_path]
        self.inputs = [value for value in candidate_inputs if isinstance(value, Path)]
        self.outputs = [output_path]

    def run(self, can_warm_start: bool) -> None:
        if self.weights_path:
            import_checkpoint(self.weights_path, self.output, **self.options)
        else:
            init_random_ranker(self.options["preset"], self.output, self.options.get("max_history"), self.seed)


def _build_import_options(context: RunContext, table: ModelTable) -> Json:
    """Return the options of `import_checkpoint` that `table` sets, with their paths resolved."""
    option_names = table.allowed_keys[table.source_kind] - {"init"}
    options = table.model_dump(include=option_names, exclude_none=True)
    return {name: context.resolve_path(value) if isinstance(value, Path) else value for name, value in options.items()}


class EvaluateStep(Step):
    """Measures a checkpoint's quality on the test split. Its `check` validates the data before any training starts."""

    version = 1

    def __init__(self, checkpoint_path: Path, data: DataDependency) -> None:
        self.checkpoint_path = checkpoint_path
        self.data = data
        self.name = f"evaluate {checkpoint_path.name}"
        self.cache_key = data.cache_key
        self.inputs = [checkpoint_path, *data.files]

    def check(self) -> None:
        self.data.check()

    def run(self, can_warm_start: bool) -> Json:
        return evaluate_model(self.checkpoint_path, self.data.source, MAX_QUALITY_REQUESTS)
