"""The skeleton of every command that trains a checkpoint: `train` for each family, and `distill`."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch

from genrec_deploy.artifacts.manifest import Checkpoint, open_checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core import devices
from genrec_deploy.core.logging import get_process_info
from genrec_deploy.core.schema import Json
from genrec_deploy.training import distributed
from genrec_deploy.training.config import RunOptions
from genrec_deploy.training.resume import Workspace, open_workspace


class TrainingJob(ABC):
    """The model-specific parts of a training run. `run_training_job` calls the methods in the order below.

    The constructor reads only configuration files, and validates them, so that a bad option raises InputError before
    any data is read.
    """

    preset_name: str  # a built-in preset's name, or a TOML file's path
    input_artifacts: tuple[Path, ...] = ()  # checkpoints that the output must not overwrite

    @abstractmethod
    def prepare_inputs(self, run: RunOptions, init_checkpoint: Checkpoint | None) -> None:
        """Read the data, and build the model with random weights or with a warm start from `init_checkpoint`."""

    @abstractmethod
    def list_resume_key_parts(self) -> tuple[object, ...]:
        """Return the settings and arrays that determine the weights. An interrupted run resumes only if they match."""

    @abstractmethod
    def train_model(self, run: RunOptions, workspace: Workspace) -> Json:
        """Run each training stage in every process, and return entries for the manifest's `origin`."""

    @abstractmethod
    def evaluate_model(self, run: RunOptions) -> Json:
        """Measure the trained model on the validation split, and return entries for the manifest's `origin`.

        They must include "validation": the metrics that `train` passes to the family's `tabulate_evaluation`, or None
        if there is no validation data.
        """

    @abstractmethod
    def save_checkpoint(self, origin: Json, output: ArtifactWriter) -> None:
        """Write the trained model."""


def run_training_job(job: TrainingJob, output: ArtifactWriter, run: RunOptions) -> Json | None:
    """Train a model, resuming an interrupted run if there is one, and write its checkpoint.

    This reseeds torch's global generator with `run.seed`, joins the `torchrun` process group, and locks the workspace.
    The job implements the warm start from `init_checkpoint`. It gets resume and data parallelism only by calling
    `train_module` with a `Task` and a checkpointer from `workspace`.

    Returns:
        The manifest's `origin` on rank 0, which alone evaluates and writes. None on the other ranks.
    """
    output.check_destination("checkpoint", *job.input_artifacts)
    devices.require_device(run.device)
    init_checkpoint = open_checkpoint(run.start_from) if run.start_from else None
    init_hash = init_checkpoint.manifest.sha256 if init_checkpoint else None
    with distributed.init_process_group(run.device):
        torch.manual_seed(run.seed)
        job.prepare_inputs(run, init_checkpoint)
        with open_workspace(output.path, run, init_hash, *job.list_resume_key_parts()) as workspace:
            origin: Json = {"preset": Path(job.preset_name).name, "from": init_hash}
            origin |= job.train_model(run, workspace)
            if get_process_info().rank != 0:
                return None
            origin |= job.evaluate_model(run)
            job.save_checkpoint(origin, output)
    return origin
