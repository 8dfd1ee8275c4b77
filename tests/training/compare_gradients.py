"""A torchrun script that compares the gradients of one batch in a single process with those under data parallelism.

Usage: torchrun -m tests.training.compare_gradients TEACHER LOG RANKER IMPRESSIONS

Each rank prints one JSON line with the relative error of each case.
"""

import copy
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import genrec_deploy
from genrec_deploy.core import devices
from genrec_deploy.core.logging import get_process_info
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.family import RANKING
from genrec_deploy.ranking.training.tasks import RankingTask
from genrec_deploy.retrieval.data.splits import InteractionLog
from genrec_deploy.retrieval.training.tasks import NextItemTask
from genrec_deploy.training import distributed, optimizer
from genrec_deploy.training.config import TrainingConfig
from tests.support import build_ranking_task


@dataclass(frozen=True)
class GradientCase:
    module: torch.nn.Module
    build_task: Callable
    batch_size: int = 37  # odd, so that two ranks get different sample counts
    micro_batch: int | None = None


def build_cases(teacher_path, log_path, ranker_path, impressions_path):
    """Return the cases by name. With a batch of one sample, the second rank has no sample."""
    teacher = genrec_deploy.load(teacher_path)
    samples, _ = InteractionLog.read(DataSource(log_path), teacher.assets).build_samples()
    ranker = genrec_deploy.load(ranker_path)
    requests = RANKING.evaluation.load_eval_set(DataSource(impressions_path), ranker)
    base_cases = {
        "teacher": GradientCase(teacher.module, lambda module: NextItemTask(module, samples, "cpu")),
        "ranker": GradientCase(ranker.module, lambda module: build_ranking_task(module, requests)),
    }
    cases = {}
    for name, case in base_cases.items():
        cases[name] = case
        cases[f"{name}, micro-batches"] = replace(case, micro_batch=4)
        cases[f"{name}, one sample"] = replace(case, batch_size=1)
    return cases


def compute_step_vector(case):
    """Return the loss, the updated routing biases and all gradients of one batch, concatenated in that order."""
    module = copy.deepcopy(case.module).train()
    config = TrainingConfig(
        epochs=1, batch_size=case.batch_size, micro_batch=case.micro_batch, learning_rate=1, weight_decay=0
    )
    batch = np.arange(case.batch_size) * 2
    task = case.build_task(module)
    loss = optimizer.Optimizer(module, task, config, "cpu").accumulate_gradients(batch)
    routing_biases = [buffer for name, buffer in module.named_buffers() if name.endswith("router.bias")]
    assert bool(routing_biases) == isinstance(task, RankingTask)
    gradients = [parameter.grad for parameter in module.parameters() if parameter.requires_grad]
    return torch.cat([tensor.flatten() for tensor in (loss, *routing_biases, *gradients)])


# In bf16, the rounding of a matmul depends on its shape.
@patch.object(devices, "get_training_precision", lambda _: "fp32")
def main():
    cases = build_cases(*map(Path, sys.argv[1:]))
    with patch.dict(os.environ, RANK="0", WORLD_SIZE="1"):
        expected_vectors = {name: compute_step_vector(replace(case, micro_batch=None)) for name, case in cases.items()}

    errors = {}
    with distributed.init_process_group("cpu"):
        for name, case in cases.items():
            actual = compute_step_vector(case)
            expected = expected_vectors[name]
            scale = expected[1:].abs().max()  # without the loss
            errors[name] = ((actual - expected).abs().max() / scale).item()

    # The line and its newline are a single write, so that the output of two ranks cannot interleave.
    print(json.dumps({"rank": get_process_info().rank, "errors": errors}) + "\n", end="", flush=True)


if __name__ == "__main__":
    main()
