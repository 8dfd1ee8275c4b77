"""The training job that distills a teacher into a student."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from genrec_deploy.artifacts.manifest import Checkpoint, open_checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core import devices
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import Json
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.checkpoint import read_teacher, write_model
from genrec_deploy.retrieval.data.splits import MAX_VALIDATION_USERS, InteractionLog, Samples
from genrec_deploy.retrieval.evaluation import metrics
from genrec_deploy.retrieval.inference.eager import build_validation_retriever
from genrec_deploy.retrieval.modeling.base import EncoderStates, Teacher
from genrec_deploy.retrieval.modeling.sid_mlp import SidMlp, build_student
from genrec_deploy.retrieval.presets import StudentPreset, read_student_preset
from genrec_deploy.retrieval.training.tasks import DistillationTask, EncoderRegressionTask
from genrec_deploy.retrieval.training.teacher_cache import TargetFunction, TeacherCache, load_or_compute_cache
from genrec_deploy.retrieval.training.warm_start import warm_start_student
from genrec_deploy.training.config import RunOptions, TrainingResult
from genrec_deploy.training.job import TrainingJob, run_training_job
from genrec_deploy.training.resume import Workspace, compute_digest
from genrec_deploy.training.trainer import train_module

MAX_EXPECTED_FAN_OUT = 16  # mean children per prefix from the third level on; the paper's catalogs have 2.2 and 1.2
ENCODER_TIME_FRACTION = 0.5  # of the time budget, for the first stage of Sid-Mlp++


@dataclass(frozen=True)
class DistillationOptions:
    """The options of `distill` that `train` does not have."""

    preset: str = "sid-mlp"
    floor: float | None = None  # the minimum NDCG@10 retention; None selects the preset's
    cache: Path | None = None  # a directory that keeps the teacher's outputs for later runs
    sample: int = MAX_VALIDATION_USERS  # the maximum number of users on which student and teacher are compared


def distill_student(
    teacher_path: Path, source: DataSource, output: ArtifactWriter, run: RunOptions, options: DistillationOptions
) -> list[str]:
    """Train a student and write its checkpoint, even if it fails a quality gate. Return the failure messages.

    `run_training_job` describes the side effects.
    """
    origin = run_training_job(DistillationJob(teacher_path, source, options), output, run)
    return origin["failures"] if origin else []


class DistillationJob(TrainingJob):
    """Trains a student on a teacher's cached outputs, and measures the NDCG@10 that it retains."""

    def __init__(self, teacher_path: Path, source: DataSource, options: DistillationOptions) -> None:
        """Read the preset. Raise InputError if it is unknown or invalid."""
        self.preset_name = options.preset
        self.preset = read_student_preset(options.preset)
        self.input_artifacts = (teacher_path,)
        self.teacher_path = teacher_path
        self.source = source
        self.options = options
        self.floor = self.preset.distillation.floor if options.floor is None else options.floor

    def prepare_inputs(self, run: RunOptions, init_checkpoint: Checkpoint | None) -> None:
        teacher_checkpoint = open_checkpoint(self.teacher_path)
        self.teacher_hash = teacher_checkpoint.manifest.sha256
        self.teacher, self.teacher_assets = read_teacher(teacher_checkpoint)
        if self.preset.model.encoder and self.teacher.config.language:
            raise InputError(
                f"Sid-Mlp++ replaces a T5's encoder, but {self.teacher_path} has no encoder. "
                "Use --preset sid-mlp or sid-mlp-item."
            )

        log = InteractionLog.read(self.source, self.teacher_assets)
        self.splits = [samples for samples in log.build_samples() if samples]
        needs_eval_set = self.floor or log.has_validation_split
        self.eval_set = log.build_held_out_set("validation", self.options.sample) if needs_eval_set else None
        self.warnings = _get_branching_warnings(self.teacher_assets.catalog)
        for warning in self.warnings:
            log_info(warning)

        if init_checkpoint:
            self.student = warm_start_student(init_checkpoint, self.teacher, self.teacher_assets, self.preset.model)
        else:
            self.student = build_student(self.teacher, self.preset.model)
        config = self.student.config.model_copy(update={"split_at": log.split_at})
        users = self.teacher_assets.users if config.vocabulary.user_tokens else None
        self.student_assets = dataclasses.replace(self.teacher_assets, config=config, users=users)

    def list_resume_key_parts(self) -> tuple[object, ...]:
        return self.preset.cache_key, self.teacher_hash, *self.splits[0].cache_key_parts

    def train_model(self, run: RunOptions, workspace: Workspace) -> Json:
        distiller = Distiller(
            self.teacher.to(run.device), self.student.to(run.device), self.preset, self.splits, run, workspace
        )
        results = distiller.run_stages(self.options.cache or workspace.cache_directory, self.teacher_hash)
        stages = {name: result.model_dump() for name, result in results.items()}
        return {"teacher": self.teacher_hash, "doubts": self.warnings} | stages

    def evaluate_model(self, run: RunOptions) -> Json:
        if not self.eval_set:
            return {"validation": None, "kept": None, "failures": []}
        log_info("comparing student and teacher on the validation split")
        student = build_validation_retriever(self.student, self.student_assets, run.device)
        teacher = build_validation_retriever(self.teacher, self.teacher_assets, run.device)
        return metrics.compute_ndcg_retention(student, teacher, self.eval_set, self.floor)

    def save_checkpoint(self, origin: Json, output: ArtifactWriter) -> None:
        write_model(self.student, self.student_assets, origin, output)


@dataclass(frozen=True)
class Distiller:
    """Runs the stages of distillation: for Sid-Mlp++ the encoder first, then the read-out and heads."""

    teacher: Teacher
    student: SidMlp
    preset: StudentPreset
    splits: list[Samples]  # the training samples, then the validation samples if there are any
    run: RunOptions
    workspace: Workspace

    def run_stages(self, cache_directory: Path, teacher_hash: str) -> dict[str, TrainingResult]:
        """Train the student in place, and return each stage's result by its key in the manifest's `origin`."""
        student_config = self.student.config.student
        assert student_config
        key_depth = student_config.key_depth if self.student.config.language else None
        teacher_caches = self._load_caches(
            cache_directory,
            compute_digest(teacher_hash, "no states" if student_config.item_encoder else key_depth),
            partial(self.teacher.compute_distillation_targets, student=student_config),
            logit_count=sum(self.student.config.vocabulary.codebooks),
        )

        results = {}
        run = self.run
        splits = self.splits
        encoder_caches: Sequence[TeacherCache | None] = teacher_caches
        if student_config.item_encoder:
            encoder_caches = [None] * len(splits)
            assets = dataclasses.replace(splits[0].assets, config=self.student.config)  # it has its own vocabulary
            splits = [dataclasses.replace(samples, assets=assets) for samples in splits]
        if student_config.encoder:
            results["encoder_training"] = self._train_encoder(teacher_caches)
            encoder_caches = self._cache_student_states(teacher_hash)
            if run.minutes:
                remaining_minutes = run.minutes - results["encoder_training"].seconds / 60
                min_minutes = run.minutes * (1 - ENCODER_TIME_FRACTION) / 2
                run = dataclasses.replace(run, minutes=max(remaining_minutes, min_minutes))

        tasks = [
            DistillationTask(self.student, samples, teacher_cache, encoder_cache, self.preset.distillation)
            for samples, teacher_cache, encoder_cache in zip(splits, teacher_caches, encoder_caches, strict=True)
        ]
        validation_task = tasks[1] if len(tasks) > 1 else None
        checkpointer = self.workspace.get_checkpointer("student")
        results["training"] = train_module(
            self.student, tasks[0], validation_task, self.preset.training, run, checkpointer
        )
        return results

    def _train_encoder(self, teacher_caches: list[TeacherCache]) -> TrainingResult:
        """Regress the student's MLP encoder onto the teacher's encoder states, then freeze it.

        `teacher_caches` has one entry per split. This stage ignores `run.epochs`, and has ENCODER_TIME_FRACTION of
        `run.minutes`.
        """
        assert self.preset.encoder_training
        log_info("fitting the student's encoder to the teacher's")
        encoder = self.student.encoder.requires_grad_(True)
        minutes = self.run.minutes * ENCODER_TIME_FRACTION if self.run.minutes else None
        run = dataclasses.replace(self.run, epochs=None, minutes=minutes)
        tasks = [
            EncoderRegressionTask(self.student, samples, cache)
            for samples, cache in zip(self.splits, teacher_caches, strict=True)
        ]
        validation_task = tasks[1] if len(tasks) > 1 else None
        checkpointer = self.workspace.get_checkpointer("encoder")
        result = train_module(encoder, tasks[0], validation_task, self.preset.encoder_training, run, checkpointer)
        encoder.requires_grad_(False)
        return result

    def _cache_student_states(self, teacher_hash: str) -> list[TeacherCache]:
        """Compute the frozen student encoder's states once for each split."""

        def encode_tokens(tokens: Tensor, valid_mask: Tensor, _codes: Tensor) -> tuple[EncoderStates, list[Tensor]]:
            return self.student.encode(tokens, valid_mask), []

        weights = [weight.detach().cpu().numpy() for weight in self.student.encoder.parameters()]
        encoder_digest = compute_digest(teacher_hash, *weights)
        return self._load_caches(self.workspace.cache_directory, encoder_digest, encode_tokens, logit_count=0)

    def _load_caches(
        self, directory: Path, model_digest: str, compute_targets: TargetFunction, logit_count: int
    ) -> list[TeacherCache]:
        """Return one cache per split, from a file in `directory` that is named after everything it depends on."""
        device = self.run.device
        precision = devices.get_training_precision(device)
        reader = None if self.student.config.model == "sid-mlp-item" else self.student  # of the cached states
        caches = []
        for samples in self.splits:
            name = compute_digest(model_digest, device, precision, *samples.cache_key_parts)
            path = directory / f"{name}.fp16"
            caches.append(load_or_compute_cache(path, compute_targets, reader, samples, logit_count, device))
        return caches


def _get_branching_warnings(catalog: Catalog) -> list[str]:
    """Return a warning for each late level with a high fan-out. Sid-Mlp assumes that early codes nearly decide it."""
    return [
        f"level {level['digit']} has a mean fan-out of {level['mean_continuations']:g}, but Sid-Mlp assumes about 2 or "
        "less: expect the student to retain less of its teacher's quality"
        for level in catalog.compute_statistics()["digits"][2:]
        if level["mean_continuations"] > MAX_EXPECTED_FAN_OUT
    ]
