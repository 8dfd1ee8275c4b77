"""The training job for a TIGER teacher."""

import dataclasses
from pathlib import Path

from genrec_deploy.artifacts.manifest import Checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import Json
from genrec_deploy.data.io.timestamps import parse_cutoff_micros
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.catalog.reader import read_catalog_source
from genrec_deploy.retrieval.checkpoint import write_model
from genrec_deploy.retrieval.config import RetrievalConfig
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.splits import LEAVE_LAST_OUT, MAX_VALIDATION_USERS, InteractionLog
from genrec_deploy.retrieval.data.vocabulary import Vocabulary
from genrec_deploy.retrieval.evaluation import metrics
from genrec_deploy.retrieval.inference.eager import build_validation_retriever
from genrec_deploy.retrieval.modeling.tiger import Tiger
from genrec_deploy.retrieval.presets import read_teacher_preset
from genrec_deploy.retrieval.training.tasks import NextItemTask
from genrec_deploy.retrieval.training.warm_start import warm_start_teacher
from genrec_deploy.training.config import RunOptions
from genrec_deploy.training.job import TrainingJob
from genrec_deploy.training.resume import Workspace
from genrec_deploy.training.trainer import train_module


class TeacherTrainingJob(TrainingJob):
    """Trains a TIGER teacher to predict each user's next item. `catalog_source` is optional with a warm start."""

    def __init__(
        self, preset_name: str, source: DataSource, catalog_source: CatalogSource | None, max_history: int | None
    ) -> None:
        """Read the preset. Raise InputError if it is unknown or invalid."""
        self.preset_name = preset_name
        self.preset = read_teacher_preset(preset_name)
        self.source = source
        self.catalog_source = catalog_source
        self.max_history = max_history

    def prepare_inputs(self, run: RunOptions, init_checkpoint: Checkpoint | None) -> None:
        if init_checkpoint:
            self.teacher, assets = warm_start_teacher(init_checkpoint, self.catalog_source, self.max_history)
            _check_cutoff_order(init_checkpoint.path, assets.config.split_at, self.source.split_at)
        else:
            self.teacher, assets = self._build_teacher()
        self.log = InteractionLog.read(self.source, assets)
        config = assets.config.model_copy(update={"split_at": self.log.split_at})
        self.assets = dataclasses.replace(assets, config=config)
        self.training_samples, self.validation_samples = self.log.build_samples()

    def list_resume_key_parts(self) -> tuple[object, ...]:
        return self.preset, self.assets.config, *self.training_samples.cache_key_parts

    def train_model(self, run: RunOptions, workspace: Workspace) -> Json:
        teacher = self.teacher.to(run.device)
        parameter_count = sum(parameter.numel() for parameter in teacher.parameters())
        log_info(f"training {parameter_count:,} parameters on {len(self.training_samples):,} samples")
        training_task = NextItemTask(teacher, self.training_samples, run.device)
        validation_task = (
            NextItemTask(teacher, self.validation_samples, run.device) if self.validation_samples else None
        )
        checkpointer = workspace.get_checkpointer("teacher")
        result = train_module(teacher, training_task, validation_task, self.preset.training, run, checkpointer)
        return {"training": result.model_dump()}

    def evaluate_model(self, run: RunOptions) -> Json:
        if not self.log.has_validation_split:
            return {"validation": None}
        log_info("evaluating on the validation split")
        eval_set = self.log.build_held_out_set("validation", MAX_VALIDATION_USERS)
        retriever = build_validation_retriever(self.teacher, self.assets, run.device)
        return {"validation": metrics.evaluate_model(retriever, eval_set)}

    def save_checkpoint(self, origin: Json, output: ArtifactWriter) -> None:
        write_model(self.teacher, self.assets, origin, output)

    def _build_teacher(self) -> tuple[Tiger, RetrievalAssets]:
        """Return a teacher with random weights, whose codebooks have spare codes for later items."""
        if not self.catalog_source:
            raise InputError(
                "a TIGER teacher needs its items' semantic IDs. Pass them as --catalog; `tokenize` creates that file."
            )
        catalog = read_catalog_source(self.catalog_source)
        vocabulary = Vocabulary.from_codebooks(catalog.reserve_codebooks(), self.max_history or self.preset.history)
        config = RetrievalConfig(vocabulary=vocabulary, t5=self.preset.model)
        return Tiger(config), RetrievalAssets(config, catalog)


def _check_cutoff_order(init_path: Path, previous_cutoff: str | None, cutoff: str | None) -> None:
    """Reject a warm start whose validation events would be in the initial checkpoint's training data."""
    if not previous_cutoff:
        return
    if not cutoff:
        raise InputError(
            f"--from {init_path} was trained on every event up to {previous_cutoff}, including users' last items. "
            "Pass the new cutoff time as --split-at."
        )
    if cutoff != LEAVE_LAST_OUT and parse_cutoff_micros(cutoff) < parse_cutoff_micros(previous_cutoff):
        raise InputError(
            f"--from {init_path} was trained on every event up to {previous_cutoff}, which is after "
            f"--split-at {cutoff}. Pass a later cutoff time, or remove --from."
        )
