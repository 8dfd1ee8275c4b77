"""The schemas and readers of retrieval presets. The built-in presets are the TOML files in this directory."""

from typing import Self

from pydantic import Field, PositiveFloat, model_validator

from genrec_deploy.artifacts.config_files import list_builtin_files, read_toml, resolve_config_path
from genrec_deploy.core.schema import StrictModel
from genrec_deploy.retrieval.config import SidMlpConfig, T5Config
from genrec_deploy.retrieval.data.vocabulary import MAX_HISTORY
from genrec_deploy.training.config import TrainingConfig


class TeacherPreset(StrictModel):
    """The architecture and the training settings of a TIGER teacher."""

    history: int = Field(ge=1, le=MAX_HISTORY)  # the maximum history length, in items
    model: T5Config
    training: TrainingConfig


class DistillationConfig(StrictModel):
    """The distillation loss and its quality gate."""

    teacher_weight: float = Field(ge=0, le=1)  # the KL term's weight; the cross-entropy term has 1 - teacher_weight
    temperature: PositiveFloat
    floor: float = Field(ge=0)  # the minimum fraction of the teacher's validation NDCG@10 that the student must retain


class StudentPreset(StrictModel):
    """The architecture, the loss and the training settings of a student."""

    model: SidMlpConfig
    distillation: DistillationConfig
    training: TrainingConfig
    encoder_training: TrainingConfig | None = None  # the first stage of Sid-Mlp++

    @model_validator(mode="after")
    def _validate_encoder_sections(self) -> Self:
        if bool(self.model.encoder) != bool(self.encoder_training):
            raise ValueError("[model.encoder] and [encoder_training] go together: set both or neither")
        return self

    @property
    def cache_key(self) -> object:
        """Every setting that affects the trained weights."""
        unset_fields = set() if self.model.item_encoder else {"item_encoder"}  # stored keys lack it
        return self.model_dump(exclude={"distillation": {"floor"}, "model": unset_fields})


def read_teacher_preset(name: str) -> TeacherPreset:
    """Read the teacher preset `name`, which is a built-in name or the path of a TOML file."""
    builtin_presets = list_builtin_files("retrieval/presets", "tiger*.toml")
    return read_toml(TeacherPreset, resolve_config_path(name, builtin_presets, "teacher preset"))


def read_student_preset(name: str) -> StudentPreset:
    """Read the student preset `name`, which is a built-in name or the path of a TOML file."""
    builtin_presets = list_builtin_files("retrieval/presets", "sid-mlp*.toml")
    return read_toml(StudentPreset, resolve_config_path(name, builtin_presets, "student preset"))
