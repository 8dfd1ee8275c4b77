"""The steps that train a teacher, a student or a ranker."""

from abc import abstractmethod
from typing import NamedTuple

from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core import devices
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import Json, StrictModel
from genrec_deploy.pipeline.recipe.data_dependencies import DataDependency
from genrec_deploy.pipeline.recipe.schema import ModelTable, RankerTable, StudentTable, TeacherTable
from genrec_deploy.pipeline.recipe.steps.base import RunContext, Step
from genrec_deploy.pipeline.train import train_model
from genrec_deploy.ranking.presets import read_ranker_preset
from genrec_deploy.retrieval.presets import read_student_preset, read_teacher_preset
from genrec_deploy.retrieval.training import distillation
from genrec_deploy.training.config import RunOptions

GATE_KEYS = ("floor", "sample")  # a student's quality gate, which has no effect on its weights
# The epoch counts of built-in presets in stored warm-start keys. A higher limit must not discard the trained weights.
STORED_EPOCH_COUNTS = {"tiger-base": 12}


class TrainingKey(NamedTuple):
    """The settings of a training step."""

    table: Json  # without the preset's name and the impressions' path
    preset: StrictModel
    seed: int
    data: object
    dependency_keys: list[object]  # the warm-start keys of the tokenize and teacher steps that the model depends on


class TrainingStep(Step):
    """Trains one model. With `go_on`, it warm-starts unless its settings or those of a dependency changed."""

    cache_key: TrainingKey

    def __init__(
        self,
        context: RunContext,
        table: ModelTable,
        preset: StrictModel,
        data: DataDependency,
        warm_start_dependencies: list[Step],
    ) -> None:
        """Build the step's keys. Raise MachineError if the table's device is unavailable.

        Args:
            warm_start_dependencies: The steps whose warm-start keys are part of this step's keys, so that a change to
                their settings prevents a warm start. They have no effect on the order in which steps run.
        """
        devices.require_device(table.device)
        self.recipe = context.recipe
        self.table = table
        self.data = data
        self.output = ArtifactWriter(context.output_directory / table.name, force=True)

        self.name = table.name
        self.cache_key = TrainingKey(
            table=table.model_dump(exclude={"preset", "impressions", "item_end"}),  # stored digests lack item_end
            preset=preset,
            seed=self.recipe.seed,
            data=data.cache_key,
            dependency_keys=[step.warm_start_key for step in warm_start_dependencies],
        )
        self.outputs = [self.output.path]

    @property
    def warm_start_key(self) -> TrainingKey:
        table = {key: None if key in GATE_KEYS else value for key, value in self.cache_key.table.items()}
        return self.cache_key._replace(table=table, data=self.data.warm_start_key)

    def run(self, can_warm_start: bool) -> list[str]:
        init_checkpoint = None
        if self.recipe.go_on and can_warm_start:
            init_checkpoint = self.output.path
        elif self.recipe.go_on and self.output.path.exists():
            log_info(
                f"{self.name} starts from random weights: a warm start needs unchanged settings, "
                "an intact checkpoint and no --force"
            )
        return self.train_checkpoint(self.table.build_run_options(self.recipe.seed, init_checkpoint))

    @abstractmethod
    def train_checkpoint(self, run_options: RunOptions) -> list[str]:
        """Train the model and write its checkpoint. Return the messages of the quality gates that failed."""


class TrainTeacherStep(TrainingStep):
    """Trains the teacher on an interaction log and a catalog."""

    version = 1

    def __init__(
        self,
        context: RunContext,
        table: TeacherTable,
        data: DataDependency,
        warm_start_dependencies: list[Step],
        catalog: CatalogSource | None,
    ) -> None:
        """Read the preset. Raise InputError if it is invalid, and MachineError if the device is unavailable."""
        assert table.preset
        self.preset_name = context.resolve_config_name(table.preset)
        self.preset = read_teacher_preset(self.preset_name)
        super().__init__(context, table, self.preset, data, warm_start_dependencies)
        self.max_history = table.max_history
        self.catalog = catalog
        self.inputs = [*data.files, catalog.path if catalog else None]

    @property
    def warm_start_key(self) -> TrainingKey:
        epochs = STORED_EPOCH_COUNTS.get(self.preset_name, self.preset.training.epochs)
        training = self.preset.training.model_copy(update={"epochs": epochs})
        return super().warm_start_key._replace(preset=self.preset.model_copy(update={"training": training}))

    def train_checkpoint(self, run_options: RunOptions) -> list[str]:
        train_model(self.preset_name, self.data.source, self.catalog, self.output, run_options, self.max_history)
        return []


class TrainStudentStep(TrainingStep):
    """Distills the teacher into one student."""

    version = 1

    def __init__(
        self, context: RunContext, table: StudentTable, data: DataDependency, warm_start_dependencies: list[Step]
    ) -> None:
        """Read the preset. Raise InputError if it is invalid, and MachineError if the device is unavailable."""
        preset_name = context.resolve_config_name(table.preset)
        super().__init__(context, table, read_student_preset(preset_name), data, warm_start_dependencies)
        sample_size = table.sample or distillation.DistillationOptions.sample
        self.options = distillation.DistillationOptions(preset_name, table.floor, sample=sample_size)
        self.teacher_path = context.teacher_path
        self.inputs = [*data.files, self.teacher_path]

    def train_checkpoint(self, run_options: RunOptions) -> list[str]:
        return distillation.distill_student(self.teacher_path, self.data.source, self.output, run_options, self.options)


class TrainRankerStep(TrainingStep):
    """Trains one ranker on impression tables."""

    version = 2

    def __init__(self, context: RunContext, table: RankerTable, data: DataDependency) -> None:
        """Read the preset. Raise InputError if it is invalid, and MachineError if the device is unavailable."""
        self.preset_name = context.resolve_config_name(table.preset)
        super().__init__(context, table, read_ranker_preset(self.preset_name), data, warm_start_dependencies=[])
        self.max_history = table.max_history
        self.inputs = [*data.files, None]  # stored keys have an entry for the catalog, which a ranker does not read

    def train_checkpoint(self, run_options: RunOptions) -> list[str]:
        train_model(self.preset_name, self.data.source, None, self.output, run_options, self.max_history)
        return []
