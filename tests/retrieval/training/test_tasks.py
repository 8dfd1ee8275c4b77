"""The FLOP counts of the retrieval training tasks."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from genrec_deploy.retrieval.data.splits import Samples
from genrec_deploy.retrieval.modeling.sid_mlp import build_student
from genrec_deploy.retrieval.presets import read_student_preset
from genrec_deploy.retrieval.training.tasks import DistillationTask, NextItemTask
from genrec_deploy.retrieval.training.teacher_cache import load_or_compute_cache
from tests.support import TINY_STUDENT_CONFIG, build_random_model


def test_flop_counts_match_pytorchs_counter(tmp_path):
    codebooks = (4, 4, 4)
    codes = np.indices(codebooks).reshape(3, -1).T
    teacher, assets = build_random_model("teacher", codes, codebooks)
    student = build_student(teacher, TINY_STUDENT_CONFIG)

    # The histories have the same length, because `count_flops` excludes padding.
    batch = np.arange(8)
    samples = Samples(assets, items=np.arange(64), ends=batch + 5, history_lengths=np.full(8, 5), users=np.full(8, 0))
    compute_targets = partial(teacher.compute_distillation_targets, student=TINY_STUDENT_CONFIG)
    cache = load_or_compute_cache(tmp_path / "cache.fp16", compute_targets, student, samples, sum(codebooks), "cpu")
    distillation_task = DistillationTask(student, samples, cache, cache, read_student_preset("sid-mlp").distillation)
    next_item_task = NextItemTask(teacher.requires_grad_(True), samples, "cpu")

    for task in (distillation_task, next_item_task):
        with FlopCounterMode(display=False) as counter, torch.enable_grad():
            task.compute_loss(batch).backward()
        assert task.count_flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.03)
