"""Training step times with the hand-written CPU operators of `genrec_deploy.ops`, and with PyTorch's instead.

A step is the forward and the backward pass of a model's training loss, in the training precision, without the optimizer
update. The models have their presets' sizes and random weights, and every history has the maximum length.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import retrieval
from benchmarks.common import Row
from benchmarks.ranker_training import build_ranking_task
from benchmarks.workspace import Workspace
from genrec_deploy.core import devices
from genrec_deploy.ops.experts import run_experts_sorted
from genrec_deploy.ranking.modeling import block
from genrec_deploy.ranking.presets import read_ranker_preset
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.splits import Samples
from genrec_deploy.retrieval.modeling import sid_mlp, t5
from genrec_deploy.retrieval.presets import read_student_preset
from genrec_deploy.retrieval.training.tasks import DistillationTask, NextItemTask
from genrec_deploy.retrieval.training.teacher_cache import TeacherCache
from genrec_deploy.training.optimizer import LossModule
from genrec_deploy.training.task import Task
from genrec_deploy.verify.timing import compute_speedup, time_interleaved

TIMING_SECONDS = 1  # for each implementation; `time_interleaved` runs at least 11 steps, however long they take

TEACHER_BATCH_SIZE = 32  # tiger-base trains on 512 samples a step, which would take several minutes here
SORT_BASE_BATCH_SIZE = 8  # the preset's requests per forward pass
STUDENT_BATCH_SIZE = 256  # the preset's
SORT_SMALL_BATCH_SIZE = 256  # the preset's

SORT_SMALL_CANDIDATE_COUNT = 8
SORT_BASE_CANDIDATE_COUNT = 128


@dataclass(frozen=True)
class TrainingStep:
    """A model, its training loss, and one batch of the loss's sample indices."""

    label: str
    model: nn.Module
    task: Task
    batch: np.ndarray


@dataclass(frozen=True)
class Replacement:
    """The PyTorch implementation of a hand-written operator, and the name by which the modeling code calls that."""

    label: str
    function_name: str
    function: Callable[..., torch.Tensor]


DROPOUT = Replacement("dropout", "dropout", F.dropout)
# In CPU training, `routed_experts` calls `SequentialExpertsFunction`. `run_experts_sorted` uses autograd.
EXPERTS = Replacement("experts", "routed_experts", run_experts_sorted)


def time_training_ops(workspace: Workspace) -> Iterator[Row]:
    """Yield the two step times and their ratio, for each hand-written operator in each model that uses it."""
    devices.set_thread_count(workspace.threads)
    yield compare_step_times(_build_teacher_step(), t5, DROPOUT)
    yield compare_step_times(_build_student_step(), sid_mlp, DROPOUT)
    sort_small = _build_ranker_step(workspace, "sort-small", SORT_SMALL_BATCH_SIZE, SORT_SMALL_CANDIDATE_COUNT)
    yield compare_step_times(sort_small, block, DROPOUT)
    yield compare_step_times(sort_small, block, EXPERTS)
    sort_base = _build_ranker_step(workspace, "sort-base", SORT_BASE_BATCH_SIZE, SORT_BASE_CANDIDATE_COUNT)
    yield compare_step_times(sort_base, block, EXPERTS)


def compare_step_times(step: TrainingStep, modeling_module: ModuleType, replacement: Replacement) -> Row:
    """Time `step` as it is and with `replacement` patched into `modeling_module`, interleaved.

    Raises:
        RuntimeError: The step never called the replacement, so both times would be of the same code.
    """
    loss_module = LossModule(step.model, step.task, "cpu").train()
    replacement_call_count = 0

    def call_replacement(*arguments: Any, **options: Any) -> torch.Tensor:
        nonlocal replacement_call_count
        replacement_call_count += 1
        return replacement.function(*arguments, **options)

    def run_step(batch: np.ndarray) -> None:
        loss_module(batch).backward()
        loss_module.zero_grad()

    def run_patched_step(batch: np.ndarray) -> None:
        with patch.object(modeling_module, replacement.function_name, call_replacement):
            run_step(batch)

    rounds = time_interleaved({"custom": run_step, "pytorch": run_patched_step}, [step.batch], TIMING_SECONDS)
    if not replacement_call_count:
        raise RuntimeError(f"{step.label} never called {modeling_module.__name__}.{replacement.function_name}.")
    median_ms = {name: np.median(np.concatenate(durations)) * 1e3 for name, durations in rounds.items()}
    return {
        "Operator": replacement.label,
        "Model": step.label,
        "Batch size": len(step.batch),
        "Step, hand-written": f"{median_ms['custom']:,.0f} ms",
        "Step, PyTorch": f"{median_ms['pytorch']:,.0f} ms",
        "Speedup": f"{compute_speedup(rounds['custom'], rounds['pytorch']):.2f}x",
    }


def _generate_retrieval_samples(assets: RetrievalAssets, sample_count: int) -> Samples:
    """Return samples that are consecutive windows of one random item sequence."""
    history = assets.config.vocabulary.history
    item_rows = np.random.default_rng(0).integers(len(assets.catalog.codes), size=history + sample_count)
    target_indices = history + np.arange(sample_count)
    history_lengths = np.full(sample_count, history)
    user_tokens = np.zeros(sample_count, np.int64)
    return Samples(assets, item_rows, target_indices, history_lengths, user_tokens)


def _build_teacher_step() -> TrainingStep:
    teacher, catalog = retrieval.build_random_teacher(retrieval.DEFAULT_ITEM_COUNT)
    samples = _generate_retrieval_samples(RetrievalAssets(teacher.config, catalog), TEACHER_BATCH_SIZE)
    task = NextItemTask(teacher, samples, "cpu")
    return TrainingStep(f"`{retrieval.TEACHER_PRESET}`", teacher, task, np.arange(TEACHER_BATCH_SIZE))


def _build_student_step() -> TrainingStep:
    """Return a distillation step, which trains the read-out and the heads. The teacher's cached outputs are random."""
    teacher, catalog = retrieval.build_random_teacher(retrieval.DEFAULT_ITEM_COUNT)
    preset = read_student_preset(retrieval.STUDENT_PRESET)
    student = sid_mlp.build_student(teacher, preset.model)
    samples = _generate_retrieval_samples(RetrievalAssets(student.config, catalog), STUDENT_BATCH_SIZE)
    state_counts = torch.from_numpy(student.count_states(samples.history_lengths))
    cache = TeacherCache(
        states=torch.randn(int(state_counts.sum()), student.config.width).half(),
        lengths=state_counts,
        starts=state_counts.cumsum(0) - state_counts,
        log_probs=torch.randn(STUDENT_BATCH_SIZE, sum(student.config.vocabulary.codebooks)).half(),
        device="cpu",
    )
    task = DistillationTask(student, samples, cache, cache, preset.distillation)
    return TrainingStep(f"`{retrieval.STUDENT_PRESET}`", student, task, np.arange(STUDENT_BATCH_SIZE))


def _build_ranker_step(workspace: Workspace, preset_name: str, batch_size: int, candidate_count: int) -> TrainingStep:
    preset = read_ranker_preset(preset_name)
    task, batch = build_ranking_task(workspace.directory / "training-ops", preset, batch_size, candidate_count, "cpu")
    return TrainingStep(f"`{preset_name}`", task.model, task, batch)
